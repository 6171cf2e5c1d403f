//! The read-only listener: spreads clients over the replicas, and refuses writes wherever they are.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use super::client::Stall;
use super::fate::Loss;
use super::job::Job;
use super::profiles::ProfileId;
use super::{ClientId, LinkId, Relay};
use crate::address::Address;
use crate::command::Class;

/// How long a replica that failed is left alone, if discovery still lists it.
const SHUN: Duration = Duration::from_secs(2);

impl Relay {
    pub(super) fn place_on_replica(&mut self, id: ClientId) {
        // Clients that may refer to each other by id must be on one node.
        let client = &self.clients[id];
        let profile = self.profile_on(
            id,
            if client.session().pinned {
                0
            } else {
                client.serial
            },
        );
        self.set_profile(id, profile);
    }

    /// A cursor is good on one node only, and a pool may continue it on any connection.
    pub(super) fn scan_profile(&mut self, id: ClientId) -> ProfileId {
        self.profile_on(id, 0)
    }

    /// Moves clients off the nodes that they should leave, and onto replicas that have come.
    pub(super) fn follow_replicas(&mut self) {
        let usable: Vec<_> = self.usable_replicas().cloned().collect();
        let should_leave = |replica: &Option<Arc<Address>>| match replica {
            Some(replica) => !usable.contains(replica),
            None => false,
        };
        for id in self.clients_where(|_| true) {
            let (client, replica) = (&self.clients[id], &self.profile(id).replica);
            if client.own.is_none() || should_leave(replica) {
                self.place_on_replica(id);
            }
        }
        for link in self.links_where(|_| true) {
            if should_leave(&self.link_profile(link).replica) {
                self.lose_link(link, Loss::Dropped);
            }
        }
        self.wake_waiting();
    }

    /// A link's node would not serve: tries another replica, or the master again after a while.
    pub(super) fn turn_from(&mut self, link: LinkId) {
        let Some(replica) = self.link_profile(link).replica.clone() else {
            return self.back_off();
        };
        if self.shunned.iter().all(|(address, _)| *address != *replica) {
            self.shunned.push(((*replica).clone(), self.now));
        }
        for id in self.clients_where(|_| true) {
            if self.profile(id).replica.as_ref() == Some(&replica) {
                self.place_on_replica(id);
            }
        }
    }

    pub(super) fn pardon_replicas(&mut self) {
        let (now, shunned) = (self.now, self.shunned.len());
        self.shunned.retain(|(_, since)| now < *since + SHUN);
        if self.shunned.len() < shunned {
            self.follow_replicas();
        }
    }

    /// A replica refuses a script's writes by itself. The master must be told to.
    #[inline]
    pub(super) fn must_run_read_only(&self, id: ClientId, class: Class) -> bool {
        self.policy.read_only
            && matches!(class, Class::Script { writes: true, .. })
            && self.profile(id).replica.is_none()
    }

    /// Returns whether the job was a write, and has been refused.
    pub(super) fn refuse_write(&mut self, id: ClientId, job: &Job) -> Result<bool, Stall> {
        let refused = match job.class() {
            _ if self.owes_login(id) => false,
            Class::Script { .. } => false,
            // Only a replica can tell a module's reads from its writes.
            Class::Unknown => self.profile(id).replica.is_none(),
            class => class.writes(),
        };
        if refused {
            self.fail(
                id,
                job,
                b"-READONLY You can't write against a read only replica.\r\n",
            )?;
            self.clients[id].poisoned = 0;
        }
        Ok(refused)
    }

    fn usable_replicas(&self) -> impl Iterator<Item = &Address> {
        let replicas = self.topology.replicas.iter();
        replicas.filter(|replica| self.shunned.iter().all(|(address, _)| address != *replica))
    }

    /// Ranks the replicas by a hash with `key`, so that a change to the list moves few clients.
    fn profile_on(&mut self, id: ClientId, key: u64) -> ProfileId {
        let rank =
            |replica: &&Address| foldhash::quality::FixedState::default().hash_one((key, replica));
        let replica = self
            .usable_replicas()
            .max_by_key(rank)
            .cloned()
            .map(Arc::new);
        self.profiles.with(self.clients[id].profile, |profile| {
            profile.replica = replica
        })
    }
}
