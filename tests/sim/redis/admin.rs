//! Runs the commands that concern connections and the server, and not the data.

use masterline::resp::write;

use super::Redis;
use super::commands::{Outcome, reply};
use crate::ledger::{Apps, Ledger};
use crate::scenario::{Feature, REPLY_LIMIT};
use crate::session::{Session, Tracking, WRONG_PASSWORD, bulk};

impl Redis {
    pub(super) fn run_on_connection(
        &mut self,
        link: usize,
        words: &[&str],
        ledger: &mut Ledger,
    ) -> Outcome {
        let node = self.connections[link].node;
        let find = |id: &str| {
            let link = id.parse::<usize>().ok()?.checked_sub(1)?;
            let connection = self.connections.get(link)?;
            (connection.node == node && connection.is_open()).then_some(link)
        };
        let named = find(words[words.len() - 1]);
        let connection = &mut self.connections[link];
        match words {
            ["CONFIG", "GET", names @ ..] => return config(names, connection.session, ledger),
            ["CLIENT", "ID"] => return reply(write::integer(link + 1)),
            ["CLIENT", "INFO"] => {
                let line = format!("id={} lib-name={}\n", link + 1, connection.library);
                return reply(bulk(&line));
            }
            ["CLIENT", "LIST", "ID", _] => {
                ledger.count("watch checked in MULTI");
                let line = named.map(|other| {
                    let dirty = self.connections[other].watched != self.nodes[node].entries();
                    format!(
                        "id={} flags=x{} db=0\n",
                        other + 1,
                        if dirty { "d" } else { "" }
                    )
                });
                return reply(bulk(&line.unwrap_or_default()));
            }
            ["CLIENT", "KILL", "ID", _] | ["CLIENT", "KILL", "TYPE", "pubsub"] => {
                let mut victims = self.open_on(node);
                victims.retain(|&other| match words[2] {
                    "ID" => other != link && Some(other) == named,
                    _ => other != link && self.connections[other].session.is_subscribed(),
                });
                for &victim in &victims {
                    self.connections[victim].sever(Apps::MAX, true, ledger);
                }
                return reply(write::integer(victims.len()));
            }
            ["CLIENT", "UNBLOCK", _] => {
                let blocked = named.and_then(|other| self.connections[other].blocked.as_mut());
                let Some(blocked) = blocked.filter(|blocked| blocked.for_data) else {
                    return reply(":0\r\n");
                };
                blocked.until = Some(ledger.now);
                self.timers.extend(named.map(|other| (ledger.now, other)));
                return reply(":1\r\n");
            }
            ["CLIENT", "TRACKING", .., "REDIRECT", _] if named.is_none() => {
                return reply("-ERR The client ID you want redirect to does not exist\r\n");
            }
            ["CLIENT", "TRACKING", ..] => connection.redirect = named,
            ["CLIENT", "SETINFO", "lib-name", name] => connection.library = (*name).into(),
            ["RESET"] => (connection.transaction, connection.watcher) = (None, None),
            _ => {}
        }
        let revoked = ledger.facts.revoked && words.contains(&"leaver");
        let answer = match revoked {
            true => Some(WRONG_PASSWORD.into()),
            false => connection.session.apply(words),
        };
        let answer = answer.unwrap_or_else(|| panic!("the model has no {words:?}"));
        assert!(
            answer != WRONG_PASSWORD.as_bytes() || !connection.owes_reply(),
            "Redis does not answer a failed login that has unsent replies before it"
        );
        if connection.session.tracking == Tracking::Off {
            (connection.tracked, connection.redirect) = (None, None);
        }
        if !answer.is_empty() {
            return reply(answer);
        }
        let is_replica = self.nodes[node].is_replica();
        connection.confirmed |= !is_replica;
        let header = if connection.session.resp3 { "%2" } else { "*4" };
        let role = if is_replica { "replica" } else { "master" };
        let id = link + 1;
        reply(format!("{header}\r\n+id\r\n:{id}\r\n+role\r\n+{role}\r\n"))
    }
}

fn config(names: &[&str], session: Session, ledger: &Ledger) -> Outcome {
    let mut text = match session.resp3 {
        true => format!("%{}\r\n", names.len()),
        false => format!("*{}\r\n", 2 * names.len()),
    };
    for name in names {
        let normal = REPLY_LIMIT * usize::from(ledger.has(Feature::ReplyLimit));
        let others = "slave 268435456 67108864 60 pubsub 33554432 8388608 60";
        text += &bulk(name);
        text += &bulk(&match *name {
            "client-output-buffer-limit" => format!("normal {normal} 0 0 {others}"),
            "maxmemory-clients" => "0".into(),
            _ => panic!("the model has no setting {name}"),
        });
    }
    reply(text)
}
