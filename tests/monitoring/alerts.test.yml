# Run with `promtool test rules`. Each check lists every alert that fires at that time.
rule_files: [../../dashboards/alerts.yml]
evaluation_interval: 1m

tests:
  - name: a proxy stops answering; other targets do not count
    interval: 1m
    input_series:
      - {series: 'up{job="j", instance="a"}', values: 1x5 0x30}
      - {series: 'masterline_build_info{job="j", instance="a"}', values: 1x5 stale}
      - {series: 'up{job="j", instance="other"}', values: 0x35}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 7m, exp_samples: []}
      - {expr: *firing, eval_time: 30m, exp_samples: [{labels: '{alertname="MasterlineDown"}', value: 1}]}

  - name: a short hold is quiet, and a lasting one is not
    interval: 1m
    input_series:
      - {series: 'masterline_route_state{job="j", instance="a", route="r", state="serving"}', values: 1x3 0 1x5 0x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 4m, exp_samples: []}
      - {expr: *firing, eval_time: 5m, exp_samples: []}
      - {expr: *firing, eval_time: 13m, exp_samples: [{labels: '{alertname="MasterlineNoMaster"}', value: 1}]}

  - name: one proxy stays on the old master
    interval: 1m
    input_series:
      - {series: 'masterline_master_info{job="j", instance="a", route="r", address="old"}', values: 1x20}
      - {series: 'masterline_master_info{job="j", instance="b", route="r", address="old"}', values: 1x9 stale}
      - {series: 'masterline_master_info{job="j", instance="b", route="r", address="new"}', values: _x10 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="MasterlineProxiesDisagree"}', value: 1}]}

  - name: one failover, seen by two proxies, with nothing lost
    interval: 1m
    input_series:
      - {series: 'masterline_failovers_total{job="j", instance="a", route="r", kind="unplanned"}', values: 0x10 1x60}
      - {series: 'masterline_failovers_total{job="j", instance="b", route="r", kind="unplanned"}', values: 0x10 1x60}
      - {series: 'masterline_interruptions_total{job="j", instance="a", route="r", kind="outage"}', values: 0x70}
      - {series: 'masterline_loss_verdicts_total{job="j", instance="a", route="r", verdict="lossless"}', values: 0x10 1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="MasterlineFailover"}', value: 1}]}
      - {expr: *firing, eval_time: 20m, exp_samples: []}

  - name: a failover loses writes
    interval: 1m
    input_series:
      - {series: 'masterline_loss_verdicts_total{job="j", instance="a", route="r", verdict="at_most"}', values: 0x10 1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="MasterlineWritesMayBeLost"}', value: 1}]}
      - {expr: *firing, eval_time: 30m, exp_samples: []}

  - name: the master restarts empty
    interval: 1m
    input_series:
      - {series: 'masterline_interruptions_total{job="j", instance="a", route="r", kind="empty_restart"}', values: 0x10 1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="MasterlineMasterRestartedEmpty"}', value: 1}]}

  - name: three sentinels dwindle to one, below the majority
    interval: 1m
    input_series:
      - {series: 'masterline_sentinels_known{job="j", instance="a", route="r"}', values: 3x60}
      - {series: 'masterline_sentinel_quorum{job="j", instance="a", route="r"}', values: 1x60}
      - {series: 'masterline_sentinels_reachable{job="j", instance="a", route="r"}', values: 3x19 2x19 1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - {expr: *firing, eval_time: 39m, exp_samples: [{labels: '{alertname="MasterlineTooFewSentinels"}', value: 1}]}
      - {expr: *firing, eval_time: 46m, exp_samples: [{labels: '{alertname="MasterlineQuorumLost"}', value: 1}, {labels: '{alertname="MasterlineTooFewSentinels"}', value: 1}]}

  - name: a majority answers, and the quorum is higher
    interval: 1m
    input_series:
      - {series: 'masterline_sentinels_known{job="j", instance="a", route="r"}', values: 5x20}
      - {series: 'masterline_sentinel_quorum{job="j", instance="a", route="r"}', values: 4x20}
      - {series: 'masterline_sentinels_reachable{job="j", instance="a", route="r"}', values: 4x9 3x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="MasterlineQuorumLost"}', value: 1}]}

  - name: a sentinel is stale, briefly and then for good
    interval: 1m
    input_series:
      - {series: 'masterline_sentinels_reachable{job="j", instance="a", route="r"}', values: 3x20}
      - {series: 'masterline_sentinels_agreeing{job="j", instance="a", route="r"}', values: 3 2 3x7 2x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 2m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="MasterlineSentinelsDisagree"}', value: 1}]}

  - name: a sentinel forbids subscribing
    interval: 1m
    input_series:
      - {series: 'masterline_sentinels_reachable{job="j", instance="a", route="r"}', values: 3x40}
      - {series: 'masterline_sentinels_subscribed{job="j", instance="a", route="r"}', values: 3x19 2x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 19m, exp_samples: []}
      - {expr: *firing, eval_time: 36m, exp_samples: [{labels: '{alertname="MasterlineEventsNotHeard"}', value: 1}]}

  - name: the only replica lags, then dies
    interval: 1m
    input_series:
      - {series: 'masterline_replicas_promotable{job="j", instance="a", route="r"}', values: 1x19 0x10}
      - {series: 'masterline_replica_lag_seconds{job="j", instance="a", route="r", address="n"}', values: 0x9 9x9 stale}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="MasterlineReplicaLagging"}', value: 1}]}
      - {expr: *firing, eval_time: 26m, exp_samples: [{labels: '{alertname="MasterlineNoPromotableReplica"}', value: 1}]}

  - name: requests are held, then in doubt, then expired
    interval: 1m
    input_series:
      - {series: 'masterline_disrupted_requests_total{job="j", instance="a", route="r", fate="held"}', values: 0+9x30}
      - {series: 'masterline_disrupted_requests_total{job="j", instance="a", route="r", fate="in_doubt"}', values: 0x10 1x60}
      - {series: 'masterline_disrupted_requests_total{job="j", instance="a", route="r", fate="expired"}', values: 0x20 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="MasterlineWritesInDoubt"}', value: 1}]}
      - {expr: *firing, eval_time: 22m, exp_samples: [{labels: '{alertname="MasterlineHoldExpired"}', value: 1}]}

  - name: the third incident is flapping, and planned failovers are not
    interval: 1m
    input_series:
      - {series: 'masterline_failovers_total{job="j", instance="a", route="r", kind="planned"}', values: 0 1 2 3x40}
      - {series: 'masterline_failovers_total{job="j", instance="a", route="r", kind="unplanned"}', values: 0x10 1x60}
      - {series: 'masterline_interruptions_total{job="j", instance="a", route="r", kind="aborted"}', values: 0x12 1x10 2x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: []}
      - {expr: *firing, eval_time: 25m, exp_samples: [{labels: '{alertname="MasterlineFlapping"}', value: 1}]}

  - name: an ACL refuses WAIT
    interval: 1m
    input_series:
      - {series: 'masterline_guard_waits_refused_total{job="j", instance="a", route="r"}', values: 0x10 1x60}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="MasterlineGuardNotEnforced"}', value: 1}]}

  - name: a node is down, and later a password is wrong
    interval: 1m
    input_series:
      - {series: 'masterline_upstream_failures_total{job="j", instance="a", route="r", leg="redis", cause="other"}', values: 0+5x20}
      - {series: 'masterline_upstream_failures_total{job="j", instance="a", route="r", leg="redis", cause="auth"}', values: 0x9 0+5x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 17m, exp_samples: [{labels: '{alertname="MasterlineUpstreamRejected"}', value: 1}]}

  - name: clients leave, pass a limit, and are refused by a new master
    interval: 1m
    input_series:
      - {series: 'masterline_clients_closed_total{job="j", instance="a", route="r", reason="left"}', values: 0+9x30}
      - {series: 'masterline_clients_closed_total{job="j", instance="a", route="r", reason="held_limit"}', values: 0x10 1x60}
      - {series: 'masterline_clients_closed_total{job="j", instance="a", route="r", reason="replay_refused"}', values: 0x20 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 10m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="MasterlineLimitReached"}', value: 1}]}
      - {expr: *firing, eval_time: 22m, exp_samples: [{labels: '{alertname="MasterlineReplayRefused"}', value: 1}]}

  - name: a reload is refused, and later put right
    interval: 1m
    input_series:
      - {series: 'masterline_last_reload_successful{job="j", instance="a"}', values: 1x9 0x9 1x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 12m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="MasterlineReloadFailed"}', value: 1}]}
      - {expr: *firing, eval_time: 21m, exp_samples: []}

  - name: a certificate enters its last week, and is replaced
    interval: 1m
    input_series:
      - {series: 'masterline_certificate_expiry_timestamp_seconds{job="j", instance="a", route="r", leg="client"}', values: 605400x19 9999999x5}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 12m, exp_samples: [{labels: '{alertname="MasterlineCertificateExpiring"}', value: 1}]}
      - {expr: *firing, eval_time: 21m, exp_samples: []}
    alert_rule_test:
      - alertname: MasterlineCertificateExpiring
        eval_time: 20m
      - alertname: MasterlineCertificateExpiring
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: j, instance: a, route: r, leg: client}
            exp_annotations:
              summary: A certificate expires within a week.
              description: The certificate of a on the client leg of r has 6d 23h 55m 0s left.
              runbook: docs/runbook.md#masterlinecertificateexpiring

  - name: descriptors run low; other processes do not count
    interval: 1m
    input_series:
      - {series: 'masterline_build_info{job="j", instance="a"}', values: 1x20}
      - {series: 'process_max_fds{job="j", instance="a"}', values: 100x20}
      - {series: 'process_open_fds{job="j", instance="a"}', values: 50x9 90x10}
      - {series: 'process_max_fds{job="j", instance="other"}', values: 100x20}
      - {series: 'process_open_fds{job="j", instance="other"}', values: 99x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: [{labels: '{alertname="MasterlineDescriptorsLow"}', value: 1}]}
