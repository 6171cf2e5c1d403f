//! The proxy's process: its listeners, their workers, and what those share.

use std::sync::Arc;

use fastrand::Rng;
use masterline::descriptors::{Descriptors, Purpose};
use masterline::policy::InDoubt;
use masterline::pump::Arrival;
use masterline::relay::{ProcessMemory, Relay, Shared};
use masterline::topology::Topology;

use crate::clock;
use crate::ledger::Listener;
use crate::scenario::{Feature, Scenario};
use crate::wire::Peer;
use crate::worker::{News, Worker};

pub struct Proxy {
    /// The write listener's, and then the read-only listener's.
    workers: Vec<Worker>,
    per_listener: usize,
    descriptors: Arc<Descriptors>,
    /// How many clients each listener has accepted.
    accepted: [usize; 2],
}

impl Proxy {
    pub fn new(scenario: &Scenario, topology: &Arc<Topology>, random: &mut Rng) -> Self {
        let descriptors = Descriptors::new(scenario.descriptors);
        let (memory, now) = (Arc::<ProcessMemory>::default(), clock::instant(0));
        let mut workers = Vec::new();
        for listener in 0..=u8::from(scenario.has(Feature::ReadListener)) {
            let (descriptors, memory) = (Arc::clone(&descriptors), Arc::clone(&memory));
            let shared = Shared::new(scenario.workers, random.u64(..), descriptors, memory);
            let shared = Arc::new(shared);
            for _ in 0..scenario.workers {
                let (policy, topology) = (scenario.policy(listener == 1), Arc::clone(topology));
                let relay = Relay::new(policy, topology, Arc::clone(&shared), random.u64(..), now);
                workers.push(Worker::new(relay, now));
            }
        }
        Self {
            workers,
            per_listener: scenario.workers,
            descriptors,
            accepted: [0; 2],
        }
    }

    pub fn count(&self) -> usize {
        self.workers.len()
    }

    pub fn worker(&mut self, at: usize) -> &mut Worker {
        &mut self.workers[at]
    }

    pub fn listener_of(&self, worker: usize) -> Listener {
        match worker < self.per_listener {
            true => Listener::Write,
            false => Listener::Read,
        }
    }

    /// Deals a new client to the listener's next worker. Returns whether it got a descriptor.
    pub fn accept(&mut self, listener: Listener, peer: Peer, local: bool) -> bool {
        let accepted = &mut self.accepted[listener as usize];
        let worker = listener as usize * self.per_listener + *accepted % self.per_listener;
        *accepted += 1;
        let descriptor = self.descriptors.take(Purpose::Client);
        let has_descriptor = descriptor.is_some();
        self.workers[worker].tell(News::Client(peer, Arrival { local, descriptor }));
        has_descriptor
    }

    pub fn broadcast(&mut self, news: impl Fn() -> News) {
        self.workers.iter_mut().for_each(|it| it.tell(news()));
    }

    /// Tells the other workers of a worker's listener that there is mail.
    pub fn post(&mut self, sender: usize) {
        for at in (0..self.count()).filter(|at| *at != sender) {
            if self.listener_of(at) == self.listener_of(sender) {
                self.workers[at].tell(News::Mail);
            }
        }
    }

    /// Changes `in_doubt` to `close`.
    pub fn reload(&mut self, scenario: &Scenario) {
        for at in 0..self.count() {
            let mut policy = scenario.policy(self.listener_of(at) == Listener::Read);
            policy.in_doubt = InDoubt::Close;
            self.workers[at].tell(News::Policy(policy));
        }
    }

    pub fn descriptors_taken(&self) -> usize {
        self.descriptors.taken()
    }

    /// No private link can be opened.
    pub fn lacks_descriptors(&self) -> bool {
        self.descriptors.take(Purpose::PrivateLink).is_none()
    }

    /// Every client, descriptor and gauge is back at zero.
    pub fn is_empty(&self) -> bool {
        self.descriptors.taken() == 0 && self.workers.iter().all(Worker::is_empty)
    }
}
