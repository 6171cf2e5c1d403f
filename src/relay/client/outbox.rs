//! A client's replies, and which of them it may not see yet. Only this module knows where in the
//! bytes a reply lies.

use std::time::Instant;

use crate::buffer::{Buffer, BufferPool};
use crate::relay::errors;
use crate::relay::key::LinkKey;

#[derive(Debug, Default)]
pub(in crate::relay) struct Outbox {
    bytes: Buffer,
    /// How much the socket has taken so far. Spans count from the connection's first byte.
    sent: u64,
    withheld: Vec<Span>,
    retry: Option<Box<PendingRetry>>,
    /// The last bytes are the start of a frame.
    mid_frame: bool,
    flow: Flow,
}

/// The reply to a write that is not known to outlive its master.
#[derive(Clone, Copy, Debug)]
pub(in crate::relay) struct WithheldReply {
    pub answered_at: Instant,
    pub link: LinkKey,
    /// How many replies of a transaction come before its last.
    pub preface: u32,
    /// A blocking pop is reissued rather than declared in doubt.
    pub pop: bool,
    /// The session has changed with it, so the client cannot go on in doubt.
    pub changes_session: bool,
    pub proof: Proof,
}

/// What is missing before a write may be acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Proof {
    /// Proof that no failover had begun, unheard.
    Lease,
    /// Proof that the replicas or the next master have the write, or that the danger has passed.
    Survival,
}

/// What became of the withheld replies that were given up.
#[derive(Debug, Default, PartialEq, Eq)]
pub(in crate::relay) struct Withdrawn {
    pub in_doubt: u64,
    pub pop: bool,
}

/// Requests that the node refused, and those behind them. Their replies wait until all have come.
#[derive(Debug, Default)]
pub(in crate::relay) struct PendingRetry {
    start: u64,
    /// Empty for an exclusive request, which is still in the inbox.
    pub requests: Vec<u8>,
    pub count: u64,
}

#[derive(Debug)]
struct Span {
    start: u64,
    /// `None` while the reply is still arriving.
    end: Option<u64>,
    reply: WithheldReply,
}

#[derive(Clone, Copy, Debug, Default)]
enum Flow {
    #[default]
    Open,
    /// The socket is full.
    Jammed {
        /// When it last took anything, or first jammed.
        since: Instant,
        /// The client has read while a link waited for it, so it is slow rather than stuck.
        reading: bool,
        /// What it holds in this process, as TLS does.
        buffered: usize,
    },
}

