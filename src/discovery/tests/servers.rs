//! Modelled nodes and sentinels, and their answers.

use std::time::Duration;

use crate::address::Address;
use crate::discovery::{
    Cause, FailoverState, ListedReplica, MasterClaim, MasterLink, NodeReport, Problem,
    ReplicationInfo, Role, Roster, SentinelReport,
};

pub const NAME: &str = "m";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    /// Questions time out.
    Frozen,
    /// Connections are refused.
    Dead,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub health: Health,
    pub run_id: u64,
    pub replica_of: Option<usize>,
    /// The replica receives nothing, though its link is up.
    pub lagging: bool,
    /// Given instead of its account.
    pub answer: Option<Result<Role, Cause>>,
    /// One byte of the stream for each write.
    pub writes: Vec<u64>,
    pub stream: u64,
    pub parent: Option<(u64, u64)>,
    pub priority: u32,
}

#[derive(Clone, Debug)]
pub struct Sentinel {
    pub health: Health,
    pub run_id: String,
    pub epoch: u64,
    pub master: usize,
    pub progress: FailoverState,
    pub selected: Option<usize>,
    pub master_down: bool,
    pub peers: Vec<usize>,
    /// The sentinel's polls fail, and its events still arrive.
    pub refuses_polls: bool,
}

pub fn node_address(index: usize) -> Address {
    format!("node:{}", index + 1).parse().unwrap()
}

pub fn sentinel_address(index: usize) -> Address {
    format!("sentinel:{}", index + 1).parse().unwrap()
}

/// The port tells which server is meant, however the host is spelled.
pub fn index(address: &Address) -> usize {
    usize::from(address.port - 1)
}

impl Health {
    pub fn check(self) -> Result<(), Problem> {
        match self {
            Self::Up => Ok(()),
            Self::Frozen => Err(Problem::new(Cause::Unreachable, "is out of reach")),
            Self::Dead => Err(Problem::new(Cause::Gone, "is down")),
        }
    }
}

impl Node {
    pub fn new(index: usize) -> Self {
        Self {
            health: Health::Up,
            run_id: index as u64,
            replica_of: (index > 0).then_some(0),
            lagging: false,
            answer: None,
            writes: Vec::new(),
            stream: 0,
            parent: None,
            priority: 100,
        }
    }

    pub fn is_linked(&self, nodes: &[Self]) -> bool {
        self.replica_of
            .is_some_and(|at| nodes[at].health == Health::Up)
    }

    pub fn probe(&self, nodes: &[Self]) -> Result<NodeReport, Problem> {
        self.health.check()?;
        let own = match self.replica_of {
            None => Role::Master,
            Some(_) => Role::Replica {
                linked: self.is_linked(nodes),
                ready: true,
            },
        };
        let role = self.answer.unwrap_or(Ok(own));
        let role = role.map_err(|cause| Problem::new(cause, "has a problem"))?;
        let open = role != Role::Undisclosed;
        Ok(NodeReport {
            role,
            run_id: open.then(|| self.run_id.to_string()),
            lineage: open.then(|| ReplicationInfo {
                id: self.stream.to_string(),
                offset: self.writes.len() as u64,
                parent: self.parent.map(|(id, end)| (id.to_string(), end)),
            }),
            empty: open && self.writes.is_empty(),
            upstream: self.replica_of.filter(|_| open).map(node_address),
            ..NodeReport::default()
        })
    }
}

impl Sentinel {
    pub fn new(index: usize, count: usize) -> Self {
        Self {
            health: Health::Up,
            run_id: format!("s{index}"),
            epoch: 0,
            master: 0,
            progress: FailoverState::Idle,
            selected: None,
            master_down: false,
            refuses_polls: false,
            peers: (0..count).filter(|peer| *peer != index).collect(),
        }
    }

    /// The node that it names.
    pub fn named(&self) -> usize {
        let promoted = self
            .selected
            .filter(|_| self.progress == FailoverState::Promoted);
        promoted.unwrap_or(self.master)
    }

    pub fn report(&self) -> Result<SentinelReport, Problem> {
        self.health.check()?;
        if self.refuses_polls {
            return Err(Problem::new(Cause::Acl, "refuses"));
        }
        Ok(SentinelReport {
            name: NAME.to_owned(),
            claim: MasterClaim {
                epoch: self.epoch,
                address: node_address(self.named()),
            },
            progress: self.progress,
            subjectively_down: self.master_down,
            objectively_down: self.master_down,
            ping_pending: Duration::ZERO,
            since_pong: Duration::ZERO,
            quorum: 2,
            other_sentinels: self.peers.len() as u32,
            down_after: Duration::from_secs(1),
            failover_timeout: Duration::from_secs(20),
            roster: None,
        })
    }

    pub fn roster(&self, nodes: &[Node]) -> Roster {
        let listed = |(at, node): (usize, &Node)| ListedReplica {
            address: node_address(at),
            up: node.health == Health::Up,
            link: match node.replica_of {
                None => MasterLink::Never,
                Some(_) if node.is_linked(nodes) => MasterLink::Up,
                Some(_) => MasterLink::DownFor(Duration::ZERO),
            },
            priority: node.priority,
            selected: self.selected == Some(at),
        };
        Roster {
            run_id: Some(self.run_id.clone()),
            peers: (self.peers.iter())
                .map(|peer| (sentinel_address(*peer), format!("s{peer}")))
                .collect(),
            replicas: (nodes.iter().enumerate())
                .filter(|(at, _)| *at != self.master)
                .map(listed)
                .collect(),
            hides_replicas: false,
            lacks: None,
        }
    }
}
