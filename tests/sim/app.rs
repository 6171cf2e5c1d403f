//! A client that never resends, and that has every reply and its own close judged.

mod closes;
mod compose;
mod errors;
mod judge;
mod pipeline;

use std::collections::VecDeque;

use fastrand::Rng;
use masterline::resp::reply;

use self::judge::Judge;
use self::pipeline::Pipeline;
use crate::clock::{self, MS, Time, any_scale};
use crate::ledger::Ledger;
use crate::scenario::Feature;
use crate::wire::{Peer, discard};

pub struct App {
    index: usize,
    peer: Peer,
    random: Rng,
    pipeline: Pipeline,
    judge: Judge,
    /// Bytes that it has yet to send, in the pieces between which it pauses.
    staged: VecDeque<Vec<u8>>,
    /// Bytes that wait for room in the socket.
    output: Vec<u8>,
    input: Vec<u8>,
    reads_slowly: bool,
    /// It will hear no more from the proxy.
    done: bool,
}

/// How the proxy met a client.
#[derive(Clone, Copy)]
pub struct Origin {
    pub local: bool,
    pub has_descriptor: bool,
}

impl App {
    pub fn new(
        index: usize,
        peer: Peer,
        origin: Origin,
        ledger: &mut Ledger,
        mut random: Rng,
    ) -> Self {
        ledger.account(index).unwelcome = closes::is_unwelcome(origin, ledger);
        Self {
            index,
            peer,
            pipeline: Pipeline::new(index, ledger),
            judge: Judge::new(index, origin, ledger),
            staged: VecDeque::new(),
            output: Vec::new(),
            input: Vec::new(),
            reads_slowly: ledger.has(Feature::SlowReaders) && random.bool(),
            done: false,
            random,
        }
    }

    /// The proxy has closed it.
    pub fn is_dropped(&self) -> bool {
        self.peer.is_dropped()
    }

    pub fn is_done(&self) -> bool {
        self.done
    }

    /// What the proxy still owes it: a reply, or a close.
    pub fn awaits(&self) -> Option<String> {
        let closing = self.pipeline.is_ending() || self.judge.must_close();
        match self.pipeline.first_unanswered() {
            _ if self.done => None,
            Some(pending) => Some(format!("a reply to {} {:?}", pending.tag, pending.class)),
            None => closing.then(|| format!("the close of app {}", self.index)),
        }
    }

    pub fn may_act(&self) -> bool {
        !self.done && self.pipeline.is_ready() && self.staged.is_empty()
    }

    /// Sends some requests. Returns after how long it goes on with [`App::resume`], if it pauses.
    pub fn act(&mut self, ledger: &mut Ledger) -> Option<Time> {
        compose::burst(&mut self.pipeline, ledger, &mut self.random);
        let pieces = self.pipeline.take_requests();
        // A client that watches a key reads it and thinks before it goes on.
        let thinks = pieces.iter().any(|piece| is_watch(piece)) && self.random.bool();
        match self.random.u8(..6) {
            draw if draw == 0 || thinks => self.staged.extend(pieces),
            1 => {
                let mut first = pieces.concat();
                let second = first.split_off(self.random.usize(..=first.len()));
                self.staged.extend([first, second]);
            }
            _ => self.staged.push_back(pieces.concat()),
        }
        self.judge.publish_interests(&self.pipeline, ledger);
        self.resume(ledger)
    }

    /// Sends its last requests.
    pub fn conclude(&mut self, ledger: &mut Ledger) {
        if self.may_act() {
            compose::epilogue(&mut self.pipeline, ledger, &mut self.random);
            self.staged
                .push_back(self.pipeline.take_requests().concat());
            self.resume(ledger);
        }
    }

    pub fn resume(&mut self, ledger: &mut Ledger) -> Option<Time> {
        let mut piece = self.staged.pop_front()?;
        clock::trace(ledger.now, || {
            format!("app {} -> {}", self.index, clock::show(&piece))
        });
        let longest = if is_watch(&piece) { 256 * MS } else { 32 * MS };
        self.output.append(&mut piece);
        self.send(ledger);
        (!self.staged.is_empty()).then(|| any_scale(&mut self.random, longest))
    }

    /// Writes what the socket has room for.
    pub fn send(&mut self, ledger: &mut Ledger) {
        if !self.output.is_empty() {
            let written = self.peer.write(&self.output);
            discard(&mut self.output, written);
            self.judge.note_progress(ledger.now);
        }
        if self.pipeline.shuts() && self.output.is_empty() && self.staged.is_empty() {
            self.peer.shut();
        }
    }

    /// How long it takes to read what has arrived.
    pub fn reading_delay(&mut self) -> Time {
        match self.reads_slowly && self.random.u8(..3) == 0 {
            true if self.random.u8(..8) == 0 => 800 * MS,
            true => any_scale(&mut self.random, 256) * MS,
            false => self.random.u64(1..20),
        }
    }

    pub fn read(&mut self, ledger: &mut Ledger) {
        if self.done {
            return;
        }
        self.peer.take(&mut self.input);
        self.peer.make_room();
        let reason = self.peer.close_reason();
        let mut used = 0;
        for frame in reply::frames(&self.input) {
            used += frame.len();
            clock::trace(ledger.now, || {
                format!("app {} <- {}", self.index, clock::show(frame))
            });
            let last = used == self.input.len();
            if !(last && reason.is_some_and(|reason| closes::is_farewell(frame, reason))) {
                self.judge.check(frame, &mut self.pipeline, ledger);
            }
        }
        discard(&mut self.input, used);
        self.judge.publish_interests(&self.pipeline, ledger);
        if let Some(reason) = reason {
            clock::trace(ledger.now, || format!("app {} {reason:?}", self.index));
            self.done = true;
            (self.judge).check_close(reason, !self.input.is_empty(), &self.pipeline, ledger);
        }
    }

    /// Closes its socket, whatever is under way.
    pub fn leave(&mut self, ledger: &mut Ledger) {
        if !std::mem::replace(&mut self.done, true) {
            clock::trace(ledger.now, || format!("app {} leaves", self.index));
            let account = ledger.account(self.index);
            (account.closed, account.left) = (true, true);
            self.peer.close(self.random.bool());
        }
    }
}

fn is_watch(request: &[u8]) -> bool {
    request.windows(6).any(|word| word == b"\nWATCH")
}
