//! Decides what a sweep does with each link: probe it, find a way around it, or close it.

use std::time::Duration;

use super::client::{Client, Clients, Stage};
use super::context::Context;
use super::key::ClientKey;
use super::pool::{Lane, Link, Loss, Phase, Pool, Use};
use crate::timing::STRAGGLERS;

/// An idle link is probed this often, so that a dead one is found before a write is put on it.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// A link that nobody needs is closed after this.
const LINGER: Duration = Duration::from_secs(5);
/// How long the server gets to answer a handshake or a probe.
const HANDSHAKE: Duration = Duration::from_secs(5);
/// How long a master that is being replaced gets for an answer that is due.
const OVERDUE: Duration = Duration::from_millis(250);

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Upkeep {
    Nothing,
    /// Nothing yet, but look again soon.
    Watch,
    Close(Loss),
    Probe,
    /// The link's login was never sent, so no reply will make it spare again.
    TakeBack,
    /// Have another link show that the node answers, upon which stuck reads are moved.
    Bypass(Lane),
    /// Find out whether WAIT has been allowed since.
    CheckWait,
    /// Close the link, and answer its owner's blocked command as timed out.
    TimeOut(ClientKey),
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Conditions {
    /// The guard is armed, and it is time to see whether an ACL has changed.
    pub recheck_wait: bool,
    pub gate_open: bool,
    pub gate_shut: bool,
    pub short_of_room: bool,
}

pub(super) fn judge(
    link: &Link,
    pool: &Pool,
    clients: &Clients,
    conditions: Conditions,
    cx: &Context,
) -> Upkeep {
    let owes = !link.log().is_empty();
    let silent = cx.has_passed(link.active_at(), HANDSHAKE) && !link.is_paused();
    let owner = link.owner().and_then(|owner| clients.get(owner));
    match (link.phase(), link.usage()) {
        (Phase::Handshake, _) if owes && silent => Upkeep::Close(Loss::Broken),
        (Phase::Finishing(deadline), _) if cx.now >= *deadline => Upkeep::Close(Loss::Switched),
        (Phase::Parting, _) if cx.has_passed(link.active_at(), OVERDUE) => {
            Upkeep::Close(Loss::Switched)
        }
        _ if is_stranded(link, conditions, cx) => Upkeep::Close(Loss::Switched),
        (Phase::Retiring, _) if !owes => Upkeep::Close(Loss::Dropped),
        (Phase::Ready, Use::Lent) if !owes => Upkeep::TakeBack,
        (Phase::Ready, Use::GuardProbe) => Upkeep::Watch,
        (Phase::Ready, _) if silent && link.owes_only_probes() => Upkeep::Close(Loss::Broken),
        (Phase::Ready, Use::Shared(lane)) if owes && link.is_stalled(cx.now) => {
            match conditions.gate_open {
                true => Upkeep::Bypass(lane),
                false => Upkeep::Watch,
            }
        }
        (Phase::Ready, Use::Shared(_))
            if link.confirmation().is_forbidden()
                && conditions.recheck_wait
                && is_needed(link, pool) =>
        {
            Upkeep::CheckWait
        }
        (Phase::Ready, _) if !owes => judge_idle(link, owner, pool, conditions, cx),
        (Phase::Ready, Use::Owned(_)) => owner.map_or(Upkeep::Nothing, |owner| {
            judge_blocked(link, owner, conditions, cx)
        }),
        _ => Upkeep::Watch,
    }
}

/// No lease comes for what the link has read, so its requests must wait for a master like others.
fn is_stranded(link: &Link, conditions: Conditions, cx: &Context) -> bool {
    let overdue = |since| cx.has_passed(since, STRAGGLERS);
    conditions.gate_shut && link.unleased_since().is_some_and(overdue)
}

fn judge_blocked(link: &Link, owner: &Client, conditions: Conditions, cx: &Context) -> Upkeep {
    let sent = owner.exclusive().filter(|head| head.stage() == Stage::Sent);
    match sent.and_then(|head| head.blocking()?.deadline()) {
        // A master that has only stalled could still serve the pop, and the element would be lost.
        _ if conditions.gate_open || link.framer().is_mid_frame() => Upkeep::Nothing,
        Some(deadline) if cx.has_passed(deadline, OVERDUE) => Upkeep::TimeOut(owner.key()),
        Some(_) => Upkeep::Watch,
        None => Upkeep::Nothing,
    }
}

fn judge_idle(
    link: &Link,
    owner: Option<&Client>,
    pool: &Pool,
    conditions: Conditions,
    cx: &Context,
) -> Upkeep {
    let may_probe = owner.map(Client::session).is_none_or(|session| {
        let particular =
            session.is_listening() || session.transaction().is_some() || session.is_caching();
        !(particular || link.is_tunnel() || link.is_half_closed() || link.is_paused())
    });
    let in_the_way = conditions.short_of_room && link.usage() != Use::Admission;
    let unwanted =
        !link.confirmation().is_awaited() && (in_the_way || cx.has_passed(link.used_at(), LINGER));
    if owner.is_none() && unwanted && !is_needed(link, pool) {
        Upkeep::Close(Loss::Dropped)
    } else if may_probe && cx.has_passed(link.active_at(), KEEP_ALIVE) {
        Upkeep::Probe
    } else {
        Upkeep::Nothing
    }
}

/// The first shared link of a lane stays for as long as its profile has clients.
fn is_needed(link: &Link, pool: &Pool) -> bool {
    let (profiles, profile) = (pool.profiles(), link.profile());
    let first = |lane| profiles.shared(profile, lane).first() == Some(&link.key());
    profiles.clients(profile) > 0 && matches!(link.usage(), Use::Shared(lane) if first(lane))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;
    use crate::relay::pool::Service;

    #[test]
    fn an_idle_link_is_probed_and_closed_when_nobody_needs_it_or_it_does_not_answer() {
        let mut bench = Bench::new();
        let client = bench.client(&[]);
        let link = bench.own_link(client);
        let after = |bench: &mut Bench, span, short_of_room| {
            bench.cx.now += span;
            let conditions = Conditions {
                gate_shut: false,
                recheck_wait: true,
                gate_open: true,
                short_of_room,
            };
            judge(
                &bench.pool[link],
                &bench.pool,
                &bench.clients,
                conditions,
                &bench.cx,
            )
        };
        assert_eq!(after(&mut bench, KEEP_ALIVE, true), Upkeep::Probe);
        bench
            .pool
            .release(&mut bench.clients[client], true, &mut bench.cx);
        assert_eq!(
            after(&mut bench, Duration::ZERO, true),
            Upkeep::Close(Loss::Dropped)
        );
        assert_eq!(
            after(&mut bench, LINGER, false),
            Upkeep::Close(Loss::Dropped)
        );
        bench.pool[link].send_internal(Service::Hello, b"", &mut bench.cx);
        assert_eq!(
            after(&mut bench, HANDSHAKE, false),
            Upkeep::Close(Loss::Broken)
        );
    }
}
