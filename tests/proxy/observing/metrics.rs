//! The everyday metrics: their values, their labels, and their manual.

use std::collections::{BTreeMap, BTreeSet};

use testkit::{Ca, Deployment, PATIENCE, Proxy, Signal, encode, server_version, wait_until};

use crate::proxy_for;

pub const MANUAL: &str = include_str!("../../../docs/metrics.md");

/// By name: the type, and the names of the labels.
pub type Families = BTreeMap<String, (String, BTreeSet<String>)>;

#[test]
fn traffic_is_counted_exactly_over_all_workers() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).args(["--threads", "2"]).start();
    let requests = [
        "SET k v",
        "get k",
        "INCR k",
        "STRLEN k",
        "APPEND j x",
        "NOSUCH",
    ];
    let (mut sent, mut received) = (0, 0);
    let mut clients: Vec<_> = (0..4).map(|_| proxy.client()).collect();
    for client in &mut clients {
        for request in requests {
            let bytes = encode(request.split(' '));
            client.send_raw(&bytes);
            sent += bytes.len();
            received += client.read_raw().len();
        }
    }
    for (selector, value) in [
        ("requests_total", 24),
        (r#"requests_total{command="set"}"#, 4),
        (r#"requests_total{command="get"}"#, 4),
        (r#"requests_total{command="other_read"}"#, 4),
        (r#"requests_total{command="other_write"}"#, 4),
        (r#"requests_total{command="unknown"}"#, 4),
        ("request_errors_total", 8),
        (r#"request_errors_total{command="incr"}"#, 4),
        (r#"request_errors_total{command="unknown"}"#, 4),
        ("received_bytes_total", sent),
        ("sent_bytes_total", received),
        ("clients", 4),
        ("clients_accepted_total", 4),
        ("disrupted_requests_total", 0),
    ] {
        wait_value(&proxy, selector, value);
    }
    assert!(proxy.metric(r#"masterline_links{kind="shared"}"#) >= 1.0);

    drop(clients);
    wait_value(&proxy, "clients", 0);
    wait_value(&proxy, r#"clients_closed_total{reason="left"}"#, 4);
}

#[test]
fn every_kind_of_request_counts_once() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).start();
    let requests = [
        "HELLO 2",
        "SELECT 1",
        "CLIENT SETNAME a",
        "WATCH k",
        "MULTI",
        "INCR k",
        "EXEC",
        "BLPOP l 0.01",
        "WAIT 0 1",
        "EVAL return 0",
        "PUBLISH c m",
        "AUTH nobody x",
        "SUBSCRIBE c",
        "PING",
    ];
    let mut client = proxy.client();
    for request in requests {
        client.run(request);
    }
    drop(client);
    wait_value(&proxy, "clients_closed_total", 1);
    let miscounted: Vec<_> = requests
        .iter()
        .filter_map(|request| {
            let name = request.split(' ').next()?.to_lowercase();
            let count =
                |metric| proxy.metric(&format!("masterline_{metric}{{command=\"{name}\"}}"));
            let counts = [count("requests_total"), count("request_errors_total")];
            (counts != [1.0, f64::from(name == "auth")]).then_some((request, counts))
        })
        .collect();
    assert_eq!(miscounted, []);
    wait_value(&proxy, "requests_total", requests.len());
}

#[test]
fn held_requests_and_the_proxys_own_errors_are_counted() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).route("hold_timeout = '3s'").start();
    let (mut sent, mut unsent) = (proxy.client(), proxy.client());
    assert_eq!([sent.run("PING"), unsent.run("PING")], ["PONG", "PONG"]);
    let only = if server_version().at_least(6, 2) {
        " WRITE"
    } else {
        ""
    };
    assert_eq!(
        redis.node(0).run(&format!("CLIENT PAUSE 60000{only}")),
        "OK"
    );
    sent.send(["SET", "k", &"v".repeat(1000)]);
    proxy.wait_metric("masterline_received_bytes_total", 1000.0);
    redis.node(0).kill();
    sent.read().assert_error("INDOUBT");
    unsent.send(["INCR", "n"]);
    proxy.wait_metric("masterline_held_clients", 1.0);
    assert!(unsent.read().error_code().is_some());
    for selector in [
        r#"request_errors_total{command="set"}"#,
        r#"request_errors_total{command="incr"}"#,
        r#"requests_total{command="set"}"#,
        r#"requests_total{command="incr"}"#,
        r#"disrupted_requests_total{fate="in_doubt"}"#,
        r#"disrupted_requests_total{fate="held"}"#,
        r#"disrupted_requests_total{fate="expired"}"#,
    ] {
        wait_value(&proxy, selector, 1);
    }
    wait_value(&proxy, "held_clients", 0);
    wait_value(&proxy, "held_bytes", 0);
    proxy.wait_metric("masterline_hold_seconds_total", 2.0);
}

#[test]
fn latency_is_that_of_the_command_and_leaves_out_blocking() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).start();
    let mut client = proxy.client();
    let spin = "local function now() local t = redis.call('TIME') return t[1] + t[2] / 1e6 end \
                local stop = now() + 0.03 while now() < stop do end return 1";
    let of_eval = |part| {
        proxy.metric(&format!(
            r#"masterline_command_duration_seconds_{part}{{command="eval"}}"#
        ))
    };
    wait_until("EVAL to be sampled", || {
        client.run("BLPOP nothing 0.01");
        assert_eq!(client.call(["EVAL", spin, "0"]), 1);
        of_eval("count") > 0.0
    });
    let samples = of_eval("count");
    assert!(of_eval("sum") >= 0.03 * samples);
    let bucket = |le| {
        proxy.metric(&format!(
            r#"masterline_request_duration_seconds_bucket{{kind="write",le="{le}"}}"#
        ))
    };
    assert_eq!(bucket("0.025"), 0.0);
    assert!(bucket("+Inf") >= samples);
    assert_eq!(
        proxy.metric(r#"masterline_command_duration_seconds_count{command="blpop"}"#),
        0.0
    );
}

#[test]
fn the_process_is_measured_as_the_system_measures_it() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).start();
    let cpu = || proxy.usage().cpu_time().as_secs_f64();
    wait_until("the scrapes to take some CPU", || {
        proxy.metric("process_cpu_seconds_total") > 0.1
    });
    let (before, reported, after) = (cpu(), proxy.metric("process_cpu_seconds_total"), cpu());
    assert!(
        (before - 0.05..after + 0.05).contains(&reported),
        "{reported}, not {before}"
    );
    let ratio = proxy.metric("process_resident_memory_bytes") / proxy.usage().rss() as f64;
    assert!((0.8..1.2).contains(&ratio), "{ratio}");

    let idle = proxy.metric("process_open_fds");
    let _clients: Vec<_> = (0..50).map(|_| proxy.client()).collect();
    proxy.wait_metric("process_open_fds", idle + 45.0);
    assert!(proxy.metric("process_open_fds") < proxy.metric("process_max_fds"));
}

#[test]
fn the_deployment_is_described() {
    let redis = Deployment::builder().down_after(PATIENCE).start();
    assert_eq!(redis.node(2).run("CONFIG SET replica-priority 0"), "OK");
    let proxy = proxy_for(&redis).start();
    let at = |name, node: usize| format!(r#"{name}{{address="{}"}}"#, redis.node(node).address());
    wait_value(&proxy, "sentinels_subscribed", 3);
    wait_value(&proxy, "replicas_known", 2);
    for (selector, value) in [
        ("sentinels_known", 3),
        ("sentinels_agreeing", 3),
        ("sentinel_quorum", 2),
        ("replicas_promotable", 1),
        (&at("master_info", 0), 1),
        (&at("replica_priority", 1), 100),
        (&at("replica_priority", 2), 0),
        (r#"route_state{route="mymaster",state="serving"}"#, 1),
        ("route_state", 1),
    ] {
        wait_value(&proxy, selector, value);
    }

    redis.sentinel(1).kill();
    redis.node(1).kill();
    wait_value(&proxy, "sentinels_reachable", 2);
    wait_value(&proxy, &at("replica_healthy", 1), 0);
    wait_value(&proxy, "replicas_promotable", 0);
    proxy.wait_metric(r#"masterline_upstream_failures_total{leg="sentinel"}"#, 1.0);
    // Neither is a fault of credentials or of TLS, which would raise an alert.
    wait_value(&proxy, r#"upstream_failures_total{cause="auth"}"#, 0);
    wait_value(&proxy, r#"upstream_failures_total{cause="tls"}"#, 0);
}

#[test]
fn a_wrong_password_is_counted_and_having_none_is_not() {
    let redis = Deployment::builder()
        .replicas(0)
        .sentinels(1)
        .password("right")
        .start();
    let failures = r#"masterline_upstream_failures_total{leg="redis",cause="auth"}"#;
    let without = proxy_for(&redis).start();
    let wrong = proxy_for(&redis).route("redis.password = 'wrong'").spawn();
    wrong.wait_listening();
    wrong.wait_metric(failures, 3.0);
    assert_eq!(without.metric(failures), 0.0);
}

#[test]
fn no_counter_appears_after_the_start_and_the_manual_lists_every_metric() {
    let (redis, ca) = (
        Deployment::builder().down_after(PATIENCE).start(),
        Ca::generate(),
    );
    let identity = ca.issue_local();
    let tls = format!(
        "tls = {{ cert = {:?}, key = {:?} }}",
        identity.cert, identity.key
    );
    let proxy = proxy_for(&redis).route(&tls).start();
    let before = counters(&proxy.get("/metrics").body);
    assert_eq!(proxy.metric("masterline_failovers_total"), 0.0);

    let mut client = proxy.endpoint().tls(ca.client_config(None)).connect();
    for number in 0..100 {
        client.run(&format!("NOSUCH{number}"));
    }
    redis.failover(1);
    proxy.wait_metric("masterline_failovers_total", 1.0);
    let text = proxy.get("/metrics").body;
    assert_eq!(counters(&text), before);
    assert!(
        samples(&text).count() <= 700,
        "the manual promises fewer series"
    );

    // The lag is known once a replica follows the new master.
    proxy.wait_alive("to know a replica's lag", || {
        proxy.get("/metrics").body.contains("replica_lag_seconds")
    });
    assert_eq!(exported(&proxy.get("/metrics").body), documented());
}

#[test]
fn the_manual_lists_the_values_of_closed_labels() {
    let redis = Deployment::single();
    let text = proxy_for(&redis).start().get("/metrics").body;
    for (name, value) in samples(&text).flat_map(labels) {
        let open = ["route", "address", "version", "le"].contains(&name);
        assert!(
            open || MANUAL.contains(&format!("`{value}`")),
            "{name}={value}"
        );
    }
}

#[test]
fn series_come_and_go_with_their_route_and_a_route_that_stays_keeps_its_counts() {
    let (first, second) = (Deployment::single(), Deployment::single());
    let monitor = format!(
        "SENTINEL MONITOR second 127.0.0.1 {} 1",
        second.node(0).port()
    );
    assert_eq!(first.sentinel(0).run(&monitor), "OK");
    let route = |name, listen| {
        format!("[[route]]\nmaster = '{name}'\nsentinels = ['$SENTINEL']\nlisten = '{listen}'\n")
    };
    let one = format!("admin = '$ADMIN'\n{}", route("mymaster", "$LISTEN"));
    let two = format!(
        "{one}read_listen = 'unix:r.sock'\n{}",
        route("second", "unix:s.sock")
    );
    let proxy = proxy_for(&first).config(&one).start();
    let reload = |config: &str| {
        let before = proxy.metric("masterline_reloads_total");
        proxy.write_config(config);
        proxy.signal(Signal::HUP);
        proxy.wait_metric("masterline_reloads_total", before + 1.0);
    };
    let original = counters(&proxy.get("/metrics").body);
    assert_eq!(proxy.client().run("SET k v"), "OK");

    reload(&two);
    wait_value(&proxy, r#"requests_total{route="second"}"#, 0);
    wait_value(&proxy, r#"requests_total{listener="read_only"}"#, 0);

    reload("not a config");
    wait_value(&proxy, "last_reload_successful", 0);
    assert_eq!(proxy.get("/status").json()["reload_failed"], true);

    reload(&one);
    wait_value(&proxy, "last_reload_successful", 1);
    wait_value(&proxy, r#"reloads_total{result="refused"}"#, 1);
    wait_until("the added series to go", || {
        counters(&proxy.get("/metrics").body) == original
    });
    wait_value(&proxy, r#"requests_total{route="mymaster"}"#, 1);
}

/// Reads rows such as ``| `name` | counter | `kind` | … |``. A heading's paragraph may give more labels.
pub fn documented() -> Families {
    let quoted = |text: &'static str| text.split('`').skip(1).step_by(2).map(String::from);
    let (mut families, mut shared) = (Families::new(), Vec::new());
    for line in MANUAL.lines() {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        match cells[..] {
            [heading] if heading.starts_with('#') => shared.clear(),
            [text] if text.starts_with("Each of these also has") => shared.extend(quoted(text)),
            [
                _,
                name,
                kind @ ("counter" | "gauge" | "histogram" | "summary"),
                labels,
                _,
                _,
            ] => {
                let labels = quoted(labels).chain(shared.clone()).collect();
                families.insert(name.replace('`', ""), (kind.into(), labels));
            }
            _ => {}
        }
    }
    families
}

fn exported(text: &str) -> Families {
    let mut families = Families::new();
    for block in text.split("# TYPE ").skip(1) {
        let (head, rest) = block.split_once('\n').unwrap();
        let (name, kind) = head.split_once(' ').unwrap();
        let names = samples(rest).flat_map(labels).map(|(name, _)| name);
        let names = names.filter(|name| *name != "le").map(String::from);
        families.insert(name.into(), (kind.into(), names.collect()));
    }
    families
}

/// Every series that is not a gauge.
fn counters(text: &str) -> BTreeSet<String> {
    let blocks = text.split("# TYPE ").skip(1);
    let blocks = blocks.map(|block| block.split_once('\n').unwrap());
    let counted = blocks.filter(|(head, _)| !head.ends_with("gauge"));
    counted
        .flat_map(|(_, rest)| samples(rest))
        .map(String::from)
        .collect()
}

/// Each sample without its value.
fn samples(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.rsplit_once(' ').unwrap().0)
}

fn labels(series: &str) -> impl Iterator<Item = (&str, &str)> {
    let pairs = series
        .split(['{', ',', '}'])
        .filter_map(|pair| pair.split_once('='));
    pairs.map(|(name, value)| (name, value.trim_matches('"')))
}

#[track_caller]
fn wait_value(proxy: &Proxy, selector: &str, value: usize) {
    wait_until(&format!("{selector} to be {value}"), || {
        proxy.metric(&format!("masterline_{selector}")) == value as f64
    });
}
