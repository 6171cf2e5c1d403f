//! When the relay goes over its clients and links: often while something happens, seldom at rest.

use std::time::{Duration, Instant};

use crate::timing::SWEEP;

const SLOW_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Sweeps {
    /// Something has happened since the last sweep.
    active: bool,
    /// The last sweep left something that needs another soon.
    unsettled: bool,
    stats_due: bool,
    swept_at: Instant,
    slow_at: Instant,
}

impl Sweeps {
    pub fn new(now: Instant) -> Self {
        Self {
            active: false,
            unsettled: false,
            stats_due: false,
            swept_at: now,
            slow_at: now,
        }
    }

    #[inline]
    pub fn note_activity(&mut self) {
        self.active = true;
    }

    #[inline]
    pub fn due(&self) -> Instant {
        self.swept_at
            + if self.active || self.unsettled {
                SWEEP
            } else {
                SLOW_PERIOD
            }
    }

    /// Returns whether this is the sweep that comes once a second.
    pub fn begin(&mut self, now: Instant) -> bool {
        self.swept_at = now;
        self.stats_due |= std::mem::take(&mut self.active);
        let slow = now >= self.slow_at + SLOW_PERIOD;
        if slow {
            self.slow_at = now;
        }
        slow
    }

    pub fn end(&mut self, unsettled: bool, stats_changed: bool) {
        self.unsettled = unsettled;
        self.stats_due |= stats_changed;
    }

    pub fn take_stats_due(&mut self) -> bool {
        std::mem::take(&mut self.stats_due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activity_brings_the_next_sweep_forward_and_has_it_report() {
        let now = Instant::now();
        let mut sweeps = Sweeps::new(now);
        assert_eq!(sweeps.due(), now + SLOW_PERIOD);
        sweeps.note_activity();
        assert!(!sweeps.begin(sweeps.due()) && sweeps.take_stats_due());
        sweeps.end(false, false);
        assert_eq!(sweeps.due(), now + SWEEP + SLOW_PERIOD);
        assert!(sweeps.begin(sweeps.due()) && !sweeps.take_stats_due());
    }
}
