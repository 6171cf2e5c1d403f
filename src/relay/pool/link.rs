//! One connection to Redis. Only the pool changes its [`Phase`], its [`Use`] and its profile.
//!
//! Whatever puts bytes in the log also asks for the link to be written, and counts the request as
//! its client's, so neither can be forgotten.

mod batch;
mod confirmation;
mod entry;
mod framer;
mod log;
mod ownership;

use std::time::{Duration, Instant};

use bytes::BufMut;
use bytes::buf::Limit;

use self::batch::Batch;
use self::confirmation::Confirmation;
pub(in crate::relay) use self::entry::{Aux, Entry, Flags, Mode, Origin, Sent, Service};
use self::framer::Framer;
pub(in crate::relay) use self::framer::{Frame, Stream, is_push};
use self::log::Log;
pub(in crate::relay) use self::log::{Reach, Recall, Recalled, Run};
pub(in crate::relay) use self::ownership::{Lane, Owned, Phase, Replay, Use};
use crate::buffer::{Buffer, LARGE, READ};
use crate::descriptors::Descriptor;
use crate::relay::client::{Client, Clients, Stage};
use crate::relay::context::Context;
use crate::relay::key::{ClientKey, LinkKey, ProfileKey};
use crate::relay::upstream::Node;
use crate::session::Session;

/// A link that has owed a reply for this long takes no more requests from other clients.
pub(in crate::relay) const STALLED: Duration = Duration::from_millis(250);

#[derive(Debug)]
pub(in crate::relay) struct Link {
    key: LinkKey,
    place: Place,
    node: Node,
    /// The server's id for this connection.
    server_id: i64,
    log: Log,
    input: Buffer,
    framer: Framer,
    batch: Batch,
    confirmation: Confirmation,
    reading: Reading,
    /// When its input was read, if that waits for a lease.
    unleased_since: Option<Instant>,
    /// When the server first answered.
    accepted_at: Option<Instant>,
    /// When it last answered, or began to owe an answer.
    active_at: Instant,
    /// When it last carried a client's request.
    used_at: Instant,
    /// The link carries state that another client must not inherit.
    has_session_state: bool,
    /// The link shows some client's library.
    has_library: bool,
    descriptor: Option<Descriptor>,
}

/// All that decides in which of the pool's lists a link stands.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub profile: ProfileKey,
    pub usage: Use,
    pub phase: Phase,
    /// Orders the spare links, newest last.
    pub stamp: u64,
}

#[derive(Clone, Copy, Debug)]
enum Reading {
    Steadily,
    /// The link is not read, because a client is not reading.
    Paused,
    ResumedAt(Instant),
}

impl Link {
    pub(super) fn new(
        key: LinkKey,
        place: Place,
        node: Node,
        descriptor: Descriptor,
        now: Instant,
    ) -> Self {
        Self {
            key,
            place,
            node,
            server_id: 0,
            log: Log::default(),
            input: Buffer::default(),
            framer: Framer::default(),
            batch: Batch::default(),
            confirmation: Confirmation::default(),
            reading: Reading::Steadily,
            unleased_since: None,
            accepted_at: None,
            active_at: now,
            used_at: now,
            has_session_state: false,
            has_library: false,
            descriptor: Some(descriptor),
        }
    }

    pub(super) fn place(&self) -> &Place {
        &self.place
    }

    pub(super) fn place_mut(&mut self) -> &mut Place {
        &mut self.place
    }

    /// A pause for one owner says nothing about the next.
    pub(super) fn forget_pause(&mut self) {
        if !self.is_paused() {
            self.reading = Reading::Steadily;
        }
    }

    pub(super) fn take_descriptor(&mut self) -> Option<Descriptor> {
        self.descriptor.take()
    }

    /// Whether it takes one of the present master's slots, or is about to.
    pub(super) fn takes_slot(&self) -> bool {
        use Phase::{Dialling, Handshake, Ready, Retiring};
        self.node.is_master && matches!(self.place.phase, Dialling | Handshake | Ready | Retiring)
    }

    pub(super) fn was_accepted_before(&self, time: Instant) -> bool {
        self.accepted_at.is_some_and(|accepted| accepted < time)
    }

    pub(super) fn note_accepted(&mut self, now: Instant) {
        self.accepted_at.get_or_insert(now);
    }

