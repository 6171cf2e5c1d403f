//! Chooses the link for a request: one that is shared, or one of the client's own.

use super::client::Stall;
use super::entry::{Entry, Kind};
use super::fate::Loss;
use super::job::Job;
use super::link::{Link, Role};
use super::profiles::ProfileId;
use super::{ClientId, LinkId, Relay};
use crate::command::Class;
use crate::session::Needs;

/// A request of this size goes on a private link, so that nobody waits behind it and a limit of
/// the server's closes nobody else's link. So do the requests of a client this far behind.
pub(super) const BULK: usize = 256 * 1024;
/// Shared links for one profile. All but the first exist only while those before are stalled.
const MOST_SHARED: usize = 8;

impl Relay {
    #[inline]
    pub(super) fn link_for(&mut self, id: ClientId, job: &Job) -> Result<LinkId, Stall> {
        let client = &self.clients[id];
        let attached = client.session().needs_link();
        let behind = client.jammed && client.outbox.len() >= BULK;
        // Its request may be what makes the server close the link.
        let suspect = client.breaks > 1;
        let private = attached || job.private || job.length >= BULK || behind || suspect;
        if client.outstanding > 0 {
            let link = &self.links[client.link];
            let fits = match link.role {
                Role::Shared => !private && !link.is_stalled(self.now),
                role => role == Role::Own(id) && !link.hang_up,
            };
            let fits = fits && link.is_ready() && link.profile == client.profile;
            return if fits {
                Ok(client.link)
            } else {
                Err(Stall::Reply)
            };
        }
        let profile = match job.class() {
            _ if attached => client.profile,
            // A busy server refuses SELECT, and a remedy needs no database.
            _ if job.urgent => self
                .profiles
                .with(client.profile, |profile| profile.database = 0),
            Class::Scan { .. } if self.policy.read_only => self.scan_profile(id),
            _ => client.profile,
        };
        if private {
            self.own_link(id, profile)
        } else {
            self.shared_link(profile)
        }
    }

    #[inline]
    pub(super) fn shared_link(&mut self, profile: ProfileId) -> Result<LinkId, Stall> {
        if let Some(link) = self.ready_link(profile) {
            return Ok(link);
        }
        let shared = &self.profiles[profile].shared;
        if shared.iter().all(|&link| self.links[link].is_ready()) {
            if shared.len() >= MOST_SHARED {
                return Ok(shared[self.random.usize(..shared.len())]);
            }
            let link = self.dial(profile, Role::Shared)?;
            self.profiles[profile].shared.push(link);
        }
        Err(self.dialling())
    }

    /// A shared link that can take a request now, without a dial.
    #[inline]
    pub(super) fn ready_link(&mut self, profile: ProfileId) -> Option<LinkId> {
        let free = |link: &Link| link.is_ready() && !link.is_stalled(self.now);
        let shared = &self.profiles[profile].shared;
        if let Some(&link) = shared.iter().find(|&&link| free(&self.links[link])) {
            return Some(link);
        }
        if shared.len() >= MOST_SHARED {
            return None;
        }
        let link = self.take_spare(profile, Role::Shared)?;
        self.profiles[profile].shared.push(link);
        Some(link)
    }

    /// The client's own link, with its session on it.
    pub(super) fn own_link(&mut self, id: ClientId, profile: ProfileId) -> Result<LinkId, Stall> {
        let unfit = |link: &Link| link.profile != profile || link.hang_up;
        if let Some(own) = self.clients[id].own.filter(|&own| unfit(&self.links[own])) {
            if !self.clients[id].is_settled() {
                return Err(Stall::Reply);
            }
            self.release_link(id);
            if self.clients[id].own.is_some() {
                self.lose_link(own, Loss::Dropped);
            }
        }
        let own = match self.clients[id].own {
            Some(own) => own,
            None if self.clients[id].closed => return Err(Stall::Input),
            None => {
                let spare = self.take_spare(profile, Role::Own(id));
                let own = spare.map_or_else(|| self.dial(profile, Role::Own(id)), Ok)?;
                self.clients[id].own = Some(own);
                if spare.is_some() {
                    self.finish_greeting(own);
                }
                own
            }
        };
        // A link that does not answer its probe may be dead, and a write on it would be in doubt.
        let link = &self.links[own];
        if link.is_ready() && !(link.is_stalled(self.now) && link.owes_only_probes()) {
            Ok(own)
        } else {
            Err(self.dialling())
        }
    }

