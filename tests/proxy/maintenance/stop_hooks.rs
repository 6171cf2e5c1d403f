//! Runs the command lines of deploy/stop-hook, with the manual's `switchover.toml`.

use std::fs;

use tempfile::TempDir;
use testkit::{Deployment, Process, Server};

use super::script::{blocks, programs, shell};
use super::{Traffic, deployment, stop};
use crate::{documented_rules, project_file};

/// A node's host or pod, with the hook installed.
struct Host<'a> {
    node: &'a Server,
    dir: TempDir,
}

impl<'a> Host<'a> {
    fn new(redis: &Deployment, node: &'a Server) -> Self {
        let example = blocks("toml").remove(0).1;
        let sentinels: Vec<_> = redis.sentinels().iter().map(Server::address).collect();
        let lines = example.lines().map(|line| match line.split_once(" = ") {
            Some(("sentinels", _)) => format!("sentinels = {sentinels:?}\n"),
            _ => format!("{line}\n"),
        });
        let dir = programs();
        let config = dir.path().join("switchover.toml");
        fs::write(config, lines.collect::<String>()).unwrap();
        Self { node, dir }
    }

    /// Gives each variable that both files set a value that fits this host.
    fn start(&self, line: &str) -> Process {
        let variables = [
            ("MASTERLINE_CONFIG", "switchover.toml"),
            ("REDIS_ADDRESS", &self.node.address()),
            ("HOOK_DIR", self.dir.path().to_str().unwrap()),
        ];
        shell(line, self.dir.path(), &variables)
    }

    #[track_caller]
    fn run(&self, line: &str) {
        let process = self.start(line);
        assert!(process.wait_exit().success(), "{line} failed");
    }
}

/// The line has no syntax that systemd and a shell read differently.
fn exec_stop() -> String {
    let unit = project_file("deploy/stop-hook/systemd.conf");
    let line = unit
        .lines()
        .find_map(|line| line.strip_prefix("ExecStop=-"));
    line.expect("no ExecStop that may fail").into()
}

/// Redis's `postStart` and `preStop`, and the sentinel's `preStop`.
fn lifecycle() -> [String; 3] {
    let patch = project_file("deploy/stop-hook/kubernetes.yaml");
    let lines: Vec<_> = patch.lines().map(str::trim).collect();
    let scripts = lines.windows(3).filter_map(|lines| match lines {
        ["- sh", "- -c", script] => script.strip_prefix("- ").map(String::from),
        _ => None,
    });
    scripts.collect::<Vec<_>>().try_into().unwrap()
}

/// The hook logs in with the least rights that the manual gives.
fn with_hook_user(replicas: usize) -> Option<Deployment> {
    let [on_nodes, on_sentinels] = documented_rules("docs/switchover.md", "switchover");
    deployment(|builder| {
        (builder.replicas(replicas))
            .user("switchover", "PASSWORD", &on_nodes)
            .sentinel_user("switchover", "PASSWORD", &on_sentinels)
    })
}

#[test]
fn the_systemd_hook_passes_over_a_replica_and_moves_a_master() {
    let Some(redis) = with_hook_user(2) else {
        return;
    };
    let traffic = Traffic::start(&redis);
    let old = redis.node(0);
    Host::new(&redis, redis.node(1)).run(&exec_stop());
    assert_eq!(redis.master(), old);

    Host::new(&redis, old).run(&exec_stop());
    stop(old);
    stop(redis.sentinel(0));
    assert_ne!(redis.master(), old);
    traffic.assert_flawless(&redis);
}

#[test]
fn the_kubernetes_hook_passes_over_a_replica_and_moves_a_master_before_its_sentinel_stops() {
    let Some(redis) = with_hook_user(2) else {
        return;
    };
    let [post_start, pre_stop, sentinel_pre_stop] = lifecycle();
    let traffic = Traffic::start(&redis);
    let old = redis.node(0);
    Host::new(&redis, redis.node(1)).run(&pre_stop);
    assert_eq!(redis.master(), old);

    // The container has been restarted before.
    let pod = Host::new(&redis, old);
    fs::write(pod.dir.path().join("ended"), "").unwrap();
    pod.run(&post_start);

    let hook = pod.start(&pre_stop);
    pod.run(&sentinel_pre_stop);
    assert_ne!(redis.named_by(redis.sentinel(0)), Some(old));
    stop(redis.sentinel(0));
    assert!(hook.wait_exit().success());
    stop(old);
    traffic.assert_flawless(&redis);
}

#[test]
fn a_hook_that_cannot_move_the_master_ends_and_releases_the_sentinel() {
    let Some(redis) = with_hook_user(0) else {
        return;
    };
    let [_, pre_stop, sentinel_pre_stop] = lifecycle();
    let traffic = Traffic::start(&redis);
    let host = Host::new(&redis, redis.node(0));
    for line in [exec_stop(), pre_stop] {
        let hook = host.start(&line);
        assert_eq!(hook.wait_exit().code(), Some(1));
    }
    host.run(&sentinel_pre_stop);
    traffic.assert_flawless(&redis);
}
