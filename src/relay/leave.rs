//! Ends a client that has sent its last request, or whose listener is draining.

use std::time::Duration;

use super::client::Stall;
use super::entry::{Entry, Kind};
use super::{ClientId, Relay};
use crate::command::Class;
use crate::session::Watch;
use crate::stats::CloseReason;

/// How long a draining listener waits for a new client's first request.
const FIRST_REQUEST: Duration = Duration::from_secs(1);

impl Relay {
    /// While draining, takes no request after those received, unless a transaction is open.
    pub(super) fn stop_taking(&mut self, id: ClientId) {
        let Some(since) = self.draining else { return };
        let client = &self.clients[id];
        if self.owes_login(id) && client.inbox.is_empty() && !self.has_passed(since, FIRST_REQUEST)
        {
            self.enlist(id);
            return self.set_alarm(since + FIRST_REQUEST);
        }
        let half_sent = client.stall == Stall::Input && !client.inbox.is_empty();
        let session = client.session();
        let opening = client.solo.is_some() && client.patience.is_none();
        if !half_sent && !opening && session.transaction.is_none() && session.watch == Watch::None {
            self.clients[id].ended = true;
        }
    }

    /// Closes a client that sends no more once it is answered, and lets Redis end its blocking.
    pub(super) fn wind_down(&mut self, id: ClientId) {
        let client = &self.clients[id];
        if let Some(own) = client.own {
            let link = &mut self.links[own];
            // A module's command may block, or be a write that the guard must confirm.
            let unguarded = self.guard.armed_at.is_none();
            let blocks = |entry: &Entry| match entry.kind {
                Kind::Solo if client.patience.is_some() => true,
                _ => {
                    unguarded
                        && client.hung_up
                        && entry.is_request()
                        && entry.command.class() == Class::Unknown
                }
            };
            let waits = link.entries.back().is_some_and(blocks);
            let left = client.hung_up || self.draining.is_some();
            if link.tunnel && !left {
                return;
            }
            if waits || (link.tunnel && client.stall == Stall::Input) {
                if !std::mem::replace(&mut link.hang_up, true) {
                    self.touch_link(own);
                }
                return;
            }
        }
        if client.stall == Stall::Input && client.is_settled() && client.retraction.is_none() {
            let reason = if client.hung_up {
                CloseReason::Left
            } else {
                CloseReason::Drain
            };
            self.close(id, reason);
        }
    }
}
