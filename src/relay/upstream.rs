//! Where requests may go just now: the topology, and what this worker has seen of the nodes.

mod handover;
mod outage;
mod replicas;
mod reply_limit;
mod withdrawal;

use std::sync::Arc;
use std::time::Instant;

pub(super) use self::handover::Handover;
use self::outage::Outage;
use self::replicas::Replicas;
pub(super) use self::reply_limit::{Limit, ReplyLimit};
pub(super) use self::withdrawal::Withdrawal;
use super::context::Context;
use super::schedule::{Stall, WaitFor};
use crate::address::Address;
use crate::session::{Needs, Profile};
use crate::timing::LATE;
use crate::topology::{Gate, Topology};

pub(super) struct Upstream {
    topology: Arc<Topology>,
    read_only: bool,
    /// The replicas are not confirming, so writes are held.
    guard_stuck: bool,
    outage: Outage,
    replicas: Replicas,
}

/// The process that a link is connected to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Node {
    /// A hash of the node that is equal in every proxy.
    pub fingerprint: u64,
    /// Tells it from the masters before it, in client ids.
    pub tag: u8,
    pub is_master: bool,
}

impl Upstream {
    pub fn new(topology: Arc<Topology>, read_only: bool, now: Instant) -> Self {
        Self {
            replicas: Replicas::new(&topology.replicas),
            topology,
            read_only,
            guard_stuck: false,
            outage: Outage::new(now),
        }
    }

    #[inline]
    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    /// Returns the former one.
    pub fn set_topology(&mut self, topology: Arc<Topology>) -> Arc<Topology> {
        self.replicas.set_listed(&topology.replicas);
        std::mem::replace(&mut self.topology, topology)
    }

    /// Zero while there has been no master.
    #[inline]
    pub fn generation(&self) -> u64 {
        self.topology
            .master
            .as_ref()
            .map_or(0, |master| master.generation)
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.topology.gate, Gate::Open)
    }

    /// Whether a hold has lasted so long that the replica may already have been promoted.
    #[inline]
    pub fn is_late(&self, cx: &Context) -> bool {
        match self.topology.gate {
            Gate::Open => false,
            Gate::ReadsOnly { since } | Gate::Shut { since } => {
                !self.read_only && cx.has_passed(since, LATE)
            }
        }
    }

    #[inline]
    pub fn master_allows(&self, needs: Needs) -> bool {
        let writes = needs.writes && !self.read_only;
        match self.topology.gate {
            Gate::Open => !(writes && self.guard_stuck) && self.topology.master.is_some(),
            Gate::ReadsOnly { .. } => !writes,
            Gate::Shut { .. } => false,
        }
    }

    /// Whether a request may go to the node of this profile.
    #[inline]
    pub fn allows(&self, profile: &Profile, needs: Needs) -> bool {
        profile.replica.is_some() || self.master_allows(needs)
    }

    pub fn is_guard_stuck(&self) -> bool {
        self.guard_stuck
    }

    pub fn set_guard_stuck(&mut self, stuck: bool, cx: &mut Context) {
        if std::mem::replace(&mut self.guard_stuck, stuck) && !stuck {
            cx.schedule.wake_waiting(WaitFor::Master);
        }
    }

    /// Whether writes may be sent.
    #[inline]
    pub fn is_flowing(&self) -> bool {
        self.is_open() && !self.guard_stuck
    }

    /// Where a link of this profile is to be opened, if it may be now.
    pub fn destination(&self, profile: &Profile, now: Instant) -> Result<(Address, Node), Stall> {
        match (&profile.replica, &self.topology.master) {
            (Some(replica), _) => {
                let fingerprint = replicas::fingerprint(replica);
                Ok((
                    (**replica).clone(),
                    Node {
                        fingerprint,
                        tag: fingerprint as u8,
                        is_master: false,
                    },
                ))
            }
            (None, None) => Err(Stall::Held(WaitFor::Master)),
            (None, Some(_)) if self.outage.redial_at().is_some_and(|time| now < time) => {
                Err(Stall::Held(WaitFor::Redial))
            }
            (None, Some(master)) => {
                let node = Node {
                    fingerprint: master.fingerprint,
                    tag: master.generation as u8,
                    is_master: true,
                };
                Ok((master.address.clone(), node))
            }
        }
    }

    /// What waiting for a link amounts to: a hold, if the last one could not be opened.
    pub fn stall(&self, reason: WaitFor) -> Stall {
        match self.outage.is_unreachable() {
            true => Stall::Held(reason),
            false => Stall::Link(reason),
        }
    }

    #[inline]
    pub fn outage(&self) -> &Outage {
        &self.outage
    }

    #[inline]
    pub fn outage_mut(&mut self) -> &mut Outage {
        &mut self.outage
    }

    pub fn replicas(&self) -> &Replicas {
        &self.replicas
    }

    pub fn replicas_mut(&mut self) -> &mut Replicas {
        &mut self.replicas
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::Class;
    use crate::relay::fixture::{Bench, topology};

    #[test]
    fn reads_pass_a_planned_hold_and_a_stuck_guard_and_nothing_passes_a_shut_gate() {
        let Bench {
            mut upstream,
            mut cx,
            ..
        } = Bench::new();
        let since = cx.now;
        for (gate, stuck, allowed) in [
            (Gate::Open, false, [true, true]),
            (Gate::Open, true, [true, false]),
            (Gate::ReadsOnly { since }, false, [true, false]),
            (Gate::Shut { since }, false, [false, false]),
        ] {
            upstream.set_topology(Arc::new(Topology { gate, ..topology() }));
            upstream.set_guard_stuck(stuck, &mut cx);
            let allows = |class| upstream.master_allows(Needs::of(class));
            assert_eq!([Class::Read, Class::Write].map(allows), allowed, "{gate:?}");
        }
        assert!(!upstream.is_late(&cx));
        cx.now += LATE;
        assert!(upstream.is_late(&cx));
    }
}
