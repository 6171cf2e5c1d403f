//! Starting, stopping and replacing the process.

use std::fs;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use testkit::{
    Client, Deployment, Endpoint, Load, PATIENCE, Place, Port, Proxy, ProxyBuilder, Signal,
    scratch_dir, wait_until,
};

use super::{ADMIN, route};
use crate::proxy_for;

/// A write that is at the master, and that the master sits on until `CLIENT UNPAUSE`.
fn write_in_flight(redis: &Deployment, proxy: &Proxy) -> Client {
    let mut client = proxy.client();
    assert_eq!(client.run("PING"), "PONG");
    assert_eq!(redis.node(0).run("CLIENT PAUSE 120000 WRITE"), "OK");
    client.send_all(&["INCR n", "INCR n"]);
    wait_until("the write to reach the master", || {
        redis.node(0).info("blocked_clients").unwrap() == "1"
    });
    client
}

fn listening_on(redis: &Deployment, listen: &str) -> ProxyBuilder {
    proxy_for(redis).config(&format!("{ADMIN}{}", route(redis, listen)))
}

#[test]
fn sigterm_stops_accepting_answers_what_is_in_flight_and_exits_with_0() {
    let redis = Deployment::single();
    let config = format!("drain_timeout = '2m'\n{ADMIN}{}", route(&redis, "$LISTEN"));
    let proxy = proxy_for(&redis).config(&config).start();
    let mut idle = proxy.client();
    assert_eq!(idle.run("PING"), "PONG");
    let mut busy = write_in_flight(&redis, &proxy);

    proxy.signal(Signal::TERM);
    idle.assert_closed();
    assert!(proxy.endpoint().try_connect().is_err());
    assert_eq!(proxy.get("/readyz").status, 503);
    assert_eq!(proxy.get("/healthz").status, 200);

    assert_eq!(redis.node(0).run("CLIENT UNPAUSE"), "OK");
    assert_eq!(busy.read_many(2), [1, 2]);
    busy.assert_closed();
    assert!(proxy.wait_exit().success());
}

#[test]
fn the_deadline_or_a_second_signal_ends_a_drain_that_is_stuck() {
    for (timeout, signals) in [
        ("300ms", &[Signal::TERM][..]),
        ("1h", &[Signal::TERM, Signal::INT]),
    ] {
        let redis = Deployment::single();
        let config = format!(
            "drain_timeout = '{timeout}'\n{ADMIN}{}",
            route(&redis, "$LISTEN")
        );
        let proxy = proxy_for(&redis).config(&config).start();
        let mut stuck = write_in_flight(&redis, &proxy);
        for &signal in signals {
            proxy.signal(signal);
            proxy.wait_log("stopping");
        }
        assert!(proxy.wait_exit().success());
        assert!(!stuck.read_to_end().starts_with(b":"));
    }
}

#[test]
fn a_stop_under_load_answers_every_write_that_ran_and_does_not_wait_for_the_deadline() {
    let redis = Deployment::single();
    let route = route(&redis, "$LISTEN");
    let config = format!("drain_timeout = '1h'\nthreads = 2\n{ADMIN}{route}");
    let proxy = proxy_for(&redis).config(&config).start();
    let load = Load::builder(proxy.endpoint())
        .readers(0)
        .pipeline(16)
        .pace(Duration::ZERO)
        .start();
    let key = load.key();
    proxy.signal(Signal::TERM);
    assert!(proxy.wait_exit().success());
    let report = load.finish(&mut redis.node(0).client());
    assert_eq!(
        redis.node(0).run(&format!("LLEN {key}")),
        report.acknowledged as i64,
        "{report}"
    );
}

#[test]
fn a_busy_address_is_an_error_without_takeover() {
    let (redis, port, dir) = (Deployment::single(), Port::reserve(), scratch_dir());
    for listen in [port.address(), format!("unix:{}/s", dir.path().display())] {
        // Not even a process that was itself willing to share is joined unasked.
        let _first = listening_on(&redis, &listen).args(["--takeover"]).start();
        let second = listening_on(&redis, &listen).spawn();
        assert_eq!(second.wait_exit().code(), Some(1));
        let log = second.log();
        assert!(log.contains(&listen) && log.contains("--takeover"), "{log}");
        assert_eq!(log.lines().count(), 1, "{log}");
    }
}

