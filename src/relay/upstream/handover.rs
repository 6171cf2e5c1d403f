//! A worker's part in a change of master: telling discovery when its writes have drained and when
//! its subscribers have followed, and giving the account of the pause.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Upstream;
use crate::relay::Event;
use crate::relay::client::Clients;
use crate::relay::context::Context;
use crate::relay::key::{ClientKey, LinkKey};
use crate::relay::pool::{Link, Pool};
use crate::timing::STRAGGLERS;
use crate::topology::{Cost, Pause, Signal};

#[derive(Debug, Default)]
pub(in crate::relay) struct Handover {
    /// The start of the present hold, and the links that still have writes in flight.
    draining: Option<(Instant, Vec<LinkKey>)>,
    /// When this master took over from another.
    began: Option<Instant>,
    generation: u64,
    /// The account of the switch, until it is given.
    pause: Option<Pause>,
    resumed: bool,
    /// Subscribers that are not on the new master yet.
    subscribers: BTreeSet<ClientKey>,
    /// Those of them that the new master has no memory for. Closed, they could not come back.
    excused: BTreeSet<ClientKey>,
    /// Clients whose WATCH is yet to be restored.
    watchers: BTreeSet<ClientKey>,
}

impl Handover {
    /// The gate has just left the open state, or opened.
    pub fn follow_hold(&mut self, upstream: &Upstream, pool: &Pool) {
        let since = upstream.topology().gate.held_since();
        self.draining = since.map(|since| (since, pool.open_where(Link::owes_write)));
    }

    /// `last_acknowledged` is when the former master answered the last write that succeeded.
    pub fn begin(
        &mut self,
        clients: &Clients,
        upstream: &Upstream,
        last_acknowledged: Option<Instant>,
        cx: &mut Context,
    ) {
        let (mut subscribers, mut watchers) = (Vec::new(), Vec::new());
        for client in clients.values().filter(|client| client.has_session()) {
            let session = client.session();
            subscribers.extend(session.is_subscribed().then_some(client.key()));
            watchers.extend(session.carries_watch().then_some(client.key()));
        }
        *self = Self {
            draining: None,
            began: Some(cx.now),
            generation: upstream.generation(),
            pause: Some(Pause {
                generation: upstream.generation(),
                stalled_since: upstream.outage().stalled_since(),
                resumed_at: cx.now,
                last_acknowledged,
                cost: Cost::default(),
            }),
            resumed: false,
            subscribers: subscribers.into_iter().collect(),
            excused: BTreeSet::new(),
            watchers: watchers.into_iter().collect(),
        };
        self.tell_if_resubscribed(cx);
    }

    pub fn is_younger_than(&self, span: Duration, now: Instant) -> bool {
        self.began.is_some_and(|began| now < began + span)
    }

    /// Whether this subscriber is still on its way, though publishers wait for it no longer.
    pub fn is_overdue(&self, client: ClientKey, due: Option<Instant>, now: Instant) -> bool {
        due.is_some_and(|due| now > due)
            && self.subscribers.contains(&client)
            && !self.excused.contains(&client)
    }

    pub fn excuse(&mut self, client: ClientKey) {
        if self.subscribers.contains(&client) {
            self.excused.insert(client);
        }
    }

    pub fn excused(&self) -> usize {
        self.excused.len()
    }

    /// The client is on the new master, or has gone.
    pub fn note_restored(&mut self, client: ClientKey, cx: &mut Context) {
        self.watchers.remove(&client);
        self.excused.remove(&client);
        if self.subscribers.remove(&client) {
            self.tell_if_resubscribed(cx);
        }
    }

    /// The master has answered. If writes may flow as well, whatever went wrong is over.
    #[inline]
    pub fn recover(&self, upstream: &mut Upstream, cx: &mut Context) {
        if upstream.outage().is_troubled() && upstream.is_flowing() {
            upstream.outage_mut().stop_failing();
            if self.pause.is_none() {
                upstream.outage_mut().end_stall();
                cx.take_outage_cost();
            }
        }
    }

