//! A node's end of one link: the requests that have arrived, the replies that wait, and its state.

use std::collections::VecDeque;

use masterline::resp::request::Request as Frame;
use masterline::topology::{Gate, Topology};

use super::commands::WRITES;
use crate::clock::{self, Time};
use crate::ledger::{Apps, Ledger, Listener, Tag};
use crate::nodes;
use crate::scenario::LARGE;
use crate::session::{Session, User};
use crate::wire::{Peer, discard};

/// An argument that is longer than this is padding.
const LONGEST_WORD: usize = 64;

pub struct Connection {
    pub node: usize,
    pub listener: Listener,
    pub session: Session,
    pub transaction: Option<Transaction>,
    /// The client whose key it watches.
    pub watcher: Option<usize>,
    /// That key's value when it began to.
    pub watched: usize,
    /// Its last WATCH, and what the key held when that had run before.
    pub watch: Option<(Tag, Option<usize>)>,
    /// The client whose key it tracks, and the link that is told when that changes.
    pub tracked: Option<usize>,
    pub redirect: Option<usize>,
    pub library: String,
    /// The node has told the proxy, on this link, that it is the master.
    pub confirmed: bool,
    /// What WAIT counts from.
    pub offset: usize,
    pub blocked: Option<Blocked>,
    link: usize,
    peer: Peer,
    open: bool,
    /// The start of a request, and whether writes were allowed when it began to arrive.
    input: Vec<u8>,
    began_in_time: bool,
    requests: VecDeque<Request>,
    output: Vec<u8>,
    replied_in_batch: bool,
    /// While the requests that arrive are inside MULTI, the last of them that has a tag.
    arriving_transaction: Option<Option<Tag>>,
    /// The clients that have used it, and those whose large replies wait in `output`.
    users: Apps,
    hoarders: Apps,
    /// It has had a write since the proxy last caught up with it.
    writing: bool,
}

#[derive(Clone)]
pub struct Request {
    /// The arguments, with a space between each two.
    line: String,
    pub tag: Option<Tag>,
}

#[derive(Default)]
pub struct Transaction {
    pub queue: Vec<Request>,
    pub doomed: bool,
}

#[derive(Clone, Copy)]
pub struct Blocked {
    pub until: Option<Time>,
    /// It waits for the list or the stream, and not for replicas.
    pub for_data: bool,
    /// The last entry of the stream that its XREAD does not want.
    pub after: usize,
}

impl Request {
    fn new(frame: Frame<'_>) -> Self {
        let mut line = String::with_capacity(frame.0.len().min(LONGEST_WORD));
        let mut tag = None;
        for (at, argument) in frame.arguments().enumerate() {
            let word = str::from_utf8(&argument[..argument.len().min(LONGEST_WORD)]).unwrap();
            line.extend((at > 0).then_some(' '));
            line.push_str(word);
            let container = || matches!(line.get(..7), Some("CLIENT " | "SCRIPT " | "CONFIG "));
            if at == 0 || (at == 1 && container()) {
                line.make_ascii_uppercase();
            }
            tag = tag.or_else(|| Tag::parse(word));
        }
        // The proxy's own questions about a client's keys name those keys.
        let own = ["XREVRANGE", "TYPE", "MEMORY", "DUMP", "PEXPIRETIME", "PTTL"];
        let tag = tag.filter(|_| !own.iter().any(|name| line.starts_with(name)));
        Self { line, tag }
    }

    pub fn words(&self) -> Vec<&str> {
        self.line.split(' ').collect()
    }
}

impl Connection {
    pub fn new(link: usize, peer: Peer, node: usize, listener: Listener, password: bool) -> Self {
        Self {
            node,
            listener,
            session: Session::new(password),
            transaction: None,
            watcher: None,
            watched: 0,
            watch: None,
            tracked: None,
            redirect: None,
            library: String::new(),
            confirmed: false,
            offset: 0,
            blocked: None,
            link,
            peer,
            open: true,
            input: Vec::new(),
            began_in_time: true,
            requests: VecDeque::new(),
            output: Vec::new(),
            replied_in_batch: false,
            arriving_transaction: None,
            users: 0,
            hoarders: 0,
            writing: false,
        }
    }

    /// The node has not closed it.
    pub fn is_open(&self) -> bool {
        self.open
    }

    pub fn is_dropped(&self) -> bool {
        self.peer.is_dropped()
    }

    pub fn starves(&self) -> bool {
        (self.blocked).is_some_and(|blocked| blocked.for_data && blocked.until.is_none())
    }

    pub fn backlog(&self) -> usize {
        self.output.len()
    }

    /// Whether Redis has a reply for it that is not written yet.
    pub fn owes_reply(&self) -> bool {
        self.replied_in_batch
    }

    /// Takes in what the proxy has just written, before the node reads it.
    pub fn observe(&mut self, topology: &Topology, ledger: &mut Ledger) {
        let elected = topology.master.as_ref().map(|it| nodes::index(&it.address));
        let in_time = topology.gate == Gate::Open && elected == Some(self.node);
        if self.input.is_empty() {
            self.began_in_time = in_time;
        }
        let mut input = std::mem::take(&mut self.input);
        self.peer.take(&mut input);
        let mut used = 0;
        for frame in Frame::each(&input) {
            used += frame.0.len();
            let request = Request::new(frame);
            clock::trace(ledger.now, || {
                format!("  link {} -> {}", self.link, request.line)
            });
            self.note_arrival(&request, ledger);
            self.requests.extend(self.open.then_some(request));
            self.began_in_time = in_time;
        }
        discard(&mut input, used);
        self.input = input;
    }

