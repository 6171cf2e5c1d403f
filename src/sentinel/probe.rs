//! The questions put to a Redis node, and the reading of its answers.
//!
//! While a master loads its data, ROLE says master and only PING says LOADING, so both are asked.

use std::time::Instant;

use super::failure::QuestionError;
use super::peer_connection::Question;
use super::query::{Connection, Fields, QueryError, Reply};
use crate::address::Address;
use crate::discovery::{
    Cause, Census, Connections, Input, NodeReport, Problem, ReplicationInfo, Role,
};
use crate::fleet::{MOVING, PROXIES};
use crate::resp::error::ServerError;

/// A replica acknowledges once a second.
const ACKNOWLEDGED_WITHIN_SECONDS: u64 = 1;

pub(super) struct NodeQuestion {
    pub asked: Instant,
    /// Whether to count the proxies too.
    pub census: bool,
}

impl Question for NodeQuestion {
    type Answer = NodeReport;

    async fn put(&self, connection: &mut Connection, _: bool) -> Result<NodeReport, QuestionError> {
        let mut report = probe(connection).await?;
        if self.census {
            let [counts] = (connection.pipeline([&["PUBSUB", "NUMSUB", PROXIES, MOVING]])).await?;
            report.census = counts.ok().and_then(|counts| census(&counts.fields()));
        }
        Ok(report)
    }

    fn input(&self, node: Address, result: Result<NodeReport, Problem>) -> Input {
        Input::Probe {
            node,
            asked: self.asked,
            result,
        }
    }
}

async fn probe(connection: &mut Connection) -> Result<NodeReport, QuestionError> {
    let replies = connection.pipeline([
        &["ROLE"],
        &["PING"],
        &["INFO", "server"],
        &["INFO", "replication"],
        &["INFO", "keyspace"],
        &["INFO", "clients"],
    ]);
    let replies = match replies.await {
        Err(error @ QueryError::Password) => {
            return Ok(undisclosed(QuestionError::from(error).into_problem()));
        }
        replies => replies?,
    };
    let mut lacks = None;
    for refusal in replies.iter().filter_map(|reply| reply.as_ref().err()) {
        match refusal.kind() {
            ServerError::Busy => return Err(refusal.clone().into()),
            ServerError::NoAuth => return Ok(undisclosed(anonymous())),
            ServerError::NoPermission => {
                lacks = lacks.or(Some(QuestionError::from(refusal.clone()).into_problem()))
            }
            _ => {}
        }
    }
    let [role, ping, server, replication, keyspace, clients] = replies;
    let clients = clients.map(Reply::info).unwrap_or_default();
    let server = server.map(Reply::info).unwrap_or_default();
    let replication = replication.map(Reply::info).unwrap_or_default();
    let role: Vec<_> = role
        .into_iter()
        .flat_map(Reply::items)
        .map(|item| item.text())
        .collect();
    let word = |at: usize| role.get(at).and_then(Option::as_deref);
    let ping = ping.as_ref().err().map(|refusal| refusal.kind());
    let loading = ping == Some(ServerError::Loading);
    let role = match word(0).or(replication.get("role")) {
        Some("master") | None if loading => Role::Loading,
        Some("master") => Role::Master,
        Some("slave") => Role::Replica {
            linked: word(3) == Some("connected")
                || replication.get("master_link_status") == Some("up"),
            ready: !loading && ping != Some(ServerError::MasterDown),
        },
        None => Role::Undisclosed,
        Some(_) => return Err(QueryError::Malformed.into()),
    };
    Ok(NodeReport {
        role,
        run_id: server.parse("run_id"),
        lineage: lineage(&replication),
        acknowledging: acknowledging(&replication),
        upstream: (replication
            .parse("master_host")
            .zip(replication.parse("master_port")))
        .map(|(host, port)| Address { host, port }),
        connections: connections(&clients, &replication),
        census: None,
        empty: keyspace.is_ok_and(|keyspace| keyspace.info().is_empty()),
        lacks,
    })
}

fn anonymous() -> Problem {
    let text = "wants a password and this proxy has none of its own, \
                so links confirm its role and failovers get no loss verdict";
    Problem::new(Cause::Anonymous, text)
}

fn undisclosed(why: Problem) -> NodeReport {
    NodeReport {
        role: Role::Undisclosed,
        lacks: Some(why),
        ..NodeReport::default()
    }
}

fn census(counts: &Fields) -> Option<Census> {
    Some(Census {
        proxies: counts.parse(PROXIES)?,
        moving: counts.parse(MOVING)?,
    })
}

fn connections(clients: &Fields, replication: &Fields) -> Option<Connections> {
    let open: u32 = clients.parse("connected_clients")?;
    Some(Connections {
        open: open.saturating_add(replication.parse("connected_slaves")?),
        limit: clients.parse("maxclients")?,
    })
}

fn lineage(info: &Fields) -> Option<ReplicationInfo> {
    let parent_end = info
        .parse::<u64>("second_repl_offset")
        .and_then(|s| s.checked_sub(1));
    let parent = info.parse("master_replid2").zip(parent_end);
    // Without a backlog, writes do not move the offset.
    if info.get("repl_backlog_active")? != "1" {
        return None;
    }
    Some(ReplicationInfo {
        id: info.parse("master_replid")?,
        offset: info.parse("master_repl_offset")?,
        parent,
    })
}

/// Counts lines such as `slave0:ip=10.0.0.2,port=6379,state=online,offset=14,lag=0`.
fn acknowledging(info: &Fields) -> u32 {
    let replicas = (0..).map_while(|index| info.get(&format!("slave{index}")));
    let is_current = |line: &&str| {
        let lag = line.split(',').find_map(|part| part.strip_prefix("lag="));
        let lag = lag.and_then(|lag| lag.parse::<u64>().ok());
        line.contains("state=online") && lag.is_some_and(|lag| lag <= ACKNOWLEDGED_WITHIN_SECONDS)
    };
    replicas.filter(is_current).count() as u32
}
