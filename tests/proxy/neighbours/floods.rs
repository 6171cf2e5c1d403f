//! With stock limits in a small process, no flood from clients that are let in can abort it.

use std::convert::identity;

use testkit::{Client, Deployment, Endpoint, Port, encode};

use super::{MIB, Street, flood, set, set_header};

/// Either cap leaves the proxy 512 MiB, of which clients may hold a quarter.
const CAPS: [&str; 2] = ["--as=1073741824", "--data=536870912"];
const SHARE: usize = 128 * MIB;

/// `trouble` returns the clients that made it, still connected.
#[track_caller]
fn assert_survives(trouble: impl Fn(&Street) -> Vec<Client>) {
    for cap in CAPS {
        let street = Street::with("", &[cap]);
        let clients = trouble(&street);
        assert_within_its_share(street, clients);
    }
}

#[track_caller]
fn assert_within_its_share(street: Street, clients: Vec<Client>) {
    street.wait_flood_over();
    street.assert_coping(street.calm.0 + 2 * SHARE + 32 * MIB);
    drop(clients);
    street.assert_unharmed();
}

fn half_send(clients: &mut [Client]) {
    flood(clients, &set_header(61 * MIB), &vec![b'x'; MIB], 60);
}

#[test]
fn of_half_sent_requests() {
    assert_survives(|street| {
        let mut clients = street.clients(20);
        half_send(&mut clients);
        clients
    });
}

#[test]
fn of_open_transactions() {
    assert_survives(|street| {
        let mut clients = street.clients(20);
        flood(&mut clients, &encode(["MULTI"]), &set("k", MIB), 50);
        clients
    });
}

#[test]
fn of_unread_replies() {
    assert_survives(|street| {
        street.store_big(40 * MIB);
        let mut clients = street.clients(20);
        for pair in clients.chunks_mut(2) {
            pair[0].send_all(&["GET big"]);
            pair[1].send_all(&["MULTI", "GET big", "SELECT 1", "EXEC"]);
        }
        clients
    });
}

/// A one-letter argument takes two bytes inline, and seven in the form that Redis is sent.
#[test]
fn of_inline_requests() {
    assert_survives(|street| {
        let mut clients = street.clients(20);
        let line = format!("EXISTS{}\r\n", " k".repeat(30_000));
        flood(&mut clients, b"BLPOP nothing 0\r\n", line.as_bytes(), 800);
        clients
    });
}

#[test]
fn on_several_routes_at_once() {
    for cap in CAPS {
        let (redis, ports) = (Deployment::single(), [(); 5].map(|()| Port::reserve()));
        let mut routes = String::new();
        for port in &ports {
            let monitor = format!(
                "SENTINEL MONITOR m{port} 127.0.0.1 {} 1",
                redis.node(0).port()
            );
            assert_eq!(redis.sentinel(0).run(&monitor), "OK");
            routes += &format!(
                "[[route]]\nmaster = 'm{port}'\nsentinels = ['$SENTINEL']\nlisten = '{}'\n",
                port.address()
            );
        }
        let street = Street::on(redis, identity, &routes, &[cap]);
        let connect = |port: &Port| Endpoint::tcp(port.address()).connect();
        let mut clients: Vec<_> = ports.iter().cycle().take(20).map(connect).collect();
        half_send(&mut clients);
        assert_within_its_share(street, clients);
    }
}
