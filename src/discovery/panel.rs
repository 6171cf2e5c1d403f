//! The set of sentinels: who belongs to it, and what they say together.
//!
//! Seeds come from the operator and are always dialled. The others come from rosters and are
//! pinned by run id, because another deployment with the same master name may inherit an address.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::input::{Cause, Claim, Problem, Progress, Report};
use super::witness::{Attempt, Witness};
use crate::address::Address;

const MAX_SENTINELS: usize = 128;
/// Long enough for a sentinel that was reset to hear its peers' hellos again.
const FORGET_AFTER: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub(super) struct Panel {
    pub witnesses: BTreeMap<Address, Witness>,
    seeds: Vec<Address>,
}

impl Panel {
    /// A former seed stays for as long as its peers list it. If all seeds are new they may belong
    /// to another deployment, so only the sentinels that they lead to stay.
    pub fn seed(&mut self, seeds: &[Address], now: Instant) {
        for seed in seeds {
            let witness = || Witness::new(None, now);
            self.witnesses.entry(seed.clone()).or_insert_with(witness);
        }
        let seeded = |address: &Address| seeds.contains(address);
        self.witnesses
            .retain(|address, w| seeded(address) || w.report.is_some() || w.run_id.is_some());
        let replaced = !self.seeds.iter().any(seeded);
        for (address, witness) in &mut self.witnesses {
            witness.orphaned = !seeded(address) && (witness.orphaned || replaced);
        }
        self.seeds = seeds.to_vec();
    }

    pub fn handle_report(
        &mut self,
        address: &Address,
        asked: Instant,
        result: Result<Report, Problem>,
        now: Instant,
    ) {
        let result = result.and_then(|report| self.admit(address, report));
        let Some(witness) = self.witnesses.get_mut(address) else {
            return;
        };
        if !witness.cadence.finish(asked) {
            return;
        }
        let report = match result {
            Ok(report) => report,
            Err(problem) => {
                witness.problem = Some(problem);
                return;
            }
        };
        let peers = report.roster.as_ref().map(|roster| roster.peers.clone());
        witness.handle_report(report, asked, now);
        let orphaned = witness.orphaned;
        for (peer, run_id) in peers.into_iter().flatten() {
            if self.witnesses.len() < MAX_SENTINELS || self.witnesses.contains_key(&peer) {
                let peer = self.witnesses.entry(peer).or_insert_with(|| {
                    let mut peer = Witness::new(Some(run_id.clone()), now);
                    peer.orphaned = true;
                    peer
                });
                peer.orphaned &= orphaned;
                if peer.problem.is_some() {
                    // A seed that has been down from the start cannot name itself.
                    peer.run_id.get_or_insert(run_id);
                }
            }
        }
    }

    /// Forgets the sentinels that no peer has listed for a while. A minority's word is not enough,
    /// or the guard would stand down in the middle of a partition.
    pub fn prune(&mut self, now: Instant) {
        let in_minority = self.is_mostly_silent(now);
        let unlisted: Vec<Address> = (self.witnesses.iter())
            .filter(|(_, witness)| witness.orphaned || !in_minority)
            .filter(|(address, witness)| !self.is_listed(address, witness))
            .map(|(address, _)| address.clone())
            .collect();
        self.witnesses.retain(|address, witness| {
            if !unlisted.contains(address) {
                witness.listed = now;
            }
            if now - witness.listed < FORGET_AFTER {
                return true;
            }
            let seed = self.seeds.contains(address);
            if seed && !witness.is_reachable() {
                // Still dialled, but no longer missed.
                witness.report = None;
                witness.attempt = None;
            }
            seed
        });
    }

