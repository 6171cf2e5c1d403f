//! Turns what sentinels and nodes say into one route's topology.
//!
//! There are no sockets and no clock here. The caller passes each [`Input`] to
//! [`Discovery::handle`], then calls [`Discovery::advance`], publishes [`Discovery::topology`] and
//! carries out every [`Action`]. It also calls `advance` at [`Discovery::deadline`].
//!
//! Invariants: the master is a node that Sentinel elected, or that it is about to announce (see
//! `early`), and that confirmed the role afterwards; the gate is open only while it is still that
//! one; and the generation rises only when another process becomes the master.

mod cadence;
mod early;
mod election;
mod event;
mod explain;
mod fleet;
mod gate;
mod generation;
mod guard;
mod history;
mod input;
mod journal;
mod lease;
mod node;
mod replicas;
mod room;
mod schedule;
mod sentinel_set;
mod sentinel_view;
#[cfg(test)]
mod tests;
mod timeline;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::address::Address;
use crate::config::Durability;
use crate::status::{Failures, Incident};
use crate::topology::{Gate, Guard, Master, Signal, Topology};
use early::EarlyMaster;
use election::Election;
use event::Event;
use fleet::Fleet;
use gate::HoldReason;
use generation::Generation;
use journal::Journal;
use lease::LeaseDesk;
use node::Node;
use room::RoomGauge;
use sentinel_set::SentinelSet;

pub use event::Channel;
pub use fleet::Presence;
pub use input::{
    Cause, Census, Connections, FailoverState, FleetNews, Input, ListedReplica, MasterClaim,
    MasterLink, NodeReport, Problem, ReplicationInfo, Role, Roster, SentinelReport, Settings,
    SubscriptionState,
};

/// Sentinel's default, for the time before any has reported.
const STOCK_DOWN_AFTER: Duration = Duration::from_secs(30);
/// By default a hold outlasts down-after by this much.
const HOLD_MARGIN: Duration = Duration::from_secs(10);
/// A master that leaves a probe unanswered for this long is having an outage.
const STALL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Discovery {
    settings: Settings,
    workers: usize,
    /// Configured, or learned from the first sentinel that answered.
    name: Option<String>,
    sentinels: SentinelSet,
    election: Election,
    nodes: BTreeMap<Address, Node>,
    generation: Option<Generation>,
    /// Present while the master in use is one that Sentinel has yet to announce.
    early: Option<EarlyMaster>,
    fleet: Fleet,
    room: RoomGauge,
    /// As the sentinels last listed them, by address.
    replicas: Vec<ListedReplica>,
    down_after: Duration,
    gate: Gate,
    hold_reason: Option<HoldReason>,
    /// A leader has told a replica to take over since the gate was last open.
    promotion_sent: bool,
    /// When a failover last showed.
    failover_seen: Instant,
    leases: LeaseDesk,
    guard_policy: guard::GuardPolicy,
    journal: Journal,
    /// When each logged concern last applied.
    topics: BTreeMap<explain::Topic, Instant>,
    /// When a worker's suspicion was last acted on, or will be.
    suspected: Option<Instant>,
    held: Duration,
    sentinel_failures: Failures,
    redis_failures: Failures,
    actions: VecDeque<Action>,
    advanced: Instant,
    deadline: Instant,
}

/// Every `Poll` and `Probe` must be answered, if only with a problem.
#[derive(Debug)]
pub enum Action {
    Poll {
        sentinel: Address,
        asked: Instant,
        /// `None` asks for the only master that it monitors.
        name: Option<String>,
        roster: bool,
    },
    Probe {
        node: Address,
        asked: Instant,
        /// Count the proxies there too.
        census: bool,
    },
    Inform(String),
    Warn(String),
    Record(Box<Incident>),
}

/// The time, on the monotonic clock and in seconds since 1970.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    pub unix: f64,
}

impl Discovery {
    /// `workers` is how many accounts of each change of master to expect.
    pub fn new(settings: Settings, workers: usize, now: Instant) -> Self {
        let mut sentinels = SentinelSet::default();
        sentinels.seed(&settings.seeds, now);
        Self {
            name: settings.name.clone(),
            settings,
            workers,
            sentinels,
            election: Election::default(),
            nodes: BTreeMap::new(),
            generation: None,
            early: None,
            fleet: Fleet::new(workers, now),
            room: RoomGauge::default(),
            replicas: Vec::new(),
            down_after: STOCK_DOWN_AFTER,
            gate: Gate::Shut { since: now },
            hold_reason: Some(HoldReason::NothingElected),
            promotion_sent: false,
            failover_seen: now,
            leases: LeaseDesk::default(),
            guard_policy: guard::GuardPolicy::default(),
            journal: Journal::default(),
            topics: BTreeMap::new(),
            suspected: None,
            held: Duration::ZERO,
            sentinel_failures: Failures::default(),
            redis_failures: Failures::default(),
            actions: VecDeque::new(),
            advanced: now,
            deadline: now,
        }
    }

