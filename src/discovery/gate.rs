//! Whether the master may have traffic, and if not, why.
//!
//! A master that only stalls keeps an open gate while no failover shows: its requests are safe
//! where they are, and SCRIPT KILL must get through.

use std::time::{Duration, Instant};

use super::Discovery;
use super::input::{MasterLink, Role};
use super::sentinel_view::FailoverAttempt;
use crate::topology::Gate;

/// A failover without a promotion for this long may be stuck. A promotion takes about a second.
pub(super) const STUCK_AFTER: Duration = Duration::from_secs(3);
/// What a sentinel says of a replica may be this old.
const SENTINEL_INFO_AGE: Duration = Duration::from_secs(11);
/// During a failover, reads stay with a master that answers within this time.
const READS_STAY_WITHIN: Duration = Duration::from_millis(250);

/// Why requests are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum HoldReason {
    NothingElected,
    /// The elected node is not the one in use, and has not confirmed the role yet.
    Unconfirmed,
    /// The master is gone, loading or a replica.
    Unfit,
    /// The master has restarted, and the sentinels may be about to replace it.
    Restarted,
    Failover,
    /// `masterline switchover` has asked for it.
    Switchover,
}

impl Discovery {
    pub(super) fn update_gate(&mut self, now: Instant) {
        if self.sentinels.shows_failover() {
            self.failover_seen = now;
        }
        let (hold_reason, reads) = self.find_hold_reason(now);
        let since = self.held_since().unwrap_or(now);
        self.hold_reason = hold_reason;
        self.promotion_sent &= hold_reason.is_some();
        self.gate = match hold_reason {
            None => Gate::Open,
            Some(_) if reads => Gate::ReadsOnly { since },
            Some(_) => Gate::Shut { since },
        };
    }

    pub(super) fn held_since(&self) -> Option<Instant> {
        self.gate.held_since()
    }

    /// Sentinel has elected another node than the one in use.
    pub(super) fn is_superseded(&self) -> bool {
        let elected = self.election.elected().map(|it| &it.claim.address);
        elected != self.master_address() && !self.early.as_ref().is_some_and(|it| it.stands())
    }

    /// A failover is showing and may still promote a replica at any moment.
    pub(super) fn has_live_attempt(&self, now: Instant) -> bool {
        (self.sentinels.attempts()).any(|attempt| !self.is_stuck(attempt, now))
    }

    /// Returns why requests are held, and whether reads may go on.
    fn find_hold_reason(&self, now: Instant) -> (Option<HoldReason>, bool) {
        if self.election.elected().is_none() {
            return (Some(HoldReason::NothingElected), false);
        }
        let Some(generation) = self.generation.as_ref().filter(|_| !self.is_superseded()) else {
            return (Some(HoldReason::Unconfirmed), false);
        };
        let node = self.master_node();
        let probe = node.and_then(|node| node.probe());
        let fit = probe.is_some_and(|probe| probe.may_be_master());
        let restarted = probe.is_some_and(|probe| probe.is_other_than(generation.run_id.as_ref()));
        let answers = node.is_some_and(|node| node.silent_since(READS_STAY_WITHIN, now).is_none());
        let serves = fit && !restarted && answers;
        let showing = self.sentinels.shows_failover();
        // A leader that gives up after its promotion may leave the master demoted.
        let unchecked = self.promotion_sent
            && !showing
            && node.is_none_or(|node| node.probe_since(self.failover_seen).is_none());
        let hold_reason = if self.has_live_attempt(now) || (showing && !answers) || unchecked {
            Some(HoldReason::Failover)
        } else if !fit {
            Some(HoldReason::Unfit)
        } else if restarted {
            Some(HoldReason::Restarted)
        } else {
            self.fleet.is_holding().then_some(HoldReason::Switchover)
        };
        (hold_reason, serves)
    }

    /// The selected replica has not been promoted, long after it should have been. Writes may then
    /// go on under the guard, which keeps them safe should the promotion still come.
    fn is_stuck(&self, attempt: &FailoverAttempt, now: Instant) -> bool {
        let overdue = attempt.since + STUCK_AFTER;
        let Some(selected) = &attempt.selected else {
            return now >= overdue;
        };
        let probe = self
            .nodes
            .get(selected)
            .and_then(|n| n.probe_since(overdue));
        match probe.map(|probe| probe.role) {
            Some(Role::Replica { linked, .. }) => linked,
            // Only the other sentinels can tell that a promotion has been undone.
            Some(Role::Undisclosed) => attempt.promoted.is_none_or(|at| {
                let mut listed = self.replicas.iter().filter(|r| r.address == *selected);
                now - at > SENTINEL_INFO_AGE && listed.any(|replica| replica.link == MasterLink::Up)
            }),
            _ => false,
        }
    }
}
