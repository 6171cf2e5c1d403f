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
    /// The sentinel's own id, which Redis 6.0 does not tell.
    pub id: Option<String>,
    /// The `failover-state`, while this sentinel runs a failover.
    pub failover: Option<String>,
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
    /// Subjectively down, which takes down-after. A mere disconnection only clears `up`.
    pub down: bool,
    /// This sentinel's failover has selected it.
    pub selected: bool,
    /// The sentinel has read its INFO. Until then, priority and role are defaults.
    pub examined: bool,
    /// Since its last good answer to PING.
    pub silent_for: Duration,
    /// How long its link to the master has been down.
    pub unlinked_for: Duration,
}

/// Why a sentinel gave no view.
pub enum NoView {
    Query(QueryError),
    /// The name is not among those that it monitors, or none was given and it has not just one.
    /// Holds those names, unless an ACL hides them.
    Name(Option<Vec<String>>),
}

impl MasterView {
    /// With `events`, also tries the subscriptions that the proxy needs.
    pub async fn ask(
        access: &Access,
        at: &Address,
        name: Option<&str>,
        events: bool,
    ) -> Result<Self, NoView> {
        let mut connection = Connection::open(access, at).await?;
        let name = match name {
            Some(name) => name.to_owned(),
            None => match connection.monitored().await? {
                mut names if names.len() == 1 => names.remove(0),
                names => return Err(NoView::Name(Some(names))),
            },
        };
        let questions = Self::questions(&name);
        let replies = connection.pipeline(questions.each_ref().map(Vec::as_slice));
        let mut view = match Self::from_replies(&name, replies.await?) {
            Err(QueryError::Refused(refusal)) if refusal.is_unknown_master() => {
                return Err(NoView::Name(connection.monitored().await.ok()));
            }
            view => view?,
        };
        for channel in Channel::iter().filter(|channel| events && channel.is_essential()) {
            let channel: &str = channel.into();
            let [reply] = connection.pipeline([&["SUBSCRIBE", channel]]).await?;
            view.permitted(&format!("SUBSCRIBE {channel}"), reply);
        }
        Ok(view)
    }

    /// The commands whose replies make a view.
    pub fn questions(name: &str) -> [Vec<&str>; 5] {
        [
            vec!["SENTINEL", "MASTER", name],
            vec!["SENTINEL", "GET-MASTER-ADDR-BY-NAME", name],
            vec!["SENTINEL", "SENTINELS", name],
            vec!["SENTINEL", "REPLICAS", name],
            vec!["SENTINEL", "MYID"],
        ]
    }

    pub fn from_replies(
        name: &str,
        replies: [Result<Reply, Refusal>; 5],
    ) -> Result<Self, QueryError> {
        let [record, address, peers, replicas, id] = replies;
        let view = Self::read(name.to_owned(), &record?.fields(), address?);
        let mut view = view.ok_or(QueryError::Malformed)?;
        view.peers = (view.permitted("SENTINEL SENTINELS", peers))
            .map(|reply| reply.records().filter_map(peer).collect());
        view.replicas = (view.permitted("SENTINEL REPLICAS", replicas))
            .map(|reply| reply.records().filter_map(replica).collect());
        view.id = view.permitted("SENTINEL MYID", id).and_then(|id| id.text());
        Ok(view)
    }

    /// A leader needs the quorum, and a majority of all the sentinels that it knows.
    pub fn votes_needed(&self) -> usize {
        self.quorum.max(self.known / 2 + 1)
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
            id: None,
            failover: record.parse("failover-state"),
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
    // A replica that was never linked reports a negative time.
    let span = |name| Duration::from_millis(record.parse(name).unwrap_or(0));
    Some(ListedReplica {
        address: record.address()?,
        up: record.is_up(),
        down: record.has_flag("s_down"),
        selected: record.has_flag("promoted"),
        examined: record.get("runid").is_some_and(|id| !id.is_empty()),
        silent_for: span("last-ok-ping-reply"),
        unlinked_for: span("master-link-down-time"),
        priority: record.parse("slave-priority")?,
        role: match record.get("role-reported")? {
            "master" => ReplicationRole::Master,
            _ => ReplicationRole::Replica {
                linked: record.get("master-link-status")? == "ok",
            },
        },
    })
}
