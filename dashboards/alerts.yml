# What is true of a deployment fires once for all its proxies. They are told apart from those of
# another deployment with the same master name by `job`, and by `cluster` and `namespace` if present.
groups:
  - name: masterline
    rules:
      - alert: MasterlineDown
        expr: up == 0 and on (job, instance) max_over_time(masterline_build_info[1d])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A proxy does not answer scrapes.
          description: "The admin port of {{ $labels.instance }} has not answered for 2 minutes."
          runbook: docs/runbook.md#masterlinedown

      - alert: MasterlineNoMaster
        expr: masterline_route_state{state="serving"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A route has no master for writes.
          description: "{{ $labels.instance }} has had no master for {{ $labels.route }} for a minute."
          runbook: docs/runbook.md#masterlinenomaster

      - alert: MasterlineProxiesDisagree
        expr: |
          count by (cluster, namespace, job, route) (count by (cluster, namespace, job, route, address) (masterline_master_info)) > 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Proxies forward to different masters.
          description: "The proxies of {{ $labels.route }} use {{ $value }} different masters."
          runbook: docs/runbook.md#masterlineproxiesdisagree

      - alert: MasterlineWritesMayBeLost
        expr: |
          max by (cluster, namespace, job, route) (increase(masterline_loss_verdicts_total{verdict="at_most"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A failover may have lost acknowledged writes.
          description: "The new master of {{ $labels.route }} lacks some of what the old one had."
          runbook: docs/runbook.md#masterlinewritesmaybelost

      - alert: MasterlineMasterRestartedEmpty
        expr: |
          max by (cluster, namespace, job, route) (increase(masterline_interruptions_total{kind="empty_restart"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A master restarted without its data.
          description: "The master of {{ $labels.route }} came back empty, and its replicas copy it."
          runbook: docs/runbook.md#masterlinemasterrestartedempty

      - alert: MasterlineQuorumLost
        expr: |
          max by (cluster, namespace, job, route) (masterline_sentinels_reachable) < max by (cluster, namespace, job, route) (masterline_sentinel_quorum)
          or max by (cluster, namespace, job, route) (masterline_sentinels_reachable) <= max by (cluster, namespace, job, route) (masterline_sentinels_known) / 2
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Too few sentinels answer for a failover.
          description: "No proxy reaches more than {{ $value }} of the sentinels of {{ $labels.route }}."
          runbook: docs/runbook.md#masterlinequorumlost

      - alert: MasterlineNoPromotableReplica
        expr: max by (cluster, namespace, job, route) (masterline_replicas_promotable) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica could take over.
          description: "{{ $labels.route }} has no healthy replica with a priority above 0."
          runbook: docs/runbook.md#masterlinenopromotablereplica

      - alert: MasterlineHoldExpired
        expr: |
          sum by (cluster, namespace, job, route) (increase(masterline_disrupted_requests_total{fate="expired"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests failed because no master came in time.
          description: "Clients of {{ $labels.route }} got errors after waiting for the hold timeout."
          runbook: docs/runbook.md#masterlineholdexpired

      - alert: MasterlineWritesInDoubt
        expr: |
          sum by (cluster, namespace, job, route) (increase(masterline_disrupted_requests_total{fate="in_doubt"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Writes may or may not have run.
          description: "Writes to {{ $labels.route }} were sent and never confirmed."
          runbook: docs/runbook.md#masterlinewritesindoubt

      - alert: MasterlineFlapping
        expr: |
          max by (cluster, namespace, job, route) (sum without (kind) (increase(masterline_failovers_total{kind="unplanned"}[30m]))
            + sum without (kind) (increase(masterline_interruptions_total[30m]))) > 2.9
        labels: {severity: warning}
        annotations:
          summary: A master keeps failing.
          description: "{{ $labels.route }} had three or more unplanned failovers or interruptions in 30 minutes."
          runbook: docs/runbook.md#masterlineflapping

      - alert: MasterlineTooFewSentinels
        expr: masterline_sentinels_reachable < 3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Fewer than three sentinels answer.
          description: "{{ $labels.instance }} reaches {{ $value }} of the sentinels of {{ $labels.route }}."
          runbook: docs/runbook.md#masterlinetoofewsentinels

      - alert: MasterlineSentinelsDisagree
        expr: masterline_sentinels_reachable - masterline_sentinels_agreeing > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Sentinels name another master.
          description: "{{ $value }} of the sentinels of {{ $labels.route }} disagree with the master that {{ $labels.instance }} uses."
          runbook: docs/runbook.md#masterlinesentinelsdisagree

      - alert: MasterlineEventsNotHeard
        expr: masterline_sentinels_reachable - masterline_sentinels_subscribed > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Sentinel's events do not arrive.
          description: "{{ $labels.instance }} can only poll {{ $value }} of the sentinels of {{ $labels.route }}, so a planned failover may lose writes."
          runbook: docs/runbook.md#masterlineeventsnotheard

      - alert: MasterlineReplicaLagging
        expr: max by (cluster, namespace, job, route, address) (masterline_replica_lag_seconds) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica is far behind.
          description: "{{ $labels.address }} is {{ $value | humanizeDuration }} behind the master of {{ $labels.route }}."
          runbook: docs/runbook.md#masterlinereplicalagging

      - alert: MasterlineGuardNotEnforced
        expr: increase(masterline_guard_waits_refused_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: An ACL refuses the guard's WAIT.
          description: "{{ $labels.instance }} cannot confirm that replicas of {{ $labels.route }} have a client's writes."
          runbook: docs/runbook.md#masterlineguardnotenforced

      - alert: MasterlineUpstreamRejected
        expr: increase(masterline_upstream_failures_total{cause=~"auth|tls"}[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Logging in or TLS towards Redis or Sentinel fails.
          description: "The checks of {{ $labels.instance }} on the {{ $labels.leg }} leg of {{ $labels.route }} fail with cause {{ $labels.cause }}."
          runbook: docs/runbook.md#masterlineupstreamrejected

      - alert: MasterlineReplayRefused
        expr: |
          sum by (cluster, namespace, job, route) (increase(masterline_clients_closed_total{reason="replay_refused"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A node refused clients that another had accepted.
          description: "Clients of {{ $labels.route }} were closed because their credentials or state were refused."
          runbook: docs/runbook.md#masterlinereplayrefused

      - alert: MasterlineLimitReached
        expr: increase(masterline_clients_closed_total{reason=~".+_limit"}[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Clients were closed for passing a limit.
          description: "{{ $labels.instance }} closed clients of {{ $labels.route }} with reason {{ $labels.reason }}."
          runbook: docs/runbook.md#masterlinelimitreached

      - alert: MasterlineReloadFailed
        expr: masterline_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A reload was refused.
          description: "{{ $labels.instance }} runs on its former settings, and would not start on the present ones."
          runbook: docs/runbook.md#masterlinereloadfailed

      - alert: MasterlineCertificateExpiring
        expr: masterline_certificate_expiry_timestamp_seconds - time() < 7 * 86400
        labels: {severity: warning}
        annotations:
          summary: A certificate expires within a week.
          description: "The certificate of {{ $labels.instance }} on the {{ $labels.leg }} leg of {{ $labels.route }} has {{ $value | humanizeDuration }} left."
          runbook: docs/runbook.md#masterlinecertificateexpiring

      - alert: MasterlineDescriptorsLow
        expr: process_open_fds / process_max_fds > 0.8 and on (job, instance) masterline_build_info
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A proxy is running out of file descriptors.
          description: "{{ $labels.instance }} uses {{ $value | humanizePercentage }} of its limit."
          runbook: docs/runbook.md#masterlinedescriptorslow

      - alert: MasterlineFailover
        expr: |
          max by (cluster, namespace, job, route, kind) (increase(masterline_failovers_total[5m])) > 0
        labels: {severity: info}
        annotations:
          summary: A failover happened.
          description: "{{ $labels.route }} has a new master, after a failover of kind {{ $labels.kind }}."
          runbook: docs/runbook.md#masterlinefailover
