//! The values of the `command` label.
//!
//! Series for each of Redis's commands, all starting at zero, would be over a thousand per proxy,
//! and nearly all would stay there. Series that appear on first use hide that use from `rate`. So
//! the commands that applications mostly send, and those that are known to be slow, have series of
//! their own, and the rest share four.

use std::sync::LazyLock;

use crate::command::{Class, Command};

const UNKNOWN: usize = 0;
const OTHER_READ: usize = 1;
const OTHER_WRITE: usize = 2;
const OTHER: usize = 3;

#[rustfmt::skip]
pub const LABELS: &[&str] = &[
    "unknown", "other_read", "other_write", "other",
    "get", "mget", "set", "setex", "mset", "incr", "incrby",
    "del", "unlink", "exists", "expire", "pexpire", "ttl", "scan", "keys", "flushdb", "flushall",
    "hget", "hmget", "hgetall", "hset", "hmset", "hdel", "hincrby",
    "lpush", "rpush", "lpop", "rpop", "lrange", "llen", "lrem", "blpop", "brpop", "blmove",
    "sadd", "srem", "sismember", "smembers",
    "zadd", "zrem", "zscore", "zrange", "zrangebyscore", "bzpopmin",
    "xadd", "xread", "xreadgroup", "xack",
    "publish", "subscribe", "eval", "evalsha", "fcall", "multi", "exec", "watch", "wait",
    "auth", "hello", "select", "client", "ping", "info",
];

/// The index in [`LABELS`] under which a command is counted.
pub fn label(command: Command) -> usize {
    static BY_COMMAND: LazyLock<Vec<usize>> =
        LazyLock::new(|| Command::all().map(choose).collect());
    BY_COMMAND[command.index()]
}

fn choose(command: Command) -> usize {
    let name = command.family().name();
    let own = LABELS.iter().position(|label| *label == name);
    own.unwrap_or(match command.class() {
        Class::Unknown => UNKNOWN,
        Class::Read | Class::Role | Class::Scan { .. } | Class::Script { writes: false, .. } => {
            OTHER_READ
        }
        class if class.writes() => OTHER_WRITE,
        _ => OTHER,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_label_counts_some_command() {
        for (index, name) in LABELS.iter().enumerate() {
            assert!(
                Command::all().any(|command| label(command) == index),
                "{name}"
            );
        }
    }
}
