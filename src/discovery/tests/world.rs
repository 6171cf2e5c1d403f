//! A deployment, a network and one writing worker around a [`Discovery`], in steps of 1 ms.
//!
//! Every change of topology is checked against the model's truth, so each test also tests that.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use super::servers::{Health, NAME, Node, Sentinel, index, node_address, sentinel_address};
use crate::config::Durability;
use crate::discovery::{Action, Discovery, FailoverState, Input, Now, Settings, SubscriptionState};
use crate::status::{Incident, Kind, RouteStatus};
use crate::topology::{Cost, Gate, Pause, Signal, Topology};

const TIMEOUT_MS: u64 = 2000;

pub struct World {
    pub nodes: Vec<Node>,
    pub sentinels: Vec<Sentinel>,
    pub settings: Settings,
    pub topology: Topology,
    pub incidents: Vec<Incident>,
    pub warnings: Vec<String>,
    /// For each change of master, how many acknowledged writes went with it.
    pub losses: Vec<u64>,
    /// Whether sentinels send events.
    pub events: bool,
    /// Whether the worker gives its account of each change of master.
    pub reporting: bool,
    /// The most milliseconds that an answer or event travels.
    pub latency: u64,
    pub random: fastrand::Rng,
    pub questions: usize,
    discovery: Discovery,
    origin: Instant,
    millis: u64,
    /// Inputs by arrival time and sending order.
    wire: BTreeMap<(u64, u64), Input>,
    last_event: u64,
    serial: u64,
    /// The run id of the master in use, and the acknowledged writes that it should have.
    process: u64,
    acknowledged: Vec<(u64, Instant)>,
    /// Each node that a sentinel has named in a report.
    named: HashSet<usize>,
}

impl World {
    /// Serving node 0, with two replicas and three sentinels.
    pub fn serving() -> Self {
        Self::new(3, 3).started()
    }

    /// Discovery knows the first sentinel, and has not asked it yet.
    pub fn new(nodes: usize, sentinels: usize) -> Self {
        let origin = Instant::now();
        let settings = Settings {
            name: Some(NAME.to_owned()),
            seeds: vec![sentinel_address(0)],
            hold_timeout: None,
            max_replica_lag: Duration::from_secs(5),
            split_brain_guard: true,
            durability: Durability::Async,
        };
        let discovery = Discovery::new(settings.clone(), 1, origin);
        Self {
            nodes: (0..nodes).map(Node::new).collect(),
            sentinels: (0..sentinels)
                .map(|at| Sentinel::new(at, sentinels))
                .collect(),
            settings,
            topology: discovery.topology(),
            incidents: Vec::new(),
            warnings: Vec::new(),
            losses: Vec::new(),
            events: true,
            reporting: true,
            latency: 0,
            random: fastrand::Rng::with_seed(0),
            questions: 0,
            discovery,
            origin,
            millis: 0,
            wire: BTreeMap::new(),
            last_event: 0,
            serial: 100,
            process: 0,
            acknowledged: Vec::new(),
            named: HashSet::new(),
        }
    }

    pub fn started(mut self) -> Self {
        self.run(1200);
        assert_eq!(self.open_to(), Some(0));
        self
    }

    pub fn now(&self) -> Instant {
        self.origin + Duration::from_millis(self.millis)
    }

    /// The node that takes writes.
    pub fn open_to(&self) -> Option<usize> {
        let master = self.topology.master.as_ref()?;
        (self.topology.gate == Gate::Open).then(|| index(&master.address))
    }

    pub fn generation(&self) -> u64 {
        self.topology.master.as_ref().map_or(0, |m| m.generation)
    }

    pub fn guarded_by(&self) -> Option<u32> {
        self.topology.guard.map(|guard| guard.replicas)
    }

    pub fn status(&self) -> RouteStatus {
        self.discovery.status(self.now())
    }

    pub fn kinds(&self) -> Vec<Kind> {
        self.incidents.iter().map(|i| i.kind).collect()
    }

    pub fn grants_a_lease(&mut self) -> bool {
        let now = self.now();
        (self.discovery).handle(Input::Signal(Signal::LeaseWanted), now);
        self.discovery.grant_leases(now).is_some()
    }

    pub fn reload(&mut self) {
        self.send(0, Input::Settings(self.settings.clone()));
    }

