//! Failovers under the standard load: eight writers and eight readers that never resend.

use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::{
    Deployment, DeploymentBuilder, Load, LoadBuilder, PATIENCE, Proxy, Report, Server, wait_until,
};

use crate::proxy_for;

/// Sentinel demotes a live old master only after about 11 s, and its stray writes vanish then.
const WATCH: Duration = Duration::from_secs(14);
const WRITERS: usize = 8;

#[test]
fn a_planned_failover_led_by_a_learned_sentinel_goes_unnoticed() {
    let redis = Deployment::start();
    let proxy = proxy_for(&redis).start();
    let load = load_on(&redis, &proxy);
    redis.failover(2);
    watch(&redis, load).assert_flawless();
}

#[test]
fn a_planned_failover_goes_unnoticed_on_four_threads() {
    let redis = Deployment::start();
    let proxy = proxy_for(&redis).args(["--threads", "4"]).start();
    let load = load_on(&redis, &proxy);
    redis.failover(1);
    watch(&redis, load).assert_flawless();
}

#[test]
fn a_proxy_that_stands_still_across_the_promotion_loses_nothing() {
    let redis = Deployment::builder().down_after(PATIENCE).start();
    redis.hasten();
    let proxy = proxy_for(&redis).route("split_brain_guard = false").start();
    let load = load_on(&redis, &proxy);
    for _ in 0..3 {
        proxy.freeze();
        let replicas = redis.replicas();
        let old = redis.begin_failover(0);
        wait_until("the promotion", || {
            replicas.iter().any(|node| node.is_master())
        });
        proxy.thaw();
        redis.wait_switch(old);
        redis.wait_settled();
        load.wait_flowing();
    }
    let report = load.finish(&mut redis.master().client());
    report.assert_only_in_doubt();
    assert_eq!(report.lost, 0, "{report}");
}

#[test]
fn a_crash_fails_only_the_writes_in_flight() {
    let redis = prompt().start();
    let proxy = proxy_for(&redis).start();
    let load = load_on(&redis, &proxy);
    crash(&redis);
    assert_only_writes_in_flight_suffered(&watch(&redis, load));
}

#[test]
fn a_frozen_master_fails_only_the_writes_in_flight() {
    let redis = prompt().start();
    let proxy = proxy_for(&redis).start();
    let load = load_on(&redis, &proxy);
    // The load's writes may all gather, unsent, behind a read. A named client's write cannot.
    let mut writer = proxy.client();
    assert_eq!(writer.run("CLIENT SETNAME writer"), "OK");
    let old = redis.master();
    old.freeze();
    writer.run("INCR sent").assert_error("INDOUBT");
    redis.wait_switch(old);
    load.wait_flowing();
    old.thaw();
    assert_only_writes_in_flight_suffered(&watch(&redis, load));
    assert_eq!(writer.run("EXISTS sent"), 0);
}

#[test]
fn a_crash_on_the_stock_down_after_is_a_long_pause() {
    let down_after = Duration::from_secs(30);
    let redis = prompt().down_after(down_after).start();
    let proxy = proxy_for(&redis).start();
    let load = load_on(&redis, &proxy);
    crash(&redis);
    let report = watch(&redis, load);
    assert_only_writes_in_flight_suffered(&report);
    // Sentinel counts from the last answered PING, up to a second before the crash.
    assert!(
        report.longest_pause > down_after - Duration::from_secs(2),
        "{report}"
    );
}

