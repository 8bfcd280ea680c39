apiVersion: 1
providers:
  - name: cgperf
    folder: cgperf
    type: file
    options: {path: /etc/grafana/dashboards}
