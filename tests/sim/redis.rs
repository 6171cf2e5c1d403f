//! The Redis processes as the proxy's links meet them.

mod admin;
mod commands;
mod connection;

use fastrand::Rng;
use masterline::discovery::Connections;
use masterline::topology::Topology;

use self::commands::Outcome;
pub use self::commands::{SCRIPTS, digest, info};
use self::connection::Connection;
use crate::clock::{self, Time};
use crate::ledger::{Apps, Ledger, Listener};
use crate::nodes::{Change, Health, Message, Nodes};
use crate::scenario::{Feature, REPLY_LIMIT};
use crate::session::{CHANNELS, KINDS, PATTERNS, bulk};
use crate::wire::Peer;

pub struct Redis {
    pub nodes: Nodes,
    /// The nodes are at `maxmemory`.
    pub exhausted: bool,
    slots: Option<usize>,
    /// INFO tells discovery of the slots.
    shows_slots: bool,
    /// A pause may catch writes in flight, since the proxy does not hear the notice before it.
    pauses_blindly: bool,
    connections: Vec<Connection>,
    random: Rng,
    /// How many more links may break just after a write has run, or in the middle of a reply.
    breaks_left: usize,
    /// When blocked connections time out.
    timers: Vec<(Time, usize)>,
}

impl Redis {
    pub fn new(ledger: &Ledger, mut random: Rng) -> Self {
        let breaks = ledger.has(Feature::BrokenLinks);
        Self {
            nodes: Nodes::new(ledger.scenario.nodes),
            exhausted: false,
            slots: ledger.scenario.slots,
            shows_slots: random.u8(..4) > 0,
            pauses_blindly: ledger.has(Feature::NoFleet),
            connections: Vec::new(),
            breaks_left: if breaks { random.usize(..6) } else { 0 },
            random,
            timers: Vec::new(),
        }
    }

    /// The number of the link that is accepted next.
    pub fn next_link(&self) -> usize {
        self.connections.len()
    }

    pub fn accept(&mut self, peer: Peer, node: usize, listener: Listener, ledger: &mut Ledger) {
        let link = self.next_link();
        clock::trace(ledger.now, || format!("link {link} to node {node}"));
        let password = ledger.has(Feature::Password);
        (self.connections).push(Connection::new(link, peer, node, listener, password));
        if self
            .slots
            .is_some_and(|slots| self.open_on(node).len() > slots)
        {
            self.connections[link].push("-ERR max number of clients reached\r\n");
            self.connections[link].sever(Apps::MAX, true, ledger);
        }
    }

    pub fn connections_of(&self, node: usize) -> Option<Connections> {
        let limit = self.slots.filter(|_| self.shows_slots)? as u32;
        let open = self.open_on(node).len() as u32;
        Some(Connections { open, limit })
    }

    /// Whether a node is out of memory or of slots, or has paused writes without warning.
    pub fn is_strained(&self) -> bool {
        let strained = |node: usize| {
            let full = self
                .slots
                .is_some_and(|slots| self.open_on(node).len() >= slots);
            full || (self.nodes[node].paused && self.pauses_blindly)
        };
        self.exhausted || (0..self.nodes.count()).any(strained)
    }

    pub fn take_timers(&mut self) -> Vec<(Time, usize)> {
        std::mem::take(&mut self.timers)
    }

    pub fn has_links(&self) -> bool {
        self.connections.iter().any(|one| !one.is_dropped())
    }

    /// Whether the master has a client that waits for the list or the stream without a timeout.
    pub fn is_starving(&self) -> bool {
        let mut open = self.open_on(self.nodes.master()).into_iter();
        open.any(|link| self.connections[link].starves())
            || (self.connections.iter()).any(|one| one.listener == Listener::Read && one.starves())
    }

    /// Notes what the proxy has written on a link. Returns whether the proxy has closed the link.
    pub fn observe(&mut self, link: usize, topology: &Topology, ledger: &mut Ledger) -> bool {
        self.connections[link].observe(topology, ledger);
        self.connections[link].is_dropped()
    }

    /// Has a node read a link, run what it can, and reply.
    pub fn serve(&mut self, link: usize, ledger: &mut Ledger) {
        let connection = &mut self.connections[link];
        if !connection.is_open() || self.nodes[connection.node].health == Health::Frozen {
            return;
        }
        connection.begin_batch();
        while let Some(request) = self.connections[link].next_request() {
            let connection = &mut self.connections[link];
            if self.nodes[connection.node].paused && connection.may_replicate(&request) {
                connection.put_back(request);
                break;
            }
            let offset = connection.offset;
            let reply = match self.execute(link, &request, ledger) {
                Outcome::Reply(reply) => reply,
                Outcome::Block(blocked) => {
                    if self.connections[link].block(request, blocked) {
                        self.timers.extend(blocked.until.map(|time| (time, link)));
                    }
                    break;
                }
            };
            let connection = &mut self.connections[link];
            connection.reply(&request, &reply, ledger);
            if connection.offset != offset && self.breaks_left > 0 && self.random.u8(..6) == 0 {
                self.breaks_left -= 1;
                return connection.sever(Apps::MAX, self.random.bool(), ledger);
            }
            if ledger.has(Feature::ReplyLimit) && connection.backlog() > REPLY_LIMIT {
                return connection.overflow(ledger);
            }
        }
        let connection = &mut self.connections[link];
        connection.end_batch(ledger);
        if connection.backlog() > 0 && self.breaks_left > 0 && self.random.u8(..8) == 0 {
            self.breaks_left -= 1;
            connection.sever(Apps::MAX, true, ledger);
        }
    }

