//! What becomes of the requests on a link that is lost, or that must not send them after all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::deliver::tally;
use super::entry::{Entry, Kind};
use super::hold::{IN_DOUBT, NO_MASTER, failure};
use super::link::{Role, State};
use super::profiles::ProfileId;
use super::{ClientId, Event, LinkId, Relay};
use crate::command::Class;
use crate::policy::InDoubt;
use crate::stats::CloseReason;
use crate::topology::{Cost, Signal};

/// A client whose request has been on this many links in a row that broke is taken for the cause.
const MOST_BREAKS: u8 = 4;
/// Redis closes a subscriber that falls behind; its link shows that only once it is read again.
const RECENTLY: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loss {
    /// The socket failed, or the node turned the link down.
    Broken,
    /// The proxy has no more use for it.
    Dropped,
    /// Its node is no longer the master.
    Switched,
}

/// A request that has been taken off its link.
enum Recalled<'a> {
    /// The node never had all of it.
    NeverSent(Entry, &'a [u8]),
    /// The node may have run it.
    Sent(Entry, &'a [u8]),
}

impl Relay {
    pub(super) fn lose_link(&mut self, id: LinkId, loss: Loss) {
        if self.links[id].is_closed() {
            return;
        }
        self.unlist(id);
        let link = &mut self.links[id];
        let state = std::mem::replace(&mut link.state, State::Closed);
        let opened = !matches!(state, State::New(_) | State::Dialling | State::Greeting);
        let (role, cut_short) = (link.role, link.streams_to());
        let scripts = link
            .entries
            .iter()
            .filter(|entry| entry.kind == Kind::Script)
            .count();
        self.scripts.unanswered -= scripts;
        self.scripts.stale |= scripts > 0;
        self.touch_link(id);
        if loss == Loss::Broken && !self.links[id].hang_up {
            self.stats.links_failed += 1;
            if opened {
                self.emit(Event::Signal(Signal::Suspect))
            } else {
                self.turn_from(id)
            }
        }
        if let Some(client) = cut_short.filter(|&client| self.clients.contains(client)) {
            self.close(client, CloseReason::PartlyAnswered);
        }
        self.disown(id, loss, opened);
        self.doubt_unconfirmed(id);
        match role {
            Role::Door => self.door.lose_link(),
            Role::Probe => self.check_stuck(),
            _ => {}
        }
        if !matches!(role, Role::Own(_)) {
            self.wake_waiting();
        }
    }

    /// Takes every client's requests off a link, and its owner's session with them.
    pub(super) fn disown(&mut self, id: LinkId, loss: Loss, opened: bool) {
        let owner = self.links[id].owner();
        if let Some(owner) = owner {
            self.links[id].role = Role::Spare;
            self.clients[owner].own = None;
            self.unbind(owner);
            if let Some(reason) = self.cannot_move(owner, id, loss == Loss::Broken && opened) {
                self.close(owner, reason);
            }
        }
        self.recall(id, loss, |_, _| true);
        if let Some(owner) = owner {
            if let Some(session) = &mut self.clients[owner].session {
                session.lose_link();
            }
            if self.links[id].restored {
                self.invalidate(owner);
            }
            self.wake(owner);
        }
    }

    /// Returns to their clients the requests that the socket has not begun to take.
    pub(super) fn unsend(&mut self, id: LinkId) {
        let link = &self.links[id];
        if link.has_unsent() && !link.is_closed() {
            self.recall(id, Loss::Dropped, |entry, begun| {
                entry.is_request() && !begun
            });
        }
    }

    /// The node answers on another link, so reads stuck behind one client's trouble go there.
    pub(super) fn evacuate(&mut self, profile: ProfileId) {
        for id in self.profiles[profile].shared.clone() {
            if self.links[id].is_ready() && self.links[id].is_stalled(self.now) {
                self.unsend(id);
                let movable = self.movable(id);
                if !movable.is_empty() {
                    self.recall(id, Loss::Dropped, |entry, _| {
                        entry.client().is_some_and(|c| movable.contains(&c))
                    });
                }
            }
        }
    }

    /// The clients that have only reads on a link, and not the request that it is answering.
    pub(super) fn movable(&self, id: LinkId) -> BTreeSet<ClientId> {
        let entries = self.links[id].entries.iter().enumerate();
        let (reads, fixed): (Vec<_>, Vec<_>) =
            entries.partition(|(at, entry)| *at > 0 && entry.kind == Kind::Plain && !entry.writes);
        let clients = |entries: Vec<(usize, &Entry)>| -> BTreeSet<_> {
            entries
                .iter()
                .filter_map(|(_, entry)| entry.client())
                .collect()
        };
        &clients(reads) - &clients(fixed)
    }

    /// Takes clients' entries off a link; `chosen` is also told whether the socket has begun to
    /// take the entry. Those that it has stay behind, to have their replies ignored.
    pub(super) fn recall(&mut self, id: LinkId, loss: Loss, chosen: impl Fn(&Entry, bool) -> bool) {
        let link = &mut self.links[id];
        let (mut log, entries) = (
            std::mem::take(&mut link.log),
            std::mem::take(&mut link.entries),
        );
        let (written, owed_since) = (std::mem::take(&mut link.written), link.active_at);
        link.barrier = None;
        let mut recalled = BTreeMap::<ClientId, Vec<_>>::new();
        let mut start = 0;
        for mut entry in entries {
            let bytes = &log[start..start + entry.length];
            let taken = written.saturating_sub(start).min(entry.length);
            start += entry.length;
            if let Some(client) = entry.client().filter(|_| chosen(&entry, taken > 0)) {
                self.discharge(id, &entry);
                let request = if taken == entry.length {
                    Recalled::Sent
                } else {
                    Recalled::NeverSent
                };
                recalled
                    .entry(client)
                    .or_default()
                    .push(request(entry, bytes));
                if taken == 0 {
                    continue;
                }
                entry = Entry {
                    preface: entry.preface,
                    ..Entry::own(Kind::Ignored, entry.length)
                };
            }
            let link = &mut self.links[id];
            if !link.is_closed() {
                link.log.append(bytes, &mut self.pool);
                link.entries.push_back(entry);
                link.written += taken;
                link.barrier = if entry.kind == Kind::Confirm {
                    Some(link.log.len())
                } else {
                    link.barrier
                };
            }
        }
        for (client, requests) in recalled {
            if loss != Loss::Dropped && self.clients[client].patience.is_none() {
                self.outage.stalled(owed_since);
            }
            self.settle(client, &requests, loss);
        }
        log.clear();
        log.release(&mut self.pool);
    }

    /// Fails what cannot be sent again, and returns the rest to the inbox.
    fn settle(&mut self, id: ClientId, requests: &[Recalled<'_>], loss: Loss) {
        let client = &self.clients[id];
        if client.closed {
            return;
        }
        let reissued = client.patience.is_some();
        let in_doubt = |request: &Recalled<'_>| matches!(request, Recalled::Sent(entry, _) if entry.writes && !reissued);
        let (failed, again) =
            requests.split_at(requests.iter().rposition(in_doubt).map_or(0, |at| at + 1));
        if !failed.is_empty()
            || requests
                .iter()
                .any(|request| request.parts().0.kind == Kind::Proof)
        {
            self.let_stand(id);
        }
        let (mut bytes, mut resent) = (Vec::new(), 0);
        for request in again {
            match request.parts() {
                (entry, _) if !entry.is_request() => continue,
                (entry, _) if entry.kind == Kind::Solo => self.clients[id].solo = None,
                (_, request) => bytes.extend_from_slice(request),
            }
            resent += u64::from(matches!(request, Recalled::Sent(..)));
        }
        self.clients[id].take_back(&bytes);
        self.count(Cost {
            resent,
            ..Cost::default()
        });
        for (entry, request) in failed
            .iter()
            .map(Recalled::parts)
            .filter(|(entry, _)| entry.is_request())
        {
            self.fail_sent(id, entry, request);
        }
        self.retract_if_drained(id);
        let client = &mut self.clients[id];
        client.breaks += u8::from(loss == Loss::Broken && resent > 0 && !reissued);
        if client.breaks >= MOST_BREAKS {
            self.close(id, CloseReason::BreaksLinks);
        }
    }

    /// Answers a write that may have run, or a read that was sent before one.
    fn fail_sent(&mut self, id: ClientId, entry: &Entry, request: &[u8]) {
        if self.clients[id].closed {
            return;
        }
        let (in_doubt, expired) = (u64::from(entry.writes), u64::from(!entry.writes));
        self.count(Cost {
            in_doubt,
            expired,
            ..Cost::default()
        });
        if self.policy.in_doubt == InDoubt::Close || entry.command.name() == "shutdown" {
            return self.close(id, CloseReason::InDoubt);
        }
        let answer = failure(
            request,
            entry.preface,
            if entry.writes { IN_DOUBT } else { NO_MASTER },
        );
        tally(&mut self.stats, entry, &answer);
        if entry.writes {
            self.learn(id, request, &answer);
        }
        if !entry.muted {
            self.tell(id, &answer);
        }
        if let Some(length) = self.clients[id].solo.filter(|_| entry.kind == Kind::Solo) {
            self.spend_flags(id, entry.command);
            if entry.command.class() == Class::Exec {
                let transaction = self.clients[id].session_mut().end_transaction();
                if transaction.is_some_and(|transaction| transaction.changes_session()) {
                    return self.close(id, CloseReason::StateLost);
                }
            }
            self.finish(id, length, entry.preface + 1);
        }
        self.clients[id].poison();
    }

    /// Why a client cannot go on without its own link, if it cannot.
    fn cannot_move(&mut self, id: ClientId, link: LinkId, cut_off: bool) -> Option<CloseReason> {
        let (client, state) = (&self.clients[id], &self.links[link]);
        let session = client.session();
        let unanswered = state
            .entries
            .iter()
            .find(|entry| entry.is_request())
            .copied();
        let fell_behind = state.paused_at.is_some()
            || (cut_off
                && state
                    .resumed_at
                    .is_some_and(|time| !self.has_passed(time, RECENTLY)));
        if state.hang_up && (unanswered.is_some() || state.tunnel) {
            if client.hung_up {
                return Some(CloseReason::Left);
            }
            if let Some(entry) = unanswered.filter(|entry| !entry.muted) {
                self.tell(id, self.timed_out(id, entry.command));
            }
            Some(CloseReason::Drain)
        } else if cut_off && self.is_killing() {
            Some(CloseReason::Killed)
        } else if session.fragile {
            Some(CloseReason::StateLost)
        } else if session.is_listening() && fell_behind {
            Some(CloseReason::BacklogLimit)
        } else {
            let confirming = state.confirmations.0 > 0 && state.confirmations.1 > 0;
            confirming.then_some(CloseReason::PartlyAnswered)
        }
    }
}

impl<'a> Recalled<'a> {
    fn parts(&self) -> (&Entry, &'a [u8]) {
        let (Self::NeverSent(entry, bytes) | Self::Sent(entry, bytes)) = self;
        (entry, bytes)
    }
}
