//! Plays the driver and the network, in an order that the seed chooses.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BufMut;
use fastrand::Rng;
use masterline::policy::Policy;
use masterline::relay::{ClientId, ClientOrder, Event, LinkId, LinkOrder, Relay, Shared};
use masterline::stats::{CloseReason, Gauges};
use masterline::topology::Signal;

use crate::app::App;
use crate::redis::{Condition, Connection, History, Node};
use crate::sentinel::Sentinel;

/// How often each outcome occurred.
pub type Coverage = BTreeMap<&'static str, u64>;

const STEPS: usize = 250;

pub struct World {
    random: Rng,
    now: Instant,
    trace: bool,
    relay: Relay,
    sentinel: Sentinel,
    nodes: Vec<Node>,
    history: History,
    apps: Vec<App>,
    /// The app on each connected client.
    clients: BTreeMap<ClientId, usize>,
    /// The ticket and the node of each dial.
    dials: BTreeMap<LinkId, (u64, usize)>,
    links: BTreeMap<LinkId, Connection>,
    /// Connections that the proxy has closed, on which the node may still run what it has.
    orphans: Vec<Connection>,
    /// Sockets take everything, and nothing new goes wrong.
    calm: bool,
    /// The relay waits for discovery to vouch.
    unsure: bool,
    gauges: Gauges,
    coverage: Coverage,
}

impl World {
    pub fn new(seed: u64) -> Self {
        let (mut random, now) = (Rng::with_seed(seed), Instant::now());
        let hold_timeout =
            Duration::from_millis(if random.usize(..3) == 0 { 300 } else { 600_000 });
        let sentinel = Sentinel::new(random.usize(..4) == 0, hold_timeout);
        let (topology, common) = (
            Arc::new(sentinel.topology.clone()),
            Arc::new(Shared::new(
                1,
                seed,
                masterline::descriptors::Descriptors::new(1000),
                Arc::default(),
            )),
        );
        Self {
            relay: Relay::new(Policy::default(), topology, common, seed, now),
            trace: std::env::var_os("MASTERLINE_TEST_TRACE").is_some(),
            random,
            now,
            sentinel,
            nodes: vec![Node::default()],
            history: History::new(),
            apps: Vec::new(),
            clients: BTreeMap::new(),
            dials: BTreeMap::new(),
            links: BTreeMap::new(),
            orphans: Vec::new(),
            calm: false,
            unsure: false,
            gauges: Gauges::default(),
            coverage: Coverage::new(),
        }
    }

    pub fn run(mut self) -> Coverage {
        for _ in 0..STEPS {
            self.act();
            if self.random.usize(..3) > 0 {
                self.turn();
            }
        }
        self.calm = true;
        self.settle("every request is answered", |world| {
            world.sentinel.is_quiet()
                && world
                    .clients
                    .values()
                    .all(|&app| !world.apps[app].is_waiting())
        });
        for (id, app) in self.clients.clone() {
            assert!(
                !self.apps[app].must_close,
                "a client stays open in the wrong state"
            );
            self.relay.client_ended(id);
        }
        self.settle("every client and link is closed", |world| {
            world.clients.is_empty() && world.links.is_empty() && world.gauges == Gauges::default()
        });
        let survivors = &self.nodes[self.sentinel.master].writes;
        for app in &self.apps {
            for write in &app.acknowledged {
                assert!(
                    survivors.contains(write),
                    "write {write:?} was acknowledged and lost"
                );
            }
            for write in &app.refused {
                assert!(
                    !self.history.contains(write),
                    "write {write:?} was refused and ran"
                );
            }
        }
        self.coverage
    }

