apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "cgperf.labels" . | nindent 4 }}
data:
  cgperfd.yaml: | {{- include "cgperf.config" . | nindent 4 }}