    /// Tells discovery what has come to pass since the last call.
    #[inline]
    pub fn advance(&mut self, pool: &Pool, upstream: &mut Upstream, cx: &mut Context) {
        if self.draining.is_some() || self.pause.is_some() {
            self.tell_if_drained(pool, cx);
            self.report_if_settled(upstream, cx);
        }
    }

    pub fn report(&mut self, upstream: &mut Upstream, cx: &mut Context) {
        if let Some(mut pause) = self.pause.take() {
            upstream.outage_mut().end_stall();
            pause.cost = cx.take_outage_cost();
            if !self.resumed {
                pause.resumed_at = cx.now;
            }
            cx.schedule.emit(Event::Signal(Signal::Resumed(pause)));
        }
    }

    /// The pause ends when the requests that it held have been sent, and its cost is known once
    /// every link has left the former master and every WATCH is restored or lost.
    fn report_if_settled(&mut self, upstream: &mut Upstream, cx: &mut Context) {
        let patient = self.is_younger_than(STRAGGLERS, cx.now);
        let flowing = upstream.is_open()
            && !upstream.outage().is_unreachable()
            && !(patient && cx.schedule.waiters().any_for_link());
        if let Some(pause) = self.pause.as_mut().filter(|_| flowing && !self.resumed) {
            (pause.resumed_at, self.resumed) = (cx.now, true);
        }
        let unsettled = cx.schedule.chores().due().is_some() || !self.watchers.is_empty();
        if self.resumed && !(patient && unsettled) {
            self.report(upstream, cx);
        }
    }

    fn tell_if_drained(&mut self, pool: &Pool, cx: &mut Context) {
        let drained = self.draining.take_if(|(_, links)| {
            // One link that still owes a write is reason enough to wait.
            while (links.pop_if(|link| !pool.open(*link).is_some_and(Link::owes_write))).is_some() {
            }
            links.is_empty()
        });
        if let Some((since, _)) = drained {
            cx.schedule.emit(Event::Signal(Signal::Drained(since)));
        }
    }

    fn tell_if_resubscribed(&self, cx: &mut Context) {
        if self.subscribers.is_empty() {
            let signal = Signal::Resubscribed(self.generation);
            cx.schedule.emit(Event::Signal(signal));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::{Channels, Class};
    use crate::relay::fixture::Bench;
    use crate::relay::schedule::{Stall, WaitFor};

    #[test]
    fn discovery_hears_of_the_subscribers_and_the_account_each_when_it_is_due() {
        let (mut bench, mut handover) = (Bench::new(), Handover::default());
        let subscriber = bench.client(&[]);
        bench.clients[subscriber].change_session(|session| {
            session.apply_confirmation(Class::Subscribe(Channels::Plain), b"*2\r\n+s\r\n+c\r\n")
        });
        let (upstream, cx) = (&mut bench.upstream, &mut bench.cx);
        handover.begin(&bench.clients, upstream, None, cx);
        cx.count(|cost| cost.held = 2);
        cx.schedule.wait(subscriber, Stall::Link(WaitFor::OwnLink));
        handover.advance(&bench.pool, upstream, cx);
        assert_eq!(cx.schedule.next_event(), None);
        assert!(!handover.is_overdue(subscriber, Some(cx.now), cx.now));
        assert!(handover.is_overdue(subscriber, Some(cx.now), cx.now + STRAGGLERS));

        cx.schedule.stop_waiting(subscriber);
        handover.note_restored(subscriber, cx);
        handover.advance(&bench.pool, upstream, cx);
        let mut next = || cx.schedule.next_event();
        assert_eq!(next(), Some(Event::Signal(Signal::Resubscribed(1))));
        assert!(matches!(next(), Some(Event::Signal(Signal::Resumed(it))) if it.cost.held == 2));
    }
}
