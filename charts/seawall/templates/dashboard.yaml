{{- if .Values.monitoring.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "seawall.metadata" (dict "root" . "suffix" "-dashboard" "labels" .Values.monitoring.dashboard.labels) | nindent 2 }}
data:
  seawall.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
