# promtool test rules deploy/prometheus/rules.test.yml
# Each case lists all that fires, so it also shows that the other alerts stay quiet.
rule_files: [rules.yml]
evaluation_interval: 1m
tests:
  - name: blips, a standby and a missing adapter alert no one
    interval: 1m
    input_series:
      - {series: 'up{job="gpusleuth-ship"}', values: 1x400 0x3 1x30}
      - {series: 'up{job="other"}', values: 0x435}
      - {series: gpusleuth_ship_kafka_up, values: 1x400 0x2 1x30}
      - {series: gpusleuth_ship_lag_seconds, values: 1x400 90x2 1x30}
      - {series: gpusleuth_ship_tick_age_seconds, values: 1x435}
      - {series: gpusleuth_ship_spool_bytes, values: 0x435}
      - {series: gpusleuth_ship_spool_limit_bytes, values: 0x435}
      - {series: 'gpusleuth_ship_dropped_rows_total{reason="shed_bulk"}', values: 0+5x435}
      - {series: 'gpusleuth_ship_source_state{source="journal",state="ok"}', values: 1x435}
      - {series: 'gpusleuth_ship_source_state{source="journal",state="failing"}', values: 0x435}
      - {series: 'gpusleuth_ship_source_state{source="pci",state="missing"}', values: 1x435}
      - {series: 'gpusleuth_stream_partitions{instance="a"}', values: 12x400 0x2 12x30}
      - {series: 'gpusleuth_stream_partitions{instance="b"}', values: 0x435}
      - {series: gpusleuth_stream_watermark_age_seconds, values: 2x400 400x2 2x30}
      - {series: gpusleuth_stream_dead_letters_total, values: 7x435}
      - {series: gpusleuth_stream_dropped_messages_total, values: 7x400 0x34}
      - {series: 'gpusleuth_act_active{instance="a"}', values: 1x435}
      - {series: 'gpusleuth_act_active{instance="b"}', values: 0x435}
      - {series: 'gpusleuth_act_idle_seconds{instance="a"}', values: 0x435}
      - {series: 'gpusleuth_act_receiver_up{receiver="ops"}', values: 0x435}
      - {series: 'gpusleuth_act_pages_waiting{receiver="ops"}', values: 0x400 1x2 0x30}
      - {series: 'gpusleuth_act_actions_total{kind="page",outcome="opened"}', values: 0+1x435}
      - {series: gpusleuth_act_drainer_up, values: 1x435}
      - {series: gpusleuth_act_breaker_tripped, values: 0x435}
      - {series: gpusleuth_act_audit_waiting, values: 0x400 3x9 0x24}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[8h])
        eval_time: 430m
        exp_samples: []

  - name: nothing runs
    interval: 1m
    promql_expr_test:
      - expr: &firing count without (alertstate, severity) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="GpusleuthStreamDown"}'}
          - {value: 1, labels: '{alertname="GpusleuthActDown"}'}
          - {value: 1, labels: '{alertname="GpusleuthFreshnessBurnsFast"}'}
          - {value: 1, labels: '{alertname="GpusleuthFreshnessBurnsSlowly"}'}

  - name: a long outage of Kafka is one alert of each kind, however many nodes there are
    interval: 1m
    input_series:
      - {series: 'gpusleuth_ship_kafka_up{instance="a"}', values: 0x20}
      - {series: 'gpusleuth_ship_kafka_up{instance="b"}', values: 0x20}
      - {series: 'gpusleuth_ship_source_state{instance="a",source="journal",state="ok"}', values: 1x20}
      - {series: 'gpusleuth_ship_source_state{instance="b",source="kernel_log",state="ok"}', values: 1x20}
      - {series: gpusleuth_ship_lag_seconds, values: 0+60x20}
      - {series: gpusleuth_ship_spool_bytes, values: 90x20}
      - {series: gpusleuth_ship_spool_limit_bytes, values: 100x20}
      - {series: 'gpusleuth_ship_dropped_rows_total{reason="shed_errors"}', values: 0x15 4x4}
      - {series: gpusleuth_stream_partitions, values: 12x20}
      - {series: gpusleuth_stream_watermark_age_seconds, values: 0+60x20}
      - {series: gpusleuth_act_active, values: 1x20}
      - {series: gpusleuth_act_idle_seconds, values: 0+60x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="GpusleuthShippersCutOff"}'}
          - {value: 1, labels: '{alertname="GpusleuthSpoolsFilling"}'}
          - {value: 1, labels: '{alertname="GpusleuthEvidenceLost",reason="shed_errors"}'}
          - {value: 1, labels: '{alertname="GpusleuthStreamBehind"}'}
          - {value: 1, labels: '{alertname="GpusleuthActDown"}'}
          - {value: 1, labels: '{alertname="GpusleuthDeliveryBurnsFast"}'}
          - {value: 1, labels: '{alertname="GpusleuthDeliveryBurnsSlowly"}'}
          - {value: 1, labels: '{alertname="GpusleuthFreshnessBurnsFast"}'}
          - {value: 1, labels: '{alertname="GpusleuthFreshnessBurnsSlowly"}'}
    alert_rule_test:
      - alertname: GpusleuthShippersCutOff
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Shippers that cannot write to Kafka: 2"
              runbook_url: docs/runbooks.md#shippers-cut-off

  - name: parts fail while the pipeline flows
    interval: 1m
    input_series:
      - {series: 'up{job="gpusleuth-ship"}', values: 0x35}
      - {series: gpusleuth_ship_kafka_up, values: 1x35}
      - {series: gpusleuth_ship_tick_age_seconds, values: 0+60x35}
      - {series: 'gpusleuth_ship_source_state{source="journal",state="ok"}', values: 0x35}
      - {series: 'gpusleuth_ship_source_state{source="journal",state="failing"}', values: 1x35}
      - {series: gpusleuth_stream_partitions, values: 12x35}
      - {series: gpusleuth_stream_watermark_age_seconds, values: 2x35}
      - {series: gpusleuth_stream_dead_letters_total, values: 0x30 1x4}
      - {series: gpusleuth_stream_dropped_messages_total, values: 0x30 1x4}
      - {series: gpusleuth_act_active, values: 1x35}
      - {series: gpusleuth_act_idle_seconds, values: 0x35}
      - {series: 'gpusleuth_act_receiver_up{receiver="ops"}', values: 0x35}
      - {series: 'gpusleuth_act_pages_waiting{receiver="ops"}', values: 2x35}
      - {series: 'gpusleuth_act_actions_total{kind="drain",outcome="failed"}', values: 0x30 1x4}
      - {series: gpusleuth_act_drainer_up, values: 0x35}
      - {series: gpusleuth_act_breaker_tripped, values: 1x35}
      - {series: gpusleuth_act_audit_waiting, values: 3x35}
    promql_expr_test:
      - expr: *firing
        eval_time: 35m
        exp_samples:
          - {value: 1, labels: '{alertname="GpusleuthShippersDown"}'}
          - {value: 1, labels: '{alertname="GpusleuthShippersStuck"}'}
          - {value: 1, labels: '{alertname="GpusleuthSourceFailing",source="journal"}'}
          - {value: 1, labels: '{alertname="GpusleuthKernelLogUnread"}'}
          - {value: 1, labels: '{alertname="GpusleuthDeadLetters"}'}
          - {value: 1, labels: '{alertname="GpusleuthMessagesExpired"}'}
          - {value: 1, labels: '{alertname="GpusleuthPagesUndelivered",receiver="ops"}'}
          - {value: 1, labels: '{alertname="GpusleuthActionsFailed",kind="drain"}'}
          - {value: 1, labels: '{alertname="GpusleuthDrainsDelayed"}'}
          - {value: 1, labels: '{alertname="GpusleuthBreakerTripped"}'}
          - {value: 1, labels: '{alertname="GpusleuthAuditWaiting"}'}
