//! What the proxy reports of a failover, held against what its clients measured.

use std::time::Duration;

use serde_json::Value;
use testkit::{Deployment, Report};

use super::{Drill, calm, detach, reattach};

/// A write of the load takes up at least this much of the replication stream.
const WRITE_BYTES: u64 = 40;

#[test]
fn each_failover_counts_once_with_the_pause_that_clients_felt() {
    const FAILOVERS: usize = 3;
    let drill = Drill::start();
    for leader in 0..FAILOVERS {
        drill.redis.failover(leader);
        drill.redis.wait_settled();
    }
    for number in 1..=FAILOVERS {
        let incident = drill.incident(number);
        assert_eq!(incident["verdict"]["outcome"], "lossless");
        assert_eq!(
            phases(&incident),
            ["election", "promotion", "announcement", "swap"]
        );
        assert!(incident["cost"]["held"].as_u64() >= Some(4), "{incident}");
    }
    let metric = |name| drill.proxy.metric(name);
    assert_eq!(
        metric(r#"masterline_failovers_total{kind="planned"}"#),
        FAILOVERS as f64
    );
    assert_eq!(
        metric("masterline_failover_duration_seconds_count"),
        FAILOVERS as f64
    );
    assert_eq!(metric("masterline_interruptions_total"), 0.0);
    let reported = metric("masterline_failover_duration_seconds_sum");
    let report = drill.finish();
    report.assert_flawless();
    assert_close(reported, &report, FAILOVERS);
}

#[test]
fn a_crash_is_timed_from_the_crash() {
    an_unplanned_failover(|master| master.kill());
}

#[test]
fn a_freeze_is_timed_from_the_oldest_unanswered_request() {
    an_unplanned_failover(|master| master.freeze());
}

#[test]
fn a_lagging_replica_gives_a_bound_on_the_loss() {
    let drill = Drill::on(calm().replicas(1), "");
    let replica = drill.redis.node(1);
    drill.redis.wait_replicated();
    detach(replica);
    drill.write(200);
    drill.redis.failover(1);
    reattach(replica);
    let incident = drill.incident(1);
    assert_bounded(&incident, &drill.finish());
}

#[test]
fn a_second_failover_to_the_undemoted_master_reports_its_loss() {
    let drill = Drill::on(calm().replicas(1), "");
    let first = drill.redis.master();
    drill.redis.wait_replicated();
    // However long the second failover takes to come, Sentinel cannot demote it first.
    assert_eq!(first.run("ACL SETUSER default -slaveof -replicaof"), "OK");
    drill.redis.failover(1);
    drill.write(200);
    assert_eq!(drill.redis.failover(2), first);
    assert_eq!(drill.incident(1)["verdict"]["outcome"], "lossless");
    let incident = drill.incident(2);
    assert_bounded(&incident, &drill.finish());
}

fn an_unplanned_failover(fault: fn(&testkit::Process)) {
    let drill = Drill::on(Deployment::builder().down_after(Duration::from_secs(2)), "");
    let old = drill.redis.master();
    fault(old);
    drill.redis.wait_switch(old);
    let incident = drill.incident(1);
    old.kill();
    assert_eq!(incident["kind"], "unplanned");
    assert_eq!(phases(&incident).len(), 6, "{incident}");
    let report = drill.finish();
    // Only a probe between the last write and the fault can prove anything.
    let outcome = &incident["verdict"]["outcome"];
    assert!(
        outcome == "unknown" || (outcome == "lossless" && report.lost == 0),
        "{incident}: {report}"
    );
    assert_eq!(incident["cost"]["in_doubt"], report.in_doubt());
    assert_close(incident["duration_seconds"].as_f64().unwrap(), &report, 1);
}

fn phases(incident: &Value) -> Vec<&Value> {
    let phases = incident["phases"].as_array().unwrap();
    phases.iter().map(|phase| &phase["phase"]).collect()
}

/// Compares with the sum of the `count` longest times in which no write was acknowledged.
#[track_caller]
fn assert_close(reported: f64, report: &Report, count: usize) {
    let times = report.ack_times();
    let mut gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).collect();
    gaps.sort();
    let felt = gaps
        .iter()
        .rev()
        .take(count)
        .sum::<Duration>()
        .as_secs_f64();
    // Clients see neither end of a pause more finely than the machine lets them write without one.
    let blur = 2.0 * count as f64 * gaps[gaps.len() - 1 - count].as_secs_f64();
    println!("reported {reported:.4} s, felt {felt:.4} s, blur {blur:.4} s");
    assert!(
        (reported - felt).abs() <= blur.max(0.05 * felt),
        "reported {reported}, felt {felt}"
    );
}

#[track_caller]
fn assert_bounded(incident: &Value, report: &Report) {
    report.assert_only_in_doubt();
    assert!(report.lost >= 190, "{report}");
    let least = report.lost as u64 * WRITE_BYTES;
    let bytes = incident["verdict"]["bytes"].as_u64().unwrap_or(0);
    assert!((least..least * 4).contains(&bytes), "{incident}: {report}");
}
