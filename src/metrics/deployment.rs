//! The series that describe a route's master, sentinels and replicas as they are now.

use super::exposition::Scope;
use crate::status::{Failures, Replica, RouteStatus, Sentinel, State};

pub fn export(status: &RouteStatus, out: &mut Scope) {
    for (state, label) in [
        (State::Starting, "starting"),
        (State::Serving, "serving"),
        (State::HoldingWrites, "holding_writes"),
        (State::NoMaster, "no_master"),
    ] {
        out.with("state", label).gauge(
            "route_state",
            "1 for the state that the route is in.",
            status.state == state,
        );
    }
    if let Some(master) = &status.master {
        out.with("address", &master.address).gauge(
            "master_info",
            "The last node that Sentinel elected and that confirmed the role.",
            true,
        );
        out.gauge(
            "master_epoch",
            "Sentinel's config-epoch for that node.",
            master.epoch,
        );
    }
    out.gauge(
        "hold_timeout_seconds",
        "How long a request may wait for a master.",
        status.hold_timeout_seconds,
    );
    out.counter(
        "hold_seconds_total",
        "Time during which writes were held.",
        status.held_seconds,
    );
    out.gauge(
        "guard_replicas",
        "Replicas that must confirm each write; 0 while the guard is off.",
        status.guard.map_or(0, |guard| guard.replicas),
    );
    export_failures(status.redis_failures, &mut out.with("leg", "redis"));
    export_failures(status.sentinel_failures, &mut out.with("leg", "sentinel"));
    export_sentinels(status, out);
    export_replicas(&status.replicas, out);
}

fn export_failures(Failures { auth, tls, other }: Failures, out: &mut Scope) {
    for (cause, count) in [("auth", auth), ("tls", tls), ("other", other)] {
        out.with("cause", cause).counter(
            "upstream_failures_total",
            "Masterline's own checks of nodes and polls of sentinels that failed.",
            count,
        );
    }
}

fn export_sentinels(status: &RouteStatus, out: &mut Scope) {
    let count = |test: fn(&&Sentinel) -> bool| status.sentinels.iter().filter(test).count();
    out.gauge(
        "sentinels_known",
        "Sentinels that are configured or learned.",
        status.sentinels.len(),
    );
    out.gauge(
        "sentinels_reachable",
        "Sentinels that answered their last poll.",
        count(|sentinel| sentinel.reachable),
    );
    out.gauge(
        "sentinels_agreeing",
        "Reachable sentinels that name the master in use, at its epoch.",
        count(|sentinel| sentinel.agrees),
    );
    out.gauge(
        "sentinels_subscribed",
        "Sentinels whose failover events arrive.",
        count(|sentinel| sentinel.subscribed),
    );
    out.gauge_if_known(
        "sentinel_quorum",
        "Sentinels that must find the master down for a failover to start.",
        status.quorum,
    );
    out.gauge_if_known(
        "sentinel_down_after_seconds",
        "How long Sentinel waits for the master before it finds it down.",
        status.down_after_seconds,
    );
}

fn export_replicas(replicas: &[Replica], out: &mut Scope) {
    let promotable = |replica: &&Replica| replica.healthy && replica.priority > 0;
    out.gauge(
        "replicas_known",
        "Replicas that Sentinel lists.",
        replicas.len(),
    );
    out.gauge(
        "replicas_promotable",
        "Healthy replicas with a priority above 0.",
        replicas.iter().filter(promotable).count(),
    );
    for replica in replicas {
        let mut out = out.with("address", &replica.address);
        out.gauge(
            "replica_healthy",
            "1 while the replica answers and replicates from the master.",
            replica.healthy,
        );
        out.gauge(
            "replica_priority",
            "Sentinel promotes the lowest first, and never one at 0.",
            replica.priority,
        );
        out.gauge_if_known(
            "replica_lag_bytes",
            "Replication data that the replica lacks.",
            replica.lag_bytes,
        );
        out.gauge_if_known(
            "replica_lag_seconds",
            "For how long the master has had something that the replica lacks.",
            replica.lag_seconds,
        );
    }
}
