//! Which node Sentinel has elected, from the claims of all sentinels.
//!
//! The highest epoch wins and stays, whoever goes away afterwards. Only a majority can lower it.

use std::time::{Duration, Instant};

use super::input::{FailoverState, MasterClaim};
use super::sentinel_set::SentinelSet;
use super::sentinel_view::SentinelView;
use crate::address::Address;

/// The first answer may be stale, so the first choice waits this long for a majority.
const FIRST_CHOICE_WAIT: Duration = Duration::from_millis(500);
/// How long a promotion that only the leader reports waits for a second sentinel. It is undone if
/// the leader dies.
const FOLLOWER_WAIT: Duration = Duration::from_secs(1);
/// How long a majority must keep to a lower epoch before it wins. Hello messages correct a sentinel
/// that is merely behind within 2 s.
const MAJORITY_OVERRULES_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, Default)]
pub(super) struct Election {
    elected: Option<Elected>,
    first_report: Option<Instant>,
    /// The elected address of the epoch before.
    former: Option<Address>,
    /// A majority's claim at a lower epoch, and since when it has stood.
    dissent: Option<(MasterClaim, Instant)>,
    /// Sentinels that a majority has outvoted, for as long as they keep that claim.
    overruled: Vec<(Address, MasterClaim)>,
}

#[derive(Debug)]
pub(super) struct Elected {
    pub claim: MasterClaim,
    /// When this address was elected.
    pub since: Instant,
}

impl Election {
    pub fn elected(&self) -> Option<&Elected> {
        self.elected.as_ref()
    }

    /// Returns whether the elected claim changed.
    pub fn update(&mut self, sentinels: &SentinelSet, now: Instant) -> bool {
        if self.elected.is_none() && !self.has_heard_enough(sentinels, now) {
            return false;
        }
        self.overruled.retain(|(address, claim)| {
            sentinels.views.get(address).and_then(SentinelView::claim) == Some(claim)
        });
        let Some(highest) = self.highest(sentinels) else {
            return false;
        };
        let claim = self.lasting_majority(sentinels, &highest, now);
        let claim = claim.unwrap_or(highest);
        let mut since = now;
        if let Some(before) = &self.elected {
            if before.claim == claim {
                return false;
            }
            if before.claim.epoch != claim.epoch {
                self.former = Some(before.claim.address.clone());
            }
            if before.claim.address == claim.address {
                since = before.since;
            }
        }
        self.elected = Some(Elected { claim, since });
        true
    }

    fn has_heard_enough(&mut self, sentinels: &SentinelSet, now: Instant) -> bool {
        let reported = sentinels.count(|view| view.report.is_some());
        let awaited = sentinels.count(|view| view.report.is_none() && view.problem.is_none());
        if reported == 0 {
            return false;
        }
        let first = *self.first_report.get_or_insert(now);
        2 * reported > sentinels.count(|_| true) || awaited == 0 || now - first >= FIRST_CHOICE_WAIT
    }

    /// One epoch can carry two addresses: sentinels spell a node differently, or one failed to
    /// resolve the new master and kept the old. Votes decide, and then the newer address.
    fn highest(&self, sentinels: &SentinelSet) -> Option<MasterClaim> {
        let current = self.elected.as_ref().map(|elected| &elected.claim);
        let ballots: Vec<&MasterClaim> = (sentinels.members())
            .filter_map(|(address, view)| self.ballot(address, view))
            .collect();
        let rank = |claim: &&MasterClaim| {
            let votes = ballots.iter().filter(|ballot| *ballot == claim).count();
            let moved = self.former.as_ref() != Some(&claim.address);
            (claim.epoch, votes, moved, Some(*claim) == current)
        };
        let candidates = ballots.iter().copied().chain(current);
        candidates.max_by_key(rank).cloned()
    }

    fn ballot<'a>(&self, address: &Address, view: &'a SentinelView) -> Option<&'a MasterClaim> {
        let report = view.report.as_ref()?;
        let spread = report.progress != FailoverState::Promoted
            || report.other_sentinels == 0
            || view.promoted_for() >= FOLLOWER_WAIT
            || (self.elected.as_ref()).is_some_and(|e| report.claim.epoch <= e.claim.epoch);
        let overruled = self.overruled.iter().any(|(other, _)| other == address);
        (spread && !overruled).then_some(&report.claim)
    }

    /// A lower epoch for the same node is taken at once, lest the next failover look stale.
    fn lasting_majority(
        &mut self,
        sentinels: &SentinelSet,
        highest: &MasterClaim,
        now: Instant,
    ) -> Option<MasterClaim> {
        let backers = |claim: &MasterClaim| {
            sentinels.count(|view| view.is_reachable() && view.claim() == Some(claim))
        };
        let lower = (sentinels.views.values().filter_map(SentinelView::claim))
            .filter(|claim| claim.epoch < highest.epoch)
            .find(|claim| sentinels.is_majority(backers(claim)));
        let standing = self.dissent.take();
        let lower = lower?.clone();
        let since = (standing.filter(|(claim, _)| *claim == lower)).map_or(now, |(_, at)| at);
        if lower.address != highest.address && now - since < MAJORITY_OVERRULES_AFTER {
            self.dissent = Some((lower, since));
            return None;
        }
        self.overruled = (sentinels.views.iter())
            .filter_map(|(address, view)| Some((address.clone(), view.claim()?.clone())))
            .filter(|(_, claim)| claim.epoch > lower.epoch)
            .collect();
        Some(lower)
    }
}