impl Outbox {
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len()
    }

    /// What the client may be sent.
    #[inline]
    pub fn sendable(&self) -> &[u8] {
        let withheld = self.withheld.first().map(|span| span.start);
        let retry = self.retry.as_ref().map(|retry| retry.start);
        match withheld.into_iter().chain(retry).min() {
            Some(start) => &self.bytes[..self.index(start)],
            None => &self.bytes,
        }
    }

    #[inline]
    pub fn footprint(&self) -> usize {
        let socket = match self.flow {
            Flow::Jammed { buffered, .. } => buffered,
            Flow::Open => 0,
        };
        self.bytes.footprint() + self.withheld.len() * size_of::<Span>() + socket
    }

    #[inline]
    pub fn append(&mut self, bytes: &[u8], buffers: &mut BufferPool) {
        self.bytes.append(bytes, buffers);
    }

    #[inline]
    pub fn take_from(&mut self, input: &mut Buffer, length: usize, buffers: &mut BufferPool) {
        self.bytes.take_from(input, length, buffers);
    }

    pub fn is_mid_frame(&self) -> bool {
        self.mid_frame
    }

    pub fn begin_stream(&mut self) {
        self.mid_frame = true;
    }

    /// The frame that was appended last is whole.
    pub fn end_frame(&mut self) {
        self.mid_frame = false;
        let end = self.end();
        if let Some(span) = self.withheld.last_mut() {
            span.end.get_or_insert(end);
        }
    }

    /// The socket took this much, and may be `full` with some bytes in its own buffer.
    #[inline]
    pub fn handle_sent(
        &mut self,
        length: usize,
        full: Option<usize>,
        now: Instant,
        buffers: &mut BufferPool,
    ) {
        self.bytes.consume(length);
        self.bytes.release(buffers);
        self.sent += length as u64;
        self.flow = full.map_or(Flow::Open, |buffered| Flow::Jammed {
            since: self.jammed_since().filter(|_| length == 0).unwrap_or(now),
            reading: self.is_slow_reader(),
            buffered,
        });
    }

    #[inline]
    pub fn is_jammed(&self) -> bool {
        matches!(self.flow, Flow::Jammed { .. })
    }

    /// Since when its socket has taken nothing.
    pub fn jammed_since(&self) -> Option<Instant> {
        match self.flow {
            Flow::Jammed { since, .. } => Some(since),
            Flow::Open => None,
        }
    }

    pub fn is_slow_reader(&self) -> bool {
        matches!(self.flow, Flow::Jammed { reading: true, .. })
    }

    pub fn note_slow_reader(&mut self) {
        if let Flow::Jammed { reading, .. } = &mut self.flow {
            *reading = true;
        }
    }

    #[inline]
    pub fn has_withheld(&self) -> bool {
        !self.withheld.is_empty()
    }

    pub fn withheld(&self) -> impl DoubleEndedIterator<Item = &WithheldReply> {
        self.withheld.iter().map(|span| &span.reply)
    }

    /// A pop is always the last, since nothing is sent behind it.
    pub fn withheld_pop(&self) -> Option<&WithheldReply> {
        self.withheld().next_back().filter(|reply| reply.pop)
    }

    /// The withheld pop is now to be confirmed on this link.
    pub fn move_pop(&mut self, link: LinkKey) {
        if let Some(span) = self.withheld.last_mut() {
            span.reply.link = link;
        }
    }

    /// Withholds the reply that is appended next, and all that follow it.
    pub fn withhold(&mut self, reply: WithheldReply) {
        let start = self.end();
        self.withheld.push(Span {
            start,
            end: None,
            reply,
        });
    }

    /// Releases the replies that are safe. Returns when the last of them was answered.
    pub fn release(&mut self, safe: impl Fn(&WithheldReply) -> bool) -> Option<Instant> {
        let released = self.withheld.extract_if(.., |span| safe(&span.reply));
        let latest = released.map(|span| span.reply.answered_at).max();
        if self.withheld.is_empty() {
            self.withheld.shrink_to(1024);
        }
        latest
    }

    /// Whether one of these replies is still arriving, and so cannot be replaced.
    pub fn is_arriving(&self, chosen: impl Fn(&WithheldReply) -> bool) -> bool {
        (self.withheld.last()).is_some_and(|span| span.end.is_none() && chosen(&span.reply))
    }

    /// Replaces whole replies with INDOUBT, or removes a pop's so that it can be reissued.
    pub fn withdraw(&mut self, lost: impl Fn(&WithheldReply) -> bool) -> Withdrawn {
        let mut withdrawn = Withdrawn::default();
        let Some(first) = self.withheld.iter().position(|span| lost(&span.reply)) else {
            return withdrawn;
        };
        let base = self.withheld[first].start;
        let (mut tail, mut copied) = (Vec::new(), base);
        let moved = |at: u64, tail: &[u8], copied: u64| at + base + tail.len() as u64 - copied;
        for span in self.withheld.split_off(first) {
            let Some(end) = span.end.filter(|_| lost(&span.reply)) else {
                self.withheld.push(Span {
                    start: moved(span.start, &tail, copied),
                    end: span.end.map(|end| moved(end, &tail, copied)),
                    ..span
                });
                continue;
            };
            tail.extend_from_slice(&self.bytes[self.index(copied)..self.index(span.start)]);
            copied = end;
            withdrawn.pop |= span.reply.pop;
            if !span.reply.pop {
                withdrawn.in_doubt += 1;
                tail.extend(errors::in_doubt(span.reply.preface));
            }
        }
        if let Some(retry) = &mut self.retry {
            retry.start = moved(retry.start, &tail, copied);
        }
        self.bytes
            .replace(self.index(base)..self.index(copied), &tail);
        withdrawn
    }

    #[inline]
    pub fn retry(&self) -> Option<&PendingRetry> {
        self.retry.as_deref()
    }

    pub fn retry_mut(&mut self) -> Option<&mut PendingRetry> {
        self.retry.as_deref_mut()
    }

    /// The reply that is appended next is a refusal.
    pub fn begin_retry(&mut self) {
        let start = self.end();
        (self.retry).get_or_insert_with(|| {
            Box::new(PendingRetry {
                start,
                ..PendingRetry::default()
            })
        });
    }

    /// Lets the client see the refusals. Returns whether there were any.
    pub fn cancel_retry(&mut self) -> bool {
        self.retry.take().is_some()
    }

    /// Removes the refusals and the replies behind them.
    pub fn take_retry(&mut self) -> Option<Box<PendingRetry>> {
        let retry = self.retry.take()?;
        self.bytes.truncate(self.index(retry.start));
        Some(retry)
    }

    /// Keeps only the replies that are final.
    pub fn close(&mut self) {
        self.bytes.truncate(self.sendable().len());
        self.withheld = Vec::new();
        self.retry = None;
    }

    pub fn discard(&mut self, buffers: &mut BufferPool) {
        std::mem::take(self).bytes.discard(buffers);
    }

    /// Whether the spans are in order, within the bytes, and before any refusal.
    pub fn is_consistent(&self) -> bool {
        let spans = self
            .withheld
            .iter()
            .flat_map(|span| [Some(span.start), span.end]);
        let marks = spans.chain([self.retry.as_ref().map(|retry| retry.start)]);
        ([self.sent]
            .into_iter()
            .chain(marks.flatten())
            .chain([self.end()]))
        .is_sorted()
    }

    #[inline]
    fn index(&self, offset: u64) -> usize {
        (offset - self.sent) as usize
    }

    fn end(&self) -> u64 {
        self.sent + self.bytes.len() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn withhold(outbox: &mut Outbox, preface: u32, bytes: &[u8]) {
        outbox.withhold(WithheldReply {
            answered_at: Instant::now(),
            link: LinkKey::default(),
            preface,
            pop: false,
            changes_session: false,
            proof: Proof::Survival,
        });
        outbox.append(bytes, &mut BufferPool::default());
        outbox.end_frame();
    }

    #[test]
    fn marks_follow_the_bytes_through_writes_and_replacements() {
        let (mut outbox, buffers) = (Outbox::default(), &mut BufferPool::default());
        outbox.append(b"read", buffers);
        withhold(&mut outbox, 0, b"lost");
        outbox.append(b"between", buffers);
        withhold(&mut outbox, 1, b"safe");
        outbox.begin_retry();
        outbox.append(b"refused", buffers);
        outbox.handle_sent(3, None, Instant::now(), buffers);
        assert_eq!(outbox.sendable(), b"d");

        let withdrawn = outbox.withdraw(|reply| reply.preface == 0);
        assert_eq!((withdrawn.in_doubt, outbox.is_consistent()), (1, true));
        assert_eq!(
            outbox.sendable(),
            [b"d", errors::IN_DOUBT, b"between"].concat()
        );
        assert!(outbox.release(|_| true).is_some());
        assert!(outbox.sendable().ends_with(b"betweensafe"));
        outbox.take_retry().unwrap();
        assert_eq!(outbox.len(), outbox.sendable().len());
    }

    #[test]
    fn closing_drops_what_is_not_final() {
        let mut outbox = Outbox::default();
        outbox.append(b"read", &mut BufferPool::default());
        withhold(&mut outbox, 0, b"unsure");
        outbox.close();
        assert_eq!(outbox.sendable(), b"read");
    }
}
