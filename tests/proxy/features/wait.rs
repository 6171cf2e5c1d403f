//! WAIT and WAITAOF speak of the client's own writes, on the master that took them.

use testkit::{PATIENCE, Value, server_version, wait_until};

use super::stage::{Failover, PROTOCOLS, Stage, assert_in_step, wait_blocked};

in_both_failovers!(a_write_on_the_former_master_is_never_confirmed);

/// The commands that wait for one replica, up to their timeout.
fn commands() -> Vec<&'static str> {
    let fsynced = server_version().at_least(7, 2).then_some("WAITAOF 0 1");
    ["WAIT 1"].into_iter().chain(fsynced).collect()
}

fn stage(replicas: usize) -> Stage {
    let deployment = Stage::deployment().replicas(replicas);
    Stage::with(deployment.node_config("appendonly yes"), 1, PATIENCE)
}

/// How many replicas a reply vouches for.
fn replicas(reply: &Value) -> i64 {
    match reply {
        Value::Array(counts) => counts[1].int(),
        reply => reply.int(),
    }
}

#[test]
fn wait_covers_the_clients_own_writes_and_stalls_no_other() {
    let stage = stage(1);
    let (master, replica) = (stage.redis.master(), stage.redis.replicas()[0]);
    for command in commands() {
        for protocol in PROTOCOLS {
            let [
                mut stepping,
                mut pipelining,
                mut moved,
                mut queuing,
                mut other,
            ] = [protocol; 5].map(|protocol| stage.client(protocol));
            stage.redis.wait_replicated();
            replica.freeze();

            let briefly = format!("{command} 100");
            stepping.run("INCR key");
            assert_eq!(replicas(&stepping.run(&briefly)), 0);
            assert_eq!(
                replicas(&pipelining.pipeline(&["INCR key", &briefly])[1]),
                0
            );
            moved.pipeline(&["INCR key", "SELECT 1", "WATCH key", "UNWATCH"]);
            assert_eq!(replicas(&moved.run(&briefly)), 0);
            let inside = queuing.pipeline(&["INCR key", "MULTI", &briefly, "EXEC"]);
            assert_eq!(replicas(&inside[3].items()[0]), 0);

            stepping.send_all(&[format!("{command} 0")]);
            wait_blocked(master, 1);
            assert_eq!(other.run("SET other 1"), "OK");
            replica.thaw();
            assert_eq!(replicas(&stepping.read()), 1);
        }
    }
}

fn a_write_on_the_former_master_is_never_confirmed(how: Failover) {
    let stage = stage(2);
    let old = stage.redis.master();
    let mut writers = Vec::new();
    for command in commands() {
        for protocol in PROTOCOLS {
            let [mut idle, mut waiting] = [protocol; 2].map(|protocol| stage.client(protocol));
            idle.run("INCR key");
            waiting.run("INCR key");
            // There are never that many replicas.
            waiting.send_all(&[format!("{command}0 0")]);
            writers.push((command, idle, waiting));
            wait_blocked(old, writers.len());
        }
    }

    let master = stage.fail_over(how);
    wait_until("the other replica to follow", || {
        stage
            .redis
            .nodes()
            .iter()
            .any(|node| node != old && node.replicates(master))
    });
    stage.redis.wait_replicated();

    let assert_unconfirmed = |reply: Value| {
        assert!(
            reply.error_code().is_some() || replicas(&reply) == 0,
            "{reply:?}"
        );
    };
    for (command, mut idle, mut waiting) in writers {
        assert_unconfirmed(waiting.read());
        assert_in_step(&mut waiting);

        let briefly = format!("{command} 100");
        assert_unconfirmed(idle.run(&briefly));
        idle.run("GET key");
        assert_unconfirmed(idle.run(&briefly));
        let inside = idle.pipeline(&["MULTI", &briefly, "EXEC"]);
        assert_unconfirmed(inside[2].items()[0].clone());
        idle.run("INCR key");
        assert!(replicas(&idle.run(&format!("{command} 0"))) >= 1);
    }
}
