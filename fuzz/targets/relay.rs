//! The relay, between clients and a server that may both send anything: it must not panic or spin.
//!
//! The input is lines. Each starts with what happens and to whom; in the rest, `~` is a line end.
#![no_main]

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BufMut;
use masterline::address::Address;
use masterline::policy::Policy;
use masterline::relay::{ClientOrder, Shared, Event, LinkOrder, Relay};
use masterline::resp::request::Request;
use masterline::topology::{Gate, Guard, Master, Topology};

const HELLO: &[u8] = b"*4\r\n+id\r\n:7\r\n+role\r\n+master\r\n";

struct Rig {
    relay: Relay,
    clients: BTreeSet<usize>,
    links: BTreeSet<usize>,
    /// Answer every request with a plausible reply.
    obliging: bool,
}

impl Rig {
    fn turn(&mut self) {
        for _ in 0..100_000 {
            self.relay.advance();
            while let Some(id) = self.relay.poll_link() {
                self.serve_link(id);
            }
            while let Some(id) = self.relay.poll_client() {
                let length = self.relay.client_output(id).len();
                self.relay.client_wrote(id, length);
                if matches!(self.relay.client_order(id), ClientOrder::Close(_)) {
                    self.clients.remove(&id);
                    self.relay.client_gone(id);
                }
            }
            while let Some(event) = self.relay.poll_event() {
                if event == Event::Mail {
                    self.relay.handle_mail();
                }
            }
            if !self.relay.has_work() {
                return;
            }
        }
        panic!("the relay never runs out of work");
    }

    fn serve_link(&mut self, id: usize) {
        match self.relay.link_order(id) {
            LinkOrder::Dial { ticket, .. } => {
                self.relay.link_dialled(id, ticket, true);
                self.links.insert(id);
            }
            LinkOrder::Close => {
                self.links.remove(&id);
                self.relay.link_gone(id);
            }
            _ => {
                let sent = self.relay.link_output(id).to_vec();
                self.relay.link_wrote(id, sent.len());
                for request in Request::each(&sent)
                    .filter(|_| self.obliging)
                    .collect::<Vec<_>>()
                {
                    self.receive(
                        id,
                        if request.command().name() == "hello" {
                            HELLO
                        } else {
                            b"+OK\r\n"
                        },
                    );
                }
            }
        }
    }

    fn receive(&mut self, id: usize, bytes: &[u8]) {
        self.relay.link_input(id).put_slice(bytes);
        self.relay.link_read(id, bytes.len());
    }
}

fn topology(generation: u64, gate: Gate, guarded: bool) -> Arc<Topology> {
    let address = Address {
        host: "node".into(),
        port: 1,
    };
    Arc::new(Topology {
        master: Some(Master {
            address,
            generation,
            fingerprint: generation,
            survived_until: None,
        }),
        gate,
        guard: guarded.then_some(Guard {
            replicas: 1,
            strict: generation.is_multiple_of(2),
        }),
        replicas: Vec::new(),
        hold_timeout: Duration::from_secs(2),
    })
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let (mut now, mut generation) = (Instant::now(), 1);
    let policy = Policy {
        read_only: input.first() == Some(&b'!'),
        ..Policy::default()
    };
    let relay = Relay::new(
        policy,
        topology(1, Gate::Open, false),
        Arc::new(Shared::new(1, 1, masterline::descriptors::Descriptors::new(1000), Arc::default())),
        1,
        now,
    );
    let mut rig = Rig {
        relay,
        clients: BTreeSet::new(),
        links: BTreeSet::new(),
        obliging: true,
    };
    for line in input.split(|byte| *byte == b'\n') {
        let [what, who, rest @ ..] = line else {
            continue;
        };
        let bytes = rest
            .split(|byte| *byte == b'~')
            .collect::<Vec<_>>()
            .join(b"\r\n".as_slice());
        let pick = |ids: &BTreeSet<usize>| {
            ids.iter()
                .nth(usize::from(*who) % ids.len().max(1))
                .copied()
        };
        match (what, pick(&rig.clients), pick(&rig.links)) {
            (b'a', _, _) => {
                rig.clients.insert(rig.relay.accept(!who.is_multiple_of(8)));
            }
            (b'c', Some(id), _) if rig.relay.client_order(id) == ClientOrder::Read => {
                rig.relay.client_input(id).put_slice(&bytes);
                rig.relay.client_read(id, bytes.len());
            }
            (b'e', Some(id), _) => rig.relay.client_ended(id),
            (b'f', Some(id), _) => rig.relay.client_failed(id),
            (b'l', _, Some(id)) => rig.receive(id, &bytes),
            (b'x', _, Some(id)) => rig.relay.link_failed(id),
            (b'o', _, _) => rig.obliging = who % 2 == 1,
            (b'v', _, _) => rig.relay.handle_lease(now),
            (b'd', _, _) => rig.relay.drain(),
            (b't', _, _) => {
                now += Duration::from_millis(u64::from(*who).pow(2));
                rig.relay.set_now(now);
            }
            (b's', _, _) => {
                generation += u64::from(who & 1);
                let gates = [
                    Gate::Open,
                    Gate::Open,
                    Gate::ReadsOnly { since: now },
                    Gate::Shut { since: now },
                ];
                rig.relay.set_topology(topology(
                    generation,
                    gates[usize::from(who >> 1 & 3)],
                    who & 8 != 0,
                ));
            }
            _ => {}
        }
        rig.turn();
    }
});
