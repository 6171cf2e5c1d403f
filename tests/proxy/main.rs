//! Runs the real `masterline` binary against real Redis and Sentinel processes.

mod command_table;
mod corners;
mod credentials;
mod differential;
mod discovery;
mod drills;
mod fate;
mod faults;
mod features;
mod identity;
mod links;
mod maintenance;
mod neighbours;
mod observing;
mod operating;
mod planned;
mod protocol;
mod switchover;

use std::fs;
use std::path::Path;

use testkit::{Deployment, Proxy, ProxyBuilder};

const BINARY: &str = env!("CARGO_BIN_EXE_masterline");

/// A proxy that is told of the deployment's first sentinel only.
fn proxy_for(deployment: &Deployment) -> ProxyBuilder {
    Proxy::builder(BINARY).follow(deployment)
}

fn project_file(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

/// The ACL rules that a page of the manual gives `user`, on the nodes and on the sentinels.
fn documented_rules(page: &str, user: &str) -> [String; 2] {
    let (manual, prefix) = (project_file(page), format!("user {user} on >PASSWORD "));
    let rules = manual.lines().filter_map(|line| line.strip_prefix(&prefix));
    let rules: Vec<String> = rules.map(Into::into).collect();
    rules.try_into().expect("the manual gives two ACLs")
}
