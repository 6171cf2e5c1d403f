//! The requests that a link owes replies to, and how far the socket has taken them.
//!
//! A request stays until its reply, to be sent again if need be. The entries' lengths add up to the
//! bytes', and `written <= barrier <= len`. A tunnel's log has bytes and no entries.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use super::entry::{Entry, Flags, Mode, Origin, Sent, Service};
use crate::buffer::{Buffer, BufferPool};
use crate::command::Class;
use crate::relay::client::Client;
use crate::relay::context::Context;
use crate::relay::key::ClientKey;
use crate::resp::request::{Bounds, Request};

#[derive(Debug, Default)]
pub(in crate::relay) struct Log {
    bytes: Buffer,
    entries: VecDeque<Entry>,
    written: usize,
    /// The end of the guard's WAIT. What follows is written only after its reply.
    barrier: Option<usize>,
    /// How many of the entries are clients' exclusive WAITs.
    waits_in_flight: u32,
    /// When the entry that is being timed was sent.
    timed_at: Option<Instant>,
}

/// How far the plain requests behind a job may follow it.
#[derive(Clone, Copy, Debug)]
pub(in crate::relay) struct Reach {
    pub requests: u32,
    pub bytes: usize,
    /// For each request.
    pub bounds: Bounds,
    pub writes: bool,
}

/// Requests that were put on a link, or answered, in one piece.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::relay) struct Run {
    pub count: u32,
    pub length: usize,
    pub wrote: bool,
}

/// Entries that were taken off a link, in order.
pub(in crate::relay) struct Recall {
    bytes: Buffer,
    entries: Vec<(Entry, Range<usize>, bool)>,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::relay) struct Recalled<'a> {
    pub entry: Entry,
    pub request: &'a [u8],
    /// The node had all of it, and may have run it.
    pub sent: bool,
}

