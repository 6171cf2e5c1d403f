//! The read-only listener: refuses writes wherever its clients are, and places them on replicas.

use crate::command::Class;
use crate::relay::client::Client;
use crate::relay::key::ProfileKey;
use crate::relay::pool::Pool;
use crate::relay::upstream::Upstream;
use crate::resp::request::Request;
use crate::session::Profile;

/// A replica refuses a script's writes by itself. The master must be told to.
#[inline]
pub(in crate::relay) fn must_rewrite(class: Class, profile: &Profile) -> bool {
    matches!(class, Class::Script { writes: true, .. }) && profile.replica.is_none()
}

pub(super) fn rewrite(script: Request<'_>) -> Vec<u8> {
    script.rewrite(|at, name| (at == 0).then(|| [name, b"_RO"].concat()))
}

pub(in crate::relay) fn refuses(class: Class, profile: &Profile) -> bool {
    match class {
        _ if profile.owes_login() => false,
        Class::Script { .. } => false,
        // Only a replica can tell a module's reads from its writes.
        Class::Unknown => profile.replica.is_none(),
        class => class.writes(),
    }
}

/// Moves a client to the replica that is its due.
pub(in crate::relay) fn place(client: &mut Client, pool: &mut Pool, upstream: &Upstream) {
    // Clients that may refer to each other by id must be on one node.
    let key = if client.session().is_pinned() {
        0
    } else {
        client.standing().ticket()
    };
    let profile = profile_on(key, client, pool, upstream);
    pool.move_client(client, profile);
}

/// A cursor is good on one node only, and a pool may continue it on any connection.
pub(in crate::relay) fn scan_profile(
    client: &Client,
    pool: &mut Pool,
    upstream: &Upstream,
) -> ProfileKey {
    profile_on(0, client, pool, upstream)
}

fn profile_on(key: u64, client: &Client, pool: &mut Pool, upstream: &Upstream) -> ProfileKey {
    let replica = upstream.replicas().choose(key);
    pool.profiles_mut()
        .with(client.profile(), |profile| profile.replica = replica)
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::resp::write::words;
    use crate::session::Login;

    #[test]
    fn the_master_gets_only_what_cannot_write() {
        let master = Profile {
            login: Login::Anonymous,
            ..Profile::default()
        };
        let replica = Profile {
            replica: Some(Arc::new("a:1".parse().unwrap())),
            ..master.clone()
        };
        let refused = |class| [&master, &replica].map(|profile| refuses(class, profile));
        assert_eq!(
            [Class::Read, Class::Write, Class::Unknown].map(refused),
            [[false; 2], [true; 2], [true, false]]
        );
        let script = words("EVAL body 0");
        let class = Request(&script).command().class();
        assert!(must_rewrite(class, &master) && !must_rewrite(class, &replica));
        assert_eq!(rewrite(Request(&script)), words("EVAL_RO body 0"));
    }
}
