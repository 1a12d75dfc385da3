{{/*
The name of the release's objects. It always ends in "seawall", because the PodMonitor's name
becomes the Prometheus job that the rules look for, and it leaves room for a CronJob's suffixes.
*/}}
{{- define "seawall.name" -}}
{{- $stem := list .Release.Name (.Chart.Name | lower) | join "-" | trimSuffix "-seawall" -}}
{{- if gt (len $stem) 37 -}}
  {{- $stem = printf "%s-%s" (trunc 30 $stem) (sha256sum $stem | trunc 6) -}}
{{- end -}}
{{- $stem }}{{ if ne $stem "seawall" }}-seawall{{ end -}}
{{- end }}

{{- define "seawall.labels" -}}
app.kubernetes.io/name: seawall
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* An object's metadata. Takes the chart's context as `root`, and maybe `suffix` and `labels`. */}}
{{- define "seawall.metadata" -}}
name: {{ include "seawall.name" .root }}{{ .suffix }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "seawall.labels" .root | fromYaml | merge (deepCopy (.labels | default dict)) | toYaml | nindent 2 }}
{{- end }}

{{- define "seawall.image" -}}
{{- with .Values.image -}}
  {{- required "image.repository is required: build the Dockerfile and push it to your registry" .repository -}}
  {{- if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end -}}
{{- end -}}
{{- end }}
