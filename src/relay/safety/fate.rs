//! What becomes of the requests on a link that is lost, or that must not send them after all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::command::{Class, Traits};
use crate::policy::InDoubt;
use crate::relay::client::{Client, Clients, Life, Stage};
use crate::relay::context::Context;
use crate::relay::errors::{self, IN_DOUBT, NO_MASTER};
use crate::relay::key::ClientKey;
use crate::relay::pool::{Aux, Link, Loss, Mode, Origin, Recall, Recalled, Sent};
use crate::stats::CloseReason;

/// Redis closes a subscriber that falls behind; its link shows that only once it is read again.
const RECENTLY: Duration = Duration::from_secs(5);

/// Whether a request may have run, and must not run again.
pub(in crate::relay) fn is_in_doubt(recalled: &Recalled<'_>) -> bool {
    recalled.sent
        && recalled
            .entry
            .request()
            .is_some_and(|sent| sent.writes() && !sent.blocks())
}

pub(in crate::relay) fn by_client(recall: &Recall) -> BTreeMap<ClientKey, Vec<Recalled<'_>>> {
    let mut clients = BTreeMap::<_, Vec<_>>::new();
    for recalled in recall.iter() {
        if let Some(client) = recalled.entry.client() {
            clients.entry(client).or_default().push(recalled);
        }
    }
    clients
}

/// Returns to their clients the requests that the socket has not begun to take.
pub(in crate::relay) fn unsend(link: &mut Link, clients: &mut Clients, cx: &mut Context) {
    if link.is_closed() || !link.log().has_unsent_request() {
        return;
    }
    let recall = link.recall(
        |entry, begun| entry.request().is_some() && !begun,
        clients,
        cx,
    );
    for (key, requests) in by_client(&recall) {
        settle(
            &mut clients[key],
            &requests,
            Loss::Dropped,
            InDoubt::Error,
            cx,
        );
    }
    recall.discard(&mut cx.buffers);
}

/// The clients that have only reads on a link, and not the request that it is answering.
pub(in crate::relay) fn movable(link: &Link) -> BTreeSet<ClientKey> {
    let (mut readers, mut fixed) = (BTreeSet::new(), BTreeSet::new());
    for (at, entry) in link.log().entries().iter().enumerate() {
        let read = entry
            .request()
            .is_some_and(|sent| sent.mode == Mode::Plain && !sent.writes());
        let set = if read && at > 0 {
            &mut readers
        } else {
            &mut fixed
        };
        set.extend(entry.client());
    }
    &readers - &fixed
}

