//! A model of Redis nodes. Replies say who asked, so that a crossed one shows.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use masterline::resp::request::Request;
use masterline::resp::write;

/// A client, and the number of one of its requests.
pub type Tag = (usize, usize);

#[derive(Clone, Default)]
pub struct Node {
    pub condition: Condition,
    pub writes: Vec<Tag>,
    /// How many of the writes the replicas are known to have.
    pub replicated: usize,
    /// The replicas cannot be reached.
    pub isolated: bool,
    pub elements: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Condition {
    #[default]
    Master,
    Replica,
    Loading,
    Frozen,
    Dead,
}

#[derive(Default)]
pub struct Connection {
    pub node: usize,
    pub input: Vec<u8>,
    pub output: Vec<u8>,
    /// The node has closed it; what is in `output` can still be read.
    pub closed: bool,
    /// The proxy has shut its sending side.
    pub hung_up: bool,
    user: String,
    database: String,
    name: String,
    resp3: bool,
    confirmed: bool,
    queue: Option<Vec<Vec<String>>>,
    doomed: bool,
    watching: bool,
    offset: usize,
    blocked_since: Option<Instant>,
}

/// Every write that any node ever ran.
pub type History = BTreeSet<Tag>;

const READONLY: &str = "READONLY You can't write against a read only replica.";

impl Connection {
    pub fn to(node: usize) -> Self {
        Self {
            node,
            database: "0".into(),
            ..Self::default()
        }
    }

    /// Runs the next whole request. Returns whether there was one that could run.
    pub fn step(&mut self, node: &mut Node, history: &mut History, now: Instant) -> bool {
        if self.closed || node.condition == Condition::Frozen {
            return false;
        }
        let request = Request::each(&self.input).next();
        let text = |argument| String::from_utf8_lossy(argument).into_owned();
        let words = request.map(|request| {
            (
                request.0.len(),
                request.arguments().map(text).collect::<Vec<_>>(),
            )
        });
        let Some((length, reply)) =
            words.and_then(|(length, words)| Some((length, self.run(&words, node, history, now)?)))
        else {
            self.closed = self.hung_up;
            return false;
        };
        self.input.drain(..length);
        self.output.extend(reply.as_bytes());
        self.blocked_since = None;
        true
    }

    /// `None` while it blocks.
    fn run(
        &mut self,
        words: &[String],
        node: &mut Node,
        history: &mut History,
        now: Instant,
    ) -> Option<String> {
        let name = words[0].as_str();
        let refusal = match (name, node.condition) {
            ("SET" | "EVAL" | "BLPOP", Condition::Replica) => Some(READONLY),
            ("SET" | "EVAL" | "BLPOP" | "GET" | "PING", Condition::Loading) => {
                Some("LOADING Redis is loading")
            }
            _ => None,
        };
        if let Some(refusal) = refusal {
            self.doomed |= self.queue.is_some();
            return Some(format!("-{refusal}\r\n"));
        }
        if let Some(queue) = self
            .queue
            .as_mut()
            .filter(|_| !matches!(name, "EXEC" | "DISCARD"))
        {
            assert!(name == "SET", "{name} was sent into a transaction");
            queue.push(words.to_vec());
            return Some("+QUEUED\r\n".into());
        }
        let waited = now - *self.blocked_since.get_or_insert(now);
        match name {
            "HELLO" => return Some(self.hello(words, node)),
            "GET" | "SET" | "EVAL" => {
                assert!(
                    !words[1].starts_with("queued"),
                    "a transaction's command ran outside it"
                );
                return Some(self.access(words, node, history));
            }
            "EXEC" => return Some(self.exec(node, history)),
            "BLPOP" if node.elements > 0 => {
                node.elements -= 1;
                return Some(format!("*1\r\n+{}\r\n", words[1]));
            }
            "BLPOP" => {
                let timeout = Duration::from_secs_f64(words[2].parse().unwrap());
                assert!(
                    !timeout.is_zero(),
                    "a pop with a timeout was reissued without one"
                );
                return (waited >= timeout)
                    .then(|| String::from_utf8_lossy(write::null_array(self.resp3)).into());
            }
            "WAIT" if node.condition == Condition::Replica => {
                return Some("-ERR WAIT cannot be used with replica\r\n".into());
            }
            "WAIT" if node.isolated && self.offset > node.replicated && words[1] != "0" => {
                return (waited.as_millis() >= words[2].parse().unwrap()).then(|| ":0\r\n".into());
            }
            "WAIT" => {
                node.replicated = node
                    .replicated
                    .max(if node.isolated { 0 } else { self.offset });
                return Some(format!(":{}\r\n", words[1]));
            }
            "AUTH" if words[2] == "wrong" => {
                assert!(
                    self.output.is_empty(),
                    "Redis would not answer a failed AUTH here"
                );
                return Some("-WRONGPASS invalid\r\n".into());
            }
            "AUTH" => {
                self.user = if words[1] == "default" {
                    String::new()
                } else {
                    words[1].clone()
                }
            }
            "SELECT" => self.database.clone_from(&words[1]),
            "CLIENT" => self.name.clone_from(&words[2]),
            "MULTI" => (self.queue, self.doomed) = (Some(Vec::new()), false),
            "DISCARD" if self.queue.is_none() => {
                return Some("-ERR DISCARD without MULTI\r\n".into());
            }
            "DISCARD" | "UNWATCH" => (self.queue, self.watching) = (None, false),
            "WATCH" => self.watching = true,
            "PUBLISH" => self.offset = node.writes.len(),
            "PING" | "SCRIPT" => {}
            _ => panic!("the model has no {name}"),
        }
        Some("+OK\r\n".into())
    }

