//! Switchovers without a fault, on deployments of each shape.

use std::process::Command;

use testkit::{
    Deployment, Endpoint, Port, Process, Report, Server, scratch_dir, server_binary, server_lacks,
    wait_until,
};

use super::{
    OTHER, Stage, TARGET, assert_direct_writes_kept, assert_priorities, calm, command, direct_load,
    saved,
};

#[test]
fn back_to_back_each_reaches_its_target_without_a_full_resync() {
    // A ping between promotion and demotion would force one, about once in a thousand runs.
    let stage = Stage::on(calm().node_config("repl-ping-replica-period 50"), "");
    let redis = &stage.redis;
    let full_syncs = || Vec::from_iter(redis.nodes().iter().map(|node| node.info("sync_full")));
    let before = full_syncs();
    for index in [2, 1, 0, 1, 0] {
        let (old, new) = (redis.master(), redis.node(index));
        let outcome = stage.command().to(new).run();
        assert!(outcome.assert_success().pause().is_some(), "{outcome}");
        // All of this holds at once.
        assert!(
            redis
                .sentinels()
                .iter()
                .all(|at| redis.named_by(at) == Some(new))
        );
        assert!(redis.replicas().iter().all(|node| node.replicates(new)));
        assert_eq!(
            saved(old, "replicaof"),
            Some(format!("{} {}", new.host(), new.port()))
        );
        assert_priorities(redis, 100);
    }
    if !server_lacks("a pause of writes", 6, 2) {
        assert_eq!(full_syncs(), before);
    }
    stage.assert_flawless();
}

#[test]
fn a_direct_writer_loses_nothing_and_is_disconnected() {
    let stage = Stage::start();
    let direct = direct_load(&stage.redis);
    let mut subscriber = stage.redis.master().client();
    subscriber.run("SUBSCRIBE news");
    stage.command().run().assert_success();
    assert_ne!(stage.redis.master(), stage.redis.node(0));
    subscriber.assert_closed();
    assert_direct_writes_kept(direct, &stage.redis);
    stage.assert_flawless();
}

/// The leader selects from its cache, which is as old here as Sentinel's own timers let it be.
#[test]
fn the_target_beats_a_replica_that_had_the_best_priority() {
    let redis = calm().node_config("replica-priority 1").start();
    let stage = Stage::with(redis, "");
    let outcome = stage.command().to(stage.target()).run();
    outcome.assert(
        0,
        &format!("on {} from 1 to 2", stage.redis.node(OTHER).address()),
    );
    assert_eq!(stage.redis.master(), stage.target());
    assert_priorities(&stage.redis, 1);
    stage.finish(Report::assert_flawless);
}

#[test]
fn nodes_may_be_named_in_any_spelling() {
    let stage = Stage::start();
    let alias = |index| format!("localhost:{}", stage.redis.node(index).port());
    let run = |args: &[&str]| stage.command().args(args).run();
    run(&["--from", &alias(OTHER)]).assert(0, "Nothing to do");
    run(&["--to", &alias(0)]).assert(0, "is the master already");
    run(&["--from", &alias(0), "--to", &alias(TARGET)]).assert(0, "Writes paused");
    assert_eq!(stage.redis.master(), stage.target());
    run(&["--from", &alias(0)]).assert(0, "Nothing to do");
    stage.assert_flawless();
}

#[test]
fn a_stop_hook_on_a_replica_or_a_dead_node_needs_no_sentinel() {
    let redis = calm().start();
    redis
        .sentinels()
        .iter()
        .for_each(|sentinel| sentinel.kill());
    redis.node(TARGET).kill();
    for node in [redis.node(OTHER), redis.node(TARGET)] {
        command(&redis).from(node).run().assert(0, "Nothing to do");
    }
    command(&redis)
        .from(redis.node(0))
        .run()
        .assert(1, "cannot connect");
}

