//! For how long the topology can be trusted to show a failover.
//!
//! Events reach a worker through the control thread, which may be starved or stopped while the
//! worker runs. So a busy worker asks discovery, again and again, to confirm that it has
//! handled all that has arrived: for writes that no promotion was among it, and for reads no switch.

use std::time::{Duration, Instant};

use crate::relay::Event;
use crate::relay::context::Context;
use crate::timing::{LEASE, RENEW_LEASE_AFTER};
use crate::topology::Signal;

#[derive(Clone, Copy, Debug)]
pub(super) struct Lease {
    /// A read-only listener promises nothing that needs one.
    needed: bool,
    granted: Option<Instant>,
    until: Instant,
    /// When to ask for the next. `None` while it has been asked for.
    renew_at: Option<Instant>,
}

impl Lease {
    pub fn new(needed: bool, now: Instant) -> Self {
        Self {
            needed,
            granted: None,
            until: now,
            renew_at: Some(now),
        }
    }

    /// Whether a request that was answered at this time came before any promotion, or any switch.
    #[inline]
    pub fn covers(&self, answered_at: Instant) -> bool {
        answered_at <= self.until || !self.needed
    }

    pub fn grant(&mut self, at: Option<Instant>, gate_open: bool) {
        let Some(at) = at.filter(|at| Some(*at) > self.granted) else {
            return;
        };
        self.granted = Some(at);
        // A promotion is some way off only if no failover has begun.
        let (lasts, renew_after) = match gate_open {
            true => (LEASE, RENEW_LEASE_AFTER),
            false => (Duration::ZERO, Duration::ZERO),
        };
        self.until = self.until.max(at + lasts);
        self.renew_at = Some(at + renew_after);
    }

    #[inline]
    pub fn renew_if_due(&mut self, cx: &mut Context) {
        if self.needed && self.renew_at.take_if(|time| cx.now >= *time).is_some() {
            cx.schedule.emit(Event::Signal(Signal::LeaseWanted));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_that_is_given_during_a_hold_covers_only_the_past() {
        let now = Instant::now();
        for (gate_open, lasts) in [(true, LEASE), (false, Duration::ZERO)] {
            let mut lease = Lease::new(true, now);
            lease.grant(Some(now), gate_open);
            assert!(
                lease.covers(now + lasts) && !lease.covers(now + lasts + Duration::from_nanos(1))
            );
        }
    }
}
