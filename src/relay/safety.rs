//! Decides when a write is acknowledged, and what becomes of it if its master is lost.
//!
//! The reply to a write is withheld if it came well into a hold, when the replica may already have
//! been promoted; while the guard is armed; and while the lease has run out. It waits in the outbox,
//! with all that follow it, until the write is known to be safe or is declared in doubt.
//!
//! The reply to a read may be older than a write that another proxy has acknowledged on a new master.
//! Without a lease it stays in its link's input, so that the read can still be sent again.

pub(super) mod fate;
mod guard;
mod lease;
pub(super) mod refusal;

use std::time::Instant;

pub(super) use self::guard::{Confirmed, Guard};
use self::lease::Lease;
use super::client::{Client, Clients, Proof, Stage, WithheldReply};
use super::context::Context;
use super::key::{ClientKey, LinkKey};
use super::pool::{Flags, Link, Pool, Sent};
use super::schedule::KeyQueue;
use super::upstream::Upstream;
use crate::policy::InDoubt;
use crate::stats::CloseReason;
use crate::timing::GUARD_DEADLINE;
use crate::topology::Leases;

pub(super) struct Safety {
    lease: Lease,
    read_lease: Lease,
    /// The links whose input waits for a lease on reads.
    unleased: Vec<LinkKey>,
    guard: Guard,
    /// The clients that have had a reply withheld since this list was last gone through.
    withholding: KeyQueue<ClientKey>,
    /// When this master answered the last write that a client was told had succeeded.
    acknowledged_at: Option<Instant>,
}

impl Safety {
    pub fn new(read_only: bool, now: Instant) -> Self {
        Self {
            lease: Lease::new(!read_only, now),
            read_lease: Lease::new(!read_only, now),
            unleased: Vec::new(),
            guard: Guard::default(),
            withholding: KeyQueue::default(),
            acknowledged_at: None,
        }
    }

    #[inline]
    pub fn guard(&self) -> &Guard {
        &self.guard
    }

    #[inline]
    pub fn guard_mut(&mut self) -> &mut Guard {
        &mut self.guard
    }

    /// A client's write has been put on a link.
    #[inline]
    pub fn note_write(&mut self, client: &mut Client, link: &mut Link, cx: &mut Context) {
        client.writes_mut().handle_write(link.key());
        client.hold().note_write();
        if !self.guard.is_armed() {
            self.lease.renew_if_due(cx);
        } else if client.blocking().is_none() {
            // Nothing goes behind a blocked command: some servers lose track of their input there.
            link.confirmation_mut().set_due();
        }
    }

    /// A request has been put on a link. Asking now lets the lease come as soon as the reply.
    #[inline]
    pub fn note_request(&mut self, cx: &mut Context) {
        self.read_lease.renew_if_due(cx);
    }

    /// Returns whether what the link has just read must wait for a lease.
    #[inline]
    pub fn defers_input(&mut self, link: &mut Link, cx: &mut Context) -> bool {
        if self.read_lease.covers(cx.now) || !link.owes_read() {
            return false;
        }
        link.set_unleased_since(Some(cx.now), cx);
        self.unleased.push(link.key());
        self.read_lease.renew_if_due(cx);
        true
    }

    /// The links whose input may now be handled.
    pub fn take_leased_links(&mut self, pool: &mut Pool, cx: &mut Context) -> Vec<LinkKey> {
        let since = |key: LinkKey| pool.open(key)?.unleased_since();
        self.unleased.retain(|&key| since(key).is_some());
        let covered = |key: &mut LinkKey| since(*key).is_some_and(|at| self.read_lease.covers(at));
        let leased: Vec<_> = self.unleased.extract_if(.., covered).collect();
        (leased.iter()).for_each(|&key| pool[key].set_unleased_since(None, cx));
        if !self.unleased.is_empty() {
            self.read_lease.renew_if_due(cx);
        }
        leased
    }

    /// What a write that is answered on this link now lacks to be acknowledged.
    #[inline]
    pub fn missing_proof(&self, link: &Link, upstream: &Upstream, cx: &Context) -> Option<Proof> {
        if self.guard.covers(link) || upstream.is_late(cx) {
            Some(Proof::Survival)
        } else {
            (!self.lease.covers(cx.now)).then_some(Proof::Lease)
        }
    }

