global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  # The alerts and dashboards expect this name.
  - job_name: cgperf
    static_configs:
      - targets: [cgperfd:7471]
