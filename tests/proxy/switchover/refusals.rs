//! Rights and settings, and the cases in which the command fails and changes nothing.

use std::fs;

use testkit::{Deployment, Server, Switchover, SwitchoverBuilder, scratch_dir, server_lacks};

use super::{OTHER, Stage, TARGET, assert_priorities, calm, command};
use crate::{BINARY, proxy_for};

#[test]
fn the_documented_rights_are_enough_over_tls() {
    if server_lacks("ACLs on Sentinel", 6, 2) {
        return;
    }
    let redis = with_documented_users().tls().start();
    redis.hasten();
    let tls = |leg| format!("{leg}.tls.ca = {:?}\n", redis.ca().cert());
    let route = tls("redis") + &tls("sentinel");
    let stage = Stage::with(redis, &route);
    let file = stage.proxies[0].dir().join("proxy.toml");
    let command = logged_in(&stage.redis).args(["--config", file.to_str().unwrap()]);
    command.to(stage.target()).run().assert(0, "Writes paused");
    assert_eq!(stage.redis.master(), stage.target());
    for server in stage.redis.nodes().iter().chain(stage.redis.sentinels()) {
        let refused = server.run("ACL LOG");
        assert!(refused.items().is_empty(), "{refused:?}");
    }
    stage.assert_flawless();
}

#[test]
fn each_missing_right_is_named_before_anything_changes() {
    if server_lacks("taking one subcommand from a user", 7, 0) {
        return;
    }
    let redis = with_documented_users().start();
    let [on_nodes, on_sentinels] = documented_rules();
    let try_without = |server: &Server, rules: &str, optional: &[&str]| {
        for right in rules.split(' ').filter_map(|rule| rule.strip_prefix('+')) {
            assert_eq!(
                server.run(&format!("ACL SETUSER switchover -{right}")),
                "OK"
            );
            let needed = !optional.contains(&right);
            let command = logged_in(&redis).to(redis.node(TARGET));
            let outcome = if needed {
                command.run()
            } else {
                command.dry_run().run()
            };
            let words = outcome.output.to_lowercase().replace('|', " ");
            assert_eq!(outcome.code, Some(needed.into()), "{right}: {outcome}");
            assert!(
                !needed || words.contains(&right.replace('|', " ")),
                "{right}: {outcome}"
            );
            assert!(
                !words.contains("secret") && !words.contains("changing"),
                "{outcome}"
            );
            assert_eq!(
                server.run(&format!("ACL SETUSER switchover +{right}")),
                "OK"
            );
        }
    };
    try_without(redis.node(0), &on_nodes, &[]);
    try_without(redis.node(OTHER), &on_nodes, &["publish"]);
    try_without(
        redis.sentinel(1),
        &on_sentinels,
        &["info", "sentinel|masters"],
    );
    assert_eq!(
        redis.node(0).run("ACL SETUSER switchover resetchannels"),
        "OK"
    );
    logged_in(&redis)
        .dry_run()
        .run()
        .assert(1, "SUBSCRIBE __masterline__:switchover");
    assert_unchanged(&redis);
}

#[test]
fn a_stop_hook_that_cannot_log_in_fails() {
    let redis = calm().password("right").start();
    let hook = || command(&redis).from(redis.node(0));
    hook().run().assert(1, "NOAUTH");
    let wrong = hook().env("MASTERLINE_REDIS_PASSWORD", "wrong");
    wrong.run().assert(1, "the user name or password is wrong");
}

#[test]
fn an_unfit_deployment_or_target_is_refused() {
    let redis = calm().start();
    let (master, target) = (redis.node(0), redis.node(TARGET));
    let stranger = Deployment::single();
    command(&redis)
        .to(stranger.node(0))
        .run()
        .assert(1, "is not a replica of this master");

    master.run("CONFIG SET replica-read-only no");
    command(&redis).run().assert(1, "replica-read-only no");
    master.run("CONFIG SET replica-read-only yes");

    target.run("CONFIG SET replica-priority 0");
    command(&redis)
        .to(target)
        .run()
        .assert(1, "replica-priority 0");
    target.run("CONFIG SET replica-priority 100");

    target.kill();
    command(&redis).to(target).run().assert(1, "cannot connect");
    command(&stranger).run().assert(1, "has no replica");

    redis.sentinels()[1..]
        .iter()
        .for_each(|sentinel| sentinel.kill());
    command(&redis)
        .dry_run()
        .run()
        .assert(1, "a failover needs 2");
    assert_unchanged(&redis);
}

#[test]
fn master_selects_one_of_several_routes() {
    let redis = calm().start();
    let route = |name: &str, port| {
        let sentinel = redis.sentinel(0).address();
        format!(
            "[[route]]\nmaster = '{name}'\nsentinels = ['{sentinel}']\nlisten = '127.0.0.1:{port}'\n"
        )
    };
    let routes = route("other", 1) + &route(redis.name(), 2);
    let unnamed = proxy_for(&redis)
        .config(&routes)
        .args(["switchover"])
        .spawn();
    assert_eq!(unnamed.wait_exit().code(), Some(2));
    assert!(
        unnamed
            .log()
            .contains(r#"choose one of ["other", "mymaster"] with --master"#)
    );

    let dir = scratch_dir();
    let file = dir.path().join("proxy.toml");
    fs::write(&file, routes).unwrap();
    let named = Switchover::builder(BINARY, &redis).args(["--config", file.to_str().unwrap()]);
    named.dry_run().run().assert(0, "would move the master");
}

/// The rules for nodes and for sentinels, as the manual gives them.
fn documented_rules() -> [String; 2] {
    crate::documented_rules("docs/switchover.md", "switchover")
}

fn with_documented_users() -> testkit::DeploymentBuilder {
    let [on_nodes, on_sentinels] = documented_rules();
    (calm().user("switchover", "secret", &on_nodes)).sentinel_user(
        "switchover",
        "secret",
        &on_sentinels,
    )
}

fn logged_in(redis: &Deployment) -> SwitchoverBuilder {
    ["REDIS", "SENTINEL"]
        .iter()
        .fold(command(redis), |command, leg| {
            command
                .env(&format!("MASTERLINE_{leg}_USERNAME"), "switchover")
                .env(&format!("MASTERLINE_{leg}_PASSWORD"), "secret")
        })
}

#[track_caller]
fn assert_unchanged(redis: &Deployment) {
    assert_eq!(redis.master(), redis.node(0));
    assert_eq!(redis.node(0).calls("client|pause"), 0);
    assert_priorities(redis, 100);
}
