//! How Redis's reply to a request changes a session.

use super::{Replies, Session, Transaction, Watch, Watched};
use crate::command::{Class, Command};
use crate::resp::error::ServerError;
use crate::resp::request::Request;
use crate::resp::{is_word, reply};

/// What a reply means beyond the session.
#[derive(Debug)]
pub enum Effect {
    None,
    /// AUTH, HELLO or SELECT, accepted or not.
    Identity,
    Reset,
    /// A transaction ran whose commands must each be applied by its element of the reply.
    Executed(Box<Transaction>),
    /// CLIENT KILL, accepted or not.
    Kill,
    Cursor,
    Description,
    Waited,
    ScriptsFlushed,
    Tracking,
    /// The link now shows the client's library.
    Library,
    /// The link now has state that the session does not describe.
    Residue,
    /// Redis itself would not have answered.
    Silence,
}

impl Session {
    /// Applies the reply to a request that ran, rather than being queued.
    pub fn apply(&mut self, command: Command, request: Request<'_>, answer: &[u8]) -> Effect {
        use Class::*;
        let error = ServerError::classify(answer);
        match (command.class(), error) {
            (Select, None) => {
                // The keys that are watched so far are those of another database.
                self.watched_mut().into_iter().for_each(Watched::bind);
                return Effect::Identity;
            }
            (Auth | Hello | Select, _) => return Effect::Identity,
            (Kill, _) => return Effect::Kill,
            (Exec, None | Some(ServerError::ExecAbort)) => {
                let special = self.end_transaction().filter(|ended| ended.is_special());
                return special.map_or(Effect::None, Effect::Executed);
            }
            (Multi | Watch | Discard, Some(error)) => {
                if let Some(open) = &mut self.transaction {
                    open.note_refusal(error);
                }
            }
            (Unknown, _) => self.pinned |= !error.is_some_and(ServerError::is_rejected_unseen),
            (_, Some(_)) => {}
            (Scan { .. }, None) => return Effect::Cursor,
            (Describe, None) => return Effect::Description,
            (ScriptFlush, None) => return Effect::ScriptsFlushed,
            (Wait, None) => {
                self.waits = true;
                return Effect::Waited;
            }
            (Reset, None) => {
                self.reset();
                return Effect::Reset;
            }
            (Tracking, None) => {
                self.set_tracking(request);
                return Effect::Tracking;
            }
            (SetInfo, None) => {
                self.set_library(request);
                return Effect::Library;
            }
            (Fragile, None) => {
                self.fragile = true;
                return Effect::Residue;
            }
            (Watch, None) if self.watch() == self::Watch::Lost => return Effect::Residue,
            (Watch, None) => self.watched.get_or_insert_default().add(request),
            (Unwatch, None) => self.watched = None,
            (Multi, None) => self.transaction = Some(Box::default()),
            (Discard, None) => drop(self.end_transaction()),
            (Setting, None) => self.set(request),
            (Caching, None) => self.caching = Some(request.0.to_vec()),
            (Monitor, None) if self.monitor => return Effect::Silence,
            (Monitor, None) => self.monitor = true,
            (Reply, None) => self.set_replies(request),
            // Each of their confirmations is applied as it comes.
            (Subscribe(_) | Unsubscribe(_), None) => {}
            (
                Read
                | Role
                | Write
                | Publish
                | Script { .. }
                | ScriptLoad
                | Admin
                | Remedy
                | Pop { .. }
                | StreamRead { .. }
                | Quit
                | Unblock
                | Tunnel
                | Http,
                None,
            ) => {}
        }
        Effect::None
    }

    /// Applies one confirmation of a SUBSCRIBE or UNSUBSCRIBE.
    pub fn apply_confirmation(&mut self, class: Class, frame: &[u8]) {
        match (class, reply::elements(frame).nth(1).and_then(reply::text)) {
            (Class::Subscribe(kind), Some(name)) => self.subscriptions.insert(kind, name),
            (Class::Unsubscribe(kind), Some(name)) => self.subscriptions.remove(kind, name),
            _ => {}
        }
    }

