//! A proxy that stands still while another moves to the new master and serves it.

use std::thread;

use testkit::{Switchover, Value};

use super::{KINDS, Kind, Pair, wait_state};
use crate::BINARY;

#[test]
fn it_reads_nothing_stale_pops_nothing_twice_and_closes_a_subscriber_that_missed_a_message() {
    for kind in KINDS {
        let pair = Pair::start();
        let mut writer = pair.a.client();
        writer.pipeline(&["SET k old", "RPUSH jobs only"]);
        let [mut reader, mut popper, mut subscriber] = [(); 3].map(|()| pair.b.client());
        assert_eq!(reader.run("GET k"), "old");
        popper.run("CLIENT SETNAME popper");
        subscriber.run("SUBSCRIBE news");
        assert_eq!(writer.run("PUBLISH news before"), 1);
        assert_eq!(subscriber.read().items()[2], "before");
        pair.redis.wait_replicated();

        pair.b.freeze();
        thread::scope(|scope| {
            scope.spawn(|| match kind {
                Kind::Failover => drop(pair.redis.failover(0)),
                Kind::Switchover => drop(
                    Switchover::builder(BINARY, &pair.redis)
                        .run()
                        .assert_success(),
                ),
            });
            super::wait_using(&pair.a, pair.redis.node(1));
            wait_state(&pair.a, "serving");
            assert_eq!(writer.run("SET k new"), "OK");
            assert_eq!(writer.run("LPOP jobs"), "only");
            assert_eq!(writer.run("PUBLISH news missed"), 0);
            reader.send_all(&["GET k"]);
            popper.send_all(&["BLPOP jobs 0.2"]);
            pair.b.thaw();
        });
        assert_eq!(reader.read(), "new", "{kind:?}");
        assert_eq!(popper.read(), Value::Null, "{kind:?}");
        // The former master passes the message on if it is a replica by then.
        match subscriber.try_read() {
            Ok(message) => assert_eq!(message.items()[2], "missed"),
            Err(_) => pair.b.wait_closed("missed_messages"),
        }
    }
}

#[test]
fn a_subscriber_gets_what_was_waiting_in_its_link_or_is_closed() {
    let pair = Pair::start();
    let mut subscriber = pair.b.client();
    subscriber.run("SUBSCRIBE news");
    pair.b.freeze();
    let mut publisher = pair.a.client();
    assert_eq!(publisher.run("PUBLISH news before"), 1);
    let switchover = Switchover::builder(BINARY, &pair.redis).spawn();
    super::wait_using(&pair.a, pair.redis.node(1));
    publisher.send_all(&["PUBLISH news after"]);
    pair.b.thaw();
    let heard: Vec<_> = (0..2).map_while(|_| subscriber.try_read().ok()).collect();
    let heard: Vec<_> = heard.iter().map(|it| it.items()[2].text()).collect();
    assert!(["before", "after"].starts_with(&heard.iter().map(String::as_str).collect::<Vec<_>>()));
    if heard.len() < 2 {
        pair.b.wait_closed("missed_messages");
    }
    switchover.finish().assert_success();
}