    #[inline]
    pub fn note_acknowledged(&mut self, answered_at: Instant) {
        self.acknowledged_at = self.acknowledged_at.max(Some(answered_at));
    }

    pub fn take_last_acknowledged(&mut self) -> Option<Instant> {
        self.acknowledged_at.take()
    }

    /// Call it before the reply to a write that took effect is appended to the outbox.
    pub fn ack_or_withhold(
        &mut self,
        client: &mut Client,
        link: &mut Link,
        sent: Sent,
        upstream: &Upstream,
        cx: &mut Context,
    ) {
        let pop = sent.blocks();
        // A pop that is withheld without cause may lose its element. One that was sent before any
        // promotion can have got no element that the next master still has.
        let sent_in_time = pop && self.lease.covers(link.used_at());
        let binding = |proof: &Proof| !(sent_in_time && *proof == Proof::Lease);
        let Some(proof) = self.missing_proof(link, upstream, cx).filter(binding) else {
            return self.note_acknowledged(cx.now);
        };
        client.outbox_mut().withhold(WithheldReply {
            answered_at: cx.now,
            link: link.key(),
            preface: sent.preface,
            pop,
            changes_session: sent.flags.contains(Flags::CHANGES_SESSION),
            proof,
        });
        self.withholding.push(client.key());
        cx.schedule.watch(client.key());
        match self.guard.covers(link) {
            true => self.guard.await_replicas(client, link, cx),
            false => self.lease.renew_if_due(cx),
        }
    }

    /// The clients that may have withheld replies.
    pub fn withholding(&self) -> Vec<ClientKey> {
        self.withholding.iter().collect()
    }

    /// Lets a client have the withheld replies that are safe.
    pub fn release(
        &mut self,
        client: &mut Client,
        safe: impl Fn(&WithheldReply) -> bool,
        cx: &mut Context,
    ) {
        let Some(answered_at) = client.outbox_mut().release(safe) else {
            return;
        };
        self.note_acknowledged(answered_at);
        let popped = client
            .exclusive()
            .is_some_and(|head| head.stage() == Stage::Withheld);
        if popped && client.outbox().withheld_pop().is_none() {
            client.complete_exclusive(1, cx);
        }
        cx.schedule.flush_client(client.key());
        cx.schedule.wake(client.key());
    }

    /// Set the topology that came with them first.
    pub fn handle_leases(
        &mut self,
        leases: Leases,
        clients: &mut Clients,
        upstream: &Upstream,
        cx: &mut Context,
    ) {
        self.lease.grant(leases.writes, upstream.is_open());
        self.read_lease.grant(leases.reads, upstream.is_open());
        self.release_leased(clients, upstream, cx);
    }

    /// Releases the replies that lack nothing but a lease, and have one.
    pub fn release_leased(&mut self, clients: &mut Clients, upstream: &Upstream, cx: &mut Context) {
        let (calm, lease) = (!self.guard.is_armed() && !upstream.is_late(cx), self.lease);
        let lacks_only_lease = |reply: &WithheldReply| calm || reply.proof == Proof::Lease;
        for _ in 0..self.withholding.len() {
            let Some(client) = self.withholding.pop().and_then(|key| clients.get_mut(key)) else {
                continue;
            };
            self.release(
                client,
                |reply| lacks_only_lease(reply) && lease.covers(reply.answered_at),
                cx,
            );
            if client.outbox().withheld().any(lacks_only_lease) {
                self.lease.renew_if_due(cx);
            }
            if client.outbox().has_withheld() {
                self.withholding.push(client.key());
            }
        }
    }

    /// Whether it is time to give up on a withheld write.
    pub fn is_overdue(
        &self,
        upstream: &Upstream,
        now: Instant,
    ) -> impl Fn(&WithheldReply) -> bool + use<> {
        let (armed_at, timeout) = (self.guard.armed_at(), upstream.topology().hold_timeout);
        move |reply| match armed_at {
            Some(armed_at) if !reply.pop => now >= reply.answered_at.max(armed_at) + GUARD_DEADLINE,
            _ => now >= reply.answered_at + timeout,
        }
    }
}

