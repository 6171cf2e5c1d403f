//! Commands that the proxy cannot know, and SYNC, which is not request and reply at all.
//!
//! A renamed command is as opaque to the proxy as a module's, and needs no module to be built.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::Command;

use testkit::{PATIENCE, Process, cli_binary, scratch_dir};

use super::stage::{Failover, PROTOCOLS, Stage, assert_in_step, wait_blocked};

in_both_failovers!(
    unknown_commands_work_and_are_never_repeated,
    a_replication_stream_ends_with_its_master,
);

fn unknown_commands_work_and_are_never_repeated(how: Failover) {
    let deployment = Stage::deployment()
        .node_config("rename-command INCR MODULE.BUMP")
        .node_config("rename-command BLPOP MODULE.TAKE");
    let stage = Stage::with(deployment, 1, PATIENCE);
    let old = stage.redis.master();
    let mut pairs = PROTOCOLS.map(|protocol| [protocol; 2].map(|protocol| stage.client(protocol)));
    for [waiting, _] in &mut pairs {
        waiting.send_all(&["MODULE.TAKE jobs 0"]);
    }
    wait_blocked(old, 2);
    for ([_, idle], count) in pairs.iter_mut().zip(1..) {
        assert_eq!(idle.run("MODULE.BUMP count"), count);
        assert_eq!(idle.run("MODULE.NOSUCH x"), old.run("MODULE.NOSUCH x"));
    }

    let master = stage.fail_over(how);

    for ([waiting, idle], count) in pairs.iter_mut().zip(3..) {
        waiting.read().assert_error("INDOUBT");
        assert_in_step(waiting);
        assert_eq!(idle.run("MODULE.BUMP count"), count);
    }
    assert_eq!(master.run("GET count"), "4");
    wait_blocked(master, 0);
}

fn a_replication_stream_ends_with_its_master(how: Failover) {
    let stage = Stage::start();
    let mut writer = stage.client(2);
    let mut replica = stage.client(2);
    replica.send_raw(b"SYNC\r\n");
    let mut stream = BufReader::new(replica);
    let mut lines = stream
        .by_ref()
        .lines()
        .map(|line| line.expect("the stream broke"));
    let header = lines.find(|line| !line.is_empty()).expect("no snapshot");
    let mut snapshot = vec![0; header[1..].parse().expect("no length")];
    stream.read_exact(&mut snapshot).expect("a short snapshot");
    assert!(is_snapshot(&snapshot));
    writer.run("SET streamed 1");
    let mut lines = stream
        .by_ref()
        .lines()
        .map(|line| line.expect("the stream broke"));
    assert!(lines.any(|line| line == "streamed"));

    stage.fail_over(how);

    let rest = stream.into_inner().read_to_end();
    assert!(
        !rest.windows(5).any(is_snapshot),
        "a second snapshot followed"
    );
    assert_in_step(&mut writer);
}

fn is_snapshot(bytes: &[u8]) -> bool {
    bytes.starts_with(b"REDIS") || bytes.starts_with(b"VALKE")
}

#[test]
fn redis_cli_saves_a_snapshot_of_whichever_node_is_master() {
    let stage = Stage::start();
    let save = |key: &str| {
        stage.client(2).call(["SET", key, "1"]);
        let folder = scratch_dir();
        let file = folder.path().join("dump.rdb");
        let mut command = Command::new(cli_binary());
        command
            .args(["-p", &stage.proxy.port().to_string(), "--rdb"])
            .arg(&file);
        assert!(Process::spawn("redis-cli", command).wait_exit().success());
        let snapshot = fs::read(file).expect("no snapshot was saved");
        assert!(is_snapshot(&snapshot));
        assert!(String::from_utf8_lossy(&snapshot).contains(key));
    };

    save("before");
    let master = stage.fail_over(Failover::Planned);
    master.run("CONFIG SET repl-diskless-sync yes");
    save("after");
}
