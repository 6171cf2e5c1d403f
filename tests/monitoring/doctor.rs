//! The doctor's finding that takes routable addresses to provoke.

use testkit::{Deployment, DeploymentBuilder, Place};

use crate::{host, proxy_for};

#[test]
fn a_loopback_address_among_routable_ones_is_an_error() {
    let routable = || Deployment::builder().place(host(1));
    let (_, text) = examine(routable());
    assert!(!text.contains("loopback-address"), "{text}");

    let replica = routable().place_node(2, Place::default());
    let peer = routable().place_sentinel(2, Place::default());
    // Here only the way to the sentinel shows that the proxy is on another host.
    let everything = Deployment::builder()
        .sentinels(1)
        .place_sentinel(0, host(1));
    for redis in [replica, peer, everything] {
        let (code, text) = examine(redis);
        assert!(text.contains("error: loopback-address"), "{text}");
        assert!(text.contains("announces 127.0.0.1:"), "{text}");
        assert_eq!(code, Some(1));
    }
}

fn examine(redis: DeploymentBuilder) -> (Option<i32>, String) {
    let redis = redis.start();
    let doctor = proxy_for(&redis).args(["doctor"]).spawn();
    (doctor.wait_exit().code(), doctor.log())
}
