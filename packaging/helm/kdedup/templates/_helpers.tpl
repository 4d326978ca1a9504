{{/* Short enough for the labels that a StatefulSet derives from it. */}}
{{- define "kdedup.name" -}}
{{- contains "kdedup" .Release.Name | ternary .Release.Name (printf "%s-kdedup" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "kdedup.selector" -}}
app.kubernetes.io/name: kdedup
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kdedup.labels" -}}
{{ include "kdedup.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* As text, with commas. A large number in a values file would otherwise get an exponent. */}}
{{- define "kdedup.nodes" -}}
{{- range $index, $ids := .Values.listen.nodes }}{{ if $index }},{{ end }}{{ kindIs "string" $ids | ternary $ids (int64 $ids) }}{{ end -}}
{{- end }}

{{/* A table as dotted keys. JSON's texts, numbers and lists are TOML's too, and toToml makes 3 into 3.0. */}}
{{- define "kdedup.toml" -}}
{{- range $key, $value := .table }}
{{- if and (kindIs "map" $value) $value }}
{{- include "kdedup.toml" (dict "prefix" (printf "%s%s." $.prefix $key) "table" $value) }}
{{- else }}
{{ $.prefix }}{{ $key }} = {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{/* All but the rules. Paths are relative to the settings' folder. */}}
{{- define "kdedup.settings" -}}
{{- $values := .Values }}
{{- if not $values.upstream }}{{ fail "set upstream to the Kafka cluster's bootstrap addresses" }}{{ end }}
{{- if and (gt (int $values.replicas) 1) (not $values.valkey.url) }}
{{- fail "more than one replica needs valkey.url: each would have a window and producers' sequences of its own" }}
{{- end }}
{{- if regexMatch "://[^/@]*:[^/@]*@" $values.valkey.url }}{{ fail "keep the password out of valkey.url, and set valkey.passwordSecret" }}{{ end }}
{{- if and $values.listen.sni (not $values.listen.tlsSecret) }}{{ fail "listen.sni needs listen.tlsSecret" }}{{ end }}
{{- $service := printf "%s.%s.svc" (include "kdedup.name" .) .Release.Namespace }}
{{- $listen := dict "address" (printf "0.0.0.0:%d" (int $values.listen.port)) "advertise" ($values.listen.advertise | default $service) "proxy_protocol" $values.listen.proxyProtocol }}
{{- if $values.listen.sni }}{{ $_ := set $listen "sni" $values.listen.sni }}{{ else }}{{ $_ := set $listen "nodes" (include "kdedup.nodes" .) }}{{ end }}
{{- with $values.listen.tlsSecret }}
{{- $_ := set $listen "tls" (dict "cert" (printf "../secrets/%s/tls.crt" .) "key" (printf "../secrets/%s/tls.key" .)) }}
{{- end }}
{{- $admin := dict "address" (printf "0.0.0.0:%d" (int $values.admin.port)) }}
{{- with $values.admin.tokenSecret }}{{ $_ := set $admin "token_file" (printf "../secrets/%s/token" .) }}{{ end }}
{{- $all := dict "upstream" (dict "bootstrap" $values.upstream) "listen" $listen "admin" $admin "log" (dict "format" "json") "reload" (dict "watch" true) }}
{{- with $values.valkey.url }}
{{- /* A pod that starts gets changed rules before those that are running do. */}}
{{- $_ := set $all "state" (dict "valkey" . "change_rules" true) }}
{{- with $values.valkey.passwordSecret }}{{ $_ := set $all.state "valkey_password_file" (printf "../secrets/%s/password" .) }}{{ end }}
{{- end }}
{{- include "kdedup.toml" (dict "prefix" "" "table" (mergeOverwrite $all (deepCopy $values.settings))) }}
{{- end }}
