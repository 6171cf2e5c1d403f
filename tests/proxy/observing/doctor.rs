//! Each of the doctor's findings, provoked on a real deployment that otherwise has none.
//!
//! `loopback-address` needs a network of its own, and is in `tests/monitoring`.

use std::fs;
use std::time::{Duration, Instant};

use testkit::{Deployment, DeploymentBuilder, PATIENCE, Place, Port, Server, server_version};

use crate::proxy_for;

#[test]
fn a_healthy_deployment_has_no_finding_and_is_left_as_it_was() {
    let redis = healthy().password("one").sentinel_password("two").start();
    let logins = "redis.password = 'one'\nsentinel.password = 'two'";
    let files = || {
        let servers = redis.nodes().iter().chain(redis.sentinels());
        let read = |server: &Server| fs::read(server.dir().join("server.conf")).unwrap();
        servers.map(read).collect::<Vec<_>>()
    };
    expect(&redis, logins, &[]);
    let before = files();
    let text = expect(&redis, logins, &[]);
    let master = redis.node(0).address();
    assert_eq!(
        text,
        format!("mymaster: master {master}, 2 replicas, 3 sentinels\n\nNo findings.\n")
    );
    assert_eq!(files(), before);
    assert_eq!(
        redis.node(0).info("rdb_changes_since_last_save").unwrap(),
        "0"
    );
}

#[test]
fn a_development_setup_gets_warnings_and_passes() {
    let redis = Deployment::builder()
        .down_after(Duration::from_secs(5))
        .start();
    let expected = [
        "warning: shared-host",
        "warning: no-persistence",
        "warning: no-min-replicas",
    ];
    let text = expect(&redis, "", &expected);
    assert!(text.contains("3 sentinels run on 127.0.0.1"), "{text}");
}

#[test]
fn sentinels_settings() {
    let redis = healthy().start();
    let set = |sentinels: &[Server], setting: &str| {
        for sentinel in sentinels {
            assert_eq!(
                sentinel.run(&format!("SENTINEL SET mymaster {setting}")),
                "OK"
            );
        }
    };
    expect(&redis, "hold_timeout = '3s'", &["warning: hold-too-short"]);
    set(&redis.sentinels()[2..], "down-after-milliseconds 4000");
    expect(&redis, "", &["warning: settings-differ"]);
    set(redis.sentinels(), "down-after-milliseconds 30000");
    expect(&redis, "", &["warning: slow-detection"]);
    set(
        redis.sentinels(),
        "down-after-milliseconds 5000 parallel-syncs 2",
    );
    expect(&redis, "", &["warning: parallel-syncs"]);
    set(redis.sentinels(), "parallel-syncs 1 quorum 4");
    expect(&redis, "", &["error: no-quorum"]);
}

#[test]
fn sentinels_dying_one_by_one() {
    let redis = healthy().quorum(1).start();
    redis.sentinel(2).kill();
    let text = expect(&redis, "", &["warning: sentinel-unreachable"]);
    assert!(text.contains(&redis.sentinel(2).address()), "{text}");
    redis.sentinel(1).freeze();
    expect(
        &redis,
        "",
        &["error: no-quorum", "warning: sentinel-unreachable"],
    );
    redis.sentinel(0).kill();
    expect(&redis, "", &["error: sentinel-unreachable"]);
}

#[test]
fn a_sentinel_that_forgets_the_master_and_then_watches_another() {
    let (redis, other) = (
        healthy().start(),
        Deployment::builder().replicas(0).sentinels(0).start(),
    );
    assert_eq!(redis.sentinel(2).run("SENTINEL REMOVE mymaster"), "OK");
    expect(&redis, "", &["warning: unknown-master"]);

    // Its former peers go on sending it their hellos.
    assert_eq!(redis.sentinel(2).run("ACL SETUSER default -publish"), "OK");
    let monitor = format!(
        "SENTINEL MONITOR mymaster 127.0.0.1 {} 2",
        other.node(0).port()
    );
    let timing = "SENTINEL SET mymaster down-after-milliseconds 5000";
    assert_eq!(
        redis.sentinel(2).client().pipeline(&[&monitor, timing]),
        ["OK", "OK"]
    );
    // It finds no peers there, so it could not lead a failover either.
    expect(
        &redis,
        "",
        &["error: sentinels-disagree", "warning: no-quorum"],
    );
}

