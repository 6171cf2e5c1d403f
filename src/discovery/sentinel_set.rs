//! The set of sentinels: who belongs to it, and what they say together.
//!
//! Seeds come from the operator and are always dialled. The others come from rosters and are
//! pinned by run id, because another deployment with the same master name may inherit an address.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::input::{Cause, FailoverState, MasterClaim, Problem, SentinelReport};
use super::sentinel_view::{FailoverAttempt, SentinelView};
use crate::address::Address;

const MAX_SENTINELS: usize = 128;
/// Long enough for a sentinel that was reset to hear its peers' hellos again.
const FORGET_AFTER: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct SentinelSet {
    pub views: BTreeMap<Address, SentinelView>,
    seeds: Vec<Address>,
}

impl SentinelSet {
    /// A former seed stays for as long as its peers list it. If all seeds are new they may belong
    /// to another deployment, so only the sentinels that they lead to stay.
    pub fn seed(&mut self, seeds: &[Address], now: Instant) {
        for seed in seeds {
            let view = || SentinelView::new(None, now);
            self.views.entry(seed.clone()).or_insert_with(view);
        }
        let seeded = |address: &Address| seeds.contains(address);
        self.views.retain(|address, view| {
            seeded(address) || view.report.is_some() || view.run_id.is_some()
        });
        let replaced = !self.seeds.iter().any(seeded);
        for (address, view) in &mut self.views {
            view.orphaned = !seeded(address) && (view.orphaned || replaced);
        }
        self.seeds = seeds.to_vec();
    }

    pub fn handle_report(
        &mut self,
        address: &Address,
        asked: Instant,
        result: Result<SentinelReport, Problem>,
        now: Instant,
    ) {
        let result = result.and_then(|report| self.admit(address, report));
        let Some(view) = self.views.get_mut(address) else {
            return;
        };
        if !view.cadence.finish(asked) {
            return;
        }
        view.end_poll(asked);
        let report = match result {
            Ok(report) => report,
            Err(problem) => {
                view.problem = Some(problem);
                return;
            }
        };
        let peers = report.roster.as_ref().map(|roster| roster.peers.clone());
        view.handle_report(report, asked, now);
        let orphaned = view.orphaned;
        for (peer, run_id) in peers.into_iter().flatten() {
            if self.views.len() < MAX_SENTINELS || self.views.contains_key(&peer) {
                let peer = self.views.entry(peer).or_insert_with(|| {
                    let mut peer = SentinelView::new(Some(run_id.clone()), now);
                    peer.orphaned = true;
                    peer
                });
                peer.orphaned &= orphaned;
                if peer.problem.is_some() {
                    // A seed that has been down from the start cannot report its own run id.
                    peer.run_id.get_or_insert(run_id);
                }
            }
        }
    }

    /// Forgets the sentinels that no peer has listed for a while. A minority's word is not enough,
    /// or the guard would stand down in the middle of a partition.
    pub fn prune(&mut self, now: Instant) {
        let in_minority = self.is_mostly_silent(now);
        let unlisted: Vec<Address> = (self.views.iter())
            .filter(|(_, view)| view.orphaned || !in_minority)
            .filter(|(address, view)| !self.is_listed(address, view))
            .map(|(address, _)| address.clone())
            .collect();
        self.views.retain(|address, view| {
            if !unlisted.contains(address) {
                view.listed = now;
            }
            if now - view.listed < FORGET_AFTER {
                return true;
            }
            let seed = self.seeds.contains(address);
            if seed && !view.is_reachable() {
                // The seed is still dialled, but no longer counts as a silent sentinel.
                view.report = None;
                view.attempt = None;
            }
            seed
        });
    }

