//! The Redis nodes: their health, their data, and the replication between them.

use std::collections::VecDeque;
use std::ops::{Index, IndexMut};

use masterline::address::Address;
use masterline::discovery::{Cause, NodeReport, Problem, ReplicationInfo, Role};

use crate::ledger::Tag;

pub struct Nodes {
    nodes: Vec<Node>,
    /// The node that was promoted last.
    master: usize,
    /// Numbers processes and replication streams.
    serial: u64,
}

#[derive(Clone)]
pub struct Node {
    pub health: Health,
    /// It reaches no other node.
    pub isolated: bool,
    /// CLIENT PAUSE WRITE.
    pub paused: bool,
    /// The digests of the loaded scripts, which are not replicated.
    pub scripts: Vec<String>,
    replica_of: Option<usize>,
    run_id: u64,
    stream: u64,
    /// The stream that this one continues, and the last offset taken from it.
    parent: Option<(u64, usize)>,
    data: Data,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    Loading,
    Frozen,
    Dead,
}

/// One step of the replication stream. An offset counts these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Write(Tag),
    Publish(Message),
    /// An element joins the list that all pops share.
    Push(usize),
    Pop,
    /// An entry joins the stream that all XREADs share.
    Append,
    /// A PUBLISH that nobody hears.
    Nothing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub tag: Tag,
    pub channel: usize,
    pub sharded: bool,
}

#[derive(Clone, Default)]
struct Data {
    log: Vec<Change>,
    list: VecDeque<usize>,
    entries: usize,
}

pub fn address(node: usize) -> Address {
    Address {
        host: "node".into(),
        port: node as u16 + 1,
    }
}

/// The node or sentinel at an address.
pub fn index(address: &Address) -> usize {
    usize::from(address.port - 1)
}

impl Nodes {
    pub fn new(count: usize) -> Self {
        let node = |at: usize| Node {
            health: Health::Up,
            isolated: false,
            paused: false,
            scripts: Vec::new(),
            replica_of: (at > 0).then_some(0),
            run_id: at as u64,
            stream: 0,
            parent: None,
            data: Data::default(),
        };
        Self {
            nodes: (0..count).map(node).collect(),
            master: 0,
            serial: count as u64,
        }
    }

    pub fn count(&self) -> usize {
        self.nodes.len()
    }

    pub fn master(&self) -> usize {
        self.master
    }

    /// The master of a replica whose link is up.
    pub fn source(&self, replica: usize) -> Option<usize> {
        let reachable = |at: usize| self[at].health != Health::Dead && !self[at].isolated;
        (self[replica].replica_of).filter(|&master| reachable(master) && reachable(replica))
    }

    /// How many replicas have a master's stream up to `offset`.
    pub fn acknowledging(&self, master: usize, offset: usize) -> usize {
        let has_it = |&at: &usize| self.source(at) == Some(master) && self[at].offset() >= offset;
        (0..self.count()).filter(has_it).count()
    }

    pub fn is_behind(&self, replica: usize) -> bool {
        self.source(replica).is_some_and(|master| {
            self[master].health == Health::Up && self[master].offset() > self[replica].offset()
        })
    }

    /// Brings a replica up to date, and returns what it was sent.
    pub fn replicate(&mut self, replica: usize) -> Vec<Change> {
        let Some(master) = self[replica].replica_of else {
            return Vec::new();
        };
        let changes = self[master].data.log[self[replica].offset()..].to_vec();
        changes.iter().for_each(|one| self[replica].apply(*one));
        changes
    }

    /// REPLICAOF NO ONE.
    pub fn promote(&mut self, heir: usize) {
        self.serial += 1;
        self.master = heir;
        let node = &mut self.nodes[heir];
        if node.replica_of.take().is_some() {
            node.parent = Some((node.stream, node.offset()));
            node.stream = self.serial;
        }
    }

    /// REPLICAOF the master, with a full synchronisation that takes no time.
    pub fn follow(&mut self, replica: usize) {
        let master = &self[self.master];
        let (data, stream) = (master.data.clone(), master.stream);
        let node = &mut self.nodes[replica];
        (node.data, node.stream, node.parent) = (data, stream, None);
        node.replica_of = Some(self.master);
    }

    /// Starts a dead node again, with all the data that it had.
    pub fn restart(&mut self, at: usize) {
        self.serial += 1;
        let node = &mut self.nodes[at];
        (node.run_id, node.health) = (self.serial, Health::Loading);
        node.scripts.clear();
    }

    /// What discovery hears. `None` while the node does not answer.
    pub fn probe(&self, at: usize) -> Option<Result<NodeReport, Problem>> {
        let node = &self[at];
        let role = match (node.health, node.replica_of) {
            (Health::Frozen, _) => return None,
            (Health::Dead, _) => return Some(Err(Problem::new(Cause::Gone, "is down"))),
            (Health::Loading, None) => Role::Loading,
            (Health::Up, None) => Role::Master,
            (health, Some(_)) => Role::Replica {
                linked: self.source(at).is_some(),
                ready: health == Health::Up,
            },
        };
        Some(Ok(NodeReport {
            role,
            run_id: Some(node.run_id.to_string()),
            lineage: Some(ReplicationInfo {
                id: node.stream.to_string(),
                offset: node.offset() as u64,
                parent: node.parent.map(|(id, end)| (id.to_string(), end as u64)),
            }),
            acknowledging: self.acknowledging(at, 0) as u32,
            upstream: node.replica_of.map(address),
            ..NodeReport::default()
        }))
    }
}

impl Node {
    pub fn is_replica(&self) -> bool {
        self.replica_of.is_some()
    }

    pub fn offset(&self) -> usize {
        self.data.log.len()
    }

    pub fn log(&self) -> &[Change] {
        &self.data.log
    }

    pub fn list(&self) -> &VecDeque<usize> {
        &self.data.list
    }

    pub fn entries(&self) -> usize {
        self.data.entries
    }

    /// The number of a client's last write here, or zero.
    pub fn last_write(&self, app: usize) -> usize {
        let number = |change: &Change| match change {
            Change::Write(tag) if tag.app == app => Some(tag.number),
            _ => None,
        };
        self.data.log.iter().rev().find_map(number).unwrap_or(0)
    }

    pub fn apply(&mut self, change: Change) {
        let data = &mut self.data;
        data.log.push(change);
        match change {
            Change::Push(element) => data.list.push_back(element),
            Change::Pop => drop(data.list.pop_front()),
            Change::Append => data.entries += 1,
            Change::Write(_) | Change::Publish(_) | Change::Nothing => {}
        }
    }
}

impl Index<usize> for Nodes {
    type Output = Node;

    fn index(&self, at: usize) -> &Node {
        &self.nodes[at]
    }
}

impl IndexMut<usize> for Nodes {
    fn index_mut(&mut self, at: usize) -> &mut Node {
        &mut self.nodes[at]
    }
}
