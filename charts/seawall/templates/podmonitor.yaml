{{- if .Values.monitoring.podMonitor.enabled }}
{{- if eq .Values.mode "monitoring" }}
  {{- fail "mode: monitoring has no pods: enable monitoring.podMonitor in each release that runs seawall" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "seawall.metadata" (dict "root" . "labels" .Values.monitoring.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "seawall.podLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - { port: seawall-admin, path: /metrics, interval: 30s }
{{- end }}