    /// Serves a node's links, the oldest first.
    pub fn serve_node(&mut self, node: usize, ledger: &mut Ledger) {
        for link in self.open_on(node) {
            self.serve(link, ledger);
        }
    }

    pub fn break_any_link(&mut self, ledger: &mut Ledger) {
        let open = self.connections.iter_mut().filter(|one| one.is_open());
        if let Some(connection) = self.random.choice(open.collect::<Vec<_>>()) {
            connection.sever(Apps::MAX, self.random.bool(), ledger);
        }
    }

    pub fn kill_links(&mut self, node: usize, ledger: &mut Ledger) {
        for link in self.open_on(node) {
            self.connections[link].sever(Apps::MAX, self.random.bool(), ledger);
        }
    }

    /// A master that becomes a replica ends its blocked commands, and closes their links.
    pub fn unblock_all(&mut self, node: usize, ledger: &mut Ledger) {
        for link in self.open_on(node) {
            self.connections[link].force_unblock(ledger);
        }
    }

    /// Notes the links of a master that is being replaced on which the proxy has fallen behind.
    pub fn note_promotion(&mut self, former: usize, ledger: &mut Ledger) {
        for link in self.open_on(former) {
            self.connections[link].note_promotion(ledger);
        }
    }

    pub fn is_replicating(&self) -> bool {
        (0..self.nodes.count()).any(|node| self.nodes.is_behind(node))
    }

    pub fn replicate(&mut self, ledger: &mut Ledger) {
        for node in 0..self.nodes.count() {
            if self.nodes.is_behind(node) {
                self.catch_up(node, ledger);
            }
        }
        self.serve_blocked(ledger);
    }

    pub fn catch_up(&mut self, replica: usize, ledger: &mut Ledger) {
        for change in self.nodes.replicate(replica) {
            match change {
                Change::Write(tag) => ledger[tag].copies |= 1 << replica,
                Change::Publish(message) => self.deliver(replica, message),
                _ => {}
            }
        }
    }

    /// Makes a node a replica of the master.
    pub fn follow(&mut self, replica: usize, ledger: &mut Ledger) {
        self.nodes.follow(replica);
        for change in self.nodes[replica].log() {
            if let Change::Write(tag) = change {
                ledger[*tag].copies |= 1 << replica;
            }
        }
        self.serve_blocked(ledger);
    }

    /// Adds an element to the list and an entry to the stream, and changes every tracked key.
    pub fn produce(&mut self, ledger: &mut Ledger) {
        let master = self.nodes.master();
        if self.nodes[master].health != Health::Up || self.nodes[master].paused {
            return;
        }
        ledger.facts.produced_at = Some(ledger.now);
        let element = ledger.deliveries.new_element();
        self.nodes[master].apply(Change::Push(element));
        self.nodes[master].apply(Change::Append);
        self.serve_blocked(ledger);
        self.invalidate();
    }

    /// Changes every tracked key.
    pub fn invalidate(&mut self) {
        for link in 0..self.connections.len() {
            let connection = &mut self.connections[link];
            let (target, node) = (connection.redirect.unwrap_or(link), connection.node);
            let Some(app) = connection.tracked.take().filter(|_| connection.is_open()) else {
                continue;
            };
            let target = &mut self.connections[target];
            let keys = format!("*1\r\n{}", bulk(&format!("app{app}")));
            let start = match target.session.resp3 {
                _ if self.nodes[node].health == Health::Dead => continue,
                true => format!(">2\r\n{}", bulk("invalidate")),
                false if !target.session.is_subscribed() => continue,
                false => format!("*3\r\n{}{}", bulk("message"), bulk("__redis__:invalidate")),
            };
            target.push(&(start + &keys));
        }
    }

    fn serve_blocked(&mut self, ledger: &mut Ledger) {
        for link in 0..self.connections.len() {
            if self.connections[link].blocked.is_some() {
                self.serve(link, ledger);
            }
        }
    }

    fn open_on(&self, node: usize) -> Vec<usize> {
        let on_node = |link: &usize| {
            self.connections[*link].node == node && self.connections[*link].is_open()
        };
        (0..self.connections.len()).filter(on_node).collect()
    }

    fn deliver(&mut self, node: usize, message: Message) {
        for connection in self.connections.iter_mut().filter(|one| one.node == node) {
            for &kind in if message.sharded { &[2][..] } else { &[0, 1] } {
                let session = connection.session;
                if session.channels[kind] & 1 << message.channel == 0 {
                    continue;
                }
                let pattern = (kind == 1).then(|| bulk(PATTERNS[message.channel]));
                connection.push(&format!(
                    "{}{}\r\n{}{}{}{}",
                    session.push_marker(),
                    3 + usize::from(pattern.is_some()),
                    bulk(&format!("{}message", KINDS[kind])),
                    pattern.unwrap_or_default(),
                    bulk(CHANNELS[message.channel]),
                    bulk(&message.tag.to_string()),
                ));
            }
        }
    }
}
