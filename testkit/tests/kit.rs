//! The kit itself: its deployments fail over, and its load notices what it claims to.

use testkit::{Deployment, DeploymentBuilder, Load, server_version};

#[test]
fn a_load_that_stays_on_the_old_master_reports_lost_writes() {
    let redis = Deployment::start();
    let load = Load::builder(redis.node(0).endpoint()).start();
    let master = redis.failover(1);
    load.wait_flowing();
    let report = load.finish(&mut master.client());
    assert!(
        report.lost > 0 && report.lost < report.acknowledged,
        "{report}"
    );
    report.assert_consistent();
}

#[test]
fn a_load_reports_a_repeated_and_a_misplaced_write() {
    let redis = Deployment::single();
    let load = Load::builder(redis.node(0).endpoint())
        .pipeline(4)
        .mixed()
        .start();
    let mut master = redis.node(0).client();
    let swap = "redis.call('LSET', KEYS[1], 0, redis.call('LINDEX', KEYS[1], 2))";
    master.call(["EVAL", swap, "1", &load.key()]);
    let report = load.finish(&mut master);
    assert_eq!(
        (report.lost, report.duplicated, report.reordered),
        (1, 1, 1),
        "{report}"
    );
}

#[test]
fn a_secured_deployment_survives_a_crash_and_a_restart() {
    crash_and_restart(
        Deployment::builder()
            .mutual_tls()
            .password("a b")
            .sentinel_password("c"),
    );
}

#[test]
fn an_ipv6_deployment_survives_a_crash_and_a_restart() {
    crash_and_restart(Deployment::builder().ipv6().name("<b>'x'</b>"));
}

#[test]
fn a_deployment_announces_host_names_where_sentinel_can() {
    let (builder, host) = if server_version().at_least(6, 2) {
        (Deployment::builder().hostnames(), "localhost")
    } else {
        (Deployment::builder(), "127.0.0.1")
    };
    let redis = builder.start();
    redis.failover(0);
    assert_eq!(
        redis
            .sentinel(1)
            .run("SENTINEL GET-MASTER-ADDR-BY-NAME mymaster")
            .items()[0],
        host
    );
}

fn crash_and_restart(builder: DeploymentBuilder) {
    let redis = builder.start();
    let old = redis.master();
    assert_eq!(old.run("SET k v"), "OK");
    redis.wait_replicated();
    old.kill();
    assert_eq!(redis.wait_switch(old).run("GET k"), "v");
    old.restart();
    assert!(old.is_master());
}
