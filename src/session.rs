//! What one client has set up on its connection, beyond its [`Profile`].
//!
//! A session changes only when Redis has confirmed the change, so it can always be replayed on
//! another link.

mod apply;
pub mod blocking;
mod profile;
mod subscriptions;
pub mod tracking;
mod transaction;
mod watch;

pub use apply::Effect;
pub use profile::{Change, Login, Profile};
use subscriptions::Subscriptions;
use tracking::Tracking;
pub use transaction::{Needs, Transaction};
pub use watch::{Progress, Watched};

use crate::command::{Channels, Class, Command, Traits};
use crate::resp::request::Request;
use crate::resp::write;

#[derive(Debug, Default)]
pub struct Session {
    /// The requests in force, one for each property.
    settings: Vec<(Command, Vec<u8>)>,
    /// From CLIENT SETINFO: the library's name and version.
    library: [Vec<u8>; 2],
    subscriptions: Subscriptions,
    tracking: Option<Box<Tracking>>,
    /// A CLIENT CACHING that waits for its command.
    caching: Option<Vec<u8>>,
    monitor: bool,
    transaction: Option<Box<Transaction>>,
    watched: Option<Box<Watched>>,
    replies: Replies,
    /// The client has an identity on the server, or state that a module may keep there.
    pinned: bool,
    /// The client has used WAIT, which counts from its own connection's writes.
    waits: bool,
    /// The client has state that cannot be replayed.
    fragile: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch {
    None,
    Active,
    /// The link that watched is gone, so the next EXEC must fail.
    Lost,
}

/// CLIENT REPLY. Links always reply; the proxy drops what the client asked not to get.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Replies {
    #[default]
    On,
    Off,
    SkipNext,
}

impl Session {
    /// The session of a client that has set nothing.
    pub const EMPTY: Self = Self {
        settings: Vec::new(),
        library: [Vec::new(), Vec::new()],
        subscriptions: Subscriptions::EMPTY,
        tracking: None,
        caching: None,
        monitor: false,
        transaction: None,
        watched: None,
        replies: Replies::On,
        pinned: false,
        waits: false,
        fragile: false,
    };

