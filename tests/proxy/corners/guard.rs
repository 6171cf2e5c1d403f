//! The corners of confirming writes on the replicas, and of the limit on clients.

use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use testkit::{Ca, Deployment, Load, wait_until};

use super::steady;
use crate::proxy_for;

const REPLICATED: &str = "durability = 'replicated'";

#[test]
fn an_element_popped_after_blocking_waits_for_the_replicas() {
    let redis = steady().start();
    let proxy = proxy_for(&redis).route(REPLICATED).start();
    proxy.wait_metric("masterline_guard_replicas", 2.0);
    let mut worker = proxy.client();
    worker.send(["BRPOPLPUSH", "jobs", "taken", "0"]);
    let master = redis.master();
    wait_until("the pop to block", || {
        master.info("blocked_clients").as_deref() == Some("1")
    });
    redis.wait_replicated();

    let replica = redis.replicas()[0];
    replica.freeze();
    assert_eq!(master.run("RPUSH jobs one"), 1);
    assert!(worker.is_silent_for(Duration::from_millis(1500)));
    replica.thaw();
    assert_eq!(worker.read(), "one");
}

#[test]
fn a_write_that_changes_nothing_waits_for_the_replicas_to_have_what_it_saw() {
    let redis = steady().start();
    let proxy = proxy_for(&redis).route(REPLICATED).start();
    proxy.wait_metric("masterline_guard_replicas", 2.0);
    let mut listener = proxy.client();
    listener.run("PSUBSCRIBE *masterline*wait*");
    let mut named = proxy.client();
    named.run("CLIENT SETNAME own");
    let (master, replica) = (redis.master(), redis.replicas()[0]);
    for (mut client, first, retry) in [
        (proxy.client(), "SADD paid order", "SADD paid order"),
        (named, "DEL paid", "DEL paid"),
    ] {
        assert_eq!(client.run("SET warm up"), "OK");
        replica.freeze();
        assert_eq!(master.run(first), 1);
        client.run(retry).assert_error("INDOUBT");
        replica.thaw();
        assert_eq!(client.run(retry), 0);
    }
    assert_eq!(listener.run("PING").items()[0], "pong");
}

#[test]
fn a_replica_that_joins_puts_no_write_in_doubt() {
    let redis = Deployment::start();
    let proxy = proxy_for(&redis).route(REPLICATED).start();
    proxy.wait_metric("masterline_guard_replicas", 2.0);
    let master = redis.failover(1);
    wait_until("the old master to be left out", || {
        proxy.metric("masterline_guard_replicas") == 1.0
    });
    wait_until("the other replica to follow", || {
        redis.nodes().iter().any(|node| node.replicates(master))
    });
    redis.wait_replicated();
    let load = Load::builder(proxy.endpoint()).start();
    redis.wait_settled();
    proxy.wait_metric("masterline_guard_replicas", 2.0);
    load.wait_flowing();
    load.finish(&mut master.client()).assert_flawless();
}

#[test]
fn connections_that_never_finish_tls_count_towards_the_limit_on_clients() {
    let redis = Deployment::single();
    let identity = Ca::generate();
    let server = identity.issue_local();
    let route = format!(
        "[route.limits]\nclients = 4\n[route.tls]\ncert = {:?}\nkey = {:?}",
        server.cert, server.key
    );
    let proxy = proxy_for(&redis).route(&route).start();
    let mut silent: Vec<_> = (0..20)
        .map(|_| TcpStream::connect(proxy.address()).unwrap())
        .collect();
    proxy.wait_metric(
        r#"masterline_clients_closed_total{reason="client_limit"}"#,
        15.0,
    );
    assert_eq!(silent[19].read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_write_behind_one_in_doubt_is_not_run() {
    let redis = steady().replicas(1).start();
    let proxy = proxy_for(&redis).route(REPLICATED).start();
    let (mut client, master) = (proxy.client(), redis.master());
    assert_eq!(client.run("SET warm 1"), "OK");
    redis.replicas()[0].freeze();
    client.send(["SET", "first", "1"]);
    wait_until("the first write to run", || master.run("GET first") == "1");
    client.send(["SET", "second", "1"]);
    // The worker has read that by the time that it answers a newer client.
    assert_eq!(proxy.client().run("QUIT"), "OK");
    master.run("CLIENT KILL TYPE normal");
    client.read().assert_error("INDOUBT");
    client.read().assert_error("NOMASTER");
    assert_eq!(master.run("EXISTS second"), 0);
}

#[test]
fn a_client_that_does_not_read_holds_nobody_elses_writes() {
    let redis = steady().replicas(1).start();
    let proxy = proxy_for(&redis).route(REPLICATED).start();
    let (mut deaf, mut other) = (proxy.client(), proxy.client());
    other.call([b"SET".to_vec(), b"big".to_vec(), vec![b'x'; 30_000]]);
    deaf.run("CLIENT SETNAME deaf");
    for round in 1..=400 {
        deaf.send_all(&["GET big", "INCR n"]);
        assert_eq!(other.run("INCR m"), round);
    }
    assert!(
        deaf.read_many(800)
            .iter()
            .all(|reply| reply.error_code().is_none())
    );
}

#[test]
fn the_right_to_wait_is_that_of_the_latest_login() {
    let redis = steady()
        .replicas(1)
        .user("full", "pw", "~* +@all")
        .user("hasty", "pw", "~* +@all -wait")
        .start();
    redis.wait_replicated();
    let proxy = proxy_for(&redis).route(REPLICATED).start();
    let [shared, mut private] = [(); 2].map(|()| proxy.client());
    assert_eq!(private.run("CLIENT SETNAME private"), "OK");
    let mut clients = [shared, private];
    for (client, count) in clients.iter_mut().zip([1, 3]) {
        let replies = client.pipeline(&["AUTH full pw", "INCR n", "AUTH hasty pw", "INCR n"]);
        assert_eq!(replies[1], count);
        replies[3].assert_error("NOPERM Masterline");
        assert_eq!(client.run("AUTH full pw"), "OK");
        assert_eq!(client.run("INCR n"), count + 1);
    }

    let replica = redis.replicas()[0];
    for client in &mut clients {
        replica.freeze();
        client.run("INCR unconfirmed").assert_error("INDOUBT");
        replica.thaw();
        assert_eq!(client.run("SET confirmed 1"), "OK");
    }
}
