//! Why a question failed, and what that tells discovery about the peer.

use std::io::ErrorKind;

use super::query::{QueryError, Refusal};
use crate::discovery::{Cause, Problem};
use crate::net::DialError;
use crate::resp::error::ServerError;

#[derive(Debug)]
pub(super) enum QuestionError {
    /// The exchange itself failed.
    Query(QueryError),
    /// The peer answered, and the answer is of no use.
    Answer(Problem),
}

impl QuestionError {
    pub fn into_problem(self) -> Problem {
        let error = match self {
            Self::Answer(problem) => return problem,
            Self::Query(error) => error,
        };
        let (cause, summary) = match &error {
            QueryError::Dial(DialError::Connect(io))
                if io.kind() == ErrorKind::ConnectionRefused =>
            {
                (Cause::Gone, "is down")
            }
            QueryError::Dial(DialError::Tls(_) | DialError::TlsTimeout) => {
                (Cause::Tls, "is out of reach")
            }
            // With TLS 1.3, a refused client certificate shows only at the first read.
            QueryError::Io(io) if io.kind() == ErrorKind::InvalidData => {
                (Cause::Tls, "is out of reach")
            }
            QueryError::Io(_) | QueryError::Closed => (
                Cause::Tls,
                "drops new connections, as one that wants TLS or a client certificate does",
            ),
            QueryError::Dial(_) | QueryError::Timeout => (Cause::Unreachable, "is out of reach"),
            QueryError::Password => (Cause::Password, "refuses this proxy's login"),
            QueryError::TurnedAway(refusal) if refusal.kind() == ServerError::MaxClients => {
                (Cause::Full, "is full")
            }
            QueryError::Refused(refusal) => match refusal.kind() {
                ServerError::NoAuth => {
                    (Cause::Anonymous, "wants a password, and none is configured")
                }
                ServerError::NoPermission => {
                    (Cause::Acl, "gives this proxy's user too few ACL rights")
                }
                ServerError::Busy => (Cause::Busy, "is busy"),
                _ => (Cause::Unexpected, "does not answer as a sentinel"),
            },
            QueryError::TurnedAway(_) | QueryError::Malformed | QueryError::TooLarge => {
                (Cause::Unexpected, "is unusable")
            }
        };
        Problem::new(cause, format!("{summary}: {error}"))
    }
}

impl From<QueryError> for QuestionError {
    fn from(error: QueryError) -> Self {
        Self::Query(error)
    }
}

impl From<Refusal> for QuestionError {
    fn from(refusal: Refusal) -> Self {
        Self::Query(refusal.into())
    }
}

impl From<Problem> for QuestionError {
    fn from(problem: Problem) -> Self {
        Self::Answer(problem)
    }
}
