//! One client's queues and progress, and how it ends.

use std::time::Instant;

use super::fate::Loss;
use super::keep::Kept;
use super::profiles::ProfileId;
use super::refusal::Retraction;
use super::{ClientId, LinkId, Relay};
use crate::buffer::Buffer;
use crate::resp::request::Finder;
use crate::session::patience::Patience;
use crate::session::{Replies, Session};
use crate::stats::CloseReason;

const SMALL_REPLY: usize = 4096;
const MOST_CREDIT: u32 = 896;

#[derive(Debug, Default)]
pub(super) struct Client {
    /// Requests that are not on a link, and the solo request if there is one.
    pub inbox: Buffer,
    pub finder: Finder,
    pub outbox: Buffer,
    pub profile: ProfileId,
    pub session: Option<Box<Session>>,
    /// The link that its outstanding requests are on.
    pub link: LinkId,
    pub outstanding: u32,
    pub outstanding_bytes: usize,
    /// How far its window on a shared link has grown.
    pub credit: u32,
    /// Its private link.
    pub own: Option<LinkId>,
    /// The length of the solo request at the head of the inbox, from its sending to its end.
    pub solo: Option<usize>,
    /// Set while the request at the head of the inbox is one that blocks.
    pub patience: Option<Box<Patience>>,
    pub stall: Stall,
    /// Since when it has waited for a link or a master, with no reply in between.
    pub held_since: Option<Instant>,
    /// How much of the inbox has been held.
    pub held: usize,
    /// How much of the inbox arrived before an error of the proxy's own. Writes there must fail.
    pub poisoned: usize,
    /// A write was sent since the client was last idle.
    pub burst_wrote: bool,
    /// The master refused its request for a passing reason; it must pause before it tries again.
    pub refused: bool,
    /// Replies in the outbox that it may not see yet, in order.
    pub kept: Vec<Kept>,
    pub retraction: Option<Box<Retraction>>,
    /// The serial of the link that its last write was sent on; zero if it never wrote.
    pub wrote_on: u64,
    /// It wrote since its last WAIT.
    pub unwaited: bool,
    /// Those writes went on several links. The last may have changed nothing, and raised no offset.
    pub scattered: bool,
    /// A question that tests its script's error is on the link.
    pub proving: bool,
    /// How many of its next replies may show that Redis has accepted a new script.
    pub script_replies: u32,
    /// Its next WAIT would cover a write that cannot be vouched for.
    pub unvouched: bool,
    /// What CLIENT ID tells it; zero until it asks.
    pub id: i64,
    /// It is owed an invalidation of everything.
    pub owes_flush: bool,
    /// The profile that it is the first to try.
    pub pioneering: Option<ProfileId>,
    /// No link could be opened for that with the credentials that it has now.
    pub login_refused: bool,
    /// It is in some profile's queue of logins.
    pub logging_in: bool,
    pub serial: u64,
    pub local: bool,
    /// Its socket took less than was offered.
    pub jammed: bool,
    /// When its socket last took anything, or first jammed.
    pub progress_at: Option<Instant>,
    /// How many links in a row broke with a request of its unanswered.
    pub breaks: u8,
    /// It read while a shared link waited for it, so it is slow rather than stuck.
    pub reads_on: bool,
    /// No more requests will be taken from it.
    pub ended: bool,
    /// It shut its sending side, which looks the same as leaving.
    pub hung_up: bool,
    /// Only what is in the outbox is left to do.
    pub closed: bool,
    /// The driver has dropped the socket.
    pub gone: bool,
    pub reason: Option<CloseReason>,
    pub dirty: bool,
    pub woken: bool,
    pub waiting: bool,
    pub watched: bool,
}

/// Why the head of the inbox is not being sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stall {
    /// There is no whole request.
    #[default]
    Input,
    /// For replies to its own requests, or for its link to take more.
    Reply,
    /// For a link that is being opened.
    Link,
    /// For a master.
    Held,
}

static NO_SESSION: Session = Session::EMPTY;

impl Client {
    #[inline]
    pub fn session(&self) -> &Session {
        self.session.as_deref().unwrap_or(&NO_SESSION)
    }

