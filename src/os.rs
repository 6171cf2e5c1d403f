//! The process's dealings with its host: signals, the descriptor limit and systemd.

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