    pub(super) fn discard(mut self, cx: &mut Context) {
        self.input.discard(&mut cx.buffers);
        self.log.discard(&mut cx.buffers);
    }

    #[inline]
    pub fn key(&self) -> LinkKey {
        self.key
    }

    #[inline]
    pub fn profile(&self) -> ProfileKey {
        self.place.profile
    }

    #[inline]
    pub fn usage(&self) -> Use {
        self.place.usage
    }

    #[inline]
    pub fn phase(&self) -> &Phase {
        &self.place.phase
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        matches!(self.place.phase, Phase::Ready)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        matches!(self.place.phase, Phase::Closed)
    }

    pub fn node(&self) -> Node {
        self.node
    }

    pub fn server_id(&self) -> i64 {
        self.server_id
    }

    pub fn set_server_id(&mut self, id: i64) {
        self.server_id = id;
    }

    #[inline]
    pub fn log(&self) -> &Log {
        &self.log
    }

    #[inline]
    pub fn framer(&self) -> &Framer {
        &self.framer
    }

    #[inline]
    pub fn confirmation(&self) -> &Confirmation {
        &self.confirmation
    }

    #[inline]
    pub fn confirmation_mut(&mut self) -> &mut Confirmation {
        &mut self.confirmation
    }

    pub fn active_at(&self) -> Instant {
        self.active_at
    }

    pub fn used_at(&self) -> Instant {
        self.used_at
    }

    /// Its silence counts from now.
    pub fn mark_active(&mut self, now: Instant) {
        self.active_at = now;
    }

    pub fn mark_used(&mut self, now: Instant) {
        self.used_at = now;
    }

    #[inline]
    pub fn owned(&self) -> Option<&Owned> {
        match &self.place.usage {
            Use::Owned(owned) => Some(owned),
            _ => None,
        }
    }

    pub fn owned_mut(&mut self) -> Option<&mut Owned> {
        match &mut self.place.usage {
            Use::Owned(owned) => Some(owned),
            _ => None,
        }
    }

    #[inline]
    pub fn owner(&self) -> Option<ClientKey> {
        self.owned().map(Owned::client)
    }

    /// The client that its next frame is for.
    #[inline]
    pub fn reader(&self) -> Option<ClientKey> {
        self.owner().or_else(|| self.log.head()?.client())
    }

    #[inline]
    pub fn is_tunnel(&self) -> bool {
        self.owned().is_some_and(Owned::is_tunnel)
    }

    #[inline]
    pub fn is_half_closed(&self) -> bool {
        self.owned().is_some_and(Owned::is_half_closed)
    }

    /// Whether a request put on it now would wait behind someone else's trouble.
    #[inline]
    pub fn is_stalled(&self, now: Instant) -> bool {
        self.log.has_waits()
            || self.is_paused()
            || (!self.log.is_empty() && now >= self.active_at + STALLED)
    }

    /// Whether the link is waiting to hear that it is alive, and for nothing else.
    pub fn owes_only_probes(&self) -> bool {
        use Service::{Admission, Hello, ReplyLimit, Role};
        let probe =
            |entry: &Entry| matches!(entry.service(), Some(Hello | Role | Admission | ReplyLimit));
        !self.log.is_empty() && !self.is_paused() && self.log.entries().iter().all(probe)
    }

    /// Whether a write that does not block, or the guard's WAIT for one, is unanswered.
    pub fn owes_write(&self) -> bool {
        self.log
            .entries()
            .iter()
            .any(|entry| match entry.request() {
                Some(sent) => sent.writes() && !sent.blocks(),
                None => entry.service() == Some(Service::Confirm),
            })
    }

    /// In a tunnel, any reply may be a read's.
    pub fn owes_read(&self) -> bool {
        let mut requests = self.log.entries().iter().filter_map(Entry::request);
        self.is_tunnel() || requests.any(|sent| !sent.writes())
    }

    /// Whether it is ready, and nobody expects an answer from it soon.
    pub fn is_at_rest(&self) -> bool {
        let may_wait = |entry: &Entry| match entry.request() {
            Some(sent) => sent.blocks(),
            None => entry.service() == Some(Service::Hello),
        };
        let busy = self.is_paused() || self.is_half_closed() || self.is_tunnel();
        self.is_ready() && !busy && self.input.is_empty() && self.log.entries().iter().all(may_wait)
    }