    /// Gives a link to a client that must be on the master even while it sends nothing.
    pub(super) fn stay_present(&mut self, id: ClientId) {
        let client = &self.clients[id];
        let in_place = client
            .own
            .is_some_and(|own| self.links[own].profile == client.profile);
        if in_place || client.ended || !client.session().is_present() {
            return;
        }
        let profile = client.profile;
        if !self.gate_allows(id, Needs::default()) || self.own_link(id, profile).is_err() {
            self.enlist(id);
        }
    }

    /// Gives a client an identity on the server, which others may refer to.
    pub(super) fn pin(&mut self, id: ClientId) {
        self.clients[id].session_mut().pinned = true;
        if self.policy.read_only {
            self.place_on_replica(id);
        }
    }

    /// Gives up the client's own link, if it has no more need of it.
    pub(super) fn release_link(&mut self, id: ClientId) {
        let client = &self.clients[id];
        let Some(own) = client.own else { return };
        if !client.is_settled() || client.retraction.is_some() || client.session().needs_link() {
            return;
        }
        let sought = self.unbind(id);
        self.clients[id].own = None;
        let link = &mut self.links[own];
        let replaying = |entry: &Entry| matches!(entry.kind, Kind::Setup | Kind::Requeue);
        let half_restored = link.restored
            && !link.is_ready()
            && (link.queue_due || link.entries.iter().any(replaying));
        let busy = link.hang_up || link.frame.is_some() || link.paused_at.is_some();
        link.role = Role::Spare;
        link.cancel_wait();
        (link.restored, link.queue_due, link.labelled) = (false, false, false);
        if link.marked || half_restored || busy || sought {
            self.lose_link(own, Loss::Dropped);
        } else if link.is_ready() {
            self.profiles[link.profile].spare.push(own);
        }
    }

    /// Makes a shared link that carries only one client's requests that client's own.
    pub(super) fn adopt(&mut self, link: LinkId, id: ClientId) {
        self.unlist(link);
        self.clients[id].own = Some(link);
        (self.links[link].role, self.links[link].restored) = (Role::Own(id), true);
        self.bind(id);
    }

    /// Keeps a link from being chosen again.
    pub(super) fn unlist(&mut self, id: LinkId) {
        let link = &self.links[id];
        let group = &mut self.profiles[link.profile];
        match link.role {
            Role::Shared => group.shared.retain(|&other| other != id),
            Role::Spare => group.spare.retain(|&other| other != id),
            _ => {}
        }
    }

    pub(super) fn dial(&mut self, profile: ProfileId, role: Role) -> Result<LinkId, Stall> {
        let address = match (
            &self.profiles[profile].profile.replica,
            &self.topology.master,
        ) {
            (Some(replica), _) => (**replica).clone(),
            (None, None) => return Err(Stall::Held),
            (None, Some(master)) => {
                let address = master.address.clone();
                self.wait_until(self.outage.redial_at)?;
                address
            }
        };
        let serial = self.next_serial();
        let link = self
            .links
            .insert(Link::new(serial, profile, role, address, self.now));
        self.touch_link(link);
        Ok(link)
    }

    /// What waiting for a dial amounts to: a hold, if the last one failed.
    pub(super) fn dialling(&self) -> Stall {
        if self.outage.unreachable {
            Stall::Held
        } else {
            Stall::Link
        }
    }

    fn take_spare(&mut self, profile: ProfileId, role: Role) -> Option<LinkId> {
        let spare = &mut self.profiles[profile].spare;
        let link = spare.pop_if(|link| !self.links[*link].is_stalled(self.now))?;
        self.links[link].role = role;
        Some(link)
    }
}