    pub fn session_mut(&mut self) -> &mut Session {
        self.session.get_or_insert_default()
    }

    /// How much of the outbox it may be sent.
    #[inline]
    pub fn sendable(&self) -> usize {
        let kept = self
            .kept
            .first()
            .map_or(self.outbox.len(), |kept| kept.start);
        (self.retraction.as_ref()).map_or(kept, |retraction| retraction.start.min(kept))
    }

    /// Whether every request that left the inbox has its final reply.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.outstanding == 0 && self.solo.is_none() && self.kept.is_empty()
    }

    /// Puts requests back in front of those in the inbox.
    pub fn take_back(&mut self, requests: &[u8]) {
        if requests.is_empty() {
            return;
        }
        self.inbox.replace(0..0, requests);
        self.finder = Finder::default();
        self.patience = None;
        if self.poisoned > 0 {
            self.poisoned += requests.len();
        }
    }

    /// Widens its window for small replies, and narrows it for large ones.
    #[inline]
    pub fn earn(&mut self, replies: u32, bytes: usize) {
        let small = bytes < replies as usize * SMALL_REPLY;
        self.credit = if small {
            MOST_CREDIT.min(self.credit + replies)
        } else {
            0
        };
    }

    /// It has had a reply, so whatever it waited for is over.
    #[inline]
    pub fn answered(&mut self) {
        (self.held_since, self.breaks) = (None, 0);
    }

    pub fn poison(&mut self) {
        self.poisoned = self.inbox.len();
    }
}

impl Relay {
    /// Appends to a client's replies.
    #[inline]
    pub(super) fn tell(&mut self, id: ClientId, bytes: &[u8]) {
        let client = &mut self.clients[id];
        if !client.closed {
            client.outbox.append(bytes, &mut self.pool);
            self.touch_client(id);
        }
    }

    /// Whether the proxy may append a reply of its own now.
    pub(super) fn may_answer(&self, id: ClientId) -> Result<(), Stall> {
        match self.clients[id].outstanding > 0 || self.is_mid_frame(id) {
            true => Err(Stall::Reply),
            false => Ok(()),
        }
    }

    /// Whether its outbox may end inside a frame.
    pub(super) fn is_mid_frame(&self, id: ClientId) -> bool {
        let client = &self.clients[id];
        let busy = (client.outstanding > 0).then_some(client.link);
        (client.own.into_iter().chain(busy)).any(|link| self.links[link].streams_to() == Some(id))
    }

    /// Closes a client once it has been sent the replies that are final.
    pub(super) fn close(&mut self, id: ClientId, reason: CloseReason) {
        let client = &mut self.clients[id];
        if client.closed {
            return;
        }
        client.outbox.truncate(client.sendable());
        client.closed = true;
        client.kept.clear();
        client.inbox.clear();
        client.inbox.release(&mut self.pool);
        (client.retraction, client.solo, client.stall) = (None, None, Stall::Input);
        self.stats.closed[reason as usize] += 1;
        self.clients[id].reason = Some(reason);
        self.release_link(id);
        if let Some(own) = self.clients[id].own {
            self.lose_link(own, Loss::Dropped);
        }
        self.strike_off(id);
        self.end_pioneering(id);
        self.resume_links_of(id);
        self.touch_client(id);
    }

    /// Closes a client without waiting for it to read.
    pub(super) fn evict(&mut self, id: ClientId, reason: CloseReason) {
        self.close(id, reason);
        self.clients[id].outbox.clear();
        self.touch_client(id);
    }

    /// Closes a client with a last error, if that can follow what it has been sent.
    pub(super) fn refuse(&mut self, id: ClientId, reason: CloseReason, error: &[u8]) {
        if self.may_answer(id).is_ok() && self.clients[id].session().replies == Replies::On {
            self.tell(id, error);
        }
        self.close(id, reason);
    }

    /// Frees a client that has no socket and no request on a link.
    pub(super) fn forget_if_done(&mut self, id: ClientId) {
        let client = &mut self.clients[id];
        if client.gone && client.outstanding == 0 {
            client.outbox.clear();
            client.outbox.release(&mut self.pool);
            self.profiles[client.profile].clients -= 1;
            self.clients.remove(id);
        }
    }
}
