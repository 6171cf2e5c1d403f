//! Everything that discovery learns from the outside, already parsed.

use std::time::{Duration, Instant};

use crate::address::Address;
use crate::config::{Durability, Route};
use crate::fleet::Notice;
use crate::topology::Signal;

#[derive(Clone, Debug)]
pub enum Input {
    Settings(Settings),
    /// The answer to [`Action::Poll`](super::Action::Poll), which gave `asked`.
    Report {
        sentinel: Address,
        asked: Instant,
        result: Result<SentinelReport, Problem>,
    },
    /// The answer to [`Action::Probe`](super::Action::Probe), which gave `asked`.
    Probe {
        node: Address,
        asked: Instant,
        result: Result<NodeReport, Problem>,
    },
    Hearing {
        sentinel: Address,
        hearing: SubscriptionState,
    },
    Event {
        sentinel: Address,
        channel: super::Channel,
        payload: String,
    },
    /// From the subscription that [`Discovery::presence`](super::Discovery::presence) asked for.
    Fleet {
        generation: u64,
        news: FleetNews,
    },
    Signal(Signal),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FleetNews {
    Joined,
    Left,
    Notice(Notice),
}

/// How many listen on the master's channels for proxies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Census {
    pub proxies: u32,
    pub moving: u32,
}

/// A node's connections, its replicas included, and its `maxclients`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Connections {
    pub open: u32,
    pub limit: u32,
}

/// The part of a route's settings that discovery follows.
#[derive(Clone, Debug)]
pub struct Settings {
    pub name: Option<String>,
    pub seeds: Vec<Address>,
    pub hold_timeout: Option<Duration>,
    pub max_replica_lag: Duration,
    pub split_brain_guard: bool,
    pub durability: Durability,
}

/// Who a sentinel says is the master.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MasterClaim {
    pub epoch: u64,
    pub address: Address,
}

/// One sentinel's view of the master.
#[derive(Clone, Debug)]
pub struct SentinelReport {
    pub name: String,
    pub claim: MasterClaim,
    pub progress: FailoverState,
    pub subjectively_down: bool,
    pub objectively_down: bool,
    /// For how long its oldest unanswered PING has waited.
    pub ping_pending: Duration,
    pub since_pong: Duration,
    pub quorum: u32,
    pub other_sentinels: u32,
    pub down_after: Duration,
    pub failover_timeout: Duration,
    /// Present when it was asked for, and in the first report of every connection.
    pub roster: Option<Roster>,
}

/// How far a sentinel's own failover has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailoverState {
    Idle,
    /// The sentinel asks for votes.
    Candidate,
    /// The sentinel is the leader, and has not seen the promotion yet.
    Leading,
    /// The leader has sent REPLICAOF NO ONE, and with it the last kill of that node's clients. A
    /// coordinated failover kills them later, and stays `Leading`.
    Promoting,
    /// The leader names the new master, while its flags and roster still describe the old one.
    Promoted,
}

/// The processes that a sentinel knows.
#[derive(Clone, Debug, Default)]
pub struct Roster {
    /// The sentinel's own run id.
    pub run_id: Option<String>,
    /// The other sentinels' addresses and run ids.
    pub peers: Vec<(Address, String)>,
    pub replicas: Vec<ListedReplica>,
    /// The sentinel could promote replicas that it does not list, as with `replica-announced no`.
    pub hides_replicas: bool,
    /// Why a part is missing.
    pub lacks: Option<Problem>,
}

/// A replica as a sentinel last saw it.
#[derive(Clone, Debug)]
pub struct ListedReplica {
    pub address: Address,
    /// The sentinel reaches it and has read its INFO.
    pub up: bool,
    pub link: MasterLink,
    pub priority: u32,
    /// This sentinel's failover has chosen it.
    pub selected: bool,
}

/// A listed replica's link to its master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MasterLink {
    Up,
    DownFor(Duration),
    /// The node still says master, or has not finished its first synchronisation.
    Never,
}

/// A node's account of itself. What an ACL hides is absent.
#[derive(Clone, Debug, Default)]
pub struct NodeReport {
    pub role: Role,
    pub run_id: Option<String>,
    pub lineage: Option<ReplicationInfo>,
    /// Replicas that acknowledge this node's stream.
    pub acknowledging: u32,
    /// The node that a replica is connected to, as it was told to spell it.
    pub upstream: Option<Address>,
    pub connections: Option<Connections>,
    /// Present when it was asked for.
    pub census: Option<Census>,
    pub empty: bool,
    /// Why a part is missing.
    pub lacks: Option<Problem>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    Master,
    Replica {
        linked: bool,
        /// The replica answers reads.
        ready: bool,
    },
    /// A master that is reading its data from disk.
    Loading,
    /// The node is alive, and hides its role from this proxy. Links confirm the role themselves.
    #[default]
    Undisclosed,
}

/// A node's place in a replication stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReplicationInfo {
    pub id: String,
    pub offset: u64,
    /// The stream that this one continues, and the last offset taken from it.
    pub parent: Option<(String, u64)>,
}

/// Whether a sentinel's failover events arrive.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum SubscriptionState {
    Subscribed,
    Disconnected,
    Forbidden(String),
}

/// Why a question got no useful answer. The text continues a sentence that names the peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub cause: Cause,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    /// Nothing listens at the address.
    Gone,
    Unreachable,
    Tls,
    /// The peer wants credentials, and none are configured.
    Anonymous,
    Password,
    Acl,
    /// The node is busy with a script.
    Busy,
    /// The peer is at `maxclients`.
    Full,
    /// The sentinel does not monitor the master that we want.
    Name,
    /// Another process than the one that we know has taken the address.
    Stranger,
    /// The peer does not answer as Redis or Sentinel would.
    Unexpected,
}

impl Problem {
    pub fn new(cause: Cause, text: impl Into<String>) -> Self {
        Self {
            cause,
            text: text.into(),
        }
    }
}

impl From<&Route> for Settings {
    fn from(route: &Route) -> Self {
        Self {
            name: route.master.clone(),
            seeds: route.sentinels.clone(),
            hold_timeout: route.hold_timeout,
            max_replica_lag: route.max_replica_lag,
            split_brain_guard: route.split_brain_guard,
            durability: route.durability,
        }
    }
}
