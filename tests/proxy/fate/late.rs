//! A write that the old master answers well into a planned failover.

use std::time::Duration;

use testkit::{Client, Deployment, Endpoint, PATIENCE, Proxy, Value, wait_until};

use crate::proxy_for;

/// Leaves Sentinel time to start the failover, and the test time to act before the proxy gives up
/// on a stuck promotion.
const SLOW: Duration = Duration::from_millis(1200);

#[test]
fn it_is_in_doubt_when_the_replica_was_promoted_first() {
    let (redis, proxy) = stage(Duration::from_secs(10));
    let mut client = proxy.client();
    send_slow_write(&redis, &mut client, 2 * SLOW);
    let master = redis.failover(0);
    client.read().assert_error("INDOUBT");
    assert_eq!(master.run("GET slow"), Value::Null);
}

#[test]
fn it_is_not_acknowledged_in_a_tunnel() {
    let (redis, proxy) = stage(Duration::from_secs(10));
    let mut client = proxy.client();
    client.pipeline(&["MULTI", "CLIENT REPLY ON", "EXEC"]);
    send_slow_write(&redis, &mut client, SLOW);
    redis.begin_failover(0);
    assert!(client.try_read().is_err(), "the write was acknowledged");
}

#[test]
fn it_is_delivered_when_the_failover_aborts() {
    let (redis, proxy) = stage(2 * SLOW);
    let mut client = keep_back_a_reply(&redis, &proxy);
    assert_eq!(client.read().items()[1], 1);
    assert_eq!(client.run("INCR slow"), 2);
    assert_eq!(redis.node(0).run("GET slow"), "2");
}

#[test]
fn it_is_delivered_when_offsets_prove_that_it_survived() {
    let (redis, proxy) = stage(Duration::from_secs(10));
    let mut client = keep_back_a_reply(&redis, &proxy);
    let mut operator = Endpoint::tcp(redis.node(1).address())
        .user("operator", "secret")
        .connect();
    assert_eq!(operator.run("REPLICAOF NO ONE"), "OK");
    let master = redis.wait_switch(redis.node(0));
    assert_eq!(client.read().items()[1], 1);
    assert_eq!(client.run("INCR slow"), 2);
    assert_eq!(master.run("GET slow"), "2");
}

fn stage(failover_timeout: Duration) -> (Deployment, Proxy) {
    let redis = Deployment::builder()
        .replicas(1)
        .down_after(PATIENCE)
        .failover_timeout(failover_timeout)
        .user("operator", "secret", "+@all")
        .start();
    // The guard would arm on the silent master, and confirm the write in its own way.
    let proxy = proxy_for(&redis).route("split_brain_guard = false").start();
    redis.wait_followed(1);
    (redis, proxy)
}

/// Starts a failover that cannot promote, and returns once the write has run and replicated.
fn keep_back_a_reply(redis: &Deployment, proxy: &Proxy) -> Client {
    let replica = redis.node(1);
    assert_eq!(replica.run("ACL SETUSER default -slaveof -replicaof"), "OK");
    let mut client = proxy.client();
    assert_eq!(client.run("GET slow"), Value::Null);
    send_slow_write(redis, &mut client, SLOW);
    redis.begin_failover(0);
    wait_until("the write to replicate", || replica.run("GET slow") == "1");
    assert!(
        client.is_silent_for(Duration::from_millis(100)),
        "the reply was not kept back"
    );
    client
}

/// Sends a transaction that sleeps and then increments `slow`, and returns once it runs.
fn send_slow_write(redis: &Deployment, client: &mut Client, period: Duration) {
    let sleep = format!("DEBUG SLEEP {}", period.as_secs_f64());
    assert_eq!(
        client.pipeline(&["MULTI", &sleep, "INCR slow"]),
        ["OK", "QUEUED", "QUEUED"]
    );
    let mut watcher = redis.node(0).client();
    client.send(["EXEC"]);
    wait_until("the master to sleep", || {
        watcher.send(["PING"]);
        watcher.is_silent_for(Duration::from_millis(100)) || watcher.read() != "PONG"
    });
}
