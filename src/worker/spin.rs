//! Polls for a moment instead of sleeping, while one client makes one small request after another.
//!
//! Waking a sleeping core can take longer than the rest of such a round trip. With more clients
//! there is nothing to gain, because requests arrive while others are served.

use std::time::{Duration, Instant};

use super::wake::Source;
use crate::pump::Token;

const SPIN: Duration = Duration::from_micros(100);
/// Events this close together, with a sleep between them, would have been caught by spinning.
const QUICK: Duration = Duration::from_micros(200);
/// A turn that reads more than this is part of a transfer, not of a round trip.
const SMALL: usize = 4096;
/// How many quick events in a row start the spinning. Each run that does not pay doubles it.
const FEWEST: u32 = 4;
const MOST: u32 = 2048;
/// A run that caught this many events has saved more than its last spin wasted.
const PAID: u32 = 16;

#[derive(Debug)]
pub(super) struct Spin {
    allowed: bool,
    /// The last client and the last link that had an event.
    sockets: [Option<Source>; 2],
    event_at: Instant,
    streak: u32,
    needed: u32,
}

impl Spin {
    pub fn new(allowed: bool, now: Instant) -> Self {
        Self {
            allowed,
            sockets: [None; 2],
            event_at: now,
            streak: 0,
            needed: FEWEST,
        }
    }

    /// Notes a turn, and returns whether the next should follow without a sleep.
    #[inline]
    pub fn after(&mut self, served: &[Source], bytes: usize, now: Instant) -> bool {
        let gap = now.saturating_duration_since(self.event_at);
        if self.streak >= self.needed && gap > SPIN {
            let paid = self.streak - self.needed >= PAID;
            (self.streak, self.needed) = (
                0,
                if paid {
                    FEWEST
                } else {
                    MOST.min(self.needed * 2)
                },
            );
        }
        if let Some(&token) = served.first() {
            let socket =
                &mut self.sockets[usize::from(matches!(token, Source::Socket(Token::Link(_))))];
            let alone = socket.replace(token) == Some(token) && served.len() == 1;
            let quick = self.allowed && alone && bytes <= SMALL && gap <= QUICK;
            self.streak = if quick {
                self.streak.saturating_add(1)
            } else {
                0
            };
            self.event_at = now;
        }
        self.streak >= self.needed
    }
}

#[cfg(test)]
mod tests {
    use slotmap::KeyData;

    use super::*;

    /// Of 10,000 round trips that the clients make in turn, how many end in a spin.
    fn spins(allowed: bool, clients: usize, think: Duration) -> usize {
        let mut now = Instant::now();
        let mut spin = Spin::new(allowed, now);
        let round_trip = |round: &usize| {
            now += think;
            spin.after(
                &[Token::Client(KeyData::from_ffi((round % clients) as u64).into()).into()],
                30,
                now,
            );
            now += Duration::from_micros(30);
            spin.after(&[Token::Link(Default::default()).into()], 5, now)
        };
        (0..10_000).filter(round_trip).count()
    }

    #[test]
    fn it_spins_only_for_one_client_that_comes_straight_back() {
        let micros = Duration::from_micros;
        assert!(spins(true, 1, micros(30)) > 9_900);
        assert_eq!(spins(false, 1, micros(30)), 0);
        assert_eq!(spins(true, 2, micros(30)), 0);
        assert_eq!(spins(true, 1, micros(1000)), 0);
        assert!(
            spins(true, 1, micros(150)) < 40,
            "spins in vain must become rare"
        );
    }
}
