//! Plays the network and the threads around the proxy, in an order that the seed chooses.
//!
//! A worker gets a turn only when the real one would: for a socket that woke, for news, for work
//! that it has left over, or at its alarm. So a lost wake-up leaves a request unanswered.

use std::time::Duration;

use fastrand::Rng;

use masterline::discovery::Input;
use masterline::fleet::Notice;
use masterline::pump::Token;
use masterline::relay::Event;
use masterline::topology::{Gate, Topology};

use crate::agenda::{Agenda, Task};
use crate::app::{App, Origin};
use crate::clock::{self, MS, Time};
use crate::control::Control;
use crate::deployment::Deployment;
use crate::ledger::{Coverage, Ledger, Listener, Trouble};
use crate::nodes::{self, Health};
use crate::proxy::Proxy;
use crate::scenario::{Family, Feature, Scenario};
use crate::schedule::{self, Act, Step};
use crate::wire::{Bell, End, Peer};
use crate::worker::{News, Order};

/// The clients of one schedule, those that have gone included.
const MOST_APPS: usize = 16;
/// Longer than any hold, and than any link lingers.
const PATIENCE: Time = 40_000 * MS;
const MOST_TASKS: u64 = 1_000_000;

pub struct World {
    random: Rng,
    ledger: Ledger,
    agenda: Agenda,
    /// The schedule's acts that are still to come, the last first.
    acts: Vec<(Time, Act)>,
    deployment: Deployment,
    control: Control,
    proxy: Proxy,
    apps: Vec<App>,
    /// The worker, the token and the node of each dial.
    dials: Vec<(usize, Token, usize)>,
    stirred: Bell<End>,
    control_stalled: bool,
    stalled_worker: Option<usize>,
    tasks: u64,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let scenario = Scenario::new(&mut random);
        clock::trace(0, || format!("{scenario:?} {:?}", scenario.features()));
        let mut acts = schedule::draw(&scenario, &mut random);
        let mut agenda = Agenda::default();
        agenda.add(0, Task::Control);
        agenda.add(acts[0].0, Task::Act);
        acts.reverse();
        let control = Control::new(&scenario);
        let proxy = Proxy::new(&scenario, control.topology(), &mut random);
        (0..proxy.count()).for_each(|worker| agenda.add(0, Task::Turn(worker)));
        let ledger = Ledger::new(scenario);
        Self {
            deployment: Deployment::new(&ledger, random.fork()),
            random,
            ledger,
            agenda,
            acts,
            control,
            proxy,
            apps: Vec::new(),
            dials: Vec::new(),
            stirred: Bell::default(),
            control_stalled: false,
            stalled_worker: None,
            tasks: 0,
        }
    }

    pub fn run(mut self) -> Coverage {
        while !self.acts.is_empty() {
            self.step();
        }
        self.settle(Self::unanswered);
        self.deployment.redis.invalidate();
        self.follow_up();
        self.settle(|world| world.unanswered().or_else(|| world.ledger.missing_push()));
        for app in &mut self.apps {
            app.conclude(&mut self.ledger);
        }
        self.follow_up();
        self.settle(Self::unanswered);
        let nodes = &self.deployment.redis.nodes;
        self.ledger.audit_writes(&nodes[nodes.master()]);
        self.ledger.audit_elements(&nodes[nodes.master()]);

        for app in &mut self.apps {
            app.leave(&mut self.ledger);
        }
        // Links must close by themselves, and discovery's polls would take most of the time.
        self.control_stalled = true;
        self.follow_up();
        self.settle(|world| {
            let empty = world.proxy.is_empty() && !world.deployment.redis.has_links();
            (!empty).then(|| "every client, link, descriptor and gauge to be gone".into())
        });
        let mut coverage = self.ledger.into_coverage();
        coverage.insert("tasks", self.tasks);
        coverage
    }

    /// Runs until nothing is on its way, and `awaited` names nothing.
    fn settle(&mut self, awaited: impl Fn(&Self) -> Option<String>) {
        let deadline = self.ledger.now + PATIENCE;
        loop {
            let busy = (0..self.proxy.count()).any(|at| self.proxy.worker(at).is_due());
            if !busy && !self.agenda.has_traffic() {
                let Some(what) = awaited(self) else { return };
                assert!(self.ledger.now < deadline, "waited in vain for {what}");
                if self.deployment.redis.is_starving() {
                    self.deployment.redis.produce(&mut self.ledger);
                    self.follow_up();
                }
            }
            self.step();
        }
    }

    fn unanswered(&self) -> Option<String> {
        let lingers = self.ledger.facts.draining && !self.apps.iter().all(App::is_done);
        (self.apps.iter().find_map(App::awaits))
            .or_else(|| lingers.then(|| "the end of the drain".into()))
            .or_else(|| (!self.is_serving()).then(|| "the master".into()))
    }

    fn step(&mut self) {
        let (time, task) = self.agenda.pop();
        self.ledger.now = self.ledger.now.max(time);
        self.tasks += 1;
        assert!(self.tasks < MOST_TASKS, "the proxy never comes to rest");
        let (redis, ledger) = (&mut self.deployment.redis, &mut self.ledger);
        match task {
            Task::Act => self.act(),
            Task::Control if self.control_stalled => {}
            Task::Control => self.run_control(),
            Task::Turn(worker) if self.stalled_worker == Some(worker) => {}
            Task::Turn(worker) => self.turn(worker),
            Task::Dial(dial) => self.end_dial(dial),
            Task::Read(End::Client(app)) => self.apps[app].read(ledger),
            Task::Read(End::Link(link)) | Task::Timeout(link) => redis.serve(link, ledger),
            Task::Resume(app) => {
                let pause = self.apps[app].resume(ledger);
                self.resume_after(pause, app);
            }
            Task::Replicate => redis.replicate(ledger),
        }
        self.follow_up();
    }

    /// Puts on the agenda whatever the last task has made due.
    fn follow_up(&mut self) {
        let now = self.ledger.now;
        for end in self.stirred.take() {
            self.stir(end);
        }
        for (time, link) in self.deployment.redis.take_timers() {
            self.agenda.set(time, Task::Timeout(link));
        }
        if self.deployment.redis.is_replicating() {
            let lag = self.ledger.scenario.replication_lag;
            self.agenda.add(now + lag, Task::Replicate);
        }
        for worker in 0..self.proxy.count() {
            if self.proxy.worker(worker).is_due() && self.stalled_worker != Some(worker) {
                let delay = self.random.u64(1..20);
                self.agenda.add(now + delay, Task::Turn(worker));
            }
        }
        if self.control.has_input() && !self.control_stalled {
            let delay = self.random.u64(10..200);
            self.agenda.add(now + delay, Task::Control);
        }
    }

    fn stir(&mut self, end: End) {
        let delay = match end {
            End::Client(app) => {
                self.ledger.account(app).closed |= self.apps[app].is_dropped();
                self.apps[app].send(&mut self.ledger);
                self.apps[app].reading_delay()
            }
            End::Link(link) => {
                let topology = self.control.topology();
                // A node is done with a closed link before it reads anything that was sent later.
                match (self.deployment.redis).observe(link, topology, &mut self.ledger) {
                    true => 0,
                    false => self.latency(),
                }
            }
        };
        self.agenda.add(self.ledger.now + delay, Task::Read(end));
    }

    fn latency(&mut self) -> Time {
        let longest = self.ledger.scenario.latency;
        self.random.u64(longest / 4..=longest)
    }

    fn turn(&mut self, worker: usize) {
        let now = self.ledger.now;
        let (taken, dials) = (self.proxy.descriptors_taken(), self.dials.len());
        let topology = self.control.topology();
        for order in self
            .proxy
            .worker(worker)
            .turn(clock::instant(now), topology)
        {
            match order {
                Order::Dial(token, address) => {
                    let time = now + self.latency();
                    self.agenda.add(time, Task::Dial(self.dials.len()));
                    self.dials.push((worker, token, nodes::index(&address)));
                }
                Order::Event(Event::Signal(signal)) => self.control.tell(Input::Signal(signal)),
                Order::Event(Event::Mail) => self.proxy.post(worker),
                Order::Event(_) => {}
            }
        }
        let alarm = clock::time(self.proxy.worker(worker).alarm());
        self.agenda.add(alarm.max(now + 1), Task::Turn(worker));
        if self.ledger.has(Feature::FewDescriptors) {
            // Descriptors may have been given back within the turn in which the relay found none.
            // Nothing is refused while half of them are free.
            let peak = self
                .proxy
                .descriptors_taken()
                .max(taken + self.dials.len() - dials);
            let scenario = &self.ledger.scenario;
            let limit = scenario.slots.unwrap_or(scenario.descriptors);
            self.ledger.facts.descriptors_ran_short |= 2 * peak >= limit;
            self.note_trouble();
        }
    }

    fn end_dial(&mut self, dial: usize) {
        let (worker, token, node) = self.dials[dial];
        let redis = &mut self.deployment.redis;
        let peer = (redis.nodes[node].health != Health::Dead).then(|| {
            let shape = self.ledger.scenario.shape(&mut self.random);
            let end = End::Link(redis.next_link());
            let peer = Peer::new(end, shape, &self.stirred, self.random.u64(..));
            let listener = self.proxy.listener_of(worker);
            redis.accept(peer.clone(), node, listener, &mut self.ledger);
            peer
        });
        self.proxy.worker(worker).tell(News::Dialled(token, peer));
    }

    fn run_control(&mut self) {
        let former = std::sync::Arc::clone(self.control.topology());
        if self.control.step(self.ledger.now) {
            let leases = self.control.leases();
            self.proxy.broadcast(|| News::Feed(leases));
            self.note_topology(&former);
        }
        self.collect_answers();
        self.agenda.add(self.control.deadline(), Task::Control);
    }

    fn collect_answers(&mut self) {
        (self.control).collect_answers(&self.deployment.sentinels, &self.deployment.redis);
    }

    fn note_topology(&mut self, former: &Topology) {
        let (topology, now) = (self.control.topology(), self.ledger.now);
        let generation = |topology: &Topology| topology.master.as_ref().map(|it| it.generation);
        if former.master.is_some() && generation(former) != generation(topology) {
            self.ledger.troubles.note_switch(now);
            self.ledger.count("switch");
            if self.deployment.sentinels.is_unannounced() {
                self.ledger.count("followed early");
            }
        }
        let troubles = &mut self.ledger.troubles;
        if let Some(span) = troubles.set_publishers_held(topology.awaits_subscribers, now) {
            let unaided = troubles.upset(Listener::Write, 0) || self.ledger.has(Feature::NoFleet);
            assert!(
                span < 900 * MS || unaided,
                "publishers were held without cause"
            );
        }
        if (former.replicas.iter()).any(|replica| !topology.replicas.contains(replica)) {
            self.ledger.troubles.note_break(Listener::Read, now);
        }
        (self.ledger.troubles).set_guarded(topology.guard.is_some(), now);
        self.note_trouble();
    }

    /// Whether discovery lets writes go to the node that was promoted last.
    fn is_serving(&self) -> bool {
        let topology = self.control.topology();
        let elected = topology.master.as_ref().map(|it| nodes::index(&it.address));
        topology.gate == Gate::Open
            && !topology.forewarned
            && elected == Some(self.deployment.redis.nodes.master())
    }

    fn note_trouble(&mut self) {
        let stalled = self.control_stalled || self.stalled_worker.is_some();
        let starved = self.proxy.lacks_descriptors();
        let trouble = if stalled || starved || self.deployment.is_faulty() {
            Some(Trouble::Fault)
        } else {
            (!self.is_serving()).then_some(Trouble::Hold)
        };
        self.ledger.troubles.set(trouble, self.ledger.now);
    }

    fn act(&mut self) {
        let (_, act) = self.acts.pop().unwrap();
        if let Some((time, _)) = self.acts.last() {
            self.agenda.add(*time, Task::Act);
        }
        if act != Act::Client {
            clock::trace(self.ledger.now, || format!("== {act:?}"));
        }
        match act {
            Act::Incident(step) => self.take_step(step),
            Act::Client => self.act_as_client(),
            Act::BreakLink => self.deployment.redis.break_any_link(&mut self.ledger),
            Act::Produce => self.deployment.redis.produce(&mut self.ledger),
            Act::Revoke => self.ledger.facts.revoked = true,
            Act::Reload => {
                self.ledger.facts.reloaded = true;
                self.proxy.reload(&self.ledger.scenario);
            }
            Act::Drain => {
                self.ledger.facts.draining = true;
                self.proxy.broadcast(|| News::Drain);
            }
        }
    }

    fn take_step(&mut self, step: Step) {
        match step {
            Step::Notify(true) => self.control.notify(Notice::Hold(Duration::from_secs(1))),
            Step::Notify(false) => self.control.notify(Notice::Release),
            Step::StallControl(stalled) => {
                self.control_stalled = stalled;
                self.agenda.add(self.ledger.now, Task::Control);
            }
            Step::StallWorker(stalled) => {
                let worker = stalled.then(|| self.random.usize(..self.proxy.count()));
                if let Some(former) = std::mem::replace(&mut self.stalled_worker, worker) {
                    self.agenda.add(self.ledger.now, Task::Turn(former));
                }
            }
            _ => (self.deployment).take(step, &mut self.ledger, &mut self.random),
        }
        for event in self.deployment.sentinels.take_events() {
            self.control.tell(event);
        }
        self.collect_answers();
        self.note_trouble();
    }

    fn act_as_client(&mut self) {
        let connected = self.apps.iter().filter(|app| !app.is_done()).count();
        let may_connect = !self.ledger.facts.draining && self.apps.len() < MOST_APPS;
        let ready = (0..self.apps.len()).filter(|app| self.apps[*app].may_act());
        let app = match self.random.choice(ready.collect::<Vec<_>>()) {
            Some(app) if connected >= self.ledger.scenario.crowd || self.random.bool() => app,
            _ if may_connect && connected < self.ledger.scenario.crowd => self.connect(),
            _ => return,
        };
        let pause = self.apps[app].act(&mut self.ledger);
        self.resume_after(pause, app);
        if self.ledger.scenario.families.contains(&Family::Ending) && self.random.u8(..12) == 0 {
            let other = self.random.usize(..self.apps.len());
            self.apps[other].leave(&mut self.ledger);
        }
    }

    fn connect(&mut self) -> usize {
        let listener = match self.ledger.has(Feature::ReadListener) && self.random.bool() {
            true => Listener::Read,
            false => Listener::Write,
        };
        let app = self.ledger.open_account(listener);
        let shape = self.ledger.scenario.shape(&mut self.random);
        let peer = Peer::new(End::Client(app), shape, &self.stirred, self.random.u64(..));
        let local = !(self.ledger.has(Feature::RemoteClients) && self.random.bool());
        let origin = Origin {
            local,
            has_descriptor: self.proxy.accept(listener, peer.clone(), local),
        };
        let random = self.random.fork();
        (self.apps).push(App::new(app, peer, origin, &mut self.ledger, random));
        self.note_crowd(listener);
        app
    }

    /// Workers take their new clients in any order, so the one too many need not be the last.
    fn note_crowd(&mut self, listener: Listener) {
        let accounts = self.ledger.accounts();
        let is_present =
            |app: &usize| accounts[*app].listener == listener && !self.apps[*app].is_dropped();
        let present: Vec<_> = (0..self.apps.len()).filter(is_present).collect();
        if present.len() > self.ledger.scenario.policy(false).limits.clients {
            for app in present {
                self.ledger.account(app).crowded = true;
            }
        }
    }

    fn resume_after(&mut self, pause: Option<Time>, app: usize) {
        if let Some(pause) = pause {
            self.agenda.add(self.ledger.now + pause, Task::Resume(app));
        }
    }
}
