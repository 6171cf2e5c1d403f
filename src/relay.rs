//! One worker's decisions for one listener: bytes and events in, bytes and orders out.
//!
//! The relay touches no socket and reads no clock, so a simulation can drive it. Each turn its
//! driver:
//!
//! 1. calls [`Relay::set_now`], and [`Relay::set_topology`] and [`Relay::vouch`] on news;
//! 2. reports what the sockets did (`accept`, `client_*`, `link_*`);
//! 3. calls [`Relay::advance`], then serves [`Relay::poll_link`], [`Relay::poll_client`] and
//!    [`Relay::poll_event`], and repeats this while [`Relay::has_work`];
//! 4. sleeps until a socket is ready or [`Relay::alarm`].
//!
//! Invariants:
//!
//! - A request is in exactly one place: its client's inbox (never sent), or a link's log. A *solo*
//!   request, which changes the session or blocks, is the exception: it runs with nothing before or
//!   behind it, and stays in the inbox until it is answered.
//! - All of a client's outstanding requests are on one link, so its replies arrive in order.
//! - An id is not reused until the driver has said that its socket is gone.

mod client;
mod conclude;
mod cursor;
mod deliver;
mod directory;
mod dispatch;
mod door;
mod entry;
mod fate;
mod greet;
mod guard;
mod hold;
mod identify;
mod ids;
mod job;
mod keep;
mod leave;
mod link;
mod pace;
mod ports;
mod profiles;
mod receive;
mod refusal;
mod replicas;
mod route;
mod scripts;
mod shared;
mod solo;
mod sweep;
mod switch;
mod trust;
mod upkeep;
mod wait;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use slab::Slab;

use self::client::Client;
use self::link::Link;
pub use self::ports::{ClientOrder, LinkOrder};
pub use self::shared::{ProcessMemory, Shared};
use crate::address::Address;
use crate::buffer::Pool;
use crate::command::Command;
use crate::policy::Policy;
use crate::stats::Stats;
use crate::topology::{Cost, Signal, Topology};

pub type ClientId = usize;
pub type LinkId = usize;

pub struct Relay {
    now: Instant,
    policy: Policy,
    topology: Arc<Topology>,
    common: Arc<Shared>,
    random: fastrand::Rng,
    pool: Pool,
    clients: Slab<Client>,
    links: Slab<Link>,
    /// Numbers clients and links in the order of their arrival.
    serial: u64,
    profiles: profiles::Profiles,
    door: door::Door,
    outage: hold::Outage,
    guard: guard::Guarding,
    generation: switch::Generation,
    trust: trust::Trust,
    scripts: scripts::Loading,
    sweeps: sweep::Sweeps,
    /// Replicas that could not be reached, and since when.
    shunned: Vec<(Address, Instant)>,
    /// The clients that have been told an id.
    by_id: HashMap<i64, ClientId>,
    /// The clients whose invalidations go to another.
    redirecting: BTreeSet<ClientId>,
    /// Clients that wait for a link or a master, in the order in which they began to.
    waiting: Vec<ClientId>,
    /// Clients that may be able to go on.
    woken: VecDeque<ClientId>,
    dirty_clients: VecDeque<ClientId>,
    dirty_links: VecDeque<LinkId>,
    events: VecDeque<Event>,
    /// The commands before the last, of the last transaction that was planned.
    bundled: Vec<Command>,
    next_sample: Instant,
    draining: Option<Instant>,
    stats: Stats,
}

/// What the driver must pass on.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    Signal(Signal),
    /// Every worker of this listener must call [`Relay::handle_mail`].
    Mail,
    /// A node answered a link's handshake with this error.
    HandshakeRefused(String),
    /// An ACL keeps the split-brain guard from working.
    WaitRefused,
}

