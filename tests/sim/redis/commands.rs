//! Runs one request. A reply names the request that it answers, so that a crossed one shows, and
//! a request is run only on a connection that has exactly its client's state.

use std::sync::LazyLock;

use masterline::resp::write;

use super::Redis;
use super::connection::{Blocked, Request, Transaction};
use crate::clock::{MS, Time};
use crate::ledger::{Apps, Ledger, Listener, Tag};
use crate::nodes::{Change, Health, Message};
use crate::session::{CHANNELS, bulk};

pub const SCRIPTS: [&str; 3] = ["return(0)", "return(1)", "return(2)"];

#[rustfmt::skip]
pub const WRITES: [&str; 10] = [
    "SET", "GETSET", "EVAL", "EVALSHA", "BLPOP", "BLMPOP", "XREADGROUP", "MODULE.WRITE", "FLUSHDB",
    "HIMPORT",
];
const READONLY: &str = "READONLY You can't write against a read only replica.";
const LOADING: &str = "LOADING Redis is loading the dataset in memory";

pub enum Outcome {
    Reply(Vec<u8>),
    Block(Blocked),
}

pub fn digest(body: &str) -> &'static str {
    static DIGESTS: LazyLock<[String; 3]> =
        LazyLock::new(|| SCRIPTS.map(|body| sha1_smol::Sha1::from(body).digest().to_string()));
    &DIGESTS[SCRIPTS.iter().position(|known| *known == body).unwrap()]
}

pub fn info(role: &str) -> String {
    bulk(&format!("# Replication\r\nrole:{role}\r\n"))
}

pub fn reply(text: impl Into<Vec<u8>>) -> Outcome {
    Outcome::Reply(text.into())
}

impl Redis {
    pub(super) fn execute(
        &mut self,
        link: usize,
        request: &Request,
        ledger: &mut Ledger,
    ) -> Outcome {
        let words = request.words();
        let queues = self.connections[link].transaction.is_some()
            && !matches!(words[0], "EXEC" | "DISCARD" | "RESET");
        if let Some(tag) = request.tag {
            assert_eq!(
                queues,
                ledger[tag].queued.is_some(),
                "{tag} is on the wrong side of MULTI"
            );
            // The proxy restores a WATCH before the rest of the session.
            let repeated =
                words[0] == "SCRIPT" || (words[0] == "WATCH" && ledger[tag].anchor.is_some());
            if !queues && !repeated {
                self.check_state(link, tag, ledger);
            }
        }
        let refusal = match self.connections[link].session.refusal(&words) {
            Some(error) => Some(error.to_owned()),
            None => (self.bounce(link, &words, request.tag, ledger)).map(|it| format!("-{it}\r\n")),
        };
        ledger.facts.limit_hidden |= words[0] == "CONFIG" && refusal.is_some();
        let transaction = self.connections[link].transaction.as_mut();
        let outcome = match (refusal, transaction) {
            (Some(error), transaction) => {
                transaction.into_iter().for_each(|open| open.doomed = true);
                reply(error)
            }
            (None, Some(open)) if queues => {
                assert!(
                    request.tag.is_some() || words[0] == "SELECT",
                    "{words:?} landed in a transaction"
                );
                open.queue.push(request.clone());
                reply(write::QUEUED)
            }
            (None, _) => self.run(link, &words, request.tag, ledger),
        };
        self.connections[link].session.finish(&words);
        outcome
    }

    fn check_state(&self, link: usize, tag: Tag, ledger: &Ledger) {
        let (connection, record) = (&self.connections[link], &ledger[tag]);
        assert_eq!(
            connection.session, record.session,
            "link {link} is not in the state of the client of {tag}"
        );
        assert!(
            connection.watcher.is_none_or(|app| app == tag.app),
            "link {link} runs {tag} with another client's WATCH"
        );
        let stranger = connection.session.user.is_none();
        assert!(
            connection.confirmed || stranger || connection.listener == Listener::Read,
            "{tag} reached a node that had not said master"
        );
    }

