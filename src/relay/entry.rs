//! What a link remembers of each request until its reply.

use super::ClientId;
use crate::command::Command;

/// A request in a link's log, or several that are answered as one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Entry {
    pub length: usize,
    pub client: u32,
    /// How many replies come before the last: a whole transaction is one entry.
    pub preface: u32,
    pub command: Command,
    pub kind: Kind,
    pub writes: bool,
    /// The client asked for no reply.
    pub muted: bool,
    pub timed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Plain,
    /// Sent inside MULTI, so it has no effect yet.
    Queued,
    Solo,
    /// CLIENT SETINFO: plain, but recorded in the session.
    Library,
    /// Sent on a client's behalf, and counted as outstanding: the last id of a stream.
    Anchor,
    /// Likewise: a replicated no-op that raises the link's offset for a WAIT.
    Fence,
    /// Likewise: tells whether a script's error was the server's.
    Proof,
    /// Sets up the link. A refusal is final.
    Setup,
    /// A command of a transaction that is being replayed.
    Requeue,
    Hello,
    /// Stands in for a HELLO that the server refuses.
    Role,
    Screen,
    Script,
    /// The guard's WAIT.
    Confirm,
    /// Finds out whether WAIT is allowed.
    MayWait,
    /// Nobody wants the reply.
    Ignored,
}

impl Entry {
    /// A request of the proxy's own.
    pub fn own(kind: Kind, length: usize) -> Self {
        Self {
            length,
            client: u32::MAX,
            preface: 0,
            command: Command::UNKNOWN,
            kind,
            writes: false,
            muted: false,
            timed: false,
        }
    }

    /// The client that counts it as outstanding.
    #[inline]
    pub fn client(&self) -> Option<ClientId> {
        (self.client != u32::MAX).then_some(self.client as ClientId)
    }

    /// Whether a client sent it.
    pub fn is_request(&self) -> bool {
        matches!(
            self.kind,
            Kind::Plain | Kind::Queued | Kind::Solo | Kind::Library
        )
    }
}
