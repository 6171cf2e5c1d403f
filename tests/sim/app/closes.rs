//! Demands that a client which is closed has earned that very reason.

use masterline::command::Class;
use masterline::stats::CloseReason;
use masterline::timing::SWEEP;

use super::Origin;
use super::errors::{self, Errors};
use super::pipeline::{Ending, Expect, Pending, Pipeline};
use crate::clock::Time;
use crate::ledger::{Ledger, Listener};
use crate::scenario::{Feature, LARGE, SMALL_REQUEST_LIMIT};
use crate::session::{Session, User};

/// A client at the moment of its close.
pub struct Standing<'a> {
    pub app: usize,
    pub origin: Origin,
    pub heard: Session,
    pub errors: &'a Errors,
    pub pipeline: &'a Pipeline,
    /// It has the start of a frame, and not its end.
    pub mid_frame: bool,
}

/// Whether a client's last frame is an error that comes with the close, and answers no request.
pub fn is_farewell(frame: &[u8], reason: CloseReason) -> bool {
    match reason {
        CloseReason::ProtocolError => frame.starts_with(b"-ERR Protocol error"),
        CloseReason::ClientLimit => frame.starts_with(b"-ERR max number of clients reached"),
        CloseReason::Denied => frame.starts_with(b"-DENIED"),
        // The request that failed may be the one that would have muted its own reply.
        CloseReason::StateLost => {
            frame.starts_with(b"-LOADING M") || frame.starts_with(b"-NOMASTER")
        }
        CloseReason::RequestLimit | CloseReason::HeldLimit => frame.starts_with(b"-"),
        _ => false,
    }
}

/// Whether none of a client's requests may reach Redis.
pub fn is_unwelcome(origin: Origin, ledger: &Ledger) -> bool {
    !origin.has_descriptor || is_denied(origin, ledger)
}

fn is_denied(origin: Origin, ledger: &Ledger) -> bool {
    !(origin.local || ledger.has(Feature::Password) || ledger.has(Feature::RemoteAllowed))
}

