//! What one sentinel says about a master.

use std::iter;
use std::time::Duration;

use strum::IntoEnumIterator;

use super::ReplicationRole;
use crate::address::Address;
use crate::discovery::Channel;
use crate::resp::error::ServerError;
use crate::sentinel::query::{Access, Connection, Fields, QueryError, Refusal, Reply};

pub struct MasterView {
    pub name: String,
    pub master: Address,
    pub epoch: u64,
    pub master_down: bool,
    /// How many sentinels it knows, itself included.
    pub known: usize,
    pub quorum: usize,
    pub parallel_syncs: usize,
    pub down_after: Duration,
    /// Peers and replicas are absent if an ACL hides them.
    pub peers: Option<Vec<ListedSentinel>>,
    pub replicas: Option<Vec<ListedReplica>>,
    /// What the proxy needs and an ACL refuses.
    pub forbidden: Vec<String>,
}

pub struct ListedSentinel {
    pub address: Address,
    pub run_id: String,
    pub up: bool,
}

pub struct ListedReplica {
    pub address: Address,
    pub up: bool,
    pub priority: u32,
    pub role: ReplicationRole,
}

/// Why a sentinel gave no view.
pub enum NoView {
    Query(QueryError),
    /// The name is not among those that it monitors, or none was given and it has not just one.
    /// Holds those names, unless an ACL hides them.
    Name(Option<Vec<String>>),
}

impl MasterView {
    pub async fn ask(access: &Access, at: &Address, name: Option<&str>) -> Result<Self, NoView> {
        let mut connection = Connection::open(access, at).await?;
        let name = match name {
            Some(name) => name.to_owned(),
            None => match connection.monitored().await? {
                mut names if names.len() == 1 => names.remove(0),
                names => return Err(NoView::Name(Some(names))),
            },
        };
        let [record, address, peers, replicas, id] = connection
            .pipeline([
                &["SENTINEL", "MASTER", &name],
                &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", &name],
                &["SENTINEL", "SENTINELS", &name],
                &["SENTINEL", "REPLICAS", &name],
                &["SENTINEL", "MYID"],
            ])
            .await?;
        if record.as_ref().is_err_and(Refusal::is_unknown_master) {
            return Err(NoView::Name(connection.monitored().await.ok()));
        }
        let view = Self::read(name, &record?.fields(), address?);
        let mut view = view.ok_or(QueryError::Malformed)?;
        view.peers = (view.permitted("SENTINEL SENTINELS", peers))
            .map(|reply| reply.records().filter_map(peer).collect());
        view.replicas = (view.permitted("SENTINEL REPLICAS", replicas))
            .map(|reply| reply.records().filter_map(replica).collect());
        view.permitted("SENTINEL MYID", id);
        for channel in Channel::iter().filter(|channel| channel.is_essential()) {
            let channel: &str = channel.into();
            let [reply] = connection.pipeline([&["SUBSCRIBE", channel]]).await?;
            view.permitted(&format!("SUBSCRIBE {channel}"), reply);
        }
        Ok(view)
    }

    /// The master, then its replicas.
    pub fn nodes(&self) -> impl Iterator<Item = &Address> {
        let replicas = self.replicas.iter().flatten();
        iter::once(&self.master).chain(replicas.map(|replica| &replica.address))
    }

    fn read(name: String, record: &Fields, address: Reply) -> Option<Self> {
        Some(Self {
            name,
            master: address.address()?,
            epoch: record.parse("config-epoch")?,
            master_down: record.has_flag("s_down"),
            known: usize::from(record.parse::<u16>("num-other-sentinels")?) + 1,
            quorum: record.parse("quorum")?,
            parallel_syncs: record.parse("parallel-syncs")?,
            down_after: Duration::from_millis(record.parse("down-after-milliseconds")?),
            peers: None,
            replicas: None,
            forbidden: Vec::new(),
        })
    }

    fn permitted(&mut self, command: &str, reply: Result<Reply, Refusal>) -> Option<Reply> {
        if reply
            .as_ref()
            .is_err_and(|refusal| refusal.kind() == ServerError::NoPermission)
        {
            self.forbidden.push(command.to_owned());
        }
        reply.ok()
    }
}

impl<E: Into<QueryError>> From<E> for NoView {
    fn from(error: E) -> Self {
        Self::Query(error.into())
    }
}

fn peer(record: Fields) -> Option<ListedSentinel> {
    let (address, run_id) = record.peer()?;
    Some(ListedSentinel {
        address,
        run_id,
        up: record.is_up(),
    })
}

fn replica(record: Fields) -> Option<ListedReplica> {
    Some(ListedReplica {
        address: record.address()?,
        up: record.is_up(),
        priority: record.parse("slave-priority")?,
        role: match record.get("role-reported")? {
            "master" => ReplicationRole::Master,
            _ => ReplicationRole::Replica {
                linked: record.get("master-link-status")? == "ok",
            },
        },
    })
}
