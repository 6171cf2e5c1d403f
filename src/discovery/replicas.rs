//! The health and lag of the master's replicas, as probes and Sentinel show them.

use std::time::{Duration, Instant};

use super::history::History;
use super::input::{Link, Listed, Role};
use super::node::Node;
use crate::status::Replica;

const PATIENCE: Duration = Duration::from_secs(1);

/// A replica whose link is down stays readable until it is `max_lag` out of date, so that reads go
/// on while a dead master is being replaced.
pub(super) fn assess(
    listed: &Listed,
    node: Option<&Node>,
    master: &History,
    max_lag: Duration,
    now: Instant,
) -> Replica {
    let mut replica = Replica {
        address: listed.address.to_string(),
        healthy: false,
        priority: listed.priority,
        lag_bytes: None,
        lag_seconds: None,
        readable: false,
    };
    let Some(node) =
        node.filter(|n| n.problem.is_none() && n.silent_since(PATIENCE, now).is_none())
    else {
        return replica;
    };
    let Some((probe, asked)) = &node.answer else {
        return replica;
    };
    match (probe.role, &probe.lineage) {
        (Role::Replica { linked, ready }, Some(lineage)) if master.is_stream_of(lineage) => {
            let (bytes, behind) = master.lag(lineage.offset, *asked);
            let lag = node.linked.map(|at| behind.max(*asked - at));
            replica.healthy = linked && ready;
            replica.lag_bytes = Some(bytes);
            replica.lag_seconds = lag.map(|lag| lag.as_secs_f64());
            replica.readable = ready && lag.is_some_and(|lag| lag <= max_lag);
        }
        // Without offsets of our own, Sentinel's word must do.
        (Role::Undisclosed | Role::Replica { linked: true, .. }, None) => {
            replica.healthy = listed.up && listed.link == Link::Up;
            replica.readable = replica.healthy;
        }
        _ => {}
    }
    replica
}
