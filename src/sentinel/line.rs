//! One peer's query connection, kept open between questions and reopened on demand.
//!
//! Sentinel kills a node's connections whenever it changes that node's role, so a connection that
//! turns out to be dead says nothing about the peer: the question is put again on a new one.

use std::io::ErrorKind;
use std::time::Instant;

use tokio::sync::{mpsc, watch};

use super::query::{Access, Connection, QueryError, Refusal};
use super::{poll, probe};
use crate::address::Address;
use crate::discovery::{Cause, Input, Probe, Problem, Report};
use crate::net::DialError;

pub(super) struct Line {
    pub address: Address,
    access: watch::Receiver<Access>,
    connection: Option<Connection>,
}

/// A question for one kind of peer.
pub(super) trait Question: Send + Sync + 'static {
    type Answer: Send;

    /// `fresh` says that nothing has been asked on this connection yet.
    fn put(
        &self,
        connection: &mut Connection,
        fresh: bool,
    ) -> impl Future<Output = Result<Self::Answer, Failure>> + Send;

    fn input(&self, peer: Address, result: Result<Self::Answer, Problem>) -> Input;
}

pub(super) struct Poll {
    pub asked: Instant,
    pub name: Option<String>,
    pub roster: bool,
}

pub(super) struct Check {
    pub asked: Instant,
}

#[derive(Debug)]
pub(super) enum Failure {
    Query(QueryError),
    Answer(Problem),
}

impl Line {
    pub fn new(address: Address, access: watch::Receiver<Access>) -> Self {
        Self {
            address,
            access,
            connection: None,
        }
    }

    pub async fn serve<Q: Question>(
        mut self,
        mut questions: mpsc::UnboundedReceiver<Q>,
        inputs: mpsc::Sender<Input>,
    ) {
        while let Some(question) = questions.recv().await {
            let result = self.ask(&question).await.map_err(Failure::into_problem);
            let input = question.input(self.address.clone(), result);
            if inputs.send(input).await.is_err() {
                return;
            }
        }
    }

    async fn ask<Q: Question>(&mut self, question: &Q) -> Result<Q::Answer, Failure> {
        if self.access.has_changed().unwrap_or(false) {
            self.connection = None;
        }
        // A process that is dying may still accept one connection.
        for _ in 0..2 {
            match self.put(question).await {
                Err(Failure::Query(QueryError::Closed)) => {}
                Err(Failure::Query(QueryError::Io(io))) if io.kind() != ErrorKind::InvalidData => {}
                result => return result,
            }
        }
        self.put(question).await
    }

    async fn put<Q: Question>(&mut self, question: &Q) -> Result<Q::Answer, Failure> {
        let fresh = self.connection.is_none();
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => {
                let access = self.access.borrow_and_update().clone();
                Connection::open(&access, &self.address).await?
            }
        };
        let result = question.put(&mut connection, fresh).await;
        let in_step = matches!(
            result,
            Ok(_) | Err(Failure::Answer(_) | Failure::Query(QueryError::Refused(_)))
        );
        if in_step && connection.is_logged_in() {
            self.connection = Some(connection);
        }
        result
    }
}

impl Question for Poll {
    type Answer = Report;

    async fn put(&self, connection: &mut Connection, fresh: bool) -> Result<Report, Failure> {
        // The roster holds the run id, which shows who is at the other end.
        poll::poll(connection, self.name.as_deref(), self.roster || fresh).await
    }

    fn input(&self, sentinel: Address, result: Result<Report, Problem>) -> Input {
        Input::Report {
            sentinel,
            asked: self.asked,
            result,
        }
    }
}

impl Question for Check {
    type Answer = Probe;

    async fn put(&self, connection: &mut Connection, _: bool) -> Result<Probe, Failure> {
        probe::probe(connection).await
    }

    fn input(&self, node: Address, result: Result<Probe, Problem>) -> Input {
        Input::Probe {
            node,
            asked: self.asked,
            result,
        }
    }
}

impl Failure {
    pub fn into_problem(self) -> Problem {
        let error = match self {
            Self::Answer(problem) => return problem,
            Self::Query(error) => error,
        };
        let (cause, summary) = match &error {
            QueryError::Dial(DialError::Connect(io))
                if io.kind() == ErrorKind::ConnectionRefused =>
            {
                (Cause::Gone, "is down")
            }
            QueryError::Dial(DialError::Tls(_) | DialError::TlsTimeout) => {
                (Cause::Tls, "is out of reach")
            }
            // With TLS 1.3, a refused client certificate shows only at the first read.
            QueryError::Io(io) if io.kind() == ErrorKind::InvalidData => {
                (Cause::Tls, "is out of reach")
            }
            QueryError::Io(_) | QueryError::Closed => (
                Cause::Tls,
                "drops new connections, as one that wants TLS or a client certificate does",
            ),
            QueryError::Dial(_) | QueryError::Timeout => (Cause::Unreachable, "is out of reach"),
            QueryError::Password => (Cause::Password, "refuses this proxy's login"),
            QueryError::TurnedAway(refusal) if refusal.code() == "ERR" => (Cause::Full, "is full"),
            QueryError::Refused(refusal) => match refusal.code() {
                "NOAUTH" => (Cause::Anonymous, "wants a password, and none is configured"),
                "NOPERM" => (Cause::Acl, "gives this proxy's user too few ACL rights"),
                "BUSY" => (Cause::Busy, "is busy"),
                _ => (Cause::Unexpected, "does not answer as a sentinel"),
            },
            QueryError::TurnedAway(_) | QueryError::Malformed | QueryError::TooLarge => {
                (Cause::Unexpected, "is unusable")
            }
        };
        Problem::new(cause, format!("{summary}: {error}"))
    }
}

impl From<QueryError> for Failure {
    fn from(error: QueryError) -> Self {
        Self::Query(error)
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        Self::Query(refusal.into())
    }
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Answer(problem)
    }
}
