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
    # SYS_ADMIN stands for PERFMON, BPF and CHECKPOINT_RESTORE, which Docker 20.10 does not know.
    cap_add: [SYS_ADMIN, SYS_PTRACE, DAC_READ_SEARCH, SYSLOG, IPC_LOCK, SYS_NICE]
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
