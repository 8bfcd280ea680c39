# cgperfd with Prometheus, Pyroscope and Grafana, at http://127.0.0.1:3000.
# Load the image first: docker load < "$(deploy/package image)"
name: cgperf
services:
  cgperfd:
    image: localhost/cgperf:0.1.0
    hostname: compose
    command: [--config, /etc/cgperf/compose.yaml]
    pid: host
    cgroup: host
    cap_drop: [ALL]
    # SYS_ADMIN is needed only where kernel.perf_event_paranoid is over 2.
    cap_add: [PERFMON, BPF, SYS_PTRACE, DAC_READ_SEARCH, CHECKPOINT_RESTORE, SYSLOG, IPC_LOCK, SYS_NICE, SYS_ADMIN]
    security_opt: [apparmor=unconfined]
    restart: unless-stopped
    ports: ["127.0.0.1:7471:7471"]
    volumes:
      - ./cgperfd.yaml:/etc/cgperf/compose.yaml:ro
      - /sys/fs/cgroup:/sys/fs/cgroup:ro
      - /var/run/docker.sock:/var/run/docker.sock
      - cgperf:/var/lib/cgperf
  prometheus:
    image: prom/prometheus:v3.5.0
    volumes:
      - ../prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
  pyroscope:
    image: grafana/pyroscope:1.14.0
    volumes: [pyroscope:/data]
  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      PROMETHEUS_URL: http://prometheus:9090
      PROFILES_URL: http://pyroscope:4040
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/etc/grafana/dashboards:ro
volumes:
  cgperf:
  prometheus:
  pyroscope:
