//! One client misbehaves or overreaches, while a bystander's requests keep being answered.

mod crowds;
mod descriptors;
mod floods;
mod growth;
mod limits;
mod output_limits;
mod strangers;
mod totals;

use std::convert::identity;
use std::io::Read;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{iter, thread};

use testkit::{
    Client, Deployment, Endpoint, Load, Place, Proxy, encode, raise_descriptor_limit, wait_until,
};

use crate::proxy_for;

const MIB: usize = 1 << 20;

/// These tests keep a core busy, so they take turns and leave the rest to the failover tests.
static TURN: Mutex<()> = Mutex::new(());

fn take_turn() -> MutexGuard<'static, ()> {
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn set(key: &str, size: usize) -> Vec<u8> {
    encode([b"SET".as_slice(), key.as_bytes(), &vec![b'x'; size]])
}

/// Has all clients at once send `opening`, and then `block` this many times, without reading.
///
/// A client stops early if it is closed, or if the proxy takes nothing from it for a second.
fn flood(clients: &mut [Client], opening: &[u8], block: &[u8], times: usize) {
    thread::scope(|scope| {
        for client in clients {
            scope.spawn(move || {
                let give_up = Some(Duration::from_secs(1));
                client.socket().set_write_timeout(give_up).unwrap();
                let mut pieces = iter::once(opening).chain(iter::repeat_n(block, times));
                pieces.all(|piece| client.try_send_raw(piece).is_ok())
            });
        }
    });
}

/// The start of a SET whose value has `size` bytes.
fn set_header(size: usize) -> Vec<u8> {
    format!("*3\r\n$3\r\nSET\r\n$1\r\nk\r\n${size}\r\n").into_bytes()
}

/// A proxy under a cap on memory, with a bystander.
struct Street {
    bystander: Load,
    proxy: Proxy,
    redis: Deployment,
    /// The way in for a client that logs in as the bystander does.
    endpoint: Endpoint,
    /// Memory and descriptors before the trouble.
    calm: (usize, usize),
    _turn: MutexGuard<'static, ()>,
}

impl Street {
    fn new() -> Self {
        Self::with("", &[])
    }

    /// `limits` are keys of `[route.limits]`, and `caps` are flags of `prlimit`.
    fn with(limits: &str, caps: &[&str]) -> Self {
        let route = format!("[route.limits]\n{limits}");
        Self::on(Deployment::single(), identity, &route, caps)
    }

    /// `login` adds the bystander's credentials, and `route` continues the config file.
    fn on(redis: Deployment, login: fn(Endpoint) -> Endpoint, route: &str, caps: &[&str]) -> Self {
        let turn = take_turn();
        let prefix = [&["prlimit", "--data=4000000000"], caps].concat();
        let proxy = proxy_for(&redis)
            .route(route)
            .place(Place::new("127.0.0.1", &prefix))
            .start();
        let endpoint = login(proxy.endpoint());
        let bystander = Load::builder(endpoint.clone())
            .writers(1)
            .readers(1)
            .start();
        let calm = (proxy.usage().rss(), proxy.usage().descriptors());
        Self {
            bystander,
            proxy,
            redis,
            endpoint,
            calm,
            _turn: turn,
        }
    }

    /// Clients that have each had a reply.
    fn clients(&self, count: usize) -> Vec<Client> {
        let mut clients: Vec<_> = (0..count).map(|_| self.endpoint.connect()).collect();
        for client in &mut clients {
            assert_eq!(client.run("PING"), "PONG");
        }
        clients
    }

    /// Waits until the proxy takes in no more than the bystander's trickle, from clients or Redis.
    fn wait_flood_over(&self) {
        let mut moved = 0;
        wait_until("the flood to end", || {
            assert_eq!(self.proxy.exit_status(), None, "the proxy ended");
            (0..10).for_each(|_| self.bystander.wait_flowing());
            let from_clients = self.proxy.metric("masterline_received_bytes_total") as usize;
            let from_redis = self.redis.node(0).info("total_net_output_bytes").unwrap();
            let total = from_clients + from_redis.parse::<usize>().unwrap();
            total - std::mem::replace(&mut moved, total) < MIB
        });
    }

