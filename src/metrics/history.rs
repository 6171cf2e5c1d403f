//! Totals over all of a route's incidents, of which its status keeps only the latest.
//!
//! Each incident counts once, however often it is shown.

use strum::IntoEnumIterator;

use super::exposition::Scope;
use super::histogram::Histogram;
use crate::status::{Incident, Kind, Phase, Verdict};

/// Finest where failovers land: about a second when planned, and just above the usual settings of
/// `down-after-milliseconds` when not.
const PAUSE_BOUNDS: &[f64] = &[
    0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0, 5.0, 7.5, 10.0, 15.0,
    30.0, 40.0, 60.0, 120.0, 300.0, 600.0,
];
const PHASE_BOUNDS: &[f64] = &[0.001, 0.01, 0.1, 0.5, 2.0, 10.0, 60.0, 300.0];

pub struct History {
    /// The number of the last incident that was counted.
    counted: u64,
    tallies: Vec<Tally>,
    lossless: u64,
    at_most: u64,
    unknown: u64,
    bytes_at_risk: u64,
    last_failover: Option<Incident>,
}

struct Tally {
    kind: Kind,
    pauses: Histogram,
    phases: Vec<(Phase, Histogram)>,
}

impl History {
    pub fn new() -> Self {
        Self {
            counted: 0,
            tallies: Kind::iter().map(Tally::new).collect(),
            lossless: 0,
            at_most: 0,
            unknown: 0,
            bytes_at_risk: 0,
            last_failover: None,
        }
    }

    pub fn catch_up(&mut self, incidents: &[Incident]) {
        for incident in incidents {
            if incident.number > self.counted {
                self.count(incident);
            }
        }
    }

    pub fn export(&self, out: &mut Scope) {
        for tally in &self.tallies {
            tally.export(&mut out.with("kind", tally.kind.into()));
        }
        for (verdict, count) in [
            ("lossless", self.lossless),
            ("at_most", self.at_most),
            ("unknown", self.unknown),
        ] {
            out.with("verdict", verdict).counter(
                "loss_verdicts_total",
                "Changes of the master process, by what offsets prove about acknowledged writes.",
                count,
            );
        }
        out.counter(
            "loss_bound_bytes_total",
            "Sum of the verdicts' upper bounds on lost replication data.",
            self.bytes_at_risk,
        );
        self.export_last_failover(out);
    }

    fn count(&mut self, incident: &Incident) {
        self.counted = incident.number;
        self.tallies[incident.kind as usize].count(incident);
        match incident.verdict {
            Some(Verdict::Lossless) => self.lossless += 1,
            Some(Verdict::AtMost { bytes }) => {
                self.at_most += 1;
                self.bytes_at_risk = self.bytes_at_risk.saturating_add(bytes);
            }
            Some(Verdict::Unknown) => self.unknown += 1,
            None => {}
        }
        if incident.kind.is_failover() {
            self.last_failover = Some(incident.clone());
        }
    }

    fn export_last_failover(&self, out: &mut Scope) {
        let last = self.last_failover.as_ref();
        out.gauge(
            "last_failover_timestamp_seconds",
            "When the last failover's pause began; 0 before the first.",
            last.map_or(0.0, |last| last.started),
        );
        out.gauge(
            "last_failover_duration_seconds",
            "The last failover's pause; 0 before the first.",
            last.map_or(0.0, |last| last.duration_seconds),
        );
        for time in last.iter().flat_map(|last| &last.phases) {
            out.with("phase", time.phase.into()).gauge(
                "last_failover_phase_duration_seconds",
                "The phases of the last failover that were observed.",
                time.duration_seconds,
            );
        }
    }
}

impl Tally {
    fn new(kind: Kind) -> Self {
        let phases = Phase::iter().filter(|_| kind.is_failover());
        Self {
            kind,
            pauses: Histogram::new(PAUSE_BOUNDS),
            phases: (phases.map(|phase| (phase, Histogram::new(PHASE_BOUNDS)))).collect(),
        }
    }

    fn count(&mut self, incident: &Incident) {
        self.pauses.observe(incident.duration_seconds);
        for time in &incident.phases {
            if let Some((_, durations)) = self.phases.get_mut(time.phase as usize) {
                durations.observe(time.duration_seconds);
            }
        }
    }

    fn export(&self, out: &mut Scope) {
        if !self.kind.is_failover() {
            out.counter(
                "interruptions_total",
                "Pauses that ended without a switch of master.",
                self.pauses.count(),
            );
            out.counter(
                "interruption_seconds_total",
                "Total length of the pauses that ended without a switch of master.",
                self.pauses.sum(),
            );
            return;
        }
        out.counter(
            "failovers_total",
            "Switches to another master.",
            self.pauses.count(),
        );
        out.histogram(
            "failover_duration_seconds",
            "The pause that clients felt, from the hold or the oldest unanswered request until writes flowed again.",
            &self.pauses,
        );
        for (phase, durations) in &self.phases {
            out.with("phase", phase.into()).histogram(
                "failover_phase_duration_seconds",
                "The phases of failovers, where both ends were observed.",
                durations,
            );
        }
    }
}
