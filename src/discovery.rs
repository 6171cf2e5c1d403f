//! Turns what sentinels and nodes say into one route's topology.
//!
//! There are no sockets and no clock here. The caller passes each [`Input`] to
//! [`Discovery::handle`], then calls [`Discovery::advance`], publishes [`Discovery::topology`] and
//! carries out every [`Action`]. It also calls `advance` at [`Discovery::deadline`].
//!
//! Invariants: the master is a node that Sentinel elected and that confirmed the role afterwards;
//! the gate is open only while it is still the elected one; and the tenure rises only when another
//! process becomes the master.

mod cadence;
mod election;
mod event;
mod explain;
mod gate;
mod guard;
mod history;
mod input;
mod journal;
mod node;
mod panel;
mod replicas;
mod schedule;
mod timeline;
mod witness;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use crate::address::Address;
use crate::config::Durability;
use crate::status::{self, Failures, GuardReason, Incident};
use crate::topology::{Gate, Guard, Master, Signal, Topology};
use election::Election;
use event::Event;
use gate::Obstacle;
use history::History;
use journal::{Journal, Scene};
use node::Node;
use panel::Panel;
use witness::Witness;

pub use event::Channel;
pub use input::{
    Cause, Claim, Hearing, Input, Lineage, Link, Listed, Probe, Problem, Progress, Report, Role,
    Roster, Settings,
};
pub use journal::Now;

/// Sentinel's default, for the time before any has reported.
const STOCK_DOWN_AFTER: Duration = Duration::from_secs(30);
/// By default a hold outlasts down-after by this much.
const HOLD_MARGIN: Duration = Duration::from_secs(10);
/// A master that leaves a probe unanswered for this long is having an outage.
const STALL: Duration = Duration::from_secs(1);
const MAX_REPLICAS: usize = 128;

#[derive(Debug)]
pub struct Discovery {
    settings: Settings,
    workers: usize,
    /// Configured, or learned from the first sentinel that answered.
    name: Option<String>,
    panel: Panel,
    election: Election,
    nodes: BTreeMap<Address, Node>,
    tenure: Option<Tenure>,
    /// As the sentinels last listed them, by address.
    replicas: Vec<Listed>,
    down_after: Duration,
    gate: Gate,
    obstacle: Option<Obstacle>,
    sentry: guard::Sentry,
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
    },
    Inform(String),
    Warn(String),
    Record(Box<Incident>),
}

/// One process's time as the master.
#[derive(Debug)]
struct Tenure {
    master: Master,
    epoch: u64,
    run_id: Option<String>,
    since: f64,
    history: History,
}

impl Discovery {
    /// `workers` is how many accounts of each change of master to expect.
    pub fn new(settings: Settings, workers: usize, now: Instant) -> Self {
        let mut panel = Panel::default();
        panel.seed(&settings.seeds, now);
        Self {
            name: settings.name.clone(),
            settings,
            workers,
            panel,
            election: Election::default(),
            nodes: BTreeMap::new(),
            tenure: None,
            replicas: Vec::new(),
            down_after: STOCK_DOWN_AFTER,
            gate: Gate::Shut { since: now },
            obstacle: Some(Obstacle::NothingElected),
            sentry: guard::Sentry::default(),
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
                self.panel.handle_report(&sentinel, asked, result, now);
            }
            Input::Probe {
                node,
                asked,
                result,
            } => self.handle_probe(&node, asked, result),
            Input::Hearing { sentinel, hearing } => {
                if let Some(witness) = self.panel.witnesses.get_mut(&sentinel)
                    && witness.hearing != hearing
                {
                    // Events may have been missed.
                    witness.cadence.hurry(now);
                    witness.hearing = hearing;
                }
            }
            Input::Event {
                sentinel,
                channel,
                payload,
            } => self.handle_event(sentinel, channel, payload, now),
            Input::Signal(Signal::Suspect) => self.handle_suspicion(now),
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
        self.panel.prune(instant);
        self.elect(instant);
        self.confirm(now);
        self.update_gate(instant);
        self.update_doubt(instant);
        self.update_replicas(instant);
        self.keep_journal(now);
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
        Topology {
            master: self.tenure.as_ref().map(|tenure| tenure.master.clone()),
            gate: self.gate,
            guard: self.sentry.guard(&self.settings).map(|guard| Guard {
                replicas: guard.replicas,
                strict: self.settings.durability == Durability::Replicated,
            }),
            replicas: readable.map(|(address, _)| address.clone()).collect(),
            hold_timeout: self.hold_timeout(),
        }
    }

    /// Whether connections to this sentinel are still wanted.
    pub fn follows_sentinel(&self, address: &Address) -> bool {
        self.panel.witnesses.contains_key(address)
    }

    /// Whether a connection to this node is still wanted.
    pub fn follows_node(&self, address: &Address) -> bool {
        self.nodes.contains_key(address)
    }

