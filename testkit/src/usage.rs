//! What a running process consumes, read from Linux's `/proc`.

use std::fs;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Lets this process, and those that it starts later, open as many descriptors as the system allows.
/// Returns that number.
#[track_caller]
pub fn raise_descriptor_limit(needed: u64) -> u64 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    assert!(
        maximum.is_none_or(|most| most >= needed),
        "`ulimit -Hn` must be at least {needed}"
    );
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: maximum,
            maximum,
        },
    )
    .expect("cannot raise the limit");
    maximum.unwrap_or(u64::MAX)
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pid: u32,
}

impl Usage {
    pub fn of(pid: u32) -> Self {
        Self { pid }
    }

    /// Resident memory, in bytes.
    pub fn rss(self) -> usize {
        self.status_bytes("VmRSS:")
    }

    /// The most resident memory so far, in bytes.
    pub fn peak_rss(self) -> usize {
        self.status_bytes("VmHWM:")
    }

    pub fn descriptors(self) -> usize {
        self.entries("fd").count()
    }

    /// Time on a CPU of all living threads, to the nanosecond.
    pub fn cpu_time(self) -> Duration {
        self.entries("task")
            .filter_map(|task| fs::read_to_string(task.path().join("schedstat")).ok())
            .filter_map(|stat| stat.split(' ').next()?.parse().ok())
            .map(Duration::from_nanos)
            .sum()
    }

    fn entries(self, folder: &str) -> impl Iterator<Item = fs::DirEntry> {
        let path = format!("/proc/{}/{folder}", self.pid);
        fs::read_dir(&path)
            .unwrap_or_else(|error| panic!("{path}: {error}"))
            .flatten()
    }

    fn status_bytes(self, key: &str) -> usize {
        let path = format!("/proc/{}/status", self.pid);
        let status = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
        let kib = status.lines().find_map(|line| {
            line.strip_prefix(key)?
                .split_whitespace()
                .next()?
                .parse::<usize>()
                .ok()
        });
        kib.unwrap_or_else(|| panic!("{path} has no {key}")) * 1024
    }
}
