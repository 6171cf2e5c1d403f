//! Follows a promoted node before Sentinel announces it, which the leader does a second later.
//!
//! A leader that dies in that second leaves the former master elected. That costs nothing once the
//! former master, and every replica that Sentinel could choose instead, take their stream directly
//! from the promoted node. A replica behind the former master is not enough: it loses the stream
//! with that node, and may then be promoted.

use std::time::Instant;

use super::input::{MasterClaim, NodeReport, Role};
use super::node::Node;
use super::sentinel_view::SentinelView;
use super::{Discovery, Now, STALL};
use crate::address::Address;
use crate::timing::UNANNOUNCED;

#[derive(Debug)]
pub(super) struct EarlyMaster {
    /// What the sentinels said when it was followed.
    former: MasterClaim,
    /// `None` once it has lapsed.
    until: Option<Instant>,
}

impl EarlyMaster {
    /// Whether the node may have traffic without an announcement.
    pub fn stands(&self) -> bool {
        self.until.is_some()
    }
}

impl Discovery {
    pub(super) fn follow_early(&mut self, now: Now) {
        let Some(elected) = self.election.elected().map(|it| it.claim.clone()) else {
            return;
        };
        self.early.take_if(|early| early.former != elected);
        if let Some(early) = &mut self.early {
            let former = self.nodes.get(&elected.address).and_then(Node::probe);
            let reclaims = former.is_some_and(|it| !matches!(it.role, Role::Replica { .. }));
            let lapses = |until: &mut Instant| reclaims || now.instant >= *until;
            if early.until.take_if(lapses).is_some() {
                self.sentinels.set_followed(false);
            }
        } else if let Some(successor) = self.promoted_node()
            && self.master_address() == Some(&elected.address)
            && self.obstacles(successor, now.instant).next().is_none()
            && let Some((probe, asked)) = self.nodes.get(successor).and_then(|it| it.answer.clone())
        {
            let claim = MasterClaim {
                epoch: elected.epoch,
                address: successor.clone(),
            };
            self.journal.timeline.unannounced = true;
            self.begin_generation(claim, asked, &probe, now);
            self.sentinels.set_followed(true);
            // That promotion is the one in use now, so nothing of it is left to check.
            self.promotion_sent = false;
            self.early = Some(EarlyMaster {
                former: elected,
                until: Some(now.instant + UNANNOUNCED),
            });
        }
    }

    /// When the failover began, if it looks like a switchover that has come to its promotion.
    pub(super) fn switchover_since(&self) -> Option<Instant> {
        let role = self.master_node()?.probe()?.role;
        let likely = self.fleet.was_asked_to_hold() || matches!(role, Role::Replica { .. });
        let attempt = self.sentinels.attempts().find(|attempt| attempt.sent);
        attempt.filter(|_| likely).map(|attempt| attempt.since)
    }

    /// The latest time at which no proxy can have moved to another master, if the answers at hand
    /// show one.
    pub(super) fn known_unswitched(&self, now: Instant) -> Option<Instant> {
        let elected = &self.election.elected()?.claim;
        if self.is_superseded() {
            // Nobody moves to a node that does not confirm.
            let (probe, asked) = self.nodes.get(&elected.address)?.answer.as_ref()?;
            return (!probe.may_be_master()).then_some(*asked);
        }
        let views = || self.sentinels.views.values();
        if views().any(SentinelView::has_unread_announcement) {
            return None;
        }
        let polled = views().filter_map(SentinelView::asked).max()?;
        match self.promoted_node() {
            Some(successor) => Some(polled.min(self.obstacles(successor, now).max()??)),
            None => Some(polled),
        }
    }

    /// The node that every leader has selected, once one of them has sent the promotion.
    fn promoted_node(&self) -> Option<&Address> {
        let sent = self.sentinels.attempts().find(|attempt| attempt.sent)?;
        let unanimous = (self.sentinels.attempts()).all(|other| other.selected == sent.selected);
        sent.selected.as_ref().filter(|_| unanimous)
    }

    /// For each node that stands in the way of following `successor`, when it was last seen to.
    fn obstacles<'a>(
        &'a self,
        successor: &'a Address,
        now: Instant,
    ) -> impl Iterator<Item = Option<Instant>> + 'a {
        let probe = self.nodes.get(successor).and_then(Node::probe);
        let lineage = probe.and_then(|probe| probe.lineage.as_ref());
        let continues = move |probe: &NodeReport| {
            let history = self.generation.as_ref().map(|it| &it.history);
            let continues = (history.zip(lineage)).is_some_and(|(old, new)| old.is_parent_of(new));
            probe.role == Role::Master && continues
        };
        let follows = move |probe: &NodeReport| {
            matches!(probe.role, Role::Replica { linked: true, .. })
                && probe.upstream.as_ref() == Some(successor)
                && probe.lineage.as_ref().map(|it| &it.id) == lineage.map(|it| &it.id)
        };
        let is_lost =
            move |node: &Node| node.problem.is_some() || node.silent_since(STALL, now).is_some();
        let promotable = self.replicas.iter().filter(move |listed| {
            let alive = listed.up || !self.nodes.get(&listed.address).is_some_and(is_lost);
            listed.priority > 0 && alive && listed.address != *successor
        });
        let others = promotable.map(|listed| &listed.address);
        let nodes = (others.chain(self.master_address())).chain([successor]);
        let misplaced = nodes.filter_map(move |address| {
            let Some(node) = self.nodes.get(address) else {
                return Some(None);
            };
            match &node.answer {
                _ if node.problem.is_some() => Some(Some(now)),
                Some((probe, _)) if address == successor && continues(probe) => None,
                Some((probe, _)) if address != successor && follows(probe) => None,
                answer => Some(answer.as_ref().map(|(_, asked)| *asked)),
            }
        });
        let rosters = (self.sentinels.views.values()).filter_map(|view| view.roster.as_ref());
        let unlisted = rosters.filter(|roster| roster.hides_replicas || roster.lacks.is_some());
        misplaced.chain(unlisted.map(move |_| Some(now)))
    }
}
