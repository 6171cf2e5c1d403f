//! The process's dealings with its host: signals, resource limits and systemd.

pub mod cgroup;
pub mod heap;

use std::io;

use rustix::process::{Resource, getrlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::warn;

/// SIGTERM and SIGINT.
pub struct Stop {
    terminate: Signal,
    interrupt: Signal,
}

/// What a service manager is told.
#[derive(Clone, Copy, Debug)]
pub enum Phase {
    Ready,
    Reloading,
    Stopping,
}

impl Stop {
    pub fn listen() -> io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    pub async fn requested(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}

pub fn hangups() -> io::Result<Signal> {
    signal(SignalKind::hangup())
}

/// The usual soft limit, 1024, exists for programs that call `select`.
pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    // A kernel that reports no hard limit refuses to take that as the soft one.
    limit.current = limit.maximum.or(limit.current.max(Some(10_240)));
    if let Err(error) = setrlimit(Resource::Nofile, limit) {
        warn!(%error, "cannot raise the limit on open files");
    }
}

pub fn open_files() -> usize {
    size(getrlimit(Resource::Nofile).current)
}

/// The most memory, in bytes, that the process can use without being killed or refused.
pub fn memory() -> usize {
    // The allocator reserves address space for each thread that it never fills.
    let address_space = getrlimit(Resource::As).current.map(|limit| limit / 2);
    let data = getrlimit(Resource::Data).current;
    let limits = [
        address_space,
        data,
        cgroup::memory_limit(),
        physical_memory(),
    ];
    size(limits.into_iter().flatten().min())
}

fn physical_memory() -> Option<u64> {
    let info = std::fs::read_to_string("/proc/meminfo").ok()?;
    let total = info
        .lines()
        .find_map(|line| line.strip_prefix("MemTotal:"))?;
    Some(total.split_whitespace().next()?.parse::<u64>().ok()? * 1024)
}

fn size(limit: Option<u64>) -> usize {
    limit
        .and_then(|limit| limit.try_into().ok())
        .unwrap_or(usize::MAX)
}

/// Does nothing unless `NOTIFY_SOCKET` is set.
pub fn announce(phase: Phase) {
    let sent = match phase {
        Phase::Ready => sd_notify::notify(&[NotifyState::Ready]),
        Phase::Reloading => NotifyState::monotonic_usec_now()
            .and_then(|now| sd_notify::notify(&[NotifyState::Reloading, now])),
        Phase::Stopping => sd_notify::notify(&[NotifyState::Stopping]),
    };
    if let Err(error) = sent {
        warn!(%error, "cannot notify the service manager");
    }
}
