//! The operator's choices that the data plane follows on one listener.

use serde::Deserialize;

const MIB: usize = 1 << 20;
/// An idle client's state and link, and the kernel's part of their sockets.
const MEMORY_PER_CLIENT: usize = 8 * 1024;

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
    /// Requests and replies together, over all listeners of the process. It has no setting.
    pub process: usize,
}

impl Limits {
    /// Lowers each limit that has its stock value to fit a process with this much memory.
    ///
    /// Clients get a quarter of it: a buffer may take twice the bytes that it counts as, and a
    /// request is copied on its way.
    pub fn within(self, memory: usize) -> Self {
        let (stock, share) = (Self::default(), memory / 4);
        let fit = |chosen: usize, stock: usize, most: usize| match chosen == stock {
            true => stock.min(most),
            false => chosen,
        };
        let chosen_totals = fit(self.held, stock.held, 0).saturating_add(fit(
            self.total_backlog,
            stock.total_backlog,
            0,
        ));
        let process = share
            .max(chosen_totals)
            .max(fit(self.request, stock.request, 0));
        Self {
            clients: fit(self.clients, stock.clients, memory / MEMORY_PER_CLIENT),
            request: fit(self.request, stock.request, process),
            held: fit(self.held, stock.held, process),
            client_backlog: fit(self.client_backlog, stock.client_backlog, process),
            total_backlog: fit(self.total_backlog, stock.total_backlog, process),
            scripts: fit(self.scripts, stock.scripts, share / 4),
            process,
        }
    }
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
            process: usize::MAX,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stock_limits_shrink_with_the_memory_and_chosen_ones_stand() {
        let roomy = Limits::default().within(64 << 30);
        assert_eq!(
            Limits {
                process: usize::MAX,
                ..roomy
            },
            Limits::default()
        );

        let tight = Limits::default().within(128 * MIB);
        assert_eq!(
            [
                tight.request,
                tight.held,
                tight.total_backlog,
                tight.process
            ],
            [32 * MIB; 4]
        );
        assert_eq!((tight.clients, tight.scripts), (16_384, 8 * MIB));

        let chosen = Limits {
            held: 80 * MIB,
            ..Limits::default()
        }
        .within(128 * MIB);
        assert_eq!([chosen.held, chosen.request, chosen.process], [80 * MIB; 3]);
    }
}