    pub fn handle(&mut self, input: Input, now: Instant) {
        match input {
            Input::Settings(settings) => self.handle_settings(settings, now),
            Input::Report {
                sentinel,
                asked,
                result,
            } => {
                let result = result.and_then(|report| self.check_name(report));
                if let Err(problem) = &result {
                    self.sentinel_failures.count(problem.cause);
                }
                self.sentinels.handle_report(&sentinel, asked, result, now);
            }
            Input::Probe {
                node,
                asked,
                result,
            } => self.handle_probe(&node, asked, result, now),
            Input::Hearing { sentinel, hearing } => {
                if let Some(view) = self.sentinels.views.get_mut(&sentinel)
                    && view.hearing != hearing
                {
                    // Events may have been missed.
                    view.cadence.hurry(now);
                    view.hearing = hearing;
                }
            }
            Input::Event {
                sentinel,
                channel,
                payload,
            } => self.handle_event(sentinel, channel, payload, now),
            Input::Signal(Signal::Suspect) => self.handle_suspicion(now),
            Input::Fleet { generation, news } => {
                self.fleet.handle_news(generation, news, now);
                self.hurry_master(now);
            }
            Input::Signal(Signal::LeaseWanted) => self.handle_lease_wanted(now),
            Input::Signal(Signal::Drained(since)) => self.fleet.handle_drained(since),
            Input::Signal(Signal::Resubscribed(generation)) => {
                self.fleet.handle_resubscribed(generation)
            }
            Input::Signal(Signal::Resumed(pause)) => self.journal.handle_pause(pause),
        }
    }

