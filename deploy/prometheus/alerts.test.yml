# promtool test rules deploy/prometheus/alerts.test.yml
# All is well for ten minutes, and then everything goes wrong.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'cgperf_samples_total{instance="a", session="s", cgroup="/"}', values: 0+1000x40}
      - {series: 'cgperf_samples_lost_total{instance="a", session="s"}', values: 0x40}
      - {series: 'cgperf_push_windows_total{instance="a", target="t", outcome="sent"}', values: 0+6x40}
      - {series: 'up{job="cgperf", instance="a"}', values: 1x9 0x30}
      - {series: 'cgperf_declared_session_up{instance="a", session="s"}', values: 1x9 0x30}
      - {series: 'cgperf_source_lost_total{instance="a", session="s"}', values: 0+6x40}
      - {series: 'cgperf_samples_skipped_total{instance="a", session="s"}', values: _x10 6+6x30}
      - {series: 'cgperf_history_dropped_total{instance="a", session="s"}', values: 0x9 10+10x30}
      - {series: 'cgperf_push_lag_seconds{instance="a", target="t"}', values: 0x9 60+60x30}
      - {series: 'cgperf_push_windows_total{instance="a", target="t", outcome="expired"}', values: 0x9 6+6x30}
      - {series: 'cgperf_session_slowdown{instance="a", session="s"}', values: _x10 2x30}
      - {series: 'cgperf_session_stalled{instance="a", session="s"}', values: _x10 1x30}
      - {series: 'cgperf_session_short_of_memory{instance="a", session="s"}', values: _x10 1x30}
      - {series: 'cgperf_config_current{instance="a"}', values: 1x9 0x30}
      - {series: 'cgperf_series_omitted{instance="a"}', values: 0x9 7x30}
      - {series: 'cgperf_runtime_up{instance="a", runtime="cri"}', values: 1x9 0x30}
    alert_rule_test:
      - {alertname: CgperfDown, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, job: cgperf}
            exp_annotations:
              summary: cgperfd on a does not answer.
      - {alertname: CgperfSessionDown, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfSessionDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, session: s}
            exp_annotations:
              summary: The session s on a is not running; the log says why.
      - {alertname: CgperfSessionStalled, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfSessionStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, session: s}
            exp_annotations:
              summary: The session s on a makes no progress; its notes say why.
      - {alertname: CgperfShortOfMemory, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfShortOfMemory
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, session: s}
            exp_annotations:
              summary: The session s on a folds new rows for want of memory.
      - {alertname: CgperfLosingSamples, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfLosingSamples
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, session: s}
            exp_annotations:
              summary: The session s on a loses over 1% of its samples.
      - {alertname: CgperfHistoryFailing, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfHistoryFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, session: s}
            exp_annotations:
              summary: History cannot be written on a; the disk may be full.
      - {alertname: CgperfPushBehind, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfPushBehind
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, target: t}
            exp_annotations:
              summary: Pushes from a to t are over ten minutes behind.
      - {alertname: CgperfPushLosingWindows, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfPushLosingWindows
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, target: t}
            exp_annotations:
              summary: Windows from a were rejected by t, or are too old for it.
      - {alertname: CgperfOverCpuBudget, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfOverCpuBudget
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, session: s}
            exp_annotations:
              summary: The session s on a is slowed down by limits.cpu.
      - {alertname: CgperfConfigRefused, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfConfigRefused
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: cgperfd on a refused its new config, and would not restart with it.
      - {alertname: CgperfSeriesOmitted, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfSeriesOmitted
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: limits.metric_series leaves series out on a.
      - {alertname: CgperfRuntimeDown, eval_time: 9m, exp_alerts: []}
      - alertname: CgperfRuntimeDown
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, runtime: cri}
            exp_annotations:
              summary: cgperfd on a cannot reach its cri socket, so new containers lack labels.
