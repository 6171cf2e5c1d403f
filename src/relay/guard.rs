//! The split-brain guard: while it is armed, a write is acknowledged once the replicas have it.
//!
//! One WAIT follows each batch of writes on a link, and the next batch is written only after its
//! reply. So the requests behind a WAIT that fails were never sent, and can still be held.

use std::time::{Duration, Instant};

use super::client::Stall;
use super::entry::Kind;
use super::fate::Loss;
use super::job::Job;
use super::link::{Link, Role, STALLED};
use super::wait::FENCE;
use super::{ClientId, Event, LinkId, Relay};
use crate::resp::{reply, write};
use crate::session::Needs;

/// How long the replicas get. The proxy's own clock allows a little more, for a silent master.
const TIMEOUT_MS: &str = "1000";
pub(super) const PATIENCE: Duration = Duration::from_millis(1200);
/// Returns at once, and needs the same right as any WAIT.
const NO_WAIT: [&str; 3] = ["WAIT", "0", "0"];
const UNGUARDED: &[u8] =
    b"-NOPERM Masterline needs this user to have the right to WAIT, because the \
    route's durability is replicated; this write did not run\r\n";

#[derive(Debug, Default)]
pub(super) struct Guarding {
    pub armed_at: Option<Instant>,
    /// The replicas are not confirming, so writes are held.
    pub stuck: bool,
    told_of_refusal: bool,
}

impl Guarding {
    pub fn new(armed_at: Option<Instant>) -> Self {
        Self {
            armed_at,
            ..Self::default()
        }
    }
}

impl Relay {
    #[inline]
    pub(super) fn is_guarded(&self, link: LinkId) -> bool {
        self.guard.armed_at.is_some() && !self.links[link].cannot_wait
    }

    /// Follows a change of the topology's guard.
    pub(super) fn update_guard(&mut self) {
        let armed = self.topology.guard.is_some() && !self.policy.read_only;
        if armed == self.guard.armed_at.is_some() {
            return;
        }
        self.guard.armed_at = armed.then_some(self.now);
        if !armed {
            for link in self.links_where(|link| link.role == Role::Probe) {
                self.lose_link(link, Loss::Dropped);
            }
            return self.check_stuck();
        }
        for id in self.clients_where(|client| !client.kept.is_empty()) {
            let serial = self.clients[id].kept[0].link;
            if let Some(link) = self.links_where(|link| link.serial == serial).pop() {
                self.await_replicas(id, link);
                self.pace(link);
            }
        }
    }

    /// Has the link's next WAIT release this client's kept replies.
    pub(super) fn await_replicas(&mut self, id: ClientId, link: LinkId) {
        if self.clients[id].kept.last().is_some_and(|kept| kept.pop) {
            // A pop that was served after blocking leaves its connection's offset behind it.
            self.ask(link, Kind::Ignored, &write::request(&FENCE));
        }
        let state = &mut self.links[link];
        if state.unconfirmed.last() != Some(&id) {
            state.unconfirmed.push(id);
        }
        if state.barrier.is_none() {
            state.unsealed = true;
            self.touch_link(link);
        }
    }

    /// Has a kept pop whose link is gone confirmed on another.
    pub(super) fn reconfirm_pop(&mut self, id: ClientId) {
        let client = &self.clients[id];
        let Some(serial) = client
            .kept
            .last()
            .filter(|kept| kept.pop)
            .map(|kept| kept.link)
        else {
            return;
        };
        let orphaned = self.guard.armed_at.is_some()
            && self.links_where(|link| link.serial == serial).is_empty();
        if orphaned
            && self.master_allows(Needs::default())
            && let Ok(link) = self.own_link(id, client.profile)
            && self.links[link].barrier.is_none()
            && let Some(kept) = self.clients[id].kept.last_mut()
        {
            kept.link = self.links[link].serial;
            self.await_replicas(id, link);
        }
    }

    /// Ends a batch of writes with a WAIT, just before it is written.
    #[inline]
    pub(super) fn seal(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        if link.unsealed && link.barrier.is_none() {
            link.unsealed = false;
            let usable = !(link.is_closed() || link.tunnel || link.hang_up);
            if let Some(guard) = self
                .topology
                .guard
                .filter(|_| usable && self.is_guarded(id))
            {
                if self.links[id].owner().is_some() {
                    // Up to Redis 7.0 any command lifts the offset, also for a user who may not publish.
                    self.ask(id, Kind::Ignored, &write::request(&NO_WAIT));
                }
                self.links[id].asked_replicas = guard.replicas;
                let replicas = guard.replicas.to_string();
                self.ask(
                    id,
                    Kind::Confirm,
                    &write::request(&["WAIT", &replicas, TIMEOUT_MS]),
                );
            }
        }
    }

