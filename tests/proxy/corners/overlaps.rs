//! A login that overlaps another request leaves no trace on a link or on a later request.

use testkit::{Client, Deployment, Proxy, Value, wait_until};

use super::{lone_master, steady};
use crate::proxy_for;

fn member(proxy: &Proxy) -> Client {
    proxy.endpoint().password("pw").connect()
}

/// A client whose `subscribe`, to `a` and `b`, was sent within one round trip of another's `login`,
/// while the shared link was busy and one private link was spare.
fn subscribe_during_login(
    redis: &Deployment,
    proxy: &Proxy,
    login: &str,
    subscribe: &str,
) -> Client {
    let [mut busy, mut subscriber] = [(); 2].map(|()| member(proxy));
    assert_eq!(busy.run("GET k"), Value::Null);
    assert_eq!(subscriber.run("BLPOP nothing 0.01"), Value::Null);
    let mut newcomer = proxy.client();

    let master = redis.master();
    master.freeze();
    for (client, line) in [
        (&mut busy, "GET k"),
        (&mut newcomer, login),
        (&mut subscriber, &format!("{subscribe} a b")),
    ] {
        client.send_all(&[line]);
        proxy.wait_caught_up();
    }
    master.thaw();

    assert_eq!(busy.read(), Value::Null);
    assert_eq!(newcomer.read().error_code(), None);
    for count in [1, 2] {
        assert_eq!(subscriber.read().items()[2], count);
    }
    subscriber
}

#[test]
fn a_subscription_made_during_a_login_reaches_no_other_client() {
    for (login, prefix) in [("AUTH pw", ""), ("HELLO 2 AUTH default pw", "P")] {
        let redis = lone_master().password("pw").start();
        let proxy = proxy_for(&redis).start();
        let mut other = member(&proxy);
        let mut subscriber =
            subscribe_during_login(&redis, &proxy, login, &format!("{prefix}SUBSCRIBE"));
        assert_eq!(
            subscriber.run(&format!("{prefix}UNSUBSCRIBE a")).items()[2],
            1
        );

        let (master, mut publisher) = (redis.master(), redis.master().client());
        master.freeze();
        publisher.send_all(&["PUBLISH b secret"]);
        other.send_all(&["BLPOP jobs 0.01"]);
        proxy.wait_caught_up();
        master.thaw();

        assert_eq!(other.read(), Value::Null);
        assert!(
            subscriber
                .read()
                .texts()
                .ends_with(&["b".into(), "secret".into()])
        );
    }
}

#[test]
fn a_subscription_made_during_a_login_is_restored_whole() {
    let redis = lone_master().password("pw").start();
    let proxy = proxy_for(&redis).start();
    let mut subscriber = subscribe_during_login(&redis, &proxy, "AUTH pw", "SUBSCRIBE");
    let master = redis.master();
    assert_eq!(master.run("PUBLISH b first"), 1);
    assert_eq!(subscriber.read().texts(), ["message", "b", "first"]);

    master.run("CLIENT KILL TYPE pubsub");
    wait_until("the subscriber to be back", || {
        *master.run("PUBSUB NUMSUB a").field("a") == 1
    });
    assert_eq!(subscriber.run("PING").texts(), ["pong", ""]);
    assert_eq!(master.run("PUBLISH b second"), 1);
    assert_eq!(subscriber.read().texts(), ["message", "b", "second"]);
}

/// Under the guard, a client that has used WAIT sends AUTH and WAIT in one pipeline.
fn after_a_pipelined_wait() -> (Deployment, Proxy, Client) {
    let redis = steady().replicas(1).sentinels(1).password("pw").start();
    redis.wait_replicated();
    let proxy = proxy_for(&redis).route("durability = 'replicated'").start();
    proxy.wait_metric("masterline_guard_replicas", 1.0);
    let mut client = member(&proxy);
    for line in ["SET k 1", "WAIT 1 100", "SET k 2"] {
        assert_eq!(client.run(line).error_code(), None);
    }
    assert_eq!(client.pipeline(&["AUTH pw", "WAIT 1 5000"])[0], "OK");
    (redis, proxy, client)
}

#[test]
fn a_write_after_a_pipelined_login_and_wait_runs_once_when_its_link_breaks() {
    let (redis, proxy, mut client) = after_a_pipelined_wait();
    let (master, mut operator) = (redis.master(), redis.master().client());

    master.freeze();
    client.send_all(&["INCR n"]);
    proxy.wait_caught_up();
    operator.send_all(&["CLIENT KILL TYPE normal"]);
    master.thaw();

    operator.read();
    let (reply, stored) = (client.read(), operator.run("INCRBY n 0").int());
    assert!(stored <= 1, "one INCR ran {stored} times");
    assert!(reply == 1 || reply.is_error("INDOUBT"), "{reply:?}");
}

#[test]
fn a_request_after_a_pipelined_login_and_wait_keeps_its_arguments() {
    let (_redis, _proxy, mut client) = after_a_pipelined_wait();
    // A timeout is rewritten only once some of it has passed.
    for count in 1..=50 {
        assert_eq!(client.run("INCR n"), count);
    }
    assert_eq!(client.run("CLIENT SETNAME billing"), "OK");
    assert_eq!(client.run("CLIENT GETNAME"), "billing");
}
