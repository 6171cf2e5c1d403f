//! What can be found, how to fix each, and how findings are printed.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use strum::Display;

use crate::logging::one_line;

const WIDTH: usize = 92;

/// The names are printed, and docs/doctor.md lists them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
#[cfg_attr(test, derive(strum::EnumIter))]
#[strum(serialize_all = "kebab-case")]
pub enum Code {
    SentinelUnreachable,
    UnknownMaster,
    SentinelLogin,
    SentinelAcl,
    FewSentinels,
    NoQuorum,
    SentinelsDisagree,
    SettingsDiffer,
    SharedHost,
    LoopbackAddress,
    NodeUnreachable,
    RedisLogin,
    RedisAcl,
    MasterUnfit,
    NoPromotableReplica,
    ReplicaSaysMaster,
    ReplicaUnlinked,
    ParallelSyncs,
    HoldTooShort,
    SlowDetection,
    NoPersistence,
    NoMinReplicas,
    MinReplicasTooHigh,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Display)]
#[strum(serialize_all = "lowercase")]
pub enum Severity {
    /// A failover would go wrong, or the proxy could not follow it.
    Error,
    Warning,
}

/// One route's findings. Those with the same code and severity share an entry, and its fix.
#[derive(Default)]
pub struct Findings {
    entries: BTreeMap<(Severity, Code), BTreeSet<String>>,
    unchecked: BTreeSet<String>,
}

impl Findings {
    pub fn error(&mut self, code: Code, detail: String) {
        self.add(code, true, detail);
    }

    pub fn warning(&mut self, code: Code, detail: String) {
        self.add(code, false, detail);
    }

    pub fn add(&mut self, code: Code, is_error: bool, detail: String) {
        let severity = if is_error {
            Severity::Error
        } else {
            Severity::Warning
        };
        let entry = self.entries.entry((severity, code));
        entry.or_default().insert(detail);
    }

    /// Says that a check could not be made, so that silence is not taken for health.
    pub fn unchecked(&mut self, what: &str) {
        self.unchecked.insert(what.to_owned());
    }

    pub fn count(&self, severity: Severity) -> usize {
        let keys = self.entries.keys();
        keys.filter(|(each, _)| *each == severity).count()
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((severity, code), details) in &self.entries {
            writeln!(f, "  {severity}: {code}")?;
            for detail in details {
                writeln!(f, "    {}", one_line(detail))?;
            }
            write_fix(f, code.fix())?;
        }
        (self.unchecked.iter()).try_for_each(|what| writeln!(f, "  not checked: {what}\n"))
    }
}

