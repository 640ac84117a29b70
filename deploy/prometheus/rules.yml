# Alerts on gpusleuth itself. Send them by a way that does not depend on `act`.
groups:
  - name: gpusleuth-ship
    rules:
      # These count nodes, so that one outage is one alert.
      - alert: GpusleuthShippersDown
        expr: count(up{job="gpusleuth-ship"} == 0)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Shippers that do not answer: {{ $value }}"
          runbook_url: docs/runbooks.md#shippers-down
      - alert: GpusleuthShippersStuck
        expr: count(gpusleuth_ship_tick_age_seconds > 60)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Shippers whose loop stands still: {{ $value }}"
          runbook_url: docs/runbooks.md#shippers-down
      - alert: GpusleuthShippersCutOff
        expr: count(gpusleuth_ship_kafka_up == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Shippers that cannot write to Kafka: {{ $value }}"
          runbook_url: docs/runbooks.md#shippers-cut-off
      - alert: GpusleuthSpoolsFilling
        expr: count(gpusleuth_ship_spool_bytes > 0.8 * gpusleuth_ship_spool_limit_bytes)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Spools over 80% full: {{ $value }}"
          runbook_url: docs/runbooks.md#shippers-cut-off
      - alert: GpusleuthEvidenceLost
        expr: >-
          count by (reason) (increase(gpusleuth_ship_dropped_rows_total{reason!="shed_bulk"}[15m]) > 0)
        labels: {severity: warning}
        annotations:
          summary: "Shippers that gave up rows as {{ $labels.reason }}: {{ $value }}"
          runbook_url: docs/runbooks.md#evidence-lost
      - alert: GpusleuthSourceFailing
        expr: count by (source) (gpusleuth_ship_source_state{state="failing"} == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes where {{ $labels.source }} fails: {{ $value }}"
          runbook_url: docs/runbooks.md#source-failing
      - alert: GpusleuthKernelLogUnread
        expr: >-
          count(gpusleuth_ship_kafka_up unless on (job, instance)
          gpusleuth_ship_source_state{source=~"kernel_log|journal", state="ok"} == 1)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Nodes whose kernel log is not read: {{ $value }}"
          runbook_url: docs/runbooks.md#kernel-log-unread
      # Objective: for 99.5% of the shippers' time, Kafka is at most a minute behind.
      - record: gpusleuth:delivery_misses:ratio
        expr: avg(gpusleuth_ship_lag_seconds > bool 60)
      - record: gpusleuth:delivery_misses:ratio_5m
        expr: avg_over_time(gpusleuth:delivery_misses:ratio[5m])
      - record: gpusleuth:delivery_misses:ratio_30m
        expr: avg_over_time(gpusleuth:delivery_misses:ratio[30m])
      - record: gpusleuth:delivery_misses:ratio_1h
        expr: avg_over_time(gpusleuth:delivery_misses:ratio[1h])
      - record: gpusleuth:delivery_misses:ratio_6h
        expr: avg_over_time(gpusleuth:delivery_misses:ratio[6h])
      - alert: GpusleuthDeliveryBurnsFast
        expr: >-
          gpusleuth:delivery_misses:ratio_1h > 14.4 * 0.005
          and gpusleuth:delivery_misses:ratio_5m > 14.4 * 0.005
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The delivery objective's 30-day budget will be gone in two days"
          runbook_url: docs/runbooks.md#delivery-objective
      - alert: GpusleuthDeliveryBurnsSlowly
        expr: >-
          gpusleuth:delivery_misses:ratio_6h > 6 * 0.005
          and gpusleuth:delivery_misses:ratio_30m > 6 * 0.005
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The delivery objective's 30-day budget will be gone in five days"
          runbook_url: docs/runbooks.md#delivery-objective

  - name: gpusleuth-stream
    rules:
      - alert: GpusleuthStreamDown
        expr: absent(gpusleuth_stream_partitions > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No worker owns a partition, so nothing is judged"
          runbook_url: docs/runbooks.md#stream-down
      - alert: GpusleuthStreamBehind
        expr: max(gpusleuth_stream_watermark_age_seconds) > 300
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Verdicts are {{ $value | humanizeDuration }} behind"
          runbook_url: docs/runbooks.md#stream-behind
      - alert: GpusleuthMessagesExpired
        expr: sum(increase(gpusleuth_stream_dropped_messages_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Messages expired before they were read"
          runbook_url: docs/runbooks.md#evidence-lost
      - alert: GpusleuthDeadLetters
        expr: sum(increase(gpusleuth_stream_dead_letters_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "The workers set messages aside"
          runbook_url: docs/runbooks.md#dead-letters
      # Objective: 99.5% of the time, no partition is over a minute behind. No worker is a miss.
      - record: gpusleuth:freshness_misses:ratio
        expr: (max(gpusleuth_stream_watermark_age_seconds) > bool 60) or vector(1)
      - record: gpusleuth:freshness_misses:ratio_5m
        expr: avg_over_time(gpusleuth:freshness_misses:ratio[5m])
      - record: gpusleuth:freshness_misses:ratio_30m
        expr: avg_over_time(gpusleuth:freshness_misses:ratio[30m])
      - record: gpusleuth:freshness_misses:ratio_1h
        expr: avg_over_time(gpusleuth:freshness_misses:ratio[1h])
      - record: gpusleuth:freshness_misses:ratio_6h
        expr: avg_over_time(gpusleuth:freshness_misses:ratio[6h])
      - alert: GpusleuthFreshnessBurnsFast
        expr: >-
          gpusleuth:freshness_misses:ratio_1h > 14.4 * 0.005
          and gpusleuth:freshness_misses:ratio_5m > 14.4 * 0.005
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The freshness objective's 30-day budget will be gone in two days"
          runbook_url: docs/runbooks.md#freshness-objective
      - alert: GpusleuthFreshnessBurnsSlowly
        expr: >-
          gpusleuth:freshness_misses:ratio_6h > 6 * 0.005
          and gpusleuth:freshness_misses:ratio_30m > 6 * 0.005
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The freshness objective's 30-day budget will be gone in five days"
          runbook_url: docs/runbooks.md#freshness-objective

  - name: gpusleuth-act
    rules:
      - alert: GpusleuthActDown
        expr: absent(gpusleuth_act_active == 1 and gpusleuth_act_idle_seconds < 120)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No act is at work, so incidents page no one"
          runbook_url: docs/runbooks.md#act-down
      - alert: GpusleuthPagesUndelivered
        expr: >-
          max by (receiver) (gpusleuth_act_receiver_up == 0 and gpusleuth_act_pages_waiting > 0)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Pages wait for {{ $labels.receiver }}"
          runbook_url: docs/runbooks.md#pages-undelivered
      - alert: GpusleuthActionsFailed
        expr: >-
          sum by (kind) (increase(gpusleuth_act_actions_total{outcome=~"failed|unreadable"}[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "act gave up on a {{ $labels.kind }}"
          runbook_url: docs/runbooks.md#actions-failed
      - alert: GpusleuthDrainsDelayed
        expr: min(gpusleuth_act_drainer_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A drain gets no answer from the scheduler or the store"
          runbook_url: docs/runbooks.md#actions-failed
      - alert: GpusleuthBreakerTripped
        expr: max(gpusleuth_act_breaker_tripped) == 1
        labels: {severity: warning}
        annotations:
          summary: "Nothing is drained until a person resets the breaker"
          runbook_url: docs/runbooks.md#breaker-tripped
      - alert: GpusleuthAuditWaiting
        expr: max(gpusleuth_act_audit_waiting) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Audit entries do not reach the store"
          runbook_url: docs/runbooks.md#audit-waiting