    fn act(&mut self) {
        let client = self
            .random
            .choice(self.clients.iter())
            .map(|(id, app)| (*id, *app));
        let link = self.random.choice(self.links.keys()).copied();
        match (self.random.usize(..100), client, link) {
            (0..3, _, _) | (_, None, _) if self.clients.len() < 4 => {
                self.clients
                    .insert(self.relay.accept(true), self.apps.len());
                self.apps.push(App::new(self.apps.len()));
            }
            (3..18, Some((id, app)), _) if self.apps[app].output.len() < 400 => {
                (0..self.random.usize(1..5)).for_each(|_| self.apps[app].write(&mut self.random));
                self.read_client(id);
            }
            (18..25, Some((id, _)), _) => self.read_client(id),
            (25..28, Some((id, _)), _) => self.flush_client(id),
            (28..38, _, Some(id)) => self.execute(id),
            (38..48, _, Some(id)) => self.read_link(id),
            (48..52, _, Some(id)) => self.flush_link(id),
            (52..56, _, _) => self.connect(),
            (56..58, _, Some(id)) => self.links.get_mut(&id).unwrap().closed |= self.random.bool(),
            (58..62, _, _) if self.sentinel.is_quiet() => {
                self.sentinel.plan(&mut self.random, self.now)
            }
            (62, _, _) => self.nodes[self.sentinel.master].elements += 1,
            (63, Some((id, _)), _) if self.random.usize(..4) == 0 => self.relay.client_failed(id),
            (64..80, _, _) => {
                let longest = 1 << self.random.u64(..9);
                let span = Duration::from_millis(self.random.u64(1..=longest));
                self.pass(span);
            }
            _ => self.deliver_all(),
        }
    }

    /// Lets everything through until `done`, for at most a few minutes of simulated time.
    fn settle(&mut self, goal: &str, done: impl Fn(&Self) -> bool) {
        for _ in 0..1500 {
            self.deliver_all();
            if done(self) {
                return;
            }
            let quiet = self
                .links
                .values()
                .all(|link| link.input.is_empty() && link.output.is_empty());
            let span = if self.clients.is_empty() {
                2000
            } else if quiet {
                50
            } else {
                10
            };
            self.pass(Duration::from_millis(span));
        }
        panic!("it never came about that {goal}");
    }

    fn deliver_all(&mut self) {
        for id in self.clients.keys().copied().collect::<Vec<_>>() {
            self.read_client(id);
            self.flush_client(id);
        }
        self.turn();
        self.connect();
        for id in self.links.keys().copied().collect::<Vec<_>>() {
            self.flush_link(id);
            self.execute(id);
            self.read_link(id);
        }
        self.turn();
    }

    /// Time stops at the next step of a failover, so that the steps keep their distances.
    fn pass(&mut self, span: Duration) {
        self.now = self
            .sentinel
            .alarm()
            .map_or(self.now + span, |due| due.clamp(self.now, self.now + span));
        self.relay.set_now(self.now);
        while let Some(step) = self.sentinel.step(&mut self.nodes, self.now) {
            self.note(|| format!("{step:?}"));
            if **self.relay.topology() != self.sentinel.topology {
                self.relay
                    .set_topology(Arc::new(self.sentinel.topology.clone()));
            }
        }
        for link in self.links.values_mut() {
            link.closed |= self.nodes[link.node].condition == Condition::Dead;
        }
        self.turn();
    }

    fn turn(&mut self) {
        for _ in 0..1000 {
            self.relay.advance();
            while let Some(id) = self.relay.poll_link() {
                self.flush_link(id);
            }
            while let Some(id) = self.relay.poll_client() {
                self.flush_client(id);
            }
            while let Some(event) = self.relay.poll_event() {
                self.note(|| format!("{event:?}"));
                self.unsure |= event == Event::Signal(Signal::LeaseWanted);
            }
            if self.unsure && self.sentinel.would_vouch() && (self.calm || self.random.bool()) {
                self.note(|| "vouched".into());
                self.unsure = false;
                self.relay.handle_lease(self.now);
            }
            self.gauges = self
                .relay
                .poll_stats()
                .map_or(self.gauges, |stats| stats.gauges);
            if !self.relay.has_work() {
                return;
            }
        }
        panic!("the relay never runs out of work");
    }

    fn check_close(&mut self, reason: CloseReason) {
        let allowed = match reason {
            CloseReason::PartlyAnswered | CloseReason::InDoubt => {
                self.apps.iter().any(|app| app.asked_for_long_reply)
            }
            CloseReason::StateLost => self.sentinel.topology.hold_timeout < Duration::from_secs(1),
            reason => reason == CloseReason::BreaksLinks,
        };
        assert!(allowed, "a client was closed: {reason:?}");
        *self.coverage.entry(reason.into()).or_default() += 1;
    }

    /// How much of `length` bytes a socket moves this time.
    fn portion(&mut self, length: usize) -> usize {
        if self.calm || (length < 10_000 && self.random.usize(..4) > 0) {
            length
        } else {
            self.random.usize(..=length)
        }
    }

