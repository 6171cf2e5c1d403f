//! A deterministic simulation of the proxy.
//!
//! Each seed is a schedule of clients, broken links and failovers around the real pump, relay and
//! discovery, with models of Redis and Sentinel on the other side. Every reply, error and close is
//! checked against the promises in `docs/guarantees.md`.
//!
//! `MASTERLINE_TEST_SEEDS=0..1000000 cargo test --release --test sim` runs more than the default.

mod agenda;
mod app;
mod clock;
mod control;
mod coverage;
mod deployment;
mod ledger;
mod nodes;
mod proxy;
mod redis;
mod scenario;
mod schedule;
mod sentinels;
mod session;
mod wire;
mod worker;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use ledger::Coverage;
use world::World;

const DEFAULT_SEEDS: Range<u64> = 0..4000;
/// A run goes on after a failure, so that one fault does not hide the next.
const MOST_FAILURES: usize = 5;

fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("MASTERLINE_TEST_SEEDS") else {
        return DEFAULT_SEEDS;
    };
    let (first, end) = seeds
        .split_once("..")
        .expect("MASTERLINE_TEST_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn every_schedule_keeps_the_promises() {
    let (mut coverage, mut failed) = (Coverage::new(), Vec::new());
    for seed in seeds() {
        let Ok(seen) = catch_unwind(|| World::new(seed).run()) else {
            let end = seed + 1;
            eprintln!("repeat with MASTERLINE_TEST_SEEDS={seed}..{end} MASTERLINE_TEST_TRACE=1");
            failed.push(seed);
            assert!(
                failed.len() < MOST_FAILURES,
                "these seeds failed: {failed:?}"
            );
            continue;
        };
        for (outcome, count) in seen {
            *coverage.entry(outcome).or_default() += count;
        }
    }
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    println!("{coverage:?}");
    if seeds().count() >= DEFAULT_SEEDS.count() {
        coverage::assert_every_class_was_sent(&coverage);
        coverage::assert_outcomes_are_common(&coverage);
    }
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in 0..40 {
        assert_eq!(World::new(seed).run(), World::new(seed).run());
    }
}