    /// Whether it can be read on while the replies that it owes are thrown away.
    pub fn may_part(&self) -> bool {
        let is_plain = |entry: &Entry| match entry.request() {
            Some(sent) => sent.mode == Mode::Plain || sent.blocks(),
            None => !matches!(entry.origin, Origin::Proxy(_)),
        };
        let busy = self.is_paused() || self.is_half_closed() || self.is_tunnel();
        let open = matches!(self.place.phase, Phase::Ready | Phase::Superseded);
        open && !busy && self.log.entries().iter().all(is_plain)
    }

    /// Whether a message for its subscriber is among what it has read and not passed on.
    pub fn has_unread_message(&self) -> bool {
        memchr::memmem::find(&self.input, b"message\r\n").is_some()
    }

    #[inline]
    pub fn unleased_since(&self) -> Option<Instant> {
        self.unleased_since
    }

    pub fn set_unleased_since(&mut self, since: Option<Instant>, cx: &mut Context) {
        self.unleased_since = since;
        cx.schedule.flush_link(self.key);
    }

    /// Whether its socket is to be read.
    #[inline]
    pub fn is_heeded(&self) -> bool {
        !self.is_paused()
            && self.unleased_since.is_none()
            && !matches!(self.place.phase, Phase::Superseded)
    }

    /// Whether the next client can have it just as it is.
    pub fn is_reusable(&self) -> bool {
        use Service::{Compare, Requeue, Setup};
        let replaying = |entry: &Entry| matches!(entry.service(), Some(Setup | Requeue | Compare));
        let half_replayed = match self.owned().map(Owned::replay) {
            Some(Replay::Queue) => true,
            Some(Replay::Done) => self.log.entries().iter().any(replaying),
            Some(Replay::Session) | None => false,
        };
        let busy = self.is_half_closed() || self.framer.is_mid_frame() || self.is_paused();
        !(self.has_session_state || half_replayed || busy)
    }

    pub fn has_session_state(&self) -> bool {
        self.has_session_state
    }

    pub fn note_session_state(&mut self) {
        self.has_session_state = true;
    }

    pub fn note_library(&mut self) {
        self.has_library = true;
    }

    /// Queues a request of the proxy's own.
    pub fn send_internal(&mut self, service: Service, request: &[u8], cx: &mut Context) {
        self.push(Origin::Proxy(service), request, cx);
    }

    /// Queues a request of the proxy's whose reply nobody wants.
    pub fn send_unheeded(&mut self, request: &[u8], cx: &mut Context) {
        self.push(Origin::Discard { preface: 0 }, request, cx);
    }

    /// Queues a request of the proxy's whose reply a client waits for.
    pub fn send_for(&mut self, client: &mut Client, aux: Aux, request: &[u8], cx: &mut Context) {
        self.push(Origin::For(client.key(), aux), request, cx);
        client.route_mut().add(self.key, 1, request.len());
    }

    /// Queues a client's exclusive request, as `wire` if that is given.
    pub fn send_exclusive(
        &mut self,
        client: &mut Client,
        sent: Sent,
        wire: Option<&[u8]>,
        cx: &mut Context,
    ) {
        let request = wire.unwrap_or(client.exclusive_request().0);
        let length = request.len();
        self.push(Origin::Client(sent), request, cx);
        client.route_mut().add(self.key, 1, length);
        client.set_stage(Stage::Sent);
        if self.owner().is_some() {
            self.confirmation.cancel();
        }
    }

    /// Queues the job at the head of a client's inbox, and the plain requests that may follow it.
    #[inline]
    pub fn send_run(
        &mut self,
        client: &mut Client,
        first: Sent,
        length: usize,
        reach: Reach,
        cx: &mut Context,
    ) -> Run {
        self.before_push(true, cx);
        let run = self.log.push_run(client, first, length, reach, cx);
        client.route_mut().add(self.key, run.count, run.length);
        run
    }

    /// Times one request of the run that was just sent. Returns whether it tried.
    #[inline]
    pub fn sample(&mut self, run: Run, cx: &mut Context) -> bool {
        self.log.sample(run.count, cx)
    }