impl Log {
    /// Whether the link owes no reply.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn entries(&self) -> &VecDeque<Entry> {
        &self.entries
    }

    /// The entry that the next reply answers.
    #[inline]
    pub fn head(&self) -> Option<Entry> {
        self.entries.front().copied()
    }

    pub fn head_request(&self) -> &[u8] {
        &self.bytes[..self.head().map_or(0, |entry| entry.length)]
    }

    #[inline]
    pub fn unwritten(&self) -> usize {
        self.bytes.len() - self.written
    }

    #[inline]
    pub fn writable(&self) -> &[u8] {
        &self.bytes[self.written..self.barrier.unwrap_or(self.bytes.len())]
    }

    /// Whether the socket has taken nothing that is still unanswered.
    #[inline]
    pub fn is_unsent(&self) -> bool {
        self.written == 0
    }

    /// Whether the node has a whole request to answer.
    #[inline]
    pub fn is_in_flight(&self) -> bool {
        self.head().is_some_and(|head| head.length <= self.written)
    }

    #[inline]
    pub fn has_barrier(&self) -> bool {
        self.barrier.is_some()
    }

    #[inline]
    pub fn has_waits(&self) -> bool {
        self.waits_in_flight > 0
    }

    /// Whether the link has a client's request of which the socket has taken nothing.
    pub fn has_unsent_request(&self) -> bool {
        let mut unwritten = self.unwritten();
        let untouched = |entry: &&Entry| {
            unwritten
                .checked_sub(entry.length)
                .map(|rest| unwritten = rest)
                .is_some()
        };
        (self.entries.iter().rev().take_while(untouched)).any(|entry| entry.request().is_some())
    }

    pub fn footprint(&self) -> usize {
        self.bytes.footprint() + self.entries.len() * size_of::<Entry>()
    }

    pub(super) fn push(&mut self, origin: Origin, request: &[u8], buffers: &mut BufferPool) {
        self.bytes.append(request, buffers);
        self.enter(Entry {
            length: request.len(),
            origin,
        });
    }

    /// Takes a job from the head of a client's inbox, and the plain reads and writes behind it.
    #[inline]
    pub(super) fn push_run(
        &mut self,
        client: &mut Client,
        first: Sent,
        length: usize,
        reach: Reach,
        cx: &mut Context,
    ) -> Run {
        self.entries.push_back(Entry {
            length,
            origin: Origin::Client(first),
        });
        let mut run = Run {
            count: 1,
            length,
            wrote: first.writes(),
        };
        let inbox = &client.inbox()[..];
        let muted = first.flags & Flags::MUTED;
        while run.count < reach.requests && run.length < inbox.len().min(reach.bytes) {
            let Some(request) = Request::first(&inbox[run.length..], &reach.bounds) else {
                break;
            };
            let (length, command) = (request.0.len(), request.command());
            let flags = match command.class() {
                Class::Read => muted,
                Class::Write if reach.writes => muted | Flags::WRITES,
                _ => break,
            };
            let sent = Sent {
                command,
                flags,
                preface: 0,
                ..first
            };
            self.entries.push_back(Entry {
                length,
                origin: Origin::Client(sent),
            });
            run.add(length, sent.writes());
        }
        client.move_requests(&mut self.bytes, run.length, run.count + first.preface, cx);
        run
    }

    /// Adds bytes of a tunnel, which nothing answers.
    pub(super) fn push_through(&mut self, client: &mut Client, length: usize, cx: &mut Context) {
        client.move_requests(&mut self.bytes, length, 1, cx);
    }

    pub(super) fn push_unanswered(&mut self, request: &[u8], buffers: &mut BufferPool) {
        self.bytes.append(request, buffers);
    }

    /// Times one of the last `count` entries, unless one is being timed. Returns whether it tried.
    #[inline]
    pub(super) fn sample(&mut self, count: u32, cx: &mut Context) -> bool {
        if self.timed_at.is_some() {
            return false;
        }
        let chosen = self.entries.len() - 1 - cx.random.usize(..count as usize);
        if let Origin::Client(sent) = &mut self.entries[chosen].origin
            && !matches!(sent.command.class(), Class::Unknown | Class::Wait)
        {
            sent.flags |= Flags::TIMED;
            self.timed_at = Some(cx.now);
        }
        true
    }

    #[inline]
    pub(super) fn handle_written(&mut self, length: usize, tunnel: bool) {
        self.written += length;
        if tunnel {
            self.consume(self.written);
        }
    }

    /// Removes the entry that has just been answered.
    pub(super) fn pop(&mut self, cx: &mut Context) -> Option<Entry> {
        let entry = self.entries.pop_front()?;
        self.consume(entry.length);
        match entry.origin {
            Origin::Client(sent) => self.end_timing(sent, cx),
            Origin::Proxy(Service::Confirm) => self.barrier = None,
            _ => {}
        }
        self.waits_in_flight -= u32::from(is_wait(&entry));
        Some(entry)
    }

    /// Removes a client's ordinary requests from the head, for as long as `answered` finds a reply.
    #[inline]
    pub(super) fn pop_run(
        &mut self,
        client: ClientKey,
        cx: &mut Context,
        mut answered: impl FnMut(Sent) -> bool,
    ) -> Run {
        let mut run = Run::default();
        while let Some(&Entry {
            length,
            origin: Origin::Client(sent),
        }) = self.entries.front()
            && sent.client == client
            && sent.is_ordinary()
            && answered(sent)
        {
            cx.stats.requests[sent.command.index()] += 1;
            self.end_timing(sent, cx);
            run.add(length, sent.writes());
            self.entries.pop_front();
        }
        self.consume(run.length);
        run
    }

    /// Takes clients' entries off; `chosen` is also told whether the socket has begun to take the
    /// entry. If it has, the bytes stay behind, to have their reply discarded.
    pub(super) fn recall(
        &mut self,
        chosen: impl Fn(&Entry, bool) -> bool,
        open: bool,
        buffers: &mut BufferPool,
    ) -> Recall {
        let former = std::mem::take(self);
        let (mut entries, mut start) = (Vec::new(), 0);
        for entry in former.entries {
            let range = start..start + entry.length;
            let taken = former.written.saturating_sub(start).min(entry.length);
            start = range.end;
            let mut origin = entry.origin;
            if entry.client().is_some() && chosen(&entry, taken > 0) {
                // On a link that stays open, the rest of a request follows its start.
                let sent = taken == entry.length || (open && taken > 0);
                entries.push((entry, range.clone(), sent));
                origin = Origin::Discard {
                    preface: entry.preface(),
                };
                if taken == 0 {
                    continue;
                }
            }
            if open {
                self.push(origin, &former.bytes[range], buffers);
                self.written += taken;
                if matches!(origin, Origin::Client(sent) if sent.flags.contains(Flags::TIMED)) {
                    self.timed_at = former.timed_at;
                }
            }
        }
        Recall {
            bytes: former.bytes,
            entries,
        }
    }

    /// Gives back memory while it owes nothing.
    #[inline]
    pub(super) fn shrink(&mut self, buffers: &mut BufferPool) {
        self.bytes.release(buffers);
        self.entries.shrink_to(2048);
    }

    /// Gives back what a burst of requests made it take.
    pub(super) fn trim(&mut self) {
        self.entries.shrink_to(4);
    }

    pub(super) fn discard(mut self, buffers: &mut BufferPool) {
        self.bytes.discard(buffers);
    }

    pub fn is_consistent(&self, tunnel: bool) -> bool {
        let total: usize = self.entries.iter().map(|entry| entry.length).sum();
        let confirms = self
            .entries
            .iter()
            .filter(|entry| entry.service() == Some(Service::Confirm));
        let lengths = if tunnel {
            self.is_empty()
        } else {
            total == self.bytes.len()
        };
        lengths
            && [
                self.written,
                self.barrier.unwrap_or(self.written),
                self.bytes.len(),
            ]
            .is_sorted()
            && confirms.count() == usize::from(self.has_barrier())
            && self.entries.iter().filter(|entry| is_wait(entry)).count()
                == self.waits_in_flight as usize
    }

    fn enter(&mut self, entry: Entry) {
        if entry.service() == Some(Service::Confirm) {
            self.barrier = Some(self.bytes.len());
        }
        self.waits_in_flight += u32::from(is_wait(&entry));
        self.entries.push_back(entry);
    }

    #[inline]
    fn end_timing(&mut self, sent: Sent, cx: &mut Context) {
        if sent.flags.contains(Flags::TIMED)
            && let Some(time) = self.timed_at.take()
        {
            cx.stats.latencies.push((sent.command, cx.now - time));
        }
    }

    #[inline]
    fn consume(&mut self, length: usize) {
        self.bytes.consume(length);
        // Redis may refuse a request before all of it is written.
        self.written = self.written.saturating_sub(length);
        if let Some(barrier) = &mut self.barrier {
            *barrier = barrier.saturating_sub(length);
        }
    }
}

