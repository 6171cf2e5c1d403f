//! The clients that cannot go on, by what they wait for and by their deadlines.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use crate::relay::key::{ClientKey, ProfileKey};

/// Why the head of a client's inbox is not being sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::relay) enum Stall {
    /// There is no whole request.
    #[default]
    Input,
    /// For replies to its own requests, or for its link to take more.
    Reply,
    /// For a step that takes a round trip or two while all is well.
    Link(WaitFor),
    /// For the end of an outage or a failover.
    Held(WaitFor),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::relay) enum WaitFor {
    /// The gate to open, or the guard to let writes through.
    Master,
    /// The client's turn to dial a master that could not be reached.
    Redial,
    /// There is no descriptor for a link. Such a request fails at once.
    Descriptor,
    /// The master has no slot for a link. Such a request fails at once.
    Slot,
    OwnLink,
    SharedLink(ProfileKey),
    /// The client's turn on a link of the profile that it asks for.
    Login(ProfileKey),
    /// Redis's word on whether it needs a password.
    Admission,
    /// The master's word on how much it buffers for one connection.
    ReplyLimit,
    Scripts,
    Subscribers,
    /// The pause after a refusal.
    Retry,
    /// A link for the client with this id, which is to get its invalidations.
    Redirect(i64),
    /// The reply to a CLIENT KILL that may have closed its link.
    Kill,
}

#[derive(Default)]
pub(in crate::relay) struct Waiters {
    waits: foldhash::HashMap<ClientKey, Wait>,
    /// For each reason, in the order of arrival.
    queues: BTreeMap<(WaitFor, u64), ClientKey>,
    alarms: BTreeSet<(Instant, ClientKey)>,
    arrivals: u64,
    /// How many stall as [`Stall::Link`].
    for_link: usize,
}

#[derive(Default)]
struct Wait {
    place: Option<(WaitFor, u64)>,
    for_link: bool,
    alarm: Option<Instant>,
}

impl Stall {
    #[inline]
    pub fn reason(self) -> Option<WaitFor> {
        match self {
            Self::Link(reason) | Self::Held(reason) => Some(reason),
            Self::Input | Self::Reply => None,
        }
    }

    #[inline]
    pub fn is_held(self) -> bool {
        matches!(self, Self::Held(_))
    }
}

impl Waiters {
    #[inline]
    pub fn alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|(time, _)| *time)
    }

    pub fn any_for_link(&self) -> bool {
        self.for_link > 0
    }

    pub fn any_for(&self, reason: WaitFor) -> bool {
        self.waiting_for(reason).next().is_some()
    }

    pub fn contains(&self, client: ClientKey) -> bool {
        self.waits.contains_key(&client)
    }

    pub fn waiting_for(&self, reason: WaitFor) -> impl Iterator<Item = ClientKey> {
        let queue = self.queues.range((reason, 0)..=(reason, u64::MAX));
        queue.map(|(_, client)| *client)
    }

    /// The clients that wait for a reason, longest first.
    pub fn in_order(&self) -> Vec<ClientKey> {
        let mut all: Vec<_> = self.queues.iter().collect();
        all.sort_by_key(|((_, arrival), _)| arrival);
        all.into_iter().map(|(_, client)| *client).collect()
    }

    /// The first reason that is given counts.
    pub(super) fn insert(&mut self, client: ClientKey, stall: Stall) {
        let Some(reason) = stall.reason() else { return };
        let wait = self.waits.entry(client).or_default();
        if wait.place.is_none() {
            self.arrivals += 1;
            wait.place = Some((reason, self.arrivals));
            wait.for_link = !stall.is_held();
            self.for_link += usize::from(wait.for_link);
            self.queues.insert((reason, self.arrivals), client);
        }
    }

    /// The earliest time that is given counts.
    pub(super) fn set_alarm(&mut self, client: ClientKey, time: Instant) {
        let alarm = &mut self.waits.entry(client).or_default().alarm;
        if alarm.is_none_or(|earlier| time < earlier) {
            if let Some(later) = alarm.replace(time) {
                self.alarms.remove(&(later, client));
            }
            self.alarms.insert((time, client));
        }
    }

    #[inline]
    pub(super) fn remove(&mut self, client: ClientKey) {
        if self.waits.is_empty() {
            return;
        }
        let wait = self.waits.remove(&client).unwrap_or_default();
        self.for_link -= usize::from(wait.for_link);
        if let Some(place) = wait.place {
            self.queues.remove(&place);
        }
        if let Some(time) = wait.alarm {
            self.alarms.remove(&(time, client));
        }
    }

    #[inline]
    pub(super) fn pop(&mut self, reason: WaitFor) -> Option<ClientKey> {
        if self.waits.is_empty() {
            return None;
        }
        let client = self.waiting_for(reason).next()?;
        self.remove(client);
        Some(client)
    }

    #[inline]
    pub(super) fn pop_due(&mut self, now: Instant) -> Option<ClientKey> {
        let &(_, client) = self.alarms.first().filter(|(time, _)| *time <= now)?;
        self.remove(client);
        Some(client)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::client_keys;

    #[test]
    fn waiters_leave_by_their_reason_in_the_order_they_came() {
        let (mut waiters, [first, second, third]) = (Waiters::default(), client_keys());
        waiters.insert(third, Stall::Held(WaitFor::Master));
        waiters.insert(second, Stall::Link(WaitFor::Scripts));
        waiters.insert(first, Stall::Held(WaitFor::Master));
        assert_eq!(
            [(); 3].map(|()| waiters.pop(WaitFor::Master)),
            [Some(third), Some(first), None]
        );
        waiters.remove(second);
        assert!(!waiters.any_for(WaitFor::Scripts));
    }
}