    /// One witness for each process, though a seed may spell a learned address differently.
    pub fn members(&self) -> impl Iterator<Item = (&Address, &Witness)> {
        fn rank<'a>((address, w): (&'a Address, &Witness)) -> (bool, bool, &'a Address) {
            (!w.is_reachable(), w.report.is_none(), address)
        }
        self.witnesses.iter().filter(|&member| {
            let twin = |other: &(_, &Witness)| other.1.run_id == member.1.run_id;
            let mut twins = self.witnesses.iter().filter(twin);
            member.1.run_id.is_none() || twins.all(|other| rank(member) <= rank(other))
        })
    }

    pub fn attempts(&self) -> impl Iterator<Item = &Attempt> {
        self.witnesses.values().filter_map(|w| w.attempt.as_ref())
    }

    /// Some sentinel leads a failover, stuck or not.
    pub fn shows_failover(&self) -> bool {
        self.attempts().next().is_some()
    }

    /// Whether `count` is a majority of the sentinels that have ever reported.
    pub fn is_majority(&self, count: usize) -> bool {
        2 * count > self.count(|witness| witness.report.is_some())
    }

    pub fn count(&self, test: impl Fn(&Witness) -> bool) -> usize {
        self.members().filter(|(_, witness)| test(witness)).count()
    }

    pub fn is_mostly_silent(&self, now: Instant) -> bool {
        self.is_majority(self.count(|witness| witness.is_silent(now)))
    }

    /// Enough sentinels to start a failover miss the master. Once one does, so may the silent.
    pub fn suspects(&self, claim: &Claim, now: Instant) -> bool {
        let misses = |w: &Witness| w.report_on(claim).is_some_and(Report::misses_master);
        let doubters = self.count(|witness| misses(witness) || witness.is_silent(now));
        (self.witnesses.values())
            .filter(|witness| misses(witness))
            .filter_map(Witness::current)
            .any(|report| doubters >= report.quorum as usize)
    }

    /// Some sentinel is about to lead a failover, which the master's return would not stop.
    pub fn is_voting(&self, claim: &Claim) -> bool {
        (self.witnesses.values())
            .filter_map(|witness| witness.report_on(claim))
            .any(|report| report.objectively_down || report.progress == Progress::Candidate)
    }

    /// Refuses the report of a process that has taken a known sentinel's address.
    fn admit(&self, address: &Address, report: Report) -> Result<Report, Problem> {
        let pinned = self.witnesses.get(address).and_then(|w| w.run_id.as_ref());
        let found = report.roster.as_ref().and_then(|r| r.run_id.as_ref());
        let Some(found) = found.filter(|_| pinned.is_some()) else {
            return Ok(report);
        };
        let mut rosters = self.rosters_besides(address).peekable();
        let trusted = self
            .witnesses
            .values()
            .any(|w| w.run_id.as_ref() == Some(found))
            || (self.seeds.contains(address) && rosters.peek().is_none())
            || rosters.flatten().any(|(_, run_id)| run_id == found);
        trusted.then_some(report).ok_or_else(|| {
            let text = "is not the process that its peers list, and is ignored until they list it";
            Problem::new(Cause::Stranger, text)
        })
    }

    /// Nobody is unlisted while there is no peer to ask.
    fn is_listed(&self, address: &Address, witness: &Witness) -> bool {
        let seed = self.seeds.contains(address);
        // The operator may know a seed by another name than its peers do.
        let lists = |(peer, run_id): &(Address, String)| {
            peer == address || (seed && witness.run_id.as_ref() == Some(run_id))
        };
        let mut rosters = self.rosters_besides(address).peekable();
        rosters.peek().is_none() || rosters.flatten().any(lists) || (seed && witness.is_reachable())
    }

    /// The peers listed by each other sentinel that answers.
    fn rosters_besides(&self, address: &Address) -> impl Iterator<Item = &Vec<(Address, String)>> {
        let own = self.witnesses.get(address).and_then(|w| w.run_id.as_ref());
        (self.witnesses.iter())
            .filter(move |(other, w)| *other != address && w.is_reachable() && !w.orphaned)
            .filter(move |(_, w)| own.is_none() || w.run_id.as_ref() != own)
            .filter_map(|(_, witness)| witness.roster.as_ref())
            .filter(|roster| roster.lacks.is_none() || !roster.peers.is_empty())
            .map(|roster| &roster.peers)
    }
}
