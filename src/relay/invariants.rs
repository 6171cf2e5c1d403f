//! What must hold between any two calls into a relay. The simulation and the fuzzer check it.

use std::collections::BTreeMap;

use super::Relay;
use super::budget::Charge;
use super::client::{Client, Life, Stage};
use super::key::{ClientKey, LinkKey};
use super::pool::{Lane, Link, Mode, Phase, Service, Use};
use super::schedule::Stall;

/// For each client: the link that owes it replies, how many, and their requests' bytes.
type Owed = BTreeMap<ClientKey, (LinkKey, u32, usize)>;

pub(super) fn check(relay: &Relay) {
    assert!(
        !relay.cx.schedule.has_teardown(),
        "a teardown was left undone"
    );
    let mut owed = Owed::new();
    relay
        .pool
        .links()
        .for_each(|link| check_link(relay, link, &mut owed));
    relay
        .clients
        .values()
        .for_each(|client| check_client(relay, client, &owed));

    let charged =
        |part: fn(Charge) -> usize| relay.clients.values().map(|it| part(it.charge())).sum();
    let total = Charge {
        requests: charged(|it| it.requests),
        replies: charged(|it| it.replies),
    };
    assert_eq!(total, relay.budget.own(), "the charges do not add up");
    let open = relay.pool.links().filter(|link| !link.is_closed());
    let loads = open
        .flat_map(|link| link.log().entries())
        .filter(|it| it.service() == Some(Service::ScriptLoad));
    assert_eq!(
        loads.count(),
        relay.loader.unanswered(),
        "scripts are awaited that are on no link"
    );
    assert_eq!(
        relay.upstream.is_guard_stuck(),
        relay.safety.guard().is_stuck()
    );
    assert!(relay.pool.is_capacity_counted(), "the slots do not add up");
    for profile in relay.pool.profiles().keys() {
        let clients = relay
            .clients
            .values()
            .filter(|client| client.profile() == profile);
        assert_eq!(clients.count(), relay.pool.profiles().clients(profile));
    }
}

fn check_link(relay: &Relay, link: &Link, owed: &mut Owed) {
    let (key, log, profiles) = (link.key(), link.log(), relay.pool.profiles());
    assert!(
        log.is_consistent(link.is_tunnel()),
        "a log does not add up: {link:?}"
    );
    for (client, length) in log
        .entries()
        .iter()
        .filter_map(|it| Some((it.client()?, it.length)))
    {
        let (on, count, bytes) = owed.entry(client).or_insert((key, 0, 0));
        assert_eq!(*on, key, "a client has requests on two links");
        (*count, *bytes) = (*count + 1, *bytes + length);
        let allowed = match link.usage() {
            _ if link.is_closed() => false,
            Use::Owned(owned) => owned.client() == client,
            Use::Shared(_) | Use::Lent => true,
            Use::Spare | Use::Admission | Use::GuardProbe => false,
        };
        assert!(
            allowed,
            "a request is on a link that is not for it: {link:?}"
        );
    }
    let writes = log
        .entries()
        .iter()
        .filter_map(|it| it.request())
        .any(|sent| sent.writes());
    match link.usage() {
        _ if link.is_closed() => assert!(
            relay.cx.schedule.will_flush(key),
            "a closed link keeps its socket"
        ),
        Use::Owned(owned) => assert_eq!(relay.clients[owned.client()].route().own(), Some(key)),
        Use::Shared(_) | Use::Spare | Use::Lent => {
            assert!(
                !link.has_session_state(),
                "a link without an owner has state: {link:?}"
            );
            assert!(
                !(writes && link.usage() == Use::Shared(Lane::Reads)),
                "a write is among the reads"
            );
        }
        Use::Admission => assert_eq!(relay.admission.link(), Some(key)),
        Use::GuardProbe => assert!(relay.safety.guard().is_stuck(), "writes pass a failed WAIT"),
    }
    let spare = profiles.spare(link.profile()).any(|other| other == key);
    assert_eq!(
        spare,
        link.usage() == Use::Spare && link.is_ready(),
        "{link:?}"
    );
    if link.is_paused() && !link.is_closed() && !matches!(link.phase(), Phase::Finishing(_)) {
        let reader = link.reader().map(|reader| &relay.clients[reader]);
        assert!(
            reader.is_some_and(|it| it.outbox().is_jammed() && !it.is_closed()),
            "nothing will resume {link:?}"
        );
    }
}

fn check_client(relay: &Relay, client: &Client, owed: &Owed) {
    let (key, route, schedule) = (client.key(), client.route(), &relay.cx.schedule);
    let (count, bytes) = route.in_flight();
    assert_eq!(
        owed.get(&key).copied(),
        route.busy().map(|link| (link, count, bytes))
    );
    assert!(
        route
            .own()
            .is_none_or(|own| relay.pool[own].owner() == Some(key))
    );
    assert!(
        client.outbox().is_consistent(),
        "an outbox's marks are out of order: {client:?}"
    );
    assert!(
        client.outbox().retry().is_none() || count > 0,
        "a retry waits for no reply"
    );
    if client.is_closed() {
        assert!(
            route.own().is_none() && client.exclusive().is_none(),
            "a closed client keeps something"
        );
        return assert!(
            client.life() != Life::Gone || count > 0 || schedule.is_woken(key),
            "a client is never freed"
        );
    }
    let entries = route
        .busy()
        .into_iter()
        .flat_map(|link| relay.pool[link].log().entries());
    let exclusive = entries
        .filter_map(|it| it.request())
        .filter(|it| it.client == key && it.mode == Mode::Exclusive);
    let stage = client.exclusive().map(|head| head.stage());
    assert_eq!(
        exclusive.count(),
        usize::from(stage == Some(Stage::Sent)),
        "{client:?}"
    );
    assert!(stage != Some(Stage::Withheld) || client.outbox().withheld_pop().is_some());
    assert!(stage != Some(Stage::Refused) || client.outbox().retry().is_some());
    assert!(client.exclusive_request().0.len() <= client.inbox().len());

    let due = match client.stall() {
        _ if schedule.is_woken(key) => true,
        Stall::Input => true,
        Stall::Link(_) | Stall::Held(_) => schedule.waiters().contains(key),
        Stall::Reply => {
            let own_is_busy = route.own().is_some_and(|own| {
                !relay.pool[own].log().is_empty() || relay.pool[own].log().unwritten() > 0
            });
            count > 0
                || own_is_busy
                || client.outbox().has_withheld()
                || client.outbox().is_mid_frame()
        }
    };
    assert!(due, "nothing will wake {client:?}");
}
