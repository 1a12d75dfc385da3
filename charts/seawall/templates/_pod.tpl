{{/*
The parts of a pod that runs seawall. An app's chart includes seawall.podLabels,
seawall.podAnnotations, seawall.sidecar and seawall.volumes, each with .Subcharts.seawall.
For `intercept`, its container also includes seawall.appEnv and seawall.appVolumeMounts.
*/}}

{{- define "seawall.podLabels" -}}
seawall/instance: {{ include "seawall.name" . }}
{{- end }}

{{- define "seawall.podAnnotations" -}}
{{- /* Changes, and so replaces the pods, only with the keys that a reload cannot apply. */ -}}
{{- $startup := pick (include "seawall.policy" . | fromYaml) "listen" "admin" "store" "workers" "sentry" -}}
{{- with include "seawall.intercepted" . }}{{ $_ := set $startup "intercept" . }}{{ end -}}
seawall/startup-settings: {{ list $startup (include "seawall.proxyPorts" .) | toJson | sha256sum | quote }}
{{- if .Values.monitoring.datadog.enabled }}
ad.datadoghq.com/seawall.checks: |
  {
    "openmetrics": {
      "instances": [{
        "openmetrics_endpoint": "http://%%host%%:{{ int .Values.admin.port }}/metrics",
        "namespace": "seawall",
        "raw_metric_prefix": "seawall_",
        "metrics": [".*"],
        "histogram_buckets_as_distributions": true,
        "use_process_start_time": true
      }]
    }
  }
{{- end }}
{{- end }}

{{/* An item of initContainers. Kubernetes starts it before the app and stops it after. */}}
{{- define "seawall.sidecar" -}}
{{- if ne .Values.mode "sidecar" -}}
  {{- fail "including seawall.sidecar needs mode: sidecar in seawall's values" -}}
{{- end -}}
{{ include "seawall.container" . }}
  restartPolicy: Always
{{- end }}

{{- define "seawall.container" -}}
- name: seawall
  image: {{ include "seawall.image" . | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  args: [run, /etc/seawall/seawall.yaml]
  ports:
    - { name: seawall-admin, containerPort: {{ int .Values.admin.port }} }
    {{- if eq .Values.mode "shared" }}
    {{- range $name, $port := include "seawall.proxyPorts" . | fromYaml }}
    - { name: {{ $name }}, containerPort: {{ int $port }} }
    {{- end }}
    {{- end }}
  env:
    - { name: SEAWALL_ADMIN, value: "http://127.0.0.1:{{ int .Values.admin.port }}" }
    {{- range $name, $secret := dict
      "SEAWALL_ADMIN_TOKEN" .Values.admin.tokenFrom
      "SEAWALL_STORE_KEY" .Values.store.keyFrom
      "SEAWALL_REDIS_URL" .Values.store.redis.urlFrom }}
    {{- with $secret }}
    - name: {{ $name }}
      valueFrom: { secretKeyRef: {{ toJson . }} }
    {{- end }}
    {{- end }}
    {{- with .Values.env }}{{ toYaml . | nindent 4 }}{{ end }}
  {{- with .Values.envFrom }}
  envFrom: {{- toYaml . | nindent 4 }}
  {{- end }}
  startupProbe:
    httpGet: { path: /readyz, port: {{ int .Values.admin.port }} }
    periodSeconds: 1
    failureThreshold: 60
  readinessProbe:
    httpGet: { path: /readyz, port: {{ int .Values.admin.port }} }
    periodSeconds: 5
    timeoutSeconds: 3
  livenessProbe:
    httpGet: { path: /healthz, port: {{ int .Values.admin.port }} }
    periodSeconds: 10
    timeoutSeconds: 5
  terminationMessagePolicy: FallbackToLogsOnError
  resources: {{- toYaml .Values.resources | nindent 4 }}
  securityContext: {{- toYaml .Values.securityContext | nindent 4 }}
  volumeMounts:
    {{- /* The whole folder: a subPath mount never sees an edit. */}}
    - { name: seawall-policy, mountPath: /etc/seawall, readOnly: true }
    {{- if eq .Values.store.type "volume" }}
    - { name: seawall-store, mountPath: /var/lib/seawall }
    {{- else }}
    - { name: seawall-holds, mountPath: /var/lib/seawall/holds }
    {{- end }}
    {{- if include "seawall.intercepted" . }}
    - { name: seawall-ca, mountPath: /var/run/seawall/ca }
    - { name: seawall-trust, mountPath: /var/run/seawall/trust }
    {{- end }}
    {{- with .Values.extraVolumeMounts }}{{ toYaml . | nindent 4 }}{{ end }}
{{- end }}

{{- define "seawall.volumes" -}}
- name: seawall-policy
  configMap: { name: {{ include "seawall.name" . }} }
{{- if eq .Values.store.type "volume" }}
- name: seawall-store
  persistentVolumeClaim: { claimName: {{ .Values.store.volume.existingClaim | default (include "seawall.name" .) | quote }} }
{{- else }}
{{- /* An emptyDir lasts as long as the pod, and so outlives a restart of seawall's container. */}}
- name: seawall-holds
  emptyDir: {}
{{- end }}
{{- if include "seawall.intercepted" . }}
- name: seawall-ca
  emptyDir: { medium: Memory, sizeLimit: 4Mi }
- name: seawall-trust
  emptyDir: { medium: Memory, sizeLimit: 4Mi }
{{- end }}
{{- with .Values.extraVolumes }}{{ toYaml . | nindent 0 }}{{ end }}
{{- end }}

{{/* What the chart's own pods have in common. */}}
{{- define "seawall.podBasics" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