    fn read_client(&mut self, id: ClientId) {
        let Some(&app) = self.clients.get(&id) else {
            return;
        };
        let length = self.portion(self.apps[app].output.len());
        if length > 0 && self.relay.client_order(id) == ClientOrder::Read {
            let bytes: Vec<_> = self.apps[app].output.drain(..length).collect();
            self.note(|| format!("app {app} -> {}", show(&bytes)));
            self.relay.client_input(id).put_slice(&bytes);
            self.relay.client_read(id, length);
        }
    }

    fn flush_client(&mut self, id: ClientId) {
        let Some(&app) = self.clients.get(&id) else {
            return;
        };
        let offered = self.relay.client_output(id).len();
        if offered > 0 {
            let length = self.portion(offered);
            let bytes = &self.relay.client_output(id)[..length];
            self.note(|| format!("app {app} <- {}", show(bytes)));
            self.apps[app].read(bytes, &mut self.coverage);
            self.relay.client_wrote(id, length);
        }
        if let ClientOrder::Close(reason) = self.relay.client_order(id) {
            if reason != CloseReason::Left {
                self.check_close(reason);
            }
            self.clients.remove(&id);
            self.relay.client_gone(id);
        }
    }

    fn connect(&mut self) {
        for (id, (ticket, node)) in std::mem::take(&mut self.dials) {
            let connected = self.nodes[node].condition != Condition::Dead;
            if self.relay.link_dialled(id, ticket, connected) {
                self.note(|| format!("link {id} to node {node}"));
                self.links.insert(id, Connection::to(node));
            }
        }
    }

    fn flush_link(&mut self, id: LinkId) {
        if let Some(node) = self.links.get(&id).map(|link| link.node) {
            let offered = self.relay.link_output(id).len();
            let length = self.portion(offered);
            if length > 0 {
                assert_eq!(
                    node, self.sentinel.master,
                    "a request went to a node that is not elected"
                );
                let bytes = self.relay.link_output(id)[..length].to_vec();
                self.note(|| format!("  link {id} -> {}", show(&bytes)));
                self.links.get_mut(&id).unwrap().input.extend(bytes);
                self.relay.link_wrote(id, length);
            }
        }
        match self.relay.link_order(id) {
            LinkOrder::Dial { address, ticket } => {
                self.dials.insert(id, (ticket, address.port.into()));
            }
            LinkOrder::Serve { hang_up, .. } => self.links.get_mut(&id).unwrap().hung_up = hang_up,
            LinkOrder::Dialling => {}
            LinkOrder::Close => {
                self.note(|| format!("link {id} closed"));
                self.dials.remove(&id);
                self.orphans.extend(
                    self.links
                        .remove(&id)
                        .filter(|link| link.node != self.sentinel.master),
                );
                self.relay.link_gone(id);
            }
        }
    }

    fn execute(&mut self, id: LinkId) {
        let count = self.portion(64);
        for link in self.links.get_mut(&id).into_iter().chain(&mut self.orphans) {
            let node = &mut self.nodes[link.node];
            (0..count)
                .take_while(|_| link.step(node, &mut self.history, self.now))
                .count();
        }
        self.orphans.clear();
    }

    fn read_link(&mut self, id: LinkId) {
        let Some(available) = self.links.get(&id).map(|link| link.output.len()) else {
            return;
        };
        if !matches!(
            self.relay.link_order(id),
            LinkOrder::Serve { read: true, .. }
        ) {
            return;
        }
        let length = self
            .portion(available)
            .min(self.relay.link_input(id).remaining_mut());
        let link = self.links.get_mut(&id).unwrap();
        let (bytes, ended): (Vec<_>, _) = (
            link.output.drain(..length).collect(),
            link.closed && link.output.is_empty(),
        );
        if length > 0 || ended {
            self.note(|| {
                format!(
                    "  link {id} <- {} {}",
                    show(&bytes),
                    if ended { "EOF" } else { "" }
                )
            });
        }
        self.relay.link_input(id).put_slice(&bytes);
        self.relay.link_read(id, length);
        if ended {
            self.relay.link_failed(id);
        }
    }

    fn note(&self, line: impl FnOnce() -> String) {
        if self.trace {
            println!("{}", line());
        }
    }
}

fn show(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(bytes);
    let words: Vec<_> = text
        .split_whitespace()
        .filter(|word| !word.starts_with('$'))
        .collect();
    words.join(" ")
}
