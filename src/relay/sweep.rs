//! What is done by the clock: deadlines, and the limits on totals.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::client::{Client, Stall};
use super::{ClientId, Relay};
use crate::session::Needs;
use crate::stats::CloseReason;

const BUSY_PERIOD: Duration = Duration::from_millis(100);
const IDLE_PERIOD: Duration = Duration::from_secs(1);
/// Deadlines closer together than this are served at once.
const GRAIN: Duration = Duration::from_millis(2);
/// A client past its backlog limit is closed once it has read nothing for this long.
const STUCK: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub(super) struct Sweeps {
    /// Something has happened since the last sweep.
    pub active: bool,
    pub stats_due: bool,
    /// The last sweep left something that needs another soon.
    pub unsettled: bool,
    swept_at: Instant,
    trimmed_at: Instant,
    /// When the waiting clients must be looked at again.
    wake_at: Option<Instant>,
    /// Clients that hold bytes.
    watched: Vec<ClientId>,
}

impl Sweeps {
    pub fn new(now: Instant) -> Self {
        Self {
            active: false,
            stats_due: false,
            unsettled: false,
            swept_at: now,
            trimmed_at: now,
            wake_at: None,
            watched: Vec::new(),
        }
    }

    #[inline]
    fn due(&self) -> Instant {
        self.swept_at
            + if self.active || self.unsettled {
                BUSY_PERIOD
            } else {
                IDLE_PERIOD
            }
    }
}

impl Relay {
    /// When [`Relay::advance`] must be called if nothing else happens.
    #[inline]
    pub fn alarm(&self) -> Instant {
        let due = self.sweeps.due();
        self.sweeps.wake_at.map_or(due, |wake_at| wake_at.min(due))
    }

    /// Has the waiting clients looked at again no later than about this time.
    pub(super) fn set_alarm(&mut self, time: Instant) {
        let time = time.max(self.now + GRAIN);
        self.sweeps.wake_at = Some(
            self.sweeps
                .wake_at
                .map_or(time, |earlier| earlier.min(time)),
        );
    }

    #[inline]
    pub(super) fn watch(&mut self, id: ClientId) {
        if !std::mem::replace(&mut self.clients[id].watched, true) {
            self.sweeps.watched.push(id);
        }
    }

    /// Looks only at the clients that hold bytes.
    pub(super) fn watched_where(&self, chosen: impl Fn(&Client) -> bool) -> Vec<ClientId> {
        let watched = self.sweeps.watched.iter().copied();
        watched
            .filter(|&id| self.clients.get(id).is_some_and(&chosen))
            .collect()
    }

    pub(super) fn sweep(&mut self) {
        if self
            .sweeps
            .wake_at
            .take_if(|time| *time <= self.now)
            .is_some()
        {
            self.wake_waiting();
        }
        if self.now < self.sweeps.due() {
            return;
        }
        let (gauges, cost) = (self.stats.gauges, self.stats.cost);
        let active = std::mem::take(&mut self.sweeps.active);
        (self.sweeps.swept_at, self.sweeps.unsettled) = (self.now, false);
        let slow = self.has_passed(self.sweeps.trimmed_at, IDLE_PERIOD);
        self.sweep_clients();
        (
            self.stats.gauges.shared_links,
            self.stats.gauges.private_links,
        ) = (0, 0);
        for link in self.links_where(|_| true) {
            self.sweep_link(link, slow);
        }
        if self.guard.armed_at.is_some() {
            self.check_stuck();
        }
        self.stats.gauges.guard_stuck = usize::from(self.guard.stuck);
        if self.outage.unreachable && self.master_allows(Needs::default()) {
            self.look_for_master();
        }
        self.pardon_replicas();
        if slow {
            self.sweeps.trimmed_at = self.now;
            self.pool.trim();
            self.bundled = Vec::new();
            self.profiles
                .collect(self.links.iter().map(|(_, link)| link.profile));
            self.clients.shrink_to_fit();
            self.links.shrink_to_fit();
        }
        self.sweeps.unsettled |=
            self.outage.unreachable || self.guard.stuck || !self.sweeps.watched.is_empty();
        self.sweeps.stats_due |=
            active || gauges != self.stats.gauges || cost != Default::default();
    }