#[test]
fn a_lone_master_and_sentinel_then_a_wrong_name_then_a_dead_master() {
    let redis = healthy().replicas(0).sentinels(1).start();
    expect(
        &redis,
        "",
        &["error: no-promotable-replica", "warning: few-sentinels"],
    );

    let misnamed = proxy_for(&redis).follow_at(&redis.sentinel(0).address(), "mymister");
    let doctor = misnamed.args(["doctor"]).spawn();
    assert_eq!(doctor.wait_exit().code(), Some(1));
    let text = doctor.log();
    assert!(
        text.contains(r#"knows no master named "mymister"; it monitors ["mymaster"]"#),
        "{text}"
    );

    redis.node(0).kill();
    let errors = [
        "error: node-unreachable",
        "error: master-unfit",
        "error: no-promotable-replica",
    ];
    expect(
        &redis,
        "",
        &[&errors[..], &["warning: few-sentinels"]].concat(),
    );
}

#[test]
fn nodes_in_the_wrong_role() {
    let (redis, nowhere) = (healthy().start(), Port::reserve());
    let follow = |node: usize, port: u16| {
        assert_eq!(
            redis.node(node).run(&format!("REPLICAOF 127.0.0.1 {port}")),
            "OK"
        );
    };
    assert_eq!(redis.node(2).run("REPLICAOF NO ONE"), "OK");
    expect(&redis, "", &["error: replica-says-master"]);
    follow(2, nowhere.number());
    expect(&redis, "", &["warning: replica-unlinked"]);
    follow(0, nowhere.number());
    redis.node(0).run("CLIENT KILL TYPE replica");
    let expected = [
        "error: master-unfit",
        "error: no-promotable-replica",
        "warning: replica-unlinked",
    ];
    let text = expect(&redis, "", &expected);
    assert!(text.contains("says that it is a replica"), "{text}");
}

#[test]
fn replicas_that_are_too_few_or_may_not_be_promoted() {
    let redis = healthy().start();
    redis.node(2).kill();
    expect(
        &redis,
        "",
        &["error: min-replicas-too-high", "warning: node-unreachable"],
    );
    assert_eq!(redis.node(1).run("CONFIG SET replica-priority 0"), "OK");
    expect(
        &redis,
        "",
        &["error: no-promotable-replica", "warning: node-unreachable"],
    );
}

#[test]
fn missing_and_wrong_credentials() {
    let redis = healthy()
        .password("hunter1")
        .sentinel_password("hunter2")
        .start();
    let sentinel = "sentinel.password = 'hunter2'";
    for (route, finding) in [
        ("", "error: sentinel-login"),
        ("sentinel.password = 'hunter3'", "error: sentinel-login"),
        (sentinel, "warning: redis-login"),
        (
            &format!("{sentinel}\nredis.password = 'hunter3'"),
            "error: redis-login",
        ),
    ] {
        assert!(!expect(&redis, route, &[finding]).contains("hunter"));
    }
}

#[test]
fn the_least_acl_is_enough_and_less_is_not() {
    let login = |leg, user| format!("{leg} = {{ username = '{user}', password = 'secret' }}");
    // Sentinel has had ACLs since 6.2, and so have channels.
    let sentinel_acls = server_version().at_least(6, 2);
    let commands = "-@all +ping +role +info +subscribe +unsubscribe +pubsub";
    let least = match sentinel_acls {
        true => format!("{commands} resetchannels &__masterline__:*"),
        false => commands.to_owned(),
    };
    let mut redis =
        healthy()
            .user("least", "secret", &least)
            .user("blind", "secret", "-@all +ping +role");
    if sentinel_acls {
        redis = redis
            .user("alone", "secret", &format!("{commands} resetchannels"))
            .sentinel_user("deaf", "secret", "-@all resetchannels +sentinel +subscribe")
            .sentinel_user("mute", "secret", "-@all +ping");
    }
    let redis = redis.start();
    let text = expect(&redis, &login("redis", "least"), &[]);
    assert!(text.contains("not checked: snapshots"), "{text}");
    let text = expect(&redis, &login("redis", "blind"), &["warning: redis-acl"]);
    assert!(text.contains("refuses INFO, PUBSUB"), "{text}");
    if sentinel_acls {
        let text = expect(&redis, &login("redis", "alone"), &["warning: redis-acl"]);
        assert!(text.contains("refuses SUBSCRIBE __master"), "{text}");
        let text = expect(
            &redis,
            &login("sentinel", "deaf"),
            &["warning: sentinel-acl"],
        );
        assert!(text.contains("SUBSCRIBE +switch-master"), "{text}");
        expect(&redis, &login("sentinel", "mute"), &["error: sentinel-acl"]);
    }
}

#[test]
fn tls_on_one_leg_and_on_both() {
    let redis = healthy().tls().start();
    let leg = |name| format!("{name}.tls.ca = {:?}\n", redis.ca().cert());
    expect(&redis, &leg("sentinel"), &["error: node-unreachable"]);
    expect(&redis, &(leg("sentinel") + &leg("redis")), &[]);
}

/// Each sentinel has an address of its own, as it would on a host of its own.
fn healthy() -> DeploymentBuilder {
    let redis = Deployment::builder()
        .down_after(Duration::from_secs(5))
        .node_config("save 3600 1")
        .node_config("min-replicas-to-write 1");
    (0..3).fold(redis, |redis, index| {
        redis.place_sentinel(index, Place::new(&format!("127.0.0.{}", index + 2), &[]))
    })
}

/// Runs the doctor until it has exactly these findings, since sentinels take time to notice things.
#[track_caller]
fn expect(redis: &Deployment, route: &str, expected: &[&str]) -> String {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let doctor = proxy_for(redis).route(route).args(["doctor"]).spawn();
        let (status, text) = (doctor.wait_exit(), doctor.log());
        let is_finding = |line: &&str| line.starts_with("error: ") || line.starts_with("warning: ");
        let found: Vec<_> = text.lines().map(str::trim).filter(is_finding).collect();
        if found == expected {
            let broken = expected.iter().any(|finding| finding.starts_with("error"));
            assert_eq!(status.code(), Some(broken.into()), "{text}");
            assert_eq!(text.matches("Fix: ").count(), expected.len(), "{text}");
            return text;
        }
        assert!(
            Instant::now() < deadline,
            "expected {expected:?}, got\n{text}"
        );
        std::thread::sleep(Duration::from_millis(100));
    }
}
