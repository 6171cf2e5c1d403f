//! Makes the elected node the master, once it has confirmed the role.
//!
//! Workers drop their links when the generation changes, so it changes only for another process: not
//! for a new epoch, and not for another spelling of the same node's address.

use std::time::Instant;

use super::history::OffsetHistory;
use super::input::{MasterClaim, NodeReport, Role};
use super::room::RoomGauge;
use super::{Action, Discovery, Now};
use crate::topology::{Gate, Master, fingerprint};

/// One process's time as the master.
#[derive(Debug)]
pub(super) struct Generation {
    pub master: Master,
    pub epoch: u64,
    pub run_id: Option<String>,
    pub since: f64,
    pub history: OffsetHistory,
}

impl Discovery {
    pub(super) fn elect(&mut self, now: Instant) {
        let changed = self.election.update(&self.sentinels, now);
        let Some(elected) = self.election.elected() else {
            return;
        };
        for view in self.sentinels.views.values_mut() {
            view.end_finished_attempt(elected.claim.epoch, changed, now);
        }
        if let Some(node) = self
            .nodes
            .get_mut(&elected.claim.address)
            .filter(|_| changed)
        {
            node.cadence.hurry(now);
        }
    }

    pub(super) fn confirm(&mut self, now: Now) {
        let Some(elected) = self.election.elected() else {
            return;
        };
        let MasterClaim { epoch, address } = &elected.claim;
        let node = self.nodes.get(address);
        let Some(probe) = node.and_then(|node| node.probe_since(elected.since)) else {
            return;
        };
        // The leader may yet announce the node that is in use.
        let awaited = (self.early.as_ref())
            .is_some_and(|early| early.stands() || self.has_live_attempt(now.instant));
        if !probe.may_be_master() || awaited {
            return;
        }
        let contested =
            self.sentinels.is_voting(&elected.claim) || self.has_live_attempt(now.instant);
        if let Some(generation) = &mut self.generation {
            let in_place = generation.master.address == *address;
            let respelled = probe.run_id.is_some() && probe.run_id == generation.run_id;
            if respelled || (in_place && !probe.is_other_than(generation.run_id.as_ref())) {
                generation.master.address.clone_from(address);
                generation.epoch = *epoch;
                generation.run_id = generation.run_id.take().or_else(|| probe.run_id.clone());
                return;
            }
            if in_place && contested {
                return;
            }
        }
        let (claim, since, probe) = (elected.claim.clone(), elected.since, probe.clone());
        self.early = None;
        self.begin_generation(claim, since, &probe, now);
    }

    /// `probe` was asked for at `chosen` or later.
    pub(super) fn begin_generation(
        &mut self,
        claim: MasterClaim,
        chosen: Instant,
        probe: &NodeReport,
        now: Now,
    ) {
        let MasterClaim { epoch, address } = claim;
        let former = self.generation.take();
        let mut generation = Generation {
            master: Master {
                address: address.clone(),
                generation: former
                    .as_ref()
                    .map_or(1, |former| former.master.generation + 1),
                fingerprint: match &probe.run_id {
                    Some(run_id) => fingerprint(run_id),
                    None => fingerprint(&format!("{address} {epoch}")),
                },
                survived_until: (former.as_ref().zip(probe.lineage.as_ref()))
                    .and_then(|(former, successor)| former.history.survived_until(successor)),
                subscribers_due: None,
            },
            epoch,
            run_id: probe.run_id.clone(),
            since: now.unix,
            history: OffsetHistory::default(),
        };
        generation.sample(probe, chosen);
        match former {
            Some(former) => {
                if former.master.address != address {
                    self.guard_policy.promote();
                }
                self.journal
                    .hand_over(former, &generation, chosen, probe, now.instant);
            }
            None => {
                let text = format!("serving master {address} at epoch {epoch}");
                self.actions.push_back(Action::Inform(text));
            }
        }
        self.fleet.begin(generation.master.generation, now.instant);
        (self.sentinels.views.values_mut()).for_each(|view| view.note_master(&address));
        self.room = RoomGauge::default();
        self.generation = Some(generation);
        // If requests must still be held, `update_gate` begins a new hold for this master.
        self.gate = Gate::Open;
    }
}

impl Generation {
    pub fn sample(&mut self, probe: &NodeReport, asked: Instant) {
        if let Some(lineage) = &probe.lineage
            && probe.role == Role::Master
            && probe.run_id.is_some()
            && probe.run_id == self.run_id
        {
            self.history.record(lineage, asked);
        }
    }
}