    /// Keeps trying while requests fail at once, so that the first after the outage succeeds.
    fn look_for_master(&mut self) {
        match self.door.link {
            // An open link says nothing about whether a new one can be opened.
            Some(door) if self.links[door].is_ready() && self.links[door].entries.is_empty() => {
                if self.outage.failing {
                    self.probe(door);
                }
            }
            _ => drop(self.door_link(None)),
        }
    }

    fn sweep_clients(&mut self) {
        let (mut held, mut backlog, mut held_clients) = (0, 0, 0);
        let mut watched = std::mem::take(&mut self.sweeps.watched);
        watched.sort_unstable();
        watched.dedup();
        for id in watched {
            let Some(client) = self.clients.get_mut(id) else {
                continue;
            };
            client.watched = false;
            let stuck = client.jammed
                && client
                    .progress_at
                    .is_some_and(|time| self.now >= time + STUCK);
            if stuck && client.sendable() >= self.policy.limits.client_backlog {
                self.evict(id, CloseReason::BacklogLimit);
            }
            if !self.clients[id].kept.is_empty() {
                self.expire_kept(id);
            }
            if self.clients[id].owes_flush {
                self.flush_cache(id);
            }
            let client = &self.clients[id];
            let unanswered = self.held_bytes(client);
            (held, backlog) = (held + unanswered, backlog + client.outbox.len());
            held_clients += usize::from(client.stall == Stall::Held);
            let blocked = client.solo == Some(client.inbox.len()) && client.inbox.len() < 4096;
            if (unanswered > 0 && !blocked) || !client.outbox.is_empty() {
                self.watch(id);
            }
        }
        let gauges = &mut self.stats.gauges;
        gauges.held_clients = held_clients;
        let all_held = publish(&self.common.held_bytes, &mut gauges.held_bytes, held);
        let all_backlog = publish(
            &self.common.backlog_bytes,
            &mut gauges.backlog_bytes,
            backlog,
        );
        let limits = self.policy.limits;
        for id in self.largest(all_held, held, limits.held, |client| {
            self.held_bytes(client)
        }) {
            self.refuse_held(id);
        }
        for id in self.largest(all_backlog, backlog, limits.total_backlog, |client| {
            client.outbox.len()
        }) {
            self.evict(id, CloseReason::BacklogLimit);
        }
    }

    /// The requests that are kept in memory for a client, beyond its window on a shared link.
    fn held_bytes(&self, client: &Client) -> usize {
        let on_own = client.own.is_some() && client.solo.is_none();
        client.inbox.len() + if on_own { client.outstanding_bytes } else { 0 }
    }

    /// The clients to close, largest first, so that this worker is within its share of a total.
    fn largest(
        &self,
        total: usize,
        own: usize,
        limit: usize,
        size: impl Fn(&Client) -> usize,
    ) -> Vec<ClientId> {
        let mut excess = total
            .saturating_sub(limit)
            .min(own.saturating_sub(limit / self.common.workers));
        let mut clients = if excess > 0 {
            self.sweeps.watched.clone()
        } else {
            Vec::new()
        };
        clients.sort_by_key(|&id| std::cmp::Reverse(size(&self.clients[id])));
        clients.retain(|&id| {
            let needed = excess > 0;
            excess = excess.saturating_sub(size(&self.clients[id]));
            needed
        });
        clients
    }
}

/// Moves this worker's part of a total to `now`, and returns the total.
fn publish(total: &AtomicUsize, part: &mut usize, now: usize) -> usize {
    let change = now.wrapping_sub(std::mem::replace(part, now));
    total.fetch_add(change, Relaxed).wrapping_add(change)
}
