//! What one route knows about its deployment, for metrics, the page and `masterline status`.
//!
//! These are plain records. Durations are in seconds and times in seconds since 1970, so that the
//! JSON form needs no decoding. Every string may come from the network and must stay text.

use serde::{Deserialize, Serialize};

mod incident;

pub use incident::{Event, Incident, Kind, Phase, PhaseTime, Verdict};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RouteStatus {
    /// The master's name. Absent while none is configured and no sentinel has answered.
    pub name: Option<String>,
    pub state: State,
    /// Why the state is not `Serving`, in a sentence.
    pub reason: Option<String>,
    /// The last node that Sentinel elected and that confirmed the role.
    pub master: Option<Master>,
    pub quorum: Option<u32>,
    pub down_after_seconds: Option<f64>,
    pub hold_timeout_seconds: f64,
    /// For how long, in all, writes have been held.
    pub held_seconds: f64,
    /// How many proxies use the master, this one included. Absent if they cannot be counted.
    pub proxies: Option<u32>,
    pub sentinels: Vec<Sentinel>,
    pub replicas: Vec<Replica>,
    /// Present while writes are acknowledged only once replicas have them.
    pub guard: Option<Guard>,
    pub sentinel_failures: Failures,
    pub redis_failures: Failures,
    /// The latest finished incidents, oldest first.
    pub incidents: Vec<Incident>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// No master has been confirmed yet.
    #[default]
    Starting,
    Serving,
    /// A failover is under way. Writes are held and reads go on.
    HoldingWrites,
    /// The master is gone, silent, loading or no longer the master.
    NoMaster,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Master {
    pub address: String,
    /// Sentinel's config-epoch.
    pub epoch: u64,
    /// When this proxy began to use it.
    pub since: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sentinel {
    pub address: String,
    /// The sentinel answered its last poll with a report on this master.
    pub reachable: bool,
    /// The sentinel is reachable and names the master in use, at the same epoch.
    pub agrees: bool,
    /// The sentinel's failover events arrive. Otherwise it is only polled.
    pub subscribed: bool,
    /// The master that it last named.
    pub master: Option<String>,
    pub epoch: Option<u64>,
    /// The sentinel gets no answer from the master.
    pub master_down: bool,
    /// The sentinel is running a failover.
    pub leading: bool,
    /// Why it is not reachable.
    pub problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Replica {
    pub address: String,
    /// The replica answers and replicates from the master.
    pub healthy: bool,
    /// Sentinel promotes the lowest first, and never one at zero.
    pub priority: u32,
    /// Absent when offsets cannot be read or compared.
    pub lag_bytes: Option<u64>,
    /// For how long the master has had something that this replica lacks.
    pub lag_seconds: Option<f64>,
    /// The replica is healthy and within the lag limit, so a read-only listener may use it.
    pub readable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guard {
    /// How many replicas must confirm each write.
    pub replicas: u32,
    pub reason: GuardReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
pub enum GuardReason {
    #[strum(to_string = "durability is \"replicated\"")]
    Durability,
    #[strum(to_string = "most sentinels are silent")]
    SentinelsSilent,
    #[strum(to_string = "the sentinels get no answer from the master")]
    MasterSuspected,
    #[strum(to_string = "a failover has begun and not finished")]
    FailoverUnfinished,
}

/// The proxy's own health checks that failed so far, by cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failures {
    pub auth: u64,
    pub tls: u64,
    pub other: u64,
}
