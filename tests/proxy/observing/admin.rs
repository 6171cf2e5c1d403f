//! The admin port's probes and limits.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use testkit::{Deployment, PATIENCE, Port, Proxy, Signal, wait_until};

use crate::{BINARY, proxy_for};

const TWO_ROUTES: &str = r#"admin = "$ADMIN"
[[route]]
master = "$MASTER"
sentinels = ["$SENTINEL"]
listen = "$LISTEN"
[[route]]
master = "no such/one"
sentinels = ["$SENTINEL"]
listen = "unix:other.sock"
"#;

#[test]
fn liveness_needs_nothing_readiness_a_first_master_and_masterz_a_master_now() {
    let redis = Deployment::single();
    redis.sentinel(0).kill();
    let proxy = proxy_for(&redis).spawn();
    proxy.wait_listening();
    let probes = || ["/healthz", "/readyz", "/masterz"].map(|path| proxy.get(path).status);
    assert_eq!(probes(), [200, 503, 503]);
    wait_until("/readyz to name the sentinel", || {
        (proxy.get("/readyz").body).contains(&redis.sentinel(0).address())
    });
    assert_eq!(proxy.metric("masterline_ready"), 0.0);

    redis.sentinel(0).restart();
    wait_until("every probe to pass", || probes() == [200, 200, 200]);

    redis.node(0).kill();
    wait_until("only /masterz to fail", || probes() == [200, 200, 503]);
    assert_eq!(proxy.metric("masterline_ready"), 1.0);
}

#[test]
fn a_proxy_that_drains_is_alive_and_nothing_more() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis)
        .config(&format!("drain_timeout = '60s'\n{TWO_ROUTES}"))
        .start();
    // A request that Redis leaves unanswered keeps the drain going.
    let mut client = proxy.client();
    assert_eq!(client.run("PING"), "PONG");
    redis.node(0).freeze();
    client.send(["SET", "k", &"v".repeat(1000)]);
    proxy.wait_metric("masterline_received_bytes_total", 1000.0);
    proxy.signal(Signal::TERM);
    wait_until("/readyz to fail", || proxy.get("/readyz").status == 503);
    assert_eq!(proxy.get("/masterz").body, "draining\n");
    assert_eq!(proxy.get("/healthz").status, 200);
}

#[test]
fn writes_that_wait_for_a_replica_fail_masterz() {
    let redis = Deployment::builder()
        .replicas(1)
        .sentinels(1)
        .down_after(PATIENCE)
        .start();
    let proxy = proxy_for(&redis).route("durability = 'replicated'").start();
    let mut client = proxy.client();
    assert_eq!(client.run("SET k 1"), "OK");
    redis.node(1).freeze();
    client.run("SET k 2").assert_error("INDOUBT");
    client.send(["SET", "k", "3"]);
    wait_until("/masterz to blame the replica", || {
        proxy.get("/masterz").body == "mymaster: the replicas do not confirm writes\n"
    });
    assert_eq!(
        proxy.metric(r#"masterline_route_state{state="holding_writes"}"#),
        1.0
    );

    redis.node(1).thaw();
    assert_eq!(client.read(), "OK");
    wait_until("/masterz to pass", || proxy.get("/masterz").status == 200);
}

#[test]
fn a_route_without_a_master_fails_only_its_own_probe() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).config(TWO_ROUTES).start();
    wait_until("the first route's probe to pass", || {
        proxy.get("/masterz?route=mymaster").status == 200
    });
    assert_eq!(proxy.get("/masterz?route=no%20such%2Fone").status, 503);
    assert_eq!(proxy.get("/masterz?route=third").status, 404);
    let all = proxy.get("/masterz");
    assert_eq!(all.status, 503);
    assert!(all.body.starts_with("no such/one: "), "{}", all.body);
}

#[test]
fn a_request_that_is_too_large_or_not_http_is_refused_and_counted() {
    let (proxy, _sentinel) = lone_proxy();
    let with_cookie = |bytes| {
        format!(
            "GET /healthz HTTP/1.1\r\nCookie: {}\r\n\r\n",
            "x".repeat(bytes)
        )
    };
    assert!(exchange(&proxy, &with_cookie(30_000)).starts_with("HTTP/1.1 200"));
    assert!(exchange(&proxy, &with_cookie(100_000)).starts_with("HTTP/1.1 431"));
    assert!(exchange(&proxy, "*1\r\n$4\r\nPING\r\n").starts_with("HTTP/1.1 400"));
    assert!(exchange(&proxy, "GET /nothing HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    assert!(exchange(&proxy, "HEAD /metrics HTTP/1.1\r\n\r\n").ends_with("\r\n\r\n"));
    for reason in ["header_size", "malformed"] {
        proxy.wait_metric(&refusals(reason), 1.0);
    }
    assert_eq!(proxy.metric("masterline_admin_refusals_total"), 2.0);
}

#[test]
fn idle_connections_are_bounded_in_number_and_time_and_fail_no_probe() {
    let (proxy, _sentinel) = lone_proxy();
    let mut idle: Vec<_> = (0..100).map(|_| connect(&proxy)).collect();
    assert_eq!(proxy.get("/healthz").status, 200);
    assert!(proxy.metric(&refusals("connections")) >= 36.0);

    for connection in &mut idle {
        assert_eq!(connection.read(&mut [0]).expect("it was left open"), 0);
    }
    proxy.wait_metric("masterline_admin_refusals_total", 100.0);
    assert!(proxy.metric(&refusals("timeout")) >= 1.0);
}

#[test]
fn scrapes_side_by_side_are_all_answered() {
    let (proxy, _sentinel) = lone_proxy();
    thread::scope(|scope| {
        for _ in 0..32 {
            scope.spawn(|| assert!(proxy.get("/metrics").body.contains("masterline_ready 0")));
        }
    });
    assert_eq!(proxy.metric("masterline_admin_refusals_total"), 0.0);
}

/// A proxy whose sentinel's port is reserved and closed.
fn lone_proxy() -> (Proxy, Port) {
    let sentinel = Port::reserve();
    let proxy = Proxy::builder(BINARY)
        .follow_at(&sentinel.address(), "mymaster")
        .spawn();
    proxy.wait_listening();
    (proxy, sentinel)
}

fn refusals(reason: &str) -> String {
    format!("masterline_admin_refusals_total{{reason=\"{reason}\"}}")
}

fn connect(proxy: &Proxy) -> TcpStream {
    let stream = TcpStream::connect(proxy.admin_address()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

/// A refusal may reset the connection while the request is still being written or lies unread.
fn exchange(proxy: &Proxy, request: &str) -> String {
    let (mut stream, mut response) = (connect(proxy), Vec::new());
    let written = stream.write_all(request.as_bytes());
    let read = stream.read_to_end(&mut response);
    assert!(!response.is_empty(), "{written:?}, {read:?}");
    String::from_utf8(response).unwrap()
}
