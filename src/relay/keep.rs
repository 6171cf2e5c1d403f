//! Keeps back the replies to writes that may not outlive the master.
//!
//! That is a write answered well into a hold, when the replica may already have been promoted, any
//! write while the guard is armed, and one that discovery has yet to vouch for. Its reply waits in
//! the outbox, with all that follow it, until the write is known to be safe or is declared in doubt.

use std::time::{Duration, Instant};

use super::client::Client;
use super::hold::IN_DOUBT;
use super::{ClientId, LinkId, Relay};
use crate::policy::InDoubt;
use crate::resp::write;
use crate::stats::CloseReason;
use crate::topology::{Cost, Gate};

/// The promotion comes about twice this long after the hold begins.
pub(super) const LATE: Duration = Duration::from_millis(50);
/// The end of a reply that is still arriving.
const OPEN: usize = usize::MAX;

#[derive(Clone, Copy, Debug)]
pub(super) struct Kept {
    /// Where it is in the outbox.
    pub start: usize,
    end: usize,
    pub answered_at: Instant,
    /// The serial of the link that it came on.
    pub link: u64,
    preface: u32,
    /// A blocking pop is reissued rather than declared in doubt.
    pub pop: bool,
    /// Neither a hold nor the guard had a claim on it.
    pub only_unsure: bool,
}

impl Kept {
    /// The outbox has lost this many bytes at its start.
    pub fn shift(&mut self, by: usize) {
        self.start -= by;
        if self.end != OPEN {
            self.end -= by;
        }
    }
}

impl Client {
    /// The reply that has just been appended is whole.
    pub(super) fn end_kept(&mut self) {
        if let Some(kept) = self.kept.last_mut().filter(|kept| kept.end == OPEN) {
            kept.end = self.outbox.len();
        }
    }
}

impl Relay {
    /// Whether a write that is answered on this link now must be kept back.
    #[inline]
    pub(super) fn keeps(&self, link: LinkId) -> bool {
        self.is_guarded(link) || self.is_late() || self.is_unsure()
    }

    #[inline]
    pub(super) fn is_late(&self) -> bool {
        match self.topology.gate {
            Gate::Open => false,
            Gate::ReadsOnly { since } | Gate::Shut { since } => {
                !self.policy.read_only && self.has_passed(since, LATE)
            }
        }
    }

    /// Called before the reply to a write that took effect is appended to the outbox.
    pub(super) fn acknowledge(&mut self, id: ClientId, link: LinkId, preface: u32, pop: bool) {
        let only_unsure = !self.is_guarded(link) && !self.is_late();
        // A link that has hung up can confirm nothing. A pop that is withheld without cause may lose
        // its element, and one that is delivered can at worst be served twice.
        if !self.keeps(link) || self.links[link].hang_up || (pop && only_unsure) {
            self.generation.acknowledged_at = Some(self.now);
            return;
        }
        let client = &mut self.clients[id];
        let (start, serial) = (client.outbox.len(), self.links[link].serial);
        client.kept.push(Kept {
            start,
            end: OPEN,
            answered_at: self.now,
            link: serial,
            preface,
            pop,
            only_unsure,
        });
        self.watch(id);
        if self.is_guarded(link) {
            self.await_replicas(id, link);
        } else {
            self.renew_trust();
        }
    }

    /// Lets a client have the kept replies that are safe.
    pub(super) fn release_kept(&mut self, id: ClientId, safe: impl Fn(&Kept) -> bool) {
        let Some(client) = self
            .clients
            .get_mut(id)
            .filter(|client| !client.kept.is_empty())
        else {
            return;
        };
        let mut popped = false;
        for kept in client.kept.extract_if(.., |kept| safe(kept)) {
            self.generation.acknowledged_at =
                self.generation.acknowledged_at.max(Some(kept.answered_at));
            popped |= kept.pop && kept.end != OPEN;
        }
        if let Some(length) = client.solo.filter(|_| popped) {
            self.finish(id, length, 1);
        }
        self.touch_client(id);
        self.wake(id);
    }

    /// Replaces kept replies with INDOUBT, or withdraws a pop's so that it is reissued.
    pub(super) fn doubt_kept(&mut self, id: ClientId, lost: impl Fn(&Kept) -> bool) {
        let Some(client) = self.clients.get_mut(id) else {
            return;
        };
        let doubted = client
            .kept
            .iter()
            .filter(|kept| lost(kept) && !kept.pop)
            .count() as u64;
        let unfinished = client
            .kept
            .last()
            .is_some_and(|kept| lost(kept) && kept.end == OPEN);
        if unfinished || (doubted > 0 && self.policy.in_doubt == InDoubt::Close) {
            self.count(Cost {
                in_doubt: doubted,
                ..Cost::default()
            });
            return self.close(id, CloseReason::InDoubt);
        }
        let Some(first) = client.kept.iter().position(&lost) else {
            return;
        };
        let base = client.kept[first].start;
        let (mut tail, mut copied) = (Vec::new(), base);
        let moved = |at: usize, tail: &[u8], copied: usize| {
            at.saturating_add(base + tail.len()).saturating_sub(copied)
        };
        for mut kept in client.kept.split_off(first) {
            if !lost(&kept) {
                kept.start = moved(kept.start, &tail, copied);
                kept.end = if kept.end == OPEN {
                    OPEN
                } else {
                    moved(kept.end, &tail, copied)
                };
                client.kept.push(kept);
                continue;
            }
            tail.extend_from_slice(&client.outbox[copied..kept.start]);
            copied = kept.end;
            if kept.pop {
                client.solo = None;
            } else {
                let preface = std::iter::once(write::OK).chain(std::iter::repeat(write::QUEUED));
                tail.extend(
                    preface
                        .take(kept.preface as usize)
                        .flatten()
                        .chain(IN_DOUBT),
                );
            }
        }
        if let Some(retraction) = &mut client.retraction {
            retraction.start = moved(retraction.start, &tail, copied);
        }
        client.outbox.replace(base..copied, &tail);
        if doubted > 0 {
            if let Some(link) = (client.outstanding > 0).then_some(client.link) {
                self.unsend(link);
            }
            self.clients[id].poison();
        }
        self.count(Cost {
            in_doubt: doubted,
            resent: u64::from(doubted == 0),
            ..Cost::default()
        });
        self.touch_client(id);
        self.wake(id);
    }

    /// Gives up on kept replies that nothing has vouched for in time.
    pub(super) fn expire_kept(&mut self, id: ClientId) {
        let (now, hold) = (self.now, self.topology.hold_timeout);
        let guard = self
            .guard
            .armed_at
            .map(|armed| (armed, super::guard::PATIENCE));
        self.doubt_kept(id, |kept| {
            let due = guard.map_or(kept.answered_at + hold, |(armed, patience)| {
                kept.answered_at.max(armed) + patience
            });
            !kept.pop && now >= due
        });
        self.reconfirm_pop(id);
        // With no new master to ask again, withholding the element would lose it for certain.
        self.release_kept(id, |kept| kept.pop && now >= kept.answered_at + hold);
    }
}
