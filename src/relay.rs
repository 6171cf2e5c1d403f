//! One worker's decisions for one listener: bytes and events in, bytes and orders out.
//!
//! The relay touches no socket and reads no clock. [`crate::pump`] tells it what happened
//! (`handle_*`), calls [`Relay::advance`], and carries out what it then finds (`poll_*`).
//!
//! The state is owned by parts, which have private fields and never see the relay. Only this file
//! and those in `flow` act on several parts at once. A part that ends something marks it and
//! queues a teardown, which is run before the next request or reply is looked at.

mod backpressure;
mod budget;
mod client;
mod context;
mod errors;
mod feature;
#[cfg(test)]
mod fixture;
mod flow {
    mod control;
    mod link;
    mod reply;
    mod request;
    mod switch;
    mod teardown;
}
mod handshake;
mod invariants;
mod key;
mod link_health;
mod login;
mod plan;
mod pool;
mod routing;
mod safety;
mod schedule;
mod shared;
mod shutdown;
mod sweeps;
mod upstream;

use std::sync::Arc;
use std::time::Instant;

use bytes::buf::Limit;

pub use self::budget::ProcessMemory;
use self::budget::{Budget, Charge};
use self::client::{Client, Clients, Life};
use self::context::Context;
use self::feature::{Admission, ClientIds, Cursors, ScriptLoader, Scripts, read_only};
pub use self::key::{ClientKey, LinkKey};
use self::plan::Planner;
use self::pool::{Loss, Phase, Pool};
use self::safety::Safety;
use self::schedule::Stall;
pub use self::shared::Shared;
use self::shutdown::Shutdown;
use self::sweeps::Sweeps;
use self::upstream::{Handover, ReplyLimit, Upstream, Withdrawal};
use crate::address::Address;
use crate::descriptors::Descriptor;
use crate::policy::Policy;
use crate::stats::{CloseReason, Stats};
use crate::topology::{Signal, Topology};

pub struct Relay {
    cx: Context,
    policy: Policy,
    shared: Arc<Shared>,
    clients: Clients,
    pool: Pool,
    planner: Planner,
    upstream: Upstream,
    handover: Handover,
    withdrawal: Withdrawal,
    reply_limit: ReplyLimit,
    safety: Safety,
    budget: Budget,
    admission: Admission,
    ids: ClientIds,
    cursors: Cursors,
    scripts: Scripts,
    loader: ScriptLoader,
    shutdown: Shutdown,
    sweeps: Sweeps,
    /// When to time a request next.
    next_sample: Instant,
}

