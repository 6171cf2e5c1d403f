//! When the proxy follows a promoted node before Sentinel has announced it.

use testkit::{Deployment, PATIENCE, Server, server_lacks, wait_until};

use super::{Kind, Pair, deployment, follow, route, wait_state, wait_using};
use crate::features::stage::MOMENT;
use crate::proxy_for;

fn three_nodes() -> Pair {
    let builder = Deployment::builder().down_after(PATIENCE);
    Pair::on(builder.failover_timeout(PATIENCE))
}

/// Node 1 is promoted by a leader that dies before it tells anyone. Node 2 stays behind node 0.
fn unannounced(pair: Pair) -> Pair {
    pair.redis.node(1).run("CONFIG SET replica-priority 1");
    let leader = pair.redis.sentinel(2);
    pair.redis.hasten();
    wait_until("the leader to see the priority", || {
        let replicas = leader.run(&format!("SENTINEL REPLICAS {}", pair.redis.name()));
        (replicas.items().iter()).any(|replica| *replica.field("slave-priority") == "1")
    });
    leader.run("SENTINEL SIMULATE-FAILURE crash-after-promotion");
    pair.redis.begin_failover(2);
    leader.wait_exit();
    follow(pair.redis.node(0), pair.redis.node(1));
    pair
}

fn nodes(pair: &Pair) -> [&Server; 3] {
    [0, 1, 2].map(|at| pair.redis.node(at))
}

#[test]
fn a_replica_behind_the_former_master_keeps_writes_held_until_it_is_repointed() {
    let pair = unannounced(three_nodes());
    let [old, new, chained] = nodes(&pair);
    wait_until("the chain to carry the new stream", || {
        chained.replicates(old) && chained.info("master_replid") == new.info("master_replid")
    });
    let mut client = pair.a.client();
    client.send_all(&["INCR n"]);
    assert!(client.is_silent_for(MOMENT));
    assert_eq!(route(&pair.a)["master"]["address"], old.address());

    follow(chained, new);
    assert_eq!(client.read(), 1);
    assert_eq!(new.run("GET n"), "1");

    // No announcement comes, so the proxy holds again until another leader makes one.
    wait_state(&pair.a, "no_master");
    client.send_all(&["INCR n"]);
    assert_eq!(pair.redis.failover(1), new);
    assert_eq!(client.read(), 2);
}

#[test]
fn a_large_reply_that_is_under_way_is_finished_by_the_demoted_master() {
    const LENGTH: usize = 32 << 20;
    let pair = three_nodes();
    let mut reader = pair.a.client();
    reader.run(&format!("SETRANGE large {} x", LENGTH - 1));
    pair.redis.wait_replicated();
    reader.send_all(&["GET large"]);
    wait_until("the reply to begin", || reader.has_input());
    let pair = unannounced(pair);
    wait_state(&pair.a, "no_master");
    assert_eq!(reader.read().text().len(), LENGTH);
}

#[test]
fn writes_are_held_again_when_the_former_master_says_master() {
    let pair = unannounced(three_nodes());
    let [old, new, other] = nodes(&pair);
    follow(other, new);
    wait_using(&pair.a, new);
    old.run("REPLICAOF NO ONE");
    wait_state(&pair.a, "no_master");
    let mut client = pair.a.client();
    client.send_all(&["INCR n"]);
    assert!(client.is_silent_for(MOMENT));

    // The sentinels still name it, and make the promoted node its replica.
    follow(other, old);
    follow(new, old);
    assert_eq!(client.read(), 1);
    assert_eq!(old.run("GET n"), "1");
}

#[test]
fn a_write_that_the_demoted_master_refuses_is_sent_again_though_a_read_follows_it() {
    if server_lacks("CLIENT PAUSE WRITE", 6, 2) {
        return;
    }
    let pair = three_nodes();
    let mut client = pair.a.client();
    client.run("CLIENT SETNAME caught");
    let mut operator = pair.redis.node(0).client();
    operator.run("CLIENT PAUSE 50000 WRITE");
    client.send_all(&["INCR n", "GET n"]);
    pair.a.wait_caught_up();
    let pair = unannounced(pair);
    wait_state(&pair.a, "no_master");
    operator.run("CLIENT UNPAUSE");
    wait_until("the proxy to give up the link", || {
        !operator.run("CLIENT LIST").text().contains("name=caught")
    });
    let [_, new, chained] = nodes(&pair);
    follow(chained, new);
    assert_eq!(client.read(), 1);
    assert_eq!(client.read(), "1");
}

#[test]
fn the_move_ahead_of_the_announcement_is_recorded_as_one_failover() {
    let pair = Pair::start();
    for _ in 0..4 {
        pair.fail_over(Kind::Switchover);
    }
    for proxy in [&pair.a, &pair.b] {
        proxy.wait_metric(r#"masterline_failovers_total{kind="planned"}"#, 4.0);
        assert_eq!(proxy.metric("masterline_interruptions_total"), 0.0);
    }
}

#[test]
fn a_publish_that_a_pause_caught_is_no_success_on_the_demoted_node() {
    if server_lacks("CLIENT PAUSE WRITE", 6, 2) {
        return;
    }
    let redis = deployment().start();
    let proxy = proxy_for(&redis).start();
    redis.wait_followed(1);
    let (old, new) = (redis.node(0), redis.node(1));
    let [mut publisher, mut writer] = [proxy.client(), proxy.client()];
    for client in [&mut publisher, &mut writer] {
        client.run("CLIENT SETNAME apart");
    }
    let mut operator = old.client();
    operator.run("CLIENT PAUSE 50000 WRITE");
    let waiting = old.blocked_clients();
    publisher.send_all(&["PUBLISH news unheard"]);
    writer.send_all(&["INCR n"]);
    proxy.wait_caught_up();
    wait_until("the pause to catch both", || {
        old.blocked_clients() >= waiting + 2
    });

    redis.begin_failover(0);
    wait_until("the promotion", || new.is_master());
    let demotion = format!("REPLICAOF {} {}", new.host(), new.port());
    operator.pipeline(&["MULTI", &demotion, "CLIENT UNPAUSE", "EXEC"]);
    publisher.read().assert_error("INDOUBT");
    assert_eq!(writer.read(), 1);
}
