//! One link's part in the split-brain guard: whose writes its next WAIT confirms.

use crate::relay::key::ClientKey;
use crate::resp::reply;

#[derive(Debug, Default)]
pub(in crate::relay) struct Confirmation {
    /// Clients with withheld replies that the next WAIT releases.
    clients: Vec<ClientKey>,
    /// The link has writes that no WAIT follows yet.
    due: bool,
    /// How many replicas the last WAIT asked for.
    asked: u32,
    /// An ACL refuses WAIT.
    forbidden: bool,
    counts_every_command: bool,
}

impl Confirmation {
    pub fn add(&mut self, client: ClientKey) {
        if self.clients.last() != Some(&client) {
            self.clients.push(client);
        }
    }

    pub fn clients(&self) -> &[ClientKey] {
        &self.clients
    }

    #[inline]
    pub fn is_awaited(&self) -> bool {
        !self.clients.is_empty()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = ClientKey> {
        self.clients.drain(..)
    }

    #[inline]
    pub fn set_due(&mut self) {
        self.due = true;
    }

    #[inline]
    pub fn take_due(&mut self) -> bool {
        std::mem::take(&mut self.due)
    }

    /// Nobody waits for a WAIT any more. One that was still due could land inside a MULTI.
    pub fn cancel(&mut self) {
        self.due = false;
        self.clients.clear();
    }

    pub fn asked(&self) -> u32 {
        self.asked
    }

    pub fn set_asked(&mut self, replicas: u32) {
        self.asked = replicas;
    }

    /// Whether WAIT is known to cover all that the last command saw. From Redis 7.2 on, it covers
    /// only the last one that was replicated.
    pub fn counts_every_command(&self) -> bool {
        self.counts_every_command
    }

    pub fn handle_hello(&mut self, answer: &[u8]) {
        let version = reply::field(answer, "version").and_then(reply::text);
        self.counts_every_command =
            version.is_some_and(|it| it.starts_with(b"6.") || it.starts_with(b"7.0."));
    }

    #[inline]
    pub fn is_forbidden(&self) -> bool {
        self.forbidden
    }

    pub fn set_forbidden(&mut self, forbidden: bool) {
        self.forbidden = forbidden;
    }
}
