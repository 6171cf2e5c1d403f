//! A client that never resends, and knows what each of its replies may be.

use std::collections::VecDeque;

use fastrand::Rng;
use masterline::resp::{reply, write};

use crate::redis::Tag;
use crate::world::Coverage;

/// Long enough for the relay to pass a reply on in pieces.
const LONG_REPLY: usize = 100_000;

#[derive(Default)]
pub struct App {
    index: usize,
    sent: usize,
    /// Written, and not yet read by the proxy.
    pub output: Vec<u8>,
    input: Vec<u8>,
    expected: VecDeque<Expected>,
    user: String,
    database: usize,
    resp3: bool,
    name: String,
    /// The writes of the transaction whose replies are arriving, and whether one was refused.
    transaction: (Vec<usize>, bool),
    /// Writes that it was told had succeeded, and those that it was told had not run.
    pub acknowledged: Vec<Tag>,
    pub refused: Vec<Tag>,
    pub asked_for_long_reply: bool,
    /// It got an error for a request that changes its state, so it must be closed.
    pub must_close: bool,
}

#[derive(Debug)]
enum Expected {
    State,
    WrongPassword,
    /// The number of the request, and the start of its reply.
    Read(usize, String),
    Write(usize, String),
    Queued(usize),
    Exec {
        replies: Vec<String>,
        watched: bool,
    },
    Pop(String),
}

