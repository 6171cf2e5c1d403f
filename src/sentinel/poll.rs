//! The questions put to a sentinel, and the reading of its answers.

use std::time::{Duration, Instant};

use super::failure::QuestionError;
use super::peer_connection::Question;
use super::query::{Connection, Fields, QueryError, Refusal, Reply};
use crate::address::Address;
use crate::discovery::{
    Cause, FailoverState, Input, ListedReplica, MasterClaim, MasterLink, Problem, Roster,
    SentinelReport,
};
use crate::resp::error::ServerError;

/// Sentinel accepts any number of milliseconds, and an `Instant` does not.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
/// The most peers, and the most replicas, that are taken from one sentinel.
const MAX_LISTED: usize = 64;
const NAMES_SHOWN: usize = 8;

pub(super) struct SentinelQuestion {
    pub asked: Instant,
    /// `None` asks for the only master that the sentinel monitors.
    pub name: Option<String>,
    pub roster: bool,
}

impl Question for SentinelQuestion {
    type Answer = SentinelReport;

    async fn put(
        &self,
        connection: &mut Connection,
        fresh: bool,
    ) -> Result<SentinelReport, QuestionError> {
        // The roster holds the run id, which shows who is at the other end.
        poll(connection, self.name.as_deref(), self.roster || fresh).await
    }

    fn input(&self, sentinel: Address, result: Result<SentinelReport, Problem>) -> Input {
        Input::Report {
            sentinel,
            asked: self.asked,
            result,
        }
    }
}

async fn poll(
    connection: &mut Connection,
    name: Option<&str>,
    with_roster: bool,
) -> Result<SentinelReport, QuestionError> {
    let name = match name {
        Some(name) => name.to_owned(),
        None => only_master(connection).await?,
    };
    let [master, address] = connection
        .pipeline([
            &["SENTINEL", "MASTER", &name],
            &["SENTINEL", "GET-MASTER-ADDR-BY-NAME", &name],
        ])
        .await?;
    let master = match master {
        Err(refusal) if refusal.is_unknown_master() => {
            return Err(unknown_master(connection, &name).await?.into());
        }
        master => master?.fields(),
    };
    let mut report = report(name, &master, address?).ok_or(QueryError::Malformed)?;
    if with_roster {
        let replicas = master.parse("num-slaves").unwrap_or(0);
        report.roster = Some(roster(connection, &report.name, replicas).await?);
    }
    Ok(report)
}

fn report(name: String, master: &Fields, address: Reply) -> Option<SentinelReport> {
    let progress = match master.get("failover-state") {
        None | Some("none") => FailoverState::Idle,
        Some("wait_start") => FailoverState::Candidate,
        Some("wait_promotion") if !master.has_flag("coordinated_failover") => {
            FailoverState::Promoting
        }
        Some("reconf_slaves" | "update_config") => FailoverState::Promoted,
        Some(_) => FailoverState::Leading,
    };
    // A leader's own record keeps the old address beside the new epoch. Otherwise the record is
    // the better source: the second reply could already be from after a promotion.
    let address = match progress {
        FailoverState::Promoted => address.address()?,
        _ => master.address()?,
    };
    Some(SentinelReport {
        name,
        claim: MasterClaim {
            epoch: master.parse("config-epoch")?,
            address,
        },
        progress,
        subjectively_down: master.has_flag("s_down"),
        objectively_down: master.has_flag("o_down"),
        ping_pending: millis(master, "last-ping-sent").unwrap_or_default(),
        since_pong: millis(master, "last-ok-ping-reply").unwrap_or_default(),
        quorum: master.parse("quorum")?,
        other_sentinels: master.parse("num-other-sentinels")?,
        down_after: millis(master, "down-after-milliseconds")?,
        failover_timeout: millis(master, "failover-timeout")?,
        roster: None,
    })
}

async fn roster(
    connection: &mut Connection,
    name: &str,
    known_replicas: usize,
) -> Result<Roster, QueryError> {
    let replies = connection
        .pipeline([
            &["SENTINEL", "MYID"],
            &["SENTINEL", "SENTINELS", name],
            &["SENTINEL", "REPLICAS", name],
        ])
        .await?;
    let mut refusals = replies.iter().filter_map(|reply| reply.as_ref().err());
    let lacks = refusals.find(|refusal| refusal.kind() == ServerError::NoPermission);
    let lacks = lacks.map(|refusal| QuestionError::from(refusal.clone()).into_problem());
    let [id, peers, replicas] = replies;
    let replicas: Vec<_> = records(replicas).filter_map(|r| listed(&r)).collect();
    Ok(Roster {
        run_id: id.ok().and_then(|id| id.text()),
        peers: records(peers).filter_map(|record| record.peer()).collect(),
        hides_replicas: replicas.len() < known_replicas,
        replicas,
        lacks,
    })
}

/// Sentinel never forgets the dead, so they are the ones left out of a list that is too long.
fn records(reply: Result<Reply, Refusal>) -> impl Iterator<Item = Fields> {
    let mut records: Vec<_> = reply.into_iter().flat_map(Reply::records).collect();
    records.sort_by_key(|record| record.has_flag("s_down"));
    records.into_iter().take(MAX_LISTED)
}

fn listed(replica: &Fields) -> Option<ListedReplica> {
    let link = if replica.get("role-reported")? == "master" {
        MasterLink::Never
    } else if replica.get("master-link-status")? == "ok" {
        MasterLink::Up
    } else {
        // The time is negative until the first synchronisation.
        millis(replica, "master-link-down-time").map_or(MasterLink::Never, MasterLink::DownFor)
    };
    Some(ListedReplica {
        address: replica.address()?,
        up: replica.is_up() && !replica.get("runid")?.is_empty(),
        link,
        priority: replica.parse("slave-priority")?,
        selected: replica.has_flag("promoted"),
    })
}

async fn only_master(connection: &mut Connection) -> Result<String, QuestionError> {
    let mut names = connection.monitored().await?;
    let text = match names.len() {
        1 => return Ok(names.remove(0)),
        0 => "monitors no master".to_owned(),
        _ => format!("monitors {}; choose one with --master", list(&names)),
    };
    Err(Problem::new(Cause::Name, text).into())
}

async fn unknown_master(connection: &mut Connection, name: &str) -> Result<Problem, QueryError> {
    let known = match connection.monitored().await {
        Ok(names) if !names.is_empty() => format!("; it monitors {}", list(&names)),
        Ok(_) | Err(QueryError::Refused(_)) => String::new(),
        Err(error) => return Err(error),
    };
    let text = format!("knows no master named {name:?}{known}");
    Ok(Problem::new(Cause::Name, text))
}

fn list(names: &[String]) -> String {
    let shown = names
        .iter()
        .take(NAMES_SHOWN)
        .map(|name| format!("{name:?}"));
    let more = (names.len() > NAMES_SHOWN).then(|| "and more".to_owned());
    shown.chain(more).collect::<Vec<_>>().join(", ")
}

fn millis(fields: &Fields, name: &str) -> Option<Duration> {
    Some(Duration::from_millis(fields.parse(name)?).min(LONGEST))
}
