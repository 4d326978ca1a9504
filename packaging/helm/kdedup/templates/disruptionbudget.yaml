apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "kdedup.name" . }}
  labels: {{- include "kdedup.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "kdedup.selector" . | nindent 6 }}
