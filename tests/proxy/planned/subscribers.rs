//! No subscriber misses a message that is published through any proxy.

use masterline::fleet::MOVING;
use testkit::{Client, Server, raise_descriptor_limit, server_version, wait_until};

use super::{KINDS, Kind, Pair, deployment, listeners, wait_using};
use crate::features::stage::repeat_during;
use crate::proxy_for;

#[test]
fn a_crowd_of_subscribers_hears_every_message_from_another_proxy() {
    raise_descriptor_limit(8000);
    for kind in KINDS {
        let pair = Pair::on(deployment().node_config("tcp-backlog 4096"));
        let mut crowd: Vec<_> = (0..1000).map(|_| subscriber(pair.b.client())).collect();
        let sent = publish_through(&pair, kind, "news");
        crowd.iter_mut().for_each(|it| assert_heard(it, sent));
    }
}

#[test]
fn a_subscriber_of_very_many_channels_hears_the_last_of_them() {
    const CHANNELS: usize = 20_000;
    let pair = Pair::start();
    let mut client = pair.b.client();
    let names = (0..CHANNELS).map(|at| format!("{at:05}"));
    client.send(["SUBSCRIBE".into()].into_iter().chain(names));
    client.read_many(CHANNELS);
    let sent = publish_through(&pair, Kind::Switchover, "19999");
    assert_heard(&mut client, sent);
}

#[test]
fn proxies_that_cannot_count_each_other_still_leave_no_gap() {
    let redis = deployment().password("secret").start();
    let [a, b] = [(); 2].map(|()| proxy_for(&redis).start());
    let login = |proxy: &testkit::Proxy| proxy.endpoint().password("secret").connect();
    let (mut client, mut publisher) = (subscriber(login(&b)), login(&a));
    redis.wait_followed(2);
    redis.begin_failover(0);
    super::wait_state(&a, "holding_writes");
    assert_eq!(publisher.run("PUBLISH news 0"), 1);
    assert_heard(&mut client, 1);
}

#[test]
fn a_proxy_that_is_gone_delays_publishers_and_does_not_stop_them() {
    let pair = Pair::start();
    let mut client = subscriber(pair.a.client());
    pair.b.freeze();
    wait_using(&pair.a, pair.redis.failover(0));
    assert_eq!(pair.a.client().run("PUBLISH news 0"), 1);
    assert_heard(&mut client, 1);
}

#[test]
fn a_failover_at_maxmemory_closes_no_subscriber() {
    let pair = Pair::start();
    let mut client = subscriber(pair.b.client());
    let limit = |node: &Server, bytes| node.run(&format!("CONFIG SET maxmemory {bytes}"));
    pair.redis
        .nodes()
        .iter()
        .for_each(|node| drop(limit(node, 1)));
    let master = pair.fail_over(Kind::Failover);

    let refused = master.run("SUBSCRIBE test").is_error("OOM");
    let version = server_version();
    assert!(
        !refused || version.at_least(8, 0),
        "{version:?} refuses SUBSCRIBE"
    );
    if refused {
        pair.b.wait_log("OOM");
        // By its answer, the time for subscribers to arrive is over.
        assert_eq!(pair.b.client().run("PUBLISH other x"), 0);
    }
    limit(master, 0);
    wait_until("the subscriber to be back", || {
        listeners(master, "news") == 1
    });
    wait_until("the proxy to say so", || listeners(master, MOVING) == 0);
    pair.a.client().run("PUBLISH news 0");
    assert_heard(&mut client, 1);
}

fn subscriber(mut client: Client) -> Client {
    client.run("SUBSCRIBE news");
    client
}

/// Publishes 0, 1, 2 and so on through one proxy across a failover. Returns how many.
fn publish_through(pair: &Pair, kind: Kind, channel: &str) -> usize {
    let mut publishers = [(pair.a.client(), 0)];
    let publish = |(client, sent): &mut (Client, usize)| {
        assert!(client.run(&format!("PUBLISH {channel} {sent}")).int() > 0);
        *sent += 1;
        std::thread::sleep(std::time::Duration::from_millis(50));
    };
    repeat_during(&mut publishers, publish, || pair.fail_over(kind));
    publish(&mut publishers[0]);
    publishers[0].1
}

#[track_caller]
fn assert_heard(subscriber: &mut Client, count: usize) {
    for number in 0..count {
        assert_eq!(subscriber.read().items()[2].text(), number.to_string());
    }
}