    /// Forwards bytes of a tunnel's owner.
    pub fn send_through(&mut self, client: &mut Client, length: usize, cx: &mut Context) {
        self.log.push_through(client, length, cx);
        cx.schedule.flush_link(self.key);
    }

    /// Shows the owner's library, in place of any other client's.
    pub fn send_setinfo(&mut self, session: &Session, cx: &mut Context) {
        if self.owned_mut().is_some_and(Owned::begin_setinfo)
            && (self.has_library || session.has_library())
        {
            self.has_library = true;
            (session.library_requests()).for_each(|request| self.send_unheeded(&request, cx));
        }
    }

    /// Turns a private link that owes nothing into a plain pipe.
    pub fn open_tunnel(&mut self, client: &mut Client, cx: &mut Context) {
        if let Some(owned) = self.owned_mut() {
            owned.make_tunnel();
        }
        self.has_session_state = true;
        self.framer = Framer::default();
        client.outbox_mut().end_frame();
        if let Some(mute) = client.change_session(Session::enter_tunnel) {
            self.log.push_unanswered(&mute, &mut cx.buffers);
            cx.schedule.flush_link(self.key);
        }
    }

    pub fn half_close(&mut self, cx: &mut Context) {
        if let Some(owned) = self.owned_mut().filter(|owned| !owned.is_half_closed()) {
            owned.half_close();
            cx.schedule.flush_link(self.key);
        }
    }

    #[inline]
    pub fn is_gathering(&self) -> bool {
        matches!(self.place.usage, Use::Shared(_)) && self.batch.is_gathering(&self.log)
    }

    #[inline]
    pub fn output(&self) -> &[u8] {
        match self.place.phase {
            Phase::Handshake | Phase::Ready | Phase::Retiring | Phase::Parting
                if !self.is_gathering() =>
            {
                self.log.writable()
            }
            _ => &[],
        }
    }

    /// From here on these bytes count as sent, and their requests may have run.
    #[inline]
    pub fn handle_written(&mut self, length: usize, cx: &mut Context) {
        self.batch.handle_written(length, &self.log, cx.now);
        self.log.handle_written(length, self.is_tunnel());
    }

    /// Where to read to.
    #[inline]
    pub fn input(&mut self, cx: &mut Context) -> Limit<&mut Vec<u8>> {
        let wanted = if self.framer.is_mid_frame() {
            READ
        } else {
            LARGE / 2
        };
        self.input.room(wanted, &mut cx.buffers).limit(READ)
    }

    /// Hands the input to the one loop that reads frames from it, until [`Link::return_input`].
    #[inline]
    pub fn lend_input(&mut self) -> Buffer {
        std::mem::take(&mut self.input)
    }

    #[inline]
    pub fn return_input(&mut self, mut input: Buffer, cx: &mut Context) {
        let shared = matches!(self.place.usage, Use::Shared(_));
        if !(shared && self.framer.is_mid_frame()) {
            input.shrink(&mut cx.buffers);
        }
        self.input = input;
    }

    /// The memory of a frame that waits to be whole. It will be copied on its way.
    #[inline]
    pub fn input_footprint(&self) -> usize {
        match (self.owner(), self.framer.scanned()) {
            // A shared link needs one buffer to read to, whoever it is reading for.
            (None, scanned @ ..LARGE) => scanned,
            (_, scanned) => self.input.footprint() + scanned,
        }
    }

    pub fn next_frame(&mut self, input: &[u8]) -> Frame {
        self.framer
            .next(input, self.log.head().map_or(0, |head| head.preface()))
    }

    pub fn begin_stream(&mut self, stream: Stream) -> usize {
        self.framer.begin_stream(stream)
    }

    /// The common case: passes on, in one piece, a client's consecutive replies that need no closer
    /// look. Those to writes do not count as such while `withholding`.
    #[inline]
    pub fn pass_run(
        &mut self,
        client: &mut Client,
        input: &mut Buffer,
        withholding: bool,
        cx: &mut Context,
    ) -> Run {
        let (bytes, mut end) = (&input[..], 0);
        let run = self.log.pop_run(client.key(), cx, |sent| {
            let special = matches!(bytes.get(end), None | Some(b'-' | b'>'))
                || (withholding && sent.writes());
            let length = (!special)
                .then(|| self.framer.whole_reply(&bytes[end..]))
                .flatten();
            end += length.unwrap_or(0);
            length.is_some()
        });
        if run.count > 0 {
            client.route_mut().remove(run.count, run.length);
            client.pass_reply(input, end, cx);
            client.handle_replies(run.count, end);
        }
        run
    }