    pub fn send(&mut self, delay: u64, input: Input) {
        self.serial += 1;
        self.wire.insert((self.millis + delay, self.serial), input);
    }

    pub fn run(&mut self, millis: u64) {
        for _ in 0..millis {
            self.millis += 1;
            self.write_and_replicate();
            while self.deliver() || self.discovery.deadline() <= self.now() {
                self.advance();
            }
        }
    }

    /// An event about the sentinel's master, or about one of its replicas.
    pub fn emit(&mut self, sentinel: usize, channel: &str, subject: Option<usize>) {
        let words = |at: usize| format!("node {}", node_address(at).port);
        let master = format!("{NAME} {}", words(self.sentinels[sentinel].master));
        let payload = match subject {
            None => format!("master {master}"),
            Some(at) if channel == "+switch-master" => format!("{master} {}", words(at)),
            Some(at) => format!("slave {} {} @ {master}", node_address(at), words(at)),
        };
        if self.events && self.sentinels[sentinel].health == Health::Up {
            self.last_event = self.last_event.max(self.millis + self.delay(Health::Up));
            let event = Input::Event {
                sentinel: sentinel_address(sentinel),
                channel: channel.parse().unwrap(),
                payload,
            };
            self.send(self.last_event - self.millis, event);
        }
    }

    /// The leader is elected and selects `successor`. It would promote it next.
    pub fn begin_failover(&mut self, leader: usize, successor: usize) {
        self.sentinels[leader].progress = FailoverState::Candidate;
        self.emit(leader, "+try-failover", None);
        self.run(50);
        self.sentinels[leader].progress = FailoverState::Leading;
        self.emit(leader, "+elected-leader", None);
        self.run(55);
        self.sentinels[leader].selected = Some(successor);
        self.emit(leader, "+selected-slave", Some(successor));
        self.run(55);
    }

    /// REPLICAOF NO ONE, which leaves a master as it is.
    pub fn promote(&mut self, successor: usize) {
        self.serial += 1;
        let node = &mut self.nodes[successor];
        if node.replica_of.take().is_some() {
            node.parent = Some((node.stream, node.writes.len() as u64));
            node.stream = self.serial;
        }
    }

    /// The leader sees the promotion and takes the new epoch.
    pub fn commit(&mut self, leader: usize) {
        let epoch = self.sentinels.iter().map(|s| s.epoch).max().unwrap() + 1;
        self.sentinels[leader].epoch = epoch;
        self.sentinels[leader].progress = FailoverState::Promoted;
        self.emit(leader, "+promoted-slave", self.sentinels[leader].selected);
    }

    /// The sentinel takes the leader's claim, and ends any failover of its own.
    pub fn switch(&mut self, sentinel: usize, leader: usize) {
        let (epoch, master) = (self.sentinels[leader].epoch, self.sentinels[leader].named());
        self.emit(sentinel, "+switch-master", Some(master));
        self.end_attempt(sentinel);
        let sentinel = &mut self.sentinels[sentinel];
        (sentinel.epoch, sentinel.master, sentinel.master_down) = (epoch, master, false);
    }

    pub fn end_attempt(&mut self, leader: usize) {
        self.sentinels[leader].progress = FailoverState::Idle;
        self.sentinels[leader].selected = None;
    }

    /// A whole failover. The old master is not demoted.
    pub fn failover(&mut self, leader: usize, successor: usize) {
        self.begin_failover(leader, successor);
        self.promote(successor);
        self.run(900);
        self.commit(leader);
        self.run(60);
        for follower in (0..self.sentinels.len()).filter(|at| *at != leader) {
            self.switch(follower, leader);
        }
        self.run(1000);
        self.switch(leader, leader);
        for node in self.nodes.iter_mut().filter(|n| n.replica_of.is_some()) {
            node.replica_of = Some(successor);
        }
        self.run(300);
    }

    pub fn restart_empty(&mut self, at: usize) {
        self.serial += 1;
        self.nodes[at] = Node {
            run_id: self.serial,
            stream: self.serial,
            ..Node::new(0)
        };
    }