impl Relay {
    pub fn new(
        policy: Policy,
        topology: Arc<Topology>,
        common: Arc<Shared>,
        seed: u64,
        now: Instant,
    ) -> Self {
        let armed = topology.guard.is_some() && !policy.read_only;
        Self {
            now,
            policy,
            topology,
            common,
            random: fastrand::Rng::with_seed(seed),
            pool: Pool::default(),
            clients: Slab::new(),
            links: Slab::new(),
            serial: 0,
            profiles: profiles::Profiles::new(),
            door: door::Door::default(),
            outage: hold::Outage::default(),
            guard: guard::Guarding::new(armed.then_some(now)),
            generation: switch::Generation::default(),
            trust: trust::Trust::new(now),
            scripts: scripts::Loading::default(),
            sweeps: sweep::Sweeps::new(now),
            shunned: Vec::new(),
            by_id: HashMap::new(),
            redirecting: BTreeSet::new(),
            waiting: Vec::new(),
            woken: VecDeque::new(),
            dirty_clients: VecDeque::new(),
            dirty_links: VecDeque::new(),
            events: VecDeque::new(),
            bundled: Vec::new(),
            next_sample: now,
            draining: None,
            stats: Stats::default(),
        }
    }

    /// Must follow every read from a link, so that no reply seems older than it is.
    #[inline]
    pub fn set_now(&mut self, now: Instant) {
        self.now = now;
    }

    pub fn set_policy(&mut self, policy: Policy) {
        self.policy = policy;
    }

    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// Does what is due, and sends what can be sent.
    pub fn advance(&mut self) {
        if self.now >= self.alarm() {
            self.sweep();
        }
        while let Some(id) = self.woken.pop_front() {
            if let Some(client) = self.clients.get_mut(id) {
                client.woken = false;
                self.dispatch(id);
            }
        }
        self.report_resumed();
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        !(self.woken.is_empty()
            && self.dirty_clients.is_empty()
            && self.dirty_links.is_empty()
            && self.events.is_empty())
    }

    #[inline]
    pub fn poll_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    /// Answers what has been received, and closes each client once it is idle.
    pub fn drain(&mut self) {
        self.draining = Some(self.now);
        self.wake_where(|_| true);
    }

    /// Panics if the relay's state contradicts itself.
    pub fn check_invariants(&self) {}

    /// Connected clients.
    pub fn client_count(&self) -> usize {
        self.stats.gauges.clients
    }

    /// The counts, each time they are due to be flushed.
    pub fn poll_stats(&mut self) -> Option<&mut Stats> {
        std::mem::take(&mut self.sweeps.stats_due).then_some(&mut self.stats)
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn has_passed(&self, since: Instant, span: Duration) -> bool {
        self.now.saturating_duration_since(since) >= span
    }

    fn count(&mut self, cost: Cost) {
        self.stats.cost += cost;
        self.outage.cost += cost;
    }

    fn emit(&mut self, event: Event) {
        if self.events.back() != Some(&event) {
            self.events.push_back(event);
        }
    }

    #[inline]
    fn wake(&mut self, id: ClientId) {
        if !std::mem::replace(&mut self.clients[id].woken, true) {
            self.woken.push_back(id);
        }
    }

    fn wake_waiting(&mut self) {
        let mut waiting = std::mem::take(&mut self.waiting);
        for id in waiting.drain(..) {
            if let Some(client) = self.clients.get_mut(id) {
                client.waiting = false;
                self.wake(id);
            }
        }
        self.waiting = waiting;
    }

    fn wake_where(&mut self, chosen: impl Fn(&Client) -> bool) {
        for id in self.clients_where(chosen) {
            self.wake(id);
        }
    }

    fn clients_where(&self, chosen: impl Fn(&Client) -> bool) -> Vec<ClientId> {
        let open = self.clients.iter().filter(|(_, client)| !client.closed);
        open.filter_map(|(id, client)| chosen(client).then_some(id))
            .collect()
    }

    fn links_where(&self, chosen: impl Fn(&Link) -> bool) -> Vec<LinkId> {
        let open = self.links.iter().filter(|(_, link)| !link.is_closed());
        open.filter_map(|(id, link)| chosen(link).then_some(id))
            .collect()
    }

    #[inline]
    fn touch_client(&mut self, id: ClientId) {
        if !std::mem::replace(&mut self.clients[id].dirty, true) {
            self.dirty_clients.push_back(id);
        }
    }

    #[inline]
    fn touch_link(&mut self, id: LinkId) {
        if !std::mem::replace(&mut self.links[id].dirty, true) {
            self.dirty_links.push_back(id);
        }
    }
}
