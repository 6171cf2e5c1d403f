//! Whom a link serves, and how far it has come in its life.

use std::time::Instant;

use crate::address::Address;
use crate::relay::key::ClientKey;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Phase {
    /// The link waits for its turn to be dialled.
    Queued(Address),
    Dialling,
    /// The handshake, or a session's replay, is under way.
    Handshake,
    Ready,
    /// The link takes no more requests, and closes when it owes nothing.
    Retiring,
    /// The link's master is replaced. It closes at the end of the frame under way, or at this time.
    Finishing(Instant),
    /// The link's master is replaced, and it waits unread for its turn to be closed.
    Superseded,
    /// The link's master is replaced. It closes once its subscriber has the last messages.
    Parting,
    Closed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Use {
    Shared(Lane),
    /// Kept for the next client that needs one.
    Spare,
    /// A spare that carries one client's login, and is spare again after the reply.
    Lent,
    Owned(Owned),
    /// Asks whether new clients need a password.
    Admission,
    /// Repeats the guard's WAIT until the replicas answer.
    GuardProbe,
}

/// Which requests a shared link carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Lane {
    General,
    /// Only reads, so that Redis may close it for the size of their replies and harm nobody.
    Reads,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) struct Owned {
    client: ClientKey,
    replay: Replay,
    sending: Sending,
    /// The link passes bytes both ways without matching replies to requests.
    tunnel: bool,
    /// The link shows its owner's library.
    setinfo_sent: bool,
    /// The server's id for the connection that invalidations are redirected to.
    redirect: Option<i64>,
}

/// What of the owner's session has yet to be sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Replay {
    Session,
    /// MULTI has been sent, and the queued commands have not.
    Queue,
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sending {
    Open,
    /// The sending side is to be shut, so that Redis gives up a blocked command.
    HalfClosed,
}

impl Phase {
    /// Whether the link will take no request again.
    pub fn is_ending(&self) -> bool {
        !matches!(
            self,
            Self::Queued(_) | Self::Dialling | Self::Handshake | Self::Ready
        )
    }

    /// Whether the link is to a master that has been replaced, and still open.
    pub fn is_left_behind(&self) -> bool {
        matches!(self, Self::Finishing(_) | Self::Superseded | Self::Parting)
    }
}

impl Owned {
    pub(in crate::relay::pool) fn new(client: ClientKey, replay: Replay) -> Self {
        Self {
            client,
            replay,
            sending: Sending::Open,
            tunnel: false,
            setinfo_sent: false,
            redirect: None,
        }
    }

    #[inline]
    pub fn client(&self) -> ClientKey {
        self.client
    }

    pub fn replay(&self) -> Replay {
        self.replay
    }

    pub fn set_replay(&mut self, replay: Replay) {
        self.replay = replay;
    }

    #[inline]
    pub fn is_half_closed(&self) -> bool {
        self.sending == Sending::HalfClosed
    }

    pub(super) fn half_close(&mut self) {
        self.sending = Sending::HalfClosed;
    }

    #[inline]
    pub fn is_tunnel(&self) -> bool {
        self.tunnel
    }

    pub(super) fn make_tunnel(&mut self) {
        self.tunnel = true;
    }

    /// Returns whether this is the first call.
    pub(super) fn begin_setinfo(&mut self) -> bool {
        !std::mem::replace(&mut self.setinfo_sent, true)
    }

    pub fn redirect(&self) -> Option<i64> {
        self.redirect
    }

    pub fn set_redirect(&mut self, redirect: Option<i64>) {
        self.redirect = redirect;
    }
}
