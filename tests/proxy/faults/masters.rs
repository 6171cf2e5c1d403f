//! Masters that stall, restart, refuse or step down by themselves.

use std::thread::sleep;
use std::time::Duration;

use testkit::{Deployment, DeploymentBuilder, PATIENCE, wait_until};

use super::{Drill, PATIENT, assert_nothing_lost};
use crate::proxy_for;

#[test]
fn a_stall_shorter_than_down_after_is_only_latency() {
    let drill = Drill::on(never_down(), "");
    let master = drill.redis.master();
    master.freeze();
    drill.proxy.wait_metric("masterline_guard_replicas", 2.0);
    // Longer than a write may wait for the replicas.
    sleep(Duration::from_millis(1500));
    master.thaw();
    assert_eq!(drill.incident(1)["kind"], "outage");
    drill.finish().assert_flawless();
}

#[test]
fn a_master_that_restarts_empty_is_reported() {
    let drill = Drill::on(never_down(), "");
    // Otherwise a writer could push a key before the proxy has seen the node empty.
    drill.redis.node(0).kill();
    drill
        .proxy
        .wait_metric(r#"masterline_route_state{state="no_master"}"#, 1.0);
    drill.redis.node(0).restart_empty();
    let incident = drill.incident(1);
    assert_eq!(incident["kind"], "empty_restart");
    assert_eq!(incident["verdict"]["outcome"], "unknown");
    drill.proxy.wait_log("master restarted empty");
    // The readers' data is gone, so only the writers can be seen to recover.
    drill.write(100);
    let report = drill.load.finish(&mut drill.redis.node(0).client());
    report.assert_consistent();
    assert!(
        report.lost > 0 && report.errors() == report.in_doubt(),
        "{report}"
    );
}

#[test]
fn a_loading_master_is_a_pause() {
    let deployment = never_down()
        .node_config("key-load-delay 1000")
        .node_config("rdbcompression no");
    let drill = Drill::on(deployment, "");
    let mut admin = drill.redis.node(0).client();
    // Redis answers its clients after each 2 MB that it loads.
    assert_eq!(admin.run("DEBUG POPULATE 2000 key 16384"), "OK");
    assert_eq!(admin.run("DEBUG RELOAD"), "OK");
    drill.proxy.wait_log("is loading its data");
    assert_eq!(drill.incident(1)["kind"], "outage");
    drill.finish().assert_flawless();
}

#[test]
fn a_busy_master_refuses_as_it_would_directly_and_script_kill_gets_through() {
    let drill = Drill::on(never_down().node_config("lua-time-limit 100"), "");
    let mut runaway = drill.redis.node(0).client();
    runaway.send(["EVAL", "while true do end", "0"]);
    drill.proxy.wait_log("is busy");
    assert_eq!(drill.proxy.client().run("SCRIPT KILL"), "OK");
    runaway.read().assert_error("ERR");
    let report = drill.finish();
    report.assert_consistent();
    let mut codes = report.write_errors.keys().chain(report.read_errors.keys());
    assert!(
        report.lost == 0 && codes.all(|code| code == "BUSY"),
        "{report}"
    );
}

#[test]
fn a_master_at_maxclients_keeps_serving() {
    let drill = Drill::on(never_down(), "");
    let mut admin = drill.redis.node(0).client();
    assert_eq!(admin.run("CONFIG SET maxclients 1"), "OK");
    // The proxy's own health check loses its connection, and cannot get another.
    let clients = admin.run("CLIENT LIST").text();
    let checks = clients
        .lines()
        .filter(|line| line.contains("cmd=info") || line.contains("cmd=pubsub"));
    for id in checks.filter_map(|line| line.strip_prefix("id=")?.split(' ').next()) {
        admin.call(["CLIENT", "KILL", "ID", id]);
    }
    drill.proxy.wait_log("is full");
    drill.write(500);
    assert_eq!(admin.run("CONFIG SET maxclients 1000"), "OK");
    drill.finish().assert_flawless();
}

#[test]
fn a_masters_idle_timeout_costs_no_request() {
    let redis = never_down().node_config("timeout 5").start();
    let proxy = proxy_for(&redis).start();
    let (mut shared, mut named) = (proxy.client(), proxy.client());
    assert_eq!(named.run("CLIENT SETNAME private"), "OK");
    assert_eq!(shared.run("INCR n"), 1);
    redis.node(0).client().assert_closed();
    assert_eq!(shared.run("INCR n"), 2);
    assert_eq!(named.run("INCR n"), 3);
    assert_eq!(named.run("CLIENT GETNAME"), "private");
}

#[test]
fn writes_that_a_pause_holds_across_a_failover_are_not_acknowledged_afterwards() {
    let drill = Drill::on(never_down(), "");
    let old = drill.redis.master();
    assert_eq!(old.run("CLIENT PAUSE 4000 WRITE"), "OK");
    wait_until("a write to be paused", || {
        old.info("blocked_clients").unwrap() != "0"
    });
    drill.redis.failover(1);
    assert_nothing_lost(&drill.finish());
}

#[test]
fn a_master_that_hands_over_by_itself_is_a_pause_until_sentinel_follows() {
    let drill = Drill::on(Deployment::builder(), PATIENT);
    let old = drill.redis.master();
    assert_eq!(old.run("FAILOVER"), "OK");
    drill.proxy.wait_log("says that it is a replica");
    drill.redis.wait_switch(old);
    drill.finish().assert_flawless();
}

fn never_down() -> DeploymentBuilder {
    Deployment::builder().down_after(PATIENCE)
}