    fn write_and_replicate(&mut self) {
        let now = self.now();
        if let Some(node) = self.open_to().map(|at| &mut self.nodes[at])
            && self.millis.is_multiple_of(4)
            && (node.health, node.replica_of, node.run_id) == (Health::Up, None, self.process)
        {
            node.writes.push(self.millis);
            self.acknowledged.push((self.millis, now));
        }
        for at in 0..self.nodes.len() {
            let node = &self.nodes[at];
            if node.health != Health::Up || node.lagging || !node.is_linked(&self.nodes) {
                continue;
            }
            let pair = [at, node.replica_of.unwrap()];
            let [node, master] = self.nodes.get_disjoint_mut(pair).unwrap();
            if node.stream != master.stream {
                (node.stream, node.parent) = (master.stream, None);
                node.writes.clear();
            }
            node.writes
                .extend(master.writes.iter().skip(node.writes.len()));
        }
    }

    fn deliver(&mut self) -> bool {
        let now = self.now();
        let due = self.wire.first_entry().filter(|e| e.key().0 <= self.millis);
        due.map(|entry| self.discovery.handle(entry.remove(), now))
            .is_some()
    }

    fn delay(&mut self, health: Health) -> u64 {
        match health {
            Health::Frozen => TIMEOUT_MS,
            _ => self.random.u64(..=self.latency),
        }
    }

    fn advance(&mut self) {
        self.discovery.advance(Now {
            instant: self.now(),
            unix: self.millis as f64 / 1000.0,
        });
        assert!(
            self.discovery.deadline() > self.now(),
            "the driver would spin"
        );
        let generation = self.generation();
        self.topology = self.discovery.topology();
        if self.generation() != generation {
            self.follow_new_generation(generation);
        }
        while let Some(action) = self.discovery.poll_action() {
            self.carry_out(action);
        }
    }

    fn follow_new_generation(&mut self, before: u64) {
        let master = self.topology.master.clone().unwrap();
        let node = &self.nodes[index(&master.address)];
        assert_eq!(master.generation, before + 1);
        assert!(self.named.contains(&index(&master.address)), "not elected");
        assert!(
            before == 0 || node.run_id != self.process,
            "a needless generation"
        );
        self.process = node.run_id;
        if before == 0 {
            return;
        }
        let last_acknowledged = self.acknowledged.last().map(|(_, at)| *at);
        let is_lost = |(write, _): &mut (u64, _)| node.writes.binary_search(write).is_err();
        let lost: Vec<_> = self.acknowledged.extract_if(.., is_lost).collect();
        let claimed_safe = |(_, at): &(_, Instant)| Some(*at) <= master.survived_until;
        assert!(!lost.iter().any(claimed_safe), "survived_until is false");
        self.losses.push(lost.len() as u64);
        let pause = Pause {
            generation: master.generation,
            stalled_since: None,
            resumed_at: self.now() + Duration::from_millis(1),
            last_acknowledged,
            cost: Cost {
                held: 3,
                ..Cost::default()
            },
        };
        if self.reporting {
            self.send(1, Input::Signal(Signal::Resumed(pause)));
        }
    }

    fn carry_out(&mut self, action: Action) {
        let (health, input) = match action {
            Action::Poll {
                sentinel,
                asked,
                roster,
                ..
            } => {
                let model = self.sentinels[index(&sentinel)].clone();
                let mut result = model.report();
                if let Ok(report) = &mut result {
                    self.named.insert(model.named());
                    report.roster = roster.then(|| model.roster(&self.nodes));
                }
                let hearing = match self.events {
                    true => SubscriptionState::Subscribed,
                    false => SubscriptionState::Forbidden("NOPERM".into()),
                };
                let subscription = Input::Hearing {
                    sentinel: sentinel.clone(),
                    hearing,
                };
                self.send(0, subscription);
                let report = Input::Report {
                    sentinel,
                    asked,
                    result,
                };
                (model.health, report)
            }
            Action::Probe { node, asked, .. } => {
                let model = &self.nodes[index(&node)];
                let probe = Input::Probe {
                    node,
                    asked,
                    result: model.probe(&self.nodes),
                };
                (model.health, probe)
            }
            Action::Warn(text) => return self.warnings.push(text),
            Action::Record(incident) => return self.incidents.push(*incident),
            Action::Inform(_) => return,
        };
        self.questions += 1;
        let delay = self.delay(health);
        self.send(delay, input);
    }
}