    /// Stores `size` bytes under `big`.
    fn store_big(&self, size: usize) {
        assert_eq!(
            self.redis
                .node(0)
                .run(&format!("SETRANGE big {} x", size - 1)),
            size as i64
        );
    }

    /// A subscriber to `news` that will never read again.
    fn deaf_subscriber(&self) -> Client {
        let mut subscriber = self.proxy.client();
        assert_eq!(subscriber.run("SUBSCRIBE news").items()[2], 1);
        subscriber
    }

    /// While the trouble lasts, the bystander is answered and memory has stayed below `bytes`.
    #[track_caller]
    fn assert_coping(&self, bytes: usize) {
        assert_eq!(self.proxy.exit_status(), None, "the proxy ended");
        self.bystander.wait_flowing();
        let peak = self.proxy.usage().peak_rss();
        assert!(peak < bytes, "the proxy reached {} MiB", peak / MIB);
    }

    /// The bystander noticed nothing, and memory and descriptors return.
    #[track_caller]
    fn assert_unharmed(self) {
        self.bystander.wait_flowing();
        let (usage, (memory, descriptors)) = (self.proxy.usage(), self.calm);
        // The allocator keeps a little, and so does the pool of idle links.
        wait_until("descriptors to return", || {
            usage.descriptors() <= descriptors + 20
        });
        wait_until("memory to return", || usage.rss() <= memory + 32 * MIB);
        self.bystander
            .finish(&mut self.redis.node(0).client())
            .assert_flawless();
    }
}

#[test]
fn a_client_that_asks_for_a_gigabyte_and_never_reads_is_contained() {
    let street = Street::new();
    street.store_big(MIB);
    let mut glutton = street.proxy.client();
    glutton.send_all(&["GET big"; 1024]);
    // The proxy may close it, or leave its replies with Redis. Either way the flow stops.
    let mut served = 0;
    wait_until("the flow of replies to stop", || {
        (0..20).for_each(|_| street.bystander.wait_flowing());
        let before = std::mem::replace(&mut served, street.redis.node(0).calls("get"));
        served > 0 && served == before
    });
    street.assert_coping(200 * MIB);
    drop(glutton);
    street.assert_unharmed();
}

#[test]
fn a_subscriber_that_never_reads_is_contained() {
    let street = Street::new();
    let subscriber = street.deaf_subscriber();
    let mut publisher = street.proxy.client();
    let publish = encode([b"PUBLISH".as_slice(), b"news", &vec![b'x'; MIB]]);
    for _ in 0..500 {
        publisher.send_raw(&publish);
        assert_eq!(publisher.read().error_code(), None);
    }
    street.assert_coping(200 * MIB);
    drop((subscriber, publisher));
    street.assert_unharmed();
}

#[test]
fn a_slow_reader_gets_every_reply_in_the_end() {
    let street = Street::new();
    street.store_big(MIB);
    let mut client = street.proxy.client();
    client.send_all(&["GET big", "INCR n"].repeat(40));
    (0..20).for_each(|_| street.bystander.wait_flowing());
    for count in 1..=40 {
        assert_eq!(client.read().bytes().len(), MIB);
        assert_eq!(client.read(), count);
    }
    street.assert_unharmed();
}

#[test]
fn a_pipeline_of_200_000_commands_may_be_written_before_any_is_read() {
    let street = Street::new();
    let mut client = street.proxy.client();
    // Both directions overflow the socket buffers, which would deadlock a proxy that pushes back.
    let value = |index| format!("{index:0100}");
    client.send_all(
        &(0..200_000)
            .map(|index| format!("GETSET k {}", value(index)))
            .collect::<Vec<_>>(),
    );
    client.read();
    for index in 0..199_999 {
        assert_eq!(client.read(), value(index));
    }
    street.assert_unharmed();
}

