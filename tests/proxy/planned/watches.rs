//! A WATCH that is open in a planned failover holds, unless its keys change.

use masterline::fleet::{HOLDING, PROXIES};
use testkit::{Client, Proxy, Server, Value, server_lacks, server_version, wait_until};

use super::{KINDS, Kind, Pair, deployment, incident, listeners};
use crate::features::stage::{PROTOCOLS, repeat_during, speaking};

#[test]
fn transactions_on_keys_that_nobody_else_touches_all_commit() {
    for kind in KINDS {
        let pair = Pair::start();
        let proxies = [&pair.a, &pair.b].into_iter().cycle().take(8);
        let mut enqueuers: Vec<_> = proxies.map(Proxy::client).enumerate().collect();
        let enqueue = |(number, client): &mut (usize, Client)| {
            assert_eq!(client.run(&format!("WATCH job:{number}")), "OK");
            client.run(&format!("EXISTS job:{number}"));
            commit(client, &format!("job:{number}")).expect("EXEC answered null");
        };
        repeat_during(&mut enqueuers, enqueue, || pair.fail_over(kind));
        assert_eq!(incident(&pair.a, "planned")["cost"]["watches_lost"], 0);
    }
}

#[test]
fn a_watch_on_any_type_outlasts_the_whole_failover_also_inside_multi() {
    if server_lacks("CLIENT LIST ID", 6, 2) {
        return;
    }
    for kind in KINDS {
        let pair = Pair::start();
        let mut writer = pair.a.client();
        let members: String = (0..600).map(|at| format!(" {at}.5 m{at}")).collect();
        for command in [
            "HSET hash",
            "SADD set",
            "ZADD zset",
            "RPUSH list",
            "XADD stream *",
        ] {
            assert_eq!(
                writer.run(&format!("{command}{members}")).error_code(),
                None
            );
        }
        writer.run("SET string v");
        if server_version().at_least(7, 0) {
            writer.run("EXPIRE string 1000");
        }
        let watch = |protocol, in_multi| {
            let mut client = speaking(protocol, pair.b.client());
            client.run("WATCH hash set zset list stream");
            client.run("WATCH string missing");
            if in_multi {
                client.pipeline(&["MULTI", "INCR commits"]);
            }
            client
        };
        let mut resting = PROTOCOLS.map(|protocol| watch(protocol, false));
        let mut in_multi = PROTOCOLS.map(|protocol| watch(protocol, true));
        let mut overtaken = watch(2, false);

        pair.fail_over(kind);
        for client in &mut resting {
            assert!(commit(client, "commits").is_some(), "{kind:?}");
        }
        for client in &mut in_multi {
            assert_eq!(client.run("EXEC").items().len(), 1, "{kind:?}");
        }
        writer.run("SADD set another");
        assert_eq!(commit(&mut overtaken, "commits"), None);
        assert_eq!(writer.run("GET commits"), "4");
    }
}

#[test]
fn a_write_that_reaches_the_new_master_first_fails_the_transaction() {
    let pair = Pair::start();
    let (old, new) = (pair.redis.node(0), pair.redis.node(1));
    let mut client = pair.b.client();
    client.pipeline(&["SET k 1", "WATCH k"]);
    pair.redis.begin_failover(0);
    wait_read(old);
    pair.b.freeze();
    assert_eq!(pair.a.client().run("INCR k"), 2);
    pair.b.thaw();
    assert_eq!(commit(&mut client, "k"), None);
    assert_eq!(new.run("GET k"), "2");
    assert_eq!(incident(&pair.b, "planned")["cost"]["watches_lost"], 1);
}

#[test]
fn a_new_expiry_that_reaches_the_new_master_first_fails_the_transaction() {
    let pair = Pair::start();
    let mut client = pair.b.client();
    client.pipeline(&["SET lock 1 EX 1000", "WATCH lock"]);
    pair.redis.begin_failover(0);
    wait_until("the expiry to be read", || {
        pair.redis.node(0).calls("pttl") > 0
    });
    pair.b.freeze();
    assert_eq!(pair.a.client().run("EXPIRE lock 2000"), 1);
    pair.b.thaw();
    assert_eq!(commit(&mut client, "lock"), None);
}

#[test]
fn a_key_that_was_touched_before_the_failover_still_fails_the_transaction() {
    let pair = Pair::start();
    let [mut resting, mut in_multi] = [pair.b.client(), pair.b.client()];
    resting.pipeline(&["SET k same", "WATCH k"]);
    in_multi.pipeline(&["WATCH k", "MULTI", "INCR n"]);
    pair.a.client().run("SET k same");
    pair.fail_over(Kind::Failover);
    assert_eq!(commit(&mut resting, "n"), None);
    assert_eq!(in_multi.run("EXEC"), Value::Null);
}

#[test]
fn a_watch_that_cannot_be_carried_is_counted() {
    let pair = Pair::on(deployment().user("blind", "secret", "~* +@all -memory"));
    let mut large = pair.b.client();
    large.pipeline(&["SETRANGE large 2000000 x", "WATCH large"]);
    let mut blind = pair.b.endpoint().user("blind", "secret").connect();
    blind.pipeline(&["SET k v", "WATCH k"]);
    let mut moved = pair.b.client();
    moved.pipeline(&["WATCH k", "SELECT 1"]);
    pair.redis.wait_replicated();

    pair.fail_over(Kind::Failover);
    for client in [&mut large, &mut blind, &mut moved] {
        assert_eq!(commit(client, "n"), None);
    }
    assert_eq!(incident(&pair.b, "planned")["cost"]["watches_lost"], 3);
    pair.b.wait_metric(
        r#"masterline_disrupted_requests_total{fate="watch_lost"}"#,
        3.0,
    );
}

#[test]
fn a_hold_that_is_called_off_leaves_a_watch_in_force() {
    let pair = Pair::start();
    let master = pair.redis.master();
    let [mut untouched, mut touched] = [pair.b.client(), pair.b.client()];
    untouched.run("WATCH a");
    touched.run("WATCH b");
    assert_eq!(master.client().call(["PUBLISH", PROXIES, "hold 3000"]), 2);
    wait_until("both proxies to hold", || listeners(master, HOLDING) == 2);
    wait_read(master);
    master.run("SET b changed");
    master.client().call(["PUBLISH", PROXIES, "release"]);
    assert_eq!(commit(&mut untouched, "a"), Some(1));
    assert_eq!(commit(&mut touched, "n"), None);
    incident(&pair.b, "aborted");
}

/// Increments a key in a transaction. `None` if EXEC answers null.
fn commit(client: &mut Client, key: &str) -> Option<i64> {
    match client
        .pipeline(&["MULTI", &format!("INCR {key}"), "EXEC"])
        .pop()
    {
        Some(Value::Null) => None,
        reply => Some(reply?.items()[0].int()),
    }
}

/// Waits until a proxy has checked a watch with its empty transaction.
fn wait_read(master: &Server) {
    wait_until("a watch to be checked", || master.calls("exec") > 0);
}
