//! `masterline status`.

use std::process::{Command, Output};

use testkit::{Deployment, Load, PATIENCE, Port};

use crate::{BINARY, proxy_for};

#[test]
fn it_tells_the_story_of_a_failover() {
    let redis = Deployment::builder().down_after(PATIENCE).start();
    let proxy = proxy_for(&redis).start();
    proxy.wait_metric("masterline_sentinels_subscribed", 3.0);
    let _load = Load::builder(proxy.endpoint()).start();
    let (old, new) = (redis.master().address(), redis.failover(1).address());
    proxy.wait_metric("masterline_failovers_total", 1.0);

    let text = printed(&proxy.admin_address(), &[]);
    for part in [
        "mymaster: serving",
        &format!("master    {new}"),
        &format!("sentinel  {}", redis.sentinel(2).address()),
        "  planned failover, paused ",
        &format!("{old} -> {new}, epoch 1"),
        "promotion",
        "0 in doubt",
        "verdict: no acknowledged write lost",
    ] {
        assert!(text.contains(part), "no {part:?} in\n{text}");
    }

    let json: serde_json::Value =
        serde_json::from_str(&printed(&proxy.admin_address(), &["--json"])).unwrap();
    let incident = &json["routes"][0]["incidents"][0];
    assert_eq!(
        *incident,
        proxy.get("/status").json()["routes"][0]["incidents"][0]
    );
    let pause = proxy.metric("masterline_failover_duration_seconds_sum");
    assert!((incident["duration_seconds"].as_f64().unwrap() - pause).abs() < 1e-9);
}

#[test]
fn a_name_from_sentinel_stays_text_in_the_terminal_and_in_labels() {
    let redis = Deployment::builder().replicas(0).sentinels(1).start();
    let name = "a\"}\\\u{9b}2J\u{2028}";
    let mut sentinel = redis.sentinel(0).client();
    let port = redis.node(0).port().to_string();
    assert_eq!(sentinel.run("SENTINEL REMOVE mymaster"), "OK");
    assert_eq!(
        sentinel.call(["SENTINEL", "MONITOR", name, "127.0.0.1", &port, "1"]),
        "OK"
    );
    let flags = [
        "--listen",
        "$LISTEN",
        "--admin",
        "$ADMIN",
        "--sentinel",
        "$SENTINEL",
    ];
    let proxy = proxy_for(&redis).bare().args(flags).start();

    let text = printed(&proxy.admin_address(), &[]);
    assert!(text.contains(r#"a"}\\u{9b}2J\u{2028}: serving"#), "{text}");
    assert_eq!(proxy.get("/status").json()["routes"][0]["name"], name);
    let label = "route=\"a\\\"}\\\\\u{9b}2J\u{2028}\"";
    assert!(proxy.get("/metrics").body.contains(label));
}

#[test]
fn it_says_so_when_no_proxy_is_there() {
    let (closed, redis) = (Port::reserve(), Deployment::single());
    for (address, cause) in [
        (closed.address(), "no Masterline answers at"),
        (
            redis.node(0).address(),
            "does not answer as Masterline's admin port does",
        ),
    ] {
        let output = run(&address, &[]);
        let message = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(
            message.contains(cause) && message.contains(&address),
            "{message}"
        );
    }
}

fn printed(admin: &str, flags: &[&str]) -> String {
    let output = run(admin, flags);
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn run(admin: &str, flags: &[&str]) -> Output {
    let mut command = Command::new(BINARY);
    command
        .env_clear()
        .args(["status", "--admin", admin])
        .args(flags);
    command.output().unwrap()
}
