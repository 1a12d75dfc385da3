{{- if ne .Values.mode "monitoring" }}
{{- include "seawall.check" . }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "seawall.metadata" (dict "root" .) | nindent 2 }}
data:
  seawall.yaml: | {{- include "seawall.policy" . | nindent 4 }}
  {{- with .Values.files }}{{ toYaml . | nindent 2 }}{{ end }}
{{- end }}
