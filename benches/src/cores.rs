//! Keeps the last core for the proxy under test.

use std::process::{Command, Stdio};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use testkit::Place;

pub struct Cores {
    all: Vec<String>,
}

impl Cores {
    /// Moves this thread, and so every thread and process that it starts, off the last core.
    pub fn claim() -> Self {
        let mut set = sched_getaffinity(None).expect("cannot read the CPU affinity");
        let all: Vec<_> = (0..CpuSet::MAX_CPU)
            .filter(|&core| set.is_set(core))
            .collect();
        let [_, .., last] = all[..] else {
            panic!("the benchmarks need two cores")
        };
        set.unset(last);
        sched_setaffinity(None, &set).expect("cannot set the CPU affinity");
        Self {
            all: all.iter().map(ToString::to_string).collect(),
        }
    }

    /// Where a proxy with this many threads runs: on the last cores, one for each.
    pub fn place(&self, threads: usize) -> Place {
        Place::new("127.0.0.1", &["taskset", "--cpu-list", &self.last(threads)])
    }

    pub fn pin(&self, pid: u32) {
        let status = Command::new("taskset")
            .args([
                "--all-tasks",
                "--pid",
                "--cpu-list",
                &self.last(1),
                &pid.to_string(),
            ])
            .stdout(Stdio::null())
            .status();
        assert!(
            status.is_ok_and(|status| status.success()),
            "cannot pin process {pid}"
        );
    }

    fn last(&self, count: usize) -> String {
        self.all[self.all.len().saturating_sub(count)..].join(",")
    }
}
