//! A lasting connection to one node or sentinel, which may stall, die or kill its clients.
//!
//! Any call may be cancelled. A connection that is late with its replies is kept, so commands
//! reach a stalled peer in the order in which they were sent.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use super::Error;
use crate::address::Address;
use crate::sentinel::query::{Access, Connection, QueryError, Refusal, Reply};

/// A peer that has owed an answer for this long is silent, and further questions fail at once.
const PROMPT: Duration = Duration::from_millis(500);
/// How long an order waits for its answer.
const PATIENT: Duration = Duration::from_secs(2);

pub type Answer = Result<Reply, Refusal>;

pub struct Peer {
    access: Access,
    address: Address,
    line: Mutex<Line>,
    /// It grants every right that a switchover needs.
    vetted: Cell<bool>,
}

struct Line {
    connection: Option<Connection>,
    dial: Option<JoinHandle<Result<Connection, QueryError>>>,
    /// Replies that have not been read.
    owed: usize,
    /// When the dial began, or the oldest unanswered command left.
    since: Instant,
}

impl Peer {
    pub fn new(access: &Access, address: &Address) -> Self {
        Self {
            access: access.clone(),
            address: address.clone(),
            line: Mutex::new(Line::closed()),
            vetted: Cell::new(false),
        }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    pub fn is_vetted(&self) -> bool {
        self.vetted.get()
    }

    pub fn set_vetted(&self) {
        self.vetted.set(true);
    }

    /// For questions. Sends nothing to a peer that is silent.
    pub async fn ask<const N: usize>(&self, commands: [&[&str]; N]) -> Result<[Answer; N], Error> {
        self.exchange(commands, false).await
    }

    /// For changes. A silent peer gets them too, and runs them when it wakes.
    pub async fn order<const N: usize>(
        &self,
        commands: [&[&str]; N],
    ) -> Result<[Answer; N], Error> {
        self.exchange(commands, true).await
    }

    /// Like [`Self::ask`], for one command whose refusal is an error.
    pub async fn ask_one(&self, command: &[&str]) -> Result<Reply, Error> {
        let [answer] = self.ask([command]).await?;
        answer.map_err(|refusal| self.blame(refusal))
    }

    /// Like [`Self::order`], for one command whose refusal is an error.
    pub async fn order_one(&self, command: &[&str]) -> Result<Reply, Error> {
        let [answer] = self.order([command]).await?;
        answer.map_err(|refusal| self.blame(refusal))
    }

    /// A further connection, for commands that leave it in a state.
    pub async fn connect(&self) -> Result<Connection, QueryError> {
        Connection::open(&self.access, &self.address).await
    }

    pub fn blame(&self, cause: impl Into<QueryError>) -> Error {
        Error::query(&self.address, cause)
    }

    async fn exchange<const N: usize>(
        &self,
        commands: [&[&str]; N],
        insist: bool,
    ) -> Result<[Answer; N], Error> {
        let mut line = self.line.lock().await;
        // Sentinel kills a node's clients whenever it reconfigures it.
        let mut redials = 2;
        loop {
            let error = match line.exchange(self, &commands, insist).await {
                Ok(answers) => {
                    return answers
                        .try_into()
                        .map_err(|_| self.blame(QueryError::Malformed));
                }
                Err(QueryError::Timeout) => return Err(self.blame(QueryError::Timeout)),
                Err(error) => error,
            };
            *line = Line::closed();
            if redials == 0 || !matches!(error, QueryError::Closed | QueryError::Io(_)) {
                return Err(self.blame(error));
            }
            redials -= 1;
        }
    }
}

impl Line {
    fn closed() -> Self {
        Self {
            connection: None,
            dial: None,
            owed: 0,
            since: Instant::now(),
        }
    }

    async fn exchange(
        &mut self,
        peer: &Peer,
        commands: &[&[&str]],
        insist: bool,
    ) -> Result<Vec<Answer>, QueryError> {
        let start = Instant::now();
        let deadline = |since| {
            if insist {
                start + PATIENT
            } else {
                since + PROMPT
            }
        };
        if self.connection.is_none() {
            let dial = self.dial.get_or_insert_with(|| {
                self.since = start;
                let (access, address) = (peer.access.clone(), peer.address.clone());
                tokio::spawn(async move { Connection::open(&access, &address).await })
            });
            let dialled = timeout_at(deadline(self.since), dial).await;
            let dialled = dialled.map_err(|_| QueryError::Timeout)?;
            self.dial = None;
            self.connection = Some(dialled.map_err(|_| QueryError::Closed)??);
        }
        if !insist {
            self.collect(deadline(self.since)).await?;
        }
        if self.owed == 0 {
            self.since = Instant::now();
        }
        let earlier = self.owed;
        self.owed += commands.len();
        let connection = self.connection.as_mut().ok_or(QueryError::Closed)?;
        connection.send(commands).await?;
        Ok(self.collect(deadline(self.since)).await?.split_off(earlier))
    }

    /// Reads every reply that is owed.
    async fn collect(&mut self, deadline: Instant) -> Result<Vec<Answer>, QueryError> {
        let connection = self.connection.as_mut().ok_or(QueryError::Closed)?;
        let mut answers = Vec::new();
        while self.owed > 0 {
            let answer = timeout_at(deadline, connection.receive()).await;
            answers.push(answer.map_err(|_| QueryError::Timeout)??);
            self.owed -= 1;
        }
        Ok(answers)
    }
}
