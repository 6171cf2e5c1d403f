//! When to ask one peer again. At most one question to a peer is ever in flight.

use std::time::{Duration, Instant};

#[derive(Debug, Default)]
pub(super) struct Cadence {
    asked: Option<Instant>,
    in_flight: bool,
    hurried: Option<Instant>,
}

impl Cadence {
    /// Asks for a question that starts at `at` or later, and as soon as possible.
    pub fn hurry(&mut self, at: Instant) {
        self.hurried = Some(self.hurried.map_or(at, |earlier| earlier.min(at)));
    }

    /// The same, unless such a question has been asked. It may be repeated until then.
    pub fn insist(&mut self, at: Instant) {
        if self.asked < Some(at) {
            self.hurry(at);
        }
    }

    /// Starts a question if one is due, and says so.
    pub fn start(&mut self, interval: Duration, now: Instant) -> bool {
        if self.in_flight || self.due(interval).is_some_and(|due| due > now) {
            return false;
        }
        self.asked = Some(now);
        self.in_flight = true;
        self.hurried = None;
        true
    }

    /// Whether this answers the question in flight, and not one put to a peer since forgotten.
    pub fn finish(&mut self, asked: Instant) -> bool {
        let current = self.in_flight && self.asked == Some(asked);
        self.in_flight &= !current;
        current
    }

    /// When the next question is due. `None` while one is in flight, and before the first.
    pub fn due(&self, interval: Duration) -> Option<Instant> {
        let regular = self.asked.filter(|_| !self.in_flight)? + interval;
        Some(self.hurried.map_or(regular, |at| at.min(regular)))
    }
}
