image:
  # Build it with `deploy/package image`, and push it to a registry of yours.
  repository: localhost/cgperf
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# On each node, so that history outlives the pod.
stateDir: /var/lib/cgperf

# false drops all capabilities but those of docs/security.md. The pod still has the node's processes and files.
privileged: true

# Refuses to install where the namespace's Pod Security level would forbid the pods. It needs leave
# to read the namespace.
checkPodSecurity: true

# Adds images and pods' labels. The socket is as powerful as root.
#   containerd   /run/containerd/containerd.sock
#   k3s, RKE2    /run/k3s/containerd/containerd.sock
#   MicroK8s     /var/snap/microk8s/common/run/containerd.sock
#   CRI-O        /var/run/crio/crio.sock
criSocket: ""

# A Secret with tls.crt, tls.key and ca.crt. It turns on gRPC behind the headless Service, whose
# DNS name the certificate must have.
tlsSecret: ""

# A Secret whose keys appear as files in /etc/cgperf/tokens, for `access` and `push`.
tokenSecret: ""

# As in config/cgperfd.yaml.
config:
  sessions:
    always-on: {cgroup: /, events: ["cpu-clock:I"], frequency: 99, symbols_only: true, history: true}
    waits: {cgroup: /, preset: waits, symbols_only: true, history: true}
    counters: {cgroup: /, events: [cycles, instructions], counting: true, history: true, optional: true}
  listeners:
    http: 0.0.0.0:7471
    # Probes and scrapes come to the pod's address, which no certificate has.
    http_tls: false

# The daemon keeps itself to three quarters of the limit on memory, and to 768 MiB at most.
resources:
  requests: {cpu: 10m, memory: 128Mi}
  limits: {memory: 1Gi}
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
priorityClassName: ""

podMonitor:
  # It is left out where the Prometheus operator is not installed.
  enabled: true
  labels: {}

dashboards:
  enabled: true
  # What Grafana's sidecar looks for.
  labels: {grafana_dashboard: "1"}
