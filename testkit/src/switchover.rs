//! `masterline switchover`, run against a [`Deployment`].
//!
//! ```text
//! let done = Switchover::builder(BINARY, &redis).to(redis.node(2)).run();
//! done.assert_success();
//! println!("{:?}", done.pause());
//! ```

use std::ops::Deref;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fmt, fs};

use rustix::process::{Pid, Signal, kill_process};

use crate::{Deployment, PATIENCE, Process, Server, wait_for, wait_within};

pub struct SwitchoverBuilder {
    command: Command,
}

/// A running command. It dereferences to the [`Process`] that a user would see and signal.
pub struct Switchover {
    process: Process,
}

/// A command that has ended.
pub struct SwitchoverOutcome {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    /// Its standard output and error.
    pub output: String,
}

impl SwitchoverBuilder {
    pub fn to(self, node: &Server) -> Self {
        self.args(["--to", &node.address()])
    }

    pub fn from(self, node: &Server) -> Self {
        self.args(["--from", &node.address()])
    }

    pub fn dry_run(self) -> Self {
        self.args(["--dry-run"])
    }

    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<str>>) -> Self {
        for arg in args {
            self.command.arg(arg.as_ref());
        }
        self
    }

    pub fn env(mut self, key: &str, value: &str) -> Self {
        self.command.env(key, value);
        self
    }

    pub fn spawn(self) -> Switchover {
        Switchover {
            process: Process::spawn("masterline switchover", self.command),
        }
    }

    #[track_caller]
    pub fn run(self) -> SwitchoverOutcome {
        self.spawn().finish()
    }
}

impl Switchover {
    /// The command is told the master's name and every sentinel.
    pub fn builder(binary: impl Into<PathBuf>, deployment: &Deployment) -> SwitchoverBuilder {
        let mut command = Command::new(binary.into());
        for (key, _) in env::vars_os() {
            if key.to_string_lossy().starts_with("MASTERLINE_") {
                command.env_remove(key);
            }
        }
        let sentinels: Vec<_> = deployment.sentinels().iter().map(Server::address).collect();
        command.args(["switchover", "--master", deployment.name()]);
        command.args(["--sentinel", &sentinels.join(",")]);
        SwitchoverBuilder { command }
    }

    /// The id of the second process, which does the work.
    #[track_caller]
    pub fn worker(&self) -> u32 {
        let pid = self.pid();
        wait_for("the switchover to start its worker", || {
            let processes = fs::read_dir("/proc").expect("cannot read /proc").flatten();
            let mut ids = processes.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
            ids.find(|id| status(*id).is_some_and(|(_, parent)| parent == pid))
        })
    }

    /// Signals the worker, unless it has ended. Call it only while the first process lives.
    pub fn signal_worker(&self, worker: u32, signal: Signal) {
        if status(worker).is_some_and(|(_, parent)| parent == self.pid()) {
            let pid = Pid::from_raw(worker.cast_signed()).expect("no process id");
            let _ = kill_process(pid, signal);
        }
    }

    /// Waits for the worker of a command whose first process is gone.
    #[track_caller]
    pub fn wait_worker(&self, worker: u32) {
        wait_within(2 * PATIENCE, "the switchover's worker to end", || {
            status(worker)
                .is_none_or(|(state, _)| state == 'Z')
                .then_some(())
        });
    }

    /// Waits for the command to end.
    #[track_caller]
    pub fn finish(&self) -> SwitchoverOutcome {
        let status = wait_within(2 * PATIENCE, "the switchover to end", || self.exit_status());
        SwitchoverOutcome {
            code: status.code(),
            output: self.log(),
        }
    }
}

impl Deref for Switchover {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl SwitchoverOutcome {
    #[track_caller]
    pub fn assert_success(&self) -> &Self {
        assert_eq!(self.code, Some(0), "{self}");
        self
    }

    /// Asserts the exit code, and that the output has `text`.
    #[track_caller]
    pub fn assert(&self, code: i32, text: &str) {
        assert!(
            self.code == Some(code) && self.output.contains(text),
            "expected exit {code} and {text:?}: {self}"
        );
    }

    /// The pause that the last line reports, if the master has moved.
    pub fn pause(&self) -> Option<Duration> {
        let line = self.output.lines().last()?;
        let millis = line
            .strip_prefix("Writes paused for ")?
            .strip_suffix(" ms.")?;
        millis.parse().ok().map(Duration::from_millis)
    }
}

impl fmt::Display for SwitchoverOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the switchover ended with {:?}:\n{}",
            self.code, self.output
        )
    }
}

/// A process's state and its parent.
fn status(pid: u32) -> Option<(char, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.chars().next()?, fields.next()?.parse().ok()?))
}