    #[inline]
    pub fn blank() -> &'static Self {
        static BLANK: Session = Session::EMPTY;
        &BLANK
    }

    /// Whether the session is as [`Session::EMPTY`].
    pub fn is_blank(&self) -> bool {
        let flags = self.watched.is_some() || self.replies != Replies::On || self.is_caching();
        !(self.needs_link() || self.has_library() || flags)
    }

    /// Whether the client's requests must run on a link of its own.
    #[inline]
    pub fn needs_link(&self) -> bool {
        self.transaction.is_some()
            || self.watch() == Watch::Active
            || self.waits
            || self.is_present()
    }

    /// Whether the client must be connected to the master even while it sends nothing.
    #[inline]
    pub fn is_present(&self) -> bool {
        self.fragile || self.marks_link() || self.is_listening()
    }

    /// Whether a replay on another link restores all that it has, and it misses nothing meanwhile.
    pub fn loses_nothing_with_its_link(&self) -> bool {
        let hears = self.is_listening() || self.tracking.is_some() || self.pinned;
        !(hears || self.fragile) && self.watch() == Watch::None
    }

    /// Whether the client leaves something on a link that the next owner must not inherit.
    #[inline]
    pub fn marks_link(&self) -> bool {
        !self.settings.is_empty() || self.tracking.is_some() || self.monitor || self.pinned
    }

    /// Whether the server sends it frames that answer no request, other than invalidations.
    #[inline]
    pub fn is_listening(&self) -> bool {
        self.monitor || self.is_subscribed()
    }

    #[inline]
    pub fn is_subscribed(&self) -> bool {
        !self.subscriptions.is_empty()
    }

    pub fn subscriptions(&self, kind: Channels) -> usize {
        self.subscriptions.count(kind)
    }

    pub fn is_monitoring(&self) -> bool {
        self.monitor
    }

    pub fn is_pinned(&self) -> bool {
        self.pinned
    }

    pub fn is_fragile(&self) -> bool {
        self.fragile
    }

    pub fn has_waited(&self) -> bool {
        self.waits
    }

    /// Whether a CLIENT CACHING applies to its next request.
    #[inline]
    pub fn is_caching(&self) -> bool {
        self.caching.is_some()
    }

    pub fn tracking(&self) -> Option<&Tracking> {
        self.tracking.as_deref()
    }

    #[inline]
    pub fn transaction(&self) -> Option<&Transaction> {
        self.transaction.as_deref()
    }

    pub fn transaction_mut(&mut self) -> Option<&mut Transaction> {
        self.transaction.as_deref_mut()
    }

    /// The commands of the open transaction.
    pub fn queued(&self) -> &[u8] {
        self.transaction().map_or(&[], Transaction::queued)
    }

    #[inline]
    pub fn watch(&self) -> Watch {
        match &self.watched {
            None => Watch::None,
            Some(watched) if watched.is_lost() => Watch::Lost,
            Some(_) => Watch::Active,
        }
    }

    #[inline]
    pub fn watched(&self) -> Option<&Watched> {
        self.watched.as_deref()
    }

    pub fn watched_mut(&mut self) -> Option<&mut Watched> {
        self.watched.as_deref_mut()
    }

    /// Whether its WATCH is to be restored on its next link.
    pub fn carries_watch(&self) -> bool {
        self.watched().is_some_and(Watched::is_carried)
    }

    #[inline]
    pub fn replies(&self) -> Replies {
        self.replies
    }

    pub fn has_library(&self) -> bool {
        self.library.iter().any(|value| !value.is_empty())
    }

    /// The bytes that the client has made the proxy remember.
    pub fn footprint(&self) -> usize {
        let settings = self.settings.iter().map(|(_, request)| request);
        let texts: usize = settings.chain(&self.library).map(Vec::len).sum();
        texts
            + self.subscriptions.footprint()
            + self.tracking().map_or(0, Tracking::footprint)
            + self.watched().map_or(0, Watched::footprint)
            + self.queued().len()
    }

    /// Gives it an identity on the server, which others may refer to.
    pub fn pin(&mut self) {
        self.pinned = true;
    }

    /// From now on it ends with its link.
    pub fn make_fragile(&mut self) {
        self.fragile = true;
    }

    /// Hands the session to a link that no longer counts replies. Returns the request that has
    /// Redis mute them in the proxy's place.
    pub fn enter_tunnel(&mut self) -> Option<Vec<u8>> {
        self.fragile = true;
        self.end_transaction();
        let mode = match std::mem::take(&mut self.replies) {
            Replies::On => return None,
            Replies::Off => "OFF",
            Replies::SkipNext => "SKIP",
        };
        Some(write::request(&["CLIENT", "REPLY", mode]))
    }

    /// Ends the flags that last for one request, once this command has been answered.
    pub fn spend_flags(&mut self, command: Command) {
        if self.replies == Replies::SkipNext {
            self.replies = Replies::On;
        }
        let lasts = self.transaction.is_some() || command.class() == Class::Multi;
        if !lasts && !command.has(Traits::KEEPS_CACHING) {
            self.caching = None;
        }
    }

    pub fn end_transaction(&mut self) -> Option<Box<Transaction>> {
        (self.watched, self.caching) = (None, None);
        self.transaction.take()
    }

    /// The client's link is gone, and with it what only that link knew.
    pub fn lose_link(&mut self) {
        if let Some(watched) = &mut self.watched {
            watched.lose_link();
        }
        if let Some(transaction) = &mut self.transaction {
            transaction.lose_link();
        }
    }

    /// The requests that put this client's library on a link, in place of any other.
    pub fn library_requests(&self) -> impl Iterator<Item = Vec<u8>> {
        let attributes = [b"lib-name".as_slice(), b"lib-ver"].into_iter();
        (attributes.zip(&self.library)).map(|(attribute, value)| {
            write::request(&[b"CLIENT", b"SETINFO".as_slice(), attribute, value])
        })
    }

    /// Gives `send` the requests that bring a fresh link to this state, each with one reply. An open
    /// transaction is left empty. `tracking` is [`Tracking::latest`] with the server's id in it.
    pub fn replay(&self, tracking: Option<Request<'_>>, mut send: impl FnMut(&[u8])) {
        self.settings.iter().for_each(|(_, request)| send(request));
        if let Some(own) = self.tracking() {
            own.earlier().for_each(&mut send);
            send(tracking.unwrap_or(own.latest()).0);
        }
        if self.monitor {
            send(&write::request(&["MONITOR"]));
        }
        self.subscriptions.replay(&mut send);
        if let Some(caching) = &self.caching {
            send(caching);
        }
        if self.transaction.is_some() {
            send(&write::request(&["MULTI"]));
        }
    }
}