/// What the pump's transport must pass on.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    Signal(Signal),
    /// Every worker of this listener must call [`Relay::handle_mail`].
    Mail,
    /// A node answered a link's handshake with this error.
    HandshakeRefused(String),
    /// An ACL keeps the split-brain guard from working.
    WaitRefused,
    /// A burst is over, and the allocator has its memory.
    MemoryFreed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClientOrder {
    Read,
    /// Leave its requests in the socket, until it is polled again.
    Pause,
    /// Drop the socket and call [`Relay::handle_client_gone`].
    Close(CloseReason),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LinkOrder {
    /// Write its output. With `shut`, shut the sending side after that.
    Serve { read: bool, shut: bool },
    /// Drop the socket and call [`Relay::handle_link_gone`].
    Close,
}

impl Relay {
    pub fn new(
        policy: Policy,
        topology: Arc<Topology>,
        shared: Arc<Shared>,
        seed: u64,
        now: Instant,
    ) -> Self {
        let mut cx = Context::new(seed, now);
        let upstream = Upstream::new(topology, policy.read_only, now);
        let mut relay = Self {
            clients: Clients::with_key(),
            pool: Pool::new(Arc::clone(shared.descriptors())),
            planner: Planner::default(),
            handover: Handover::default(),
            withdrawal: Withdrawal::default(),
            reply_limit: ReplyLimit::new(),
            safety: Safety::new(policy.read_only, now),
            budget: Budget::new(Arc::clone(&shared), &policy.limits, &mut cx),
            admission: Admission::default(),
            ids: ClientIds::new(Arc::clone(&shared)),
            cursors: Cursors::new(Arc::clone(&shared), policy.read_only, upstream.generation()),
            scripts: Scripts::new(Arc::clone(&shared)),
            loader: ScriptLoader::new(Arc::clone(&shared)),
            shutdown: Shutdown::default(),
            sweeps: Sweeps::new(now),
            next_sample: now,
            upstream,
            cx,
            policy,
            shared,
        };
        relay.follow_guard();
        relay.pool.set_room(relay.topology().room, &mut relay.cx);
        relay
    }

    /// A listener stays read-only, or not, for life.
    pub fn set_policy(&mut self, policy: Policy) {
        self.budget.set_limits(&policy.limits, &mut self.cx);
        self.policy = policy;
    }

    pub fn topology(&self) -> &Arc<Topology> {
        self.upstream.topology()
    }

    /// When the next turn is due if nothing else happens.
    #[inline]
    pub fn alarm(&self) -> Instant {
        let others = [
            self.cx.schedule.waiters().alarm(),
            self.cx.schedule.chores().due(),
            self.upstream.outage().redial_at(),
        ];
        others
            .into_iter()
            .flatten()
            .fold(self.sweeps.due(), Instant::min)
    }

    /// Answers what has been received, and closes each client once it is idle.
    pub fn drain(&mut self) {
        self.shutdown.drain(self.cx.now);
        self.clients
            .keys()
            .for_each(|key| self.cx.schedule.wake(key));
    }

    /// Connected clients.
    pub fn client_count(&self) -> usize {
        self.cx.stats.gauges.clients
    }

    /// This worker's share of the room for more clients.
    pub fn vacancies(&self) -> usize {
        self.policy
            .limits
            .clients
            .saturating_sub(self.shared.clients())
            / self.shared.workers()
    }

    /// Counts a connection that ended before it became a client.
    pub fn handle_turned_away(&mut self, reason: CloseReason) {
        self.cx.stats.accepted += 1;
        self.cx.stats.closed[reason as usize] += 1;
        self.sweeps.note_activity();
    }

    /// The counts, each time they are due to be flushed.
    pub fn poll_stats(&mut self) -> Option<&mut Stats> {
        self.sweeps.take_stats_due().then_some(&mut self.cx.stats)
    }

    /// Panics if the relay's state contradicts itself. It takes time in proportion to that state.
    pub fn check_invariants(&self) {
        invariants::check(self);
    }

    /// Must follow every read from a link, so that no reply seems older than it is.
    #[inline]
    pub(crate) fn set_now(&mut self, now: Instant) {
        self.cx.now = now;
    }

    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        self.cx.schedule.has_work() || self.pool.has_dials()
    }

    #[inline]
    pub(crate) fn poll_event(&mut self) -> Option<Event> {
        self.cx.schedule.next_event()
    }

    /// `local` says that the client is on this host. Without a descriptor it is refused.
    pub(crate) fn handle_accept(
        &mut self,
        local: bool,
        descriptor: Option<Descriptor>,
    ) -> ClientKey {
        let full = self.shared.add_client() >= self.policy.limits.clients || descriptor.is_none();
        let (profile, standing) = (self.pool.add_client(), self.admission.enrol(local));
        let key = self
            .clients
            .insert_with_key(|key| Client::new(key, profile, standing, descriptor));
        self.cx.stats.accepted += 1;
        self.cx.stats.gauges.clients += 1;
        self.sweeps.note_activity();
        if full {
            self.clients[key].refuse(CloseReason::ClientLimit, errors::MAX_CLIENTS, &mut self.cx);
        } else if self.policy.read_only {
            read_only::place(&mut self.clients[key], &mut self.pool, &self.upstream);
        }
        if self.shutdown.is_draining() {
            self.cx.schedule.wake(key);
        }
        self.settle();
        key
    }

    /// Where to read a client's bytes to. Call [`Relay::handle_client_read`] next, even if none came.
    #[inline]
    pub(crate) fn client_input(&mut self, key: ClientKey) -> Limit<&mut Vec<u8>> {
        self.clients[key].input(&mut self.cx)
    }

    #[inline(always)]
    pub(crate) fn handle_client_read(&mut self, key: ClientKey, length: usize) {
        let client = &mut self.clients[key];
        self.cx.stats.bytes_from_clients += length as u64;
        self.sweeps.note_activity();
        client.handle_read(length);
        self.budget.note_read(client, length, &mut self.cx);
        match client.stall() {
            Stall::Input if length > 0 && !client.is_closed() => self.dispatch(key, None),
            stall => self.after_dispatch(key, stall),
        }
        self.settle();
    }

    /// The client will send no more. It may still be reading.
    pub(crate) fn handle_client_eof(&mut self, key: ClientKey) {
        self.clients[key].handle_half_close();
        self.dispatch(key, None);
        self.settle();
    }

    pub(crate) fn handle_client_error(&mut self, key: ClientKey) {
        let client = &mut self.clients[key];
        if client.stall().is_held() {
            client.abandon(&mut self.cx);
        }
        client.evict(CloseReason::Left, &mut self.cx);
        self.settle();
    }

    /// The client has more to send, and was left unread on the relay's order.
    pub(crate) fn handle_client_paused(&mut self, key: ClientKey) {
        if self.budget.throttles(&self.clients[key]) {
            self.budget.enqueue(key, &mut self.cx);
        }
    }

    /// The next client with new output or a new order. It may be gone.
    #[inline]
    pub(crate) fn poll_client(&mut self) -> Option<ClientKey> {
        self.cx.schedule.next_client()
    }

    #[inline]
    pub(crate) fn client_output(&self, key: ClientKey) -> &[u8] {
        self.clients[key].outbox().sendable()
    }

    /// The socket took this much of the output, which may be none. If it is `full`, that says how much
    /// it buffers in this process. Call it for every client that was polled.
    #[inline(always)]
    pub(crate) fn handle_client_wrote(
        &mut self,
        key: ClientKey,
        length: usize,
        full: Option<usize>,
    ) {
        let (client, cx) = (&mut self.clients[key], &mut self.cx);
        let was_jammed = client.outbox().is_jammed();
        client
            .outbox_mut()
            .handle_sent(length, full, cx.now, &mut cx.buffers);
        cx.stats.bytes_to_clients += length as u64;
        if was_jammed && (length > 0 || full.is_none()) {
            self.sweeps.note_activity();
            self.resume_links_of(key);
            if full.is_none() {
                // The client may have kept its own link only while it was behind.
                self.cx.schedule.wake(key);
            }
        }
        // Most clients have had all of their replies by now, and held nothing before.
        let client = &self.clients[key];
        if full.is_some() || client.outbox().len() > 0 || client.charge() != Charge::default() {
            self.recharge(key);
        }
        self.settle();
    }

    #[inline(always)]
    pub(crate) fn client_order(&self, key: ClientKey) -> ClientOrder {
        let client = &self.clients[key];
        match client.life() {
            Life::Closing(reason) if client.outbox().len() == 0 => ClientOrder::Close(reason),
            _ if backpressure::pauses_client(client, &self.pool)
                || self.budget.throttles(client) =>
            {
                ClientOrder::Pause
            }
            _ => ClientOrder::Read,
        }
    }

    pub(crate) fn handle_client_gone(&mut self, key: ClientKey) {
        self.clients[key].handle_gone(&mut self.cx);
        self.cx.stats.gauges.clients -= 1;
        self.shared.remove_client();
        self.sweeps.note_activity();
        self.forget_if_done(key);
    }

    /// The next link to connect. Report the outcome to [`Relay::handle_dialled`].
    #[inline]
    pub(crate) fn poll_dial(&mut self) -> Option<(LinkKey, Address)> {
        let dial = self.pool.poll_dial(&mut self.cx);
        self.run_teardown();
        dial
    }

    /// Returns whether the connection is still wanted.
    pub(crate) fn handle_dialled(&mut self, key: LinkKey, connected: bool) -> bool {
        if self
            .pool
            .open(key)
            .is_none_or(|link| *link.phase() != Phase::Dialling)
        {
            return false;
        }
        if connected {
            self.begin_handshake(key);
        } else {
            // The node may come back without its scripts.
            self.loader.mark_stale(&mut self.cx);
            self.handle_link_error(key);
        }
        connected
    }

    /// The next link with new output or a new order. Its batch of writes ends here.
    #[inline]
    pub(crate) fn poll_link(&mut self) -> Option<LinkKey> {
        loop {
            let key = self.cx.schedule.next_link()?;
            if let Some(link) = self.pool.get_mut(key) {
                self.safety.guard().seal(link, &mut self.cx);
                return Some(key);
            }
        }
    }

    #[inline]
    pub(crate) fn link_order(&self, key: LinkKey) -> LinkOrder {
        let link = &self.pool[key];
        match link.is_closed() {
            true => LinkOrder::Close,
            false => LinkOrder::Serve {
                read: link.is_heeded(),
                shut: link.is_half_closed() && link.log().unwritten() == 0,
            },
        }
    }

    #[inline]
    pub(crate) fn link_output(&self, key: LinkKey) -> &[u8] {
        self.pool[key].output()
    }

    /// Whether the link's output is kept until the replies that it owes have come.
    #[inline]
    pub(crate) fn link_gathers(&self, key: LinkKey) -> bool {
        self.pool[key].is_gathering()
    }

    #[inline]
    pub(crate) fn link_has_owner(&self, key: LinkKey) -> bool {
        self.pool[key].owner().is_some()
    }

    #[inline]
    pub(crate) fn handle_link_wrote(&mut self, key: LinkKey, length: usize) {
        let link = &mut self.pool[key];
        link.handle_written(length, &mut self.cx);
        let Some(owner) = link.owner().filter(|_| length > 0) else {
            return;
        };
        let owner = &self.clients[owner];
        if owner.blocking().is_some() {
            link.mark_used(self.cx.now);
        }
        if (owner.stall() == Stall::Reply && !owner.is_head_taken()) || link.is_tunnel() {
            self.cx.schedule.wake(owner.key());
        }
    }

    /// Where to read a link's bytes to. Call [`Relay::handle_link_read`] next, even if none came.
    #[inline]
    pub(crate) fn link_input(&mut self, key: LinkKey) -> Limit<&mut Vec<u8>> {
        self.pool[key].input(&mut self.cx)
    }

    /// The link's socket failed, or the server closed it.
    pub(crate) fn handle_link_error(&mut self, key: LinkKey) {
        let left_behind = self.pool[key].phase().is_left_behind();
        let loss = if left_behind {
            Loss::Switched
        } else {
            Loss::Broken
        };
        self.pool.close(key, loss, &mut self.cx);
        self.settle();
    }

    pub(crate) fn handle_link_gone(&mut self, key: LinkKey) {
        self.pool.remove(key, &mut self.cx);
        self.sweeps.note_activity();
    }

    /// Ends every call that may have closed something or taken memory.
    #[inline]
    fn settle(&mut self) {
        self.run_teardown();
        if self.budget.is_exceeded() {
            self.shed_memory();
        }
    }

    #[inline]
    fn recharge(&mut self, key: ClientKey) {
        let client = &mut self.clients[key];
        self.budget
            .charge(client, Charge::of(client, &self.pool), &mut self.cx);
    }

    #[inline]
    fn owes_login(&self, key: ClientKey) -> bool {
        self.pool.profile_of(&self.clients[key]).owes_login()
    }
}