/// Fails those of one client's requests that cannot be sent again, and returns the rest to its inbox.
pub(in crate::relay) fn settle(
    client: &mut Client,
    requests: &[Recalled<'_>],
    loss: Loss,
    in_doubt: InDoubt,
    cx: &mut Context,
) {
    if client.is_closed() {
        return;
    }
    // A read before a write in doubt would see that write if it were sent again.
    let (failed, again) = requests.split_at(
        requests
            .iter()
            .rposition(is_in_doubt)
            .map_or(0, |at| at + 1),
    );
    let untested =
        |recalled: &Recalled<'_>| matches!(recalled.entry.origin, Origin::For(_, Aux::RefusalTest));
    if !failed.is_empty() || requests.iter().any(untested) {
        client.cancel_retry(cx);
    }
    let (mut bytes, mut resent, mut suspect) = (Vec::new(), 0, false);
    for (recalled, sent) in clients_own(again) {
        match sent.mode {
            Mode::Exclusive => client.set_stage(Stage::Unsent),
            _ => bytes.extend_from_slice(recalled.request),
        }
        resent += u64::from(recalled.sent);
        suspect |= recalled.sent && !sent.blocks();
    }
    client.take_back(&bytes);
    cx.count(|cost| cost.resent = resent);
    for (recalled, sent) in clients_own(failed) {
        fail_sent(client, sent, recalled.request, in_doubt, cx);
    }
    client.retry_if_drained(cx);
    if suspect && loss == Loss::Broken {
        client.handle_break(cx);
    }
}

/// Why a client cannot go on without its own link, if it cannot. `cut_off` says that the link was
/// working until the server or the network ended it.
pub(in crate::relay) fn cannot_move(
    client: &Client,
    link: &Link,
    cut_off: bool,
    cx: &Context,
) -> Option<CloseReason> {
    let session = client.session();
    let resumed_recently = link
        .resumed_at()
        .is_some_and(|time| !cx.has_passed(time, RECENTLY));
    let fell_behind = link.is_paused() || (cut_off && resumed_recently);
    let leaving = link.is_half_closed() && client.life() != Life::Open;
    if leaving && (unanswered(link).is_some() || session.is_fragile()) {
        Some(if client.life() == Life::HalfClosed {
            CloseReason::Left
        } else {
            CloseReason::Drain
        })
    } else if session.is_fragile() {
        Some(CloseReason::StateLost)
    } else if session.is_listening() && fell_behind {
        Some(CloseReason::BacklogLimit)
    } else {
        (client.exclusive()?.is_partly_confirmed()).then_some(CloseReason::PartlyAnswered)
    }
}

/// The first of a client's requests on a link.
pub(in crate::relay) fn unanswered(link: &Link) -> Option<Sent> {
    link.log()
        .entries()
        .iter()
        .find_map(|entry| entry.request())
}

fn clients_own<'a>(requests: &'a [Recalled<'a>]) -> impl Iterator<Item = (&'a Recalled<'a>, Sent)> {
    requests
        .iter()
        .filter_map(|recalled| Some((recalled, recalled.entry.request()?)))
}

/// Answers a write that may have run, or a read that was sent before one.
fn fail_sent(client: &mut Client, sent: Sent, request: &[u8], in_doubt: InDoubt, cx: &mut Context) {
    if client.is_closed() {
        return;
    }
    cx.count(|cost| {
        *(if sent.writes() {
            &mut cost.in_doubt
        } else {
            &mut cost.expired
        }) = 1
    });
    if in_doubt == InDoubt::Close || sent.command.has(Traits::STOPS_SERVER) {
        return client.close(CloseReason::InDoubt, cx);
    }
    let answer = errors::failure(
        request,
        sent.preface,
        if sent.writes() { IN_DOUBT } else { NO_MASTER },
    );
    cx.stats.count_reply(sent.command, sent.preface, &answer);
    if !sent.is_muted() {
        client.push_reply(&answer, cx);
    }
    if sent.mode == Mode::Exclusive {
        client.spend_flags(sent.command);
        let ended = (sent.command.class() == Class::Exec)
            .then(|| client.change_session(|it| it.end_transaction()));
        if ended
            .flatten()
            .is_some_and(|transaction| transaction.changes_session())
        {
            return client.close(CloseReason::StateLost, cx);
        }
        client.complete_exclusive(sent.preface + 1, cx);
    }
    client.hold().end();
    client.poison(false);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;
    use crate::resp::write::words;

    /// The replies and the inbox of a client whose link broke when it had taken `sent` requests.
    fn fate(lines: &[&str], sent: usize) -> (Vec<u8>, Vec<u8>) {
        let mut bench = Bench::new();
        let key = bench.client(lines);
        let own = bench.send(key);
        let Bench {
            pool, clients, cx, ..
        } = &mut bench;
        pool[own].handle_written(lines[..sent].iter().map(|line| words(line).len()).sum(), cx);
        pool.close(own, Loss::Broken, cx);
        let recall = pool[own].recall(|_, _| true, clients, cx);
        settle(
            &mut clients[key],
            &by_client(&recall)[&key],
            Loss::Broken,
            InDoubt::Error,
            cx,
        );
        (
            clients[key].outbox().sendable().to_vec(),
            clients[key].inbox().to_vec(),
        )
    }

    #[test]
    fn a_sent_write_fails_with_the_reads_before_it_and_the_rest_go_back() {
        let lines = ["GET a", "INCR n", "GET b", "INCR m"];
        assert_eq!(fate(&lines, 1), (vec![], lines.map(words).concat()));
        assert_eq!(
            fate(&lines, 3),
            (
                [NO_MASTER, IN_DOUBT].concat(),
                ["GET b", "INCR m"].map(words).concat()
            )
        );
    }

    #[test]
    fn a_blocking_pop_is_reissued_and_another_exclusive_write_is_not() {
        assert_eq!(fate(&["BLPOP q 0"], 1), (vec![], words("BLPOP q 0")));
        assert_eq!(fate(&["FLUSHALL"], 1), (IN_DOUBT.to_vec(), vec![]));
    }
}
