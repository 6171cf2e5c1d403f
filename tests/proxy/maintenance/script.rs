//! Puts the manual's blocks together as it says, and runs them.
//!
//! Only the first block is replaced. Its `restart_*` functions leave a file that names the server,
//! which the test then restarts. They return while it is still down, as a reboot would.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use strum::VariantNames;
use tempfile::TempDir;
use testkit::{Deployment, PATIENCE, Process, Server, cli_binary, scratch_dir, wait_within};

use super::stop;
use crate::{BINARY, project_file};

const DESCRIPTION: &str = "Describe the deployment";
const HELPERS: &str = "Define the helpers";
const RESTART: &str = r#"
restart_node() { touch "$1"; while [ -e "$1" ]; do command sleep 0.05; done; }
restart_sentinel() { restart_node "$1"; }
sleep() { echo "sleeping"; command sleep "$@"; }
"#;

#[derive(Clone, Copy, PartialEq, strum::VariantNames, strum::IntoStaticStr)]
pub enum Task {
    #[strum(serialize = "Move the master")]
    MoveMaster,
    #[strum(serialize = "Restart or upgrade the nodes")]
    RestartNodes,
    #[strum(serialize = "Restart or upgrade the sentinels")]
    RestartSentinels,
    #[strum(serialize = "Add it on the nodes")]
    AddOnNodes,
    #[strum(serialize = "Add it on the sentinels")]
    AddOnSentinels,
    #[strum(serialize = "Give it to the replicas")]
    GiveToReplicas,
    #[strum(serialize = "Give it to the sentinels, for the nodes")]
    GiveToSentinels,
    #[strum(serialize = "Give it to the sentinels, for their peers")]
    GiveToPeers,
    #[strum(serialize = "Give it to a proxy")]
    GiveToProxy,
    #[strum(serialize = "Remove the old one on the nodes")]
    RemoveOnNodes,
    #[strum(serialize = "Remove the old one on the sentinels")]
    RemoveOnSentinels,
}

/// Someone at a shell, with the manual.
pub struct Operator<'a> {
    redis: &'a Deployment,
    /// A user and a password, or nothing.
    pub redis_login: [&'a str; 2],
    pub sentinel_login: [&'a str; 2],
}

impl<'a> Operator<'a> {
    pub fn new(redis: &'a Deployment) -> Self {
        Self {
            redis,
            redis_login: [""; 2],
            sentinel_login: [""; 2],
        }
    }

    /// Returns the servers that the task restarted, in order.
    #[track_caller]
    pub fn run(&self, task: Task, variables: &[(&str, &str)]) -> Vec<&'a Server> {
        let mut script = block(task.into());
        if task != Task::GiveToProxy {
            script = self.description() + &block(HELPERS) + &script;
        }
        let dir = programs();
        let process = shell(&script, dir.path(), variables);
        let mut restarted = Vec::new();
        let status = wait_within(4 * PATIENCE, "the script to end", || {
            restarted.extend(self.restart_on_request(&process, dir.path()));
            process.exit_status()
        });
        assert!(status.success(), "the script ended with {status}");
        restarted
    }

    fn restart_on_request(&self, script: &Process, dir: &Path) -> Option<&'a Server> {
        let redis = self.redis;
        let request = |server: &Server| dir.join(server.address());
        let mut servers = redis.nodes().iter().chain(redis.sentinels());
        let server = servers.find(|server| request(server).exists())?;
        for replica in redis.replicas() {
            let link = replica.info("master_link_status");
            assert_eq!(link.as_deref(), Some("up"), "the script did not wait");
        }
        stop(server);
        let sleeps = || script.log().matches("sleeping").count();
        let before = sleeps();
        fs::remove_file(request(server)).unwrap();
        script.wait_alive("to wait for a server that is down", || sleeps() > before);
        server.restart();
        redis.hasten();
        Some(server)
    }

    /// The manual's first block, with this deployment's values.
    fn description(&self) -> String {
        let list = |servers: &[Server]| {
            let addresses: Vec<_> = servers.iter().map(Server::address).collect();
            addresses.join(" ")
        };
        let value = |name| match name {
            "NODES" => list(self.redis.nodes()),
            "SENTINELS" => list(self.redis.sentinels()),
            "MASTERLINE_MASTER" => self.redis.name().into(),
            "MASTERLINE_REDIS_USERNAME" => self.redis_login[0].into(),
            "MASTERLINE_REDIS_PASSWORD" => self.redis_login[1].into(),
            "MASTERLINE_SENTINEL_USERNAME" => self.sentinel_login[0].into(),
            "MASTERLINE_SENTINEL_PASSWORD" => self.sentinel_login[1].into(),
            _ => panic!("the manual sets {name}"),
        };
        let example = block(DESCRIPTION);
        let names = example.lines().filter_map(|line| line.split_once('='));
        let settings = names.map(|(name, _)| format!("{name}='{}'\n", value(name)));
        settings.collect::<String>() + RESTART
    }
}

/// A folder with `masterline` and `redis-cli`, as they are under test.
pub fn programs() -> TempDir {
    let dir = scratch_dir();
    symlink(BINARY, dir.path().join("masterline")).unwrap();
    let path = env::var_os("PATH").unwrap();
    let mut candidates = env::split_paths(&path).map(|folder| folder.join(cli_binary()));
    let cli = candidates.find(|file| file.exists()).expect("no redis-cli");
    symlink(cli, dir.path().join("redis-cli")).unwrap();
    dir
}

/// Starts `script` in `dir`, which comes first on its path. It has no other variables than these.
pub fn shell(script: &str, dir: &Path, variables: &[(&str, &str)]) -> Process {
    let path = format!("{}:{}", dir.display(), env::var("PATH").unwrap());
    let mut command = Command::new("sh");
    command.args(["-c", script]).current_dir(dir);
    command.env_clear().env("PATH", path);
    command.envs(variables.iter().copied());
    Process::spawn("sh", command)
}

/// Each block in this language, with the heading above it.
pub fn blocks(language: &str) -> Vec<(String, String)> {
    let manual = project_file("docs/maintenance.md");
    let pieces: Vec<_> = manual.split("```").collect();
    let (mut heading, mut blocks) = ("", Vec::new());
    for [prose, fenced] in pieces.as_chunks().0 {
        let mut headings = prose.lines().filter(|line| line.starts_with('#'));
        heading = headings.next_back().unwrap_or(heading);
        if let Some(code) = fenced.strip_prefix(&format!("{language}\n")) {
            blocks.push((heading.trim_start_matches(['#', ' ']).into(), code.into()));
        }
    }
    blocks
}

fn block(heading: &str) -> String {
    let found = blocks("sh").into_iter().find(|block| block.0 == heading);
    found
        .unwrap_or_else(|| panic!("no block under {heading:?}"))
        .1
}

/// The compiler warns of a task that no test runs.
#[test]
fn every_shell_block_is_a_task() {
    let tasks = Task::VARIANTS.iter().copied();
    let expected: Vec<_> = [DESCRIPTION, HELPERS].into_iter().chain(tasks).collect();
    let headings: Vec<_> = blocks("sh").into_iter().map(|block| block.0).collect();
    assert_eq!(headings, expected);
}
