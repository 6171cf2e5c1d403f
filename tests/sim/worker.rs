//! One listener on one worker: turns a [`Pump`] over sockets in memory, as `worker::task` does.

use std::sync::Arc;
use std::time::Instant;

use masterline::address::Address;
use masterline::policy::Policy;
use masterline::pump::{Arrival, Pump, Token, Transport};
use masterline::relay::{Event, Relay};
use masterline::stats::{CloseReason, Gauges};
use masterline::topology::{Leases, Topology};

use crate::wire::{Bell, MemorySocket, Peer};

pub struct Worker {
    pump: Pump<MemoryTransport>,
    io: MemoryTransport,
    woken: Bell<Token>,
    news: Vec<News>,
    gauges: Gauges,
}

/// What reaches a worker from elsewhere than its sockets.
pub enum News {
    Client(Peer, Arrival),
    Dialled(Token, Option<Peer>),
    /// Discovery has published a topology or a lease.
    Feed(Leases),
    Mail,
    Policy(Policy),
    Drain,
}

/// What a turn leaves for the worker's surroundings to do.
pub enum Order {
    Dial(Token, Address),
    Event(Event),
}

struct MemoryTransport {
    now: Instant,
    topology: Arc<Topology>,
    orders: Vec<Order>,
}

impl Worker {
    pub fn new(relay: Relay, now: Instant) -> Self {
        let io = MemoryTransport {
            now,
            topology: Arc::clone(relay.topology()),
            orders: Vec::new(),
        };
        Self {
            pump: Pump::new(relay),
            io,
            woken: Bell::default(),
            news: Vec::new(),
            gauges: Gauges::default(),
        }
    }

    pub fn tell(&mut self, news: News) {
        self.news.push(news);
    }

    /// Whether a turn is due before the alarm.
    pub fn is_due(&self) -> bool {
        !self.news.is_empty() || !self.woken.borrow().is_empty() || self.pump.has_work()
    }

    pub fn alarm(&self) -> Instant {
        self.pump.relay().alarm()
    }

    /// It has no client, and its gauges were last flushed at zero.
    pub fn is_empty(&self) -> bool {
        self.pump.relay().client_count() == 0 && self.gauges == Gauges::default()
    }

    pub fn turn(&mut self, now: Instant, topology: &Arc<Topology>) -> Vec<Order> {
        self.io.now = now;
        self.io.topology.clone_from(topology);
        for news in std::mem::take(&mut self.news) {
            self.handle(news);
        }
        self.pump.turn(&mut self.io, self.woken.take());
        self.pump.relay().check_invariants();
        if let Some(stats) = self.pump.relay_mut().poll_stats() {
            self.gauges = stats.gauges;
            stats.cost = Default::default();
            stats.latencies.clear();
        }
        std::mem::take(&mut self.io.orders)
    }

    fn handle(&mut self, news: News) {
        let (pump, io) = (&mut self.pump, &mut self.io);
        match news {
            News::Client(peer, arrival) => {
                pump.add_client(io, arrival, |token| peer.socket(token, &self.woken));
                pump.relay().check_invariants();
            }
            News::Dialled(token, peer) => {
                let socket = peer.map(|peer| peer.socket(token, &self.woken));
                pump.handle_dialled(io, token, socket);
                pump.relay().check_invariants();
            }
            News::Feed(leases) => pump.synced_relay(io).handle_leases(leases),
            News::Mail => pump.synced_relay(io).handle_mail(),
            News::Policy(policy) => pump.synced_relay(io).set_policy(policy),
            News::Drain => pump.synced_relay(io).drain(),
        }
    }
}

impl Transport for MemoryTransport {
    type Socket = MemorySocket;

    fn now(&mut self) -> Instant {
        self.now
    }

    fn newer_topology(&mut self, known: &Arc<Topology>) -> Option<Arc<Topology>> {
        (!Arc::ptr_eq(known, &self.topology)).then(|| Arc::clone(&self.topology))
    }

    fn dial(&mut self, link: Token, address: &Address) {
        self.orders.push(Order::Dial(link, address.clone()));
    }

    fn close_client(&mut self, socket: MemorySocket, reason: CloseReason) {
        socket.close(reason);
    }

    fn handle_event(&mut self, event: Event) {
        self.orders.push(Order::Event(event));
    }
}
