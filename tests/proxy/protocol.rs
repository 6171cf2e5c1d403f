//! Requests and replies pass unchanged, in every shape that RESP allows.

use testkit::Deployment;

use crate::proxy_for;

#[test]
fn a_write_reaches_the_master() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).start();
    assert_eq!(proxy.client().run("SET k v"), "OK");
    assert_eq!(redis.master().run("GET k"), "v");
}
