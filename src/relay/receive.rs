//! Finds the frames in what a link has read, and tells pushes from replies.

use super::entry::{Entry, Kind};
use super::fate::Loss;
use super::link::{NEAR, PartialFrame, Role, State, Stream};
use super::{ClientId, LinkId, Relay};
use crate::buffer::{Buffer, LARGE};
use crate::resp::reply;
use crate::resp::scan::{Progress, Scanner};

/// Stands for a reply that has been passed on in pieces: neither an error nor null.
const STREAMED: &[u8] = b"+\r\n";

impl Relay {
    /// Handles what was read into [`Relay::link_input`].
    pub fn link_read(&mut self, id: LinkId, length: usize) {
        let mut input = std::mem::take(&mut self.links[id].input);
        while length > 0 && !input.is_empty() && !self.links[id].is_closed() {
            let link = &self.links[id];
            if link.tunnel {
                let all = input.len();
                self.give(link.owner(), &mut input, all);
            } else if !(self.pass_run(id, &mut input) || self.take_frame(id, &mut input)) {
                break;
            }
        }
        let link = &self.links[id];
        match link.frame {
            Some(frame) if frame.stream.is_some() || link.role == Role::Shared => {}
            _ => input.shrink(&mut self.pool),
        }
        self.links[id].input = input;
        if length > 0 && !self.links[id].is_closed() {
            self.sweeps.active = true;
            self.rest_link(id);
        }
    }

    /// The common case: passes on, in one piece, a client's consecutive replies that need no
    /// closer look. Returns whether there were any.
    #[inline]
    fn pass_run(&mut self, id: LinkId, input: &mut Buffer) -> bool {
        let keeps = self.keeps(id);
        let link = &mut self.links[id];
        let Some(to) = link.entries.front().and_then(Entry::client) else {
            return false;
        };
        let client = &mut self.clients[to];
        let special =
            client.closed || client.retraction.is_some() || client.session().is_listening();
        if special || client.script_replies > 0 || link.frame.is_some() || !link.is_ready() {
            return false;
        }
        let (mut end, mut count, mut length, mut wrote) = (0, 0, 0, false);
        let bytes = &input[..];
        while let Some(entry) = link.entries.front()
            && let Some(first) = bytes.get(end)
        {
            let plain = entry.kind == Kind::Plain && entry.preface == 0 && !entry.muted;
            if entry.client != to as u32
                || !plain
                || matches!(first, b'-' | b'>')
                || (keeps && entry.writes)
            {
                break;
            }
            let mut scanner = Scanner::replies(1);
            match scanner.scan(&bytes[end..]) {
                Ok(Progress::Done(reply)) => end += reply,
                Ok(Progress::Partial(scanned)) => {
                    link.frame = Some(PartialFrame {
                        scanner,
                        scanned,
                        stream: None,
                    });
                    break;
                }
                Err(_) => break,
            }
            self.stats.requests[entry.command.index()] += 1;
            if entry.timed
                && let Some(sent) = link.timed_at.take()
            {
                self.stats.latencies.push((entry.command, self.now - sent));
            }
            (count, length, wrote) = (count + 1, length + entry.length, wrote | entry.writes);
            link.entries.pop_front();
        }
        if count == 0 {
            return false;
        }
        link.consume(length);
        client.outstanding -= count;
        client.outstanding_bytes -= length;
        client.outbox.take_from(input, end, &mut self.pool);
        client.earn(count, end);
        client.answered();
        let idle = client.inbox.is_empty() && client.own.is_none() && !client.ended;
        if wrote {
            self.generation.acknowledged_at = Some(self.now);
        }
        if !idle {
            self.wake(to);
        }
        self.touch_client(to);
        self.recover();
        true
    }

    /// Handles the next frame. Returns whether all of it was there.
    fn take_frame(&mut self, id: LinkId, input: &mut Buffer) -> bool {
        let link = &mut self.links[id];
        let mut frame = link.frame.take().unwrap_or_else(|| {
            let preface = link.entries.front().map_or(0, |entry| entry.preface);
            let scanner = if input[0] == b'>' {
                Scanner::frame(b'>')
            } else {
                Scanner::replies(preface + 1)
            };
            PartialFrame {
                scanner,
                scanned: 0,
                stream: None,
            }
        });
        match (frame.scanner.scan(&input[frame.scanned..]), frame.stream) {
            (Err(_), _) => {
                self.links[id].frame = Some(frame);
                self.lose_link(id, Loss::Broken);
                false
            }
            (Ok(Progress::Done(end)), None) => {
                self.on_frame(id, &input[..frame.scanned + end]);
                input.consume(frame.scanned + end);
                true
            }
            (Ok(Progress::Done(end)), Some(stream)) => {
                self.give(stream.to, input, end);
                self.end_stream(id, stream);
                true
            }
            (Ok(Progress::Partial(scanned)), _) => {
                frame.scanned += scanned;
                // A small frame waits until it is whole, so that a lost link leaves none half sent.
                if frame.stream.is_none() && frame.scanned >= LARGE {
                    frame.stream = self.begin_stream(id, input);
                }
                if let Some(stream) = frame.stream {
                    self.give(stream.to, input, std::mem::take(&mut frame.scanned));
                }
                self.links[id].frame = Some(frame);
                false
            }
        }
    }

