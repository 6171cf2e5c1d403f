//! Tells the errors that mean "not here, not now" from those that are a request's answer.
//!
//! A refusal proves nothing about the requests behind it. Their replies wait in the outbox until
//! all have come. If none was a write that ran, they are all withdrawn and the requests go back to
//! the inbox. Otherwise a retry would reorder them, and the client gets what Redis answered. So it
//! does if a push comes among them, which cannot be asked for again.

use crate::command::Class;
use crate::relay::pool::{Mode, Sent};
use crate::resp::error::ServerError;
use crate::resp::reply;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Refusal {
    /// The node is not the master.
    Replica,
    Loading,
    /// `min-replicas-to-write`, while the replicas are still moving to a new master.
    NoReplicas,
    /// A read that was answered, but perhaps after another node had taken over.
    Stale,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::relay) struct Expectation {
    /// The node is meant to refuse writes.
    pub read_only: bool,
    pub new_master: bool,
}

pub(in crate::relay) fn classify(
    sent: Sent,
    frame: &[u8],
    expected: Expectation,
) -> Option<Refusal> {
    let last = reply::last_error(frame, sent.preface)?;
    let judge = |error| judge(error, sent, expected);
    if sent.command.class() != Class::Exec {
        return judge(ServerError::classify(last)?);
    }
    ServerError::classify(last).filter(|&error| error == ServerError::ExecAbort)?;
    match ServerError::cause_of_abort(last) {
        Some(cause) => judge(cause),
        None => reply::frames(frame)
            .filter_map(ServerError::classify)
            .find_map(judge),
    }
}

fn judge(error: ServerError, sent: Sent, expected: Expectation) -> Option<Refusal> {
    let class = sent.command.class();
    match error {
        ServerError::Loading => Some(Refusal::Loading),
        ServerError::MasterDown => Some(Refusal::Replica),
        ServerError::Demoted if sent.mode == Mode::Exclusive => Some(Refusal::Replica),
        _ if expected.read_only => None,
        ServerError::ReadOnly | ServerError::Redirect => Some(Refusal::Replica),
        ServerError::ReadOnlyInScript if matches!(class, Class::Script { .. }) => {
            Some(Refusal::Replica)
        }
        ServerError::Demoted if class == Class::Wait => Some(Refusal::Replica),
        ServerError::NoReplicas if expected.new_master => Some(Refusal::NoReplicas),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    #[test]
    fn a_refusal_is_found_in_a_reply_or_an_aborted_transaction_but_not_among_results() {
        let (set, transaction) = (&["SET k v"][..], &["MULTI", "SET k v", "EXEC"][..]);
        let aborted = "+OK\r\n-READONLY no\r\n-EXECABORT Transaction discarded because of previous errors.\r\n";
        let unwaited = "-ERR WAIT cannot be used with replica instances.\r\n";
        let mut bench = Bench::new();
        for (lines, frame, read_only, refusal) in [
            (set, "-READONLY no\r\n", false, Some(Refusal::Replica)),
            (set, "-READONLY no\r\n", true, None),
            (&["WAIT 1 25"], unwaited, false, Some(Refusal::Replica)),
            (&["WAIT 1 25"], unwaited, true, None),
            (
                set,
                "-NOREPLICAS Not enough good replicas to write.\r\n",
                false,
                None,
            ),
            (transaction, aborted, false, Some(Refusal::Replica)),
            (
                transaction,
                "+OK\r\n+QUEUED\r\n*1\r\n-READONLY no\r\n",
                false,
                None,
            ),
        ] {
            let (key, expected) = (
                bench.client(lines),
                Expectation {
                    read_only,
                    new_master: false,
                },
            );
            assert_eq!(
                classify(bench.plan(key).sent(key), frame.as_bytes(), expected),
                refusal,
                "{frame}"
            );
        }
    }
}
