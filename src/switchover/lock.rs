//! The lock among switchovers: being the only subscriber of a channel, on all the nodes together.
//!
//! It ends with the process. It is taken on the master and kept there to the end, so a switchover
//! that starts after the move still sees it, on what is then a replica.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;

use super::Error;
use super::node::Node;
use super::picture::Picture;
use crate::sentinel::query::{Connection, QueryError};

pub const CHANNEL: &str = "__masterline__:switchover";
/// Two that subscribe at once both step back, and try again after a random time.
const TRIES: usize = 6;
const BACK_OFF_MILLIS: std::ops::Range<u64> = 5..60;

#[derive(Default)]
pub struct Lock {
    /// By the node's run id.
    subscriptions: RefCell<BTreeMap<Option<String>, Connection>>,
}

impl Lock {
    pub async fn check_free(&self, picture: &Picture) -> Result<(), Error> {
        for _ in 0..TRIES {
            if !self.is_contested(picture).await {
                return Ok(());
            }
            back_off().await;
        }
        Err(Error::Locked)
    }

    /// Takes the lock, or makes sure that it is still held.
    pub async fn take(&self, picture: &Picture, master: &Node) -> Result<(), Error> {
        let held = self.subscriptions.take().remove(&master.run_id());
        if let Some(connection) = held
            && let Ok(connection) = subscribe(connection).await
        {
            self.keep(master, connection);
            return Ok(());
        }
        for _ in 0..TRIES {
            if master.subscribers(CHANNEL).await? == 0 {
                self.extend(master).await?;
                let alone = matches!(master.subscribers(CHANNEL).await, Ok(1));
                if alone && !self.is_contested(picture).await {
                    return Ok(());
                }
                self.subscriptions.take();
            }
            back_off().await;
        }
        Err(Error::Locked)
    }

    /// Holds the lock on one more node, so that it outlasts the first.
    pub async fn extend(&self, node: &Node) -> Result<(), Error> {
        let connection = async { subscribe(node.peer().connect().await?).await };
        let connection = connection.await.map_err(|error| node.peer().blame(error))?;
        self.keep(node, connection);
        Ok(())
    }

    fn keep(&self, node: &Node, connection: Connection) {
        let mut subscriptions = self.subscriptions.borrow_mut();
        subscriptions.insert(node.run_id(), connection);
    }

    async fn is_contested(&self, picture: &Picture) -> bool {
        let contested = picture.states().map(|(node, _)| async {
            (node.subscribers(CHANNEL).await).is_ok_and(|count| count > self.own(node))
        });
        join_all(contested).await.contains(&true)
    }

    fn own(&self, node: &Node) -> usize {
        self.subscriptions
            .borrow()
            .contains_key(&node.run_id())
            .into()
    }
}

/// On a connection that has subscribed before, this only shows that it is still open.
async fn subscribe(mut connection: Connection) -> Result<Connection, QueryError> {
    let [answer] = connection.pipeline([&["SUBSCRIBE", CHANNEL]]).await?;
    answer?;
    Ok(connection)
}

async fn back_off() {
    sleep(Duration::from_millis(fastrand::u64(BACK_OFF_MILLIS))).await;
}
