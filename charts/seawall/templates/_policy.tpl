{{/* The user's policy, with the keys that must agree with the pod. */}}
{{- define "seawall.policy" -}}
{{- $values := .Values -}}
{{- $policy := deepCopy $values.policy -}}
{{- $shared := eq $values.mode "shared" -}}

{{- $_ := set $policy "listen" (printf "%s:%d" (ternary $values.bindAddress "127.0.0.1" $shared) (int $values.port)) -}}
{{- $_ = set $policy "admin" (dict "listen" (printf "%s:%d" $values.bindAddress (int $values.admin.port))) -}}
{{- if $values.admin.tokenFrom -}}
  {{- $_ = set $policy.admin "token" "${SEAWALL_ADMIN_TOKEN}" -}}
{{- end -}}
{{- $_ = set $policy "shutdown" (dict
  "drain" (printf "%ds" (int $values.shutdown.drainSeconds))
  "grace" (printf "%ds" (int $values.shutdown.graceSeconds))) -}}

{{- if include "seawall.intercepted" . -}}
  {{- $_ = set $policy "ca" (dict "path" "/var/run/seawall/ca/keys" "public_path" "/var/run/seawall/trust") -}}
{{- end -}}

{{- if eq $values.store.type "redis" -}}
  {{- /* Replicas with one prefix take each other's queued calls, so each release has its own. */ -}}
  {{- $prefix := printf "seawall:%s:%s" .Release.Namespace (include "seawall.name" .) -}}
  {{- if gt (len $prefix) 100 }}{{ $prefix = print "seawall:" (sha256sum $prefix) }}{{ end -}}
  {{- $_ = set $policy "store" (dict
    "redis" "${SEAWALL_REDIS_URL}"
    "prefix" ($values.store.redis.prefix | default $prefix)
    "max_size" $values.store.maxSize) -}}
  {{- with $values.store.redis.tls }}{{ $_ = set $policy.store "tls" . }}{{ end -}}
{{- else if eq $values.store.type "volume" -}}
  {{- /* A folder of seawall's own, since the volume's root belongs to root. */ -}}
  {{- $_ = set $policy "store" (dict "path" "/var/lib/seawall/store" "max_size" $values.store.maxSize) -}}
{{- end -}}

{{- toYaml $policy -}}
{{- end }}

{{/* The ports that take calls, as a map from name to number. */}}
{{- define "seawall.proxyPorts" -}}
seawall: {{ int .Values.port }}
{{- range .Values.policy.upstreams }}
{{- with .listen }}
{{- $port := toString . | splitList ":" | last }}
seawall-{{ $port }}: {{ $port }}
{{- end }}
{{- end }}
{{- end }}
