//! What a sweep does with each link: probes it, finds a way around it, or closes it.

use std::time::Duration;

use super::fate::Loss;
use super::link::{Role, State};
use super::{ClientId, LinkId, Relay};
use crate::topology::Gate;

/// An idle link is probed this often, so that a dead one is found before a write is put on it.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// A link that nobody needs is closed after this.
const LINGER: Duration = Duration::from_secs(5);
const HANDSHAKE: Duration = Duration::from_secs(5);
/// How long past its deadline a blocked command waits for a master that is being replaced.
const OVERDUE: Duration = Duration::from_millis(250);

impl Relay {
    pub(super) fn sweep_link(&mut self, id: LinkId, slow: bool) {
        let link = &self.links[id];
        match link.role {
            _ if link.is_closed() => return,
            Role::Own(_) | Role::Spare => self.stats.gauges.private_links += 1,
            _ => self.stats.gauges.shared_links += 1,
        }
        let owes = !link.entries.is_empty();
        self.sweeps.unsettled |= !link.is_ready() || (owes && link.owner().is_none());
        match (&link.state, link.role) {
            (State::Greeting, _) if owes && self.has_passed(link.active_at, HANDSHAKE) => {
                self.lose_link(id, Loss::Broken)
            }
            (State::Finishing(deadline), _) if self.now >= *deadline => {
                self.lose_link(id, Loss::Switched)
            }
            (State::Ready, Role::Probe) => {}
            (State::Ready, _)
                if link.owes_only_probes() && self.has_passed(link.active_at, HANDSHAKE) =>
            {
                self.lose_link(id, Loss::Broken)
            }
            (State::Ready, Role::Shared) if owes && link.is_stalled(self.now) => {
                self.seek_way_around(id)
            }
            (State::Ready, Role::Shared) if link.cannot_wait && slow => self.check_wait(id),
            (State::Ready, Role::Own(owner)) if owes => self.end_overdue(owner, id),
            (State::Ready, _) if !owes => self.sweep_idle(id),
            _ => {}
        }
    }

    /// Has another link show that the node is answering, upon which stuck reads are moved.
    fn seek_way_around(&mut self, id: LinkId) {
        if self.topology.gate != Gate::Open || self.movable(id).is_empty() {
            return;
        }
        if let Ok(other) = self.shared_link(self.links[id].profile)
            && !self.links[other].is_stalled(self.now)
        {
            self.probe(other);
        }
    }

    /// Answers a blocked command whose deadline has passed on a master that no longer answers.
    fn end_overdue(&mut self, owner: ClientId, id: LinkId) {
        let deadline = self.clients[owner]
            .patience
            .as_ref()
            .and_then(|patience| patience.deadline);
        let (Some(deadline), Some(_)) = (deadline, self.clients[owner].solo) else {
            return;
        };
        // A master that has only stalled could still serve the pop, and the element would be lost.
        if self.topology.gate == Gate::Open
            || self.links[id].frame.is_some()
            || !self.clients[owner].kept.is_empty()
        {
            return;
        }
        self.sweeps.unsettled = true;
        if self.has_passed(deadline, OVERDUE) {
            self.lose_link(id, Loss::Dropped);
            self.answer_head(owner, |relay, job| relay.timed_out(owner, job.command));
        }
    }

    fn sweep_idle(&mut self, id: LinkId) {
        let link = &self.links[id];
        let group = &self.profiles[link.profile];
        let (needed, may_probe) = match link.owner().map(|owner| self.clients[owner].session()) {
            Some(session) => {
                let particular = session.is_listening()
                    || session.transaction.is_some()
                    || session.caching.is_some();
                (
                    true,
                    !(particular || link.tunnel || link.hang_up || link.paused_at.is_some()),
                )
            }
            None => (group.clients > 0 && group.shared.first() == Some(&id), true),
        };
        if !needed && self.has_passed(link.used_at, LINGER) {
            self.lose_link(id, Loss::Dropped);
        } else if may_probe && self.has_passed(link.active_at, KEEP_ALIVE) {
            self.probe(id);
        }
    }
}