    /// Whether these settings name another master, so that all sentinels must be met afresh.
    pub fn is_renamed_by(&self, settings: &Settings) -> bool {
        settings.name.is_some() && settings.name != self.name
    }

    fn handle_settings(&mut self, settings: Settings, now: Instant) {
        if self.is_renamed_by(&settings) {
            // Another master's epochs and sentinels say nothing about this one.
            self.name = settings.name.clone();
            self.panel = Panel::default();
            self.election = Election::default();
            self.replicas.clear();
        }
        self.panel.seed(&settings.seeds, now);
        self.settings = settings;
        self.handle_suspicion(now);
    }

    fn check_name(&mut self, report: Report) -> Result<Report, Problem> {
        let name = self.name.get_or_insert_with(|| report.name.clone());
        if *name == report.name {
            return Ok(report);
        }
        let text = format!("monitors {:?} and not {name:?}", report.name);
        Err(Problem::new(Cause::Name, text))
    }

    fn handle_probe(&mut self, address: &Address, asked: Instant, result: Result<Probe, Problem>) {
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
            let tenures = self.journal.former_masters().chain(&mut self.tenure);
            for tenure in tenures.filter(|tenure| tenure.master.address == *address) {
                tenure.sample(probe, asked);
            }
        }
        node.handle_probe(result, asked);
    }

    fn handle_event(&mut self, sentinel: Address, channel: Channel, payload: String, now: Instant) {
        let name = self.name.as_deref();
        let event = name.and_then(|name| Event::parse(channel, &payload, name));
        let (Some(event), Some(witness)) = (event, self.panel.witnesses.get_mut(&sentinel)) else {
            return;
        };
        if (witness.problem.as_ref()).is_some_and(|problem| problem.cause == Cause::Stranger) {
            return;
        }
        witness.handle_event(&event, now);
        // The other sentinels go on telling of a failover long after we have followed it.
        let behind = (witness.report.as_ref().zip(self.tenure.as_ref())).is_some_and(|(r, t)| {
            let lagging = r.claim.epoch < t.epoch || r.progress == Progress::Promoted;
            lagging && r.claim.epoch <= t.epoch && event.master != t.master.address
        });
        let in_use = self.tenure.as_ref().map(|tenure| &tenure.master.address);
        let followed = channel == Channel::SwitchMaster && event.subject.as_ref() == in_use;
        let twin = !self.panel.members().any(|(member, _)| *member == sentinel);
        if !(behind || followed || twin || event.is_about_roster()) {
            (self.journal.timeline).record(sentinel, channel, payload, now);
        }
    }

    fn elect(&mut self, now: Instant) {
        let changed = self.election.update(&self.panel, now);
        let Some(elected) = self.election.elected() else {
            return;
        };
        for witness in self.panel.witnesses.values_mut() {
            witness.settle(elected.claim.epoch, changed, now);
        }
        if let Some(node) = self
            .nodes
            .get_mut(&elected.claim.address)
            .filter(|_| changed)
        {
            node.cadence.hurry(now);
        }
    }

    /// Makes the elected node the master once it has confirmed the role.
    fn confirm(&mut self, now: Now) {
        let Some(elected) = self.election.elected() else {
            return;
        };
        let Claim { epoch, address } = &elected.claim;
        let node = self.nodes.get(address);
        let Some(probe) = node.and_then(|node| node.probe_since(elected.since)) else {
            return;
        };
        if !probe.may_be_master() {
            return;
        }
        let contested = self.panel.is_voting(&elected.claim) || self.has_live_attempt(now.instant);
        if let Some(tenure) = &mut self.tenure {
            let in_place = tenure.master.address == *address;
            let respelled = probe.run_id.is_some() && probe.run_id == tenure.run_id;
            if respelled || (in_place && !probe.is_other_than(tenure.run_id.as_ref())) {
                tenure.master.address.clone_from(address);
                tenure.epoch = *epoch;
                tenure.run_id = tenure.run_id.take().or_else(|| probe.run_id.clone());
                return;
            }
            if in_place && contested {
                return;
            }
        }
        let former = self.tenure.take();
        let mut tenure = Tenure {
            master: Master {
                address: address.clone(),
                tenure: former.as_ref().map_or(1, |former| former.master.tenure + 1),
                survived_until: (former.as_ref().zip(probe.lineage.as_ref()))
                    .and_then(|(former, heir)| former.history.survived_until(heir)),
            },
            epoch: *epoch,
            run_id: probe.run_id.clone(),
            since: now.unix,
            history: History::default(),
        };
        tenure.sample(probe, elected.since);
        match former {
            Some(former) => {
                if former.master.address != *address {
                    self.sentry.promote();
                }
                self.journal.hand_over(former, &tenure, probe, now.instant);
            }
            None => {
                let text = format!("serving master {address} at epoch {epoch}");
                self.actions.push_back(Action::Inform(text));
            }
        }
        self.tenure = Some(tenure);
        // A hold that goes on is a new one, for the new master's sake.
        self.gate = Gate::Open;
    }

    fn update_doubt(&mut self, now: Instant) {
        let Some(elected) = self.election.elected() else {
            return;
        };
        let showing = self.panel.attempts().next().is_some();
        // A master that comes back stops no failover, so the doubt lasts until that has ended.
        let lingers = self.sentry.doubt.is_some()
            && (showing
                || self.obstacle == Some(Obstacle::Unconfirmed)
                || self.panel.is_voting(&elected.claim));
        self.sentry.doubt = if self.panel.is_mostly_silent(now) {
            Some(GuardReason::SentinelsSilent)
        } else if self.panel.suspects(&elected.claim, now) {
            Some(GuardReason::MasterSuspected)
        } else {
            (lingers || (showing && self.gate == Gate::Open))
                .then_some(GuardReason::FailoverUnfinished)
        };
    }

    fn update_replicas(&mut self, now: Instant) {
        if let Some(report) = self.best_report() {
            self.down_after = report.down_after;
        }
        let Some(elected) = self.election.elected() else {
            return;
        };
        let master = &elected.claim.address;
        let acknowledging =
            (self.nodes.get(master).and_then(Node::probe)).map_or(0, |probe| probe.acknowledging);
        let rosters = || {
            (self.panel.witnesses.values())
                .filter(|witness| witness.report_on(&elected.claim).is_some())
                .filter_map(|witness| witness.roster.as_ref())
        };
        let durability = self.settings.durability;
        let count = |roster: &Roster| match roster.lacks {
            Some(_) if roster.replicas.is_empty() => acknowledging,
            _ => guard::count(&roster.replicas, acknowledging, self.down_after, durability),
        };
        self.sentry.recount(rosters().map(count).max(), now);
        // A sentinel that was reset, or has just switched, lists none for a while.
        let longest = rosters().map(|r| &r.replicas).max_by_key(|list| list.len());
        if let Some(listed) = longest.filter(|listed| !listed.is_empty() || acknowledging == 0) {
            self.replicas = listed.iter().take(MAX_REPLICAS).cloned().collect();
            self.replicas.sort_by(|a, b| a.address.cmp(&b.address));
        }
        self.replicas.retain(|replica| replica.address != *master);
    }

    fn keep_journal(&mut self, now: Now) {
        let Some(tenure) = &self.tenure else {
            return;
        };
        let stalled = self.stalled_since(now.instant);
        let leaders = || {
            self.panel
                .witnesses
                .values()
                .filter(|w| w.attempt.is_some())
        };
        let scene = Scene {
            held: self.held_since(),
            stalled,
            attempt: self.has_live_attempt(now.instant),
            moving: self.obstacle == Some(Obstacle::Unconfirmed),
            master_failed: (leaders().filter_map(Witness::current))
                .any(|report| report.objectively_down),
            troubled: self.sentry.doubt.is_some()
                || stalled.is_some()
                || self.obstacle == Some(Obstacle::Unfit),
        };
        let ended = self.journal.observe(&scene, tenure, now);
        let handovers = std::iter::from_fn(|| self.journal.poll_handover(self.workers, now));
        let incidents = ended.into_iter().chain(handovers);
        (self.actions).extend(incidents.map(|incident| Action::Record(Box::new(incident))));
    }

    fn stalled_since(&self, now: Instant) -> Option<Instant> {
        let master = &self.tenure.as_ref()?.master;
        self.nodes.get(&master.address)?.silent_since(STALL, now)
    }

    /// The report with the longest down-after, since sentinels may be configured differently.
    fn best_report(&self) -> Option<&Report> {
        let reports = self
            .panel
            .witnesses
            .values()
            .filter_map(|w| w.report.as_ref());
        reports.max_by_key(|report| report.down_after)
    }

    fn hold_timeout(&self) -> Duration {
        (self.settings.hold_timeout).unwrap_or(self.down_after + HOLD_MARGIN)
    }

    fn assess_replicas(&self, now: Instant) -> impl Iterator<Item = (&Address, status::Replica)> {
        self.tenure.iter().flat_map(move |tenure| {
            self.replicas.iter().map(move |listed| {
                let node = self.nodes.get(&listed.address);
                let max_lag = self.settings.max_replica_lag;
                let status = replicas::assess(listed, node, &tenure.history, max_lag, now);
                (&listed.address, status)
            })
        })
    }
}

impl Tenure {
    fn sample(&mut self, probe: &Probe, asked: Instant) {
        if let Some(lineage) = &probe.lineage
            && probe.role == Role::Master
            && probe.run_id.is_some()
            && probe.run_id == self.run_id
        {
            self.history.record(lineage, asked);
        }
    }
}