    pub fn begin_batch(&mut self) {
        self.writing &= self.is_behind();
        self.peer.make_room();
        self.replied_in_batch = false;
    }

    pub fn next_request(&mut self) -> Option<Request> {
        self.requests.pop_front().filter(|_| self.open)
    }

    /// Whether a pause of writes holds this request.
    pub fn may_replicate(&self, request: &Request) -> bool {
        let writes = |request: &Request| {
            let name = request.words()[0];
            WRITES.contains(&name) || name.ends_with("PUBLISH")
        };
        let queue = self.transaction.iter().flat_map(|open| &open.queue);
        let executes = request.line == "EXEC" && { queue }.any(writes);
        self.blocked.is_none() && (writes(request) || executes)
    }

    pub fn put_back(&mut self, request: Request) {
        self.requests.push_front(request);
    }

    /// Puts a request back until it can be answered. Returns whether it has only now blocked.
    pub fn block(&mut self, request: Request, blocked: Blocked) -> bool {
        self.put_back(request);
        self.blocked.replace(blocked).is_none()
    }

    pub fn reply(&mut self, request: &Request, reply: &[u8], ledger: &Ledger) {
        clock::trace(ledger.now, || {
            format!("  link {} <- {}", self.link, clock::show(reply))
        });
        (self.blocked, self.replied_in_batch) = (None, true);
        self.output.extend_from_slice(reply);
        if reply.len() >= LARGE {
            self.hoarders |= request.tag.map_or(self.users, |tag| 1 << tag.app);
        }
    }

    /// Writes the replies. A link whose other end has stopped sending is closed after them.
    pub fn end_batch(&mut self, ledger: &Ledger) {
        self.flush();
        if self.open && self.peer.has_ended() && (self.output.is_empty() || self.is_dropped()) {
            clock::trace(ledger.now, || format!("  link {} ends", self.link));
            (self.open, self.blocked) = (false, None);
            self.peer.close(true);
        }
    }

    /// Sends a frame that answers no request.
    pub fn push(&mut self, frame: &str) {
        if self.open {
            self.output.extend_from_slice(frame.as_bytes());
            self.flush();
        }
    }

    /// Closes it against the proxy's will. The requests of `victims` may then be in doubt.
    pub fn sever(&mut self, victims: Apps, orderly: bool, ledger: &mut Ledger) {
        (self.open, self.blocked) = (false, None);
        self.peer.close(orderly);
        if self.is_dropped() {
            return;
        }
        clock::trace(ledger.now, || format!("  link {} breaks", self.link));
        ledger.excuse(self.link, victims);
        ledger.troubles.note_break(self.listener, ledger.now);
        for app in 0..ledger.accounts().len() {
            // A client that has sent nothing with a tag cannot be told from any other.
            let used = self.users & 1 << app != 0 || self.users == 0;
            ledger.account(app).breaks += usize::from(used && victims & 1 << app != 0);
        }
    }

    /// Its replies have passed the node's limit. If the proxy could ask for that limit, only the
    /// clients with large replies may suffer.
    pub fn overflow(&mut self, ledger: &mut Ledger) {
        ledger.count("reply limit passed");
        let blind = ledger.facts.limit_hidden || self.session.user == Some(User::NoAdmin);
        self.sever(if blind { Apps::MAX } else { self.hoarders }, true, ledger);
    }

    pub fn force_unblock(&mut self, ledger: &mut Ledger) {
        if self.blocked.is_some() {
            if let Some(tag) = self.requests[0].tag {
                ledger[tag].bounced = true;
            }
            self.push("-UNBLOCKED force unblock from blocking operation\r\n");
            self.sever(Apps::MAX, true, ledger);
        }
    }

    pub fn note_promotion(&mut self, ledger: &mut Ledger) {
        if self.is_behind() && (self.writing || !self.input.is_empty()) {
            ledger.excuse(self.link, Apps::MAX);
        }
        if self.is_behind() && self.session.is_subscribed() {
            ledger.troubles.note_break(self.listener, ledger.now);
        }
    }

    /// Whether a request or a reply is under way, other than one that waits for data.
    fn is_behind(&self) -> bool {
        let idle = self.requests.is_empty() || self.blocked.is_some_and(|it| it.for_data);
        !idle || !self.input.is_empty() || !self.output.is_empty() || self.peer.unread() > 0
    }

    fn note_arrival(&mut self, request: &Request, ledger: &mut Ledger) {
        let tag = match (request.line.as_str(), &mut self.arriving_transaction) {
            ("MULTI", transaction) => transaction.insert(None).take(),
            ("DISCARD" | "RESET", transaction) => transaction.take().and(None),
            // EXEC has no room for a tag, and follows the last request of its transaction.
            ("EXEC", transaction) => transaction.take().flatten().map(|last| Tag {
                number: last.number + 1,
                ..last
            }),
            (_, Some(last)) => {
                *last = request.tag.or(*last);
                request.tag
            }
            (line, None) => {
                assert!(
                    self.began_in_time
                        || !line.starts_with("SET ")
                        || self.listener == Listener::Read,
                    "{line} was sent during a hold, or to a node that is not elected"
                );
                request.tag
            }
        };
        if let Some(tag) = tag {
            assert!(
                !ledger.accounts()[tag.app].unwelcome,
                "the client of {tag} was let in"
            );
            ledger[tag].link = Some(self.link);
            self.users |= 1 << tag.app;
            self.writing |= ledger[tag].writes;
        }
    }

    fn flush(&mut self) {
        if !self.output.is_empty() {
            let written = self.peer.write(&self.output);
            discard(&mut self.output, written);
        }
        if self.output.is_empty() {
            self.hoarders = 0;
        }
    }
}
