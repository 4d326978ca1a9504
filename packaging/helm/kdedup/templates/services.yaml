{{- $port := int .Values.listen.port }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kdedup.name" . }}
  labels: {{- include "kdedup.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "kdedup.selector" . | nindent 4 }}
  ports:
    - { name: bootstrap, port: {{ $port }} }
    {{- if not .Values.listen.sni }}
    {{- range include "kdedup.nodes" . | splitList "," }}
    {{- $ends := splitList "-" . }}
    {{- range untilStep (atoi (first $ends)) (int (add1 (atoi (last $ends)))) 1 }}
    {{- $port = add1 $port }}
    - { name: broker-{{ . }}, port: {{ $port }} }
    {{- end }}
    {{- end }}
    {{- end }}
---
# Apart from the first, so that no load balancer exposes it.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "kdedup.name" . }}-admin
  labels:
    {{- include "kdedup.labels" . | nindent 4 }}
    app.kubernetes.io/component: admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "kdedup.selector" . | nindent 4 }}
  ports:
    - { name: admin, port: {{ int .Values.admin.port }} }
