//! The operator's choices that the data plane follows on one listener.

use serde::Deserialize;

const MIB: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    pub in_doubt: InDoubt,
    /// Serve from replicas, and refuse writes.
    pub read_only: bool,
    /// Admit a client that is not on this host while Redis asks for no password.
    ///
    /// Redis's protected mode judges the proxy's address, so the proxy must judge the client's.
    pub allow_passwordless_remote: bool,
    pub limits: Limits,
}

/// What a client is told when its write may or may not have run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InDoubt {
    /// Answer `-INDOUBT` and keep the connection.
    #[default]
    Error,
    Close,
}

/// Sizes are in bytes. Totals cover one listener, across all workers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub clients: usize,
    /// One request, or one transaction.
    pub request: usize,
    /// Requests of all clients that are received and not yet sent.
    pub held: usize,
    /// Replies that one client has not read.
    pub client_backlog: usize,
    /// Replies that all clients together have not read.
    pub total_backlog: usize,
    /// Script bodies remembered for the next master.
    pub scripts: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            clients: 65_000,
            request: 1024 * MIB,
            held: 2048 * MIB,
            client_backlog: 64 * MIB,
            total_backlog: 1024 * MIB,
            scripts: 32 * MIB,
        }
    }
}
