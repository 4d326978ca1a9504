apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "kdedup.name" . }}
  labels: {{- include "kdedup.labels" . | nindent 4 }}
data:
  kdedup.toml: |
    {{- include "kdedup.settings" . | trim | nindent 4 }}
    {{- range .Values.rules }}

    [[rule]]
    {{- include "kdedup.toml" (dict "prefix" "" "table" .) | trim | nindent 4 }}
    {{- end }}
