//! The leader, the target or the old master is killed at each step, and stays dead.

use testkit::{server_version, wait_until};

use super::{
    Stage, Step, WRITERS, assert_crash, assert_direct_writes_kept, calm, direct_load, leader,
};

macro_rules! at_each_step {
    ($($test:ident),*) => {$(
        mod $test {
            use super::Step;

            #[test]
            fn while_preparing() {
                super::$test(Step::Preparing);
            }

            #[test]
            fn while_pausing() {
                super::$test(Step::Pausing);
            }

            #[test]
            fn after_the_selection() {
                super::$test(Step::Selected);
            }

            #[test]
            fn after_the_promotion() {
                super::$test(Step::Promoted);
            }

            #[test]
            fn after_the_announcement() {
                super::$test(Step::Announced);
            }
        }
    )*};
}

at_each_step!(the_leader_dies, the_target_dies, the_old_master_dies);

#[test]
fn the_leader_dies_after_the_promotion_with_no_target_given() {
    let stage = Stage::start();
    let switchover = stage.command().spawn();
    Step::Promoted.wait(&switchover);
    leader(&stage.redis, &switchover).kill();
    switchover.finish().assert(0, "Writes paused");
    // On Redis 6.0 the proxies may come to the promoted node just after the second hold.
    match server_version().at_least(6, 2) {
        true => stage.assert_flawless(),
        false => assert_crash(stage, 0),
    }
}

/// A replica that was still chained behind the old master would now be promoted without the
/// writes that the proxies have sent early.
#[test]
fn the_leader_and_then_the_old_master_die_after_the_promotion() {
    let stage = Stage::start();
    let switchover = stage.run_until(Step::Promoted);
    stage.loads.iter().for_each(|load| load.wait_flowing());
    leader(&stage.redis, &switchover).kill();
    stage.redis.node(0).kill();
    switchover.finish().assert(0, "Writes paused");
    stage.assert_flawless();
}

#[test]
fn the_only_replica_dies_once_selected() {
    let stage = Stage::on(calm().replicas(1), "");
    let switchover = stage.command().spawn();
    Step::Selected.wait(&switchover);
    stage.redis.node(1).kill();
    assert_eq!(switchover.finish().code, Some(1));
    assert_eq!(stage.redis.wait_settled(), stage.redis.node(0));
    assert_crash(stage, 0);
}

#[test]
fn the_leader_dies_after_the_promotion_of_the_only_replica() {
    let stage = Stage::on(calm().replicas(1), "");
    let switchover = stage.command().spawn();
    Step::Promoted.wait(&switchover);
    leader(&stage.redis, &switchover).kill();
    switchover.finish().assert(0, "Writes paused");
    stage.assert_flawless();
}

#[test]
fn the_target_restarts_empty_once_selected() {
    restart_the_target_empty(Step::Selected);
}

#[test]
fn the_target_restarts_empty_once_promoted() {
    restart_the_target_empty(Step::Promoted);
}

/// Left alone, the leader would announce it, and the other nodes would copy its emptiness.
fn restart_the_target_empty(step: Step) {
    let stage = Stage::start();
    let switchover = stage.run_until(step);
    stage.target().kill();
    let withdrawn = || {
        let log = switchover.log();
        log.contains("\nReset ") || log.contains("\nPromoted ")
    };
    wait_until("the command to notice", || {
        withdrawn() || switchover.exit_status().is_some()
    });
    // On a slow machine the announcement may come first, and then this is any master's crash.
    if withdrawn() {
        stage.target().restart_empty();
    }
    switchover.finish();
    assert_crash(stage, WRITERS);
}

fn the_leader_dies(step: Step) {
    let stage = Stage::start();
    let direct = direct_load(&stage.redis);
    let switchover = stage.run_until(step);
    leader(&stage.redis, &switchover).kill();
    switchover.finish().assert(0, "Writes paused");
    assert_eq!(stage.redis.master(), stage.target());
    assert_direct_writes_kept(direct, &stage.redis);
    stage.assert_flawless();
}

fn the_target_dies(step: Step) {
    let stage = Stage::start();
    let switchover = stage.run_until(step);
    stage.target().kill();
    let outcome = switchover.finish();
    assert!(
        outcome.code == Some(1) || step == Step::Announced,
        "{outcome}"
    );
    assert_crash(stage, if step < Step::Promoted { 0 } else { WRITERS });
}

fn the_old_master_dies(step: Step) {
    let stage = Stage::start();
    let switchover = stage.run_until(step);
    stage.redis.node(0).kill();
    let outcome = switchover.finish();
    if step < Step::Selected {
        return assert_crash(stage, if step == Step::Preparing { WRITERS } else { 0 });
    }
    outcome.assert(0, "Writes paused");
    assert_eq!(stage.redis.master(), stage.target());
    stage.assert_flawless();
}
