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
        for _ in 0..TRIES {
            if master.subscribers(CHANNEL).await? == 0 {
                self.extend(master).await?;
            }
            let alone = self.own(master) == 1 && master.subscribers(CHANNEL).await? == 1;
            if alone && !self.is_contested(picture).await {
                return Ok(());
            }
            self.subscriptions.borrow_mut().clear();
            back_off().await;
        }
        Err(Error::Locked)
    }

    /// Holds the lock on one more node, so that it outlasts the first.
    pub async fn extend(&self, node: &Node) -> Result<(), Error> {
        let subscribe = async {
            let mut connection = node.peer().connect().await?;
            let [answer] = connection.pipeline([&["SUBSCRIBE", CHANNEL]]).await?;
            answer?;
            Ok::<_, QueryError>(connection)
        };
        let connection = subscribe.await.map_err(|error| node.peer().blame(error))?;
        self.subscriptions
            .borrow_mut()
            .insert(node.run_id(), connection);
        Ok(())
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

async fn back_off() {
    sleep(Duration::from_millis(fastrand::u64(BACK_OFF_MILLIS))).await;
}
