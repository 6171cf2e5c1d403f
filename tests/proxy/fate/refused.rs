//! A request that a new master refuses until its replicas have joined it.

use testkit::Deployment;

use crate::proxy_for;

const RESENT: &str = r#"masterline_disrupted_requests_total{fate="resent"}"#;
const OPENED: &str = "masterline_links_opened_total";

#[test]
fn a_blocking_pop_is_sent_again_on_the_same_link() {
    let redis = Deployment::builder().replicas(1).start();
    let proxy = proxy_for(&redis).start();
    redis.wait_followed(1);
    let mut worker = proxy.client();
    worker.send(["BLPOP", "jobs", "0"]);
    let strict = redis.node(1).run("CONFIG SET min-replicas-to-write 5");
    assert_eq!(strict, "OK");
    let master = redis.failover(0);

    proxy.wait_metric(RESENT, 3.0);
    let opened = proxy.metric(OPENED);
    proxy.wait_metric(RESENT, proxy.metric(RESENT) + 20.0);
    assert!(proxy.metric(OPENED) <= opened + 2.0);

    assert_eq!(master.run("CONFIG SET min-replicas-to-write 0"), "OK");
    assert_eq!(master.run("RPUSH jobs one"), 1);
    assert_eq!(worker.read().items(), ["jobs", "one"]);
}
