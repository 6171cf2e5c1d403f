//! What probes have shown of one Redis node.
//!
//! A probe that fails changes nothing that an earlier one established, except when the connection
//! is refused: that shows that the process is gone.

use std::time::{Duration, Instant};

use super::cadence::Cadence;
use super::input::{Cause, NodeReport, Problem, Role};

#[derive(Debug, Default)]
pub(super) struct Node {
    pub cadence: Cadence,
    /// The last answer, and when it was asked for.
    pub answer: Option<(NodeReport, Instant)>,
    /// Why the last probe failed.
    pub problem: Option<Problem>,
    /// When it last said that its link to a master was up.
    pub linked: Option<Instant>,
    /// When the oldest probe that got no answer was sent.
    unanswered: Option<Instant>,
}

impl Node {
    /// Starts a probe if one is due, and says so.
    pub fn start_probe(&mut self, interval: Duration, now: Instant) -> bool {
        let started = self.cadence.start(interval, now);
        if started {
            self.unanswered.get_or_insert(now);
        }
        started
    }

    pub fn handle_probe(&mut self, result: Result<NodeReport, Problem>, asked: Instant) {
        match result {
            Ok(probe) => {
                if matches!(probe.role, Role::Replica { linked: true, .. }) {
                    self.linked = Some(asked);
                }
                self.answer = Some((probe, asked));
                self.problem = None;
                self.unanswered = None;
            }
            Err(problem) => {
                match problem.cause {
                    Cause::Gone => self.answer = None,
                    // A node at `maxclients` still serves the connections that it has.
                    Cause::Full => self.unanswered = None,
                    _ => {}
                }
                self.problem = Some(problem);
            }
        }
    }

    pub fn probe(&self) -> Option<&NodeReport> {
        self.answer.as_ref().map(|(probe, _)| probe)
    }

    /// The node's last answer, if that was asked for at `since` or later and no probe has failed since.
    pub fn probe_since(&self, since: Instant) -> Option<&NodeReport> {
        let (probe, asked) = self.answer.as_ref()?;
        (*asked >= since && self.problem.is_none()).then_some(probe)
    }

    /// When the node stopped answering, if that is `at_least` ago.
    pub fn silent_since(&self, at_least: Duration, now: Instant) -> Option<Instant> {
        self.unanswered.filter(|since| now - *since >= at_least)
    }
}

impl NodeReport {
    /// Nothing that the node discloses speaks against sending it a master's traffic.
    pub(super) fn may_be_master(&self) -> bool {
        matches!(self.role, Role::Master | Role::Undisclosed)
    }

    /// The answer is known to come from another process than the one with `run_id`.
    pub(super) fn is_other_than(&self, run_id: Option<&String>) -> bool {
        matches!((&self.run_id, run_id), (Some(found), Some(known)) if found != known)
    }
}