/// Replaces withheld replies with INDOUBT, or withdraws a pop's so that it is reissued.
pub(super) fn fail_withheld(
    key: ClientKey,
    lost: impl Fn(&WithheldReply) -> bool,
    in_doubt: InDoubt,
    clients: &mut Clients,
    pool: &mut Pool,
    cx: &mut Context,
) {
    let Some(client) = clients
        .get_mut(key)
        .filter(|client| client.outbox().withheld().any(&lost))
    else {
        return;
    };
    let doubted = client
        .outbox()
        .withheld()
        .filter(|reply| lost(reply) && !reply.pop)
        .count() as u64;
    cx.count(|cost| cost.in_doubt = doubted);
    if client.outbox().is_arriving(&lost) || (doubted > 0 && in_doubt == InDoubt::Close) {
        return client.close(CloseReason::InDoubt, cx);
    }
    if client
        .outbox()
        .withheld()
        .any(|reply| lost(reply) && reply.changes_session)
    {
        return client.close(CloseReason::StateLost, cx);
    }
    if client.outbox_mut().withdraw(&lost).pop {
        client.set_stage(Stage::Unsent);
        cx.count(|cost| cost.resent = 1);
    }
    if doubted > 0 {
        if let Some(busy) = client.route().busy() {
            fate::unsend(&mut pool[busy], clients, cx);
        }
        clients[key].hold().end();
        clients[key].poison(false);
    }
    cx.schedule.flush_client(key);
    cx.schedule.wake(key);
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::relay::errors::IN_DOUBT;
    use crate::relay::fixture::{Bench, topology};
    use crate::timing::LATE;
    use crate::topology::{Gate, Topology};

    /// Has a new client's write answered, with a second one still in its inbox.
    fn answer_write(bench: &mut Bench, safety: &mut Safety) -> ClientKey {
        let key = bench.client(&["INCR n"]);
        let (link, sent) = (bench.own_link(key), bench.plan(key).sent(key));
        let Bench {
            clients,
            pool,
            upstream,
            cx,
            ..
        } = bench;
        safety.ack_or_withhold(&mut clients[key], &mut pool[link], sent, upstream, cx);
        clients[key].push_reply(b":1\r\n", cx);
        clients[key].outbox_mut().end_frame();
        key
    }

    #[test]
    fn a_write_without_a_lease_is_acknowledged_by_the_next() {
        let bench = &mut Bench::new();
        let mut safety = Safety::new(false, bench.cx.now);
        bench.cx.now += Duration::from_millis(1);
        let key = answer_write(bench, &mut safety);
        assert_eq!(bench.clients[key].outbox().sendable(), b"");
        safety.handle_leases(
            Leases::at(bench.cx.now),
            &mut bench.clients,
            &bench.upstream,
            &mut bench.cx,
        );
        assert_eq!(bench.clients[key].outbox().sendable(), b":1\r\n");
        assert_eq!(safety.take_last_acknowledged(), Some(bench.cx.now));
    }

    #[test]
    fn no_lease_frees_a_write_that_was_answered_late_and_giving_up_poisons_its_followers() {
        let bench = &mut Bench::new();
        let mut safety = Safety::new(false, bench.cx.now);
        let gate = Gate::ReadsOnly {
            since: bench.cx.now,
        };
        bench
            .upstream
            .set_topology(Arc::new(Topology { gate, ..topology() }));
        bench.cx.now += LATE;
        let key = answer_write(bench, &mut safety);
        let Bench {
            clients,
            pool,
            upstream,
            cx,
            ..
        } = bench;
        safety.handle_leases(Leases::at(cx.now), clients, upstream, cx);
        assert_eq!(clients[key].outbox().sendable(), b"");
        fail_withheld(key, |_| true, InDoubt::Error, clients, pool, cx);
        assert_eq!(clients[key].outbox().sendable(), IN_DOUBT);
        assert!(clients[key].inbox().is_poisoned());
    }
}
