//! Keeps this proxy's subscriptions on the master as discovery wants them, and passes on what is
//! said there. [`crate::fleet`] names the channels.

use std::convert::Infallible;
use std::time::Duration;
use std::{future, mem};

use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout_at};
use tracing::info;

use super::query::{Access, Connection, QueryError};
use super::subscription::published;
use crate::discovery::{FleetNews, Input, Presence};
use crate::fleet::{HOLDING, MOVING, Notice, PROXIES};
use crate::resp::error::ServerError;

/// The least time from one connection's start to the next, on the same master.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);
/// How often it is tried again where a login or an ACL stands in the way.
const RETRY_REFUSED: Duration = Duration::from_secs(10);

pub(super) struct Attendance {
    wanted: watch::Receiver<Option<Presence>>,
    access: watch::Receiver<Access>,
    inputs: mpsc::Sender<Input>,
    warned: bool,
}

impl Attendance {
    pub fn new(
        wanted: watch::Receiver<Option<Presence>>,
        access: watch::Receiver<Access>,
        inputs: mpsc::Sender<Input>,
    ) -> Self {
        Self {
            wanted,
            access,
            inputs,
            warned: false,
        }
    }

    /// Runs until discovery is gone. Probes report whatever keeps it from connecting.
    pub async fn run(mut self) {
        let mut changes = self.wanted.clone();
        while let Ok(Some(first)) = (changes.wait_for(Option::is_some).await).map(|it| it.clone()) {
            let generation = Some(first.generation);
            let replaced =
                |now: &Option<Presence>| now.as_ref().map(|it| it.generation) != generation;
            tokio::select! {
                () = self.attempt(&first) => {}
                () = async { drop(changes.wait_for(replaced).await) } => {}
            }
        }
    }

    /// One connection, and the pause after its end.
    async fn attempt(&mut self, first: &Presence) {
        let started = Instant::now();
        let Err(error) = self.attend(first).await;
        self.tell(first, FleetNews::Left).await;
        let refusal = match &error {
            QueryError::Refused(refusal) => Some(refusal.kind()),
            QueryError::Password => Some(ServerError::WrongPassword),
            _ => None,
        };
        if refusal.is_some_and(ServerError::is_forbidden) && !mem::replace(&mut self.warned, true) {
            info!(
                "the master does not let this proxy subscribe to {PROXIES}, so PUBLISH waits a \
                 second longer after a failover: {error}"
            );
        }
        let lasting = refusal.is_some_and(|refusal| !refusal.is_transient());
        let pause = if lasting {
            RETRY_REFUSED
        } else {
            RECONNECT_INTERVAL
        };
        drop(timeout_at(started + pause, self.access.changed()).await);
    }

    async fn attend(&mut self, first: &Presence) -> Result<Infallible, QueryError> {
        let access = self.access.borrow_and_update().clone();
        let mut connection = Connection::open(&access, &first.master).await?;
        // One command, so that nobody counts this proxy without seeing that it is moving.
        let join = &["SUBSCRIBE", PROXIES, MOVING][..2 + usize::from(first.moving)];
        connection.send(&[join]).await?;
        connection.receive().await??;
        self.tell(first, FleetNews::Joined).await;
        let (mut shown, mut pinged) = ([false, first.moving], false);
        loop {
            let now = self.wanted.borrow_and_update().clone();
            let now = now.filter(|now| now.generation == first.generation);
            let states = now.map_or(shown, |now| [now.holding, now.moving]);
            for ((channel, on), shown) in [HOLDING, MOVING].into_iter().zip(states).zip(&mut shown)
            {
                if mem::replace(shown, on) != on {
                    let verb = if on { "SUBSCRIBE" } else { "UNSUBSCRIBE" };
                    connection.send(&[&[verb, channel]]).await?;
                }
            }
            let received = tokio::select! {
                received = connection.receive() => received,
                changed = self.wanted.changed() => match changed {
                    Ok(()) => continue,
                    Err(_) => future::pending().await,
                },
            };
            match received {
                Ok(reply) => {
                    pinged = false;
                    let message = reply.ok().and_then(published);
                    if let Some(notice) = message.and_then(|(_, text)| Notice::parse(&text)) {
                        self.tell(first, FleetNews::Notice(notice)).await;
                    }
                }
                Err(QueryError::Timeout) if !mem::replace(&mut pinged, true) => {
                    connection.send(&[&["PING"]]).await?
                }
                Err(error) => return Err(error),
            }
        }
    }

    async fn tell(&self, presence: &Presence, news: FleetNews) {
        let generation = presence.generation;
        // The receiver goes away only together with this task.
        drop(self.inputs.send(Input::Fleet { generation, news }).await);
    }
}
