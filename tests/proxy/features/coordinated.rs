//! Valkey's `SENTINEL FAILOVER … COORDINATED`, which ends by killing the clients of both nodes.

use testkit::{Deployment, Load, PATIENCE, server_version};

use super::stage::wait_blocked;
use crate::proxy_for;

#[test]
fn a_coordinated_failover_is_only_a_pause() {
    let redis = Deployment::builder().down_after(PATIENCE).start();
    let proxy = proxy_for(&redis).start();
    let old = redis.master();
    let [mut consumer, mut subscriber] = [proxy.client(), proxy.client()];
    consumer.send_all(&["BLPOP jobs 0"]);
    subscriber.run("SUBSCRIBE news");
    wait_blocked(old, 1);
    let load = Load::builder(proxy.endpoint()).start();

    let request = ["SENTINEL", "FAILOVER", redis.name(), "COORDINATED"];
    let reply = redis.sentinel(1).client().call(request);
    let version = server_version();
    let master = if version.valkey && version.major >= 9 {
        assert_eq!(reply, "OK");
        redis.wait_switch(old)
    } else {
        // Other servers have only the plain form.
        reply.assert_error("ERR");
        redis.failover(1)
    };

    proxy
        .client()
        .pipeline(&["RPUSH jobs job", "PUBLISH news after"]);
    assert_eq!(consumer.read().texts(), ["jobs", "job"]);
    assert_eq!(subscriber.read().texts(), ["message", "news", "after"]);
    load.finish(&mut master.client()).assert_flawless();
}
