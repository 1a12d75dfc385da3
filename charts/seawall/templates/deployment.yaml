{{- if eq .Values.mode "shared" }}
{{- $shared := .Values.shared }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "seawall.metadata" (dict "root" .) | nindent 2 }}
spec:
  replicas: {{ int $shared.replicas }}
  strategy:
    {{- if eq .Values.store.type "volume" }}
    {{- /* One process owns the store, so the old pod must go first. */}}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 0 }
    {{- end }}
  selector:
    matchLabels: {{- include "seawall.podLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "seawall.podLabels" . | fromYaml) $shared.podLabels (include "seawall.labels" . | fromYaml) | toYaml | nindent 8 }}
      annotations:
        {{- merge (include "seawall.podAnnotations" . | fromYaml) $shared.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "seawall.podBasics" . | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.shutdown.graceSeconds 5 }}
      securityContext: {{- toYaml $shared.podSecurityContext | nindent 8 }}
      containers: {{- include "seawall.container" . | nindent 8 }}
      volumes: {{- include "seawall.volumes" . | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "seawall.podLabels" . | nindent 14 }}
      {{- range $key, $value := pick $shared "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
      {{- with $value }}
      {{ $key }}: {{ toJson . }}
      {{- end }}
      {{- end }}
{{- end }}
