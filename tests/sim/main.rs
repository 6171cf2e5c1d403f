//! A deterministic simulation of the relay.
//!
//! Each seed is a schedule of clients, replies, broken links and failovers around the real
//! [`masterline::relay::Relay`], with a model of Redis on the other side. Every reply is checked
//! against the promises in `docs/guarantees.md`.
//!
//! `MASTERLINE_TEST_SEEDS=0..1000000 cargo test --release --test sim` runs more than the default.

mod app;
mod redis;
mod sentinel;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;

use world::{Coverage, World};

fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("MASTERLINE_TEST_SEEDS") else {
        return 0..1000;
    };
    let (first, end) = seeds
        .split_once("..")
        .expect("MASTERLINE_TEST_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn every_schedule_keeps_the_promises() {
    let mut coverage = Coverage::new();
    for seed in seeds() {
        let Ok(seen) = catch_unwind(|| World::new(seed).run()) else {
            panic!(
                "repeat with MASTERLINE_TEST_SEEDS={seed}..{} MASTERLINE_TEST_TRACE=1",
                seed + 1
            );
        };
        seen.into_iter()
            .for_each(|(what, count)| *coverage.entry(what).or_default() += count);
    }
    println!("{coverage:#?}");
    let outcomes = [
        "acknowledged",
        "read",
        "INDOUBT",
        "NOMASTER",
        "LOADING",
        "EXECABORT",
        "watch lost",
        "popped",
    ];
    for outcome in outcomes.into_iter().filter(|_| seeds().count() >= 1000) {
        assert!(
            coverage.contains_key(outcome),
            "no schedule ended a request with: {outcome}"
        );
    }
}

/// A schedule that is too rare for the default range.
#[test]
fn the_guards_wait_never_lands_in_a_replayed_transaction() {
    assert!(World::new(857_535).run().contains_key("popped"));
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in 0..20 {
        assert_eq!(World::new(seed).run(), World::new(seed).run());
    }
}
