//! The command itself is signalled or killed.

use std::io;
use std::process::Command;

use testkit::{PATIENCE, Report, Signal};

use super::{OTHER, Stage, Step, assert_direct_writes_kept, assert_priorities, calm, direct_load};
use crate::BINARY;

#[test]
fn a_signal_before_the_failover_undoes_everything() {
    let stage = Stage::on(calm().down_after(PATIENCE), "");
    // A replica without a link keeps the command from going further.
    let mut other = stage.redis.node(OTHER).client();
    other.pipeline(&["CONFIG SET masterauth wrong", "CLIENT KILL TYPE master"]);
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let switchover = stage.run_until(Step::Preparing);
        switchover.signal(signal);
        switchover.finish().assert(1, "interrupted");
        assert_priorities(&stage.redis, 100);
    }

    let (sentinel, target) = (stage.redis.sentinel(0).address(), stage.target().address());
    let (_, unread) = io::pipe().unwrap();
    let mut command = Command::new(BINARY);
    command.args(["switchover", "--sentinel", &sentinel, "--to", &target]);
    let output = command.stdout(unread).output().unwrap();
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("interrupted"),
        "{output:?}"
    );

    other.call(["CONFIG", "SET", "masterauth", ""]);
    assert_eq!(stage.redis.master(), stage.redis.node(0));
    stage.assert_flawless();
}

#[test]
fn a_signal_after_the_failover_lets_it_finish() {
    let stage = Stage::start();
    let direct = direct_load(&stage.redis);
    let switchover = stage.run_until(Step::Selected);
    // As systemd does, which signals every process of a unit.
    switchover.signal(Signal::TERM);
    switchover.signal_worker(switchover.worker(), Signal::TERM);
    switchover.finish().assert(0, "Writes paused");
    assert_direct_writes_kept(direct, &stage.redis);
    stage.assert_flawless();
}

#[test]
fn the_command_is_killed_at_each_step() {
    let stage = Stage::start();
    for step in Step::ALL {
        let direct = direct_load(&stage.redis);
        let target = stage.redis.replicas()[0];
        let switchover = stage.command().to(target).spawn();
        let worker = switchover.worker();
        step.wait(&switchover);
        switchover.kill();
        switchover.wait_worker(worker);
        assert!(step < Step::Selected || stage.redis.master() == target);
        assert_priorities(&stage.redis, 100);
        assert_direct_writes_kept(direct, &stage.redis);
    }
    stage.assert_flawless();
}

#[test]
fn the_host_is_lost_while_preparing() {
    lose_the_host_at(Step::Preparing);
}

#[test]
fn the_host_is_lost_while_pausing() {
    lose_the_host_at(Step::Pausing);
}

#[test]
fn the_host_is_lost_after_the_selection() {
    lose_the_host_at(Step::Selected);
}

#[test]
fn the_host_is_lost_after_the_promotion() {
    lose_the_host_at(Step::Promoted);
}

#[test]
fn the_host_is_lost_after_the_announcement() {
    lose_the_host_at(Step::Announced);
}

/// The proxies' clients lose nothing, and the lock is free again.
fn lose_the_host_at(step: Step) {
    let stage = Stage::start();
    let switchover = stage.command().to(stage.target()).spawn();
    let worker = switchover.worker();
    step.wait(&switchover);
    switchover.signal_worker(worker, Signal::KILL);
    switchover.kill();
    stage.loads.iter().for_each(|load| load.wait_flowing());
    stage.redis.wait_settled();
    stage.command().dry_run().run().assert_success();
    if step >= Step::Promoted {
        assert_priorities(&stage.redis, 100);
    }
    stage.finish(Report::assert_flawless);
}
