//! One Redis node: what it says about its replication, and the orders that change it.

use std::cell::{Cell, RefCell};
use std::fmt;

use super::Error;
use super::peer::Peer;
use crate::address::Address;
use crate::sentinel::query::{Access, Fields, QueryError, Reply};
use crate::survey::MAX_PEERS;

const INFO: [&[&str]; 2] = [&["INFO", "server"], &["INFO", "replication"]];

/// One spelling of a node. [`Self::is`] tells whether two are the same process.
pub struct Node {
    peer: Peer,
    /// From its latest answer.
    run_id: RefCell<Option<String>>,
    can_pause: Cell<bool>,
}

/// A node's INFO.
#[derive(Clone)]
pub struct State {
    replication: Fields,
    history: String,
    offset: u64,
}

impl Node {
    pub fn new(access: &Access, address: &Address) -> Self {
        Self {
            peer: Peer::new(access, address),
            run_id: RefCell::default(),
            can_pause: Cell::new(true),
        }
    }

    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    pub fn address(&self) -> &Address {
        self.peer.address()
    }

    pub fn run_id(&self) -> Option<String> {
        self.run_id.borrow().clone()
    }

    pub fn is(&self, other: &Self) -> bool {
        let id = self.run_id.borrow();
        self.address() == other.address() || (id.is_some() && *id == *other.run_id.borrow())
    }

    /// Whether it has `CLIENT PAUSE WRITE`, which came with Redis 6.2.
    pub fn can_pause(&self) -> bool {
        self.can_pause.get()
    }

    pub async fn state(&self) -> Result<State, Error> {
        self.read(self.peer.ask(INFO).await?)
    }

    /// Like [`Self::state`], where a slow node must not pass for an absent one.
    pub async fn state_patiently(&self) -> Result<State, Error> {
        self.read(self.peer.order(INFO).await?)
    }

    pub async fn check_read_only(&self) -> Result<(), Error> {
        match self.setting("replica-read-only").await?.as_str() {
            "yes" => Ok(()),
            _ => Err(Error::Writable(self.address().clone())),
        }
    }

    pub async fn setting(&self, name: &str) -> Result<String, Error> {
        let reply = self.peer.ask_one(&["CONFIG", "GET", name]).await?;
        (reply.fields().parse(name)).ok_or_else(|| self.peer.blame(QueryError::Malformed))
    }

    pub async fn subscribers(&self, channel: &str) -> Result<usize, Error> {
        let reply = self.peer.ask_one(&["PUBSUB", "NUMSUB", channel]).await?;
        (reply.fields().parse(channel)).ok_or_else(|| self.peer.blame(QueryError::Malformed))
    }

    /// Makes it a replica of `master`, and in the same step ends any pause.
    pub async fn follow(&self, master: &Self) -> Result<(), Error> {
        let Address { host, port } = master.address();
        self.replicaof(host, &port.to_string()).await
    }

    pub async fn promote(&self) -> Result<(), Error> {
        self.replicaof("NO", "ONE").await
    }

    /// Tells direct clients, in the only way that they know, to ask Sentinel again.
    pub async fn kill_clients(&self) -> Result<(), Error> {
        let kill = |kind| ["CLIENT", "KILL", "TYPE", kind];
        self.peer
            .ask([&kill("normal"), &kill("pubsub")])
            .await
            .map(drop)
    }

    /// Only REPLICAOF has to succeed: a node may have no config file, and Redis 6.0 no UNPAUSE.
    async fn replicaof(&self, host: &str, port: &str) -> Result<(), Error> {
        let replicaof = ["REPLICAOF", host, port];
        let order = self.peer.order([
            &["MULTI"],
            &replicaof,
            &["CONFIG", "REWRITE"],
            &["CLIENT", "UNPAUSE"],
            &["EXEC"],
        ]);
        let [.., exec] = order.await?;
        let mut replies = exec.map_err(|refusal| self.peer.blame(refusal))?.items();
        match replies.next().and_then(|reply| reply.text()) {
            Some(_) => Ok(()),
            None => Err(Error::Forbidden(self.address().clone(), "REPLICAOF".into())),
        }
    }

    fn read(&self, answers: [super::peer::Answer; 2]) -> Result<State, Error> {
        let [server, replication] = answers.map(|answer| {
            answer
                .map(Reply::info)
                .map_err(|refusal| self.peer.blame(refusal))
        });
        let (server, replication) = (server?, replication?);
        let state = server.parse("run_id").zip(State::read(replication));
        let (run_id, state) = state.ok_or_else(|| self.peer.blame(QueryError::Malformed))?;
        self.run_id.replace(Some(run_id));
        let version = server.get("redis_version").unwrap_or_default();
        self.can_pause.set(!version.starts_with("6.0."));
        Ok(state)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address().fmt(f)
    }
}

impl State {
    pub fn is_master(&self) -> bool {
        self.replication.get("role") == Some("master")
    }

    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// A replica's `replica-priority`.
    pub fn priority(&self) -> Option<u32> {
        self.replication.parse("slave_priority")
    }

    /// The node that a replica is told to replicate from.
    pub fn upstream(&self) -> Option<Address> {
        Some(Address {
            host: self.replication.parse("master_host")?,
            port: self.replication.parse("master_port")?,
        })
    }

    /// Whether it receives the stream of `master`, directly or not.
    pub fn replicates(&self, master: &Self) -> bool {
        self.replication.get("master_link_status") == Some("up") && self.history == master.history
    }

    /// How far its data goes in the history of `other`, if it has that history at all.
    pub fn progress_in(&self, other: &Self) -> Option<u64> {
        if self.history == other.history {
            return Some(self.offset);
        }
        let continues = self.replication.get("master_replid2") == Some(&other.history);
        let parted: u64 = self.replication.parse("second_repl_offset")?;
        parted.checked_sub(1).filter(|_| continues)
    }

    /// Whether it has every write that `other` had.
    pub fn contains(&self, other: &Self) -> bool {
        self.progress_in(other) >= Some(other.offset)
    }

    /// Whether Redis's own FAILOVER is running, which refuses REPLICAOF.
    pub fn is_handing_over(&self) -> bool {
        (self.replication.get("master_failover_state")).is_some_and(|state| state != "no-failover")
    }

    /// Its replicas. Sentinel may promote one with `replica-announced no`, and does not list it.
    pub fn replicas(&self) -> impl Iterator<Item = Address> {
        let lines =
            (0..MAX_PEERS).map_while(|index| self.replication.get(&format!("slave{index}")));
        lines.filter_map(|line| {
            let field = |name| line.split(',').find_map(|pair| pair.strip_prefix(name));
            Some(Address {
                host: field("ip=")?.to_owned(),
                port: field("port=")?.parse().ok().filter(|port| *port != 0)?,
            })
        })
    }

    fn read(replication: Fields) -> Option<Self> {
        Some(Self {
            history: replication.parse("master_replid")?,
            offset: replication.parse("master_repl_offset")?,
            replication,
        })
    }
}
