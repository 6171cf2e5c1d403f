//! Has each open WATCH read on the master while a failover holds its client, so that it can be
//! restored on the next. [`crate::session::Watched`] knows the requests.

use std::time::Duration;

use crate::command::Class;
use crate::relay::client::Client;
use crate::relay::context::Context;
use crate::relay::key::LinkKey;
use crate::relay::plan::Job;
use crate::relay::pool::{Aux, Lane, Link, Loss, Pool};
use crate::relay::schedule::{Stall, WaitFor};
use crate::relay::upstream::Upstream;
use crate::session::{Progress, Watch, Watched};
use crate::topology::Gate;

/// How soon to look again whether a link for the reads is ready.
const LOOK_AGAIN: Duration = Duration::from_millis(2);

/// A watching client sends nothing during a hold: what it read then would not be in the snapshot.
#[inline]
pub(in crate::relay) fn pass(client: &Client, job: &Job, upstream: &Upstream) -> Result<(), Stall> {
    let held = match client.session().watched() {
        Some(watched) if watched.is_being_read() => return Err(Stall::Reply),
        Some(watched) => !watched.is_lost() && !upstream.is_open(),
        None if job.class() != Class::Watch => false,
        None => !upstream.is_open() || upstream.topology().forewarned,
    };
    match held {
        true => Err(Stall::Held(WaitFor::Master)),
        false => Ok(()),
    }
}

/// Takes the step that the gate calls for, before the client's requests are looked at.
pub(in crate::relay) fn advance(
    client: &mut Client,
    pool: &mut Pool,
    upstream: &Upstream,
    cx: &mut Context,
) {
    let (session, route) = (client.session(), client.route());
    let Some(watched) = session.watched().filter(|_| route.busy().is_none()) else {
        return;
    };
    if watched.is_being_read() {
        // The link that it was read on is gone.
        return change(client, Watched::bind);
    }
    let Some(own) = route.own().filter(|&own| pool[own].is_ready()) else {
        return;
    };
    let particular = session.is_listening() || session.is_caching() || session.is_fragile();
    match upstream.topology().gate {
        // The failover came to nothing, and this link's watch has been spent on the check.
        Gate::Open if watched.is_carried() => pool.close(own, Loss::Dropped, cx),
        Gate::ReadsOnly { .. }
            if watched.may_be_carried() && client.is_settled() && !particular =>
        {
            let link = match session.transaction() {
                None => Ok(own),
                Some(_) => pool.shared_link(client.profile(), Lane::Reads, upstream, cx),
            };
            match link {
                Ok(link) => {
                    let requests = change(client, Watched::begin);
                    send(client, &requests, &mut pool[link], cx);
                }
                Err(Stall::Link(_)) => cx.schedule.set_alarm(client.key(), cx.now + LOOK_AGAIN),
                Err(_) => {}
            }
        }
        _ => {}
    }
}

/// A reply to one of the reads, on the old master or on the new.
pub(in crate::relay) fn handle_reply(
    client: &mut Client,
    link: LinkKey,
    answer: &[u8],
    pool: &mut Pool,
    cx: &mut Context,
) {
    let Some(own) = client.route().own() else {
        return;
    };
    let in_multi = (own != link).then(|| pool[own].server_id());
    match change(client, |watched| {
        Some(watched.handle_reply(answer, in_multi))
    }) {
        Some(Progress::Send(requests)) => send(client, &requests, &mut pool[link], cx),
        Some(Progress::Differs) => {
            pool[link].note_session_state();
            cx.count(|cost| cost.watches_lost = 1);
        }
        Some(Progress::Nothing) | None => {}
    }
}

/// The client's own link is gone, and with it what only that link knew.
pub(in crate::relay) fn lose_link(client: &mut Client, cx: &mut Context) {
    let watching = client.session().watch() == Watch::Active && !client.is_closed();
    client.change_session(|session| session.lose_link());
    if watching && client.session().watch() == Watch::Lost {
        cx.count(|cost| cost.watches_lost = 1);
    }
}

fn change<T: Default>(client: &mut Client, step: impl FnOnce(&mut Watched) -> T) -> T {
    client.change_session(|session| session.watched_mut().map(step).unwrap_or_default())
}

fn send(client: &mut Client, requests: &[Vec<u8>], link: &mut Link, cx: &mut Context) {
    for request in requests {
        link.send_for(client, Aux::Snapshot, request, cx);
    }
}
