//! Decides when a client or a link is left unread, without making others wait for long.

use super::client::{Client, Life, READ_AHEAD};
use super::feature::STRANGER_READ_AHEAD;
use super::pool::{Link, Phase, Pool};
use super::routing::BULK;
use super::schedule::Stall;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Pace {
    Read,
    Pause,
    /// The shared link carries only this client's requests. Make it the client's own, and judge again.
    Adopt,
}

/// How much of one client's replies the proxy will hold.
#[derive(Clone, Copy, Debug)]
pub(super) struct Room {
    pub limit: usize,
    /// The totals are running out.
    pub short: bool,
    /// A failover is under way.
    pub holding: bool,
}

#[inline]
pub(super) fn pauses_client(client: &Client, pool: &Pool) -> bool {
    match client.inbox().len() {
        ..READ_AHEAD => false,
        STRANGER_READ_AHEAD.. if pool.profile_of(client).owes_login() => true,
        // The client's bytes are dropped, or it may be writing a whole pipeline before it reads.
        _ if client.life() != Life::Open || client.outbox().is_jammed() => false,
        // A client that blocks or is held is read on, so that its leaving is noticed.
        _ => matches!(client.stall(), Stall::Reply | Stall::Link(_)) && client.blocking().is_none(),
    }
}

/// Whether to read on from a link whose next frame is for a client that is not reading.
pub(super) fn pace_link(link: &Link, client: &Client, room: Room) -> Pace {
    let backlog = client.outbox().sendable().len();
    let pause_if = |full| if full { Pace::Pause } else { Pace::Read };
    let least = if room.short { 1 } else { BULK.min(room.limit) };
    let confirming = link.confirmation().is_awaited();
    // The guard's WAIT is at most one batch away, and everybody's writes depend on it.
    if client.is_closed() || backlog < least || (confirming && backlog < room.limit) {
        return Pace::Read;
    }
    if *link.phase() == Phase::Handshake && !link.log().is_empty() {
        // These replies are the proxy's, and the client's next request waits for them.
        return Pace::Read;
    }
    if link.owner().is_some() {
        // What is left on the master at a switch is lost, so a hold takes in all that it may.
        return pause_if(!room.holding || room.short || backlog >= room.limit / 2);
    }
    let alone = (link.log().entries().iter())
        .all(|entry| entry.client().is_none_or(|other| other == client.key()));
    if alone && client.route().own().is_none() && link.is_ready() && !confirming {
        return Pace::Adopt;
    }
    // Others wait behind it. One that reads, however slowly, is not made to lose its reply.
    pause_if(backlog >= room.limit && !client.outbox().is_slow_reader())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    #[test]
    fn a_private_link_waits_for_its_client_except_to_empty_a_master_that_is_being_replaced() {
        for (backlog, short, holding, pace) in [
            (BULK - 1, false, false, Pace::Read),
            (BULK, false, false, Pace::Pause),
            (BULK, false, true, Pace::Read),
            (10, true, true, Pace::Pause),
        ] {
            let mut bench = Bench::new();
            let client = bench.client(&[]);
            let link = bench.own_link(client);
            bench.clients[client].push_reply(&vec![0; backlog], &mut bench.cx);
            let room = Room {
                limit: 8 * BULK,
                short,
                holding,
            };
            assert_eq!(
                pace_link(&bench.pool[link], &bench.clients[client], room),
                pace,
                "{room:?}"
            );
        }
    }

    #[test]
    fn a_stranger_is_not_read_on_for_not_reading() {
        let mut bench = Bench::new();
        let key = bench.client(&["GET k"].repeat(STRANGER_READ_AHEAD / 16));
        let Bench {
            pool, clients, cx, ..
        } = &mut bench;
        let client = &mut clients[key];
        client
            .outbox_mut()
            .handle_sent(0, Some(0), cx.now, &mut cx.buffers);
        assert!(!pauses_client(client, pool));
        pool.move_client(client, pool.profiles().initial());
        assert!(pauses_client(client, pool));
    }
}
