//! An open MULTI: the commands that Redis has queued, and what its EXEC will need.

use crate::command::Class;
use crate::resp::error::ServerError;
use crate::resp::request::Request;

#[derive(Debug, Default)]
pub struct Transaction {
    /// The requests that Redis answered with QUEUED.
    queued: Vec<u8>,
    needs: Needs,
    outcome: Outcome,
    health: Health,
    /// MULTI or WATCH was sent inside it, which dooms it on some servers.
    nested: bool,
}

/// How EXEC's reply is passed on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Outcome {
    #[default]
    AsItIs,
    /// A queued command changes the session, or has a reply that must be rewritten.
    Applied,
    /// The reply will not be one well-formed frame.
    Tunnelled,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    #[default]
    Sound,
    /// Redis refused to queue a command, and will abort.
    Doomed,
    /// The transaction must abort, and its link does not know.
    Broken,
}

/// What a request needs of the master before it may be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    pub writes: bool,
    pub publishes: bool,
    /// The transaction runs a script, or depends on which are loaded.
    pub scripts: bool,
    /// The reply names the node's role.
    pub role: bool,
}

impl Transaction {
    pub fn queued(&self) -> &[u8] {
        &self.queued
    }

    pub fn needs(&self) -> Needs {
        self.needs
    }

    /// Whether EXEC's reply must be looked into.
    pub fn is_special(&self) -> bool {
        self.outcome > Outcome::AsItIs
    }

    pub fn needs_tunnel(&self) -> bool {
        self.outcome == Outcome::Tunnelled
    }

    pub fn is_sound(&self) -> bool {
        self.health == Health::Sound
    }

    /// Whether the proxy itself must answer EXEC with EXECABORT.
    pub fn is_broken(&self) -> bool {
        self.health == Health::Broken
    }

    pub fn is_nested(&self) -> bool {
        self.nested
    }

    /// Whether the client's session depends on whether its EXEC ran.
    pub fn changes_session(&self) -> bool {
        Request::each(&self.queued).any(|request| match request.command().class() {
            // EXEC ends these either way.
            Class::Unwatch | Class::Caching => false,
            class => class.changes_session() || class == Class::Fragile,
        })
    }

    /// Records Redis's answer to a command sent inside it.
    pub fn queue(&mut self, class: Class, request: &[u8], accepted: bool) {
        use Class::{Monitor, Reply, Subscribe, Tunnel, Unsubscribe};
        if !accepted {
            self.health = self.health.max(Health::Doomed);
            return;
        }
        self.queued.extend_from_slice(request);
        self.needs.add(class);
        self.outcome = self.outcome.max(match class {
            Subscribe(_) | Unsubscribe(_) | Monitor | Reply | Tunnel => Outcome::Tunnelled,
            _ if class.is_inert() => Outcome::AsItIs,
            _ => Outcome::Applied,
        });
    }

    /// The proxy has failed a command inside it.
    pub fn doom(&mut self) {
        self.health = Health::Broken;
    }

    /// Redis has refused a MULTI, WATCH or DISCARD inside it.
    pub(super) fn note_refusal(&mut self, error: ServerError) {
        match error {
            ServerError::Nested => self.nested = true,
            _ => self.health = self.health.max(Health::Doomed),
        }
    }

    pub(super) fn lose_link(&mut self) {
        if self.health == Health::Doomed {
            self.doom();
        }
    }
}

impl Needs {
    #[inline]
    pub fn of(class: Class) -> Self {
        Self {
            writes: class.writes(),
            publishes: class == Class::Publish,
            scripts: matches!(
                class,
                Class::Script { .. } | Class::ScriptLoad | Class::ScriptFlush
            ),
            role: matches!(class, Class::Role | Class::Hello),
        }
    }

    #[inline]
    pub fn add(&mut self, class: Class) {
        let other = Self::of(class);
        self.writes |= other.writes;
        self.publishes |= other.publishes;
        self.scripts |= other.scripts;
        self.role |= other.role;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::write::words;

    #[test]
    fn a_doomed_transaction_is_the_proxys_to_abort_once_its_link_is_gone() {
        let mut transaction = Transaction::default();
        transaction.queue(Class::Write, &words("SET k v"), true);
        transaction.lose_link();
        assert!(transaction.is_sound() && transaction.needs().writes && !transaction.is_special());
        transaction.queue(Class::Select, &words("SELECT"), false);
        assert!(!transaction.is_broken() && !transaction.changes_session());
        transaction.lose_link();
        assert!(transaction.is_broken());
    }
}