    pub(super) fn on_confirm(&mut self, id: LinkId, answer: &[u8]) {
        self.links[id].barrier = None;
        self.touch_link(id);
        let Some(guard) = self.topology.guard else {
            return self.links[id].unconfirmed.clear();
        };
        let refused = is_wait_refused(answer);
        if refused {
            self.on_may_wait(id, answer);
        }
        let count = reply::integer(answer).unwrap_or(0);
        let confirmed = count >= guard.replicas.into();
        if confirmed || (refused && !guard.strict && !self.is_late()) {
            let (serial, mut clients) = (
                self.links[id].serial,
                std::mem::take(&mut self.links[id].unconfirmed),
            );
            for client in clients.drain(..) {
                self.release_kept(client, |kept| kept.link == serial);
            }
            self.links[id].unconfirmed = clients;
            if self.links[id].role == Role::Probe {
                self.lose_link(id, Loss::Dropped);
            } else if self.guard.stuck {
                self.check_stuck();
            }
        } else if refused {
            self.unsend(id);
            if guard.strict {
                self.doubt_unconfirmed(id);
            }
        } else if count >= self.links[id].asked_replicas.into() {
            // A replica has joined since, and must have the writes too.
            self.links[id].unsealed |= !self.links[id].unconfirmed.is_empty();
        } else if !self.links[id].unconfirmed.is_empty() {
            // This link's offset is the one that the replicas must reach, so it becomes the probe.
            self.unlist(id);
            self.disown(id, Loss::Dropped, true);
            self.links[id].role = Role::Probe;
            self.doubt_unconfirmed(id);
            self.check_stuck();
        }
    }

    /// Declares in doubt the writes that this link's WAIT can no longer confirm.
    pub(super) fn doubt_unconfirmed(&mut self, id: LinkId) {
        if self.guard.armed_at.is_none() {
            return;
        }
        let serial = self.links[id].serial;
        for client in self.links[id].unconfirmed.clone() {
            self.doubt_kept(client, |kept| kept.link == serial && !kept.pop);
        }
    }

    /// Holds writes while any WAIT is overdue or has failed.
    pub(super) fn check_stuck(&mut self) {
        let overdue = |link: &Link| {
            let waiting = link
                .entries
                .front()
                .is_some_and(|entry| entry.kind == Kind::Confirm);
            waiting
                && link.paused_at.is_none()
                && !link.unconfirmed.is_empty()
                && self.has_passed(link.active_at, STALLED)
        };
        let stuck = self.links_where(|link| link.role == Role::Probe || overdue(link));
        let was_stuck = std::mem::replace(
            &mut self.guard.stuck,
            self.guard.armed_at.is_some() && !stuck.is_empty(),
        );
        for id in stuck {
            self.unsend(id);
            if self.links[id].role == Role::Probe
                && self.links[id].barrier.is_none()
                && self.has_passed(self.links[id].used_at, STALLED)
            {
                (self.links[id].unsealed, self.links[id].used_at) = (true, self.now);
                self.touch_link(id);
            }
        }
        if was_stuck && !self.guard.stuck {
            self.recover();
            self.wake_waiting();
        }
    }

    /// Where no write may go unconfirmed, finds out before the first whether WAIT is allowed.
    pub(super) fn check_wait(&mut self, id: LinkId) {
        let strict = self.topology.guard.is_some_and(|guard| guard.strict);
        if (strict || self.links[id].cannot_wait) && self.guard.armed_at.is_some() {
            self.ask(id, Kind::MayWait, &write::request(&NO_WAIT));
        }
    }

    pub(super) fn on_may_wait(&mut self, id: LinkId, answer: &[u8]) {
        self.links[id].cannot_wait = is_wait_refused(answer);
        if self.links[id].cannot_wait {
            self.stats.waits_refused += 1;
            if !std::mem::replace(&mut self.guard.told_of_refusal, true) {
                self.emit(Event::WaitRefused);
            }
        }
    }

    /// Refuses a write that could not be confirmed. Returns whether it did.
    #[inline]
    pub(super) fn refuse_unguarded(
        &mut self,
        id: ClientId,
        link: LinkId,
        job: &Job,
    ) -> Result<bool, Stall> {
        let refused = self.links[link].cannot_wait
            && job.needs.writes
            && !job.urgent
            && self.topology.guard.is_some_and(|guard| guard.strict);
        if refused {
            self.fail(id, job, UNGUARDED)?;
            // Every write behind it is refused for the same reason, and is told so.
            self.clients[id].poisoned = 0;
        }
        Ok(refused)
    }
}

fn is_wait_refused(answer: &[u8]) -> bool {
    reply::error_code(answer) == Some(b"NOPERM") || answer.starts_with(b"-ERR unknown command")
}
