//! Whether the master may have traffic, and if not, why.
//!
//! A master that only stalls keeps an open gate while no failover shows: its requests are safe
//! where they are, and SCRIPT KILL must get through.

use std::time::{Duration, Instant};

use super::Discovery;
use super::input::{Link, Role};
use super::witness::Attempt;
use crate::topology::Gate;

/// A promotion takes about a second.
pub(super) const STUCK_AFTER: Duration = Duration::from_secs(3);
/// What a sentinel says of a replica may be this old.
const SENTINEL_INFO_AGE: Duration = Duration::from_secs(11);
/// During a failover, reads stay with a master that answers within this time.
const PATIENCE: Duration = Duration::from_millis(250);

/// Why requests are held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    NothingElected,
    /// The elected node is not the one in use, and has not confirmed the role yet.
    Unconfirmed,
    /// The master is gone, loading or a replica.
    Unfit,
    /// The master has restarted, and the sentinels may be about to replace it.
    Restarted,
    Failover,
}

impl Discovery {
    pub(super) fn update_gate(&mut self, now: Instant) {
        let (obstacle, reads) = self.find_obstacle(now);
        let since = self.held_since().unwrap_or(now);
        self.obstacle = obstacle;
        self.promotion_sent &= obstacle.is_some();
        self.gate = match obstacle {
            None => Gate::Open,
            Some(_) if reads => Gate::ReadsOnly { since },
            Some(_) => Gate::Shut { since },
        };
    }

    /// A worker waits to hear that no promotion has been sent, and as far as is known none has.
    pub fn would_vouch(&self) -> bool {
        self.asked_to_vouch && !self.promotion_sent
    }

    /// Returns whether to vouch. Call it only when all that has arrived has been handled.
    pub fn vouch(&mut self) -> bool {
        let vouches = self.would_vouch();
        self.asked_to_vouch &= !vouches;
        vouches
    }

    pub(super) fn held_since(&self) -> Option<Instant> {
        match self.gate {
            Gate::Open => None,
            Gate::ReadsOnly { since } | Gate::Shut { since } => Some(since),
        }
    }

    /// A failover is showing and may still promote a replica at any moment.
    pub(super) fn has_live_attempt(&self, now: Instant) -> bool {
        (self.panel.attempts()).any(|attempt| !self.is_stuck(attempt, now))
    }

    /// Returns the obstacle, and whether reads may pass it.
    fn find_obstacle(&self, now: Instant) -> (Option<Obstacle>, bool) {
        let Some(elected) = self.election.elected() else {
            return (Some(Obstacle::NothingElected), false);
        };
        let Some(generation) = &self.generation else {
            return (Some(Obstacle::Unconfirmed), false);
        };
        let node = self.nodes.get(&generation.master.address);
        let probe = node.and_then(|node| node.probe());
        let fit = probe.is_some_and(|probe| probe.may_be_master());
        let restarted = probe.is_some_and(|probe| probe.is_other_than(generation.run_id.as_ref()));
        let answers = node.is_some_and(|node| node.silent_since(PATIENCE, now).is_none());
        let serves = fit && !restarted && answers;
        if elected.claim.address != generation.master.address {
            let reads = serves && now - elected.since < PATIENCE;
            return (Some(Obstacle::Unconfirmed), reads);
        }
        let showing = self.panel.shows_failover();
        let obstacle = if self.has_live_attempt(now) || (showing && !answers) {
            Some(Obstacle::Failover)
        } else if !fit {
            Some(Obstacle::Unfit)
        } else {
            restarted.then_some(Obstacle::Restarted)
        };
        (obstacle, serves)
    }

    /// Its replica has not been promoted, long after it should have been. Writes may then go on
    /// under the guard, which keeps them safe should the promotion still come.
    fn is_stuck(&self, attempt: &Attempt, now: Instant) -> bool {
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
                now - at > SENTINEL_INFO_AGE && listed.any(|replica| replica.link == Link::Up)
            }),
            _ => false,
        }
    }
}
