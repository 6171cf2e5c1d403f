//! Keeps a subscription to one sentinel's events.

use std::convert::Infallible;
use std::time::Duration;

use strum::IntoEnumIterator;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout};

use super::query::{Access, Connection, QueryError, Reply};
use crate::address::Address;
use crate::discovery::{Channel, Input, SubscriptionState};
use crate::resp::error::ServerError;

/// The least time from one connection's start to the next. Polling covers the gap.
const RECONNECT_INTERVAL: Duration = Duration::from_secs(1);
/// How often a subscription that an ACL forbids is tried again.
const RETRY_FORBIDDEN: Duration = Duration::from_secs(10);
/// Real payloads hold two host names and a master name.
const MAX_PAYLOAD: usize = 4096;

pub(super) struct Subscription {
    pub sentinel: Address,
    pub access: watch::Receiver<Access>,
    pub inputs: mpsc::Sender<Input>,
}

impl Subscription {
    /// Runs until it is dropped. Polling reports whatever keeps it from connecting.
    pub async fn run(self) {
        loop {
            let started = Instant::now();
            if self.session().await.is_err() {
                self.report(SubscriptionState::Disconnected).await;
                sleep_until(started + RECONNECT_INTERVAL).await;
            }
        }
    }

    async fn session(&self) -> Result<(), QueryError> {
        let access = self.access.borrow().clone();
        let mut connection = Connection::open(&access, &self.sentinel).await?;
        // One forbidden channel would fail a SUBSCRIBE that named them all.
        let commands: Vec<_> = Channel::iter().map(|c| ["SUBSCRIBE", c.into()]).collect();
        let commands: Vec<&[&str]> = commands.iter().map(|command| &command[..]).collect();
        connection.send(&commands).await?;
        let mut hearing = SubscriptionState::Subscribed;
        for channel in Channel::iter() {
            match self.next_reply(&mut connection).await {
                Err(QueryError::Refused(refusal))
                    if refusal.kind() == ServerError::NoPermission =>
                {
                    if channel.is_essential() {
                        hearing = SubscriptionState::Forbidden(refusal.to_string());
                    }
                }
                reply => reply?,
            }
        }
        let resubscribe_after = match hearing {
            SubscriptionState::Subscribed => Duration::MAX,
            _ => RETRY_FORBIDDEN,
        };
        self.report(hearing).await;
        match timeout(resubscribe_after, self.listen(&mut connection)).await {
            Ok(Err(error)) => Err(error),
            Err(_) => Ok(()),
        }
    }

    async fn listen(&self, connection: &mut Connection) -> Result<Infallible, QueryError> {
        let mut pinged = false;
        loop {
            match self.next_reply(connection).await {
                Ok(()) | Err(QueryError::Refused(_)) => pinged = false,
                Err(QueryError::Timeout) if !pinged => {
                    connection.send(&[&["PING"]]).await?;
                    pinged = true;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Passes events on until something else arrives.
    async fn next_reply(&self, connection: &mut Connection) -> Result<(), QueryError> {
        while let Some((channel, payload)) = message(connection.receive().await??) {
            self.send(Input::Event {
                sentinel: self.sentinel.clone(),
                channel,
                payload,
            })
            .await;
        }
        Ok(())
    }

    async fn report(&self, hearing: SubscriptionState) {
        let sentinel = self.sentinel.clone();
        self.send(Input::Hearing { sentinel, hearing }).await;
    }

    async fn send(&self, input: Input) {
        // The receiver goes away only together with this task.
        drop(self.inputs.send(input).await);
    }
}

fn message(reply: Reply) -> Option<(Channel, String)> {
    let (channel, payload) = published(reply)?;
    Some((channel.parse().ok()?, payload))
}

/// The channel and the text, if the reply is a message of a plausible size.
pub(super) fn published(reply: Reply) -> Option<(String, String)> {
    let mut words = reply.items().map_while(|item| item.text());
    words.next().filter(|kind| kind == "message")?;
    words
        .next()
        .zip(words.next().filter(|p| p.len() <= MAX_PAYLOAD))
}
