# Grafana fills these in from its environment.
apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: $PROMETHEUS_URL
  # One host's cgperfd, such as http://127.0.0.1:7471, or the fleet's Pyroscope.
  - name: Profiles
    uid: profiles
    type: grafana-pyroscope-datasource
    access: proxy
    url: $PROFILES_URL
    jsonData: {minStep: 10s, httpHeaderName1: Authorization}
    secureJsonData:
      httpHeaderValue1: Bearer $PROFILES_TOKEN
