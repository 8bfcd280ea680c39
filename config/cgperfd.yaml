# This profiles every cgroup of the host, all the time. Apart from `sessions`, every value here is
# the default. Check a change with `cgperfd --check --config FILE`, and apply it with SIGHUP.

# They run whenever their cgroup exists. The keys are those of SessionSpec.
sessions:
  always-on:
    cgroup: /
    # A clock means the same on every host. `I` drops the samples of the idle loop, though the timer
    # still wakes an idle CPU. No session samples or counts on isolated or nohz_full CPUs.
    events: ['cpu-clock:I']
    frequency: 99
    symbols_only: true
    history: true
  waits:
    cgroup: /
    # What each thread is waiting for, ten times a second.
    preset: waits
    symbols_only: true
    history: true
  counters:
    cgroup: /
    # It holds two counters on each CPU, and gives them up while another session needs them.
    events: [cycles, instructions]
    counting: true
    history: true
    # A host without a PMU goes without it.
    optional: true

listeners:
  socket: /run/cgperf/cgperf.sock
  # Its members are operators.
  # socket_group: perf
  # An address such as 0.0.0.0:7470, which needs `tls`.
  grpc: off
  # /metrics, the health routes, the page and Grafana's queries; or `off`.
  http: 127.0.0.1:7471
  # Unset, HTTP has TLS if there is a certificate and its address is not loopback.
  # http_tls: false
  # Whether HTTP shows profiles to callers without a token.
  open_profiles: false

# The files are read again when they change.
# tls:
#   certificate: /etc/cgperf/host.pem
#   key: /etc/cgperf/host.key
#   client_ca: /etc/cgperf/ca.pem

# Root is an admin. For anyone else, the first grant that fits holds.
# access:
#   - {certificate: ops, role: admin}
#   - {token_file: /etc/cgperf/grafana.token, role: viewer}
#   - {group: db-team, role: operator, cgroups: [/system.slice/postgresql.service]}

discovery:
  # Has the kubelet's `pods` and `containers`, whose entries give names.
  log_dir: /var/log
  # A runtime adds images and pods' labels. Its socket is as powerful as root.
  # cri_socket: /run/containerd/containerd.sock
  # docker_socket: /var/run/docker.sock
  # For every cgroup, such as {region: eu-west}.
  labels: {}
  # Labels of pods to take over, such as [app.kubernetes.io/name].
  pod_labels: []
  # Paths and labels that the sessions above leave out, if their events are shared, such as [/user.slice, namespace=dev].
  exclude: []

history:
  max_age: 14d # of recorded time, so a wrong clock deletes nothing
  # A third of it keeps each sample's time to 10 ms, and the rest sums of minutes, hours and days.
  max_size: 2 GiB
  # Only sums are kept of what is older, even if there is room for its samples.
  # coarsen_after: 1d

# push:
#   fleet:
#     protocol: pyroscope  # or otlp
#     url: https://pyroscope.example.org:4040
#     tenant: prod
#     token_file: /etc/cgperf/push.token

# Holds the history, the sessions to restore, kept samples, uploads and http-token.
state_dir: /var/lib/cgperf

# A directory of this CPU's event tables, in the JSON format of perf's pmu-events.
# event_tables: /etc/cgperf/events

# Where the files that a recording names are looked for, by build id.
symbol_roots: [/]

# Servers to ask for the debug files of stripped programs. They learn the build ids of what runs here.
# Each is a URL, or has those of a push's keys that say how to call it, such as
# {url: 'https://symbols.example.org', ca: /etc/cgperf/ca.pem, headers: {X-Team: shop}}.
debuginfod_urls: []

# Whether to make a JVM write its perf map when its frames have no names, at most every 30 s.
attach_to_jvms: false

limits:
  # The whole process, rings included. The other sizes in memory are caps within it. `auto` is 768 MiB,
  # or three quarters of the limit on the daemon's own cgroup if that is less.
  memory: auto
  # Sessions, running or stopped.
  sessions: 1024
  # How long a stopped session is kept.
  expiry: 1h
  # One session's aggregates. Beyond this, rows fold into [other].
  session_memory: 64 MiB
  # One session's rings, over all CPUs, when the plan sizes them.
  ring_memory: 64 MiB
  # Cached symbols, unwind tables, source lines and JIT names. One table may take half.
  symbol_memory: 256 MiB
  # Samples queued for one slow reader. Beyond this it loses samples, and is told how many.
  stream_buffer: 64 MiB
  streams_per_session: 32
  # Cgroups that have series of their own on /metrics, for each session.
  metric_cgroups: 200
  # The most that `tasks` mode may cost before the plan uses a cgroup group instead.
  tasks_descriptors: 8192
  tasks_fork_time: 1ms
  # One session's kept samples. Beyond this, the oldest go.
  spool: 1 GiB
  # One imported file.
  upload: 4 GiB
  # Debug files fetched from debuginfod. Beyond this, the oldest go.
  debuginfod_cache: 2 GiB
  # For all sessions together: open streams, samples a second with every CPU busy, rings,
  # descriptors of events, and sums.
  streams: 256
  sample_rate: 1000000
  locked_memory: 1 GiB
  descriptors: 65536
  aggregate_memory: 1 GiB
  # One request.
  message_size: 4 MiB
  # Requests a second, for each identity.
  request_rate: 500
  # On /metrics.
  metric_series: 500
  # For a session that is started over TCP without a duration.
  remote_duration: 1h
  # CPUs that sampling may keep busy before rates are lowered. `auto` is a fiftieth, and at least one.
  cpu: auto

# presets:
#   lock-waits:
#     events: ['syscalls:sys_enter_futex']

# ratios:
#   faults_per_switch: {numerator: page-faults, denominator: context-switches}
