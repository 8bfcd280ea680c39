# Every value here is the default. Check a change with `cgperfd --check --config FILE`.

listeners:
  # Whoever can open the socket can profile every process on the host. Its mode is 0660.
  socket: /run/cgperf/cgperf.sock
  # socket_group: perf
  # /metrics, /healthz and /readyz; or `off`.
  http: 127.0.0.1:7471

# Holds kept samples and uploads while their sessions exist.
state_dir: /var/lib/cgperf

# A directory of this CPU's event tables, in the JSON format of perf's pmu-events.
# event_tables: /etc/cgperf/events

# Where the files that a recording names are looked for, by build id.
symbol_roots: [/]

# Servers to ask for the debug files of stripped programs. They learn the build ids of what runs here.
debuginfod_urls: []

# Whether to make a JVM write its perf map when its frames have no names, at most every 30 s.
attach_to_jvms: false

limits:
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

# presets:
#   lock-waits:
#     events: ['syscalls:sys_enter_futex']

# ratios:
#   faults_per_switch: {numerator: page-faults, denominator: context-switches}

# Sessions that run whenever their cgroup exists. The keys are those of SessionSpec.
# sessions:
#   services:
#     cgroup: /system.slice
#     frequency: 19
