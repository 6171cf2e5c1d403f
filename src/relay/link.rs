//! One upstream connection: the log of requests that it owes replies to.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::entry::{Entry, Kind};
use super::profiles::ProfileId;
use super::{ClientId, LinkId, Relay};
use crate::address::Address;
use crate::buffer::Buffer;
use crate::command::Class;
use crate::resp::scan::Scanner;

/// A shared link that has owed a reply for this long takes no more requests.
pub(super) const STALLED: Duration = Duration::from_millis(250);

/// Requests gather only for a master whose round trip can be this short.
pub(super) const NEAR: Duration = Duration::from_micros(100);
/// A batch is written at once when it has this many runs of requests, or this many bytes.
const BATCH: (u32, usize) = (32, 128 * 1024);

#[derive(Debug)]
pub(super) struct Link {
    pub serial: u64,
    pub profile: ProfileId,
    pub role: Role,
    pub state: State,
    /// The bytes of every entry, in order. They stay until the reply, to be sent again if need be.
    pub log: Buffer,
    pub entries: VecDeque<Entry>,
    /// How much of the log the socket has taken.
    pub written: usize,
    /// The end of the guard's WAIT in the log. What follows is written only after its reply.
    pub barrier: Option<usize>,
    pub input: Buffer,
    pub frame: Option<PartialFrame>,
    /// When it last answered, or began to owe an answer.
    pub active_at: Instant,
    /// When it last carried a client's request.
    pub used_at: Instant,
    /// When the oldest unanswered request was written, until the node is known to be near.
    pub sent_at: Option<Instant>,
    /// It has made a round trip in less than [`NEAR`].
    pub near: bool,
    /// How many times entries were added since it was last written.
    pub gathered: u32,
    /// When the entry that is being timed was sent.
    pub timed_at: Option<Instant>,
    /// Since when it has not been read, because a client is not reading.
    pub paused_at: Option<Instant>,
    /// When it was last read again after a pause.
    pub resumed_at: Option<Instant>,
    /// The server's id for this connection.
    pub id: i64,
    /// The server's id for the connection that invalidations are redirected to.
    pub redirect: Option<i64>,
    /// Confirmations that the solo SUBSCRIBE or UNSUBSCRIBE has had, and is owed in all.
    pub confirmations: (usize, usize),
    /// Clients with replies that the guard's next WAIT releases.
    pub unconfirmed: Vec<ClientId>,
    /// It has writes that no WAIT follows yet.
    pub unsealed: bool,
    /// How many replicas the guard's last WAIT asked for.
    pub asked_replicas: u32,
    /// An ACL refuses WAIT.
    pub cannot_wait: bool,
    /// Clients' WAITs that are on it.
    pub visitors: u32,
    /// Its owner's session has been replayed.
    pub restored: bool,
    /// MULTI has been replayed, and the queued commands have not.
    pub queue_due: bool,
    /// It carries state that another client must not inherit.
    pub marked: bool,
    /// It shows some client's library.
    pub has_library: bool,
    /// It shows its owner's library.
    pub labelled: bool,
    /// It passes bytes both ways without matching replies to requests.
    pub tunnel: bool,
    /// Its sending side is to be shut, so that Redis gives up a blocked command.
    pub hang_up: bool,
    pub dirty: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Shared,
    Own(ClientId),
    /// Kept for the next client that needs one.
    Spare,
    /// Asks whether a new client needs a password.
    Door,
    /// Repeats the guard's WAIT until the replicas answer.
    Probe,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum State {
    /// The driver has yet to be told to dial.
    New(Address),
    Dialling,
    /// The handshake, or a session's replay, is under way.
    Greeting,
    Ready,
    /// Its node refuses as a replica would. It closes when it owes nothing.
    Retiring,
    /// Its master is replaced. It closes at the end of the frame under way, or at this time.
    Finishing(Instant),
    Closed,
}

/// A frame that has arrived in part.
#[derive(Clone, Copy, Debug)]
pub(super) struct PartialFrame {
    pub scanner: Scanner,
    /// How much of the input has been scanned.
    pub scanned: usize,
    /// Set once its start has been passed on.
    pub stream: Option<Stream>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Stream {
    /// `None` if nobody wants it.
    pub to: Option<ClientId>,
    pub is_push: bool,
}

impl Link {
    pub fn new(serial: u64, profile: ProfileId, role: Role, to: Address, now: Instant) -> Self {
        Self {
            serial,
            profile,
            role,
            state: State::New(to),
            log: Buffer::default(),
            entries: VecDeque::new(),
            written: 0,
            barrier: None,
            input: Buffer::default(),
            frame: None,
            active_at: now,
            used_at: now,
            sent_at: None,
            near: false,
            gathered: 0,
            timed_at: None,
            paused_at: None,
            resumed_at: None,
            id: 0,
            redirect: None,
            confirmations: (0, 0),
            unconfirmed: Vec::new(),
            unsealed: false,
            asked_replicas: 0,
            cannot_wait: false,
            visitors: 0,
            restored: false,
            queue_due: false,
            marked: false,
            has_library: false,
            labelled: false,
            tunnel: false,
            hang_up: false,
            dirty: false,
        }
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready)
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    #[inline]
    pub fn owner(&self) -> Option<ClientId> {
        match self.role {
            Role::Own(id) => Some(id),
            _ => None,
        }
    }

