//! Waiting on conditions, under a deadline.

use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long anything may take by default. It is generous because only a failing test reaches it.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` holds. `what` completes the sentence "timed out waiting for …".
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Polls until `probe` yields a value.
#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    wait_within(PATIENCE, what, probe)
}

/// Polls until `probe` yields a value, for at most `limit`.
#[track_caller]
pub fn wait_within<T>(limit: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = probe() {
            return value;
        }
        let waited = start.elapsed();
        assert!(
            waited < limit,
            "timed out after {limit:?} waiting for {what}"
        );
        // Short waits end promptly, and long ones cost little.
        sleep((waited / 8).clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}
