//! One client: its queues, its session, the request at its head, and how it ends.
//!
//! A request is in exactly one place: the inbox, if it was never sent, or a link's log. An
//! [`Exclusive`] request is the exception, and stays in the inbox until it is over.

mod exclusive;
mod hold;
mod inbox;
mod outbox;
mod route;
mod window;
mod write_trail;

use bytes::buf::Limit;
use slotmap::SlotMap;

use self::exclusive::Exclusive;
pub(super) use self::exclusive::{FirstLogin, Stage};
use self::hold::Hold;
pub(super) use self::hold::{Patience, Terms, Verdict};
use self::inbox::Inbox;
use self::outbox::Outbox;
pub(super) use self::outbox::{Proof, WithheldReply};
use self::route::Route;
use self::window::Window;
use self::write_trail::WriteTrail;
use super::budget::Charge;
use super::context::Context;
use super::feature::Standing;
use super::key::{ClientKey, ProfileKey};
use super::plan::Job;
use super::pool::{Mode, Sent};
use super::schedule::{Stall, Teardown};
use crate::buffer::{Buffer, READ};
use crate::command::Command;
use crate::descriptors::Descriptor;
use crate::resp::reply;
use crate::resp::request::{Bounds, EMPTY, Found, ProtocolError, Request};
use crate::session::blocking::BlockingTimeout;
use crate::session::{Effect, Replies, Session};
use crate::stats::CloseReason;

/// A client whose requests wait only for its earlier ones is not read past this.
pub(super) const READ_AHEAD: usize = READ;

pub(super) type Clients = SlotMap<ClientKey, Client>;

#[derive(Debug)]
pub(super) struct Client {
    key: ClientKey,
    life: Life,
    inbox: Inbox,
    outbox: Outbox,
    profile: ProfileKey,
    /// `None` while it has set nothing.
    session: Option<Box<Session>>,
    route: Route,
    exclusive: Option<Box<Exclusive>>,
    stall: Stall,
    hold: Hold,
    window: Window,
    writes: WriteTrail,
    standing: Standing,
    charge: Charge,
    descriptor: Option<Descriptor>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Life {
    Open,
    /// The proxy takes no more requests from it, and answers those that it has.
    Stopped,
    /// The client has shut its sending side, and the requests that it sent are answered.
    HalfClosed,
    /// Only the outbox is left to send.
    Closing(CloseReason),
    /// The client's socket is dropped, and a link still owes it replies.
    Gone,
}

/// The client's parts.
impl Client {
    pub fn new(
        key: ClientKey,
        profile: ProfileKey,
        standing: Standing,
        descriptor: Option<Descriptor>,
    ) -> Self {
        Self {
            key,
            life: Life::Open,
            inbox: Inbox::default(),
            outbox: Outbox::default(),
            profile,
            session: None,
            route: Route::default(),
            exclusive: None,
            stall: Stall::Input,
            hold: Hold::default(),
            window: Window::default(),
            writes: WriteTrail::default(),
            standing,
            charge: Charge::default(),
            descriptor,
        }
    }

    #[inline]
    pub fn key(&self) -> ClientKey {
        self.key
    }

    #[inline]
    pub fn life(&self) -> Life {
        self.life
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        matches!(self.life, Life::Closing(_) | Life::Gone)
    }

    #[inline]
    pub fn stall(&self) -> Stall {
        self.stall
    }

    #[inline]
    pub fn inbox(&self) -> &Inbox {
        &self.inbox
    }

    #[inline]
    pub fn outbox(&self) -> &Outbox {
        &self.outbox
    }

    #[inline]
    pub fn outbox_mut(&mut self) -> &mut Outbox {
        &mut self.outbox
    }

    #[inline]
    pub fn profile(&self) -> ProfileKey {
        self.profile
    }

    /// Only the pool calls this, as it counts each profile's clients.
    pub fn set_profile(&mut self, profile: ProfileKey) {
        self.profile = profile;
    }

