//! Finds a missing right before anything is changed, without using any of them.

use futures_util::future::{try_join, try_join_all};

use super::Error;
use super::lock;
use super::peer::{Answer, Peer};
use super::picture::{Opinion, Picture};
use crate::fleet;
use crate::resp::error::ServerError;
use crate::sentinel::query::QueryError;

/// Each command, and how many of its words name the right.
const ON_NODES: [(&[&str], usize); 9] = [
    (&["SUBSCRIBE", lock::CHANNEL], 2),
    (&["PUBSUB", "NUMSUB"], 2),
    (&["CONFIG", "GET", "replica-read-only"], 2),
    (&["CONFIG", "SET", "replica-priority", "100"], 2),
    (&["CONFIG", "REWRITE"], 2),
    (&["CLIENT", "PAUSE", "0"], 2),
    (&["CLIENT", "UNPAUSE"], 2),
    (&["CLIENT", "KILL", "TYPE", "normal"], 2),
    (&["REPLICAOF", "NO", "ONE"], 1),
];
/// A pause holds this up even as it is queued, and a paused replica must not be waited for here.
const ON_MASTER: (&[&str], usize) = (&["PUBLISH", fleet::PROXIES, ""], 2);

/// Checks the peers that answered, each of them once.
pub async fn check(picture: &Picture) -> Result<(), Error> {
    picture.check_logins()?;
    let sentinels = try_join_all(picture.opinions().iter().map(check_sentinel));
    let nodes = try_join_all(
        picture
            .states()
            .map(|(node, state)| check_node(node.peer(), state.is_master())),
    );
    try_join(sentinels, nodes).await.map(drop)
}

/// Redis checks the rights to a command as it queues it, and this transaction is never run.
async fn check_node(peer: &Peer, is_master: bool) -> Result<(), Error> {
    if peer.is_vetted() {
        return Ok(());
    }
    let trial = async {
        let mut connection = peer.connect().await?;
        let [_, exec, multi] = connection
            .pipeline([&["MULTI"], &["EXEC"], &["MULTI"]])
            .await?;
        for (right, answer) in [("MULTI", &multi), ("EXEC", &exec)] {
            if is_forbidden(answer) {
                return Ok(Some(right.to_owned()));
            }
        }
        // Outside a transaction, the commands below would run.
        multi?;
        for (command, words) in ON_NODES.into_iter().chain(is_master.then_some(ON_MASTER)) {
            let [answer] = connection.pipeline([command]).await?;
            if is_forbidden(&answer) {
                return Ok(Some(command[..words].join(" ")));
            }
        }
        Ok::<_, QueryError>(None)
    };
    match trial.await {
        Ok(None) => peer.set_vetted(),
        Ok(Some(right)) => return Err(Error::Forbidden(peer.address().clone(), right)),
        // It has answered a moment ago. The next look tells what has become of it.
        Err(_) => return Err(Error::Silent(peer.address().clone())),
    }
    Ok(())
}

/// Sentinel has no transactions, so the commands name a master that does not exist.
async fn check_sentinel(opinion: &Opinion) -> Result<(), Error> {
    let peer = opinion.sentinel().peer();
    if peer.is_vetted() {
        return Ok(());
    }
    let forbidden = |right: &str| Err(Error::Forbidden(peer.address().clone(), right.to_owned()));
    if let Some(right) = opinion.view().forbidden.first() {
        return forbidden(right);
    }
    let nobody = format!("masterline-{:032x}", fastrand::u128(..));
    for verb in ["FAILOVER", "RESET"] {
        let answers = peer.ask([&["SENTINEL", verb, &nobody]]).await;
        let [answer] = answers.map_err(|_| Error::Silent(peer.address().clone()))?;
        if is_forbidden(&answer) {
            return forbidden(&format!("SENTINEL {verb}"));
        }
    }
    peer.set_vetted();
    Ok(())
}

/// By an ACL, or by `rename-command`.
fn is_forbidden(answer: &Answer) -> bool {
    answer.as_ref().is_err_and(|refusal| {
        // A refused EXEC is reported as an abort.
        matches!(
            refusal.kind(),
            ServerError::NoPermission | ServerError::Unknown
        ) || refusal.to_string().contains("NOPERM")
    })
}
