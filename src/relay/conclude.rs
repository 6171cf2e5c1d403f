//! Changes a session by the reply to a solo request, and rewrites replies that name the server's
//! ids or cursors.

use super::entry::Entry;
use super::job::is_queued;
use super::{ClientId, LinkId, Relay};
use crate::command::{Class, Command};
use crate::resp::request::Request;
use crate::resp::{is_word, reply};
use crate::session::{Replies, Watch};
use crate::stats::CloseReason;

impl Relay {
    /// Whether a solo request's reply may be passed on before all of it has come.
    pub(super) fn may_stream_solo(&self, id: ClientId, class: Class) -> bool {
        match class {
            Class::Exec => !self.clients[id]
                .session()
                .transaction
                .as_ref()
                .is_some_and(|open| open.special),
            _ => {
                class.is_inert() || matches!(class, Class::Admin | Class::Unknown | Class::Fragile)
            }
        }
    }

    /// Applies the reply to the solo request. Returns what the client gets instead, if anything.
    pub(super) fn conclude(
        &mut self,
        id: ClientId,
        link: LinkId,
        entry: &mut Entry,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let length = self.clients[id].solo?;
        let inbox = std::mem::take(&mut self.clients[id].inbox);
        let (request, class) = (Request(&inbox[..length]), entry.command.class());
        let replies = self.clients[id].session().replies;
        let stranger = self.owes_login(id);
        self.spend_flags(id, entry.command);
        let instead = if self.clients[id].session().transaction.is_some() && is_queued(class) {
            self.record_queued(id, class, request.0, answer);
            None
        } else {
            self.apply(id, link, entry.command, request, answer)
        };
        if stranger && self.owes_login(id) && class != Class::Reset && !reply::is_error(answer) {
            // The password may be gone, which the door must say. This link has confirmed no role.
            self.retire_quietly(link);
            self.clients[id].serial = self.next_serial();
        }
        let client = &mut self.clients[id];
        if matches!(class, Class::Reply | Class::Reset) && answer != crate::resp::write::QUEUED {
            let skipped = class == Class::Reset && replies == Replies::SkipNext;
            let now_muted = client.session().replies != Replies::On;
            entry.muted = if reply::is_error(answer) {
                entry.muted
            } else {
                skipped || now_muted
            };
        }
        if client.own == Some(link) {
            self.links[link].marked |= client.session().marks_link();
        }
        if !client.closed {
            client.inbox = inbox;
        }
        instead
    }

    pub(super) fn record_queued(
        &mut self,
        id: ClientId,
        class: Class,
        request: &[u8],
        answer: &[u8],
    ) {
        let limit = self.policy.limits.request;
        let Some(transaction) = &mut self.clients[id].session_mut().transaction else {
            return;
        };
        transaction.queue(class, request, !reply::is_error(answer));
        if transaction.queued.len() > limit {
            self.close(id, CloseReason::RequestLimit);
        }
    }

    fn apply(
        &mut self,
        id: ClientId,
        link: LinkId,
        command: Command,
        request: Request<'_>,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let accepted = !reply::is_error(answer);
        let client = &mut self.clients[id];
        match command.class() {
            // An earlier command of the same transaction may have closed it.
            _ if client.closed => {}
            Class::Auth | Class::Hello | Class::Select => {
                return self.identified(id, link, request, answer);
            }
            Class::Exec if accepted || reply::error_code(answer) == Some(b"EXECABORT") => {
                return self.executed(id, link, answer);
            }
            Class::Multi | Class::Watch | Class::Discard if !accepted => {
                if let Some(open) = &mut client.session_mut().transaction {
                    let nested = answer.starts_with(b"-ERR MULTI calls")
                        || answer.starts_with(b"-ERR WATCH inside");
                    (open.nested, open.doomed) = (open.nested | nested, open.doomed | !nested);
                }
            }
            Class::Unknown if accepted || !is_rejected_unseen(answer) => {
                client.session_mut().pinned = true
            }
            Class::Kill => return self.killed(id, request, answer),
            _ if !accepted => {}
            Class::Scan { .. } => return self.tag_cursor(link, request, answer),
            Class::Describe => return self.describe(id, link, command, answer),
            Class::Wait => return self.waited(id, command),
            Class::Reset => self.was_reset(id, link),
            Class::ScriptFlush => self.forget_scripts(),
            Class::Tracking => self.tracked(id, request),
            Class::SetInfo => self.set_library(id, link, request.0),
            Class::Multi => client.session_mut().transaction = Some(Box::default()),
            Class::Discard => drop(client.session_mut().end_transaction()),
            Class::Unwatch => client.session_mut().watch = Watch::None,
            Class::Watch if client.session().watch == Watch::Lost => self.links[link].marked = true,
            Class::Watch => client.session_mut().watch = Watch::Active,
            Class::Setting => client.session_mut().set(request),
            Class::Caching => client.session_mut().caching = Some(request.0.to_vec()),
            Class::Fragile => {
                (client.session_mut().fragile, self.links[link].marked) = (true, true)
            }
            Class::Monitor if client.session().monitor => return Some(Vec::new()),
            Class::Monitor => client.session_mut().monitor = true,
            Class::Reply => {
                let session = client.session_mut();
                session.replies = match request.argument(2)? {
                    mode if is_word(mode, "on") => Replies::On,
                    mode if is_word(mode, "skip") && session.replies != Replies::Off => {
                        Replies::SkipNext
                    }
                    _ => Replies::Off,
                };
            }
            _ => {}
        }
        None
    }

    pub(super) fn set_library(&mut self, id: ClientId, link: LinkId, request: &[u8]) {
        self.clients[id].session_mut().set_library(Request(request));
        self.links[link].has_library = true;
    }

    /// Ends the transaction, and applies each queued command by its element of the reply.
    fn executed(&mut self, id: ClientId, link: LinkId, answer: &[u8]) -> Option<Vec<u8>> {
        let transaction = self.clients[id].session_mut().end_transaction();
        let transaction = transaction.filter(|transaction| transaction.special)?;
        let (header, body) = reply::split_aggregate(answer);
        let mut requests = Request::each(&transaction.queued);
        let mut rewritten = header.to_vec();
        for element in reply::frames(body) {
            let request = if element.starts_with(b">") {
                None
            } else {
                requests.next()
            };
            let instead = request
                .and_then(|request| self.apply(id, link, request.command(), request, element));
            rewritten.extend_from_slice(instead.as_deref().unwrap_or(element));
        }
        Some(rewritten)
    }
}

/// Whether Redis turned a command down before any module could have seen it.
fn is_rejected_unseen(error: &[u8]) -> bool {
    let unknown = error
        .get(..12)
        .is_some_and(|start| start.eq_ignore_ascii_case(b"-ERR unknown"));
    unknown
        || error.starts_with(b"-ERR wrong number of arguments")
        || matches!(reply::error_code(error), Some(b"NOAUTH" | b"NOPERM"))
}