#[test]
fn a_value_of_512_megabytes_goes_in_and_comes_back() {
    let street = Street::new();
    let mut client = street.proxy.client();
    // The length is prime, so a block that is lost or repeated shifts all that follows.
    let block: Vec<u8> = (0..1_000_003_u32)
        .map(|index| (index % 251) as u8)
        .collect();
    let size = 512 * MIB;
    let pieces = || {
        (0..size)
            .step_by(block.len())
            .map(|start| &block[..block.len().min(size - start)])
    };
    client.send_raw(format!("*3\r\n$3\r\nSET\r\n$3\r\nbig\r\n${size}\r\n").as_bytes());
    pieces().for_each(|piece| client.send_raw(piece));
    client.send_raw(b"\r\n");
    assert_eq!(client.read(), "OK");

    client.send_all(&["GET big"]);
    let header = format!("${size}\r\n");
    for expected in [header.as_bytes()]
        .into_iter()
        .chain(pieces())
        .chain([b"\r\n".as_slice()])
    {
        let mut received = vec![0; expected.len()];
        client.read_exact(&mut received).unwrap();
        assert!(received == expected, "the value changed");
    }
    street.assert_unharmed();
}

#[test]
fn ten_thousand_clients_are_served() {
    raise_descriptor_limit(16_000);
    let street = Street::new();
    let mut clients: Vec<_> = (0..10_000).map(|_| street.proxy.client()).collect();
    for (index, client) in clients.iter_mut().enumerate() {
        client.send_all(&[format!("INCRBY n:{index} {index}")]);
    }
    for (index, client) in (0..).zip(&mut clients) {
        assert_eq!(client.read(), index);
    }
    street.assert_coping(200 * MIB);
    drop(clients);
    street.assert_unharmed();
}

#[test]
fn running_out_of_descriptors_harms_no_connected_client() {
    let street = Street::with("", &["--nofile=128"]);
    let crowd: Vec<_> = (0..200).map(|_| street.proxy.client()).collect();
    let (start, used) = (Instant::now(), street.proxy.usage().cpu_time());
    (0..50).for_each(|_| street.bystander.wait_flowing());
    let busy = street.proxy.usage().cpu_time() - used;
    assert!(
        busy < start.elapsed() / 2,
        "the proxy spins on its full backlog"
    );

    drop(crowd);
    street.proxy.wait_serving();
    street.assert_unharmed();
}

#[test]
fn half_sent_requests_with_huge_claims_cost_only_what_was_sent() {
    let street = Street::new();
    let openings: [&[u8]; 5] = [
        b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$536870912\r\nx",
        b"*1048576\r\n$4\r\nMSET\r\n",
        b"*2\r\n$3\r\nGE",
        b"*",
        b"SET k unfinished",
    ];
    let stall = |opening: &&[u8]| {
        let mut client = street.proxy.client();
        assert_eq!(client.run("PING"), "PONG");
        client.send_raw(opening);
        client
    };
    let stalled: Vec<_> = openings.iter().cycle().take(500).map(stall).collect();
    street.assert_coping(street.calm.0 + 32 * MIB);
    drop(stalled);
    street.bystander.wait_flowing();
    assert_eq!(street.redis.node(0).run("EXISTS k"), 0);
    street.assert_unharmed();
}

#[test]
fn an_impossible_length_is_refused_at_once() {
    let street = Street::new();
    for claim in [
        "*99999999999999999999",
        "*4294967296",
        "*1\r\n$9223372036854775807",
        "*1\r\n$4294967296",
    ] {
        let mut client = street.proxy.client();
        client.send_raw(format!("{claim}\r\n").as_bytes());
        client.read().assert_error("ERR");
        client.assert_closed();
    }
    street.assert_unharmed();
}

#[test]
fn an_http_request_is_closed_before_its_body_runs() {
    let street = Street::new();
    for method in ["POST", "GET", "PUT"] {
        let mut client = street.proxy.client();
        client.send_raw(
            format!("{method} / HTTP/1.1\r\nHost: localhost\r\n\r\nSET k v\r\n").as_bytes(),
        );
        client.read_to_end();
    }
    assert_eq!(street.proxy.client().run("EXISTS k"), 0);
    street.assert_unharmed();
}
