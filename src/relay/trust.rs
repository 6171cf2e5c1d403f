//! For how long the topology can be trusted to show a failover.
//!
//! Events reach a worker through the control thread, which may be starved or stopped while the
//! worker runs. So a worker that writes has discovery vouch, again and again, that it has heard all
//! that has arrived and that no promotion was among it. Without a recent word, the replies to
//! writes are kept back until the next.

use std::time::{Duration, Instant};

use super::keep::{Kept, LATE};
use super::{Event, Relay};
use crate::topology::{Gate, Signal};

/// Early enough that steady writes never wait for the answer.
const RENEW_AFTER: Duration = Duration::from_millis(25);

#[derive(Debug)]
pub(super) struct Trust {
    /// A write that is answered by this time is covered by discovery's last word.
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
    /// Discovery's answer to [`Signal::LeaseWanted`]. Set the topology that came with it first.
    pub fn handle_lease(&mut self, at: Instant) {
        // A promotion is some way off only if no failover has begun.
        let (lasts, renew_after) = match self.topology.gate {
            Gate::Open => (LATE, RENEW_AFTER),
            _ => (Duration::ZERO, Duration::ZERO),
        };
        self.trust = Trust {
            until: self.trust.until.max(at + lasts),
            renew_at: Some(at + renew_after),
        };
        self.release_trusted();
    }

    /// Whether a promotion may have come unheard.
    #[inline]
    pub(super) fn is_unsure(&self) -> bool {
        self.now > self.trust.until && !self.policy.read_only
    }

    #[inline]
    pub(super) fn renew_trust(&mut self) {
        let due = self.trust.renew_at.is_some_and(|time| self.now >= time);
        if due && !self.policy.read_only {
            self.trust.renew_at = None;
            self.emit(Event::Signal(Signal::LeaseWanted));
        }
    }

    /// Lets clients have the kept replies that wait for nothing but discovery's word, and have it.
    pub(super) fn release_trusted(&mut self) {
        let calm = self.guard.armed_at.is_none() && !self.is_late();
        let (until, free) = (self.trust.until, |kept: &Kept| calm || kept.only_unsure);
        for id in self.watched_where(|client| client.kept.iter().any(free)) {
            self.release_kept(id, |kept| free(kept) && kept.answered_at <= until);
            if self.clients[id].kept.iter().any(free) {
                self.renew_trust();
            }
        }
    }
}