    /// Removes the entry that has just been answered.
    pub fn complete_head(&mut self, clients: &mut Clients, cx: &mut Context) {
        if let Some(entry) = self.log.pop(cx) {
            discharge(&entry, clients, cx);
        }
    }

    /// Takes clients' entries off; `chosen` is also told whether the socket has begun on the entry.
    pub fn recall(
        &mut self,
        chosen: impl Fn(&Entry, bool) -> bool,
        clients: &mut Clients,
        cx: &mut Context,
    ) -> Recall {
        let recall = self.log.recall(chosen, !self.is_closed(), &mut cx.buffers);
        recall
            .iter()
            .for_each(|recalled| discharge(&recalled.entry, clients, cx));
        cx.schedule.flush_link(self.key);
        recall
    }

    /// Call it when the frames of a read have been handled.
    #[inline]
    pub fn after_read(&mut self, cx: &mut Context) {
        self.active_at = cx.now;
        self.batch.handle_read(cx.now);
        if self.log.unwritten() > 0 {
            cx.schedule.flush_link(self.key);
        } else if self.log.is_empty() {
            self.log.shrink(&mut cx.buffers);
        }
    }

    /// Gives back the memory of a link that has been idle for a while.
    pub fn trim(&mut self) {
        self.log.trim();
    }

    #[inline]
    pub fn is_paused(&self) -> bool {
        matches!(self.reading, Reading::Paused)
    }

    /// When it was last read again after a pause.
    pub fn resumed_at(&self) -> Option<Instant> {
        match self.reading {
            Reading::ResumedAt(time) => Some(time),
            Reading::Steadily | Reading::Paused => None,
        }
    }

    #[inline]
    pub fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        if paused != self.is_paused() {
            self.reading = if paused {
                Reading::Paused
            } else {
                Reading::ResumedAt(cx.now)
            };
            self.active_at = cx.now;
            cx.schedule.flush_link(self.key);
        }
    }

    fn push(&mut self, origin: Origin, request: &[u8], cx: &mut Context) {
        self.before_push(matches!(origin, Origin::Client(_) | Origin::For(..)), cx);
        self.log.push(origin, request, &mut cx.buffers);
    }

    #[inline(always)]
    fn before_push(&mut self, for_client: bool, cx: &mut Context) {
        if self.log.is_empty() {
            self.active_at = cx.now;
        }
        if for_client {
            self.used_at = cx.now;
        }
        self.batch.add_run();
        cx.schedule.flush_link(self.key);
    }
}

/// Tells an entry's client that the entry has left its link.
fn discharge(entry: &Entry, clients: &mut Clients, cx: &mut Context) {
    if let Some(client) = entry.client().and_then(|key| clients.get_mut(key)) {
        if matches!(entry.origin, Origin::For(_, Aux::RefusalTest)) {
            client.route_mut().set_testing_refusal(false);
        }
        client.route_mut().remove(1, entry.length);
        cx.schedule.wake(client.key());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    #[test]
    fn a_link_is_reused_only_if_nothing_of_its_owner_is_left_on_it() {
        let marks: [fn(&mut Link, &mut Context); 3] = [
            |link, _| link.note_session_state(),
            |link, cx| link.half_close(cx),
            |link, cx| link.set_paused(true, cx),
        ];
        for mark in marks {
            let mut bench = Bench::new();
            let client = bench.client(&[]);
            let link = bench.own_link(client);
            assert!(bench.pool[link].is_reusable());
            mark(&mut bench.pool[link], &mut bench.cx);
            assert!(!bench.pool[link].is_reusable());
        }
    }

    #[test]
    fn the_next_owner_does_not_inherit_a_pause() {
        let mut bench = Bench::new();
        let client = bench.client(&[]);
        let link = bench.own_link(client);
        for paused in [true, false] {
            bench.pool[link].set_paused(paused, &mut bench.cx);
        }
        assert!(bench.pool[link].resumed_at().is_some());
        bench
            .pool
            .release(&mut bench.clients[client], true, &mut bench.cx);
        assert_eq!(bench.pool[link].resumed_at(), None);
    }
}
