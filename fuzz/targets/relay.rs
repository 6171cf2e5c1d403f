//! The pump and the relay, between clients and a server that may both send anything. They must not
//! panic, spin or break an invariant.
//!
//! The input is lines. Each starts with what happens and to whom; in the rest, `~` is a line end.
#![no_main]

// The simulation uses more of these two than is needed here.
#[allow(dead_code)]
#[path = "../../tests/sim/wire.rs"]
mod wire;
#[allow(dead_code)]
#[path = "../../tests/sim/worker.rs"]
mod worker;

use std::sync::Arc;
use std::time::{Duration, Instant};

use masterline::descriptors::{Descriptors, Purpose};
use masterline::policy::Policy;
use masterline::pump::Arrival;
use masterline::relay::{Relay, Shared};
use masterline::resp::request::Request;
use masterline::topology::{Gate, Guard, Leases, Topology};

use self::wire::{Bell, End, Peer, Shape, discard};
use self::worker::{News, Order, Worker};

const HELLO: &[u8] = b"*4\r\n+id\r\n:7\r\n+role\r\n+master\r\n";
const DESCRIPTORS: usize = 24;

struct Rig {
    now: Instant,
    worker: Worker,
    topology: Arc<Topology>,
    descriptors: Arc<Descriptors>,
    shape: Shape,
    stirred: Bell<End>,
    clients: Vec<Remote>,
    links: Vec<Remote>,
    /// The server answers every request with a plausible reply.
    obliging: bool,
}

/// The far end of a socket.
struct Remote {
    peer: Peer,
    input: Vec<u8>,
    output: Vec<u8>,
}

impl Rig {
    fn new(read_only: bool, tight: bool) -> Self {
        let (now, topology) = (Instant::now(), topology(1, Gate::Open, false));
        let descriptors = Descriptors::new(DESCRIPTORS);
        let shared = Shared::new(1, 1, Arc::clone(&descriptors), Arc::default());
        let policy = Policy {
            read_only,
            ..Policy::default()
        };
        let relay = Relay::new(policy, Arc::clone(&topology), Arc::new(shared), 1, now);
        Self {
            now,
            worker: Worker::new(relay, now),
            topology,
            descriptors,
            shape: Shape {
                capacity: if tight { 24 } else { 1 << 16 },
                choppy: tight,
            },
            stirred: Bell::default(),
            clients: Vec::new(),
            links: Vec::new(),
            obliging: true,
        }
    }

    fn act(&mut self, what: u8, who: u8, bytes: &[u8]) {
        match (
            what,
            pick(&mut self.clients, who),
            pick(&mut self.links, who),
        ) {
            (b'a', _, _) => {
                let client = self.remote(End::Client(self.clients.len()));
                let arrival = Arrival {
                    local: !who.is_multiple_of(8),
                    descriptor: self.descriptors.take(Purpose::Client),
                };
                self.worker.tell(News::Client(client.peer.clone(), arrival));
                self.clients.push(client);
            }
            (b'c', Some(remote), _) | (b'l', _, Some(remote)) => remote.send(bytes),
            (b'e', Some(client), _) => client.peer.shut(),
            (b'f', Some(remote), _) | (b'x', _, Some(remote)) => remote.peer.close(who & 16 != 0),
            (b'o', _, _) => self.obliging = who % 2 == 1,
            (b'v', _, _) => self.worker.tell(News::Feed(Leases::at(self.now))),
            (b'd', _, _) => self.worker.tell(News::Drain),
            (b't', _, _) => self.now += Duration::from_millis(u64::from(who).pow(2)),
            (b's', _, _) => {
                let since = self.now;
                let gates = [
                    Gate::Open,
                    Gate::Open,
                    Gate::ReadsOnly { since },
                    Gate::Shut { since },
                ];
                let generation = self.topology.master.as_ref().map_or(0, |it| it.generation);
                let gate = gates[usize::from(who >> 1 & 3)];
                self.topology = topology(generation + u64::from(who & 1), gate, who & 8 != 0);
                self.worker.tell(News::Feed(Leases::default()));
            }
            _ => {}
        }
    }

    /// Turns the worker for as long as it has a reason to.
    fn settle(&mut self) {
        let mut alarmed = self.worker.alarm() <= self.now;
        for _ in 0..100_000 {
            if !self.worker.is_due() && !std::mem::take(&mut alarmed) {
                return;
            }
            for order in self.worker.turn(self.now, &self.topology) {
                if let Order::Dial(token, _) = order {
                    let link = self.remote(End::Link(self.links.len()));
                    (self.worker).tell(News::Dialled(token, Some(link.peer.clone())));
                    self.links.push(link);
                }
            }
            for end in self.stirred.take() {
                match end {
                    End::Client(at) => self.clients[at].serve(false),
                    End::Link(at) => self.links[at].serve(self.obliging),
                }
            }
        }
        panic!("the relay never runs out of work");
    }

    fn remote(&self, end: End) -> Remote {
        Remote {
            peer: Peer::new(end, self.shape, &self.stirred, 1),
            input: Vec::new(),
            output: Vec::new(),
        }
    }
}

impl Remote {
    fn send(&mut self, bytes: &[u8]) {
        self.output.extend_from_slice(bytes);
        let written = self.peer.write(&self.output);
        discard(&mut self.output, written);
    }

    fn serve(&mut self, obliging: bool) {
        self.peer.take(&mut self.input);
        self.peer.make_room();
        let (mut used, mut replies) = (0, Vec::new());
        for request in Request::each(&self.input) {
            used += request.0.len();
            replies.extend_from_slice(match request.command().name() {
                _ if !obliging => b"",
                "hello" => HELLO,
                _ => b"+OK\r\n",
            });
        }
        discard(&mut self.input, used);
        self.send(&replies);
    }
}

/// One of those that the proxy has not closed.
fn pick(remotes: &mut [Remote], who: u8) -> Option<&mut Remote> {
    let is_open = |remote: &Remote| !remote.peer.is_dropped();
    let count = remotes.iter().filter(|remote| is_open(remote)).count();
    let mut open = remotes.iter_mut().filter(|remote| is_open(remote));
    open.nth(usize::from(who) % count.max(1))
}

fn topology(generation: u64, gate: Gate, guarded: bool) -> Arc<Topology> {
    Arc::new(Topology {
        gate,
        guard: guarded.then_some(Guard {
            replicas: 1,
            strict: generation.is_multiple_of(2),
        }),
        ..Topology::serving(
            "node:1".parse().unwrap(),
            generation,
            Duration::from_secs(2),
        )
    })
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    // A first `!` chooses the read-only listener, and a last `!` sockets with tiny buffers.
    let mut rig = Rig::new(input.starts_with(b"!"), input.ends_with(b"!"));
    for line in input.split(|byte| *byte == b'\n') {
        if let [what, who, rest @ ..] = line {
            let lines: Vec<_> = rest.split(|byte| *byte == b'~').collect();
            rig.act(*what, *who, &lines.join(b"\r\n".as_slice()));
            rig.settle();
        }
    }
});
