//! The errors that the proxy gives itself. `docs/guarantees.md` says what each prefix promises.

use super::schedule::{Stall, WaitFor};
use crate::command::Class;
use crate::resp::request::Request;
use crate::resp::write;

/// Nothing ran. Clients retry this prefix.
pub(super) const LOADING: &[u8] =
    b"-LOADING Masterline has no master for this request; it was not sent\r\n";
/// Nothing ran, but a client that reran its whole pipeline would repeat an earlier write.
pub(super) const NO_MASTER: &[u8] =
    b"-NOMASTER Masterline lost the master during this pipeline; this request did not run\r\n";
pub(super) const IN_DOUBT: &[u8] =
    b"-INDOUBT Masterline lost the master after sending this write; it may or may not have run\r\n";
pub(super) const HELD_LIMIT: &[u8] =
    b"-NOMASTER Masterline holds too many bytes of requests (limits.held)\r\n";
pub(super) const UNGUARDED: &[u8] =
    b"-NOPERM Masterline needs this user to have the right to WAIT, because the \
    route's durability is replicated; this write did not run\r\n";
pub(super) const DENIED: &[u8] =
    b"-DENIED Redis asks for no password, so Masterline serves only clients on \
    its own host. Set a password on Redis, or allow_passwordless_remote on the route\r\n";
pub(super) const UNAUTHENTICATED_FLOOD: &[u8] =
    b"-NOAUTH Masterline takes at most 1 MiB of requests from a client that does not log in\r\n";
const NO_DESCRIPTOR: &[u8] =
    b"-ERR max number of clients reached: Masterline is at its limit on open files, and has \
    no connection to Redis for this request; it was not sent\r\n";

// The next three errors are given as Redis words them.
pub(super) const MAX_CLIENTS: &[u8] = b"-ERR max number of clients reached\r\n";
pub(super) const READ_ONLY: &[u8] = b"-READONLY You can't write against a read only replica.\r\n";
pub(super) const EXEC_ABORT: &[u8] =
    b"-EXECABORT Transaction discarded because of previous errors.\r\n";

/// The error for a request that stalls because there is no room for its link.
pub(super) fn shortage(stall: Stall) -> Option<&'static [u8]> {
    match stall.reason()? {
        WaitFor::Descriptor => Some(NO_DESCRIPTOR),
        WaitFor::Slot => Some(MAX_CLIENTS),
        _ => None,
    }
}

/// The replies to requests that fail as one: those before the last as Redis would accept them, and
/// then the error.
pub(super) fn failure(requests: &[u8], preface: u32, error: &[u8]) -> Vec<u8> {
    let opens =
        |request: &Request<'_>| matches!(request.command().class(), Class::Multi | Class::Caching);
    let opening = Request::each(requests)
        .take(preface as usize)
        .take_while(opens);
    replies(opening.count(), preface, error)
}

/// The INDOUBT reply for a write, whose preface can only be a MULTI and the commands that it queued.
pub(super) fn in_doubt(preface: u32) -> Vec<u8> {
    replies(usize::from(preface > 0), preface, IN_DOUBT)
}

fn replies(opening: usize, preface: u32, error: &[u8]) -> Vec<u8> {
    let queued = write::QUEUED.repeat(preface as usize - opening);
    [&write::OK.repeat(opening), &queued, error].concat()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::write::words;

    #[test]
    fn a_transaction_that_fails_has_a_reply_for_each_of_its_requests() {
        let requests = ["CLIENT CACHING yes", "MULTI", "GET k", "EXEC"]
            .map(words)
            .concat();
        assert_eq!(
            failure(&requests, 3, b"-E\r\n"),
            b"+OK\r\n+OK\r\n+QUEUED\r\n-E\r\n"
        );
        assert_eq!(in_doubt(0), IN_DOUBT);
        assert_eq!(in_doubt(2), [b"+OK\r\n+QUEUED\r\n", IN_DOUBT].concat());
    }
}
