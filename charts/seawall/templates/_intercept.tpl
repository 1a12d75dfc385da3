{{/* The upstreams' `intercept` keys that are on, as JSON; empty if there are none. */}}
{{- define "seawall.intercepted" -}}
{{- $on := dict -}}
{{- range $name, $upstream := .Values.policy.upstreams -}}
  {{- if and $upstream.intercept (not (has (lower (toString $upstream.intercept)) (list "off" "false" "no"))) -}}
    {{- $_ := set $on $name (pick $upstream "intercept" "provider" "url" "hosts") -}}
  {{- end -}}
{{- end -}}
{{- if $on }}{{ toJson $on }}{{ end -}}
{{- end }}

{{/* Items of the app's env, which send its calls to seawall and have it trust the CA. */}}
{{- define "seawall.appEnv" -}}
{{- if include "seawall.intercepted" . -}}
{{- $proxy := printf "http://127.0.0.1:%d" (int .Values.port) -}}
{{- $direct := concat (list "localhost" "127.0.0.1" "::1") .Values.noProxy | join "," -}}
- { name: NODE_USE_ENV_PROXY, value: "1" }
- { name: NODE_EXTRA_CA_CERTS, value: /var/run/seawall/trust/ca.pem }
{{- range list "SSL_CERT_FILE" "REQUESTS_CA_BUNDLE" "CURL_CA_BUNDLE" "AWS_CA_BUNDLE" }}
- { name: {{ . }}, value: /var/run/seawall/trust/bundle.pem }
{{- end }}
{{- range $name, $value := dict "HTTPS_PROXY" $proxy "HTTP_PROXY" $proxy "NO_PROXY" $direct }}
- { name: {{ $name }}, value: {{ quote $value }} }
- { name: {{ lower $name }}, value: {{ quote $value }} }
{{- end }}
{{- end }}
{{- end }}

{{/* An item of the app's volumeMounts. The CA's keys are on a volume that only seawall mounts. */}}
{{- define "seawall.appVolumeMounts" -}}
{{- if include "seawall.intercepted" . -}}
- { name: seawall-trust, mountPath: /var/run/seawall/trust, readOnly: true }
{{- end }}
{{- end }}
