//! Grants the leases under which workers answer clients.
//!
//! Writes are at risk from the promotion on. Reads are good until some proxy has moved to the new
//! master, which takes Sentinel's announcement, or the former master's demotion (see `early`).

use std::time::Instant;

use super::Discovery;
use super::sentinel_view::SentinelView;
use crate::topology::Leases;

#[derive(Debug, Default)]
pub(super) struct LeaseDesk {
    granted: Leases,
    /// When each lease that is still owed was first asked for.
    wanted: Leases,
}

impl Discovery {
    /// A worker has asked for a lease that nothing known speaks against.
    pub fn may_grant_lease(&self) -> bool {
        self.grantable(self.advanced) != Leases::default()
    }

    /// Returns the leases, if any is renewed. Call it only once every input that had arrived by
    /// `heard` has been handled.
    pub fn grant_leases(&mut self, heard: Instant) -> Option<Leases> {
        let new = Some(self.grantable(heard)).filter(|new| *new != Leases::default())?;
        let LeaseDesk { granted, wanted } = &mut self.leases;
        wanted.reads.take_if(|_| new.reads.is_some());
        wanted.writes.take_if(|_| new.writes.is_some());
        granted.reads = granted.reads.max(new.reads);
        granted.writes = granted.writes.max(new.writes);
        Some(*granted)
    }

    pub(super) fn handle_lease_wanted(&mut self, now: Instant) {
        self.leases.wanted.reads.get_or_insert(now);
        self.leases.wanted.writes.get_or_insert(now);
        if self.promotion_sent {
            self.hurry_master(now);
        }
    }

    fn grantable(&self, heard: Instant) -> Leases {
        let wanted = self.leases.wanted;
        let announced = (self.sentinels.views.values()).any(SentinelView::has_unread_announcement);
        let switching = announced || self.is_superseded();
        let reads = wanted.reads.filter(|_| !switching).and_then(|wanted| {
            if !self.promotion_sent {
                return Some(heard);
            }
            let (probe, asked) = self.master_node()?.answer.as_ref()?;
            (probe.may_be_master() && *asked >= wanted).then_some(*asked)
        });
        Leases {
            reads,
            writes: wanted
                .writes
                .filter(|_| !(self.promotion_sent || announced))
                .and(Some(heard)),
        }
    }
}
