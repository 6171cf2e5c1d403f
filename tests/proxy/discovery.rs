//! Finding the sentinels and the master, whatever state they start in.

use std::fs;

use testkit::{Deployment, DeploymentBuilder, PATIENCE, Proxy, wait_for, wait_until};

use crate::faults::Drill;
use crate::{BINARY, proxy_for};

#[test]
fn one_sentinel_is_enough_to_subscribe_to_all_and_the_log_is_quiet() {
    let drill = Drill::start();
    drill
        .proxy
        .wait_metric("masterline_sentinels_agreeing", 3.0);
    drill
        .proxy
        .wait_metric("masterline_sentinels_subscribed", 3.0);
    assert_eq!(drill.proxy.metric("masterline_hold_timeout_seconds"), 15.0);
    drill.redis.failover(2);
    drill.proxy.wait_log("verdict");
    drill.redis.wait_settled();
    let log = drill.proxy.log();
    assert_eq!(log.matches("failover").count(), 1, "{log}");
    assert!(!log.contains("WARN"), "{log}");
    drill.finish().assert_flawless();
}

#[test]
fn host_names_work() {
    follows_a_failover(Deployment::builder().hostnames(), "localhost:");
}

#[test]
fn ipv6_works() {
    follows_a_failover(Deployment::builder().ipv6(), "[::1]:");
}

#[test]
fn a_seed_under_another_name_is_one_sentinel() {
    let redis = Deployment::start();
    let seed = format!("localhost:{}", redis.sentinel(0).port());
    let proxy = Proxy::builder(BINARY)
        .follow_at(&seed, redis.name())
        .start();
    wait_until("three sentinels, all agreeing", || {
        let count = |what| proxy.metric(&format!("masterline_sentinels_{what}"));
        (count("agreeing"), count("known")) == (3.0, 3.0)
    });
}

#[test]
fn a_hung_seed_delays_nothing() {
    let redis = Deployment::start();
    redis.sentinel(0).freeze();
    let proxy = proxy_for(&redis).args(["--sentinel", &redis.sentinel(1).address()]);
    let proxy = proxy.start();
    assert_eq!(proxy.client().run("SET k v"), "OK");
    proxy.wait_log("no reply within");
    let log = proxy.log();
    assert!(
        log.find("serving master") < log.find("no reply within"),
        "{log}"
    );
}

#[test]
fn a_stale_seed_does_not_lead_to_the_old_master() {
    let deployment = Deployment::builder().user("deaf", "pw", "allchannels +@all -subscribe");
    let redis = deployment.down_after(PATIENCE).start();
    let (stale, old) = (redis.sentinel(0), redis.master());
    // It hears no hellos: neither through the nodes, nor from its peers.
    stale.kill();
    let file = stale.dir().join("server.conf");
    let login = "sentinel auth-user mymaster deaf\nsentinel auth-pass mymaster pw\n";
    fs::write(&file, fs::read_to_string(&file).unwrap() + login).unwrap();
    stale.restart();
    assert_eq!(stale.run("ACL SETUSER default -publish"), "OK");
    redis.begin_failover(1);
    let new = wait_for("a peer to switch", || {
        redis
            .named_by(redis.sentinel(2))
            .filter(|node| *node != old)
    });

    let proxy = proxy_for(&redis).start();
    assert_eq!(proxy.client().run("RPUSH list item"), 1);
    assert_eq!(new.run("LLEN list"), 1);
    assert_eq!(old.calls("rpush"), 0);
    assert_eq!(redis.named_by(stale), Some(old));
}

#[test]
fn it_starts_without_sentinels_or_a_master_says_why_and_serves_when_it_can() {
    let redis = Deployment::single();
    let (sentinel, master) = (redis.sentinel(0), redis.node(0));
    sentinel.kill();
    master.kill();
    let proxy = proxy_for(&redis).spawn();
    proxy.wait_listening();
    let mut client = proxy.client();
    client.send_all(&["SET early bird"]);
    for (server, role) in [(sentinel, "sentinel"), (master, "master")] {
        let reason = format!("{role} {} is down", server.address());
        proxy.wait_log(&format!("waiting for a master: {reason}"));
        assert!(proxy.get("/status").body.contains(&reason));
        assert_ne!(proxy.get("/readyz").status, 200);
        server.restart();
    }
    assert_eq!(client.read(), "OK");
    assert_eq!(proxy.log().matches("waiting for").count(), 2);
}

#[test]
fn a_named_node_that_says_replica_gets_no_request() {
    let redis = Deployment::builder()
        .sentinels(1)
        .down_after(PATIENCE)
        .start();
    let (named, other) = (redis.node(0), redis.node(1));
    assert_eq!(
        named.run(&format!("REPLICAOF 127.0.0.1 {}", other.port())),
        "OK"
    );
    let proxy = proxy_for(&redis).spawn();
    proxy.wait_log("says that it is a replica");
    let mut client = proxy.client();
    client.send_all(&["HLEN hash"]);
    proxy.wait_metric("masterline_held_clients", 1.0);
    assert_eq!(named.calls("hlen"), 0);
    assert_eq!(named.run("REPLICAOF NO ONE"), "OK");
    assert_eq!(client.read(), 0);
}

#[test]
fn with_no_name_and_two_masters_it_names_both_and_takes_the_one_that_remains() {
    let redis = Deployment::single();
    let sentinel = redis.sentinel(0);
    let monitor = format!(
        "SENTINEL MONITOR other 127.0.0.1 {} 1",
        redis.node(0).port()
    );
    assert_eq!(sentinel.run(&monitor), "OK");
    let args = [
        "--sentinel",
        "$SENTINEL",
        "--listen",
        "$LISTEN",
        "--admin",
        "$ADMIN",
    ];
    let proxy = proxy_for(&redis).bare().args(args).spawn();
    proxy.wait_log(r#"monitors "mymaster", "other"; choose one with --master"#);
    assert_eq!(sentinel.run("SENTINEL REMOVE other"), "OK");
    proxy.wait_ready();
    assert_eq!(proxy.get("/status").json()["routes"][0]["name"], "mymaster");
}

fn follows_a_failover(deployment: DeploymentBuilder, host: &str) {
    let drill = Drill::on(deployment.down_after(PATIENCE), "");
    drill.redis.failover(1);
    assert!(drill.incident(1)["to"].as_str().unwrap().starts_with(host));
    drill.finish().assert_flawless();
}
