//! `durability = "replicated"`: no acknowledged write is lost, whatever happens to the master.

use testkit::{Deployment, DeploymentBuilder};

use super::{Drill, PATIENT, assert_nothing_lost, calm, detach, reattach};

#[test]
fn a_planned_failover_loses_nothing() {
    let drill = replicated(calm());
    drill.redis.failover(1);
    assert_nothing_lost(&drill.finish());
}

#[test]
fn a_crash_loses_nothing() {
    let drill = replicated(Deployment::builder());
    let old = drill.redis.master();
    old.kill();
    drill.redis.wait_switch(old);
    assert_nothing_lost(&drill.finish());
}

#[test]
fn a_frozen_master_loses_nothing() {
    let drill = replicated(Deployment::builder());
    let old = drill.redis.master();
    old.freeze();
    drill.redis.wait_switch(old);
    old.thaw();
    assert_nothing_lost(&drill.finish());
}

#[test]
fn promoting_a_replica_that_has_fallen_behind_loses_nothing() {
    let drill = replicated(calm());
    let (old, behind) = (drill.redis.node(0), drill.redis.node(1));
    detach(behind);
    drill.redis.node(2).kill();
    drill.proxy.wait_metric("masterline_held_clients", 1.0);
    old.kill();
    assert_eq!(drill.redis.wait_switch(old), behind);
    reattach(behind);
    // Writes wait until the new master has a replica.
    drill.redis.node(2).restart();
    assert_nothing_lost(&drill.finish());
}

#[test]
fn a_second_failover_back_to_the_old_master_loses_nothing() {
    let drill = replicated(calm().replicas(1));
    let first = drill.redis.master();
    drill.redis.failover(1);
    assert_eq!(drill.redis.failover(2), first);
    assert_nothing_lost(&drill.finish());
}

#[test]
fn a_dead_replica_stops_writes_only_until_sentinel_has_noticed() {
    let drill = replicated(Deployment::builder());
    drill.redis.node(2).kill();
    drill.write(500);
    assert_eq!(drill.proxy.metric("masterline_guard_replicas"), 1.0);
    assert_nothing_lost(&drill.finish());
}

fn replicated(deployment: DeploymentBuilder) -> Drill {
    let drill = Drill::on(deployment, &format!("durability = 'replicated'\n{PATIENT}"));
    let replicas = drill.redis.nodes().len() - 1;
    drill
        .proxy
        .wait_metric("masterline_guard_replicas", replicas as f64);
    drill
}
