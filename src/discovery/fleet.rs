//! This proxy among the others in front of its master: the holds that a switchover asks for, and
//! the wait for subscribers after a switch. [`crate::fleet`] names the channels.
//!
//! A message must not be published on a new master before the subscribers of all proxies are there.
//! So each proxy holds its publishers until it counts as many proxies as on the former master, and
//! none that is still moving. Both waits have a deadline, from which a slow proxy can tell by itself
//! which of its subscribers may have missed a message.

use std::time::Instant;

use super::input::{Census, FleetNews};
use crate::address::Address;
use crate::fleet::Notice;
use crate::timing::{PROXIES_ARRIVE, SUBSCRIBERS_ARRIVE};
use crate::topology::Gate;

/// What this proxy shows on the master's channels.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Presence {
    pub master: Address,
    pub generation: u64,
    pub holding: bool,
    pub moving: bool,
}

#[derive(Debug)]
pub(super) struct Fleet {
    workers: usize,
    generation: u64,
    joined: bool,
    /// How many proxies there are, if they can be counted.
    proxies: Option<u32>,
    hold: Hold,
    /// The start of the latest hold in which workers have drained, and how many have.
    drained: Option<(Instant, usize)>,
    /// The latest time at which no proxy had left the master in use.
    unswitched: Instant,
    arrival: Option<Arrival>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Hold {
    None,
    Until(Instant),
    /// Nobody has called it off, so a failover may be under way.
    Expired,
}

/// The move to a master that has replaced another.
#[derive(Debug)]
struct Arrival {
    /// No proxy switched before this time.
    earliest: Instant,
    subscribers_due: Instant,
    /// The workers that have yet to move all of their subscribers.
    moving: usize,
    /// When this proxy switched, for as long as it holds publishers.
    waiting_since: Option<Instant>,
    census: Option<Census>,
}

impl Fleet {
    pub fn new(workers: usize, now: Instant) -> Self {
        Self {
            workers,
            generation: 0,
            joined: false,
            proxies: None,
            hold: Hold::None,
            drained: None,
            unswitched: now,
            arrival: None,
        }
    }

    /// Another process has become the master.
    pub fn begin(&mut self, generation: u64, now: Instant) {
        self.arrival = (self.generation > 0).then_some(Arrival {
            earliest: self.unswitched,
            subscribers_due: self.unswitched + PROXIES_ARRIVE,
            moving: self.workers,
            waiting_since: Some(now),
            census: None,
        });
        (self.generation, self.joined, self.hold) = (generation, false, Hold::None);
    }

    pub fn handle_news(&mut self, generation: u64, news: FleetNews, now: Instant) {
        match news {
            _ if generation != self.generation => {}
            FleetNews::Joined => self.joined = true,
            FleetNews::Left => {
                self.joined = false;
                if let Some(arrival) = &mut self.arrival {
                    // The others no longer see that this proxy is moving.
                    let unaided = now.max(arrival.earliest + PROXIES_ARRIVE);
                    arrival.subscribers_due = arrival.subscribers_due.min(unaided);
                }
            }
            FleetNews::Notice(Notice::Hold(span)) => self.hold = Hold::Until(now + span),
            FleetNews::Notice(Notice::Release) => self.hold = Hold::None,
        }
    }

    /// The master has answered a census that counts this proxy.
    pub fn handle_census(&mut self, census: Census, gate: Gate, now: Instant) {
        if let Some(arrival) = &mut self.arrival {
            if arrival.census.is_none() && now <= arrival.subscribers_due {
                arrival.subscribers_due = arrival.earliest + SUBSCRIBERS_ARRIVE;
            }
            arrival.census = Some(census);
        }
        // Around a switch, some proxies have left already or are yet to come.
        let settled = gate == Gate::Open && !self.awaits_subscribers();
        self.proxies = match self.proxies {
            Some(before) if !settled => Some(before.max(census.proxies)),
            None if self.awaits_subscribers() => None,
            _ => Some(census.proxies),
        };
    }

    pub fn handle_drained(&mut self, hold: Instant) {
        match &mut self.drained {
            Some((latest, workers)) if *latest == hold => *workers += 1,
            Some((latest, _)) if *latest > hold => {}
            _ => self.drained = Some((hold, 1)),
        }
    }

    pub fn handle_resubscribed(&mut self, generation: u64) {
        if let Some(arrival) = (self.arrival.as_mut()).filter(|_| generation == self.generation) {
            arrival.moving = arrival.moving.saturating_sub(1);
        }
    }

