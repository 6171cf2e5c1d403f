//! One application: a producer, perhaps a worker, and what they have done so far.
//!
//! A producer submits numbered jobs and prints `ok JOB`, `timeout JOB` or `error TEXT` for each.
//! Running a job appends its number to the list `done:NAME`.

use std::cell::Cell;
use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use testkit::{Process, Server};

/// How many more jobs show that an application is at work.
const PROGRESS: usize = 10;

pub struct App {
    pub name: &'static str,
    processes: Vec<Process>,
    /// How often a process was started again, once that is allowed.
    restarts: Cell<Option<usize>>,
}

impl App {
    /// Starts `program`, with `arguments` and a role, once for each of `roles`.
    pub fn start(name: &'static str, program: &Path, arguments: &[&str], roles: &[&str]) -> Self {
        let spawn = |role: &&str| {
            let mut command = Command::new(program);
            command.current_dir(env!("CARGO_MANIFEST_DIR"));
            command.args(arguments).arg(role);
            command.env("PYTHONDONTWRITEBYTECODE", "1");
            Process::spawn(format!("{name} {role}"), command)
        };
        let processes = roles.iter().map(spawn).collect();
        Self {
            name,
            processes,
            restarts: Cell::new(None),
        }
    }

    /// From now on a process that ends is started again, as a service manager would.
    pub fn supervise(&self) {
        self.restarts.set(Some(0));
    }

    pub fn restarts(&self) -> usize {
        self.restarts.get().unwrap_or(0)
    }

    /// The rest of each printed line that starts with `word`.
    pub fn reported(&self, word: &str) -> Vec<String> {
        let logs: String = self.processes.iter().map(Process::log).collect();
        let rests = logs.split_inclusive('\n').filter_map(|line| {
            line.strip_prefix(word)?
                .strip_prefix(' ')?
                .strip_suffix('\n')
        });
        rests.map(String::from).collect()
    }

    /// Waits until jobs beyond the first `before` have been both accepted and run.
    pub fn wait_at_work(&self, before: usize, master: &Server) {
        self.wait("to submit and run more jobs", || {
            self.count_run(&self.reported("ok")[before..], master) >= PROGRESS
        });
    }

    /// Asserts that every job accepted so far runs, and that none has run twice.
    pub fn assert_exactly_once(&self, master: &Server) -> usize {
        let accepted = self.reported("ok");
        self.wait("to run every job that it accepted", || {
            self.count_run(&accepted, master) == accepted.len()
        });
        let (mut seen, mut repeated) = (HashSet::new(), self.ran(master));
        repeated.retain(|job| !seen.insert(job.clone()));
        assert!(repeated.is_empty(), "{} ran {repeated:?} twice", self.name);
        accepted.len()
    }

    /// How many of these jobs have run.
    pub fn count_run(&self, jobs: &[String], master: &Server) -> usize {
        let ran: HashSet<_> = self.ran(master).into_iter().collect();
        jobs.iter().filter(|job| ran.contains(*job)).count()
    }

    /// The kernel's name for each open socket. One that reconnects gets a new name.
    pub fn sockets(&self) -> BTreeSet<PathBuf> {
        let descriptors = self.processes.iter().flat_map(|process| {
            fs::read_dir(format!("/proc/{}/fd", process.pid())).expect("cannot list descriptors")
        });
        descriptors
            .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
            .filter(|target| target.to_string_lossy().starts_with("socket:"))
            .collect()
    }

    fn ran(&self, master: &Server) -> Vec<String> {
        master
            .run(&format!("LRANGE done:{} 0 -1", self.name))
            .texts()
    }

    fn wait(&self, what: &str, mut condition: impl FnMut() -> bool) {
        testkit::wait_until(&format!("{} {what}", self.name), || {
            for process in &self.processes {
                if let Some(status) = process.exit_status() {
                    let Some(restarts) = self.restarts.get() else {
                        panic!("{} has ended with {status}", self.name)
                    };
                    self.restarts.set(Some(restarts + 1));
                    process.respawn();
                }
            }
            condition()
        });
    }
}
