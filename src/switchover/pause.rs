//! Stops the writes on a master: first in the proxies, then in Redis itself.
//!
//! Both stops end by themselves, so a command that dies leaves no deployment stuck.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::node::Node;
use super::plan::Plan;
use super::{Console, Error};
use crate::fleet::{self, Notice};

/// Covers an attempt up to `SENTINEL FAILOVER`, after which Sentinel's events keep the proxies
/// holding. It cannot be renewed, since the pause blocks PUBLISH.
const HOLD: Duration = Duration::from_secs(1);
/// How long the proxies get to finish what they have in flight.
const DRAIN: Duration = Duration::from_millis(100);
const POLL: Duration = Duration::from_micros(500);
/// The bounds of one `CLIENT PAUSE`, which is otherwise half of down-after.
const SHORTEST_TERM: Duration = Duration::from_millis(500);
const LONGEST_TERM: Duration = Duration::from_secs(2);

pub struct Pause {
    master: Rc<Node>,
    term: Duration,
    since: Instant,
}

/// Counts the attempts that were called off because a proxy did not hold in time.
///
/// That proxy's writes would be caught by the pause, and be in doubt should the master die then.
/// They would not be lost, so a proxy that never holds cannot prevent a switchover.
#[derive(Default)]
pub struct Laggards(Cell<u32>);

impl Laggards {
    const EXCUSES: u32 = 2;

    fn excuse(&self) -> bool {
        self.0.replace(self.0.get().saturating_add(1)) < Self::EXCUSES
    }
}

impl Pause {
    pub fn new(plan: &Plan) -> Self {
        Self {
            master: plan.master().clone(),
            term: (plan.down_after() / 2).clamp(SHORTEST_TERM, LONGEST_TERM),
            since: Instant::now(),
        }
    }

    pub fn since(&self) -> Instant {
        self.since
    }

    /// After an error too, the pause has to be called off.
    pub async fn begin(&self, console: &Console, laggards: &Laggards) -> Result<(), Error> {
        let told = self.notify(Notice::Hold(HOLD)).await?;
        let deadline = Instant::now() + DRAIN;
        let (mut holding, mut overdue) = (0, false);
        // The last count is taken after the deadline, in case it is this process that was slow.
        while holding < told && !overdue {
            sleep(POLL).await;
            overdue = Instant::now() >= deadline;
            holding = self.master.subscribers(fleet::HOLDING).await?;
        }
        console.say(format!("Proxies holding writes: {holding} of {told}."));
        if holding < told && laggards.excuse() {
            return Err(Error::SlowProxy);
        }
        self.renew().await?;
        console.say(match self.master.can_pause() {
            true => format!("Paused writes on {}.", self.master),
            false => {
                "Redis 6.0 cannot pause writes. Those that bypass the proxies may be lost.".into()
            }
        });
        Ok(())
    }

    /// Keeps the pause up for as long as `work` takes.
    pub async fn cover<T>(&self, work: impl Future<Output = T>) -> T {
        let renewals = async {
            loop {
                sleep(self.term / 8).await;
                let _ = self.renew().await;
            }
        };
        tokio::select! {
            outcome = work => outcome,
            never = renewals => never,
        }
    }

    /// Ends the pause in Redis, and leaves the proxies holding.
    pub async fn lift(&self) {
        let _ = self.master.peer().order([&["CLIENT", "UNPAUSE"]]).await;
    }

    pub async fn call_off(&self, console: &Console) {
        let release = ["PUBLISH", fleet::PROXIES, &Notice::Release.to_string()];
        let _ = self
            .master
            .peer()
            .order([&["CLIENT", "UNPAUSE"], &release])
            .await;
        let millis = self.since.elapsed().as_millis();
        console.say(format!(
            "Called the attempt off, and let writes go on after {millis} ms."
        ));
    }

    async fn renew(&self) -> Result<(), Error> {
        if self.master.can_pause() {
            let pause = [
                "CLIENT",
                "PAUSE",
                &self.term.as_millis().to_string(),
                "WRITE",
            ];
            self.master.peer().ask_one(&pause).await?;
        }
        Ok(())
    }

    /// Returns how many proxies heard it.
    async fn notify(&self, notice: Notice) -> Result<usize, Error> {
        let publish = ["PUBLISH", fleet::PROXIES, &notice.to_string()];
        let reply = self.master.peer().ask_one(&publish).await?;
        Ok(reply
            .text()
            .and_then(|count| count.parse().ok())
            .unwrap_or(0))
    }
}
