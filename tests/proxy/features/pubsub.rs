//! Channel, pattern and sharded subscriptions outlive a failover, and the subscriber cannot tell.

use testkit::{Client, Deployment, PATIENCE, Server, Value, server_version, wait_until};

use super::stage::{Failover, PROTOCOLS, Stage, assert_in_step, repeat_during, speaking};
use crate::proxy_for;

in_both_failovers!(
    subscriptions_are_restored_unseen,
    numsub_counts_real_subscribers,
    a_subscriber_that_the_new_master_refuses_is_closed,
);

/// A family of commands, by the prefix of their names.
#[derive(Clone, Copy)]
struct Kind(&'static str);

impl Kind {
    fn all() -> Vec<Self> {
        let sharded = server_version().at_least(7, 0).then_some(Self("s"));
        [Self(""), Self("p")].into_iter().chain(sharded).collect()
    }

    fn name(self, channel: &str) -> String {
        format!("{channel}{}", if self.0 == "p" { "*" } else { "" })
    }

    /// Sends this kind's `subscribe` or `unsubscribe`, and checks the confirmation.
    #[track_caller]
    fn change(self, client: &mut Client, verb: &str, channel: &str, count: usize) {
        let (command, name) = (format!("{}{verb}", self.0), self.name(channel));
        let confirmation = client.call([&command, &name]);
        assert_eq!(confirmation.texts(), [command, name, count.to_string()]);
    }

    /// Returns the number of receivers.
    fn publish(self, client: &mut Client, channel: &str, message: &str) -> i64 {
        let command = if self.0 == "s" { "SPUBLISH" } else { "PUBLISH" };
        client.call([command, channel, message]).int()
    }

    #[track_caller]
    fn assert_receives(self, client: &mut Client, channel: &str, message: &str) {
        let words = client.read().texts();
        assert_eq!(words[0], format!("{}message", self.0), "{words:?}");
        assert_eq!(words[words.len() - 2..], [channel, message]);
    }
}

fn subscriptions_are_restored_unseen(how: Failover) {
    let stage = Stage::start();
    let mut subscribers = Vec::new();
    for kind in Kind::all() {
        for protocol in PROTOCOLS {
            let mut client = stage.client(protocol);
            // Binary, and different for each subscriber.
            let channel = format!("{}{protocol} \r\n", kind.0);
            kind.change(&mut client, "subscribe", &channel, 1);
            kind.change(&mut client, "subscribe", "left", 2);
            kind.change(&mut client, "unsubscribe", "left", 1);
            subscribers.push((kind, protocol, channel, client));
        }
    }

    stage.fail_over(how);

    let mut publisher = stage.client(2);
    for (kind, protocol, channel, mut client) in subscribers {
        assert_eq!(kind.publish(&mut publisher, &channel, "after"), 1);
        kind.assert_receives(&mut client, &channel, "after");
        assert_eq!(kind.publish(&mut publisher, "left", "unheard"), 0);
        if protocol == 2 {
            assert_eq!(client.run("PING").texts(), ["pong", ""]);
            client.run("GET key").assert_error("ERR Can't execute");
        } else {
            assert_eq!(client.run("GET key"), Value::Null);
        }
        kind.change(&mut client, "subscribe", "more", 2);
        kind.change(&mut client, "unsubscribe", &channel, 1);
        kind.change(&mut client, "unsubscribe", "more", 0);
        assert_in_step(&mut client);
    }
}

#[test]
fn changes_made_with_no_master_are_confirmed_once() {
    let stage = Stage::start();
    let mut clients = PROTOCOLS.map(|protocol| stage.client(protocol));
    for client in &mut clients {
        Kind("").change(client, "subscribe", "old", 1);
    }

    let old = stage.begin_outage();
    for client in &mut clients {
        client.send_all(&["UNSUBSCRIBE", "SUBSCRIBE a b"]);
    }
    let master = stage.end_outage(old);

    for client in &mut clients {
        assert_eq!(client.read().texts(), ["unsubscribe", "old", "0"]);
        assert_eq!(client.read().texts(), ["subscribe", "a", "1"]);
        assert_eq!(client.read().texts(), ["subscribe", "b", "2"]);
    }
    assert_eq!(master.run("PUBLISH old unheard"), 0);
    assert_eq!(master.run("PUBLISH b heard"), 2);
    for client in &mut clients {
        Kind("").assert_receives(client, "b", "heard");
    }
}

#[test]
fn a_planned_failover_loses_no_message_between_two_proxies() {
    let redis = Deployment::builder().down_after(PATIENCE).start();
    let [near, far] = [(); 2].map(|()| proxy_for(&redis).start());
    redis.wait_followed(2);
    let channel = |kind: Kind| format!("{}:news", kind.0);
    let mut feeds = Vec::new();
    for kind in Kind::all() {
        let subscribers = [(&far, 2), (&far, 3), (&near, 2)].map(|(proxy, protocol)| {
            let mut client = speaking(protocol, proxy.client());
            kind.change(&mut client, "subscribe", &channel(kind), 1);
            client
        });
        feeds.push((kind, near.client(), 0, subscribers));
    }

    let publish = |(kind, publisher, sent, _): &mut (Kind, Client, usize, _)| {
        kind.publish(publisher, &channel(*kind), &sent.to_string());
        *sent += 1;
    };
    repeat_during(&mut feeds, publish, || redis.failover(1));

    for (kind, mut publisher, sent, subscribers) in feeds {
        kind.publish(&mut publisher, &channel(kind), "end");
        for mut client in subscribers {
            for number in 0..sent {
                kind.assert_receives(&mut client, &channel(kind), &number.to_string());
            }
            kind.assert_receives(&mut client, &channel(kind), "end");
        }
    }
}

fn numsub_counts_real_subscribers(how: Failover) {
    let stage = Stage::threaded();
    let subscribe = |protocol| {
        let mut client = stage.client(protocol);
        Kind("").change(&mut client, "subscribe", "peers", 1);
        client
    };
    let mut subscribers = Vec::from([2, 2, 2, 3, 3].map(subscribe));
    let count = || stage.client(2).run("PUBSUB NUMSUB peers").items()[1].int();
    assert_eq!(count(), 5);

    let old = stage.redis.master();
    stage.fail_over(how);

    wait_until("every subscriber to be counted", || count() == 5);
    subscribers.truncate(2);
    wait_until("only those who stayed to be counted", || count() == 2);
    wait_until("the old master to have no subscriber", || {
        subscribers_on(old).is_none_or(|count| count == 0)
    });
}

fn subscribers_on(server: &Server) -> Option<i64> {
    Some(server.ask(["PUBSUB", "NUMSUB", "peers"])?.items()[1].int())
}

fn a_subscriber_that_the_new_master_refuses_is_closed(how: Failover) {
    let deployment = Stage::deployment().user("listener", "secret", "&* +@all");
    let stage = Stage::with(deployment, 1, PATIENCE);
    let refuse = "ACL SETUSER listener -subscribe";
    assert_eq!(stage.redis.replicas()[0].run(refuse), "OK");
    let clients = PROTOCOLS.map(|protocol| {
        let mut client = stage.client(protocol);
        assert_eq!(client.run("AUTH listener secret"), "OK");
        Kind("").change(&mut client, "subscribe", "news", 1);
        client
    });

    stage.fail_over(how);

    for mut client in clients {
        client.assert_closed();
    }
}
