//! One peer's query connection, kept open between questions and reopened on demand.
//!
//! Sentinel kills a node's connections whenever it changes that node's role, so a connection that
//! turns out to be dead says nothing about the peer: the question is put again on a new one.

use std::io::ErrorKind;

use tokio::sync::{mpsc, watch};

use super::failure::QuestionError;
use super::query::{Access, Connection, QueryError};
use crate::address::Address;
use crate::discovery::{Input, Problem};

pub(super) struct PeerConnection {
    address: Address,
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
    ) -> impl Future<Output = Result<Self::Answer, QuestionError>> + Send;

    fn input(&self, peer: Address, result: Result<Self::Answer, Problem>) -> Input;
}

impl PeerConnection {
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
            let result = self
                .ask(&question)
                .await
                .map_err(QuestionError::into_problem);
            let input = question.input(self.address.clone(), result);
            if inputs.send(input).await.is_err() {
                return;
            }
        }
    }

    async fn ask<Q: Question>(&mut self, question: &Q) -> Result<Q::Answer, QuestionError> {
        if self.access.has_changed().unwrap_or(false) {
            self.connection = None;
        }
        // A process that is dying may still accept one connection.
        for _ in 0..2 {
            match self.put(question).await {
                Err(QuestionError::Query(QueryError::Closed)) => {}
                Err(QuestionError::Query(QueryError::Io(io)))
                    if io.kind() != ErrorKind::InvalidData => {}
                result => return result,
            }
        }
        self.put(question).await
    }

    async fn put<Q: Question>(&mut self, question: &Q) -> Result<Q::Answer, QuestionError> {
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
            Ok(_) | Err(QuestionError::Answer(_) | QuestionError::Query(QueryError::Refused(_)))
        );
        if in_step && connection.is_logged_in() {
            self.connection = Some(connection);
        }
        result
    }
}
