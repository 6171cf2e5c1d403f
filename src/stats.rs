//! What one worker counts for one listener: plain integers, handed to the metrics in batches.

use std::time::Duration;

use strum::{EnumCount, EnumIter, IntoStaticStr};

use crate::command::Command;
use crate::resp::reply;
use crate::topology::Cost;

/// Counts since the last flush, and the gauges as they stand.
#[derive(Clone, Debug)]
pub struct Stats {
    /// Requests taken from clients, by [`Command::index`].
    pub requests: Box<[u64; Command::COUNT]>,
    /// Error replies, Redis's and the proxy's own, by [`Command::index`].
    pub errors: Box<[u64; Command::COUNT]>,
    /// Time from sending a request to its reply. Sampled: at most one per millisecond, and never
    /// a command that blocks.
    pub latencies: Vec<(Command, Duration)>,
    pub bytes_from_clients: u64,
    pub bytes_to_clients: u64,
    pub accepted: u64,
    /// By `CloseReason as usize`.
    pub closed: [u64; CloseReason::COUNT],
    pub cost: Cost,
    pub links_opened: u64,
    /// Links that broke, or that could not be opened.
    pub links_failed: u64,
    /// Batches of writes whose WAIT an ACL refused.
    pub waits_refused: u64,
    /// Script bodies dropped to stay within the limit.
    pub scripts_evicted: u64,
    pub gauges: Gauges,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gauges {
    pub clients: usize,
    pub shared_links: usize,
    /// Links with one owner, and idle ones kept for the next.
    pub private_links: usize,
    /// Clients whose next request waits for a master.
    pub held_clients: usize,
    /// Requests received and not yet sent.
    pub held_bytes: usize,
    /// Replies that clients have not read.
    pub backlog_bytes: usize,
    /// One while the guard holds writes because the replicas do not confirm.
    pub guard_stuck: usize,
}

/// Why a client's connection ended. The name is the log field and the metric label.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum CloseReason {
    /// The client closed its socket or sent QUIT.
    Left,
    ProtocolError,
    TlsHandshake,
    /// A client on another host, while Redis asks for no password.
    Denied,
    Killed,
    Drain,
    /// `in_doubt = "close"`.
    InDoubt,
    /// The client's link was lost in the middle of a reply.
    PartlyAnswered,
    /// The master refused its credentials or its state when they were replayed.
    ReplayRefused,
    /// The client had state that cannot be carried to another link.
    StateLost,
    /// A subscriber that reached a new master after publishers had been let go.
    MissedMessages,
    /// Several links in a row broke on its request.
    BreaksLinks,
    ClientLimit,
    RequestLimit,
    HeldLimit,
    BacklogLimit,
}

impl Stats {
    /// Counts a request with its reply, which follows those of `preface` others.
    pub fn count_reply(&mut self, command: Command, preface: u32, answer: &[u8]) {
        self.requests[command.index()] += 1;
        self.errors[command.index()] += u64::from(reply::last_error(answer, preface).is_some());
    }
}

impl Default for Stats {
    fn default() -> Self {
        Self {
            requests: Box::new([0; Command::COUNT]),
            errors: Box::new([0; Command::COUNT]),
            latencies: Vec::new(),
            bytes_from_clients: 0,
            bytes_to_clients: 0,
            accepted: 0,
            closed: [0; CloseReason::COUNT],
            cost: Cost::default(),
            links_opened: 0,
            links_failed: 0,
            waits_refused: 0,
            scripts_evicted: 0,
            gauges: Gauges::default(),
        }
    }
}
