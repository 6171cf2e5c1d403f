//! Takes back requests that the node refused without running them, to send them again.
//!
//! A refusal proves nothing about the requests behind it. Their replies wait in the outbox until
//! all have come. If none was a write that ran, they are all withdrawn and the requests go back to
//! the inbox. Otherwise a retry would reorder them, and the client gets what Redis answered. So it
//! does if a push comes among them, which cannot be asked for again.

use std::time::Duration;

use super::deliver::last_line;
use super::entry::{Entry, Kind};
use super::link::State;
use super::{ClientId, Event, LinkId, Relay};
use crate::command::{Class, Command};
use crate::resp::{reply, write};
use crate::topology::{Cost, Signal};

const RETRY_AFTER: Duration = Duration::from_millis(25);

#[derive(Debug)]
pub(super) struct Retraction {
    /// Where in the outbox the first refusal starts.
    pub start: usize,
    /// Empty for a solo request, which is still in the inbox.
    requests: Vec<u8>,
    count: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Refusal {
    /// The node is not the master.
    Replica,
    Loading,
    /// `min-replicas-to-write`, while the replicas are still moving to a new master.
    NoReplicas,
}

impl Relay {
    /// Returns whether the frame was a refusal of the link's head, and has been dealt with.
    pub(super) fn on_refusal(&mut self, link: LinkId, frame: &[u8]) -> bool {
        let head = self.links[link]
            .entries
            .front()
            .copied()
            .filter(Entry::is_request);
        let Some((entry, id)) = head.and_then(|entry| Some((entry, entry.client()?))) else {
            return false;
        };
        let Some(refusal) = self
            .refusal(&entry, frame)
            .filter(|_| !self.clients[id].closed)
        else {
            return false;
        };
        self.learn_from_reply(link, frame);
        let client = &mut self.clients[id];
        let start = client.outbox.len();
        client.retraction.get_or_insert_with(|| {
            Box::new(Retraction {
                start,
                requests: Vec::new(),
                count: 0,
            })
        });
        self.set_aside(id, link, &entry);
        if !entry.muted {
            self.tell(id, frame);
        }
        self.retire_head(link);
        let ran = entry.kind != Kind::Queued && self.clients[id].session().transaction.is_none();
        let forgeable =
            ran && matches!(entry.command.class(), Class::Script { .. } | Class::Unknown);
        // One question behind the client's requests answers for them all.
        let asked = forgeable
            && refusal != Refusal::NoReplicas
            && std::mem::replace(&mut self.clients[id].proving, true);
        match refusal {
            _ if asked => {}
            Refusal::Replica if forgeable => {
                self.ask_for(id, link, Kind::Proof, self.link_profile(link).hello())
            }
            Refusal::Loading if forgeable => {
                self.ask_for(id, link, Kind::Proof, &write::request(&["PING"]))
            }
            Refusal::Replica => self.retire(link),
            // The link's transaction is doomed or over, and the client's is not.
            _ if entry.kind != Kind::Plain && self.links[link].owner().is_some() => {
                self.retire(link)
            }
            _ => self.emit(Event::Signal(Signal::Suspect)),
        }
        self.unsend(link);
        self.retract_if_drained(id);
        true
    }

    /// Shows whether a script's error was the node's own.
    pub(super) fn on_proof(&mut self, id: ClientId, link: LinkId, answer: &[u8]) {
        if self.fits_role(link, answer) == Some(false) {
            self.retire(link);
        } else if reply::error_code(answer) != Some(b"LOADING") {
            self.let_stand(id);
        }
    }

    /// Accounts for a reply that is no refusal, but may follow one.
    pub(super) fn follow_refusal(&mut self, id: ClientId, link: LinkId, entry: &Entry) {
        if entry.writes {
            self.let_stand(id);
        } else {
            self.set_aside(id, link, entry);
        }
    }

    /// Gives the client the refusals after all.
    pub(super) fn let_stand(&mut self, id: ClientId) {
        let client = &mut self.clients[id];
        if client.retraction.take().is_some() {
            if let Some(length) = client.solo {
                self.spend_flags(id, Command::UNKNOWN);
                self.finish(id, length, 1);
            }
            self.touch_client(id);
        }
    }

    pub(super) fn retract_if_drained(&mut self, id: ClientId) {
        let client = &mut self.clients[id];
        let Some(retraction) = client.retraction.take_if(|_| client.outstanding == 0) else {
            return;
        };
        client.outbox.truncate(retraction.start);
        client.take_back(&retraction.requests);
        (client.solo, client.refused) = (None, true);
        if self.outage.retry_at.is_none_or(|time| time <= self.now) {
            self.outage.retry_at = Some(self.now + RETRY_AFTER);
        }
        self.count(Cost {
            resent: retraction.count,
            ..Cost::default()
        });
        self.wake(id);
    }

    /// The node is not what this link needs. Nothing more is sent on it.
    pub(super) fn retire(&mut self, link: LinkId) {
        if self.links[link].state != State::Retiring {
            self.turn_from(link);
        }
        self.unsend(link);
        self.retire_quietly(link);
    }

    fn set_aside(&mut self, id: ClientId, link: LinkId, entry: &Entry) {
        if let Some(retraction) = &mut self.clients[id].retraction {
            retraction.count += u64::from(entry.preface) + 1;
            if entry.kind != Kind::Solo {
                retraction
                    .requests
                    .extend_from_slice(self.links[link].head());
            }
        }
    }

    fn refusal(&self, entry: &Entry, frame: &[u8]) -> Option<Refusal> {
        if entry.command.class() != Class::Exec {
            // With CLIENT CACHING before it, the read's reply is the last.
            return self.refusal_in(
                if entry.preface == 0 {
                    frame
                } else {
                    last_line(frame)?
                },
                entry,
            );
        }
        let abort = if entry.preface == 0 {
            frame
        } else {
            last_line(frame)?
        };
        let cause = abort.strip_prefix(b"-EXECABORT Transaction discarded because of")?;
        match cause.strip_prefix(b": ") {
            Some(cause) => self.refusal_in(&[b"-", cause].concat(), entry),
            None => reply::frames(frame).find_map(|queued| self.refusal_in(queued, entry)),
        }
    }

    fn refusal_in(&self, error: &[u8], entry: &Entry) -> Option<Refusal> {
        let script = matches!(entry.command.class(), Class::Script { .. });
        // Redis 6 wraps a script's errors.
        let wrapped = script
            && error.starts_with(b"-ERR Error running script")
            && memchr::memmem::find(error, b"-READONLY ").is_some();
        match reply::error_code(error)? {
            b"LOADING" => Some(Refusal::Loading),
            b"MASTERDOWN" => Some(Refusal::Replica),
            _ if self.policy.read_only => None,
            b"READONLY" | b"REDIRECT" => Some(Refusal::Replica),
            b"UNBLOCKED"
                if error.starts_with(b"-UNBLOCKED force")
                    && (entry.kind == Kind::Solo || entry.command.class() == Class::Wait) =>
            {
                Some(Refusal::Replica)
            }
            // Redis checks this before a script's first write, and passes its own text on.
            b"NOREPLICAS"
                if self.is_generation_young()
                    && error.starts_with(b"-NOREPLICAS Not enough good") =>
            {
                Some(Refusal::NoReplicas)
            }
            _ => wrapped.then_some(Refusal::Replica),
        }
    }
}
