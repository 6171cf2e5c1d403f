//! A listener's warnings: what each says, and how seldom it is repeated.

use std::time::{Duration, Instant};

use crate::stats::CloseReason;

/// A warning is not repeated sooner.
const WARN_EVERY: Duration = Duration::from_secs(60);
const MOST_WARNINGS: usize = 16;

pub(super) struct Warnings {
    route: String,
    recent: Vec<(String, Instant)>,
}

impl Warnings {
    pub fn new(route: String) -> Self {
        Self {
            route,
            recent: Vec::new(),
        }
    }

    pub fn route(&self) -> &str {
        &self.route
    }

    pub fn warn(&mut self, text: String) {
        self.recent.retain(|(_, time)| time.elapsed() < WARN_EVERY);
        if self.recent.len() < MOST_WARNINGS && self.recent.iter().all(|(said, _)| *said != text) {
            tracing::warn!(route = self.route, "{text}");
            self.recent.push((text, Instant::now()));
        }
    }

    pub fn closed(&mut self, reason: CloseReason) {
        if let Some(cause) = explain(reason) {
            let reason = <&str>::from(reason);
            self.warn(format!("closed a client ({reason}): {cause}"));
        }
    }
}

/// `None` for what is routine, or is the client's own doing and was told to it.
fn explain(reason: CloseReason) -> Option<&'static str> {
    use CloseReason::*;
    Some(match reason {
        Left | ProtocolError | TlsHandshake | Killed | Drain | InDoubt => return None,
        Denied => {
            "it is on another host and Redis asks for no password; see allow_passwordless_remote"
        }
        PartlyAnswered => "the master was lost in the middle of its reply",
        ReplayRefused => "the master refused its credentials, database or settings",
        StateLost => "its state could not be carried to a master",
        MissedMessages => "it is a subscriber, and may have missed messages in a failover",
        BreaksLinks => "Redis closed the connection each time that its request was sent",
        ClientLimit => "there are too many; see limits.clients and the limit on open files",
        RequestLimit => "its request is too large; see limits.request",
        HeldLimit => "too many bytes of requests are waiting; see limits.held",
        BacklogLimit => {
            "it does not read its replies; see limits.client_backlog and limits.total_backlog"
        }
    })
}