impl App {
    pub fn new(index: usize) -> Self {
        Self {
            index,
            ..Self::default()
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.expected.is_empty()
    }

    pub fn write(&mut self, random: &mut Rng) {
        match random.usize(..40) {
            0 => {
                self.user = format!("user{}", random.usize(..2));
                self.send(&["AUTH", &self.user.clone(), "secret"], Expected::State);
            }
            1 => self.send(&["AUTH", "user0", "wrong"], Expected::WrongPassword),
            2 => {
                self.database = random.usize(..2);
                self.send(&["SELECT", &self.database.to_string()], Expected::State);
            }
            3 => {
                self.resp3 = random.bool();
                self.send(
                    &["HELLO", if self.resp3 { "3" } else { "2" }],
                    Expected::State,
                );
            }
            4 => {
                self.name = if random.bool() {
                    format!("app{}", self.index)
                } else {
                    String::new()
                };
                self.send(&["CLIENT", "SETNAME", &self.name.clone()], Expected::State);
            }
            5 | 6 => {
                let key = format!("queue{}", self.index);
                self.send(&["BLPOP", &key, "0.3"], Expected::Pop(key.clone()));
            }
            7..=10 => self.write_transaction(random),
            11 | 12 => drop(self.access("EVAL", "key", 0, Expected::Write)),
            13 if random.usize(..3) == 0 => {
                self.asked_for_long_reply = true;
                let command = if random.bool() { "GET" } else { "SET" };
                self.access(
                    command,
                    "key",
                    LONG_REPLY,
                    if command == "GET" {
                        Expected::Read
                    } else {
                        Expected::Write
                    },
                );
            }
            13..=25 => drop(self.access("GET", "key", 0, Expected::Read)),
            _ => drop(self.access("SET", "key", 0, Expected::Write)),
        }
    }

    pub fn read(&mut self, bytes: &[u8], coverage: &mut Coverage) {
        let mut input = std::mem::take(&mut self.input);
        input.extend(bytes);
        let mut used = 0;
        for frame in reply::frames(&input) {
            used += frame.len();
            assert!(
                !self.must_close,
                "a client was served on in the wrong state"
            );
            let expected = self.expected.pop_front().expect("a reply to no request");
            let Some(outcome) = self.check(&expected, frame) else {
                panic!(
                    "app {} expected {expected:?}, got {:.200}",
                    self.index,
                    frame.escape_ascii().to_string()
                );
            };
            *coverage.entry(outcome).or_default() += 1;
        }
        input.drain(..used);
        self.input = input;
    }

    fn write_transaction(&mut self, random: &mut Rng) {
        let watched = random.usize(..3) == 0;
        if watched {
            self.send(&["WATCH", "key"], Expected::State);
        }
        self.send(&["MULTI"], Expected::State);
        let key = if watched { "queued-watched" } else { "queued" };
        let queue = |_| self.access("SET", key, 0, |number, _| Expected::Queued(number));
        let replies = (0..random.usize(1..4)).map(queue).collect();
        self.send(&["EXEC"], Expected::Exec { replies, watched });
    }

    fn access(
        &mut self,
        command: &str,
        key: &str,
        padding: usize,
        expected: fn(usize, String) -> Expected,
    ) -> String {
        self.sent += 1;
        let Self {
            index,
            sent,
            user,
            database,
            resp3,
            name,
            ..
        } = &self;
        let start = format!("{:?} {user} {database} {resp3} {name}|", (index, sent));
        let words = [
            command,
            key,
            &index.to_string(),
            &sent.to_string(),
            &padding.to_string(),
        ];
        self.send(&words, expected(self.sent, start.clone()));
        start
    }

    fn send(&mut self, words: &[&str], expected: Expected) {
        write::request_into(&mut self.output, words);
        self.expected.push_back(expected);
    }

    /// Names the outcome; `None` if the reply cannot be this request's.
    fn check(&mut self, expected: &Expected, frame: &[u8]) -> Option<&'static str> {
        let codes = [
            "INDOUBT",
            "NOMASTER",
            "LOADING",
            "READONLY",
            "EXECABORT",
            "WRONGPASS",
        ];
        let error = match reply::error_code(frame) {
            Some(code) => Some(codes.into_iter().find(|known| known.as_bytes() == code)?),
            None => None,
        };
        let unsent = matches!(error, Some("NOMASTER" | "LOADING" | "READONLY"));
        match (expected, error) {
            (Expected::State, None) => {
                matches!(frame, [b'+', b'O', ..] | [b'*' | b'%', ..]).then_some("state")
            }
            (Expected::WrongPassword, Some("WRONGPASS")) => error,
            (Expected::State | Expected::WrongPassword, _) if unsent => {
                self.must_close = true;
                error
            }
            (Expected::Read(number, start), None) => {
                let seen = last_write(frame, start)?;
                let acknowledged = self.acknowledged.last().map_or(0, |write| write.1);
                assert!(
                    seen < *number,
                    "read {number} ran after the later write {seen}"
                );
                assert!(
                    seen >= acknowledged,
                    "read {number} missed the acknowledged write {acknowledged}"
                );
                Some("read")
            }
            (Expected::Read(..), _) if unsent => error,
            (Expected::Write(number, start), None) => {
                last_write(frame, start)?;
                self.acknowledged.push((self.index, *number));
                Some("acknowledged")
            }
            (Expected::Write(..), Some("INDOUBT")) => error,
            (Expected::Write(number, _), _) if unsent => {
                self.refused.push((self.index, *number));
                error
            }
            (Expected::Queued(number), _) if unsent || frame == write::QUEUED => {
                self.transaction.0.push(*number);
                self.transaction.1 |= unsent;
                Some("queued")
            }
            (Expected::Exec { replies, watched }, _) => {
                self.check_exec(replies, *watched, frame, error)
            }
            (Expected::Pop(_), None) if reply::is_null(frame) => Some("pop timed out"),
            (Expected::Pop(key), None) => {
                (reply::text(reply::elements(frame).next()?)? == key.as_bytes()).then_some("popped")
            }
            _ => None,
        }
    }

    fn check_exec(
        &mut self,
        replies: &[String],
        watched: bool,
        frame: &[u8],
        error: Option<&'static str>,
    ) -> Option<&'static str> {
        let (numbers, doomed) = std::mem::take(&mut self.transaction);
        let writes = numbers.into_iter().map(|number| (self.index, number));
        match error {
            Some("INDOUBT") => error,
            None if !reply::is_null(frame) => {
                self.acknowledged.extend(writes);
                let whole = !doomed && reply::elements(frame).count() == replies.len();
                let own = reply::elements(frame)
                    .zip(replies)
                    .all(|(element, start)| last_write(element, start).is_some());
                (whole && own).then_some("committed")
            }
            _ => {
                self.refused.extend(writes);
                error.or(watched.then_some("watch lost"))
            }
        }
    }
}

/// The client's last write as the node saw it, if the reply starts as it must.
fn last_write(frame: &[u8], start: &str) -> Option<usize> {
    str::from_utf8(reply::text(frame)?)
        .ok()?
        .strip_prefix(start)?
        .trim_end()
        .parse()
        .ok()
}
