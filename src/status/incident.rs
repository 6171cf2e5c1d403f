//! The record of one finished failover, abort, outage or restart.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{EnumIter, IntoStaticStr};

use crate::topology::Cost;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Incident {
    /// Counts this route's incidents from one.
    pub number: u64,
    pub kind: Kind,
    /// When the pause began.
    pub started: f64,
    /// From the start of the hold, or from the oldest request that the master left unanswered if
    /// that is earlier, until writes flowed again.
    pub duration_seconds: f64,
    /// The master before and after. They are equal unless the kind is a failover.
    pub from: String,
    pub to: String,
    /// Sentinel's config-epoch afterwards.
    pub epoch: u64,
    /// The phases whose both ends were observed, in order. Only failovers have any.
    pub phases: Vec<PhaseTime>,
    pub events: Vec<Event>,
    /// Summed over the workers. Present when another process became the master.
    pub cost: Option<Cost>,
    /// Present when another process became the master.
    pub verdict: Option<Verdict>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumIter, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    /// A failover away from a master that Sentinel had not found down.
    Planned,
    Unplanned,
    /// A failover began, and ended or got stuck without a new master.
    Aborted,
    /// The master was unusable for a time, and came back.
    Outage,
    /// The master restarted without a failover.
    Restart,
    /// The master restarted without a failover and without any keys.
    EmptyRestart,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumIter, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Phase {
    /// From the start of the pause to the first `+sdown`.
    Detection,
    /// To the first `+odown`.
    Agreement,
    /// To `+elected-leader`; in a planned failover, from `+try-failover`.
    Election,
    /// To `+promoted-slave`.
    Promotion,
    /// To the first `+switch-master`, or the first poll that shows the switch.
    Announcement,
    /// Until writes flow again.
    Swap,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PhaseTime {
    pub phase: Phase,
    /// Since the incident started. Negative for what came before the pause.
    pub offset_seconds: f64,
    pub duration_seconds: f64,
}

/// One of Sentinel's events, at the time when this proxy heard it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    /// Since the incident started. Negative for what came before the pause.
    pub offset_seconds: f64,
    pub sentinel: String,
    /// Such as `+switch-master`.
    pub name: String,
    pub detail: String,
}

/// What became of the writes that this proxy acknowledged, as far as offsets prove it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub enum Verdict {
    Lossless,
    /// Bytes of the replication stream, which also carries other clients' writes.
    AtMost {
        bytes: u64,
    },
    Unknown,
}

impl Kind {
    pub fn is_failover(self) -> bool {
        matches!(self, Self::Planned | Self::Unplanned)
    }
}

/// The summary for the log.
impl fmt::Display for Incident {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.kind, self.from)?;
        if self.kind.is_failover() {
            write!(f, " to {} at epoch {}", self.to, self.epoch)?;
        }
        write!(f, "; paused {:.3} s", self.duration_seconds)?;
        if let Some(cost) = self.cost {
            write!(f, "; {cost}")?;
        }
        match self.verdict {
            Some(verdict) => write!(f, "; verdict: {verdict}"),
            None => Ok(()),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Planned => "planned failover",
            Self::Unplanned => "unplanned failover",
            Self::Aborted => "failover aborted",
            Self::Outage => "outage without a failover",
            Self::Restart => "master restarted",
            Self::EmptyRestart => "master restarted empty",
        })
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lossless => f.write_str("no acknowledged write lost"),
            Self::AtMost { bytes } => write!(f, "at most {bytes} bytes lost"),
            Self::Unknown => f.write_str("unknown"),
        }
    }
}
