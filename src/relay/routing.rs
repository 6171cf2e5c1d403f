//! Decides which kind of link a job goes on, and how many requests may follow it there.

use std::time::Instant;

use super::client::Client;
use super::key::LinkKey;
use super::plan::Job;
use super::pool::{Lane, Link, Mode, Pool, Reach, Use};
use super::schedule::Stall;
use super::upstream::Limit;
use crate::command::{Class, Traits};
use crate::resp::is_word;
use crate::resp::request::{Bounds, Request};

/// A request of this size goes on a private link, so that nobody waits behind it and a limit of
/// the server's closes nobody else's link. So do the requests of a client this far behind.
pub(super) const BULK: usize = 256 * 1024;
/// How many bytes one client may have on a shared link, or unwritten on its own.
const WINDOW_BYTES: usize = 1 << 20;
/// How many requests of a pipeline are looked at to choose its lane.
const LOOK_AHEAD: usize = 64;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Choice {
    /// Behind the client's earlier requests.
    Follow(LinkKey),
    Shared(Lane),
    Own,
}

#[inline]
pub(super) fn choose(
    client: &Client,
    job: &Job,
    pool: &Pool,
    limit: Limit,
    now: Instant,
) -> Result<Choice, Stall> {
    let behind = client.outbox().is_jammed() && client.outbox().len() >= BULK;
    let private = job.private
        || job.length >= BULK
        || behind
        || client.window().is_suspect()
        || client.session().needs_link();
    let lane = match limit {
        _ if private => None,
        Limit::None => Some(Lane::General),
        _ => cautious_lane(client, job, limit),
    };
    let Some(link) = client.route().busy().map(|busy| &pool[busy]) else {
        return Ok(lane.map_or(Choice::Own, Choice::Shared));
    };
    let fits = match (link.usage(), lane) {
        (Use::Shared(on), Some(lane)) => {
            (on == lane || (on == Lane::General && limit != Limit::Set)) && !link.is_stalled(now)
        }
        (Use::Owned(owned), _) => !owned.is_half_closed(),
        _ => false,
    };
    match fits && link.is_ready() && link.profile() == client.profile() {
        true => Ok(Choice::Follow(link.key())),
        false => Err(Stall::Reply),
    }
}

/// How far the requests behind a job may go with it, or that the link has no room even for the job.
#[inline]
pub(super) fn reach(
    client: &Client,
    job: &Job,
    link: &Link,
    limit: Limit,
    longest: usize,
) -> Result<Reach, Stall> {
    let (count, bytes) = client.route().in_flight();
    let (lane, room, bytes, longest) = match link.usage() {
        Use::Shared(lane) => (
            Some(lane),
            client.window().requests().saturating_sub(count),
            bytes,
            longest.min(BULK),
        ),
        _ => (None, u32::MAX, link.log().unwritten(), longest),
    };
    if room == 0 || bytes >= WINDOW_BYTES {
        return Err(Stall::Reply);
    }
    let one_by_one =
        job.mode != Mode::Plain || (limit == Limit::Set && lane == Some(Lane::General));
    Ok(Reach {
        requests: if one_by_one { 1 } else { room },
        bytes: WINDOW_BYTES,
        bounds: Bounds::new(longest, true),
        writes: lane != Some(Lane::Reads)
            && !client.inbox().is_poisoned()
            && !link.confirmation().is_forbidden(),
    })
}

/// Redis may close a connection for the size of its replies, which must cost no other client's write.
/// So reads keep apart, and where a limit is known, only writes with small replies share the rest.
#[cold]
fn cautious_lane(client: &Client, job: &Job, limit: Limit) -> Option<Lane> {
    let (own, rest) = client.inbox().split_at(job.length);
    // Changing lanes costs a round trip, so a pipeline is judged as a whole when it starts.
    let ahead = if client.route().busy().is_none() {
        LOOK_AHEAD
    } else {
        0
    };
    let mut followers = Request::each(rest).take(ahead);
    if client.window().may_overflow_links() {
        None
    } else if !job.leads_to_write() && followers.all(|request| !request.command().class().writes())
    {
        Some(Lane::Reads)
    } else {
        let mut all = Request::each(own).chain(Request::each(rest).take(ahead));
        (limit == Limit::Unknown || all.all(has_small_reply)).then_some(Lane::General)
    }
}

fn has_small_reply(request: Request<'_>) -> bool {
    let command = request.command();
    let asks_for_data = || {
        request
            .arguments()
            .skip(3)
            .any(|option| is_word(option, "get"))
    };
    match command.class() {
        Class::Write => {
            !(command.has(Traits::RETURNS_DATA)
                || (command.has(Traits::MAY_RETURN_DATA) && asks_for_data()))
        }
        class => matches!(
            class,
            Class::Publish | Class::Multi | Class::Exec | Class::ScriptFlush
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::Choice::{Own, Shared};
    use super::Lane::{General, Reads};
    use super::*;
    use crate::relay::fixture::Bench;

    #[test]
    fn a_limit_on_replies_keeps_large_ones_away_from_other_clients_writes() {
        let mut bench = Bench::new();
        for (lines, unknown, set) in [
            (&["GET a", "HGETALL b"][..], Shared(Reads), Shared(Reads)),
            (&["SET get get", "INCR n"], Shared(General), Shared(General)),
            (
                &["MULTI", "INCR n", "EXEC"],
                Shared(General),
                Shared(General),
            ),
            (&["SET a 1 GET"], Shared(General), Own),
            (&["LPOP q"], Shared(General), Own),
            (&["GET a", "SET a 1"], Shared(General), Own),
        ] {
            let client = bench.client(lines);
            let job = bench.plan(client);
            let choice = |limit| {
                choose(
                    &bench.clients[client],
                    &job,
                    &bench.pool,
                    limit,
                    bench.cx.now,
                )
                .unwrap()
            };
            let choices = [Limit::None, Limit::Unknown, Limit::Set].map(choice);
            assert_eq!(choices, [Shared(General), unknown, set], "{lines:?}");
        }
    }
}
