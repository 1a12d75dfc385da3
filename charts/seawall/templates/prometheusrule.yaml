{{- if .Values.monitoring.rules.enabled }}
{{- $runbook := .Values.monitoring.rules.runbookUrl | required "monitoring.rules.runbookUrl is required: the address at which your copy of docs/alerts.md can be read" }}
{{- $rules := .Files.Get "files/rules.yaml" | replace "docs/alerts.md#" (print $runbook "#") }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "seawall.metadata" (dict "root" . "labels" .Values.monitoring.labels) | nindent 2 }}
spec: {{- $rules | nindent 2 }}
{{- end }}