    #[inline]
    pub fn has_session(&self) -> bool {
        self.session.is_some()
    }

    #[inline]
    pub fn session(&self) -> &Session {
        self.session.as_deref().unwrap_or(Session::blank())
    }

    /// Changes the session. A client that is left with a blank one takes no memory for it.
    pub fn change_session<T>(&mut self, change: impl FnOnce(&mut Session) -> T) -> T {
        change_session(&mut self.session, change)
    }

    #[inline]
    pub fn route(&self) -> &Route {
        &self.route
    }

    #[inline]
    pub fn route_mut(&mut self) -> &mut Route {
        &mut self.route
    }

    #[inline]
    pub fn hold(&mut self) -> &mut Hold {
        &mut self.hold
    }

    #[inline]
    pub fn window(&self) -> &Window {
        &self.window
    }

    pub fn writes(&self) -> &WriteTrail {
        &self.writes
    }

    #[inline]
    pub fn writes_mut(&mut self) -> &mut WriteTrail {
        &mut self.writes
    }

    pub fn standing(&self) -> &Standing {
        &self.standing
    }

    pub fn standing_mut(&mut self) -> &mut Standing {
        &mut self.standing
    }

    #[inline]
    pub fn charge(&self) -> Charge {
        self.charge
    }

    /// Only the budget calls this, as it keeps the totals.
    pub fn set_charge(&mut self, charge: Charge) {
        self.charge = charge;
    }
}

/// The client's requests.
impl Client {
    #[inline]
    pub fn input(&mut self, cx: &mut Context) -> Limit<&mut Vec<u8>> {
        self.inbox.room(&mut cx.buffers)
    }

    #[inline]
    pub fn handle_read(&mut self, length: usize) {
        if self.life != Life::Open {
            self.inbox.unread(length);
        } else if self.inbox.len() == length && self.is_settled() {
            self.hold.begin_pipeline();
        }
    }

    /// The length of the request to look at next, in canonical form.
    #[inline]
    pub fn next_request(
        &mut self,
        bounds: &Bounds,
        cx: &mut Context,
    ) -> Result<Option<usize>, ProtocolError> {
        loop {
            match self.inbox.find(bounds)? {
                Found::Request(length) => return Ok(Some(length)),
                Found::Partial => return Ok(None),
                Found::Irregular(_) if self.inbox.starts_with(EMPTY) => {
                    self.spend_flags(Command::UNKNOWN);
                    self.consume(EMPTY.len(), 0, cx);
                }
                Found::Irregular(length) => self.inbox.normalise(length, &mut cx.buffers),
            }
        }
    }

    /// Moves requests to a link's log.
    #[inline]
    pub fn move_requests(
        &mut self,
        log: &mut Buffer,
        length: usize,
        requests: u32,
        cx: &mut Context,
    ) {
        let held = self.inbox.move_to(log, length, &mut cx.buffers);
        self.account_consumed(length, if held { requests } else { 0 }, cx);
    }

    /// Takes back requests that are to be sent again.
    pub fn take_back(&mut self, requests: &[u8]) {
        self.inbox.take_back(requests);
    }

    /// Makes the writes that have already arrived fail, after an error of the proxy's own.
    pub fn poison(&mut self, expired: bool) {
        self.inbox.poison(expired);
    }

    /// Records how far it got, and gives back what memory it can.
    #[inline]
    pub fn rest(&mut self, stall: Stall, cx: &mut Context) {
        self.stall = if self.is_closed() {
            Stall::Input
        } else {
            stall
        };
        if self.stall.is_held() {
            self.inbox.mark_held();
        }
        self.inbox.shrink(&mut cx.buffers);
        if !self.inbox.is_empty() {
            cx.schedule.flush_client(self.key);
            cx.schedule.watch(self.key);
        }
    }