    /// One view for each sentinel process, though a seed may spell a learned address differently.
    pub fn members(&self) -> impl Iterator<Item = (&Address, &SentinelView)> {
        fn rank<'a>((address, view): (&'a Address, &SentinelView)) -> (bool, bool, &'a Address) {
            (!view.is_reachable(), view.report.is_none(), address)
        }
        self.views.iter().filter(|&member| {
            let twin = |other: &(_, &SentinelView)| other.1.run_id == member.1.run_id;
            let mut twins = self.views.iter().filter(twin);
            member.1.run_id.is_none() || twins.all(|other| rank(member) <= rank(other))
        })
    }

    /// The failovers that may replace the master in use.
    pub fn attempts(&self) -> impl Iterator<Item = &FailoverAttempt> {
        let all = self.views.values().filter_map(|view| view.attempt.as_ref());
        all.filter(|attempt| !attempt.followed)
    }

    pub fn set_followed(&mut self, followed: bool) {
        for attempt in self.views.values_mut().filter_map(|it| it.attempt.as_mut()) {
            attempt.followed = followed;
        }
    }

    pub fn forewarns(&self, now: Instant) -> bool {
        (self.views.values()).any(|view| view.forewarns_until(now).is_some())
    }

    /// Some sentinel leads a failover, stuck or not.
    pub fn shows_failover(&self) -> bool {
        self.attempts().next().is_some()
    }

    /// Whether `count` is a majority of the sentinels that have ever reported.
    pub fn is_majority(&self, count: usize) -> bool {
        2 * count > self.count(|view| view.report.is_some())
    }

    pub fn count(&self, test: impl Fn(&SentinelView) -> bool) -> usize {
        self.members().filter(|(_, view)| test(view)).count()
    }

    pub fn is_mostly_silent(&self, now: Instant) -> bool {
        self.is_majority(self.count(|view| view.is_silent(now)))
    }

    /// A quorum of sentinels gets no answer from the master. Once one sentinel reports that, the
    /// silent sentinels count towards the quorum too.
    pub fn suspects(&self, claim: &MasterClaim, now: Instant) -> bool {
        let misses = |view: &SentinelView| {
            view.report_on(claim)
                .is_some_and(SentinelReport::misses_master)
        };
        let doubters = self.count(|view| misses(view) || view.is_silent(now));
        (self.views.values())
            .filter(|view| misses(view))
            .filter_map(SentinelView::current)
            .any(|report| doubters >= report.quorum as usize)
    }

    /// Some sentinel is about to lead a failover, which the master's return would not stop.
    pub fn is_voting(&self, claim: &MasterClaim) -> bool {
        (self.views.values())
            .filter_map(|view| view.report_on(claim))
            .any(|report| report.objectively_down || report.progress == FailoverState::Candidate)
    }

    /// Refuses the report of a process that has taken a known sentinel's address.
    fn admit(&self, address: &Address, report: SentinelReport) -> Result<SentinelReport, Problem> {
        let pinned = self
            .views
            .get(address)
            .and_then(|view| view.run_id.as_ref());
        let found = report.roster.as_ref().and_then(|r| r.run_id.as_ref());
        let Some(found) = found.filter(|_| pinned.is_some()) else {
            return Ok(report);
        };
        let mut rosters = self.rosters_besides(address).peekable();
        let trusted = self
            .views
            .values()
            .any(|view| view.run_id.as_ref() == Some(found))
            || (self.seeds.contains(address) && rosters.peek().is_none())
            || rosters.flatten().any(|(_, run_id)| run_id == found);
        trusted.then_some(report).ok_or_else(|| {
            let text = "is not the process that its peers list, and is ignored until they list it";
            Problem::new(Cause::Stranger, text)
        })
    }

    /// Whether a peer lists this sentinel. While there is no peer to ask, every sentinel counts.
    fn is_listed(&self, address: &Address, view: &SentinelView) -> bool {
        let seed = self.seeds.contains(address);
        // The operator may know a seed by another name than its peers do.
        let lists = |(peer, run_id): &(Address, String)| {
            peer == address || (seed && view.run_id.as_ref() == Some(run_id))
        };
        let mut rosters = self.rosters_besides(address).peekable();
        rosters.peek().is_none() || rosters.flatten().any(lists) || (seed && view.is_reachable())
    }

    /// The peers listed by each other sentinel that answers.
    fn rosters_besides(&self, address: &Address) -> impl Iterator<Item = &Vec<(Address, String)>> {
        let own = self
            .views
            .get(address)
            .and_then(|view| view.run_id.as_ref());
        (self.views.iter())
            .filter(move |(other, view)| *other != address && view.is_reachable() && !view.orphaned)
            .filter(move |(_, view)| own.is_none() || view.run_id.as_ref() != own)
            .filter_map(|(_, view)| view.roster.as_ref())
            .filter(|roster| roster.lacks.is_none() || !roster.peers.is_empty())
            .map(|roster| &roster.peers)
    }
}