    /// Draws the conclusions from all inputs so far, and from the time that has passed.
    pub fn advance(&mut self, now: Now) {
        let instant = now.instant;
        if self.gate != Gate::Open {
            self.held += instant - self.advanced;
        }
        self.advanced = instant;
        self.sentinels.prune(instant);
        self.elect(instant);
        self.follow_early(now);
        self.confirm(now);
        self.fleet.advance(self.known_unswitched(instant), instant);
        self.update_gate(instant);
        self.update_room();
        self.update_doubt(instant);
        self.update_replicas(instant);
        self.update_journal(now);
        self.ask(instant);
        self.announce_concerns(instant);
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    pub fn topology(&self) -> Topology {
        let readable = self
            .assess_replicas(self.advanced)
            .filter(|(_, r)| r.readable);
        let forewarned = self.sentinels.forewarns(self.advanced);
        Topology {
            master: self.generation.as_ref().map(|generation| Master {
                subscribers_due: self.fleet.subscribers_due(),
                ..generation.master.clone()
            }),
            gate: self.gate,
            forewarned,
            demotion_due: self.fleet.is_holding()
                && (forewarned || self.has_live_attempt(self.advanced)),
            awaits_subscribers: self.fleet.awaits_subscribers(),
            room: self.room.get(),
            guard: self.guard_policy.guard(&self.settings).map(|guard| Guard {
                replicas: guard.replicas,
                strict: self.settings.durability == Durability::Replicated,
            }),
            replicas: readable.map(|(address, _)| address.clone()).collect(),
            hold_timeout: self.hold_timeout(),
        }
    }

    /// Where this proxy should show itself to the others, and how.
    pub fn presence(&self) -> Option<Presence> {
        let master = &self.generation.as_ref()?.master;
        Some(self.fleet.presence(master.address.clone(), self.gate))
    }

    /// Whether connections to this sentinel are still wanted.
    pub fn follows_sentinel(&self, address: &Address) -> bool {
        self.sentinels.views.contains_key(address)
    }

    /// Whether a connection to this node is still wanted.
    pub fn follows_node(&self, address: &Address) -> bool {
        self.nodes.contains_key(address)
    }

    fn handle_settings(&mut self, settings: Settings, now: Instant) {
        self.sentinels.seed(&settings.seeds, now);
        self.settings = settings;
        self.handle_suspicion(now);
    }

    fn check_name(&mut self, report: SentinelReport) -> Result<SentinelReport, Problem> {
        let name = self.name.get_or_insert_with(|| report.name.clone());
        if *name == report.name {
            return Ok(report);
        }
        let text = format!("monitors {:?} and not {name:?}", report.name);
        Err(Problem::new(Cause::Name, text))
    }

    fn handle_probe(
        &mut self,
        address: &Address,
        asked: Instant,
        result: Result<NodeReport, Problem>,
        now: Instant,
    ) {
        let in_use = self.master_address() == Some(address);
        let Some(node) = self.nodes.get_mut(address) else {
            return;
        };
        if !node.cadence.finish(asked) {
            return;
        }
        let problem = result.as_ref().map_or_else(Some, |p| p.lacks.as_ref());
        if let Some(problem) = problem.filter(|problem| problem.cause != Cause::Anonymous) {
            self.redis_failures.count(problem.cause);
        }
        if let Ok(probe) = &result {
            if let Some(census) = probe.census.filter(|_| in_use) {
                self.fleet.handle_census(census, self.gate, now);
            }
            let generations = self.journal.former_masters().chain(&mut self.generation);
            for generation in generations.filter(|generation| generation.master.address == *address)
            {
                generation.sample(probe, asked);
            }
        }
        node.handle_probe(result, asked);
    }

    fn handle_event(&mut self, sentinel: Address, channel: Channel, payload: String, now: Instant) {
        let name = self.name.as_deref();
        let event = name.and_then(|name| Event::parse(channel, &payload, name));
        let (Some(event), Some(view)) = (event, self.sentinels.views.get_mut(&sentinel)) else {
            return;
        };
        if (view.problem.as_ref()).is_some_and(|problem| problem.cause == Cause::Stranger) {
            return;
        }
        view.handle_event(&event, now);
        // Sentinels go on telling of a failover long after we have followed it, and one that is
        // known under two addresses tells everything twice.
        let behind = (view.report.as_ref().zip(self.generation.as_ref())).is_some_and(|(r, t)| {
            let lagging = r.claim.epoch < t.epoch || r.progress == FailoverState::Promoted;
            lagging && r.claim.epoch <= t.epoch && event.master != t.master.address
        });
        let in_use = self
            .generation
            .as_ref()
            .map(|generation| &generation.master.address);
        self.promotion_sent |= channel == Channel::PromotionSent
            && (Some(&event.master) == in_use || self.early.is_some());
        let announces = matches!(channel, Channel::SwitchMaster | Channel::PromotedReplica);
        if announces && event.subject.as_ref() != in_use {
            view.note_announcement(event.subject.clone(), now);
        }
        let followed = announces && event.subject.as_ref() == in_use;
        let twin = !self
            .sentinels
            .members()
            .any(|(member, _)| *member == sentinel);
        if !(behind || followed || twin || event.is_about_roster()) {
            (self.journal.timeline).record(sentinel, channel, payload, now);
        }
    }

    fn master_address(&self) -> Option<&Address> {
        Some(&self.generation.as_ref()?.master.address)
    }

    fn master_node(&self) -> Option<&Node> {
        self.nodes.get(self.master_address()?)
    }

    fn hurry_master(&mut self, now: Instant) {
        let master = self.generation.as_ref().map(|it| &it.master.address);
        if let Some(node) = master.and_then(|address| self.nodes.get_mut(address)) {
            node.cadence.hurry(now);
        }
    }

    fn stalled_since(&self, now: Instant) -> Option<Instant> {
        self.master_node()?.silent_since(STALL, now)
    }

    fn update_room(&mut self) {
        let Some((probe, asked)) = self.master_node().and_then(|node| node.answer.as_ref()) else {
            return;
        };
        let sharers = room::Sharers {
            sentinels: self.sentinels.count(|_| true),
            replicas: self.replicas.len(),
            workers: self.workers * self.fleet.proxies().unwrap_or(1) as usize,
        };
        let (connections, asked) = (probe.connections, *asked);
        self.room
            .update(connections, asked, self.suspected, sharers);
    }

    /// The report with the longest down-after, since sentinels may be configured differently.
    fn best_report(&self) -> Option<&SentinelReport> {
        let reports = self
            .sentinels
            .views
            .values()
            .filter_map(|view| view.report.as_ref());
        reports.max_by_key(|report| report.down_after)
    }

    fn hold_timeout(&self) -> Duration {
        (self.settings.hold_timeout).unwrap_or(self.down_after + HOLD_MARGIN)
    }
}