    /// Whether a request put on it now would wait behind someone else's trouble.
    #[inline]
    pub fn is_stalled(&self, now: Instant) -> bool {
        self.visitors > 0
            || self.paused_at.is_some()
            || (!self.entries.is_empty() && now >= self.active_at + STALLED)
    }

    /// Whether new requests should wait for the replies to those in flight, to leave as one batch.
    ///
    /// Each write costs both the proxy and the server more than the requests in it. The server
    /// would not have begun on them until it had finished the others, so they lose one round trip
    /// of the network at most.
    #[inline]
    pub fn is_gathering(&self) -> bool {
        let small = self.gathered < BATCH.0 && self.log.len() - self.written < BATCH.1;
        let in_flight = self
            .entries
            .front()
            .is_some_and(|head| head.length <= self.written);
        self.near
            && in_flight
            && self.gathered > 0
            && small
            && self.role == Role::Shared
            && self.barrier.is_none()
    }

    /// Whether it is waiting to hear that it is alive, and for nothing else.
    pub fn owes_only_probes(&self) -> bool {
        let probe = |entry: &Entry| matches!(entry.kind, Kind::Hello | Kind::Role | Kind::Screen);
        !self.entries.is_empty() && self.paused_at.is_none() && self.entries.iter().all(probe)
    }

    /// Whether it has a client's request of which the socket has taken nothing.
    pub fn has_unsent(&self) -> bool {
        let mut unwritten = self.log.len() - self.written;
        let whole = |entry: &&Entry| {
            unwritten
                .checked_sub(entry.length)
                .map(|rest| unwritten = rest)
                .is_some()
        };
        self.entries
            .iter()
            .rev()
            .take_while(whole)
            .any(Entry::is_request)
    }

    /// The client that has been given the start of a frame and not its end.
    pub fn streams_to(&self) -> Option<ClientId> {
        self.frame?.stream?.to
    }

    /// The request that the next reply answers.
    pub fn head(&self) -> &[u8] {
        &self.log[..self.entries.front().map_or(0, |entry| entry.length)]
    }

    /// Its owner has no reply kept back. A WAIT that is still due could land inside a MULTI.
    pub fn cancel_wait(&mut self) {
        self.unsealed = false;
        self.unconfirmed.clear();
    }

    /// Drops answered bytes from the log.
    #[inline]
    pub fn consume(&mut self, length: usize) {
        self.log.consume(length);
        // Redis may refuse a request before all of it is written.
        self.written = self.written.saturating_sub(length);
        if let Some(barrier) = &mut self.barrier {
            *barrier = barrier.saturating_sub(length);
        }
    }
}

impl Relay {
    /// Queues a request of the proxy's own.
    pub(super) fn ask(&mut self, id: LinkId, kind: Kind, request: &[u8]) {
        self.links[id].log.append(request, &mut self.pool);
        self.enter(id, Entry::own(kind, request.len()));
    }

    /// Queues a request of the proxy's own whose reply a client waits for.
    pub(super) fn ask_for(&mut self, client: ClientId, id: LinkId, kind: Kind, request: &[u8]) {
        self.links[id].log.append(request, &mut self.pool);
        let entry = Entry::own(kind, request.len());
        self.enter(
            id,
            Entry {
                client: client as u32,
                ..entry
            },
        );
    }

    /// Records an entry whose bytes have just been appended to the log.
    #[inline]
    pub(super) fn enter(&mut self, id: LinkId, entry: Entry) {
        let link = &mut self.links[id];
        if link.entries.is_empty() {
            link.active_at = self.now;
        }
        if entry.kind == Kind::Confirm {
            link.barrier = Some(link.log.len());
        }
        link.entries.push_back(entry);
        link.gathered += 1;
        if let Some(client) = entry.client() {
            link.used_at = self.now;
            let client = &mut self.clients[client];
            client.link = id;
            client.outstanding += 1;
            client.outstanding_bytes += entry.length;
        }
        self.touch_link(id);
    }

    /// Removes the entry that has just been answered.
    pub(super) fn retire_head(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        if let Some(entry) = link.entries.pop_front() {
            link.consume(entry.length);
            self.discharge(id, &entry);
        }
    }

    /// Undoes the accounts of an entry that has left its link.
    pub(super) fn discharge(&mut self, link: LinkId, entry: &Entry) {
        if entry.timed {
            self.links[link].timed_at = None;
        }
        if let Some(id) = entry.client() {
            let client = &mut self.clients[id];
            client.outstanding -= 1;
            client.outstanding_bytes -= entry.length;
            client.proving &= entry.kind != Kind::Proof;
            if entry.kind == Kind::Solo && entry.command.class() == Class::Wait {
                self.links[link].visitors = self.links[link].visitors.saturating_sub(1);
            }
            self.wake(id);
        }
    }
}
