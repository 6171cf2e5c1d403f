//! Discovery's state in words and records, for the status and the log.
//!
//! The log names a cause once, however many sentinels share it and however often it recurs.

use std::time::{Duration, Instant};

use super::gate::{HoldReason, STUCK_AFTER};
use super::input::{Cause, Role, SubscriptionState};
use super::sentinel_view::SentinelView;
use super::{Action, Discovery, STALL};
use crate::address::Address;
use crate::status::{self, GuardReason, RouteStatus, State};
use crate::topology::Gate;

/// A cause is news again once it has been absent for this long.
const FORGET_AFTER: Duration = Duration::from_secs(30);

/// What a log message is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Sentinel(Cause),
    Events,
    Node(Cause),
    Guard,
}

impl Discovery {
    /// Everything but the incidents, which [`Action::Record`] delivers.
    pub fn status(&self, now: Instant) -> RouteStatus {
        let report = self.best_report();
        let state = match self.gate {
            _ if self.generation.is_none() => State::Starting,
            Gate::Open if self.stalled_since(now).is_none() => State::Serving,
            Gate::ReadsOnly { .. } => State::HoldingWrites,
            _ => State::NoMaster,
        };
        RouteStatus {
            name: self.name.clone(),
            state,
            reason: (state != State::Serving).then(|| self.reason(now)),
            master: self.generation.as_ref().map(|generation| status::Master {
                address: generation.master.address.to_string(),
                epoch: generation.epoch,
                since: generation.since,
            }),
            quorum: report.map(|report| report.quorum),
            down_after_seconds: report.map(|report| report.down_after.as_secs_f64()),
            hold_timeout_seconds: self.hold_timeout().as_secs_f64(),
            held_seconds: self.held.as_secs_f64(),
            proxies: self.fleet.proxies(),
            sentinels: (self.sentinels.members())
                .map(|(address, view)| self.sentinel_status(address, view))
                .collect(),
            replicas: self
                .assess_replicas(now)
                .map(|(_, status)| status)
                .collect(),
            guard: self.guard_policy.guard(&self.settings),
            sentinel_failures: self.sentinel_failures,
            redis_failures: self.redis_failures,
            incidents: Vec::new(),
        }
    }

    pub(super) fn announce_concerns(&mut self, now: Instant) {
        self.topics.retain(|_, last| now - *last < FORGET_AFTER);
        for (topic, text) in self.concerns(now) {
            if self.topics.insert(topic, now).is_none() {
                let expected = matches!(topic, Topic::Guard | Topic::Node(Cause::Anonymous));
                let action = if expected {
                    Action::Inform
                } else {
                    Action::Warn
                };
                self.actions.push_back(action(text));
            }
        }
    }

    fn concerns(&self, now: Instant) -> Vec<(Topic, String)> {
        let mut concerns = Vec::new();
        let waiting_if = |waits| if waits { "waiting for a master: " } else { "" };
        let waiting = waiting_if(self.election.elected().is_none());
        for (address, view) in self.sentinels.members() {
            let lacks = view.roster.as_ref().and_then(|r| r.lacks.as_ref());
            if let Some(problem) = view.problem.as_ref().or(lacks) {
                let text = format!("{waiting}sentinel {address} {}", problem.text);
                concerns.push((Topic::Sentinel(problem.cause), text));
            } else if let (SubscriptionState::Forbidden(why), true) =
                (&view.hearing, view.is_reachable())
            {
                let text = format!("sentinel {address} forbids its events, so it is polled: {why}");
                concerns.push((Topic::Events, text));
            }
        }
        // A failover has its own summary, and the master's state is a part of it.
        let lasting = self
            .held_since()
            .is_some_and(|since| now - since > STUCK_AFTER);
        let expected = self.generation.is_some()
            && matches!(
                self.hold_reason,
                Some(HoldReason::Failover | HoldReason::Unconfirmed)
            );
        if let Some((cause, text)) = self.node_trouble(now).filter(|_| lasting || !expected) {
            let waiting = waiting_if(self.generation.is_none());
            concerns.push((Topic::Node(cause), format!("{waiting}{text}")));
        }
        if let Some(guard) = self.guard_policy.guard(&self.settings)
            && guard.reason != GuardReason::Durability
            && self.hold_reason.is_none()
            && self.stalled_since(now).is_none()
        {
            let (reason, replicas) = (guard.reason, guard.replicas);
            let text = format!("{reason}, so each write waits until {replicas} replica(s) have it");
            concerns.push((Topic::Guard, text));
        }
        concerns
    }

    /// What is wrong with the elected node.
    fn node_trouble(&self, now: Instant) -> Option<(Cause, String)> {
        let elected = self.election.elected()?;
        if self.early.as_ref().is_some_and(|early| early.stands()) {
            return None;
        }
        let node = self.nodes.get(&elected.claim.address)?;
        let probe = node.probe_since(elected.since);
        let lacks = probe.and_then(|probe| probe.lacks.as_ref());
        let (cause, text) = match (&node.problem, probe.map(|probe| probe.role)) {
            (Some(problem), _) => (problem.cause, problem.text.as_str()),
            _ if node.silent_since(STALL, now).is_some() => (Cause::Unreachable, "does not answer"),
            (_, Some(Role::Replica { .. })) => (Cause::Unexpected, "says that it is a replica"),
            (_, Some(Role::Loading)) => (Cause::Busy, "is loading its data"),
            _ => lacks.map(|problem| (problem.cause, problem.text.as_str()))?,
        };
        Some((cause, format!("master {} {text}", elected.claim.address)))
    }

    fn reason(&self, now: Instant) -> String {
        let mut problems = (self.sentinels.members())
            .filter_map(|(address, view)| Some((address, view.problem.as_ref()?)));
        match self.hold_reason {
            Some(HoldReason::NothingElected) => match problems.next() {
                Some((address, problem)) => format!("sentinel {address} {}", problem.text),
                None => "the sentinels have not answered yet".to_owned(),
            },
            Some(HoldReason::Failover) => "a failover is under way".to_owned(),
            Some(HoldReason::Switchover) => "a switchover is about to begin".to_owned(),
            Some(HoldReason::Restarted) => {
                "the master has restarted, and the sentinels may replace it".to_owned()
            }
            Some(HoldReason::Unconfirmed | HoldReason::Unfit) | None => {
                match self.node_trouble(now) {
                    Some((_, text)) => text,
                    None => "the elected node has not confirmed its role yet".to_owned(),
                }
            }
        }
    }

    fn sentinel_status(&self, address: &Address, view: &SentinelView) -> status::Sentinel {
        let in_use = (self.generation.as_ref())
            .map(|generation| (generation.epoch, &generation.master.address));
        let claim = view.claim();
        status::Sentinel {
            address: address.to_string(),
            reachable: view.is_reachable(),
            agrees: view.is_reachable() && claim.map(|c| (c.epoch, &c.address)) == in_use,
            subscribed: view.hearing == SubscriptionState::Subscribed,
            master: claim.map(|claim| claim.address.to_string()),
            epoch: claim.map(|claim| claim.epoch),
            master_down: (self.election.elected())
                .and_then(|elected| view.report_on(&elected.claim))
                .is_some_and(|report| report.subjectively_down),
            leading: view.attempt.is_some(),
            problem: view.problem.as_ref().map(|problem| problem.text.clone()),
        }
    }
}

impl status::Failures {
    pub(super) fn count(&mut self, cause: Cause) {
        match cause {
            Cause::Anonymous | Cause::Password | Cause::Acl => self.auth += 1,
            Cause::Tls => self.tls += 1,
            _ => self.other += 1,
        }
    }
}
