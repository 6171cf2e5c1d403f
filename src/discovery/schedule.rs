//! Which peers to ask, and how often: seldom while all is well, and often while it matters.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::gate::{HoldReason, STUCK_AFTER};
use super::input::{Cause, Problem, SubscriptionState};
use super::node::Node;
use super::{Action, Discovery};
use crate::address::Address;
use crate::timing::{POLL_CLOSELY, STRAGGLERS};

/// The usual time between polls: short enough that a sentinel's silence arms the guard in time.
const POLL: Duration = Duration::from_millis(200);
const PROBE_REPLICA: Duration = Duration::from_secs(1);
const PROBE_MASTER: Duration = Duration::from_millis(500);
const PROBE_CLOSELY: Duration = Duration::from_millis(25);
/// Offset samples during a hold decide the fate of writes that are answered late.
const SAMPLE: Duration = Duration::from_millis(5);
/// The nodes of a switchover change places within a few milliseconds, and clients wait for that.
const PROBE_EAGERLY: Duration = Duration::from_millis(1);
/// A hold that lasts longer than this is watched at the pace of `POLL`.
const URGENT_FOR: Duration = Duration::from_secs(5);
/// Each try after a failed handshake or login costs the peer a new connection.
const RETRY_MISCONFIGURED: Duration = Duration::from_secs(1);
/// How often timeouts are checked while a question is unanswered.
const TICK: Duration = Duration::from_millis(50);
/// The least time between the rounds of questions that workers' suspicions cause.
const SUSPICION_INTERVAL: Duration = Duration::from_millis(20);

impl Discovery {
    pub(super) fn handle_suspicion(&mut self, now: Instant) {
        if self.suspected.is_some_and(|pending| pending > now) {
            return;
        }
        let at = (self.suspected).map_or(now, |last| now.max(last + SUSPICION_INTERVAL));
        self.suspected = Some(at);
    }

    /// Starts every question that is due, nodes first, and sets the deadline.
    pub(super) fn ask(&mut self, now: Instant) {
        let held = self.held_since().filter(|_| self.generation.is_some());
        let urgent = held.is_some_and(|since| now - since < URGENT_FOR);
        let mut deadline = now + POLL;
        let mut await_due =
            |due: Option<Instant>| deadline = deadline.min(due.unwrap_or(now + TICK));

        let forewarnings = (self.sentinels.views.values()).filter_map(|it| it.forewarns_until(now));
        (forewarnings.chain(self.fleet.due(now))).for_each(|due| await_due(Some(due)));
        let counted = self.master_address().filter(|_| self.fleet.is_joined());
        let counted = counted.cloned();
        let wanted = self.wanted_nodes(urgent, now);
        self.nodes.retain(|address, _| wanted.contains_key(address));
        for (address, interval) in wanted {
            let node = self.nodes.entry(address.clone()).or_default();
            let lacks = node.probe().and_then(|probe| probe.lacks.as_ref());
            let interval = slowed(interval, node.problem.as_ref().or(lacks));
            self.suspected.inspect(|at| node.cadence.insist(*at));
            if node.start_probe(interval, now) {
                self.actions.push_back(Action::Probe {
                    census: Some(&address) == counted.as_ref(),
                    node: address,
                    asked: now,
                });
            }
            await_due(node.cadence.due(interval));
        }
        for (address, view) in &mut self.sentinels.views {
            let deaf = view.hearing != SubscriptionState::Subscribed;
            let closely = view.is_reachable() && (deaf || urgent);
            let interval = if closely { POLL_CLOSELY } else { POLL };
            let interval = slowed(interval, view.problem.as_ref());
            self.suspected.inspect(|at| view.cadence.insist(*at));
            if view.cadence.start(interval, now) {
                self.actions.push_back(Action::Poll {
                    sentinel: address.clone(),
                    asked: now,
                    name: self.name.clone(),
                    roster: view.wants_roster(now),
                });
            }
            await_due(view.cadence.due(interval));
        }
        self.deadline = deadline;
    }

    /// Each node of interest, with the interval between its probes.
    fn wanted_nodes(&mut self, urgent: bool, now: Instant) -> BTreeMap<Address, Duration> {
        let mut wanted = BTreeMap::new();
        let mut want = |address: &Address, interval: Duration| {
            let shortest = wanted.entry(address.clone()).or_insert(interval);
            *shortest = interval.min(*shortest);
        };
        let awaited = if urgent { PROBE_CLOSELY } else { POLL };
        for replica in &self.replicas {
            want(&replica.address, PROBE_REPLICA);
        }
        for attempt in self.sentinels.attempts() {
            if let Some(selected) = &attempt.selected
                && now - attempt.since >= STUCK_AFTER
            {
                want(selected, awaited);
            }
        }
        if let Some(since) = self.switchover_since() {
            let fresh = now - since < STRAGGLERS;
            let nodes = self.replicas.iter().map(|replica| &replica.address);
            for node in nodes.chain(self.master_address()) {
                want(node, if fresh { PROBE_EAGERLY } else { awaited });
            }
        }
        for former in self.journal.former_masters() {
            want(&former.master.address, PROBE_CLOSELY);
        }
        if let Some(generation) = &self.generation {
            let node = self.nodes.get(&generation.master.address);
            let probe = node
                .filter(|node| node.problem.is_none())
                .and_then(Node::probe);
            let has_offsets = probe.is_some_and(|probe| probe.lineage.is_some());
            let sampling = has_offsets && self.hold_reason == Some(HoldReason::Failover);
            let recent =
                (self.sentinels.attempts()).any(|attempt| now - attempt.since < URGENT_FOR);
            let counting = self.fleet.awaits_subscribers() && self.fleet.is_joined();
            let interval = if (sampling && recent) || counting {
                SAMPLE
            } else {
                PROBE_MASTER
            };
            want(&generation.master.address, interval);
        }
        if let Some(elected) = self.election.elected()
            && (self.hold_reason.is_some() || self.early.is_some())
        {
            let closely = urgent || self.hold_reason.is_none();
            want(
                &elected.claim.address,
                if closely { PROBE_CLOSELY } else { POLL },
            );
        }
        wanted
    }
}

fn slowed(interval: Duration, problem: Option<&Problem>) -> Duration {
    match problem.map(|problem| problem.cause) {
        Some(Cause::Tls | Cause::Password) => RETRY_MISCONFIGURED,
        _ => interval,
    }
}
