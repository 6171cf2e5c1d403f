//! One child process with its log. It can be signalled and restarted, and dies when dropped.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::{Usage, janitor, scratch_dir, wait_for, wait_until};

const LOG_LINES_ON_FAILURE: usize = 40;

pub struct Process {
    label: String,
    command: Mutex<Command>,
    child: Mutex<Child>,
    log: PathBuf,
    _dir: TempDir,
}

impl Process {
    /// Starts `command`, with its standard output and error going to one log.
    pub fn spawn(label: impl Into<String>, mut command: Command) -> Self {
        let dir = scratch_dir();
        let log = dir.path().join("log");
        let file = File::options()
            .create(true)
            .append(true)
            .open(&log)
            .expect("cannot create a log");
        janitor::adopt(&mut command);
        command
            .stdin(Stdio::null())
            .stdout(file.try_clone().expect("cannot share a log"))
            .stderr(file);
        Self {
            label: label.into(),
            child: Mutex::new(launch(&mut command)),
            command: Mutex::new(command),
            log,
            _dir: dir,
        }
    }

    pub fn pid(&self) -> u32 {
        lock(&self.child).id()
    }

    pub fn usage(&self) -> Usage {
        Usage::of(self.pid())
    }

    /// Does nothing once the process has ended, since its id may belong to another by then.
    pub fn signal(&self, signal: Signal) {
        let mut child = lock(&self.child);
        if matches!(child.try_wait(), Ok(None)) {
            kill_process(Pid::from_child(&child), signal).expect("cannot send a signal");
        }
    }

    /// `kill -9`. Returns once the process is gone.
    pub fn kill(&self) {
        self.signal(Signal::KILL);
        lock(&self.child).wait().expect("cannot wait for a child");
    }

    /// SIGSTOP.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    /// SIGCONT.
    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    /// Kills the process if it runs, and starts the same command again. The log continues.
    pub fn respawn(&self) {
        self.kill();
        *lock(&self.child) = launch(&mut lock(&self.command));
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        lock(&self.child)
            .try_wait()
            .expect("cannot wait for a child")
    }

    #[track_caller]
    pub fn wait_exit(&self) -> ExitStatus {
        wait_for(&format!("{} to exit", self.label), || self.exit_status())
    }

    /// Like [`wait_until`], but fails at once if the process ends.
    #[track_caller]
    pub fn wait_alive(&self, what: &str, mut condition: impl FnMut() -> bool) {
        wait_until(&format!("{} {what}", self.label), || {
            if let Some(status) = self.exit_status() {
                panic!("expected {} {what}, but it ended with {status}", self.label);
            }
            condition()
        });
    }

    /// All that the process has written so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn wait_log(&self, text: &str) {
        wait_until(&format!("{} to log {text:?}", self.label), || {
            self.log().contains(text)
        });
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let skip = log.lines().count().saturating_sub(LOG_LINES_ON_FAILURE);
            let tail: Vec<_> = log.lines().skip(skip).collect();
            eprintln!("--- {} ---\n{}", self.label, tail.join("\n"));
        }
    }
}

fn launch(command: &mut Command) -> Child {
    command
        .spawn()
        .unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program()))
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
