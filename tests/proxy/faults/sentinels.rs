//! Sentinels that hang, lie, forget or go away.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use testkit::{Server, wait_until};

use super::{Drill, calm};
use crate::proxy_for;

#[test]
fn the_seed_is_frozen() {
    let drill = Drill::start();
    drill.redis.sentinel(0).freeze();
    drill.redis.failover(1);
    assert_eq!(drill.incident(1)["kind"], "planned");
    drill.redis.sentinel(0).thaw();
    drill.finish().assert_flawless();
}

#[test]
fn a_sentinel_comes_back_stale() {
    let drill = Drill::start();
    let stale = drill.redis.sentinel(0);
    stale.kill();
    drill.redis.failover(1);
    stale.restart();
    drill
        .proxy
        .wait_metric("masterline_sentinels_reachable", 3.0);
    drill
        .proxy
        .wait_metric("masterline_sentinels_agreeing", 3.0);
    assert_eq!(drill.proxy.metric("masterline_failovers_total"), 1.0);
    drill.finish().assert_flawless();
}

#[test]
fn a_sentinel_is_in_tilt() {
    let drill = Drill::start();
    let tilted = drill.redis.sentinel(0);
    tilted.freeze();
    // TILT starts when two of Sentinel's ticks are over 2 s apart.
    sleep(Duration::from_millis(2200));
    tilted.thaw();
    wait_until("TILT", || {
        tilted
            .run("INFO sentinel")
            .text()
            .contains("sentinel_tilt:1")
    });
    drill.redis.failover(1);
    drill.finish().assert_flawless();
}

#[test]
fn every_sentinel_is_reset() {
    let drill = Drill::start();
    drill.redis.sentinels().iter().for_each(reset);
    drill.redis.wait_settled();
    drill.redis.failover(2);
    drill.finish().assert_flawless();
}

#[test]
fn all_sentinels_are_replaced_one_by_one() {
    let mut drill = Drill::start();
    for old in 0..3 {
        let new = drill.redis.add_sentinel().address();
        wait_until("the proxy to meet the new sentinel", || {
            drill.proxy.get("/status").body.contains(&new)
        });
        drill.redis.sentinel(old).kill();
    }
    drill.redis.sentinels()[3..].iter().for_each(reset);
    // The seed stays, since the operator named it.
    wait_until("the dead sentinels to be forgotten", || {
        let count = |what| drill.proxy.metric(&format!("masterline_sentinels_{what}"));
        (count("agreeing"), count("known")) == (3.0, 4.0)
    });
    drill.redis.wait_settled();
    drill.redis.failover(5);
    assert_eq!(drill.incident(1)["kind"], "planned");
    assert_eq!(drill.proxy.metric("masterline_guard_replicas"), 0.0);
    drill.finish().assert_flawless();
}

#[test]
fn epochs_go_back_to_zero() {
    let deployment = calm().sentinel_config("sentinel config-epoch mymaster 7");
    let drill = Drill::on(deployment, "");
    let sentinels = drill.redis.sentinels();
    assert_eq!(drill.proxy.metric("masterline_master_epoch"), 7.0);
    sentinels.iter().for_each(|sentinel| sentinel.kill());
    for sentinel in sentinels {
        let file = sentinel.dir().join("server.conf");
        let config = fs::read_to_string(&file).unwrap();
        let lines: Vec<_> = config.lines().filter(|l| !l.contains("-epoch ")).collect();
        fs::write(file, lines.join("\n") + "\n").unwrap();
        sentinel.restart();
    }
    drill.redis.hasten();
    drill.redis.wait_settled();
    drill
        .proxy
        .wait_metric("masterline_sentinels_subscribed", 3.0);
    drill.redis.failover(1);
    assert_eq!(drill.incident(1)["epoch"], 1);
    drill.finish().assert_flawless();
}

#[test]
fn an_acl_forbids_the_events() {
    let deployment = calm().sentinel_user("proxy", "pw", "resetchannels -@all +sentinel");
    let drill = Drill::on(
        deployment,
        "[route.sentinel]\nusername = 'proxy'\npassword = 'pw'",
    );
    drill.redis.failover(2);
    let incident = drill.incident(1);
    assert_eq!(incident["kind"], "planned");
    assert_eq!(incident["phases"][0]["phase"], "swap");
    assert_eq!(drill.proxy.log().matches("forbids its events").count(), 1);
    assert!(incident["cost"]["held"].as_u64() > Some(0), "{incident}");
    // A slow poll may come after the promotion, and then the verdict must say so.
    let report = drill.finish();
    report.assert_only_in_doubt();
    let lossless = incident["verdict"]["outcome"] == "lossless";
    assert!(report.lost == 0 || !lossless, "{incident}: {report}");
}

#[test]
fn with_every_sentinel_down_apps_carry_on() {
    let drill = Drill::start();
    let sentinels = drill.redis.sentinels();
    sentinels.iter().for_each(|sentinel| sentinel.kill());
    drill.proxy.wait_metric("masterline_guard_replicas", 2.0);
    drill.write(1000);
    assert_eq!(drill.proxy.client().run("SET newcomer 1"), "OK");
    assert!(drill.redis.node(0).calls("wait") > 0);
    sentinels.iter().for_each(Server::restart);
    wait_until("the guard to stand down", || {
        drill.proxy.metric("masterline_guard_replicas") == 0.0
    });
    drill.finish().assert_flawless();
}

#[test]
fn the_guard_counts_replicas_that_sentinel_does_not_list() {
    let drill = Drill::start();
    for replica in drill.redis.replicas() {
        assert_eq!(replica.run("CONFIG SET replica-announced no"), "OK");
    }
    for sentinel in drill.redis.sentinels() {
        wait_until("the replicas to be hidden", || {
            sentinel
                .run("SENTINEL REPLICAS mymaster")
                .items()
                .is_empty()
        });
    }
    let proxy = proxy_for(&drill.redis)
        .args(["--durability", "replicated"])
        .start();
    proxy.wait_metric("masterline_guard_replicas", 2.0);
}

fn reset(sentinel: &Server) {
    assert_eq!(sentinel.run("SENTINEL RESET *"), 1);
}
