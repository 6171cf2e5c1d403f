//! The `process_` series that Prometheus's client libraries have in common.
//!
//! The crate's own collector rounds CPU time down to whole seconds, which hides a sidecar's use,
//! and reports zero for what it cannot read. Here that is absent, as it is without Linux's `/proc`.

use std::fs;

use rustix::process::{Resource, getrlimit};

use super::exposition::Scope;

/// The unit of the times in `/proc`, whatever the kernel's own clock rate.
const TICKS_PER_SECOND: f64 = 100.0;

pub fn export(out: &mut Scope) {
    if let Some(seconds) = cpu_seconds() {
        out.counter(
            "process_cpu_seconds_total",
            "User and system CPU time.",
            seconds,
        );
    }
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = |name| {
        let rest = status.lines().find_map(|line| line.strip_prefix(name))?;
        rest.split_whitespace().next()?.parse::<u64>().ok()
    };
    let bytes = |name| field(name).map(|kibibytes| kibibytes * 1024);
    out.gauge_if_known(
        "process_resident_memory_bytes",
        "Resident size.",
        bytes("VmRSS:"),
    );
    out.gauge_if_known(
        "process_virtual_memory_bytes",
        "Virtual size.",
        bytes("VmSize:"),
    );
    out.gauge_if_known("process_threads", "Threads.", field("Threads:"));
    out.gauge_if_known(
        "process_open_fds",
        "Open file descriptors.",
        open_descriptors(),
    );
    out.gauge_if_known(
        "process_max_fds",
        "The limit on open file descriptors.",
        getrlimit(Resource::Nofile).current,
    );
}

fn cpu_seconds() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    // The program's name comes in brackets, and may itself hold spaces and brackets.
    let mut times = stat.rsplit_once(')')?.1.split_whitespace().skip(11);
    let mut ticks = || times.next()?.parse::<f64>().ok();
    Some((ticks()? + ticks()?) / TICKS_PER_SECOND)
}

fn open_descriptors() -> Option<u64> {
    // From Linux 6.2 on the folder's size is the count, which spares listing every client.
    match fs::metadata("/proc/self/fd").ok()?.len() {
        0 => Some(fs::read_dir("/proc/self/fd").ok()?.count() as u64),
        count => Some(count),
    }
}
