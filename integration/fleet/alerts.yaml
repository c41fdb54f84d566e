rule_files: [../../examples/prometheus-rules.yaml]
tests:
  - name: a standby is no alarm, and two are
    interval: 1m
    input_series:
      - {series: 'sluice_coordinator_active{instance="a"}', values: 1+0x5 0+0x9}
      - {series: 'sluice_coordinator_active{instance="b"}', values: 0+0x15}
    alert_rule_test:
      - {eval_time: 5m, alertname: SluiceNoActiveCoordinator}
      - eval_time: 10m
        alertname: SluiceNoActiveCoordinator
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No coordinator is active. Nothing new starts, and upgrades on trial roll back at their timeout.
  - name: a full pool is no alarm, and one over its limit is
    interval: 1m
    input_series:
      - {series: 'sluice_pool_max_unavailable{pool="a"}', values: 5+0x90}
      - {series: 'sluice_pool_unavailable{pool="a"}', values: 5+0x40 6+0x49}
    alert_rule_test:
      - {eval_time: 40m, alertname: SluicePoolOverLimit}
      - eval_time: 80m
        alertname: SluicePoolOverLimit
        exp_alerts:
          - exp_labels: {severity: warning, pool: a}
            exp_annotations:
              summary: Pool a has more unavailable nodes than it allows, so no disruptive step can start.
