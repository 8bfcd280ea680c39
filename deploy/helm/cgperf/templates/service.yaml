# Its name stands for every node's daemon.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "cgperf.labels" . | nindent 4 }}
spec:
  clusterIP: None
  # A daemon that is down must be reported by a client, not left out.
  publishNotReadyAddresses: true
  selector: {{- include "cgperf.labels" . | nindent 4 }}
  ports:
    - {name: grpc, port: 7470}
    - {name: http, port: 7471}