    /// Records a setting that Redis accepted.
    pub fn set(&mut self, request: Request<'_>) {
        let command = request.command();
        let undone = match command.name() {
            "readwrite" => Command::find(b"readonly", || None),
            _ => command,
        };
        self.settings.retain(|(set, _)| *set != undone);
        let off = match (command.name(), request.argument(2)) {
            ("client|setname", Some(name)) => name.is_empty(),
            (_, Some(value)) => is_word(value, "off"),
            (_, None) => undone != command,
        };
        if !off {
            self.settings.push((command, request.0.to_vec()));
        }
    }

    /// Records a CLIENT SETINFO that Redis accepted.
    pub fn set_library(&mut self, request: Request<'_>) {
        if let (Some(attribute), Some(value)) = (request.argument(2), request.argument(3)) {
            self.library[usize::from(is_word(attribute, "lib-ver"))] = value.to_vec();
        }
    }

    fn set_tracking(&mut self, request: Request<'_>) {
        if request.argument(2).is_some_and(|mode| is_word(mode, "off")) {
            self.tracking = None;
            self.caching = None;
        } else {
            self.tracking.get_or_insert_default().add(request);
        }
    }

    fn set_replies(&mut self, request: Request<'_>) {
        self.replies = match request.argument(2) {
            None => return,
            Some(mode) if is_word(mode, "on") => Replies::On,
            Some(mode) if is_word(mode, "skip") && self.replies != Replies::Off => {
                Replies::SkipNext
            }
            Some(_) => Replies::Off,
        };
    }

    /// RESET leaves the library and the capabilities.
    fn reset(&mut self) {
        (self.settings).retain(|(command, _)| command.name() == "client|capa");
        *self = Self {
            settings: std::mem::take(&mut self.settings),
            library: std::mem::take(&mut self.library),
            ..Self::EMPTY
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::write::{OK, words};

    fn apply(session: &mut Session, line: &str, answer: &[u8]) {
        let bytes = words(line);
        session.apply(Request(&bytes).command(), Request(&bytes), answer);
    }

    fn replayed(session: &Session) -> Vec<Vec<u8>> {
        let mut requests = Vec::new();
        session.replay(None, |request| requests.push(request.to_vec()));
        requests
    }

    #[test]
    fn only_what_redis_accepted_is_replayed() {
        let mut session = Session::default();
        apply(&mut session, "CLIENT SETNAME first", OK);
        apply(&mut session, "CLIENT SETNAME second", OK);
        apply(&mut session, "CLIENT NO-EVICT on", b"-NOPERM no\r\n");
        let confirmation = b"*3\r\n$9\r\nsubscribe\r\n$4\r\nnews\r\n:1\r\n";
        session.apply_confirmation(Request(&words("SUBSCRIBE")).command().class(), confirmation);
        apply(&mut session, "MULTI", OK);
        assert_eq!(
            replayed(&session),
            ["CLIENT SETNAME second", "SUBSCRIBE news", "MULTI"].map(words)
        );

        apply(&mut session, "RESET", b"+RESET\r\n");
        assert!(replayed(&session).is_empty());
        assert_eq!((session.needs_link(), session.footprint()), (false, 0));
    }

    #[test]
    fn a_lost_watch_stays_lost_until_the_transaction_ends() {
        let mut session = Session::default();
        apply(&mut session, "WATCH a", OK);
        session.lose_link();
        apply(&mut session, "WATCH b", OK);
        assert_eq!(session.watch(), Watch::Lost);
        apply(&mut session, "UNWATCH", OK);
        assert_eq!(session.watch(), Watch::None);
    }

    #[test]
    fn a_module_pins_the_session_unless_it_never_saw_the_command() {
        let mut session = Session::default();
        apply(
            &mut session,
            "JSON.GET k",
            b"-ERR unknown command 'JSON.GET'\r\n",
        );
        assert!(!session.is_pinned());
        apply(&mut session, "JSON.GET k", b"-ERR no such path\r\n");
        assert!(session.is_pinned());
    }
}