#[test]
fn the_old_master_can_be_stopped_at_once() {
    let stage = Stage::start();
    let old = stage.redis.master();
    stage.command().from(old).run().assert(0, "Writes paused");
    old.kill();
    stage.assert_flawless();
}

#[test]
fn a_dry_run_changes_nothing() {
    let redis = calm().start();
    let files = || Vec::from_iter(redis.nodes().iter().map(|node| saved(node, "# Generated")));
    let before = files();
    let outcome = command(&redis).to(redis.node(TARGET)).dry_run().run();
    outcome.assert(
        0,
        &format!("would move the master to {}", redis.node(TARGET).address()),
    );
    assert_eq!(files(), before);
    for node in redis.nodes() {
        let changes = ["config|set", "client|pause", "replicaof"];
        assert_eq!(changes.map(|command| node.calls(command)), [0; 3]);
    }
    assert_eq!(redis.master(), redis.node(0));
}

#[test]
fn two_nodes_swap_and_swap_back() {
    there_and_back(Stage::on(calm().replicas(1), ""));
}

#[test]
fn replicated_durability_sees_no_error() {
    there_and_back(Stage::on(calm(), "durability = 'replicated'"));
}

#[test]
fn replicated_durability_sees_no_error_with_two_nodes() {
    there_and_back(Stage::on(calm().replicas(1), "durability = 'replicated'"));
}

#[test]
fn host_names_are_kept_as_sentinel_spells_them() {
    if !server_lacks("host names", 6, 2) {
        there_and_back(Stage::on(calm().hostnames(), ""));
    }
}

#[test]
fn a_replica_that_sentinel_does_not_list_is_waited_for_and_may_be_selected() {
    if server_lacks("replica-announced", 6, 2) {
        return;
    }
    let stage = Stage::start();
    let hidden = stage.target();
    hidden.client().pipeline(&[
        "CONFIG SET replica-announced no",
        "CONFIG SET replica-priority 5",
    ]);
    wait_until("the sentinels to hide it", || {
        stage
            .redis
            .sentinels()
            .iter()
            .all(|sentinel| !lists(&stage.redis, sentinel, hidden.port()))
    });
    stage.command().run().assert_success();
    assert_eq!(stage.redis.master(), hidden);
    stage.finish(Report::assert_flawless);
}

#[test]
fn a_node_without_a_config_file_is_promoted_and_demoted() {
    let stage = Stage::start();
    let (port, dir, first) = (Port::reserve(), scratch_dir(), stage.redis.node(0));
    let mut server = Command::new(server_binary());
    server
        .current_dir(&dir)
        .args(["--bind", "127.0.0.1", "--save", ""]);
    server.args([
        "--port",
        &port.to_string(),
        "--replicaof",
        first.host(),
        &first.port().to_string(),
    ]);
    let _server = Process::spawn("node without a file", server);
    let address = port.on("127.0.0.1");
    wait_until("the sentinels to list it", || {
        stage
            .redis
            .sentinels()
            .iter()
            .all(|sentinel| lists(&stage.redis, sentinel, port.number()))
    });
    let role = || Endpoint::tcp(&address).connect().info("role").unwrap();
    stage
        .command()
        .args(["--to", &address])
        .run()
        .assert_success();
    assert_eq!(role(), "master");
    stage.command().to(first).run().assert_success();
    assert_eq!(role(), "slave");
    stage.assert_flawless();
}

fn there_and_back(stage: Stage) {
    for node in [stage.redis.node(1), stage.redis.node(0)] {
        stage.command().to(node).run().assert(0, "Writes paused");
        assert_eq!(stage.redis.master(), node);
    }
    stage.assert_flawless();
}

fn lists(redis: &Deployment, sentinel: &Server, port: u16) -> bool {
    let listed = sentinel
        .client()
        .call(["SENTINEL", "REPLICAS", redis.name()]);
    (listed.items().iter()).any(|replica| replica.field("port").int() == i64::from(port))
}
