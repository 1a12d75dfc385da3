{{- if and (eq .Values.mode "shared") (gt (int .Values.shared.replicas) 1) }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "seawall.metadata" (dict "root" .) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "seawall.podLabels" . | nindent 6 }}
{{- end }}
