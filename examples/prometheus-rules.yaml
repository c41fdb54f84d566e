# Alerts on a coordinator's metrics. In a PrometheusRule, this file is the `spec`.
groups:
  - name: sluice
    rules:
      - alert: SluiceNoActiveCoordinator
        expr: absent(sluice_coordinator_active == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No coordinator is active. Nothing new starts, and upgrades on trial roll back at their timeout.
      - alert: SluiceStoreFailing
        expr: increase(sluice_store_commit_failures_total[10m]) > 0
        labels: {severity: critical}
        annotations:
          summary: The store has refused a commit. Look at the disk, or at etcd.
      - alert: SluiceRolloutHalted
        expr: sluice_rollouts{state="halted"} > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Failures have halted a rollout. See `sluice rollout list`.
      - alert: SluiceRestoreUnconfirmed
        expr: sluice_nodes_unconfirmed > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nothing is granted, since nodes have not reported after a restore. See `sluice node list`.
      - alert: SluiceManyNodesOffline
        expr: sum(sluice_nodes{state="offline"}) / sum(sluice_nodes) > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: More than a tenth of the nodes are offline, and each takes a slot of its pool.
      - alert: SluicePoolOverLimit
        expr: sluice_pool_unavailable > sluice_pool_max_unavailable
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.pool }} has more unavailable nodes than it allows, so no disruptive step can start.
      - alert: SluiceClusterUnreadable
        expr: sluice_clusters_unreadable > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The API of an added cluster cannot be read. See `sluice cluster list`.
      - alert: SluiceMtuDrift
        expr: sluice_nodes_mtu_drifted > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Nodes are not at their cluster's MTU, and may be losing large packets. See `sluice node list`.
