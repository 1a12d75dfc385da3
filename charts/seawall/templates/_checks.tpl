{{/* Refuses values that would lose accepted calls, split keys or limits, or never come up. */}}
{{- define "seawall.check" -}}
{{- $values := .Values -}}
{{- $store := $values.store -}}
{{- $several := or (eq $values.mode "sidecar") (gt (int $values.shared.replicas) 1) -}}

{{- if not $values.policy.upstreams -}}
  {{- fail "policy.upstreams is empty: name one, such as { openai: { provider: openai } }" -}}
{{- end -}}
{{- range $key, $instead := dict "listen" "port" "admin" "admin" "store" "store" "shutdown" "shutdown" -}}
  {{- if hasKey $values.policy $key -}}
    {{- fail (printf "policy.%s is written by the chart: set the chart's own `%s` instead" $key $instead) -}}
  {{- end -}}
{{- end -}}
{{- if hasKey $values.policy "ca" -}}
  {{- fail "policy.ca is written by the chart" -}}
{{- end -}}
{{- if and (include "seawall.intercepted" .) (ne $values.mode "sidecar") -}}
  {{- fail "intercept needs mode: sidecar. A shared seawall cannot hand its CA to the apps, and passes on their other traffic only from loopback" -}}
{{- end -}}
{{- if hasKey $values.files "seawall.yaml" -}}
  {{- fail "files cannot hold seawall.yaml, which is the name of the policy" -}}
{{- end -}}
{{- if gt (int $values.shutdown.drainSeconds) (int $values.shutdown.graceSeconds) -}}
  {{- fail "shutdown.drainSeconds is above shutdown.graceSeconds" -}}
{{- end -}}

{{- if and $store.redis.urlFrom (ne $store.type "redis") -}}
  {{- fail "store.redis.urlFrom is set, but store.type is not redis" -}}
{{- end -}}
{{- if and (eq $store.type "redis") (not (and $store.redis.urlFrom $store.keyFrom)) -}}
  {{- fail "store.type: redis needs store.redis.urlFrom and store.keyFrom, each the { name, key } of a Secret" -}}
{{- end -}}
{{- if and (eq $store.type "volume") $several -}}
  {{- fail "store.type: volume serves one shared replica. Sidecars or several replicas would each know only their own keys, and a retry that lands on another would be sent twice. Set store.type to redis, or to none" -}}
{{- end -}}

{{- include "seawall.checkPorts" . -}}
{{- if ne $store.type "redis" -}}
  {{- range $name, $upstream := $values.policy.upstreams -}}
    {{- range (include "seawall.layers" (dict "values" $values "upstream" $upstream) | fromJsonArray) -}}
      {{- $route := dict "name" $name "layers" . -}}
      {{- if eq $store.type "none" }}{{ include "seawall.checkNeedsNoStore" $route }}{{ end -}}
      {{- if $several }}{{ include "seawall.checkLimitsArePerReplica" $route }}{{ end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "seawall.checkPorts" -}}
{{- $values := .Values -}}
{{- $ports := list (int $values.port) (int $values.admin.port) -}}
{{- $address := ternary $values.bindAddress "127.0.0.1" (eq $values.mode "shared") -}}
{{- range $name, $upstream := $values.policy.upstreams -}}
  {{- with $upstream.listen -}}
    {{- $port := toString . | trimPrefix (print $address ":") | atoi -}}
    {{- if or (lt $port 1024) (gt $port 65535) (not (hasPrefix $address (toString .))) -}}
      {{- fail (printf "policy.upstreams.%s.listen must be %s:PORT in mode %s, with a port from 1024 up" $name $address $values.mode) -}}
    {{- end -}}
    {{- $ports = append $ports $port -}}
  {{- end -}}
{{- end -}}
{{- if ne (len $ports) (len (uniq $ports)) -}}
  {{- fail (printf "a port is used twice among %v" $ports) -}}
{{- end -}}
{{- end }}

{{/*
For each route of an upstream, the layers that make it, weakest first, as JSON. Of a built-in
preset, all that matters here is who handles idempotency keys.
*/}}
{{- define "seawall.layers" -}}
{{- $upstream := .upstream -}}
{{- $defaults := .values.policy.defaults | default dict -}}
{{- $provider := $upstream.provider | default "" -}}
{{- $preset := dict -}}
{{- if regexMatch "[/.]" $provider -}}
  {{- $file := trimPrefix "./" $provider -}}
  {{- if not (hasKey .values.files $file) -}}
    {{- fail (printf "provider %s is not among `files`, so the chart cannot tell whether it needs a store" $provider) -}}
  {{- end -}}
  {{- $preset = get .values.files $file | fromYaml -}}
{{- else if $provider -}}
  {{- $preset = dict "idempotency" (dict "handled_by" (ternary "upstream" "seawall" (eq $provider "stripe"))) -}}
{{- end -}}

{{- $routes := list (list $defaults $preset $upstream) -}}
{{- range include "seawall.list" $preset.routes | fromJsonArray -}}
  {{- $routes = append $routes (list $defaults $preset . $upstream) -}}
{{- end -}}
{{- range include "seawall.list" $upstream.routes | fromJsonArray -}}
  {{- $routes = append $routes (list $defaults $preset $upstream .) -}}
{{- end -}}
{{- toJson $routes -}}
{{- end }}

{{- define "seawall.checkNeedsNoStore" -}}
{{- range $key := list "queue" "dead_letter" "dedupe" "idempotency" -}}
  {{- $on := false -}}
  {{- $handler := "seawall" -}}
  {{- range $.layers -}}
    {{- $block := index . $key -}}
    {{- if not (kindIs "invalid" $block) -}}
      {{- $on = not (has (toString $block) (list "false" "off")) -}}
      {{- if kindIs "map" $block }}{{ $handler = $block.handled_by | default $handler }}{{ else if not $on }}{{ $handler = "seawall" }}{{ end -}}
    {{- end -}}
  {{- end -}}
  {{- if and $on (eq $key "idempotency") (ne $handler "upstream") -}}
    {{- fail (printf "seawall handles idempotency keys for upstream %s, which needs a store: with none, a repeat that meets another pod is sent twice. Set store.type to redis; or, if your callers send no Idempotency-Key, write `idempotency: off` on the upstream and none on its routes" $.name) -}}
  {{- else if and $on (ne $key "idempotency") -}}
    {{- fail (printf "upstream %s uses %s, which needs a store that outlives a pod. Set store.type to redis, or to volume for one shared replica" $.name $key) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{- define "seawall.checkLimitsArePerReplica" -}}
{{- $limits := list -}}
{{- range .layers -}}
  {{- if not (kindIs "invalid" .rate_limit) }}{{ $limits = include "seawall.list" .rate_limit | fromJsonArray }}{{ end -}}
{{- end -}}
{{- range $limits -}}
  {{- if ne (toString .scope) "replica" -}}
    {{- fail (printf "upstream %s has a rate_limit, which without Redis would be multiplied by the number of pods. Set store.type to redis, or write `scope: replica` on the limit" $.name) -}}
  {{- end -}}
{{- end -}}
{{- end }}

{{/* A policy's list of blocks as JSON, whether it is written as a list, as one block or as `off`. */}}
{{- define "seawall.list" -}}
{{- if kindIs "slice" . }}{{ toJson . }}{{ else if kindIs "map" . }}{{ toJson (list .) }}{{ else }}[]{{ end -}}
{{- end }}