    /// Drops the requests of a client that has gone, since it may have sent copies elsewhere.
    pub fn abandon(&mut self, cx: &mut Context) {
        let abandoned = Request::each(&self.inbox).count() as u64;
        cx.count(|cost| (cost.abandoned, cost.held) = (abandoned, abandoned));
        self.inbox.discard(&mut cx.buffers);
        self.end_exclusive(cx);
    }

    /// Whether every request that left the inbox has its final reply.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.route.busy().is_none() && !self.is_head_taken() && !self.outbox.has_withheld()
    }

    /// Whether a reply leaves nothing to do for it but to write that reply.
    #[inline]
    pub fn is_idle(&self) -> bool {
        self.inbox.is_empty() && self.route.own().is_none() && self.life == Life::Open
    }

    /// Whether an exclusive request or a refusal keeps all further requests back.
    #[inline]
    pub fn is_head_taken(&self) -> bool {
        self.outbox.retry().is_some()
            || (self.exclusive.as_ref()).is_some_and(|head| head.stage() != Stage::Unsent)
    }

    pub fn exclusive(&self) -> Option<&Exclusive> {
        self.exclusive.as_deref()
    }

    pub fn exclusive_mut(&mut self) -> Option<&mut Exclusive> {
        self.exclusive.as_deref_mut()
    }

    pub fn exclusive_request(&self) -> Request<'_> {
        Request(&self.inbox[..self.exclusive().map_or(0, Exclusive::length)])
    }

    /// Set while the request at the head is one that blocks.
    #[inline]
    pub fn blocking(&self) -> Option<&BlockingTimeout> {
        self.exclusive()?.blocking()
    }

    /// The requests that find out where the `$` of the XREAD at the head stands.
    pub fn anchor_requests(&mut self) -> Vec<Vec<u8>> {
        let timeout = self.exclusive.as_mut().and_then(|head| head.blocking_mut());
        timeout.map_or(Vec::new(), |timeout| {
            timeout.anchor(Request(&self.inbox)).collect()
        })
    }

    /// Makes the job at the head exclusive, unless an earlier plan for the same requests did.
    pub fn begin_exclusive(&mut self, job: &Job, cx: &mut Context) {
        if self
            .exclusive()
            .is_none_or(|head| head.length() != job.length)
        {
            let request = Request(&self.inbox[..job.length]);
            self.exclusive = Some(Box::new(Exclusive::new(
                job,
                request,
                self.session(),
                cx.now,
            )));
        }
    }

    pub fn set_stage(&mut self, stage: Stage) {
        if let Some(head) = &mut self.exclusive {
            head.set_stage(stage);
        }
        if stage == Stage::Sent {
            self.inbox.end_expiry();
        }
    }

    /// Drops the state of an exclusive request that is over, or that is planned as plain after all.
    #[inline]
    pub fn end_exclusive(&mut self, cx: &mut Context) {
        if let Some(login) = self.exclusive.take().and_then(|head| head.first_login()) {
            cx.schedule
                .defer(Teardown::FirstLogin(self.key, login.wanted));
        }
    }

    /// Applies Redis's reply to the exclusive request.
    pub fn apply_reply(&mut self, command: Command, answer: &[u8]) -> Effect {
        let length = self.exclusive().map_or(0, Exclusive::length);
        let (request, class) = (Request(&self.inbox[..length]), command.class());
        change_session(&mut self.session, |session| {
            session.spend_flags(command);
            match session.transaction_mut().filter(|_| class.is_queued()) {
                Some(open) => open.queue(class, request.0, !reply::is_error(answer)),
                None => return session.apply(command, request, answer),
            }
            Effect::None
        })
    }

    /// Ends the request at the head of the inbox, which stands for this many.
    pub fn complete_head(&mut self, length: usize, requests: u32, cx: &mut Context) {
        if self.is_closed() {
            return;
        }
        self.consume(length, requests, cx);
        self.hold.end();
        self.window.forget_breaks();
        if self.route.own().is_some() {
            cx.schedule.defer(Teardown::Ownership(self.key));
        }
        self.end_exclusive(cx);
        cx.schedule.wake(self.key);
    }

    pub fn complete_exclusive(&mut self, requests: u32, cx: &mut Context) {
        if let Some(length) = self.exclusive().map(Exclusive::length) {
            self.complete_head(length, requests, cx);
        }
    }

    /// Answers an unsent job without the server.
    pub fn answer(&mut self, job: &Job, reply: &[u8], cx: &mut Context) {
        if !job.muted {
            self.push_reply(reply, cx);
        }
        cx.stats.count_reply(job.command, job.preface, reply);
        self.spend_flags(job.command);
        self.complete_head(job.length, job.preface + 1, cx);
    }

    pub fn spend_flags(&mut self, command: Command) {
        if self.has_session() {
            self.change_session(|session| session.spend_flags(command));
        }
    }

    fn consume(&mut self, length: usize, requests: u32, cx: &mut Context) {
        let held = self.inbox.consume(length);
        self.account_consumed(length, if held { requests } else { 0 }, cx);
    }

    #[inline]
    fn account_consumed(&mut self, length: usize, held: u32, cx: &mut Context) {
        if held > 0 {
            cx.count(|cost| cost.held = held.into());
        }
        if self.inbox.len() + length >= READ_AHEAD {
            // The client may have been paused.
            cx.schedule.flush_client(self.key);
        }
    }
}

