{{- $volume := .Values.store.volume }}
{{- if and (eq .Values.mode "shared") (eq .Values.store.type "volume") (not $volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "seawall.metadata" (dict "root" .) | nindent 2 }}
  annotations:
    {{- /* Accepted calls may still be in it. */}}
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with $volume.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ quote $volume.size }} }
{{- end }}