impl Run {
    #[inline]
    fn add(&mut self, length: usize, wrote: bool) {
        self.count += 1;
        self.length += length;
        self.wrote |= wrote;
    }
}

impl Recall {
    pub fn iter(&self) -> impl Iterator<Item = Recalled<'_>> {
        self.entries.iter().map(|(entry, range, sent)| Recalled {
            entry: *entry,
            request: &self.bytes[range.clone()],
            sent: *sent,
        })
    }

    pub fn discard(mut self, buffers: &mut BufferPool) {
        self.bytes.discard(buffers);
    }
}

fn is_wait(entry: &Entry) -> bool {
    let waits = |sent: Sent| sent.mode == Mode::Exclusive && sent.command.class() == Class::Wait;
    entry.request().is_some_and(waits)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;
    use crate::resp::write::words;

    fn log_with(bench: &mut Bench, lines: &[&str], writes: bool) -> (Log, Run) {
        let (key, mut log) = (bench.client(lines), Log::default());
        let job = bench.plan(key);
        let bounds = Bounds::new(usize::MAX, true);
        let reach = Reach {
            requests: 100,
            bytes: usize::MAX,
            bounds,
            writes,
        };
        let run = log.push_run(
            &mut bench.clients[key],
            job.sent(key),
            job.length,
            reach,
            &mut bench.cx,
        );
        (log, run)
    }

    #[test]
    fn a_run_ends_before_the_first_request_that_may_not_follow() {
        let (bench, lines) = (&mut Bench::new(), ["GET a", "GET b", "SET a 1", "MULTI"]);
        let runs = [false, true].map(|writes| log_with(bench, &lines, writes).1);
        assert_eq!(
            runs.map(|run| (run.count, run.wrote)),
            [(2, false), (3, true)]
        );
    }

    #[test]
    fn nothing_is_written_behind_the_guards_wait_until_its_reply() {
        let (mut log, cx) = (Log::default(), &mut Bench::new().cx);
        log.push(Origin::Proxy(Service::Confirm), b"wait", &mut cx.buffers);
        log.push(Origin::Proxy(Service::Hello), b"hello", &mut cx.buffers);
        assert_eq!(log.writable(), b"wait");
        log.handle_written(4, false);
        assert_eq!(log.writable(), b"");
        log.pop(cx);
        assert_eq!(
            (log.writable(), log.is_consistent(false)),
            (&b"hello"[..], true)
        );
    }

    #[test]
    fn a_recall_tells_sent_requests_from_the_rest_and_leaves_no_half_of_one() {
        let bench = &mut Bench::new();
        for (open, rest) in [(true, &words("GET b")[1..]), (false, &[])] {
            let (mut log, _) = log_with(bench, &["GET a", "GET b", "GET c"], true);
            log.handle_written(words("GET a").len() + 1, false);
            let recall = log.recall(|_, _| true, open, &mut bench.cx.buffers);
            assert!(recall.iter().map(|it| it.sent).eq([true, open, false]));
            assert_eq!(log.writable(), rest);
            assert!(log.is_consistent(false) && !log.has_unsent_request());
        }
    }
}