    /// Why the node cannot run a command in its present condition.
    fn bounce(
        &self,
        link: usize,
        words: &[&str],
        tag: Option<Tag>,
        ledger: &mut Ledger,
    ) -> Option<&'static str> {
        let node = &self.nodes[self.connections[link].node];
        let (writes, reads) = match words[0] {
            name if WRITES.contains(&name) => (true, true),
            "GET" | "PING" | "SCAN" | "HSCAN" | "XREAD" | "XREVRANGE" => (false, true),
            name => (false, name.ends_with("_RO")),
        };
        let subscribes = ["SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE"].contains(&words[0]);
        let error = match node.health {
            Health::Loading if reads => LOADING,
            _ if writes && node.is_replica() => READONLY,
            _ if self.exhausted && subscribes && !node.is_replica() => "OOM command not allowed",
            _ => return None,
        };
        if let Some(tag) = tag {
            ledger[tag].bounced = true;
        }
        Some(error)
    }

    fn run(
        &mut self,
        link: usize,
        words: &[&str],
        tag: Option<Tag>,
        ledger: &mut Ledger,
    ) -> Outcome {
        let connection = &mut self.connections[link];
        let node = &mut self.nodes[connection.node];
        match (words, tag) {
            (["GET" | "SET" | "GETSET" | "MODULE.WRITE" | "FLUSHDB", ..], Some(tag)) => {
                self.access(link, tag, ledger)
            }
            (["HIMPORT", ..], Some(tag)) => {
                connection.session.fieldset = true;
                self.access(link, tag, ledger)
            }
            (["PING", _], Some(tag)) if connection.session.is_confined() => {
                reply(format!("*2\r\n{}{}", bulk("pong"), bulk(&tag.to_string())))
            }
            (["PING", text], _) => reply(bulk(text)),
            (["PING"], _) if connection.session.is_confined() => {
                reply(format!("*2\r\n{}{}", bulk("pong"), bulk("")))
            }
            (["INFO", _], Some(tag)) => {
                ledger[tag].bounced |= node.is_replica();
                reply(info(if node.is_replica() { "slave" } else { "master" }))
            }
            // Every watched key holds the length of the stream.
            (["TYPE", _], _) => {
                connection.watch = connection.watch.map(|(tag, _)| (tag, ledger[tag].anchor));
                reply("+stream\r\n")
            }
            (["MEMORY", "USAGE", _], _) => reply(":100\r\n"),
            (["DUMP", _], _) => {
                // A WATCH with a DUMP straight behind it is the proxy's, and not the client's.
                if let Some((tag, before)) =
                    connection.watch.filter(|_| connection.watcher.is_some())
                {
                    ledger[tag].anchor = before;
                }
                reply(bulk(&node.entries().to_string()))
            }
            (["PEXPIRETIME" | "PTTL", _], _) => reply(":-1\r\n"),
            (["PING"], _) => reply("+PONG\r\n"),
            ([name, script, ..], Some(tag)) if name.starts_with("EVAL") => {
                if !name.starts_with("EVALSHA") {
                    node.scripts.push(digest(script).into());
                } else if !node.scripts.iter().any(|known| known == script) {
                    return reply("-NOSCRIPT No matching script.\r\n");
                }
                if name.ends_with("_RO") && ledger[tag].writes {
                    return reply(
                        "-ERR Write commands are not allowed from read-only scripts.\r\n",
                    );
                }
                self.access(link, tag, ledger)
            }
            (["SCRIPT", "LOAD", body], _) => {
                node.scripts.push(digest(body).into());
                reply(bulk(digest(body)))
            }
            (["SCRIPT", "FLUSH"], _) => {
                node.scripts.clear();
                reply(write::OK)
            }
            (["SCRIPT", "KILL", ..], _) => reply("-NOTBUSY No scripts in execution.\r\n"),
            (["NOSUCH", ..], _) => reply("-ERR unknown command 'NOSUCH'\r\n"),
            (["REPLCONF", ..], _) => reply(write::OK),
            (["SCAN", cursor, ..] | ["HSCAN", _, cursor], Some(tag)) => {
                let (own, cursor) = (connection.node + 1, cursor.parse::<usize>().unwrap());
                assert!(cursor == 0 || cursor == own, "{tag} has another's cursor");
                let (next, key) = (bulk(&own.to_string()), bulk(&tag.to_string()));
                reply(format!("*2\r\n{next}*1\r\n{key}"))
            }
            ([name @ ("PUBLISH" | "SPUBLISH"), channel, _], _) => {
                self.publish(link, channel, *name == "SPUBLISH", tag, ledger)
            }
            (["BLPOP", _, timeout] | ["BLMPOP", timeout, ..], Some(tag)) => {
                let millis = (timeout.parse::<f64>().unwrap() * 1000.0).round();
                self.pop(link, tag, millis as Time, ledger)
            }
            (["XREADGROUP", _, _, _, "BLOCK", millis, ..], Some(tag)) => {
                self.pop(link, tag, millis.parse().unwrap(), ledger)
            }
            (["XREAD", "BLOCK", millis, "STREAMS", _, id], Some(tag)) => {
                self.read_stream(link, tag, millis.parse().unwrap(), id, ledger)
            }
            (["XREVRANGE", ..], _) => reply(match node.entries() {
                0 => "*0\r\n".into(),
                last => format!("*1\r\n*2\r\n{}*0\r\n", bulk(&format!("{last}-0"))),
            }),
            (["WAIT", ..], _) if node.is_replica() => {
                reply("-ERR WAIT cannot be used with replica instances.\r\n")
            }
            (["WAIT", wanted, millis], _) => {
                let count = self.nodes.acknowledging(connection.node, connection.offset);
                let blocked = self.blocking(link, millis.parse().unwrap(), false, ledger);
                match blocked.filter(|_| count < wanted.parse().unwrap()) {
                    Some(blocked) => Outcome::Block(blocked),
                    None => reply(write::integer(count)),
                }
            }
            (["MULTI"], _) => {
                connection.transaction = Some(Transaction::default());
                reply(write::OK)
            }
            (["EXEC"], _) => self.exec(link, ledger),
            (["DISCARD"], _) if connection.transaction.is_none() => {
                reply("-ERR DISCARD without MULTI\r\n")
            }
            (["DISCARD" | "UNWATCH"], _) => {
                (connection.transaction, connection.watcher) = (None, None);
                reply(write::OK)
            }
            (["WATCH", _], Some(tag)) => {
                (connection.watcher, connection.watched) = (Some(tag.app), node.entries());
                connection.watch = Some((tag, ledger[tag].anchor.replace(node.entries())));
                reply(write::OK)
            }
            _ => self.run_on_connection(link, words, ledger),
        }
    }

    /// Reads or writes. The reply is the tag, and the client's last write that the node has.
    fn access(&mut self, link: usize, tag: Tag, ledger: &mut Ledger) -> Outcome {
        let connection = &mut self.connections[link];
        let node = connection.node;
        let last = self.nodes[node].last_write(tag.app);
        let moved = ledger.facts.moved_elsewhere;
        ledger[tag].stale =
            moved.is_some_and(|(former, at)| former == node && at < ledger[tag].since);
        if ledger[tag].writes {
            ledger.run(tag);
            assert!(last < tag.number, "write {tag} ran after the later {last}");
            self.change(link, Change::Write(tag), ledger);
            let monitors = self.connections.iter_mut();
            for monitor in monitors.filter(|one| one.node == node && one.session.monitor) {
                monitor.push("+1.000000 [0 proxy] \"set\"\r\n");
            }
        } else if connection.session.is_tracked() {
            connection.tracked = Some(tag.app);
        }
        let mut text = format!("{tag} {last} ").into_bytes();
        text.append(&mut vec![b'.'; ledger[tag].reply_padding]);
        reply(write::string(b'$', &text))
    }

    fn change(&mut self, link: usize, change: Change, ledger: &mut Ledger) {
        let connection = &mut self.connections[link];
        let node = connection.node;
        // Only a replica can refuse the writes of a script or a module, and the master's own
        // FAILOVER promotes one without closing its connections.
        let unrefusable =
            ledger.facts.handed_over && matches!(change, Change::Write(tag) if ledger[tag].opaque);
        assert!(
            connection.listener == Listener::Write || unrefusable,
            "the read-only listener made the change {change:?}"
        );
        self.nodes[node].apply(change);
        // A pop that was served after blocking leaves its connection's offset behind it.
        if connection.blocked.is_none() {
            connection.offset = self.nodes[node].offset();
        }
        if node != self.nodes.master() {
            // Offsets can no longer prove that the writes before this one have survived.
            for link in self.open_on(node) {
                ledger.excuse(link, Apps::MAX);
            }
        }
    }

    fn publish(
        &mut self,
        link: usize,
        channel: &str,
        sharded: bool,
        tag: Option<Tag>,
        ledger: &mut Ledger,
    ) -> Outcome {
        let node = self.connections[link].node;
        let message = tag.map(|tag| Message {
            tag,
            channel: CHANNELS.iter().position(|it| *it == channel).unwrap(),
            sharded,
        });
        if let Some(message) = message {
            ledger.run(message.tag);
            ledger.deliveries.note_publish(message);
            self.deliver(node, message);
        }
        if !self.nodes[node].is_replica() {
            match message {
                Some(message) => self.change(link, Change::Publish(message), ledger),
                None if self.connections[link].listener == Listener::Read => {}
                None => self.change(link, Change::Nothing, ledger),
            }
        }
        // The count of receivers stands in for the tag.
        reply(write::integer(
            tag.map_or(0, |it| it.app * 1000 + it.number),
        ))
    }

    /// How a command waits, or `None` once its time is up.
    fn blocking(
        &self,
        link: usize,
        millis: Time,
        for_data: bool,
        ledger: &Ledger,
    ) -> Option<Blocked> {
        let connection = &self.connections[link];
        let blocked = connection.blocked.unwrap_or(Blocked {
            until: (millis > 0).then(|| ledger.now + millis * MS),
            for_data,
            after: self.nodes[connection.node].entries(),
        });
        (blocked.until.is_none_or(|until| ledger.now < until)).then_some(blocked)
    }

    fn pop(&mut self, link: usize, tag: Tag, millis: Time, ledger: &mut Ledger) -> Outcome {
        let connection = &self.connections[link];
        let Some(&element) = self.nodes[connection.node].list().front() else {
            let null = write::null_array(connection.session.resp3);
            return (self.blocking(link, millis, true, ledger)).map_or(reply(null), Outcome::Block);
        };
        ledger.deliveries.note_pop(element, tag, ledger.now, link);
        self.change(link, Change::Pop, ledger);
        reply(format!("*2\r\n{}:{element}\r\n", bulk(&tag.to_string())))
    }

    fn read_stream(
        &mut self,
        link: usize,
        tag: Tag,
        millis: Time,
        id: &str,
        ledger: &mut Ledger,
    ) -> Outcome {
        let connection = &self.connections[link];
        let Some(blocked) = self.blocking(link, millis, true, ledger) else {
            return reply(write::null_array(connection.session.resp3));
        };
        let after = (id.strip_suffix("-0")).map_or(blocked.after, |id| id.parse().unwrap());
        if self.nodes[connection.node].entries() > after {
            return reply(format!(
                "*2\r\n{}:{}\r\n",
                bulk(&tag.to_string()),
                after + 1
            ));
        }
        if connection.node == self.nodes.master() {
            ledger[tag].anchor.get_or_insert(after);
        }
        Outcome::Block(blocked)
    }

    fn exec(&mut self, link: usize, ledger: &mut Ledger) -> Outcome {
        let connection = &mut self.connections[link];
        let transaction = connection.transaction.take().expect("EXEC without MULTI");
        let (watcher, value) = (
            connection.watcher.take(),
            self.nodes[connection.node].entries(),
        );
        let watch = connection.watch;
        let (dirty, resp3) = (connection.watched != value, connection.session.resp3);
        let abort = "-EXECABORT Transaction discarded because of";
        if transaction.doomed {
            return reply(format!("{abort} previous errors.\r\n"));
        }
        for request in &transaction.queue {
            if let Some(error) = self.bounce(link, &request.words(), request.tag, ledger) {
                return reply(format!("{abort}: {error}\r\n"));
            }
        }
        if let Some(app) = watcher {
            if dirty {
                return reply(write::null_array(resp3));
            }
            let unchanged = watch.is_some_and(|(tag, _)| ledger[tag].anchor == Some(value));
            assert!(
                unchanged || transaction.queue.is_empty(),
                "app {app} commits on a changed key"
            );
            ledger.count(if transaction.queue.is_empty() {
                "watch checked"
            } else {
                "watch held"
            });
        }
        let mut replies = format!("*{}\r\n", transaction.queue.len()).into_bytes();
        for request in &transaction.queue {
            if let Some(tag) = request.tag {
                self.check_state(link, tag, ledger);
                let watched = (ledger[tag].queued == Some(true)).then_some(tag.app);
                assert_eq!(watcher, watched, "{tag} ran under the wrong WATCH");
            }
            match self.run(link, &request.words(), request.tag, ledger) {
                Outcome::Reply(mut reply) => replies.append(&mut reply),
                Outcome::Block(_) => unreachable!("no client queues a blocking command"),
            }
        }
        reply(replies)
    }
}
