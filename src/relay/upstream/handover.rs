//! The first moments of a new master: subscribers that have yet to follow, and the account of the
//! pause that discovery is owed.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::Upstream;
use crate::relay::Event;
use crate::relay::context::Context;
use crate::relay::key::ClientKey;
use crate::relay::schedule::WaitFor;
use crate::timing::{RESUBSCRIBE, STRAGGLERS};
use crate::topology::{Cost, Pause, Signal};

#[derive(Debug, Default)]
pub(in crate::relay) struct Handover {
    /// When this master took over from another.
    began: Option<Instant>,
    /// The account of the switch, until writes flow again.
    pause: Option<Pause>,
    /// Subscribers that are not on the new master yet.
    restoring: BTreeSet<ClientKey>,
}

impl Handover {
    pub fn begin(subscribers: BTreeSet<ClientKey>, now: Instant) -> Self {
        Self {
            began: Some(now),
            pause: None,
            restoring: subscribers,
        }
    }

    /// `last_acknowledged` is when the former master answered the last write that succeeded.
    pub fn open_account(
        &mut self,
        upstream: &Upstream,
        last_acknowledged: Option<Instant>,
        now: Instant,
    ) {
        self.pause = Some(Pause {
            generation: upstream.generation(),
            stalled_since: upstream.outage().stalled_since(),
            resumed_at: now,
            last_acknowledged,
            cost: Cost::default(),
        });
    }

    pub fn is_younger_than(&self, span: Duration, now: Instant) -> bool {
        self.began.is_some_and(|began| now < began + span)
    }

    /// Until when a PUBLISH must wait for subscribers to follow the switch, if it still must.
    #[inline]
    pub fn publishers_wait_until(&self, now: Instant) -> Option<Instant> {
        let span = if self.restoring.is_empty() {
            RESUBSCRIBE
        } else {
            STRAGGLERS
        };
        Some(self.began? + span).filter(|until| now < *until)
    }

    /// The client is on the new master, or has gone.
    pub fn note_restored(&mut self, client: ClientKey, cx: &mut Context) {
        if self.restoring.remove(&client) && self.restoring.is_empty() {
            cx.schedule.wake_waiting(WaitFor::Subscribers);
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

    /// Tells discovery about the switch, once the requests that it held have been sent.
    #[inline]
    pub fn report_if_resumed(&mut self, upstream: &mut Upstream, cx: &mut Context) {
        if self.pause.is_some()
            && upstream.is_open()
            && !upstream.outage().is_unreachable()
            && !(cx.schedule.waiters().any_for_link() && self.is_younger_than(STRAGGLERS, cx.now))
        {
            self.report(upstream, cx);
        }
    }

    pub fn report(&mut self, upstream: &mut Upstream, cx: &mut Context) {
        if let Some(pause) = self.pause.take() {
            upstream.outage_mut().end_stall();
            let pause = Pause {
                resumed_at: cx.now,
                cost: cx.take_outage_cost(),
                ..pause
            };
            cx.schedule.emit(Event::Signal(Signal::Resumed(pause)));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::{Bench, client_keys};
    use crate::relay::schedule::Stall;

    #[test]
    fn publishers_wait_for_subscribers_and_the_account_for_links() {
        let (
            Bench {
                mut upstream,
                mut cx,
                ..
            },
            [subscriber],
        ) = (Bench::new(), client_keys());
        let mut handover = Handover::begin([subscriber].into(), cx.now);
        handover.open_account(&upstream, None, cx.now);
        cx.count(|cost| cost.held = 2);
        cx.schedule.wait(subscriber, Stall::Link(WaitFor::OwnLink));
        handover.report_if_resumed(&mut upstream, &mut cx);
        assert_eq!(cx.schedule.next_event(), None);
        assert_eq!(
            handover.publishers_wait_until(cx.now),
            Some(cx.now + STRAGGLERS)
        );

        cx.schedule.stop_waiting(subscriber);
        handover.note_restored(subscriber, &mut cx);
        handover.report_if_resumed(&mut upstream, &mut cx);
        let event = cx.schedule.next_event();
        assert!(
            matches!(event, Some(Event::Signal(Signal::Resumed(pause))) if pause.cost.held == 2)
        );
        assert_eq!(handover.publishers_wait_until(cx.now + RESUBSCRIBE), None);
    }
}
