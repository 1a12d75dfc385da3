{{- if and (eq .Values.mode "shared") .Values.shared.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "seawall.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "seawall.podLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* An empty `from` would admit everyone, so an empty list gets no rule. */}}
  ingress:
    {{- with .Values.shared.networkPolicy.callers }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        {{- range include "seawall.proxyPorts" $ | fromYaml }}
        - port: {{ int . }}
        {{- end }}
    {{- end }}
    {{- with .Values.shared.networkPolicy.monitors }}
    - from: {{- toYaml . | nindent 8 }}
      ports:
        - port: {{ int $.Values.admin.port }}
    {{- end }}
{{- end }}
