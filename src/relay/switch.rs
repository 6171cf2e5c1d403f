//! Follows the topology: begins a hold, moves to a new master, and releases.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::client::Stall;
use super::fate::Loss;
use super::job::Job;
use super::link::State;
use super::{ClientId, Event, Relay};
use crate::session::Needs;
use crate::topology::{Gate, Master, Pause, Signal, Topology};

/// PUBLISH waits this long after a switch, for other proxies to subscribe again.
const RESUBSCRIBE: Duration = Duration::from_millis(100);
/// No step of a switch waits longer for the slowest client.
const STRAGGLERS: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Generation {
    /// When this master took over from another.
    began: Option<Instant>,
    /// Links up to this serial went to earlier masters.
    pub last_serial_before: u64,
    /// When this master answered the last write that a client was told had succeeded.
    pub acknowledged_at: Option<Instant>,
    /// The account of the switch, until writes flow again.
    pub resuming: Option<Pause>,
    /// Subscribers that are not on the new master yet.
    restoring: BTreeSet<ClientId>,
}

impl Relay {
    pub fn set_topology(&mut self, topology: Arc<Topology>) {
        let former = std::mem::replace(&mut self.topology, topology);
        self.sweeps.active = true;
        let replaced = former
            .master
            .as_ref()
            .filter(|master| master.generation != self.generation_number());
        if let Some(master) = replaced {
            self.switch(master);
        }
        self.update_guard();
        let open = self.topology.gate == Gate::Open;
        if former.gate != self.topology.gate || former.master != self.topology.master {
            self.outage.reached();
            self.recover();
            for link in self.links_where(|_| !open) {
                self.unsend(link);
                self.pace(link);
            }
        }
        self.release_trusted();
        if self.policy.read_only {
            self.follow_replicas();
        }
        self.wake_waiting();
    }

    #[inline]
    pub(super) fn generation_number(&self) -> u64 {
        self.topology
            .master
            .as_ref()
            .map_or(0, |master| master.generation)
    }

    /// Whether the replicas may still be moving to this master.
    pub(super) fn is_generation_young(&self) -> bool {
        self.generation
            .began
            .is_some_and(|began| !self.has_passed(began, self.topology.hold_timeout))
    }

    /// Holds what may publish until subscribers have had time to follow the switch.
    #[inline]
    pub(super) fn await_subscribers(&mut self, job: &Job) -> Result<(), Stall> {
        let Some(began) = self.generation.began else {
            return Ok(());
        };
        let until = began
            + if self.generation.restoring.is_empty() {
                RESUBSCRIBE
            } else {
                STRAGGLERS
            };
        let publishes = || {
            job.needs.publishes || job.command.name() == "fcall" || self.common.scripts().publishes
        };
        if self.now < until && publishes() {
            self.wait_until(Some(until))
        } else {
            Ok(())
        }
    }

    pub(super) fn note_restored(&mut self, id: ClientId) {
        if self.generation.restoring.remove(&id) && self.generation.restoring.is_empty() {
            self.wake_waiting();
        }
    }

    /// Tells discovery about a switch, once the requests that it held have been sent.
    #[inline]
    pub(super) fn report_resumed(&mut self) {
        let (Some(_), Some(began)) = (&self.generation.resuming, self.generation.began) else {
            return;
        };
        let mut waiting = self.waiting.iter().filter_map(|&id| self.clients.get(id));
        let dialling = waiting.any(|client| client.stall == Stall::Link);
        let flowing = self.topology.gate == Gate::Open && !self.outage.unreachable;
        if flowing && (!dialling || self.has_passed(began, STRAGGLERS)) {
            self.report();
        }
    }

    fn report(&mut self) {
        if let Some(pause) = self.generation.resuming.take() {
            let cost = std::mem::take(&mut self.outage.cost);
            self.outage.stalled_since = None;
            self.emit(Event::Signal(Signal::Resumed(Pause {
                resumed_at: self.now,
                cost,
                ..pause
            })));
        }
    }

    fn switch(&mut self, former: &Master) {
        self.report();
        let master = self
            .topology
            .master
            .as_ref()
            .filter(|master| master.generation == former.generation + 1);
        let survived_until = master.and_then(|master| master.survived_until);
        for id in self.clients_where(|client| !client.kept.is_empty()) {
            self.release_kept(id, |kept| Some(kept.answered_at) <= survived_until);
            self.doubt_kept(id, |_| true);
        }
        let acknowledged_at = self.generation.acknowledged_at.take();
        for link in self.links_where(|_| true) {
            if self.link_profile(link).replica.is_some() {
                continue;
            }
            let Some(reader) = self.links[link].streams_to() else {
                self.lose_link(link, Loss::Switched);
                continue;
            };
            // Cutting a reply short would cost its client the connection.
            self.unlist(link);
            self.recall(link, Loss::Switched, |entry, _| {
                entry.client() != Some(reader)
            });
            if !self.links[link].is_closed() {
                self.links[link].state = State::Finishing(self.now + STRAGGLERS);
            }
        }
        let proven = acknowledged_at <= survived_until;
        for (_, client) in &mut self.clients {
            client.unvouched |= client.unwaited && !proven;
            client.refused = false;
        }
        self.outage.failing = false;
        self.outage.reached();
        self.generation = Generation {
            began: Some(self.now),
            last_serial_before: self.serial,
            acknowledged_at: None,
            restoring: self
                .clients_where(|client| client.session().is_subscribed())
                .into_iter()
                .collect(),
            resuming: (!self.policy.read_only).then(|| Pause {
                generation: self.generation_number(),
                stalled_since: self.outage.stalled_since,
                resumed_at: self.now,
                last_acknowledged: acknowledged_at,
                cost: self.outage.cost,
            }),
        };
        self.scripts.stale = true;
        self.load_scripts_early();
    }

    /// Starts on the scripts before any request needs them.
    fn load_scripts_early(&mut self) {
        if self.master_allows(Needs::default()) {
            // Whoever needs them asks again.
            let _ = self.await_scripts();
        }
    }
}
