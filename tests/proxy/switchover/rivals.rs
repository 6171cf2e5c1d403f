//! A switchover that meets another, or a failover.

use testkit::{Signal, wait_until};

use super::{OTHER, Stage, Step, assert_direct_writes_kept, direct_load, saved};

const LOCKED: &str = "another switchover is running";

#[test]
fn of_two_at_once_one_wins() {
    let stage = Stage::start();
    let direct = direct_load(&stage.redis);
    let targets = [stage.redis.node(OTHER), stage.target()];
    let running = targets.map(|target| stage.command().to(target).spawn());
    let outcomes = running.each_ref().map(|switchover| switchover.finish());
    let winner = usize::from(outcomes[0].code != Some(0));
    outcomes[winner].assert(0, "Writes paused");
    outcomes[1 - winner].assert(1, LOCKED);
    assert_eq!(stage.redis.master(), targets[winner]);
    assert_direct_writes_kept(direct, &stage.redis);
    stage.assert_flawless();
}

#[test]
fn two_stop_hooks_at_once_move_the_master_once() {
    let stage = Stage::start();
    let running = [(); 2].map(|()| stage.command().from(stage.redis.node(0)).spawn());
    let outcomes = running.each_ref().map(|switchover| switchover.finish());
    let moves = outcomes
        .iter()
        .filter_map(|outcome| outcome.assert_success().pause());
    assert_eq!(moves.count(), 1, "{}\n{}", outcomes[0], outcomes[1]);
    stage.assert_flawless();
}

#[test]
fn the_lock_holds_until_the_first_has_finished() {
    let stage = Stage::start();
    let first = stage.run_until(Step::Promoted);
    let worker = first.worker();
    first.signal_worker(worker, Signal::STOP);
    let second = stage.command().to(stage.redis.node(OTHER)).run();
    let hook = stage.command().from(stage.target()).spawn();
    hook.wait_log(LOCKED);
    first.signal_worker(worker, Signal::CONT);
    second.assert(1, LOCKED);
    first.finish().assert(0, "Writes paused");
    hook.finish().assert(0, "Writes paused");
    assert_ne!(stage.redis.master(), stage.target());
    stage.assert_flawless();
}

/// The command's own leader would accept a second failover, and promote a second node.
#[test]
fn a_failover_on_another_sentinel_is_not_joined_by_a_second() {
    let stage = Stage::start();
    let (redis, old) = (&stage.redis, stage.redis.node(0));
    let other = redis.sentinels().iter().enumerate();
    let (other, _) = other
        .max_by_key(|(_, at)| saved(at, "sentinel myid"))
        .unwrap();
    let (switchover, in_time) = stage.before_the_pause(stage.command(), || {
        redis.begin_failover(other);
    });
    let outcome = switchover.finish();
    assert!(!in_time || !outcome.output.contains("Asked"), "{outcome}");
    if in_time {
        redis.wait_switch(old);
    }
    stage.assert_flawless();
}

#[test]
fn a_switchover_right_after_a_failover_waits_for_the_old_master() {
    let stage = Stage::start();
    let (redis, first) = (&stage.redis, stage.redis.node(0));
    let second = redis.failover(1);
    // It still says master, and Sentinel would select it with the data that it has.
    stage.command().from(first).run().assert(0, "Nothing to do");
    stage
        .command()
        .from(second)
        .run()
        .assert(0, "Writes paused");
    wait_until("the second master to be a replica", || !second.is_master());
    stage.assert_flawless();
}
