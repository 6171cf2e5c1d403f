//! Why a switchover waits or fails.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use crate::address::Address;
use crate::net::{DialError, TlsError};
use crate::resp::error::ServerError;
use crate::sentinel::query::QueryError;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Tls(Arc<TlsError>),
    #[error("{0}: {1}")]
    Query(Address, Arc<QueryError>),
    #[error("{0} does not answer")]
    Silent(Address),
    #[error("{0} monitors {1:?}; name one of them with --master")]
    Name(Address, Vec<String>),
    #[error("{0} does not monitor this master")]
    Unmonitored(Address),
    #[error("no sentinel answers")]
    NoSentinel,
    #[error("{0} does not allow {1}; docs/switchover.md lists the rights that a switchover needs")]
    Forbidden(Address, String),
    #[error("another switchover is running")]
    Locked,
    #[error("the sentinel {0} is running a failover")]
    FailingOver(Address),
    #[error("the sentinel {0} has begun another failover")]
    Preempted(Address),
    #[error("the sentinels disagree: one names {0}, and another {1}")]
    Disagreement(Address, Address),
    #[error("{answering} of the sentinels answer, and a failover needs {needed}")]
    NoQuorum { answering: usize, needed: usize },
    #[error(
        "no sentinel is ready to lead: each is in TILT, or has no replica that it could promote"
    )]
    NoLeader,
    #[error("the sentinels name {0} as the master, but it is a replica")]
    NotMaster(Address),
    #[error("{0} is running a FAILOVER of its own")]
    HandingOver(Address),
    #[error("{0} has replica-read-only no, so it would go on taking writes as a replica")]
    Writable(Address),
    #[error("{0} has no replica that Sentinel could promote")]
    NoReplica(Address),
    #[error("{0} is not a replica of this master")]
    Stranger(Address),
    #[error("{0} has replica-priority 0, so Sentinel never promotes it")]
    Barred(Address),
    #[error("{0} is not replicating from the master")]
    Unlinked(Address),
    #[error("{0} is behind the master")]
    Behind(Address),
    #[error("the sentinels do not yet see {0} as the best replica")]
    Unfavoured(Address),
    #[error("a proxy is slow to hold its writes")]
    SlowProxy,
    #[error("interrupted; nothing is changed")]
    Interrupted,
    #[error("gave up after {0:?}, and the master has not moved: {1}")]
    GaveUp(Duration, Box<Error>),
    #[error("another failover or a restart came first; the master is {0}")]
    Overtaken(Address),
    #[error("no replica was promoted, and {0} is still the master: {1}")]
    Abandoned(Address, Box<Error>),
    #[error("the sentinel {0} has dropped the failover")]
    Dropped(Address),
    #[error("the sentinel {0} has promoted nobody in time")]
    Overdue(Address),
    #[error("{0} may lack writes")]
    Incomplete(Address),
    #[error("the promoted node was lost, and {0} is the master again")]
    Returned(Address),
    #[error("the master is now {master}, since {target} could not be promoted")]
    Elsewhere { master: Address, target: Address },
    #[error("{0} was lost after it became the master; Sentinel will replace it")]
    Died(Address),
    #[error("{0} is promoted, but the sentinels have not agreed on it")]
    Unsettled(Address),
    #[error("{0} is the master, but {1} took writes that it lacks")]
    Diverged(Address, Address),
    #[error("{0} may have a changed replica-priority, in memory or in its file; set it to {1}")]
    PriorityLeft(Address, u32),
}

impl Error {
    pub(super) fn query(at: &Address, cause: impl Into<QueryError>) -> Self {
        match cause.into() {
            QueryError::Timeout => Self::Silent(at.clone()),
            cause => Self::Query(at.clone(), cause.into()),
        }
    }

    /// Whether waiting may help.
    pub(super) fn may_pass(&self) -> bool {
        match self.cause() {
            Some(QueryError::Closed | QueryError::Io(_)) => true,
            Some(QueryError::Refused(refusal)) => {
                matches!(refusal.kind(), ServerError::Loading | ServerError::Busy)
            }
            _ => matches!(
                self,
                Self::Silent(_)
                    | Self::NoSentinel
                    | Self::FailingOver(_)
                    | Self::Disagreement(..)
                    | Self::NoQuorum { .. }
                    | Self::NoLeader
                    | Self::Unlinked(_)
                    | Self::Behind(_)
                    | Self::SlowProxy
                    | Self::Unfavoured(_)
                    | Self::Returned(_)
            ),
        }
    }

    /// Nothing answers at the address.
    pub(super) fn is_absence(&self) -> bool {
        match self.cause() {
            Some(QueryError::Dial(error)) => {
                !matches!(error, DialError::Tls(_) | DialError::TlsTimeout)
            }
            _ => matches!(self, Self::Silent(_)),
        }
    }

    /// The host says that no process listens there, which silence never proves.
    pub(super) fn is_death(&self) -> bool {
        matches!(self.cause(), Some(QueryError::Dial(DialError::Connect(error)))
            if error.kind() == ErrorKind::ConnectionRefused)
    }

    /// The peer answers, and does not accept the user.
    pub(super) fn is_denial(&self) -> bool {
        match self.cause() {
            Some(QueryError::Refused(refusal)) => {
                matches!(
                    refusal.kind(),
                    ServerError::NoAuth | ServerError::NoPermission
                )
            }
            cause => matches!(cause, Some(QueryError::Password)),
        }
    }

    fn cause(&self) -> Option<&QueryError> {
        match self {
            Self::Query(_, cause) => Some(cause),
            _ => None,
        }
    }
}

impl From<TlsError> for Error {
    fn from(error: TlsError) -> Self {
        Self::Tls(error.into())
    }
}