impl Code {
    fn fix(self) -> &'static str {
        match self {
            Self::SentinelUnreachable => {
                "Start it, open the way to it, or correct its `sentinel announce-ip`. If it wants \
                 TLS, set [route.sentinel.tls]. If it is gone for good, run SENTINEL RESET on each \
                 of the others, 30 s apart."
            }
            Self::UnknownMaster => {
                "Set `master` or --master to a name that SENTINEL MASTERS lists, or add the master \
                 to that sentinel with SENTINEL MONITOR."
            }
            Self::SentinelLogin => {
                "Put Sentinel's user and password in [route.sentinel]. They are separate from \
                 Redis's, and must be the same on every sentinel."
            }
            Self::SentinelAcl => {
                "Give the proxy's user the least ACL for Sentinel in docs/operations.md, on every \
                 sentinel. Without events, a planned failover can lose writes."
            }
            Self::FewSentinels => {
                "Run three sentinels, on three hosts. With fewer, losing one ends all failovers."
            }
            Self::NoQuorum => {
                "Bring the missing sentinels back, and check that they reach and can log in to \
                 each other. If the quorum exceeds their number, lower it with SENTINEL SET <name> \
                 quorum on each."
            }
            Self::SentinelsDisagree => {
                "During a failover this passes in seconds. If it lasts, they do not hear each \
                 other or watch different deployments: on the one that is wrong, run SENTINEL \
                 REMOVE, then SENTINEL MONITOR with the right master."
            }
            Self::SettingsDiffer => {
                "Run the same SENTINEL SET on every sentinel. They do not share settings."
            }
            Self::SharedHost => "Move them to hosts that fail separately.",
            Self::LoopbackAddress => {
                "Use addresses that every host can reach in `sentinel monitor`, `replicaof`, \
                 `replica-announce-ip` and `sentinel announce-ip`, then run SENTINEL RESET."
            }
            Self::NodeUnreachable => {
                "Start it, or open the way to it. Behind NAT or in a container, set \
                 `replica-announce-ip` and `replica-announce-port`. If it wants TLS, set \
                 [route.redis.tls]. If it is gone for good, run SENTINEL RESET."
            }
            Self::RedisLogin => {
                "Put a user and password in [route.redis], valid on every node. Without them \
                 failovers get no loss verdict, and the nodes are not checked here."
            }
            Self::RedisAcl => {
                "Give the proxy's user &__masterline__:* +ping +role +info +subscribe +unsubscribe \
                 +pubsub on every node. ACLs are not replicated."
            }
            Self::MasterUnfit => {
                "Check that the sentinels reach it and can log in (`sentinel auth-pass`). Change \
                 masters with SENTINEL FAILOVER, never with REPLICAOF or FAILOVER on a node."
            }
            Self::NoPromotableReplica => {
                "Add or repair a replica, and give it a `replica-priority` above 0."
            }
            Self::ReplicaSaysMaster => {
                "Sentinel demotes a former master within about 20 s. If it lasts, run REPLICAOF on \
                 that node, which discards what was written to it, and check that Sentinel's user \
                 may run MULTI, SLAVEOF, CONFIG REWRITE, CLIENT KILL and EXEC there."
            }
            Self::ReplicaUnlinked => {
                "Wait if it is synchronising. Otherwise check its `replicaof` and `masterauth`, \
                 and read its log."
            }
            Self::ParallelSyncs => {
                "Run SENTINEL SET <name> parallel-syncs 1 on every sentinel. For a replica to stay \
                 in service throughout, there must be three."
            }
            Self::HoldTooShort => {
                "Remove `hold_timeout`, whose default is 10 s above down-after, or lower \
                 down-after-milliseconds."
            }
            Self::SlowDetection => {
                "Run SENTINEL SET <name> down-after-milliseconds 2000 on every sentinel, if no \
                 command or script takes that long. Otherwise raise the clients' timeouts."
            }
            Self::NoPersistence => {
                "Set `appendonly yes` or `save`, or make sure that nothing restarts Redis by \
                 itself. A master that restarts before Sentinel notices comes back empty, and \
                 its replicas copy that."
            }
            Self::NoMinReplicas => {
                "With two or more replicas, set `min-replicas-to-write 1` on every node. A master \
                 that is cut off then also refuses clients that bypass Masterline."
            }
            Self::MinReplicasTooHigh => {
                "Add a replica, or keep `min-replicas-to-write` below the number of replicas."
            }
        }
    }
}

fn write_fix(f: &mut fmt::Formatter<'_>, fix: &str) -> fmt::Result {
    let mut line = "    Fix:".to_owned();
    for word in fix.split(' ') {
        if line.len() + word.len() >= WIDTH {
            writeln!(f, "{line}")?;
            line = " ".repeat(8);
        }
        line = format!("{line} {word}");
    }
    writeln!(f, "{line}\n")
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn the_manual_lists_every_finding() {
        let rows = include_str!("../../docs/doctor.md").lines();
        let listed = rows.filter_map(|row| row.strip_prefix("| `")?.split('`').next());
        let codes: Vec<_> = Code::iter().map(|code| code.to_string()).collect();
        assert_eq!(listed.collect::<Vec<_>>(), codes);
    }
}
