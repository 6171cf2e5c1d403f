//! Stops reading a link whose client is not reading, without making others wait for long.

use super::route::BULK;
use super::{ClientId, LinkId, Relay};
use crate::topology::Gate;

impl Relay {
    /// Decides whether a link is read on.
    #[inline]
    pub(super) fn pace(&mut self, id: LinkId) {
        let link = &self.links[id];
        let reader = link.owner().or_else(|| link.entries.front()?.client());
        let pause =
            reader.is_some_and(|reader| self.clients[reader].jammed && self.is_full(reader, id));
        let link = &mut self.links[id];
        if pause != link.paused_at.is_some() {
            link.paused_at = pause.then_some(self.now);
            (link.resumed_at, link.active_at) = (Some(self.now), self.now);
            self.touch_link(id);
        }
    }

    /// A client has read, or gone.
    pub(super) fn resume_links_of(&mut self, id: ClientId) {
        let client = &mut self.clients[id];
        client.reads_on &= client.jammed;
        let busy = (client.outstanding > 0).then_some(client.link);
        for link in client.own.into_iter().chain(busy) {
            if self.links[link].paused_at.is_some() {
                self.clients[id].reads_on = true;
                self.pace(link);
            }
        }
    }

    fn is_full(&mut self, id: ClientId, link: LinkId) -> bool {
        let (client, state) = (&self.clients[id], &self.links[link]);
        let (backlog, limit) = (client.sendable(), self.policy.limits.client_backlog);
        if client.closed || backlog < BULK.min(limit) {
            return false;
        }
        if !state.unconfirmed.is_empty() && backlog < limit {
            // The guard's WAIT is at most one batch away, and everybody's writes depend on it.
            return false;
        }
        if state.owner().is_none() {
            let alone = state
                .entries
                .iter()
                .all(|entry| entry.client().is_none_or(|other| other == id));
            if !(alone && client.own.is_none() && state.is_ready() && state.unconfirmed.is_empty())
            {
                // Others wait behind it. One that reads, however slowly, is not made to lose its reply.
                return backlog >= limit && !client.reads_on;
            }
            self.adopt(link, id);
        }
        // What is left on the master at a switch is lost, so a hold takes in all that it may.
        self.topology.gate == Gate::Open || backlog >= limit / 2
    }
}
