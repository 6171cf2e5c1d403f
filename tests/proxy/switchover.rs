//! `masterline switchover` on real processes, with two proxies under load.

use testkit::{Deployment, Load, Switchover};

use crate::{BINARY, proxy_for};

#[test]
fn the_master_moves_to_the_chosen_replica() {
    let redis = Deployment::builder()
        .down_after(std::time::Duration::from_secs(5))
        .start();
    redis.hasten();
    let proxy = proxy_for(&redis).start();
    let load = Load::builder(proxy.endpoint()).start();
    let command = || Switchover::builder(BINARY, &redis);
    println!("{}", command().dry_run().run().assert_success());
    println!("{}", command().from(redis.node(1)).run().assert_success());
    for index in [2, 1, 0] {
        println!("{}", command().to(redis.node(index)).run().assert_success());
        assert_eq!(redis.master(), redis.node(index));
    }
    println!("{}", command().from(redis.node(0)).run().assert_success());
    load.finish(&mut redis.master().client()).assert_flawless();
}