impl Standing<'_> {
    pub fn has_earned(&self, reason: CloseReason, ledger: &Ledger) -> bool {
        let (habits, account) = (&self.pipeline.habits, &ledger.accounts()[self.app]);
        let (facts, troubles, listener) = (&ledger.facts, &ledger.troubles, account.listener);
        let small_limits = ledger.has(Feature::SmallLimits);
        let moved = |pending: &Pending| troubles.moved(listener, ledger[pending.tag].since);
        // A client that is being closed keeps its reason if it is then cut off for not reading.
        let evicted = small_limits && habits.asked_for_large_reply;
        match reason {
            CloseReason::Left | CloseReason::ProtocolError if evicted => self.pipeline.is_ending(),
            CloseReason::Drain if evicted => facts.draining,
            CloseReason::Left => match self.pipeline.ending() {
                Some(Ending::Quit) => self.pipeline.first_unanswered().is_none(),
                Some(Ending::HalfClose) => {
                    self.was_answered(ledger) || (facts.draining && self.was_drained(ledger))
                }
                _ => false,
            },
            CloseReason::ProtocolError => {
                self.pipeline.ending() == Some(Ending::Garbage) && self.was_answered(ledger)
            }
            CloseReason::TlsHandshake => false,
            CloseReason::Denied => is_denied(self.origin, ledger),
            CloseReason::Killed => {
                account.kill_sent || (facts.killed_by_type && troubles.upset(listener, 0))
            }
            CloseReason::Drain => facts.draining && self.was_drained(ledger),
            CloseReason::InDoubt => {
                let chosen = ledger.has(Feature::CloseInDoubt) || facts.reloaded;
                let doubted = |pending: &Pending| ledger.may_be_in_doubt(pending.tag);
                // A reply that has begun to be withheld in pieces cannot be replaced.
                let streamed = |pending: &Pending| has_large_reply(pending, ledger);
                // Nor can any reply in a tunnel.
                let tunnelled = habits.tunnels && troubles.held(0);
                tunnelled || self.any(|pending| doubted(pending) && (chosen || streamed(pending)))
            }
            CloseReason::PartlyAnswered => self.any(|pending| {
                let confirms = matches!(pending.class, Class::Subscribe(_) | Class::Unsubscribe(_));
                (confirms || has_large_reply(pending, ledger)) && moved(pending)
            }),
            CloseReason::ReplayRefused => {
                let is_leaver = |session: Session| session.user == Some(User::Leaver);
                let revoked = is_leaver(self.heard) || self.any(|it| is_leaver(it.after));
                (facts.revoked && revoked) || errors::may_lack_target(self.app, habits, ledger)
            }
            CloseReason::StateLost => self.lost_state(listener, ledger),
            CloseReason::MissedMessages => {
                let changing = self.any(|pending| pending.changes_state && moved(pending));
                habits.has_listened && (changing || troubles.upset(listener, 0))
            }
            CloseReason::BreaksLinks => account.breaks >= 3 && self.any(moved),
            CloseReason::ClientLimit => {
                let front = self.pipeline.pending().front();
                let is_new = front.is_none_or(|pending| pending.tag.number == 1);
                (account.crowded && is_new)
                    || !self.origin.has_descriptor
                    || facts.descriptors_ran_short
            }
            CloseReason::RequestLimit => {
                // A transaction has up to two large requests.
                let oversized = 2 * habits.largest_request >= SMALL_REQUEST_LIMIT;
                (small_limits && oversized) || habits.flooded
            }
            CloseReason::HeldLimit => {
                small_limits && (habits.largest_request >= LARGE || habits.flooded)
            }
            CloseReason::BacklogLimit => {
                let fell_behind = habits.has_listened && troubles.moved(listener, 0);
                // While others use up the totals, a link waits for a client that is behind by a byte.
                (small_limits && fell_behind)
                    || (habits.asked_for_large_reply && (small_limits || fell_behind))
            }
        }
    }

    fn any(&self, chosen: impl FnMut(&Pending) -> bool) -> bool {
        self.pipeline.pending().iter().any(chosen)
    }

    /// Whether a client that sends no more got all replies but to what blocked or was held.
    fn was_answered(&self, ledger: &Ledger) -> bool {
        let Some(first) = self.pipeline.first_unanswered() else {
            return true;
        };
        let may_block = |pending: &Pending| pending.blocks() || pending.class == Class::Unknown;
        // After a link failed to open, the master counts as away until the next sweep has tried.
        let since = ledger[first.tag]
            .since
            .saturating_sub(2 * SWEEP.as_micros() as Time);
        let broken = ledger
            .troubles
            .upset(ledger.accounts()[self.app].listener, since);
        let dropped = self.any(may_block)
            || broken
            || ledger.troubles.held(ledger[first.tag].since)
            || ledger.facts.descriptors_ran_short;
        self.pipeline.shuts() && dropped
    }

    /// Whether none of the writes that a drain left unanswered has run.
    fn was_drained(&self, ledger: &Ledger) -> bool {
        let ran = |pending: &Pending| {
            let mut parts = errors::parts(pending).into_iter();
            !pending.muted && parts.any(|tag| ledger[tag].ran_at.is_some())
        };
        self.pipeline.habits.tunnels || !(self.mid_frame || self.any(ran))
    }

    fn lost_state(&self, listener: Listener, ledger: &Ledger) -> bool {
        let troubles = &ledger.troubles;
        let fragile = self.pipeline.habits.fragile_since;
        let expired = |pending: &Pending| {
            (pending.changes_state || fragile.is_some())
                && self.errors.has_waited_out(pending, ledger)
        };
        let selects_in_doubt = |pending: &Pending| {
            matches!(pending.expect, Expect::Exec { .. })
                && pending.undo.is_some()
                && ledger.may_be_in_doubt(pending.tag)
        };
        // A large request that is not whole cannot be answered.
        let unfinished = |pending: &Pending| {
            self.pipeline.habits.largest_request >= LARGE
                && troubles.outlasted_hold(ledger[pending.tag].since, ledger.now)
        };
        self.errors.may_close()
            || self.pipeline.pending().front().is_some_and(unfinished)
            || fragile.is_some_and(|since| troubles.moved(listener, since))
            || self.any(|pending| expired(pending) || selects_in_doubt(pending))
    }
}

fn has_large_reply(pending: &Pending, ledger: &Ledger) -> bool {
    let mut parts = errors::parts(pending).into_iter();
    parts.any(|tag| ledger[tag].reply_padding >= LARGE)
}
