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
  - interval: 1m
    input_series:
      - {series: 'sluice_store_commit_failures_total', values: 0+0x75 1+0x10}
    alert_rule_test:
      - {eval_time: 9m, alertname: SluiceStoreFailing}
      - eval_time: 80m
        alertname: SluiceStoreFailing
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The store has refused a commit. Look at the disk, or at etcd.
  - interval: 1m
    input_series:
      - {series: 'sluice_rollouts{state="halted"}', values: 0+0x10 1+0x80}
    alert_rule_test:
      - {eval_time: 9m, alertname: SluiceRolloutHalted}
      - eval_time: 80m
        alertname: SluiceRolloutHalted
        exp_alerts:
          - exp_labels: {severity: warning, state: halted}
            exp_annotations:
              summary: Failures have halted a rollout. See `sluice rollout list`.
  - interval: 1m
    input_series:
      - {series: 'sluice_nodes_unconfirmed', values: 0+0x10 1+0x80}
    alert_rule_test:
      - {eval_time: 9m, alertname: SluiceRestoreUnconfirmed}
      - eval_time: 80m
        alertname: SluiceRestoreUnconfirmed
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Nothing is granted, since nodes have not reported after a restore. See `sluice node list`.
  - interval: 1m
    input_series:
      - {series: 'sluice_nodes{state="online"}', values: 9+0x90}
      - {series: 'sluice_nodes{state="offline"}', values: 1+0x10 2+0x80}
    alert_rule_test:
      - {eval_time: 9m, alertname: SluiceManyNodesOffline}
      - eval_time: 80m
        alertname: SluiceManyNodesOffline
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: More than a tenth of the nodes are offline, and each takes a slot of its pool.
  - interval: 1m
    input_series:
      - {series: 'sluice_clusters_unreadable', values: 0+0x10 1+0x80}
    alert_rule_test:
      - {eval_time: 9m, alertname: SluiceClusterUnreadable}
      - eval_time: 80m
        alertname: SluiceClusterUnreadable
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The API of an added cluster cannot be read. See `sluice cluster list`.
  - interval: 1m
    input_series:
      - {series: 'sluice_nodes_mtu_drifted', values: 0+0x10 1+0x80}
    alert_rule_test:
      - {eval_time: 9m, alertname: SluiceMtuDrift}
      - eval_time: 80m
        alertname: SluiceMtuDrift
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Nodes are not at their cluster's MTU, and may be losing large packets. See `sluice node list`.