    /// `unswitched` is a time at which no proxy had left the master in use.
    pub fn advance(&mut self, unswitched: Option<Instant>, now: Instant) {
        self.unswitched = self.unswitched.max(unswitched.unwrap_or(self.unswitched));
        if matches!(self.hold, Hold::Until(until) if now >= until) {
            self.hold = Hold::Expired;
        }
        if let Some(Arrival {
            waiting_since,
            census,
            ..
        }) = &mut self.arrival
        {
            let counted = (census.zip(self.proxies)).is_some_and(|(it, all)| it.proxies >= all);
            let moving = census.is_some_and(|census| census.moving > 0);
            waiting_since.take_if(|since| {
                let waited = now - *since;
                (!moving && (counted || waited >= PROXIES_ARRIVE)) || waited >= SUBSCRIBERS_ARRIVE
            });
        }
    }

    /// When time alone will next change something.
    pub fn due(&self, now: Instant) -> impl Iterator<Item = Instant> {
        let hold = match self.hold {
            Hold::Until(until) => Some(until),
            Hold::None | Hold::Expired => None,
        };
        let wait = self.arrival.as_ref().and_then(|it| it.waiting_since);
        (hold.into_iter())
            .chain(wait.map(|since| since + PROXIES_ARRIVE))
            .filter(move |due| now < *due)
    }

    pub fn presence(&self, master: Address, gate: Gate) -> Presence {
        let drained = gate.held_since().map(|since| (since, self.workers));
        Presence {
            master,
            generation: self.generation,
            holding: self.is_holding() && drained.is_some() && self.drained == drained,
            moving: self.arrival.as_ref().is_some_and(|it| it.moving > 0),
        }
    }

    pub fn is_joined(&self) -> bool {
        self.joined
    }

    pub fn is_holding(&self) -> bool {
        matches!(self.hold, Hold::Until(_))
    }

    pub fn was_asked_to_hold(&self) -> bool {
        self.hold != Hold::None
    }

    pub fn awaits_subscribers(&self) -> bool {
        (self.arrival.as_ref()).is_some_and(|it| it.waiting_since.is_some())
    }

    pub fn subscribers_due(&self) -> Option<Instant> {
        Some(self.arrival.as_ref()?.subscribers_due)
    }

    pub fn proxies(&self) -> Option<u32> {
        self.proxies
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const MS: Duration = Duration::from_millis(1);

    /// One of three proxies, which has switched 10 ms after `start`.
    fn switched(start: Instant) -> Fleet {
        let mut fleet = Fleet::new(2, start);
        fleet.begin(1, start);
        count(&mut fleet, 3, 0, start);
        assert!(!fleet.awaits_subscribers());
        fleet.begin(2, start + 10 * MS);
        fleet
    }

    /// Returns whether publishers are still held.
    fn count(fleet: &mut Fleet, proxies: u32, moving: u32, now: Instant) -> bool {
        fleet.handle_census(Census { proxies, moving }, Gate::Open, now);
        fleet.advance(None, now);
        fleet.awaits_subscribers()
    }

    #[test]
    fn publishers_wait_until_every_proxy_has_come_and_none_is_moving() {
        let start = Instant::now();
        let mut fleet = switched(start);
        assert!(count(&mut fleet, 2, 0, start + 11 * MS));
        assert!(count(&mut fleet, 3, 1, start + 3000 * MS));
        assert!(!count(&mut fleet, 3, 0, start + 3001 * MS));
    }

    #[test]
    fn each_wait_ends_after_the_time_that_a_slow_proxy_counts_on() {
        let start = Instant::now();
        for (moving, span) in [(0, PROXIES_ARRIVE), (1, SUBSCRIBERS_ARRIVE)] {
            let mut fleet = switched(start);
            assert!(count(&mut fleet, 2, moving, start + span));
            assert!(!count(&mut fleet, 2, moving, start + span + 10 * MS));
        }
        for (joined, span) in [(20 * MS, SUBSCRIBERS_ARRIVE), (1001 * MS, PROXIES_ARRIVE)] {
            let mut fleet = switched(start);
            count(&mut fleet, 3, 1, start + joined);
            assert_eq!(fleet.subscribers_due(), Some(start + span));
        }
    }

    #[test]
    fn a_hold_is_shown_once_every_worker_has_drained() {
        let start = Instant::now();
        let mut fleet = switched(start);
        let shown = |fleet: &Fleet| {
            let gate = Gate::ReadsOnly { since: start };
            fleet.presence("node:1".parse().unwrap(), gate).holding
        };
        fleet.handle_news(1, FleetNews::Notice(Notice::Hold(100 * MS)), start);
        assert!(!fleet.is_holding(), "the notice came from a former master");
        fleet.handle_news(2, FleetNews::Notice(Notice::Hold(100 * MS)), start);
        fleet.handle_drained(start);
        assert!(!shown(&fleet));
        fleet.handle_drained(start);
        assert!(shown(&fleet));
        fleet.advance(None, start + 100 * MS);
        assert!(!shown(&fleet) && !fleet.is_holding());
    }
}
