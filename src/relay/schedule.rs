//! What a relay has yet to do. Parts ask for work here instead of calling each other, so no call
//! can come back into its caller.

mod chores;
mod queue;
mod waiters;

use std::collections::VecDeque;
use std::time::Instant;

pub(super) use self::chores::Chore;
use self::chores::Chores;
pub(super) use self::queue::KeyQueue;
use self::waiters::Waiters;
pub(super) use self::waiters::{Stall, WaitFor};
use super::Event;
use super::key::{ClientKey, LinkKey, ProfileKey};
use super::pool::Loss;

#[derive(Default)]
pub(super) struct Schedule {
    /// Clients whose next request may be able to go.
    woken: KeyQueue<ClientKey>,
    /// Clients and links with new output or a new order for the pump.
    clients: KeyQueue<ClientKey>,
    links: KeyQueue<LinkKey>,
    /// Clients that hold bytes, for the sweep and the limits.
    watched: KeyQueue<ClientKey>,
    waiters: Waiters,
    chores: Chores,
    teardown: VecDeque<Teardown>,
    events: VecDeque<Event>,
}

/// The consequences of something that has ended. They are drawn before the next request or reply
/// is looked at.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Teardown {
    Client(ClientKey),
    Link {
        key: LinkKey,
        loss: Loss,
        /// The link's handshake was over.
        opened: bool,
    },
    /// The client's request is over, so it may no longer need its own link.
    Ownership(ClientKey),
    /// The client has finished trying this profile for the others.
    FirstLogin(ClientKey, ProfileKey),
}

impl Schedule {
    #[inline]
    pub fn has_work(&self) -> bool {
        !(self.woken.is_empty()
            && self.clients.is_empty()
            && self.links.is_empty()
            && self.events.is_empty())
    }

    #[inline]
    pub fn wake(&mut self, client: ClientKey) {
        self.woken.push(client);
    }

    #[inline]
    pub fn next_woken(&mut self) -> Option<ClientKey> {
        self.woken.pop()
    }

    pub fn is_woken(&self, client: ClientKey) -> bool {
        self.woken.contains(client)
    }

    #[inline]
    pub fn flush_client(&mut self, client: ClientKey) {
        self.clients.push(client);
    }

    #[inline]
    pub fn next_client(&mut self) -> Option<ClientKey> {
        self.clients.pop()
    }

    #[inline]
    pub fn flush_link(&mut self, link: LinkKey) {
        self.links.push(link);
    }

    #[inline]
    pub fn next_link(&mut self) -> Option<LinkKey> {
        self.links.pop()
    }

    pub fn will_flush(&self, link: LinkKey) -> bool {
        self.links.contains(link)
    }

    #[inline]
    pub fn watch(&mut self, client: ClientKey) {
        self.watched.push(client);
    }

    pub fn watched(&mut self) -> &mut KeyQueue<ClientKey> {
        &mut self.watched
    }

    pub fn defer(&mut self, teardown: Teardown) {
        self.teardown.push_back(teardown);
    }

    #[inline]
    pub fn has_teardown(&self) -> bool {
        !self.teardown.is_empty()
    }

    pub fn next_teardown(&mut self) -> Option<Teardown> {
        self.teardown.pop_front()
    }

    pub fn emit(&mut self, event: Event) {
        if self.events.back() != Some(&event) {
            self.events.push_back(event);
        }
    }

    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.events.pop_front()
    }

    #[inline]
    pub fn chores(&self) -> &Chores {
        &self.chores
    }

    pub fn chores_mut(&mut self) -> &mut Chores {
        &mut self.chores
    }

    pub fn waiters(&self) -> &Waiters {
        &self.waiters
    }

    /// Has a client woken when what it stalls on changes.
    pub fn wait(&mut self, client: ClientKey, stall: Stall) {
        self.waiters.insert(client, stall);
    }

    /// Has a client woken at this time, unless it is dispatched before.
    pub fn set_alarm(&mut self, client: ClientKey, time: Instant) {
        self.waiters.set_alarm(client, time);
    }

    #[inline]
    pub fn stop_waiting(&mut self, client: ClientKey) {
        self.waiters.remove(client);
    }

    /// Wakes those that have waited longest for this.
    #[inline]
    pub fn wake_some(&mut self, reason: WaitFor, most: usize) {
        for client in std::iter::from_fn(|| self.waiters.pop(reason)).take(most) {
            self.woken.push(client);
        }
    }

    pub fn wake_waiting(&mut self, reason: WaitFor) {
        self.wake_some(reason, usize::MAX);
    }

    /// For news that concerns every waiter, whatever it waits for.
    pub fn wake_all(&mut self) {
        for client in self.waiters.in_order() {
            self.waiters.remove(client);
            self.woken.push(client);
        }
    }

    #[inline]
    pub fn wake_due(&mut self, now: Instant) {
        while let Some(client) = self.waiters.pop_due(now) {
            self.woken.push(client);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;
    use std::time::Duration;

    use super::*;
    use crate::relay::fixture::client_keys;

    #[test]
    fn news_and_alarms_wake_only_those_that_they_concern() {
        let ([a, b, c, d], now) = (client_keys(), Instant::now());
        let mut schedule = Schedule::default();
        let woken = |schedule: &mut Schedule| from_fn(|| schedule.next_woken()).collect::<Vec<_>>();
        schedule.wait(d, Stall::Link(WaitFor::Scripts));
        for (client, seconds) in [(a, 3), (b, 1), (c, 2)] {
            schedule.wait(client, Stall::Held(WaitFor::Master));
            schedule.set_alarm(client, now + Duration::from_secs(seconds));
        }
        schedule.wake_due(now + Duration::from_secs(1));
        assert_eq!(woken(&mut schedule), [b]);
        schedule.wake_some(WaitFor::Master, 1);
        assert_eq!(woken(&mut schedule), [a]);
        assert!(schedule.waiters().any_for_link());
        schedule.wake_all();
        assert_eq!(woken(&mut schedule), [d, c]);
        assert!(!schedule.waiters().any_for_link() && schedule.waiters().alarm().is_none());
    }
}
