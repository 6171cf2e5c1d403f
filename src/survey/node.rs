//! What one Redis node says about itself. What its ACL hides is absent.

use crate::address::Address;
use crate::fleet;
use crate::resp::error::ServerError;
use crate::sentinel::query::{Access, Connection, QueryError, Refusal, Reply};

pub struct Node {
    pub role: Option<ReplicationRole>,
    pub persistent: Option<bool>,
    /// Whether `min-replicas-to-write` is in force, and its value, which only CONFIG tells.
    pub requires_replicas: Option<bool>,
    pub min_replicas: Option<usize>,
    /// What the proxy needs and an ACL refuses.
    pub forbidden: Vec<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReplicationRole {
    Master,
    Replica { linked: bool },
}

impl Node {
    pub async fn ask(access: &Access, at: &Address) -> Result<Self, QueryError> {
        let mut connection = Connection::open(access, at).await?;
        let replies = connection.pipeline([
            &["PING"],
            &["ROLE"],
            &["INFO"],
            &["CONFIG", "GET", "save"],
            &["CONFIG", "GET", "min-replicas-to-write"],
            &["PUBSUB", "NUMSUB", fleet::SURVEY],
            &["UNSUBSCRIBE", fleet::SURVEY],
            &["SUBSCRIBE", fleet::SURVEY],
        ]);
        let [ping, role, info, save, min_replicas, count, leave, join] = replies.await?;
        let mut forbidden = Vec::new();
        for (command, reply) in [
            ("PING", &ping),
            ("ROLE", &role),
            ("INFO", &info),
            ("PUBSUB", &count),
            ("UNSUBSCRIBE", &leave),
            ("SUBSCRIBE __masterline__:*", &join),
        ] {
            match reply.as_ref().map_err(|refusal| (refusal.kind(), refusal)) {
                Err((ServerError::NoAuth | ServerError::Busy, refusal)) => {
                    return Err(refusal.clone().into());
                }
                Err((ServerError::NoPermission, _)) => forbidden.push(command),
                _ => {}
            }
        }
        let info = info.ok().map(Reply::info);
        let appends = info
            .as_ref()
            .map(|info| info.get("aof_enabled") == Some("1"));
        let saves = setting(save).map(|schedule| !schedule.is_empty());
        Ok(Self {
            role: role.ok().and_then(read_role),
            persistent: match (appends, saves) {
                (Some(true), _) | (_, Some(true)) => Some(true),
                _ => appends.and(saves),
            },
            requires_replicas: info.map(|info| info.get("min_slaves_good_slaves").is_some()),
            min_replicas: setting(min_replicas).and_then(|count| count.parse().ok()),
            forbidden,
        })
    }
}

fn read_role(reply: Reply) -> Option<ReplicationRole> {
    let mut words = reply.items().map(|item| item.text().unwrap_or_default());
    match words.next()?.as_str() {
        "master" => Some(ReplicationRole::Master),
        "slave" => Some(ReplicationRole::Replica {
            linked: words.nth(2)? == "connected",
        }),
        _ => None,
    }
}

fn setting(reply: Result<Reply, Refusal>) -> Option<String> {
    reply.ok()?.items().nth(1)?.text()
}