#[test]
fn a_running_script_is_never_both_acknowledged_and_lost() {
    let redis = Deployment::start();
    let proxy = proxy_for(&redis).start();
    let load = load_on(&redis, &proxy);
    let mut client = proxy.client();
    // From Redis 7.2 on TIME stands still in a script, and the server's CPU time does not.
    let script = "local function used()
            local sys, user = redis.call('INFO', 'cpu'):match('sys:([%d.]+).-user:([%d.]+)')
            return sys + user
        end
        local finish = used() + 0.4
        while used() < finish do end
        return redis.call('INCR', KEYS[1])";
    client.send(["EVAL", script, "1", "slow"]);
    let master = redis.failover(1);
    let reply = client.read();

    // Writes that queued behind the script share its fate.
    let report = watch(&redis, load);
    report.assert_only_in_doubt();
    assert_eq!(report.lost, 0, "{report}");
    if reply == 1 {
        assert_eq!(master.run("GET slow"), "1");
    } else {
        reply.assert_error("INDOUBT");
    }
    assert!(client.run("INCR slow").int() <= 2, "the script ran twice");
}

#[test]
fn an_old_master_that_restarts_gets_no_request() {
    let redis = prompt().start();
    let proxy = proxy_for(&redis).start();
    let load = load_on(&redis, &proxy);
    let old = crash(&redis);
    old.restart();
    assert!(old.is_master());

    wait_until("the old master's demotion", || {
        assert_eq!(
            proxy.client().run("HSET newcomer field value").error_code(),
            None
        );
        // The demotion closes this connection; after it, replication counts as calls.
        old.ask(["INFO", "everything"]).is_some_and(|info| {
            let info = info.text();
            let requests =
                ["rpush", "hget", "hset"].map(|name| info.contains(&format!("cmdstat_{name}:")));
            assert!(
                info.contains("role:slave") || requests == [false; 3],
                "{info}"
            );
            info.contains("role:slave")
        })
    });
    assert_only_writes_in_flight_suffered(&watch(&redis, load));
    assert_eq!(old.calls("hget"), 0);
}

#[test]
fn ten_planned_failovers_go_unnoticed_on_two_proxies() {
    ten_failovers_on_two_proxies(|load| load.pace(Duration::from_millis(20)));
}

#[test]
fn ten_planned_failovers_keep_pipelines_in_order() {
    ten_failovers_on_two_proxies(|load| load.pipeline(8).mixed().pace(Duration::from_millis(80)));
}

fn ten_failovers_on_two_proxies(shape: fn(LoadBuilder) -> LoadBuilder) {
    let redis = Deployment::start();
    redis.hasten();
    let proxies = [(); 2].map(|()| proxy_for(&redis).start());
    let loads = proxies
        .each_ref()
        .map(|proxy| shape(Load::builder(proxy.endpoint())).start());
    redis.wait_followed(proxies.len());
    for round in 0..10 {
        redis.failover(round % 3);
        redis.wait_settled();
        loads.iter().for_each(Load::wait_flowing);
    }
    for load in loads {
        load.finish(&mut redis.master().client()).assert_flawless();
    }
}

/// A split vote costs twice the failover timeout, and so still fits into the default hold.
fn prompt() -> DeploymentBuilder {
    Deployment::builder().failover_timeout(Duration::from_secs(3))
}

fn load_on(redis: &Deployment, proxy: &Proxy) -> Load {
    let load = Load::builder(proxy.endpoint()).start();
    redis.wait_followed(1);
    load
}

/// Kills the master, and returns it once the sentinels have switched.
fn crash(redis: &Deployment) -> &Server {
    let old = redis.master();
    old.kill();
    redis.wait_switch(old);
    old
}

/// Keeps the load running until Sentinel has done all that it will, and then audits it.
fn watch(redis: &Deployment, load: Load) -> Report {
    let switched = Instant::now();
    let master = redis.wait_settled();
    sleep(WATCH.saturating_sub(switched.elapsed()));
    load.wait_flowing();
    load.finish(&mut master.client())
}

/// Each writer has one write in flight, and at most one more that the master had not passed on.
fn assert_only_writes_in_flight_suffered(report: &Report) {
    report.assert_only_in_doubt();
    assert!(
        report.in_doubt() <= WRITERS && report.lost <= WRITERS,
        "{report}"
    );
}
