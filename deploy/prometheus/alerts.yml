groups:
  - name: cgperf
    rules:
      - alert: CgperfDown
        expr: up{job="cgperf"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: cgperfd on {{ $labels.instance }} does not answer.
      - alert: CgperfSessionDown
        expr: cgperf_declared_session_up == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The session {{ $labels.session }} on {{ $labels.instance }} is not running; the log says why.
      - alert: CgperfLosingSamples
        expr: >-
          (rate(cgperf_samples_lost_total[5m]) + rate(cgperf_source_lost_total[5m])
          + (rate(cgperf_samples_skipped_total[5m]) or 0 * rate(cgperf_samples_lost_total[5m])))
          > 0.01 * sum without (cgroup) (rate(cgperf_samples_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The session {{ $labels.session }} on {{ $labels.instance }} loses over 1% of its samples.
      - alert: CgperfHistoryFailing
        expr: increase(cgperf_history_dropped_total[5m]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: History cannot be written on {{ $labels.instance }}; the disk may be full.
      - alert: CgperfSessionStalled
        expr: cgperf_session_stalled == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The session {{ $labels.session }} on {{ $labels.instance }} makes no progress; its notes say why.
      - alert: CgperfShortOfMemory
        expr: cgperf_session_short_of_memory == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The session {{ $labels.session }} on {{ $labels.instance }} folds new rows for want of memory.
      - alert: CgperfPushBehind
        expr: cgperf_push_lag_seconds > 600
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Pushes from {{ $labels.instance }} to {{ $labels.target }} are over ten minutes behind.
      - alert: CgperfPushLosingWindows
        expr: sum without (outcome) (increase(cgperf_push_windows_total{outcome!="sent"}[10m])) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Windows from {{ $labels.instance }} were rejected by {{ $labels.target }}, or are too old for it.
      - alert: CgperfOverCpuBudget
        expr: cgperf_session_slowdown > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The session {{ $labels.session }} on {{ $labels.instance }} is slowed down by limits.cpu.
      - alert: CgperfConfigRefused
        expr: cgperf_config_current == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: cgperfd on {{ $labels.instance }} refused its new config, and would not restart with it.
      - alert: CgperfSeriesOmitted
        expr: cgperf_series_omitted > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: limits.metric_series leaves series out on {{ $labels.instance }}.
      - alert: CgperfRuntimeDown
        expr: cgperf_runtime_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: cgperfd on {{ $labels.instance }} cannot reach its {{ $labels.runtime }} socket, so new containers lack labels.
