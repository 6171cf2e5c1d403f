//! Replicas and sentinels that are slow, hung or gone.

use std::thread::sleep;
use std::time::Duration;

use testkit::{Report, wait_until};

use super::{
    OTHER, Stage, Step, TARGET, WRITERS, assert_crash, assert_direct_writes_kept, calm,
    direct_load, leader,
};

const STALL: Duration = Duration::from_secs(2);

#[test]
fn a_target_that_stalls_for_two_seconds_is_waited_for() {
    stall(TARGET, None);
}

#[test]
fn another_replica_that_stalls_for_two_seconds_is_waited_for() {
    stall(OTHER, None);
}

#[test]
fn a_replica_that_stalls_as_the_pause_begins_has_it_called_off() {
    let stage = Stage::start();
    let direct = direct_load(&stage.redis);
    let other = stage.redis.node(OTHER);
    let (switchover, in_time) = stage.before_the_pause(stage.command(), || other.freeze());
    if in_time {
        switchover.wait_log("Called the attempt off");
        stage.loads.iter().for_each(|load| load.wait_flowing());
    }
    other.thaw();
    switchover.finish().assert(0, "Writes paused");
    assert_direct_writes_kept(direct, &stage.redis);
    stage.assert_flawless();
}

#[test]
fn a_proxy_that_never_holds_gets_two_more_chances() {
    let stage = Stage::start();
    let mut laggard = stage.redis.master().client();
    laggard.call(["SUBSCRIBE", masterline::fleet::PROXIES]);
    let outcome = stage.command().run();
    outcome.assert(0, "a proxy is slow to hold its writes");
    outcome.assert(0, "Writes paused");
    stage.assert_flawless();
}

/// Nobody has made sure that this replica has every write.
#[test]
fn a_replica_that_becomes_eligible_at_the_last_moment_is_not_promoted_unchecked() {
    let stage = Stage::with(calm().start(), "");
    let (redis, other) = (&stage.redis, stage.redis.node(OTHER));
    other.run("CONFIG SET replica-priority 0");
    // The leader reads a replica's INFO again if what it has is more than a second old.
    wait_until("the sentinels to have read it a while ago", || {
        redis.sentinels().iter().all(|sentinel| {
            let listed = sentinel
                .client()
                .call(["SENTINEL", "REPLICAS", redis.name()]);
            listed.items().iter().any(|replica| {
                replica.field("slave-priority").int() == 0
                    && replica.field("info-refresh").int() > 1000
            })
        })
    });
    let (switchover, in_time) = stage.before_the_pause(stage.command(), || {
        other.run("CONFIG SET replica-priority 1");
    });
    let outcome = switchover.finish();
    outcome.assert(0, "Writes paused");
    assert!(!in_time || outcome.output.contains("Setback"), "{outcome}");
    stage.finish(Report::assert_flawless);
}

#[test]
fn the_target_stalls_once_selected() {
    stall(TARGET, Some(Step::Selected));
}

#[test]
fn the_target_stalls_once_promoted() {
    stall(TARGET, Some(Step::Promoted));
}

/// A paused replica answers every question, and applies nothing.
#[test]
fn a_replica_that_falls_behind_is_waited_for_without_a_pause() {
    if testkit::server_lacks("a pause of writes", 6, 2) {
        return;
    }
    let stage = Stage::on(calm().down_after(Duration::from_secs(30)), "");
    let direct = direct_load(&stage.redis);
    stage.target().run("CLIENT PAUSE 60000 WRITE");
    let switchover = stage.command().spawn();
    switchover.wait_log("is behind the master");
    stage.loads.iter().for_each(|load| load.wait_flowing());
    assert!(!switchover.log().contains("Paused"));
    stage.target().run("CLIENT UNPAUSE");
    switchover.finish().assert(0, "Writes paused");
    assert_direct_writes_kept(direct, &stage.redis);
    stage.assert_flawless();
}

#[test]
fn a_replica_that_never_catches_up_fails_the_switchover() {
    let stage = Stage::on(calm().down_after(Duration::from_secs(30)), "");
    let mut other = stage.redis.node(OTHER).client();
    other.pipeline(&["CONFIG SET masterauth wrong", "CLIENT KILL TYPE master"]);
    let outcome = stage.command().to(stage.target()).run();
    outcome.assert(1, "is not replicating from the master");
    outcome.assert(1, "Restored replica-priority 100");
    assert!(!outcome.output.contains("Paused"), "{outcome}");
    assert_eq!(stage.redis.master(), stage.redis.node(0));
    other.call(["CONFIG", "SET", "masterauth", ""]);
    stage.assert_flawless();
}

#[test]
fn a_replica_that_hangs_after_the_selection_does_not_delay_the_demotion() {
    let stage = Stage::start();
    let (old, other) = (stage.redis.node(0), stage.redis.node(OTHER));
    let direct = direct_load(&stage.redis);
    let switchover = stage.run_until(Step::Selected);
    other.freeze();
    wait_until("the old master to follow", || {
        old.replicates(stage.target())
    });
    stage.loads.iter().for_each(|load| load.wait_flowing());
    other.thaw();
    switchover.finish().assert(0, "Writes paused");
    assert_direct_writes_kept(direct, &stage.redis);
    stage.assert_flawless();
}

#[test]
fn replicas_that_sentinel_would_not_select_do_not_block() {
    let stage = Stage::on(calm().replicas(3), "");
    let (barred, dead) = (stage.redis.node(OTHER), stage.redis.node(3));
    let mut client = barred.client();
    client.pipeline(&[
        "CONFIG SET replica-priority 0",
        "CONFIG SET masterauth wrong",
        "CLIENT KILL TYPE master",
    ]);
    dead.kill();
    let switchover = stage.command().spawn();
    Step::Announced.wait(&switchover);
    client = barred.client();
    client.call(["CONFIG", "SET", "masterauth", ""]);
    switchover.finish().assert(0, "Writes paused");
    assert_eq!(stage.redis.master(), stage.target());
    stage.finish(Report::assert_flawless);
}

#[test]
fn a_target_that_hangs_once_selected_is_replaced() {
    let stage = Stage::start();
    let switchover = stage.run_until(Step::Selected);
    stage.target().freeze();
    let outcome = switchover.finish();
    stage.target().thaw();
    assert_eq!(outcome.code, Some(1), "{outcome}");
    assert_crash(stage, WRITERS);
}

#[test]
fn a_leader_that_hangs_is_replaced_and_does_no_harm_when_it_wakes() {
    let stage = Stage::start();
    let direct = direct_load(&stage.redis);
    let switchover = stage.run_until(Step::Selected);
    let leader = leader(&stage.redis, &switchover);
    leader.freeze();
    let outcome = switchover.finish();
    leader.thaw();
    outcome.assert(0, "Writes paused");
    assert_direct_writes_kept(direct, &stage.redis);
    stage.assert_flawless();
}

/// Freezes a replica for [`STALL`], at `step` or else before the command starts.
fn stall(replica: usize, step: Option<Step>) {
    let stage = Stage::start();
    let replica = stage.redis.node(replica);
    let direct = direct_load(&stage.redis);
    let running = step.map(|step| stage.run_until(step));
    replica.freeze();
    let switchover = running.unwrap_or_else(|| stage.command().to(stage.target()).spawn());
    sleep(STALL);
    replica.thaw();
    switchover.finish().assert(0, "Writes paused");
    assert_eq!(stage.redis.master(), stage.target());
    assert_direct_writes_kept(direct, &stage.redis);
    stage.assert_flawless();
}
