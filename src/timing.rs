//! The spans of time that a promise in `docs/guarantees.md` rests on, and how they must compare.
//!
//! Values that only tune speed or cost stand beside the code that uses them.

use std::time::Duration;

/// Sentinel's leader sends REPLICAOF NO ONE no sooner than this after `+elected-leader`: the steps
/// between them run on separate ticks of its timer. It is Sentinel's number, not a setting.
pub const PROMOTION_DELAY: Duration = Duration::from_millis(100);

/// A write that the master answers this long after a hold began may have missed the promoted
/// replica, so its reply is withheld.
pub const LATE: Duration = Duration::from_millis(50);

/// For how long after discovery found no failover under way a request may be answered.
pub const LEASE: Duration = Duration::from_millis(50);

/// When a busy worker asks for the next lease, so that steady requests never wait for one.
pub const RENEW_LEASE_AFTER: Duration = Duration::from_millis(25);

/// How often a sentinel is polled whose events do not arrive.
pub const POLL_CLOSELY: Duration = Duration::from_millis(30);

/// A worker whose timer is this late was stopped or starved, and sends nothing until discovery has
/// caught up.
pub const OVERSLEPT: Duration = Duration::from_millis(25);

/// The longest that such a worker waits for discovery.
pub const CATCH_UP: Duration = Duration::from_millis(100);

/// How long the guard's WAIT gives the replicas.
pub const GUARD_WAIT: Duration = Duration::from_millis(1000);

/// How long a reply is withheld for the guard's WAIT, in case the master itself is silent.
pub const GUARD_DEADLINE: Duration = Duration::from_millis(1200);

/// A guard's WAIT that has had no answer for this long holds further writes, which can then still
/// go to the next master.
pub const GUARD_OVERDUE: Duration = Duration::from_millis(250);

/// How often a busy relay checks the deadlines of its links and withheld replies.
pub const SWEEP: Duration = Duration::from_millis(100);

/// No step of a switch waits longer for the slowest client.
pub const STRAGGLERS: Duration = Duration::from_secs(1);

/// After a switch, PUBLISH waits at most this long for the other proxies to show up on the new
/// master. Where they cannot be counted, it waits this long.
pub const PROXIES_ARRIVE: Duration = Duration::from_secs(1);

/// After a switch, PUBLISH waits at most this long for proxies that are moving their subscribers.
pub const SUBSCRIBERS_ARRIVE: Duration = Duration::from_secs(5);

/// How long a node that every other replicates from is used without Sentinel's announcement.
pub const UNANNOUNCED: Duration = Duration::from_secs(3);

const _: () = {
    // An acknowledged write has at least half of the promotion delay to replicate.
    assert!(2 * LATE.as_millis() <= PROMOTION_DELAY.as_millis());
    // A lease outlasts no hold's grace, or a write could be acknowledged late under it.
    assert!(LEASE.as_millis() <= LATE.as_millis());
    assert!(RENEW_LEASE_AFTER.as_millis() < LEASE.as_millis());
    // Without events, a hold still begins early enough for its grace to end before the promotion.
    assert!(POLL_CLOSELY.as_millis() + LATE.as_millis() < PROMOTION_DELAY.as_millis());
    // A worker notices a stall before a lease from before that stall has run out.
    assert!(OVERSLEPT.as_millis() < LEASE.as_millis());
    // Writes are held before the WAIT fails, and Redis's answer comes before the proxy gives up.
    assert!(GUARD_OVERDUE.as_millis() + SWEEP.as_millis() < GUARD_WAIT.as_millis());
    assert!(GUARD_WAIT.as_millis() + SWEEP.as_millis() < GUARD_DEADLINE.as_millis());
    assert!(PROXIES_ARRIVE.as_millis() < SUBSCRIBERS_ARRIVE.as_millis());
};
