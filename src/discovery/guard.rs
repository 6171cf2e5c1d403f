//! When writes must wait for replicas, and for how many.
//!
//! WAIT counts any replica, so only a count that includes all of them proves that the one which
//! Sentinel will promote has the write. The count therefore rises at once, falls slowly, and never
//! falls while the master is in doubt: a replica that vanished with the master may be cut off
//! together with it, and go on confirming.

use std::time::{Duration, Instant};

use super::Discovery;
use super::gate::HoldReason;
use super::input::{ListedReplica, MasterLink, Settings};
use crate::config::Durability;
use crate::status::{Guard, GuardReason};
use crate::topology::Gate;

/// The count of replicas falls only after this long. The sentinels take less to notice a master
/// that was cut off along with a replica.
const LOWER_AFTER: Duration = Duration::from_secs(2);

/// Whether the split-brain guard is armed, and how many replicas must confirm a write.
#[derive(Debug, Default)]
pub(super) struct GuardPolicy {
    /// Why a failover may be happening out of our sight.
    pub doubt: Option<GuardReason>,
    replicas: u32,
    fewer_since: Option<Instant>,
}

impl Discovery {
    pub(super) fn update_doubt(&mut self, now: Instant) {
        let Some(elected) = self.election.elected() else {
            return;
        };
        let showing = self.sentinels.shows_failover();
        // A master that comes back stops no failover, so the doubt lasts until that has ended.
        let lingers = self.guard_policy.doubt.is_some()
            && (showing
                || self.hold_reason == Some(HoldReason::Unconfirmed)
                || self.sentinels.is_voting(&elected.claim));
        self.guard_policy.doubt = if self.sentinels.is_mostly_silent(now) {
            Some(GuardReason::SentinelsSilent)
        } else if self.early.is_some() && !showing {
            // The sentinels still speak of the former master.
            None
        } else if self.sentinels.suspects(&elected.claim, now) {
            Some(GuardReason::MasterSuspected)
        } else {
            (lingers || (showing && self.gate == Gate::Open))
                .then_some(GuardReason::FailoverUnfinished)
        };
    }
}

impl GuardPolicy {
    /// `counted` is absent while no sentinel reports on the master's replicas. `failing_over`
    /// says that a failover is showing, whose promoted replica may yet return.
    pub fn recount(&mut self, counted: Option<u32>, failing_over: bool, now: Instant) {
        let since = self.fewer_since.take().unwrap_or(now);
        let calm = self.doubt.is_none() && !failing_over;
        match counted {
            Some(counted) if counted >= self.replicas => self.replicas = counted,
            Some(counted) if calm && now - since >= LOWER_AFTER => self.replicas = counted,
            Some(_) if calm => self.fewer_since = Some(since),
            _ => {}
        }
    }

    /// One of the replicas has become the master.
    pub fn promote(&mut self) {
        *self = Self {
            replicas: self.replicas.saturating_sub(1),
            ..Self::default()
        };
    }

    pub fn guard(&self, settings: &Settings) -> Option<Guard> {
        if settings.durability == Durability::Replicated {
            return Some(Guard {
                replicas: self.replicas.max(1),
                reason: GuardReason::Durability,
            });
        }
        let armed = settings.split_brain_guard && self.replicas > 0;
        self.doubt.filter(|_| armed).map(|reason| Guard {
            replicas: self.replicas,
            reason,
        })
    }
}

/// How many replicas must confirm, by one sentinel's list. The master itself hears from
/// `acknowledging` replicas, any of which could stand in for a listed one.
pub(super) fn count(
    listed: &[ListedReplica],
    acknowledging: u32,
    down_after: Duration,
    durability: Durability,
) -> u32 {
    let promotable = |replica: &&ListedReplica| {
        let too_old = matches!(replica.link, MasterLink::DownFor(time) if time / 10 > down_after);
        replica.up && replica.priority > 0 && !too_old
    };
    if !listed.iter().any(|replica| promotable(&replica)) {
        return 0;
    }
    let linked = |replica: &&ListedReplica| replica.up && replica.link == MasterLink::Up;
    let best_linked = (listed.iter().filter(linked).filter(promotable))
        .map(|replica| replica.priority)
        .min();
    // Sentinel ranks by priority and then by offset, so a node with none of this master's stream
    // is chosen only for its priority.
    let contends = |replica: &&ListedReplica| {
        let outranks = best_linked.is_some_and(|best| replica.priority < best);
        promotable(replica) && (replica.link != MasterLink::Never || outranks)
    };
    let strict = durability == Durability::Replicated;
    let counted = listed
        .iter()
        .filter(|r| linked(r) || (strict && contends(r)));
    acknowledging.max(counted.count() as u32)
}
