//! One sentinel: its view of the master, its timer, and the orders that start and end a failover.

use std::fmt;
use std::time::Duration;

use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Error;
use super::peer::{Answer, Peer};
use crate::address::Address;
use crate::sentinel::query::Access;
use crate::survey::MasterView;

/// Ticks are at most 100 ms apart, and one in ten draws the same `hz` again.
const TICK_SEARCH: Duration = Duration::from_millis(250);

pub struct Sentinel {
    peer: Peer,
    /// The master's name.
    name: String,
    /// Its host, in the spelling of [`crate::survey::Survey::host`].
    host: String,
}

impl Sentinel {
    pub fn new(access: &Access, address: &Address, name: &str, host: String) -> Self {
        Self {
            peer: Peer::new(access, address),
            name: name.to_owned(),
            host,
        }
    }

    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    pub fn address(&self) -> &Address {
        self.peer.address()
    }

    pub fn host(&self) -> &str {
        &self.host
    }

    pub async fn view(&self) -> Result<MasterView, Error> {
        let questions = MasterView::questions(&self.name);
        let answers = self.peer.ask(questions.each_ref().map(Vec::as_slice));
        MasterView::from_replies(&self.name, answers.await?).map_err(|error| self.peer.blame(error))
    }

    /// In TILT it accepts a failover, and does not run it. An ACL may hide that.
    pub async fn is_tilted(&self) -> bool {
        self.info("sentinel", "sentinel_tilt").await == Some(1)
    }

    /// Returns `head_start` before the sentinel's next tick, if that can be told.
    ///
    /// A failover takes one step at each tick, so one that is asked for just before a tick saves a
    /// wait. Each tick draws a new `hz`, and the next comes one period of that later.
    pub async fn approach_tick(&self, head_start: Duration) {
        let search = async {
            let before = self.info("server", "hz").await?;

            loop {
                let asked = Instant::now();
                let hz = self.info("server", "hz").await?;

                if hz != before {
                    let period = Duration::from_secs(1).checked_div(hz)?;
                    return Some(asked + period.saturating_sub(head_start));
                }
                sleep(Duration::from_micros(500)).await;
            }
        };
        if let Ok(Some(moment)) = timeout(TICK_SEARCH, search).await {
            sleep_until(moment).await;
        }
    }

    /// Without an answer, the failover may have begun.
    pub async fn fail_over(&self) -> Result<Answer, Error> {
        let [answer] = self
            .peer
            .ask([&["SENTINEL", "FAILOVER", &self.name]])
            .await?;
        Ok(answer)
    }

    /// Ends its failover. Nothing else does, and left alone it would announce the node that it
    /// selected whenever that says master, even after a restart without data.
    pub async fn withdraw(&self) -> Result<(), Error> {
        // RESET takes a pattern, which must match no other master.
        let mut pattern = self.name.clone();
        for special in ["\\", "*", "?", "["] {
            pattern = pattern.replace(special, &format!("\\{special}"));
        }
        self.peer
            .order_one(&["SENTINEL", "RESET", &pattern])
            .await?;
        Ok(())
    }

    async fn info(&self, section: &str, field: &str) -> Option<u32> {
        self.peer
            .ask_one(&["INFO", section])
            .await
            .ok()?
            .info()
            .parse(field)
    }
}

impl fmt::Display for Sentinel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address().fmt(f)
    }
}
