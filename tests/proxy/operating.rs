//! What an operator relies on: settings, TLS, credentials, routes, reloads and restarts.

mod command_line;
mod credentials;
mod lifecycle;
mod manual;
mod misconfiguration;
mod read_only;
mod reload;
mod routes;
mod settings;
mod tls;

use std::fs;
use std::process::Command;

use testkit::{Deployment, Identity, Port, Proxy, Signal, scratch_dir, wait_until};

use crate::{BINARY, documented_rules, project_file};

/// What a run that ends by itself left behind.
#[derive(Debug)]
struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

impl Outcome {
    #[track_caller]
    fn assert_refused(&self, causes: &[&str]) {
        assert_eq!(self.code, 2, "{self:?}");
        assert_eq!(self.stderr.lines().count(), 1, "{self:?}");
        for cause in causes {
            assert!(self.stderr.contains(cause), "no {cause:?} in {self:?}");
        }
    }
}

fn run(args: &[&str], variables: &[(&str, &str)]) -> Outcome {
    let mut command = Command::new(BINARY);
    command.args(args).env_clear();
    let output = command.envs(variables.iter().copied()).output().unwrap();
    Outcome {
        code: output.status.code().expect("ended by a signal"),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

/// Runs `masterline check`, which dials nothing, on a file with this text.
fn check_with(text: impl AsRef<[u8]>, args: &[&str], variables: &[(&str, &str)]) -> Outcome {
    let dir = scratch_dir();
    let file = dir.path().join("proxy.toml");
    fs::write(&file, text).unwrap();
    run(
        &[&["check", file.to_str().unwrap()], args].concat(),
        variables,
    )
}

fn check(text: impl AsRef<[u8]>) -> Outcome {
    check_with(text, &[], &[])
}

/// The lines that the proxy logged as warnings or errors.
fn complaints(proxy: &Proxy) -> Vec<String> {
    let is_complaint = |line: &&str| line.contains(" WARN ") || line.contains(" ERROR ");
    let log = proxy.log();
    log.lines().filter(is_complaint).map(Into::into).collect()
}

/// Runs `change`, and returns the line in which the proxy reports on the reload that follows.
#[track_caller]
fn after_reload(proxy: &Proxy, change: impl FnOnce()) -> String {
    let reports = || -> Vec<String> {
        let log = proxy.log();
        let lines = log.lines().filter(|line| line.contains(" trigger="));
        lines.map(Into::into).collect()
    };
    let before = reports().len();
    change();
    wait_until("a reload", || reports().len() > before);
    reports().swap_remove(before)
}

#[track_caller]
fn try_reload(proxy: &Proxy, config: &str) -> String {
    proxy.write_config(config);
    after_reload(proxy, || proxy.signal(Signal::HUP))
}

#[track_caller]
fn reload(proxy: &Proxy, config: &str) {
    let report = try_reload(proxy, config);
    assert!(report.contains("reloaded"), "{report}");
}

const ADMIN: &str = "admin = '$ADMIN'\n";

fn route(redis: &Deployment, listen: &str) -> String {
    let (master, sentinel) = (redis.name(), redis.sentinel(0).address());
    format!("[[route]]\nmaster = '{master}'\nsentinels = ['{sentinel}']\nlisten = '{listen}'\n")
}

/// The `cert` and `key` lines of a TLS table.
fn presenting(Identity { cert, key }: &Identity) -> String {
    format!("cert = {cert:?}\nkey = {key:?}\n")
}

fn is_listening(port: &Port) -> bool {
    std::net::TcpStream::connect(port.address()).is_ok()
}

/// The rules that the manual gives as the least for Redis and for Sentinel.
fn least_acls() -> [String; 2] {
    documented_rules("docs/operations.md", "masterline")
}
