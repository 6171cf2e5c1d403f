//! CLIENT KILL closes the clients whose links it killed, and no others.

use std::time::Duration;

use testkit::{Client, Deployment, Proxy, Value, wait_until};

use super::lone_master;
use crate::proxy_for;

fn subscriber(proxy: &Proxy) -> Client {
    let mut subscriber = proxy.client();
    assert_eq!(subscriber.run("SUBSCRIBE news").items()[2], 1);
    subscriber
}

/// Returns the reply to `kill`. A subscriber's link breaks right after it, for another reason.
#[track_caller]
fn kill_harmlessly(user: &str, kill: &str) -> Value {
    let redis = lone_master()
        .user("reader", "pw", "~* +get")
        .user("admin", "pw", "~* +@all")
        .start();
    let proxy = proxy_for(&redis).start();
    let (mut subscriber, mut direct) = (subscriber(&proxy), redis.master().client());

    let reply = proxy.endpoint().user(user, "pw").connect().run(kill);
    direct.run("CLIENT KILL TYPE pubsub");

    wait_until("the subscriber to be back", || {
        let open = subscriber.is_silent_for(Duration::from_millis(1));
        assert!(open, "the subscriber was closed");
        direct.run("PUBLISH news hello") == 1
    });
    assert_eq!(subscriber.read().texts(), ["message", "news", "hello"]);
    reply
}

#[test]
fn a_kill_that_an_acl_refuses_closes_nobody() {
    kill_harmlessly("reader", "CLIENT KILL TYPE pubsub").assert_error("NOPERM");
}

#[test]
fn a_malformed_kill_closes_nobody() {
    kill_harmlessly("admin", "CLIENT KILL TYPE nonsense").assert_error("ERR");
}

#[test]
fn a_kill_that_matches_nothing_closes_nobody() {
    assert_eq!(kill_harmlessly("admin", "CLIENT KILL USER reader"), 0);
}

#[test]
fn a_kill_that_succeeds_closes_the_owners_of_the_links_that_it_killed() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).start();
    let subscribers = [(); 2].map(|()| subscriber(&proxy));
    let [mut named, mut operator] = [(); 2].map(|()| proxy.client());
    assert_eq!(named.run("CLIENT SETNAME spared"), "OK");

    assert!(operator.run("CLIENT KILL TYPE pubsub").int() >= 2);

    for mut subscriber in subscribers {
        subscriber.assert_closed();
    }
    assert_eq!(named.run("CLIENT GETNAME"), "spared");
}
