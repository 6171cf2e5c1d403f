//! The split-brain guard: while it is armed, a write is acknowledged once the replicas have it.
//!
//! One WAIT follows each batch of writes on a link, and the next batch is written only after its
//! reply. So the requests behind a WAIT that fails were never sent, and can still be held.

use std::collections::BTreeSet;
use std::time::Instant;

use crate::relay::Event;
use crate::relay::client::Client;
use crate::relay::context::Context;
use crate::relay::feature::wait::FENCE;
use crate::relay::key::LinkKey;
use crate::relay::pool::{Link, Service, Use};
use crate::resp::error::ServerError;
use crate::resp::{reply, write};
use crate::timing::{GUARD_OVERDUE, GUARD_WAIT};
use crate::topology;

/// Returns at once, and needs the same right as any WAIT.
const NO_WAIT: &[u8] = b"*3\r\n$4\r\nWAIT\r\n$1\r\n0\r\n$1\r\n0\r\n";
/// Is replicated, changes nothing, and unlike PUBLISH reaches no subscriber of a pattern.
const MARK: &[u8] = b"*3\r\n$8\r\nSPUBLISH\r\n$19\r\n__masterline__:wait\r\n$0\r\n\r\n";

#[derive(Debug, Default)]
pub(in crate::relay) struct Guard {
    armed: Option<Armed>,
    /// The links whose WAIT is overdue or has failed. Writes are held while there are any.
    stuck: BTreeSet<LinkKey>,
    warned: bool,
}

#[derive(Debug)]
struct Armed {
    since: Instant,
    terms: topology::Guard,
    wait: Vec<u8>,
}

/// What the reply to a link's WAIT means for the writes before it.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::relay) enum Confirmed {
    Yes,
    /// Nothing is decided: the guard is disarmed, or the link asks again.
    Pending,
    /// An ACL refuses WAIT. With `strict` they are in doubt, and otherwise await the failover.
    Forbidden {
        strict: bool,
    },
    No,
}