    fn hello(&mut self, words: &[String], node: &Node) -> String {
        self.resp3 = words[1] == "3";
        self.confirmed |= node.condition != Condition::Replica;
        let role = if node.condition == Condition::Replica {
            "replica"
        } else {
            "master"
        };
        format!(
            "{}\r\n+id\r\n:1\r\n+role\r\n+{role}\r\n",
            if self.resp3 { "%2" } else { "*4" }
        )
    }

    fn exec(&mut self, node: &mut Node, history: &mut History) -> String {
        let queue = self.queue.take().expect("EXEC without MULTI");
        let watching = std::mem::take(&mut self.watching);
        if self.doomed {
            return "-EXECABORT Transaction discarded because of previous errors.\r\n".into();
        }
        match node.condition {
            Condition::Replica => {
                return format!("-EXECABORT Transaction discarded because of: {READONLY}\r\n");
            }
            Condition::Loading => {
                return "-EXECABORT Transaction discarded because of: LOADING\r\n".into();
            }
            _ => {}
        }
        let mut reply = format!("*{}\r\n", queue.len());
        for words in &queue {
            assert_eq!(
                words[1] == "queued-watched",
                watching,
                "a watch was lost, or is another client's"
            );
            reply += &self.access(words, node, history);
        }
        reply
    }

    /// `GET|SET|EVAL key client number padding`. The reply names the request, the connection's
    /// state, and the last write of that client on this node.
    fn access(&mut self, words: &[String], node: &mut Node, history: &mut History) -> String {
        assert!(
            self.confirmed,
            "a request reached a node that had not said master"
        );
        let tag: Tag = (words[2].parse().unwrap(), words[3].parse().unwrap());
        let last = node
            .writes
            .iter()
            .rev()
            .find(|(client, _)| *client == tag.0)
            .map_or(0, |write| write.1);
        if words[0] != "GET" {
            assert!(history.insert(tag), "write {tag:?} was repeated");
            assert!(last < tag.1, "write {tag:?} ran after the later {last}");
            node.writes.push(tag);
            self.offset = node.writes.len();
        }
        let padding = " ".repeat(words[4].parse().unwrap());
        let text = format!(
            "{tag:?} {} {} {} {}|{last}{padding}",
            self.user, self.database, self.resp3, self.name
        );
        format!("${}\r\n{text}\r\n", text.len())
    }
}
