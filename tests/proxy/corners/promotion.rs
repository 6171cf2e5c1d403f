//! A planned failover whose replica is never promoted.

use std::time::Duration;

use testkit::{Load, wait_for};

use super::steady;
use crate::proxy_for;

#[test]
fn writes_flow_again_after_the_selected_replica_dies() {
    let redis = steady()
        .replicas(1)
        .failover_timeout(Duration::from_secs(4))
        .start();
    let proxy = proxy_for(&redis).start();
    redis.wait_followed(1);
    let load = Load::builder(proxy.endpoint())
        .writers(4)
        .readers(2)
        .start();
    let (replica, mut events) = (redis.node(1), redis.sentinel(1).client());
    events.run("SUBSCRIBE +selected-slave -failover-abort-slave-timeout");
    events.read();

    // Sentinel still selects it, and it cannot be promoted before it is killed.
    replica.freeze();
    let master = redis.begin_failover(1);
    assert_eq!(events.read().items()[1], "+selected-slave");
    replica.kill();
    assert_eq!(events.read().items()[1], "-failover-abort-slave-timeout");

    let incident = wait_for("the incident's record", || {
        let status = proxy.get("/status").json();
        status["routes"][0]["incidents"].get(0).cloned()
    });
    assert_eq!(incident["kind"], "aborted");
    load.wait_flowing();
    let report = load.finish(&mut master.client());
    // Sentinels that stall arm the guard, which a dead replica cannot satisfy.
    report.assert_only_in_doubt();
    assert_eq!(report.lost, 0, "{report}");
}