/// The client's replies, and its end.
impl Client {
    /// Whether the proxy may append a reply of its own now.
    pub fn may_answer(&self) -> Result<(), Stall> {
        match self.route.busy().is_some() || self.outbox.is_mid_frame() {
            true => Err(Stall::Reply),
            false => Ok(()),
        }
    }

    #[inline]
    pub fn push_reply(&mut self, bytes: &[u8], cx: &mut Context) {
        if !self.is_closed() {
            self.outbox.append(bytes, &mut cx.buffers);
            cx.schedule.flush_client(self.key);
        }
    }

    /// Moves the first bytes of a link's input to the outbox.
    #[inline]
    pub fn pass_reply(&mut self, input: &mut Buffer, length: usize, cx: &mut Context) {
        if self.is_closed() {
            return input.consume(length);
        }
        self.outbox.take_from(input, length, &mut cx.buffers);
        cx.schedule.flush_client(self.key);
    }

    /// The client has had replies, so whatever it waited for is over.
    #[inline]
    pub fn handle_replies(&mut self, count: u32, bytes: usize) {
        self.window.handle_replies(count, bytes);
        self.hold.end();
    }

    /// A link broke while it owed the client a reply.
    pub fn handle_break(&mut self, cx: &mut Context) {
        if self.window.handle_break() {
            self.close(CloseReason::BreaksLinks, cx);
        }
    }

    /// Keeps a request whose reply is a refusal, or follows one, to send it again.
    pub fn set_aside(&mut self, sent: Sent, request: &[u8]) {
        if let Some(retry) = self.outbox.retry_mut() {
            retry.count += u64::from(sent.preface) + 1;
            match sent.mode {
                Mode::Exclusive => self.set_stage(Stage::Refused),
                _ => retry.requests.extend_from_slice(request),
            }
        }
    }

    /// Gives the client the node's refusals after all.
    pub fn cancel_retry(&mut self, cx: &mut Context) {
        if !self.outbox.cancel_retry() {
            return;
        }
        // The refused command is not among those that another link would queue.
        self.change_session(|session| session.transaction_mut().map(|open| open.doom()));
        if self
            .exclusive()
            .is_some_and(|head| head.stage() == Stage::Refused)
        {
            self.spend_flags(Command::UNKNOWN);
            self.complete_exclusive(1, cx);
        }
        cx.schedule.flush_client(self.key);
        cx.schedule.wake(self.key);
    }

