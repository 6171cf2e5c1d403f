//! For how long the topology can be trusted to show a failover.
//!
//! Events reach a worker through the control thread, which may be starved or stopped while the
//! worker runs. So a worker that writes has discovery vouch, again and again, that it has heard all
//! that has arrived and that no promotion was among it. Without a recent word, the replies to
//! writes are kept back until the next.

use std::time::{Duration, Instant};

use super::keep::LATE;
use super::{Event, Relay};
use crate::topology::Signal;

/// Early enough that steady writes never wait for the answer.
const RENEW_AFTER: Duration = Duration::from_millis(25);

#[derive(Debug)]
pub(super) struct Trust {
    /// A write that is answered before this is covered by discovery's last word.
    until: Instant,
    /// When to ask for the next. `None` while it has been asked for.
    renew_at: Option<Instant>,
}

impl Trust {
    pub fn new(now: Instant) -> Self {
        Self {
            until: now,
            renew_at: Some(now),
        }
    }
}

impl Relay {
    /// Discovery's answer to [`Signal::Unsure`]. Set the topology that came with it first.
    pub fn vouch(&mut self, at: Instant) {
        self.trust = Trust {
            until: at + LATE,
            renew_at: Some(at + RENEW_AFTER),
        };
        self.release_trusted();
    }

    /// Whether a failover may have come unheard. An armed guard needs no word of one.
    #[inline]
    pub(super) fn is_unsure(&self) -> bool {
        self.now >= self.trust.until && self.guard.armed_at.is_none() && !self.policy.read_only
    }

    #[inline]
    pub(super) fn renew_trust(&mut self) {
        let due = self.trust.renew_at.is_some_and(|time| self.now >= time);
        if due && self.guard.armed_at.is_none() && !self.policy.read_only {
            self.trust.renew_at = None;
            self.emit(Event::Signal(Signal::Unsure));
        }
    }

    /// Lets clients have the kept replies that neither a hold nor the guard has a claim on.
    pub(super) fn release_trusted(&mut self) {
        if self.guard.armed_at.is_some() || self.is_late() {
            return;
        }
        let until = self.trust.until;
        for id in self.watched_where(|client| !client.kept.is_empty()) {
            self.release_kept(id, |kept| kept.answered_at < until);
            if !self.clients[id].kept.is_empty() {
                self.renew_trust();
            }
        }
    }
}