    fn give(&mut self, to: Option<ClientId>, input: &mut Buffer, length: usize) {
        match to.filter(|&id| self.clients.get(id).is_some_and(|client| !client.closed)) {
            Some(id) => {
                self.clients[id]
                    .outbox
                    .take_from(input, length, &mut self.pool);
                self.touch_client(id);
            }
            None => input.consume(length),
        }
    }

    /// `None` if the frame is needed whole.
    fn begin_stream(&mut self, id: LinkId, start: &[u8]) -> Option<Stream> {
        if self.is_push(id, start) {
            return Some(Stream {
                to: self.open_push(id),
                is_push: true,
            });
        }
        let entry = *self.links[id].entries.front()?;
        let streams = match entry.kind {
            Kind::Plain => !reply::is_error(start),
            Kind::Solo => {
                !reply::is_error(start)
                    && self.may_stream_solo(entry.client()?, entry.command.class())
            }
            kind => kind == Kind::Ignored,
        };
        if streams {
            self.learn_from_reply(id, start);
        }
        streams.then(|| Stream {
            to: self.open_reply(id, &entry, STREAMED),
            is_push: false,
        })
    }

    fn end_stream(&mut self, id: LinkId, stream: Stream) {
        if !stream.is_push {
            self.on_reply(id, STREAMED, true);
        }
        if matches!(self.links[id].state, State::Finishing(_)) {
            self.lose_link(id, Loss::Switched);
        }
    }

    fn on_frame(&mut self, id: LinkId, frame: &[u8]) {
        if self.is_push(id, frame) {
            if let Some(owner) = self.open_push(id) {
                self.tell(owner, frame);
            }
        } else if !self.on_refusal(id, frame) {
            self.on_reply(id, frame, false);
        }
    }

    /// Returns who is to get a push. Replies before it can no longer be withdrawn.
    fn open_push(&mut self, id: LinkId) -> Option<ClientId> {
        let owner = self.links[id].owner()?;
        self.let_stand(owner);
        Some(owner)
    }

    /// Whether a frame answers no request. Its start is enough to tell.
    fn is_push(&self, id: LinkId, frame: &[u8]) -> bool {
        let link = &self.links[id];
        let session = link.owner().map(|owner| self.clients[owner].session());
        let is = |kind: &[u8]| {
            reply::elements(frame)
                .next()
                .and_then(reply::text)
                .is_some_and(|word| word.ends_with(kind))
        };
        match frame {
            [b'>', ..] => link.entries.is_empty() || !is(b"subscribe"),
            [b'*', ..] => {
                session.is_some_and(|session| session.is_subscribed())
                    && !self.link_profile(id).resp3
                    && (link.entries.is_empty() || is(b"message"))
            }
            [b'+', b'0'..=b'9', ..] => session.is_some_and(|session| session.monitor),
            _ => false,
        }
    }

    fn rest_link(&mut self, id: LinkId) {
        let link = &mut self.links[id];
        link.active_at = self.now;
        link.near |= link
            .sent_at
            .take()
            .is_some_and(|sent| self.now < sent + NEAR);
        if link.gathered > 0 {
            self.touch_link(id);
        }
        let link = &mut self.links[id];
        if link.entries.is_empty() {
            link.log.release(&mut self.pool);
            link.entries.shrink_to(2048);
            match (&link.state, link.role) {
                (State::Greeting, _) => self.finish_greeting(id),
                (State::Retiring, _) => return self.lose_link(id, Loss::Dropped),
                (_, Role::Own(owner)) if !self.clients[owner].inbox.is_empty() => self.wake(owner),
                (_, Role::Door) => self.wake_waiting(),
                _ => {}
            }
            if matches!(self.links[id].role, Role::Shared | Role::Spare) {
                self.next_login(self.links[id].profile);
            }
        }
        self.pace(id);
    }
}
