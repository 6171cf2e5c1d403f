//! Checks of the master and its replicas. Any replica may be the master tomorrow.

use super::counted;
use super::finding::{Code, Findings};
use crate::address::Address;
use crate::resp::error::ServerError;
use crate::sentinel::query::QueryError;
use crate::survey::{ListedReplica, MasterView, Node, ReplicationRole, Survey};

pub fn check(survey: &Survey, view: &MasterView, findings: &mut Findings) {
    for (address, answer) in &survey.nodes {
        match answer {
            Ok(node) => settings(view, address, node, findings),
            Err(error) => unusable(view, address, error, findings),
        }
    }
    master(survey, view, findings);
    match &view.replicas {
        Some(listed) => replicas(survey, listed, findings),
        None => findings.unchecked("the replicas, as SENTINEL REPLICAS is refused"),
    }
}

fn unusable(view: &MasterView, address: &Address, error: &QueryError, findings: &mut Findings) {
    let detail = format!("{address}: {error}");
    match error {
        QueryError::Password => findings.error(Code::RedisLogin, detail),
        // The proxy works without credentials of its own.
        QueryError::Refused(refusal) if refusal.kind() == ServerError::NoAuth => {
            findings.warning(Code::RedisLogin, detail);
        }
        _ => {
            let mut replicas = view.replicas.iter().flatten();
            let needed = *address == view.master
                || replicas.any(|replica| replica.address == *address && is_candidate(replica));
            findings.add(Code::NodeUnreachable, needed, detail);
        }
    }
}

fn settings(view: &MasterView, address: &Address, node: &Node, findings: &mut Findings) {
    if !node.forbidden.is_empty() {
        let detail = format!("{address} refuses {}", node.forbidden.join(", "));
        findings.warning(Code::RedisAcl, detail);
    }
    let mut replicas = view.replicas.iter().flatten();
    if replicas.any(|replica| replica.address == *address && replica.priority == 0) {
        return;
    }
    match node.persistent {
        Some(true) => {}
        Some(false) => {
            findings.warning(
                Code::NoPersistence,
                format!("{address} keeps nothing on disk"),
            );
        }
        None => findings.unchecked("snapshots, as CONFIG GET or INFO is refused"),
    }
    let replicas = view.replicas.iter().flatten().filter(|r| r.up).count();
    match (node.requires_replicas, node.min_replicas) {
        _ if replicas == 0 => {}
        (Some(false), _) => {
            let detail = format!("{address} would take writes with no replica attached");
            findings.warning(Code::NoMinReplicas, detail);
        }
        (_, Some(wanted)) if wanted >= replicas && *address != view.master => {
            let left = counted(replicas - 1, "replica");
            let detail = format!(
                "{address} would refuse every write after a crash: it needs {wanted}, \
                 and would have {left}"
            );
            findings.error(Code::MinReplicasTooHigh, detail);
        }
        (_, Some(_)) => {}
        (_, None) => {
            findings.unchecked("the value of min-replicas-to-write, as CONFIG GET is refused")
        }
    }
}

fn master(survey: &Survey, view: &MasterView, findings: &mut Findings) {
    let address = &view.master;
    if let Some(ReplicationRole::Replica { .. }) = role(survey, address) {
        let detail = format!("{address} is Sentinel's master, and says that it is a replica");
        findings.error(Code::MasterUnfit, detail);
    }
    let fatal = survey.views().all(|(_, view)| view.master_down);
    for (sentinel, view) in survey.views().filter(|(_, view)| view.master_down) {
        let detail = format!("sentinel {sentinel} finds {} down", view.master);
        findings.add(Code::MasterUnfit, fatal, detail);
    }
}

fn replicas(survey: &Survey, listed: &[ListedReplica], findings: &mut Findings) {
    let mut promotable = 0;
    for replica in listed.iter().filter(|replica| replica.up) {
        let address = &replica.address;
        // Sentinel's word may be ten seconds old.
        match role(survey, address).unwrap_or(replica.role) {
            ReplicationRole::Master => {
                let detail = format!("{address} is listed as a replica, and takes writes");
                findings.error(Code::ReplicaSaysMaster, detail);
            }
            ReplicationRole::Replica { linked: false } => {
                let detail = format!("{address} has no link to its master");
                findings.warning(Code::ReplicaUnlinked, detail);
            }
            ReplicationRole::Replica { linked: true } => {
                promotable += usize::from(is_candidate(replica))
            }
        }
    }
    if promotable == 0 {
        let detail = match listed.len() {
            0 => "the master has no replica".to_owned(),
            _ => "every replica is down, is not replicating or has priority 0".to_owned(),
        };
        findings.error(Code::NoPromotableReplica, detail);
    }
    // One replica is promoted, and the others resynchronise this many at a time.
    let at_once = survey.views().map(|(_, view)| view.parallel_syncs).max();
    if let Some(at_once @ 2..) = at_once
        && (2..=at_once.saturating_add(1)).contains(&listed.len())
    {
        let detail =
            format!("with parallel-syncs {at_once}, a failover takes every replica away at once");
        findings.warning(Code::ParallelSyncs, detail);
    }
}

fn is_candidate(replica: &ListedReplica) -> bool {
    replica.up && replica.priority > 0
}

fn role(survey: &Survey, address: &Address) -> Option<ReplicationRole> {
    survey.nodes.get(address)?.as_ref().ok()?.role
}
