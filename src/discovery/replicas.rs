//! The health and lag of the master's replicas, as probes and Sentinel show them.

use std::time::{Duration, Instant};

use super::history::OffsetHistory;
use super::input::{ListedReplica, MasterLink, Role, Roster};
use super::node::Node;
use super::{Discovery, guard};
use crate::address::Address;
use crate::status::Replica;

/// A replica that leaves a probe unanswered for this long serves no reads.
const UNREADABLE_AFTER: Duration = Duration::from_secs(1);

impl Discovery {
    pub(super) fn update_replicas(&mut self, now: Instant) {
        if let Some(report) = self.best_report() {
            self.down_after = report.down_after;
        }
        let Some(elected) = self.election.elected() else {
            return;
        };
        let master = match (&self.early, &self.generation) {
            (Some(_), Some(generation)) => &generation.master.address,
            _ => &elected.claim.address,
        };
        let acknowledging =
            (self.nodes.get(master).and_then(Node::probe)).map_or(0, |probe| probe.acknowledging);
        let rosters = || {
            (self.sentinels.views.values())
                .filter(|view| view.report_on(&elected.claim).is_some())
                .filter_map(|view| view.roster.as_ref())
        };
        let durability = self.settings.durability;
        let count = |roster: &Roster| {
            let listed = guard::count(&roster.replicas, acknowledging, self.down_after, durability);
            match roster.hides_replicas {
                true => listed.max(acknowledging),
                false => listed,
            }
        };
        let failing_over = self.sentinels.shows_failover();
        self.guard_policy
            .recount(rosters().map(count).max(), failing_over, now);
        // A sentinel that was reset, or has just switched, lists none for a while.
        let longest = rosters().map(|r| &r.replicas).max_by_key(|list| list.len());
        if let Some(listed) = longest.filter(|listed| !listed.is_empty() || acknowledging == 0) {
            self.replicas.clone_from(listed);
        }
        // Until the announcement, the sentinels list the two nodes in each other's place.
        for replica in self.replicas.iter_mut().filter(|it| it.address == *master) {
            replica.address.clone_from(&elected.claim.address);
        }
        self.replicas.sort_by(|a, b| a.address.cmp(&b.address));
        self.replicas.retain(|replica| replica.address != *master);
    }

    pub(super) fn assess_replicas(
        &self,
        now: Instant,
    ) -> impl Iterator<Item = (&Address, Replica)> {
        self.generation.iter().flat_map(move |generation| {
            self.replicas.iter().map(move |listed| {
                let node = self.nodes.get(&listed.address);
                let max_lag = self.settings.max_replica_lag;
                let status = assess(listed, node, &generation.history, max_lag, now);
                (&listed.address, status)
            })
        })
    }
}

/// A replica whose link is down stays readable until it is `max_lag` out of date, so that reads go
/// on while a dead master is being replaced.
fn assess(
    listed: &ListedReplica,
    node: Option<&Node>,
    master: &OffsetHistory,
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
        node.filter(|n| n.problem.is_none() && n.silent_since(UNREADABLE_AFTER, now).is_none())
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
        // The replica hides its offsets, so its health is what Sentinel reports.
        (Role::Undisclosed | Role::Replica { linked: true, .. }, None) => {
            replica.healthy = listed.up && listed.link == MasterLink::Up;
            replica.readable = replica.healthy;
        }
        _ => {}
    }
    replica
}
