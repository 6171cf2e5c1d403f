//! Failovers that do not run their course.

use std::time::Duration;

use testkit::{Deployment, Server, wait_for, wait_until};

use super::{Drill, PATIENT, assert_nothing_lost, calm};

const LEADER: usize = 1;

#[test]
fn the_leader_dies_as_it_tries() {
    kill_the_leader_at("+try-failover");
}

#[test]
fn the_leader_dies_once_elected() {
    kill_the_leader_at("+elected-leader");
}

#[test]
fn the_leader_dies_after_selecting_a_replica() {
    kill_the_leader_at("+selected-slave");
}

#[test]
fn the_leader_dies_after_sending_the_promotion() {
    kill_the_leader_at("+failover-state-wait-promotion");
}

#[test]
fn the_leader_dies_after_seeing_the_promotion() {
    kill_the_leader_at("+promoted-slave");
}

#[test]
fn the_leader_dies_while_repointing_the_other_replica() {
    kill_the_leader_at("+slave-reconf-inprog");
}

#[test]
fn a_leader_that_dies_with_the_new_epoch_and_returns_is_followed() {
    let drill = Drill::on(calm(), PATIENT);
    let leader = drill.redis.sentinel(LEADER);
    assert_eq!(
        leader.run("SENTINEL SIMULATE-FAILURE crash-after-promotion"),
        "OK"
    );
    let old = drill.redis.begin_failover(LEADER);
    leader.wait_exit();
    leader.restart();
    drill.redis.wait_switch(old);
    drill.finish().assert_flawless();
}

#[test]
fn the_leader_dies_while_replacing_a_dead_master() {
    let deployment = Deployment::builder().failover_timeout(Duration::from_secs(3));
    let drill = Drill::on(deployment, PATIENT);
    let (old, sentinels) = (drill.redis.master(), drill.redis.sentinels());
    for sentinel in sentinels {
        assert_eq!(
            sentinel.run("SENTINEL SIMULATE-FAILURE crash-after-election"),
            "OK"
        );
    }
    old.kill();
    let leader = wait_for("a leader", || {
        sentinels.iter().find(|s| s.exit_status().is_some())
    });
    for survivor in sentinels.iter().filter(|sentinel| *sentinel != leader) {
        // Every call clears the flags first.
        survivor.run("SENTINEL SIMULATE-FAILURE help");
    }
    drill.redis.wait_switch(old);
    let report = drill.finish();
    report.assert_only_in_doubt();
    assert!(report.in_doubt() <= 4 && report.lost <= 4, "{report}");
}

#[test]
fn an_aborted_failover_releases_to_the_same_master() {
    let drill = Drill::on(calm().failover_timeout(Duration::from_secs(2)), "");
    allow_promotion(&drill, false);
    let master = drill.redis.begin_failover(LEADER);
    let incident = drill.incident(1);
    assert_eq!(incident["kind"], "aborted");
    assert_eq!(incident["to"], master.address());
    assert_eq!(drill.proxy.metric("masterline_failovers_total"), 0.0);
    drill.finish().assert_flawless();
}

#[test]
fn a_stuck_promotion_lets_writes_flow_under_the_guard() {
    let drill = stuck();
    let abort = format!("SENTINEL RESET {}", drill.redis.name());
    assert_eq!(drill.redis.sentinel(LEADER).run(&abort), 1);
    wait_until("the guard to stand down", || {
        drill.proxy.metric("masterline_guard_replicas") == 0.0
    });
    drill.finish().assert_flawless();
}

#[test]
fn a_stuck_promotion_that_comes_after_all_loses_nothing() {
    let drill = stuck();
    let old = drill.redis.master();
    allow_promotion(&drill, true);
    assert_eq!(selected(&drill.redis).run("REPLICAOF NO ONE"), "OK");
    drill.redis.wait_switch(old);
    assert_nothing_lost(&drill.finish());
}

#[test]
fn two_failovers_come_back_to_back() {
    let drill = Drill::on(calm(), PATIENT);
    let (redis, first) = (&drill.redis, drill.redis.master());
    let second = redis.failover(1);
    let third = redis.nodes().iter().find(|n| ![first, second].contains(n));
    let third = third.unwrap();
    // With no better candidate, Sentinel would promote the first master again.
    wait_until("the last node to be fit for promotion", || {
        let listed = redis.sentinel(2).run("SENTINEL REPLICAS mymaster");
        let fit = listed.items().iter().any(|replica| {
            replica.field("port").int() == i64::from(third.port())
                && *replica.field("flags") == "slave"
                && replica.field("slave-repl-offset").int() > 0
        });
        third.replicates(second) && fit
    });
    assert_eq!(redis.failover(2), third);
    assert_eq!(drill.incident(2)["verdict"]["outcome"], "lossless");
    drill.finish().assert_flawless();
}

/// Whether the promotion stands or is undone depends on the step, and clients cannot tell.
fn kill_the_leader_at(event: &str) {
    let drill = Drill::on(calm(), PATIENT);
    let leader = drill.redis.sentinel(LEADER);
    let mut events = leader.client();
    events.call(["SUBSCRIBE", event]);
    drill.redis.begin_failover(LEADER);
    events.read();
    leader.kill();
    drill.finish().assert_flawless();
}

/// A failover whose replica refuses the promotion, with writes flowing again.
fn stuck() -> Drill {
    let drill = Drill::on(calm().failover_timeout(Duration::from_secs(50)), "");
    allow_promotion(&drill, false);
    drill.redis.begin_failover(LEADER);
    assert_eq!(drill.incident(1)["kind"], "aborted");
    drill.write(100);
    assert_eq!(drill.proxy.metric("masterline_guard_replicas"), 2.0);
    drill
}

fn allow_promotion(drill: &Drill, allowed: bool) {
    let sign = if allowed { '+' } else { '-' };
    for node in drill.redis.nodes() {
        let rules = format!("ACL SETUSER default {sign}slaveof {sign}replicaof");
        assert_eq!(node.run(&rules), "OK");
    }
}

fn selected(redis: &Deployment) -> &Server {
    let listed = redis.sentinel(LEADER).run("SENTINEL REPLICAS mymaster");
    let mut replicas = listed.items().iter();
    let chosen = replicas.find(|replica| replica.field("flags").text().contains("promoted"));
    let port = chosen.unwrap().field("port").int();
    let mut nodes = redis.nodes().iter();
    nodes.find(|node| i64::from(node.port()) == port).unwrap()
}
