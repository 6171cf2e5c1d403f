//! WAIT and WAITAOF, which count from their own connection's last write.
//!
//! On the link that carried the client's last write they are true as they are. If that link is
//! shared they run there in short slices, while other clients use another. On any other link a
//! replicated no-op goes first, which lifts that link's offset past the write.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use crate::command::{Class, Command, Traits};
use crate::relay::client::{Client, Life};
use crate::relay::key::LinkKey;
use crate::relay::pool::{Pool, Use};
use crate::resp::request::Request;
use crate::resp::{integer, reply, write};

/// Is replicated, and changes nothing.
pub(in crate::relay) const FENCE: &[u8] =
    b"*3\r\n$7\r\nPUBLISH\r\n$19\r\n__masterline__:wait\r\n$0\r\n\r\n";
pub(in crate::relay) const SLICE: Duration = Duration::from_millis(10);
const BRIEF_MS: RangeInclusive<i64> = 1..=10_000;

/// How the WAIT at the head of a client's inbox can be made true.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::relay) enum Method {
    /// No WAIT can cover the writes, so answer that no replica has the writes.
    Deny,
    /// In slices, on this shared link.
    Visit(LinkKey),
    /// On the client's own link, behind a fence unless that link covers its writes.
    Fenced,
    /// As it is: the client has not written, or Redis will reject the request.
    Plain,
}

pub(in crate::relay) fn method(client: &Client, pool: &Pool) -> Method {
    let (writes, session) = (client.writes(), client.session());
    if !writes.has_written() || wanted(client.exclusive_request()).is_none() {
        return Method::Plain;
    }
    if writes.is_unprovable() {
        return Method::Deny;
    }
    let covering = writes.covering_link().and_then(|link| pool.open(link));
    let shared = covering.filter(|link| {
        matches!(link.usage(), Use::Shared(_))
            && link.is_ready()
            && link.profile() == client.profile()
    });
    match shared.filter(|_| !session.is_listening() && session.tracking().is_none()) {
        Some(link) => Method::Visit(link.key()),
        None => Method::Fenced,
    }
}

/// Whether a WAIT is true as it is on the client's own link, and soon over.
pub(in crate::relay) fn may_pipeline(client: &Client, request: Request<'_>, pool: &Pool) -> bool {
    let own = client.route().own().filter(|&own| pool[own].is_ready());
    let timeout = request.arguments().last().and_then(integer).unwrap_or(0);
    let brief =
        |wanted: [i64; 2]| BRIEF_MS.contains(&timeout) || wanted.iter().all(|&count| count <= 0);
    own.is_some()
        && own == client.writes().covering_link()
        && client.session().has_waited()
        && wanted(request).is_some_and(brief)
}

/// Whether a reply on this link ends only a slice of the client's wait.
pub(in crate::relay) fn needs_another_slice(
    client: &Client,
    link: LinkKey,
    answer: &[u8],
    now: Instant,
) -> bool {
    let request = client.exclusive_request();
    let Some(timeout) = client
        .blocking()
        .filter(|_| request.command().class() == Class::Wait)
    else {
        return false;
    };
    let got = reply::integer(answer)
        .into_iter()
        .chain(reply::elements(answer).filter_map(reply::integer));
    client.route().own() != Some(link)
        && client.life() == Life::Open
        && timeout.deadline().is_none_or(|deadline| now < deadline)
        && wanted(request).is_some_and(|wanted| {
            wanted
                .into_iter()
                .zip(got)
                .any(|(wanted, got)| got < wanted)
        })
}

/// What a blocking command answers when its time is up and nothing came.
pub(in crate::relay) fn timed_out(command: Command, resp3: bool) -> &'static [u8] {
    match command.class() {
        Class::Wait if command.has(Traits::WAITS_FOR_AOF) => b"*2\r\n:0\r\n:0\r\n",
        Class::Wait => b":0\r\n",
        _ => write::null_array(resp3),
    }
}

/// The counts that the request asks for; `None` if Redis will reject it.
fn wanted(request: Request<'_>) -> Option<[i64; 2]> {
    let number = |at| request.argument(at).and_then(integer);
    let (counts, timeout) = match (
        request.command().has(Traits::WAITS_FOR_AOF),
        request.count(),
    ) {
        (false, 3) => ([number(1)?, 0], number(2)?),
        (true, 4) => ([number(1)?, number(2)?], number(3)?),
        _ => return None,
    };
    (timeout >= 0).then_some(counts)
}

/// Whether a WAIT or a WAITAOF has counted as many replicas as it asked for.
pub(in crate::relay) fn is_met(request: Request<'_>, answer: &[u8]) -> bool {
    let wanted = request.argument(request.count().saturating_sub(2));
    let count = reply::integer(reply::elements(answer).last().unwrap_or(answer));
    count.is_some_and(|count| Some(count) >= wanted.and_then(integer))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;
    use crate::relay::pool::Lane;

    #[test]
    fn a_wait_follows_the_clients_last_write() {
        assert_eq!(
            FENCE,
            write::request(&["PUBLISH", "__masterline__:wait", ""])
        );
        let mut bench = Bench::new();
        let key = bench.client_with_exclusive("WAIT 2 100");
        let link = bench.own_link(key);
        let (client, pool, cx) = (&mut bench.clients[key], &mut bench.pool, &mut bench.cx);
        assert_eq!(method(client, pool), Method::Plain);
        client.writes_mut().handle_write(link);
        assert_eq!(method(client, pool), Method::Fenced);
        pool.disown(link, Some(client), Use::Shared(Lane::General), cx);
        assert_eq!(method(client, pool), Method::Visit(link));
        assert_eq!(
            [b":1\r\n", b":2\r\n"].map(|got| needs_another_slice(client, link, got, cx.now)),
            [true, false]
        );
        client.writes_mut().handle_switch(true);
        assert_eq!(method(client, pool), Method::Deny);
    }
}