/// Replaces the process five times while clients connect without rest.
fn take_over(redis: &Deployment, listen: &str, endpoint: &Endpoint) {
    let mut serving = listening_on(redis, listen).start();
    let (done, answered) = (AtomicBool::new(false), AtomicUsize::new(0));
    let connect = || {
        // Bounded, so that a failure of the main thread cannot leave this one running for ever.
        let start = Instant::now();
        while !done.load(Relaxed) && start.elapsed() < 2 * PATIENCE {
            let mut client = endpoint.connect();
            assert_eq!(client.run("INCR n").error_code(), None);
            answered.fetch_add(1, Relaxed);
            client.abort();
        }
    };
    thread::scope(|scope| {
        let clients = [scope.spawn(connect), scope.spawn(connect)];
        for _ in 0..5 {
            let next = listening_on(redis, listen).args(["--takeover"]).start();
            serving.signal(Signal::TERM);
            assert!(serving.wait_exit().success());
            serving = next;
            let before = answered.load(Relaxed);
            wait_until("the new process to answer", || {
                answered.load(Relaxed) > before + 10 || clients.iter().any(|it| it.is_finished())
            });
        }
        done.store(true, Relaxed);
    });
    assert_eq!(
        redis.node(0).run("GET n").int(),
        answered.into_inner() as i64
    );
}

#[test]
fn a_new_process_takes_over_a_port_with_no_refused_connection() {
    let (redis, port) = (Deployment::single(), Port::reserve());
    take_over(&redis, &port.address(), &Endpoint::tcp(port.address()));
}

#[test]
fn a_new_process_takes_over_a_unix_socket_with_no_refused_connection() {
    let (redis, dir) = (Deployment::single(), scratch_dir());
    let path = dir.path().join("redis.sock");
    take_over(&redis, path.to_str().unwrap(), &Endpoint::unix(&path));
}

#[test]
fn a_new_process_takes_over_the_admin_port_too() {
    let redis = Deployment::single();
    let old = proxy_for(&redis).start();
    let config = format!(
        "admin = '{}'\n{}",
        old.admin_address(),
        route(&redis, &old.address())
    );
    let new = proxy_for(&redis)
        .config(&config)
        .args(["--takeover"])
        .spawn();
    new.wait_log("listening");
    old.signal(Signal::TERM);
    assert!(old.wait_exit().success());
    assert_eq!(old.client().run("PING"), "PONG");
    assert_eq!(old.get("/healthz").status, 200);
}

#[test]
fn systemd_hears_of_readiness_reloads_and_the_stop() {
    let (redis, dir) = (Deployment::single(), scratch_dir());
    let path = dir.path().join("notify");
    let manager = UnixDatagram::bind(&path).unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let expect = |state: &str| {
        let mut message = [0; 256];
        let length = manager.recv(&mut message).unwrap();
        let message = String::from_utf8_lossy(&message[..length]);
        assert!(message.starts_with(state), "{message}");
    };
    let proxy = proxy_for(&redis)
        .env("NOTIFY_SOCKET", path.to_str().unwrap())
        .spawn();
    expect("READY=1");
    assert_eq!(proxy.client().run("PING"), "PONG");
    proxy.signal(Signal::HUP);
    expect("RELOADING=1");
    expect("READY=1");
    proxy.signal(Signal::TERM);
    expect("STOPPING=1");
}

#[test]
fn readiness_stays_true_through_a_crash_and_its_failover() {
    let redis = Deployment::start();
    let proxy = proxy_for(&redis).start();
    redis.master().kill();
    let mut was_without_master = false;
    wait_until("the failover", || {
        assert_eq!(proxy.get("/readyz").status, 200);
        was_without_master |= proxy.get("/masterz").status == 503;
        proxy.metric("masterline_failovers_total") == 1.0
    });
    assert!(was_without_master);
}

#[test]
#[cfg(target_os = "linux")]
fn a_plain_proxy_raises_its_descriptor_limit_and_runs_two_threads() {
    let redis = Deployment::single();
    let limited = Place::new(
        "127.0.0.1",
        &["sh", "-c", "ulimit -Sn 64; exec \"$@\"", "sh"],
    );
    let proxy = proxy_for(&redis).place(limited).start();
    let mut clients: Vec<_> = (0..200).map(|_| proxy.client()).collect();
    assert!(
        clients
            .iter_mut()
            .all(|client| client.run("PING") == "PONG")
    );
    let threads = fs::read_dir(format!("/proc/{}/task", proxy.pid())).unwrap();
    assert_eq!(threads.count(), 2, "one for control, one worker");
}