impl Guard {
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.armed.is_some()
    }

    pub fn armed_at(&self) -> Option<Instant> {
        self.armed.as_ref().map(|armed| armed.since)
    }

    #[inline]
    pub fn covers(&self, link: &Link) -> bool {
        self.is_armed() && !link.confirmation().is_forbidden()
    }

    /// Whether a write must not be sent on this link, because it could not be confirmed.
    #[inline]
    pub fn forbids_writes(&self, link: &Link) -> bool {
        link.confirmation().is_forbidden() && self.is_strict()
    }

    pub fn is_stuck(&self) -> bool {
        !self.stuck.is_empty()
    }

    pub fn set_terms(&mut self, terms: Option<topology::Guard>, now: Instant) {
        let since = self.armed_at().unwrap_or(now);
        self.armed = terms.map(|terms| {
            let (replicas, timeout) = (
                terms.replicas.to_string(),
                GUARD_WAIT.as_millis().to_string(),
            );
            Armed {
                since,
                terms,
                wait: write::request(&["WAIT", &replicas, &timeout]),
            }
        });
        if terms.is_none() {
            self.stuck.clear();
        }
    }

    /// Has the link's next WAIT release this client's withheld replies.
    pub fn await_replicas(&self, client: &Client, link: &mut Link, cx: &mut Context) {
        if link.is_half_closed() {
            // Nothing more can be sent on it. A pop is confirmed on the next link.
            return;
        }
        if client.outbox().withheld_pop().is_some() {
            // A pop that was served after blocking leaves its connection's offset behind it.
            link.send_unheeded(FENCE, cx);
        }
        link.confirmation_mut().add(client.key());
        if !link.log().has_barrier() {
            link.confirmation_mut().set_due();
            cx.schedule.flush_link(link.key());
        }
    }

    /// Ends a batch of writes with a WAIT, just before it is written.
    #[inline]
    pub fn seal(&self, link: &mut Link, cx: &mut Context) {
        if link.log().has_barrier() || !link.confirmation_mut().take_due() {
            return;
        }
        let over = link.is_closed() || link.phase().is_left_behind();
        let usable = self.covers(link) && !(over || link.is_tunnel() || link.is_half_closed());
        if let Some(armed) = self.armed.as_ref().filter(|_| usable) {
            if link.owner().is_some() {
                // Up to Redis 7.0 any command lifts the offset, also for a user who may not publish.
                link.send_unheeded(NO_WAIT, cx);
            }
            // A write that changed nothing may have seen one that no replica has yet.
            if !link.confirmation().counts_every_command() && link.usage() != Use::GuardProbe {
                link.send_unheeded(MARK, cx);
            }
            link.confirmation_mut().set_asked(armed.terms.replicas);
            link.send_internal(Service::Confirm, &armed.wait, cx);
        }
    }

    /// `late` says that a promotion may have come.
    pub fn handle_wait(
        &mut self,
        link: &mut Link,
        answer: &[u8],
        late: bool,
        cx: &mut Context,
    ) -> Confirmed {
        cx.schedule.flush_link(link.key());
        if link.usage() != Use::GuardProbe {
            self.stuck.remove(&link.key());
        }
        let Some(terms) = self.armed.as_ref().map(|armed| armed.terms) else {
            link.confirmation_mut().drain().for_each(drop);
            return Confirmed::Pending;
        };
        let count = reply::integer(answer).unwrap_or(0);
        if is_forbidden(answer) {
            self.handle_may_wait(link, answer, cx);
            match terms.strict || late {
                true => Confirmed::Forbidden {
                    strict: terms.strict,
                },
                false => Confirmed::Yes,
            }
        } else if count >= terms.replicas.into() {
            Confirmed::Yes
        } else if !link.confirmation().is_awaited() {
            Confirmed::Pending
        } else if count >= link.confirmation().asked().into() {
            // A replica has joined since, and must have the writes too.
            link.confirmation_mut().set_due();
            Confirmed::Pending
        } else {
            Confirmed::No
        }
    }

    /// Returns whether the link is stuck, and keeps a probe asking.
    pub fn watch(&mut self, link: &mut Link, cx: &mut Context) -> bool {
        let probe = link.usage() == Use::GuardProbe;
        let overdue = link
            .log()
            .head()
            .is_some_and(|head| head.service() == Some(Service::Confirm))
            && !link.is_paused()
            && link.confirmation().is_awaited()
            && cx.has_passed(link.active_at(), GUARD_OVERDUE);
        if !(self.is_armed() && (probe || overdue)) || link.is_closed() {
            self.stuck.remove(&link.key());
            return false;
        }
        self.stuck.insert(link.key());
        if probe && !link.log().has_barrier() && cx.has_passed(link.used_at(), GUARD_OVERDUE) {
            link.confirmation_mut().set_due();
            link.mark_used(cx.now);
            cx.schedule.flush_link(link.key());
        }
        true
    }

    /// Where no write may go unconfirmed, finds out before the first whether WAIT is allowed.
    pub fn check_wait(&self, link: &mut Link, cx: &mut Context) {
        if self.is_strict() || (self.is_armed() && link.confirmation().is_forbidden()) {
            link.send_internal(Service::MayWait, NO_WAIT, cx);
        }
    }

    pub fn handle_may_wait(&mut self, link: &mut Link, answer: &[u8], cx: &mut Context) {
        link.confirmation_mut().set_forbidden(is_forbidden(answer));
        if is_forbidden(answer) {
            cx.stats.waits_refused += 1;
            if !std::mem::replace(&mut self.warned, true) {
                cx.schedule.emit(Event::WaitRefused);
            }
        }
    }

    fn is_strict(&self) -> bool {
        self.armed.as_ref().is_some_and(|armed| armed.terms.strict)
    }
}

fn is_forbidden(answer: &[u8]) -> bool {
    ServerError::classify(answer).is_some_and(ServerError::is_forbidden)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    #[test]
    fn only_the_count_that_the_topology_asks_for_now_confirms() {
        for (answer, replicas, strict, confirmed) in [
            (":2\r\n", 2, true, Confirmed::Yes),
            (":1\r\n", 2, true, Confirmed::No),
            (":2\r\n", 3, true, Confirmed::Pending),
            (
                "-NOPERM no\r\n",
                2,
                true,
                Confirmed::Forbidden { strict: true },
            ),
            ("-NOPERM no\r\n", 2, false, Confirmed::Yes),
        ] {
            let (mut bench, mut guard) = (Bench::new(), Guard::default());
            let client = bench.client(&[]);
            let own = bench.own_link(client);
            let (link, cx) = (&mut bench.pool[own], &mut bench.cx);
            guard.set_terms(
                Some(topology::Guard {
                    replicas: 2,
                    strict,
                }),
                cx.now,
            );
            guard.await_replicas(&bench.clients[client], link, cx);
            guard.seal(link, cx);
            assert!(link.output().ends_with(&write::words("WAIT 2 1000")));
            guard.set_terms(Some(topology::Guard { replicas, strict }), cx.now);
            assert_eq!(
                guard.handle_wait(link, answer.as_bytes(), false, cx),
                confirmed,
                "{answer}"
            );
        }
    }
}
