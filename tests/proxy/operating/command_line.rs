//! Flags, variables and subcommands.

use testkit::{Deployment, Port, Proxy};

use super::{check_with, complaints, run};
use crate::{BINARY, proxy_for};

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let file =
        "admin = 'file:1'\n[[route]]\nmaster = 'file'\nsentinels = ['file:2']\nlisten = 'file:3'";
    let variables = [
        ("MASTERLINE_ADMIN", "env:1"),
        ("MASTERLINE_MASTER", "env"),
        ("MASTERLINE_SENTINEL", "env:2, env:4"),
        ("MASTERLINE_LISTEN", "env:3"),
    ];
    let flags = "--admin flag:1 --master flag --sentinel flag:2 --sentinel flag:4 --listen flag:3";
    let flags: Vec<_> = flags.split(' ').collect();
    let from =
        |it: &str| format!("ok: admin on {it}:1\n  {it}:3 -> {it}, through {it}:2, {it}:4\n");
    assert_eq!(check_with(file, &flags, &variables).stdout, from("flag"));
    assert_eq!(check_with(file, &[], &variables).stdout, from("env"));
    let empty = variables.map(|(name, _)| (name, ""));
    assert_eq!(
        check_with(file, &[], &empty).stdout,
        from("file").replace(", file:4", "")
    );
}

#[test]
fn a_wrong_variable_is_named() {
    for (name, value) in [
        ("MASTERLINE_THREADS", "many"),
        ("MASTERLINE_LISTEN", "6479"),
        ("MASTERLINE_DURABILITY", "sync"),
        ("MASTERLINE_IN_DOUBT", "retry"),
        ("MASTERLINE_TAKEOVER", "perhaps"),
    ] {
        let outcome = run(&["check"], &[(name, value)]);
        assert!(
            outcome.code == 2 && outcome.stderr.contains(name),
            "{outcome:?}"
        );
    }
    let both = [
        ("MASTERLINE_REDIS_PASSWORD", "a"),
        ("MASTERLINE_REDIS_PASSWORD_FILE", "b"),
    ];
    run(&["check"], &both).assert_refused(&["MASTERLINE_REDIS_PASSWORD_FILE"]);
    check_with("[[route]]\n[[route]]", &["--master", "a"], &[]).assert_refused(&["one route"]);
}

#[test]
fn a_misspelt_variable_is_reported_and_those_of_others_are_not() {
    let names = [
        "MASTERLINE_SENTINELS",
        "MASTERLINE_REDIS_PASSWORD",
        "MASTERLINE_TEST_SERVER",
        "MASTERLINE_SERVICE_HOST",
        "MASTERLINE_PORT_6479_TCP",
    ];
    let outcome = run(&["check"], &names.map(|name| (name, "x")));
    assert_eq!((outcome.code, outcome.stderr.lines().count()), (0, 1));
    assert!(outcome.stderr.contains("MASTERLINE_SENTINELS"));
}

#[test]
fn variables_alone_run_a_proxy_that_finds_the_only_master() {
    let redis = Deployment::single();
    let proxy = (proxy_for(&redis).bare())
        .env("MASTERLINE_SENTINEL", "$SENTINEL")
        .env("MASTERLINE_LISTEN", "$LISTEN")
        .env("MASTERLINE_ADMIN", "$ADMIN")
        .start();
    assert_eq!(proxy.client().run("SET k v"), "OK");
    assert_eq!(redis.node(0).run("GET k"), "v");
    assert_eq!(complaints(&proxy), [""; 0]);
    assert!(proxy.log().lines().count() <= 3, "{}", proxy.log());
}

#[test]
fn a_proxy_with_a_bad_file_says_why_once_and_does_not_start() {
    let nobody = Port::reserve();
    let proxy = Proxy::builder(BINARY).follow_at(&nobody.address(), "m");
    let proxy = proxy.route("hold_timout = '1s'").spawn();
    assert_eq!(proxy.wait_exit().code(), Some(2));
    let log = proxy.log();
    assert!(
        log.lines().count() == 1 && log.contains("hold_timout"),
        "{log}"
    );
}

#[test]
fn probe_tells_alive_from_ready() {
    let redis = Deployment::single();
    redis.sentinel(0).freeze();
    let proxy = proxy_for(&redis).route("").spawn();
    let file = proxy.dir().join("proxy.toml");
    let probe = |what| {
        run(
            &["probe", what],
            &[("MASTERLINE_CONFIG", file.to_str().unwrap())],
        )
    };
    let codes = || ["live", "ready", "master"].map(|what| probe(what).code);
    proxy.wait_listening();
    assert_eq!(codes(), [0, 1, 1]);
    redis.sentinel(0).thaw();
    proxy.wait_ready();
    assert_eq!(codes(), [0, 0, 0]);
    proxy.kill();
    assert_eq!(codes(), [1, 1, 1]);
    assert!(probe("live").stderr.contains(&proxy.admin_address()));
}

#[test]
fn completions_cover_flags_and_subcommands() {
    for shell in ["bash", "zsh", "fish"] {
        let script = run(&["completions", shell], &[]).stdout;
        assert!(
            script.contains("takeover") && script.contains("probe"),
            "{shell}"
        );
    }
}

#[test]
fn json_logs_hold_one_object_a_line() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).args(["--log-format", "json"]);
    let proxy = proxy.env("MASTERLINE_A\n{\"forged\"", "x").start();
    let log = proxy.log();
    let events = log.lines().map(serde_json::from_str::<serde_json::Value>);
    let events: Vec<_> = events.collect::<Result<_, _>>().expect(&log);
    assert!(events.iter().all(|event| event["timestamp"].is_string()));
    assert!(events.iter().any(|event| event["level"] == "WARN"));
    assert!(
        events
            .iter()
            .any(|event| event["listen"] == proxy.address())
    );
}

#[test]
fn outside_text_starts_no_line_of_the_text_log() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).env("MASTERLINE_A\nforged", "x").start();
    let log = proxy.log();
    assert!(
        log.contains(r"MASTERLINE_A\nforged") && !log.contains("\nforged"),
        "{log}"
    );
}
