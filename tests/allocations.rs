//! Plain reads and writes pass through the pump and the relay without one allocation.
//!
//! The sockets are buffers with room to spare, since a real transport's allocations would be
//! counted too. Their server answers each request as soon as it is written.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::BufMut;
use masterline::address::Address;
use masterline::descriptors::{Descriptors, Purpose};
use masterline::policy::Policy;
use masterline::pump::{Arrival, Pump, Room, Socket, Token, Transport};
use masterline::relay::{Event, Relay, Shared};
use masterline::resp::request::Request;
use masterline::resp::write::request;
use masterline::stats::CloseReason;
use masterline::timing::SWEEP;
use masterline::topology::{Guard, Leases, Signal, Topology};

const CLIENTS: usize = 10;
const ROOM: usize = 1 << 20;
const STEP: Duration = Duration::from_micros(250);
const VALUE: &[u8] = b"$5\r\nvalue\r\n";

#[test]
fn plain_requests_allocate_nothing() {
    let guard = Guard {
        replicas: 1,
        strict: true,
    };
    for guard in [None, Some(guard)] {
        for depth in [1, 16] {
            let mut rig = Rig::new(guard);
            let requests = [request(&["SET", "key", "value"]), request(&["GET", "key"])].concat();
            let replies = [b"+OK\r\n", VALUE].concat().repeat(depth);
            let requests = requests.repeat(depth);
            // The first exchanges size the buffers. A sweep makes a list of the links, so the count
            // is taken between two sweeps, and over several leases.
            let between_sweeps = (SWEEP.as_micros() / STEP.as_micros()) as usize - 1;
            (0..2 * between_sweeps).for_each(|_| rig.exchange(&requests, &replies));
            while rig.pump.relay().alarm() < rig.world.now + SWEEP {
                rig.exchange(&requests, &replies);
            }
            let counted = allocation_counter::measure(|| {
                (0..between_sweeps).for_each(|_| rig.exchange(&requests, &replies));
            });
            assert_eq!(counted.count_total, 0, "{guard:?}, depth {depth}");
        }
    }
}

struct Rig {
    pump: Pump<World>,
    world: World,
    clients: Vec<Wire>,
    tokens: Vec<Token>,
}

impl Rig {
    fn new(guard: Option<Guard>) -> Self {
        let topology = Topology {
            guard,
            ..Topology::serving("node:1".parse().unwrap(), 1, Duration::from_secs(10))
        };
        let mut world = World {
            now: Instant::now(),
            dials: Vec::new(),
            lease_wanted: false,
        };
        let descriptors = Descriptors::new(1000);
        let shared = Shared::new(1, 1, Arc::clone(&descriptors), Arc::default());
        let (policy, topology) = (Policy::default(), Arc::new(topology));
        let mut pump = Pump::new(Relay::new(policy, topology, Arc::new(shared), 1, world.now));
        let clients: Vec<_> = (0..CLIENTS).map(|_| Wire::new(false)).collect();
        let mut tokens = Vec::new();
        for client in &clients {
            let arrival = Arrival {
                local: true,
                descriptor: descriptors.take(Purpose::Client),
            };
            pump.add_client(&mut world, arrival, |token| {
                tokens.push(token);
                client.clone()
            });
        }
        Self {
            pump,
            world,
            clients,
            tokens,
        }
    }

    /// Every client sends the requests, and must get the replies.
    fn exchange(&mut self, requests: &[u8], replies: &[u8]) {
        self.world.now += STEP;
        for client in &self.clients {
            client.unread.borrow_mut().extend_from_slice(requests);
        }
        let is_answered = |client: &Wire| client.received.borrow().len() >= replies.len();
        for _ in 0..100 {
            if self.clients.iter().all(is_answered) {
                break;
            }
            self.pump.turn(&mut self.world, self.tokens.iter().copied());
            if let Some(stats) = self.pump.relay_mut().poll_stats() {
                stats.latencies.clear();
            }
            while let Some(link) = self.world.dials.pop() {
                self.tokens.push(link);
                (self.pump).handle_dialled(&mut self.world, link, Some(Wire::new(true)));
            }
            if std::mem::take(&mut self.world.lease_wanted) {
                self.pump
                    .relay_mut()
                    .handle_leases(Leases::at(self.world.now));
            }
        }
        for client in &self.clients {
            assert_eq!(*client.received.borrow(), replies);
            client.received.borrow_mut().clear();
        }
    }
}

struct World {
    now: Instant,
    dials: Vec<Token>,
    lease_wanted: bool,
}

impl Transport for World {
    type Socket = Wire;

    fn now(&mut self) -> Instant {
        self.now
    }

    fn newer_topology(&mut self, _: &Arc<Topology>) -> Option<Arc<Topology>> {
        None
    }

    fn dial(&mut self, link: Token, _: &Address) {
        self.dials.push(link);
    }

    fn close_client(&mut self, _: Wire, reason: CloseReason) {
        panic!("a client was closed: {reason:?}");
    }

    fn handle_event(&mut self, event: Event) {
        self.lease_wanted |= event == Event::Signal(Signal::LeaseWanted);
    }
}

#[derive(Clone)]
struct Wire {
    is_server: bool,
    /// What the proxy has yet to read.
    unread: Rc<RefCell<Vec<u8>>>,
    /// What a client has got.
    received: Rc<RefCell<Vec<u8>>>,
}

impl Wire {
    fn new(is_server: bool) -> Self {
        let buffer = || Rc::new(RefCell::new(Vec::with_capacity(ROOM)));
        Self {
            is_server,
            unread: buffer(),
            received: buffer(),
        }
    }
}

impl Socket for Wire {
    fn may_read(&mut self) -> bool {
        !self.unread.borrow().is_empty()
    }

    fn poll_read(&mut self, mut to: Room<'_>) -> Poll<io::Result<usize>> {
        let mut unread = self.unread.borrow_mut();
        let length = unread.len().min(to.remaining_mut());
        to.put_slice(unread.drain(..length).as_slice());
        Poll::Ready(Ok(length))
    }

    fn poll_write(&mut self, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if !self.is_server {
            self.received.borrow_mut().extend_from_slice(bytes);
            return Poll::Ready(Ok(bytes.len()));
        }
        for request in Request::each(bytes) {
            let reply: &[u8] = match request.command().name() {
                "hello" => b"*4\r\n+id\r\n:7\r\n+role\r\n+master\r\n",
                "config|get" => b"*0\r\n",
                "get" => VALUE,
                "wait" => b":1\r\n",
                _ => b"+OK\r\n",
            };
            self.unread.borrow_mut().extend_from_slice(reply);
        }
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(&mut self) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(&mut self) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