    /// Takes refused requests back, once no reply behind them is missing.
    pub fn retry_if_drained(&mut self, cx: &mut Context) {
        if self.route.busy().is_none()
            && let Some(retry) = self.outbox.take_retry()
        {
            self.inbox.take_back(&retry.requests);
            self.set_stage(Stage::Unsent);
            self.hold.back_off(cx.now);
            cx.count(|cost| cost.resent = retry.count);
            cx.schedule.wake(self.key);
        }
    }

    pub fn stop(&mut self) {
        if self.life == Life::Open {
            self.life = Life::Stopped;
        }
    }

    pub fn handle_half_close(&mut self) {
        if !self.is_closed() {
            self.life = Life::HalfClosed;
        }
    }

    /// Closes it once it has been sent the replies that are final.
    pub fn close(&mut self, reason: CloseReason, cx: &mut Context) {
        if self.is_closed() {
            return;
        }
        self.life = Life::Closing(reason);
        self.stall = Stall::Input;
        // A pop can no longer be reissued, so withholding its element would lose that.
        self.outbox.release(|reply| reply.pop);
        self.outbox.close();
        self.inbox.discard(&mut cx.buffers);
        cx.stats.closed[reason as usize] += 1;
        cx.schedule.stop_waiting(self.key);
        cx.schedule.flush_client(self.key);
        cx.schedule.defer(Teardown::Client(self.key));
        self.end_exclusive(cx);
    }

    /// Closes it without waiting for it to read.
    pub fn evict(&mut self, reason: CloseReason, cx: &mut Context) {
        self.close(reason, cx);
        self.outbox.discard(&mut cx.buffers);
        cx.schedule.flush_client(self.key);
    }

    /// Closes it with a last error, if that can follow what it has been sent.
    pub fn refuse(&mut self, reason: CloseReason, error: &[u8], cx: &mut Context) {
        if self.may_answer().is_ok() && self.session().replies() == Replies::On {
            self.push_reply(error, cx);
        }
        self.close(reason, cx);
    }

    pub fn handle_gone(&mut self, cx: &mut Context) {
        self.life = Life::Gone;
        self.descriptor = None;
        self.inbox.discard(&mut cx.buffers);
        self.outbox.discard(&mut cx.buffers);
    }
}

fn change_session<T>(slot: &mut Option<Box<Session>>, change: impl FnOnce(&mut Session) -> T) -> T {
    let mut blank = Session::EMPTY;
    let outcome = change(slot.as_deref_mut().unwrap_or(&mut blank));
    slot.take_if(|session| session.is_blank());
    if !blank.is_blank() {
        *slot = Some(Box::new(blank));
    }
    outcome
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    #[test]
    fn a_close_drops_the_requests_keeps_the_replies_and_queues_one_teardown() {
        let mut bench = Bench::new();
        let key = bench.client(&["GET k"]);
        let (client, cx) = (&mut bench.clients[key], &mut bench.cx);
        client.push_reply(b"+OK\r\n", cx);
        client.close(CloseReason::Killed, cx);
        assert!(client.inbox().is_empty());
        assert_eq!(client.outbox().sendable(), b"+OK\r\n");

        client.evict(CloseReason::BacklogLimit, cx);
        assert_eq!(client.life(), Life::Closing(CloseReason::Killed));
        assert_eq!(client.outbox().len(), 0);
        assert_eq!(cx.schedule.next_teardown(), Some(Teardown::Client(key)));
        assert_eq!(cx.schedule.next_teardown(), None);
    }

    #[test]
    fn a_blocking_timeout_ends_with_its_request() {
        let mut bench = Bench::new();
        let key = bench.client_with_exclusive("BLPOP jobs 1");
        let client = &mut bench.clients[key];
        assert!(client.blocking().is_some());
        client.complete_exclusive(1, &mut bench.cx);
        assert!(client.blocking().is_none() && client.inbox().is_empty());
    }
}
