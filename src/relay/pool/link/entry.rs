//! What a link remembers of each request until its reply.

use bitflags::bitflags;

use crate::command::Command;
use crate::relay::key::ClientKey;

/// A request in a link's log, or several that are answered as one.
#[derive(Clone, Copy, Debug)]
pub(in crate::relay) struct Entry {
    pub length: usize,
    pub origin: Origin,
}

const _: () = assert!(size_of::<Entry>() <= 24);

#[derive(Clone, Copy, Debug)]
pub(in crate::relay) enum Origin {
    Client(Sent),
    /// The proxy's, on behalf of a client that waits for the reply.
    For(ClientKey, Aux),
    Proxy(Service),
    /// Nobody wants the reply, nor the `preface` replies before it.
    Discard {
        preface: u32,
    },
}

/// A client's request. All that decides its fate is fixed when it is put on the link.
#[derive(Clone, Copy, Debug)]
pub(in crate::relay) struct Sent {
    pub client: ClientKey,
    /// How many replies come before the last: a whole transaction is one entry.
    pub preface: u32,
    pub command: Command,
    pub mode: Mode,
    pub flags: Flags,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Mode {
    Plain,
    /// Sent inside MULTI, so it has no effect yet.
    Queued,
    /// CLIENT SETINFO: plain, but recorded in the session.
    SetInfo,
    Exclusive,
}

bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(in crate::relay) struct Flags: u8 {
        const WRITES = 1;
        /// The request blocks, and is reissued if its link is lost.
        const BLOCKS = 1 << 1;
        /// The client asked for no reply.
        const MUTED = 1 << 2;
        /// The request is a sample for the latency metrics.
        const TIMED = 1 << 3;
        /// The request's reply may show that Redis has accepted a script that is new to the proxy.
        const NEW_SCRIPT = 1 << 4;
        /// The request is an EXEC whose commands have changed the session.
        const CHANGES_SESSION = 1 << 5;
        /// The request's reply must not say that the master is a replica.
        const NAMES_ROLE = 1 << 6;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Aux {
    /// Asks for the last id of a stream.
    Anchor,
    /// A replicated no-op that raises the link's offset for a WAIT.
    Fence,
    /// Tells whether a script's error was the node's own.
    RefusalTest,
    /// Reads a watched key on a master that is about to be replaced.
    Snapshot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Service {
    /// Sets up the link. A refusal is final.
    Setup,
    /// A command of a transaction that is being replayed.
    Requeue,
    /// Reads a watched key again, to compare it with the snapshot.
    Compare,
    Hello,
    /// Stands in for a HELLO that the server refuses.
    Role,
    /// Asks whether a new client needs a password.
    Admission,
    ScriptLoad,
    /// The guard's WAIT.
    Confirm,
    /// Finds out whether WAIT is allowed.
    MayWait,
    ReplyLimit,
}

impl Entry {
    /// The client that waits for the reply.
    #[inline]
    pub fn client(&self) -> Option<ClientKey> {
        match self.origin {
            Origin::Client(Sent { client, .. }) | Origin::For(client, _) => Some(client),
            Origin::Proxy(_) | Origin::Discard { .. } => None,
        }
    }

    #[inline]
    pub fn request(&self) -> Option<Sent> {
        match self.origin {
            Origin::Client(sent) => Some(sent),
            _ => None,
        }
    }

    pub fn service(&self) -> Option<Service> {
        match self.origin {
            Origin::Proxy(service) => Some(service),
            _ => None,
        }
    }

    pub fn preface(&self) -> u32 {
        match self.origin {
            Origin::Client(Sent { preface, .. }) | Origin::Discard { preface } => preface,
            Origin::For(..) | Origin::Proxy(_) => 0,
        }
    }
}

impl Sent {
    #[inline]
    pub fn writes(&self) -> bool {
        self.flags.contains(Flags::WRITES)
    }

    pub fn blocks(&self) -> bool {
        self.flags.contains(Flags::BLOCKS)
    }

    pub fn is_muted(&self) -> bool {
        self.flags.contains(Flags::MUTED)
    }

    /// Whether the request's reply, unless that is an error, can be passed on without a look.
    #[inline]
    pub fn is_ordinary(&self) -> bool {
        self.mode == Mode::Plain
            && self.preface == 0
            && !self
                .flags
                .intersects(Flags::MUTED | Flags::NEW_SCRIPT | Flags::NAMES_ROLE)
    }
}
