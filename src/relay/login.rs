//! Finds the link for an AUTH, HELLO or SELECT, the requests that move a client to another profile.
//!
//! Redis judges each one. Where a link of the wanted profile exists it runs there, since neither
//! success nor failure changes that link. Otherwise it runs on a private link, which becomes the
//! first of the new profile, while other clients that want the same wait for it.
//!
//! A login must be first on its link: Redis 7.2 and later do not answer a failed one that has
//! unsent replies before it, and every later reply would go to the wrong client.

use super::client::{Client, Clients, FirstLogin};
use super::context::Context;
use super::key::{ClientKey, LinkKey, ProfileKey};
use super::pool::{Lane, Pool, STALLED};
use super::schedule::{Stall, Teardown, WaitFor};
use super::upstream::Upstream;

/// Logins wait their turn once a profile has this many spare links.
const LOGIN_LINKS: usize = 4;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Venue {
    Link(LinkKey),
    /// The client's own link, of this profile. With `alone` it must owe nothing.
    Own {
        profile: ProfileKey,
        alone: bool,
    },
}

pub(super) fn find_venue(
    client: &mut Client,
    pool: &mut Pool,
    upstream: &Upstream,
    cx: &mut Context,
) -> Result<Venue, Stall> {
    let (key, current, request) = (client.key(), client.profile(), client.exclusive_request());
    let change = pool
        .profile_of(client)
        .after(request.command().class(), request);
    let logs_in = change.as_ref().is_none_or(|change| change.logs_in);
    let own = |profile| {
        Ok(Venue::Own {
            profile,
            alone: logs_in,
        })
    };
    let shareable = change
        .filter(|to| to.atomic && !to.profile.owes_login() && !to.profile.login.is_oversized());
    let Some(change) = shareable.filter(|_| !client.session().needs_link()) else {
        return own(current);
    };
    let wanted = pool.profiles_mut().intern(change.profile);
    // The client may have been moved to another replica since it was last here.
    let earlier = client.exclusive().and_then(|head| head.first_login());
    if let Some(former) = earlier
        .map(|login| login.wanted)
        .filter(|&former| former != wanted)
    {
        cx.schedule.defer(Teardown::FirstLogin(key, former));
    }
    if wanted == current && !logs_in {
        return pool
            .shared_link(wanted, Lane::General, upstream, cx)
            .map(Venue::Link);
    }
    let existing = match logs_in {
        true => pool.idle_link(wanted, cx),
        false => pool.ready_link(wanted, Lane::General, cx),
    };
    if let Some(link) = existing {
        return Ok(Venue::Link(link));
    }
    // A crowd of new clients takes turns on a few links, instead of opening one each.
    let profiles = pool.profiles();
    let spare = profiles.spare(wanted).take(LOGIN_LINKS);
    let working =
        spare.filter(|&link| !pool[link].is_stalled(cx.now)).count() + profiles.lent(wanted);
    let must_wait = match profiles.first_login(wanted) {
        Some(first) => first != key,
        None => logs_in && working >= LOGIN_LINKS,
    };
    if must_wait {
        cx.schedule.set_alarm(key, cx.now + STALLED);
        return Err(upstream.stall(WaitFor::Login(wanted)));
    }
    pool.profiles_mut().set_first_login(wanted, Some(key));
    let login = FirstLogin {
        wanted,
        refused: earlier.is_some_and(|earlier| earlier.refused),
    };
    if let Some(head) = client.exclusive_mut() {
        head.set_first_login(login);
    }
    // Then its present password is the one that it is replacing.
    own(if logs_in && login.refused {
        wanted
    } else {
        current
    })
}

/// A link of this profile owes nothing, so the next client may log in on it.
#[inline]
pub(super) fn next_turn(profile: ProfileKey, cx: &mut Context) {
    cx.schedule.wake_some(WaitFor::Login(profile), 1);
}

/// Lets others try a profile that this client was the first to ask for.
pub(super) fn end_first(
    key: ClientKey,
    wanted: ProfileKey,
    clients: &Clients,
    pool: &mut Pool,
    cx: &mut Context,
) {
    if pool.profiles().first_login(wanted) != Some(key) {
        return;
    }
    pool.profiles_mut().set_first_login(wanted, None);
    if !cx.schedule.waiters().any_for(WaitFor::Login(wanted)) {
        return pool.profiles_mut().forget_if_unused(wanted);
    }
    // One client takes the new link, and one opens the next. Waking them all would cost a crowd
    // the square of its size.
    let accepted = clients
        .get(key)
        .is_some_and(|client| client.profile() == wanted);
    cx.schedule
        .wake_some(WaitFor::Login(wanted), 1 + usize::from(accepted));
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    #[test]
    fn one_client_tries_a_new_password_for_all_and_a_wrong_one_is_forgotten() {
        let mut bench = Bench::new();
        let [first, second] = [(); 2].map(|()| bench.client_with_exclusive("AUTH wrong"));
        let Bench {
            clients,
            pool,
            upstream,
            cx,
            ..
        } = &mut bench;
        let (profile, profiles) = (clients[first].profile(), pool.profiles().keys().count());
        let own = Ok(Venue::Own {
            profile,
            alone: true,
        });
        assert_eq!(find_venue(&mut clients[first], pool, upstream, cx), own);
        let stall = find_venue(&mut clients[second], pool, upstream, cx).unwrap_err();
        let Stall::Link(WaitFor::Login(wanted)) = stall else {
            panic!("{stall:?}")
        };
        cx.schedule.wait(second, stall);

        end_first(first, wanted, clients, pool, cx);
        assert_eq!(cx.schedule.next_woken(), Some(second));
        assert_eq!(find_venue(&mut clients[second], pool, upstream, cx), own);
        end_first(second, wanted, clients, pool, cx);
        assert_eq!(pool.profiles().keys().count(), profiles);
    }
}
