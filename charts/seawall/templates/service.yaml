{{- if eq .Values.mode "shared" }}
apiVersion: v1
kind: Service
metadata: {{- include "seawall.metadata" (dict "root" .) | nindent 2 }}
spec:
  selector: {{- include "seawall.podLabels" . | nindent 4 }}
  ports:
    {{- range $name, $port := include "seawall.proxyPorts" . | fromYaml }}
    - { name: {{ $name }}, port: {{ int $port }}, targetPort: {{ $name }} }
    {{- end }}
{{- end }}
