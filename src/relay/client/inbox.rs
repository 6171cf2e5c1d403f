//! A client's requests that are on no link, with the marks that must follow every edit of them.

use std::ops::Deref;

use bytes::BufMut;
use bytes::buf::Limit;

use crate::buffer::{Buffer, BufferPool, LARGE, READ};
use crate::resp::request::{Bounds, Finder, Found, ProtocolError, normalise};

#[derive(Debug, Default)]
pub(in crate::relay) struct Inbox {
    bytes: Buffer,
    finder: Finder,
    /// How much of it has been held.
    held: usize,
    /// How much of it arrived before an error of the proxy's own. Writes there must fail.
    poisoned: usize,
    /// That error was the end of a hold, so the poisoned requests have waited long enough too.
    expired: bool,
    /// Nothing that arrived after that error has been sent, so what comes back from a link is poisoned.
    poisons_returns: bool,
}

impl Deref for Inbox {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Inbox {
    /// Where to read to.
    #[inline]
    pub fn room(&mut self, buffers: &mut BufferPool) -> Limit<&mut Vec<u8>> {
        // A claimed length alone reserves nothing: room grows with what has really arrived.
        let missing = self.finder.at_least().saturating_sub(self.len());
        let wanted = missing.min(self.len()).max(LARGE / 2);
        self.bytes.room(wanted, buffers).limit(READ.max(missing))
    }

    /// Drops the bytes that were read last.
    pub fn unread(&mut self, length: usize) {
        self.bytes.truncate(self.len() - length);
    }

    #[inline]
    pub fn find(&mut self, bounds: &Bounds) -> Result<Found, ProtocolError> {
        self.finder.find(&self.bytes, bounds)
    }

    /// Rewrites the irregular request of this length at the head, and some of those behind it.
    pub fn normalise(&mut self, first: usize, buffers: &mut BufferPool) {
        // An inline request grows up to sixfold, so a large inbox is done an eighth at a time.
        let most = READ.max(self.len() / 8).min(self.len());
        // A part ends with the poison, so that the mark stays between the same two requests.
        let part = first.max(if self.is_poisoned() {
            most.min(self.poisoned)
        } else {
            most
        });
        let mut regular = Buffer::default();
        let out = regular.room(LARGE / 2, buffers);
        normalise(&self.bytes[..part], out);
        out.extend_from_slice(&self.bytes[part..]);
        let clean = self.len() - self.poisoned.max(part);
        std::mem::replace(&mut self.bytes, regular).discard(buffers);
        if self.is_poisoned() {
            self.poisoned = self.len() - clean;
        }
    }

    /// Drops requests from the head. Returns whether they had been held.
    pub fn consume(&mut self, length: usize) -> bool {
        self.bytes.consume(length);
        self.move_marks(length)
    }

    /// Moves requests from the head to a link's log. Returns whether they had been held.
    #[inline]
    pub fn move_to(&mut self, log: &mut Buffer, length: usize, buffers: &mut BufferPool) -> bool {
        log.take_from(&mut self.bytes, length, buffers);
        self.poisons_returns &= length <= self.poisoned;
        self.end_expiry();
        self.move_marks(length)
    }

    /// Puts requests back in front of the others.
    pub fn take_back(&mut self, requests: &[u8]) {
        if requests.is_empty() {
            return;
        }
        self.bytes.replace(0..0, requests);
        self.finder = Finder::default();
        if self.is_poisoned() || self.poisons_returns {
            self.poisoned += requests.len();
        }
    }

    pub fn mark_held(&mut self) {
        self.held = self.len();
    }

    pub fn poison(&mut self, expired: bool) {
        self.poisoned = self.len();
        self.expired = expired;
        self.poisons_returns = true;
    }

    #[inline]
    pub fn is_poisoned(&self) -> bool {
        self.poisoned > 0
    }

    /// A request has gone to a node, so the others may wait for a link again.
    #[inline]
    pub fn end_expiry(&mut self) {
        self.expired = false;
    }

    pub fn is_expired(&self) -> bool {
        self.is_poisoned() && self.expired
    }

    #[inline]
    pub fn footprint(&self) -> usize {
        self.bytes.footprint()
    }

    /// Gives back memory, unless a large request is about to fill it.
    #[inline]
    pub fn shrink(&mut self, buffers: &mut BufferPool) {
        if self.finder.at_least() < LARGE || self.len() < LARGE / 16 {
            self.bytes.shrink(buffers);
        }
    }

    pub fn discard(&mut self, buffers: &mut BufferPool) {
        std::mem::take(self).bytes.discard(buffers);
    }

    #[inline]
    fn move_marks(&mut self, length: usize) -> bool {
        let was_held = self.held > 0;
        self.held = self.held.saturating_sub(length);
        self.poisoned = self.poisoned.saturating_sub(length);
        was_held
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::write::words;

    fn inbox_with(bytes: &[u8], buffers: &mut BufferPool) -> Inbox {
        let mut inbox = Inbox::default();
        inbox.bytes.append(bytes, buffers);
        inbox
    }

    #[test]
    fn poison_covers_what_had_arrived_and_what_is_put_back_but_nothing_later() {
        let (buffers, ping) = (&mut BufferPool::default(), words("PING"));
        let mut inbox = inbox_with(&ping, buffers);
        inbox.mark_held();
        inbox.poison(true);
        inbox.room(buffers).put_slice(&ping);
        inbox.take_back(&ping);
        assert!(inbox.consume(ping.len()) && inbox.is_expired());
        inbox.consume(ping.len());
        assert!(!inbox.is_poisoned() && !inbox.consume(ping.len()));
    }

    #[test]
    fn what_was_on_a_link_at_the_error_comes_back_poisoned_and_a_later_request_does_not() {
        let (buffers, ping) = (&mut BufferPool::default(), words("PING"));
        let mut inbox = Inbox::default();
        inbox.poison(false);
        inbox.take_back(&ping);
        assert!(inbox.is_poisoned());
        inbox.consume(ping.len());
        inbox.room(buffers).put_slice(&ping);
        inbox.move_to(&mut Buffer::default(), ping.len(), buffers);
        inbox.take_back(&ping);
        assert!(!inbox.is_poisoned());
    }

    #[test]
    fn a_flood_of_inline_requests_grows_by_less_than_its_size() {
        let (buffers, flood) = (&mut BufferPool::default(), b"a\n".repeat(4 * READ));
        let mut inbox = inbox_with(&flood, buffers);
        inbox.normalise(2, buffers);
        assert!(inbox.starts_with(&words("a")) && inbox.ends_with(b"a\na\n"));
        assert!(inbox.len() < 2 * flood.len());
    }
}
