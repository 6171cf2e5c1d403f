//! From the promotion until the sentinels agree, through the loss of the leader or the new master.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::handover::{Handover, Moved};
use super::node::{Node, State};
use super::picture::Picture;
use super::plan::Plan;
use super::{Context, Error};
use crate::fleet;

const PATIENCE: Duration = Duration::from_secs(60);
/// A lost leader's announcement may still be on its way for this long.
const LEADERLESS: Duration = Duration::from_millis(300);
/// Once the sentinels agree, how long to wait for replicas, subscribers and the leader's last steps.
const LINGER: Duration = Duration::from_secs(10);
const POLL: Duration = Duration::from_millis(25);

/// Returns the master that the sentinels agree on, and the longest pause of the writes.
pub async fn finish(
    context: &Context<'_>,
    handover: Handover,
) -> Result<(Rc<Node>, Duration), Error> {
    let plan = handover.plan();
    let mut settling = Settling {
        context,
        epoch: plan.epoch(),
        goal: handover.goal().clone(),
        master: plan.master().clone(),
        run_id: None,
        demoted: Vec::new(),
        paused_at: None,
        longest_pause: Duration::ZERO,
        led_at: Instant::now(),
        agreed_at: None,
        failure: None,
    };
    settling.complete(handover).await?;
    let deadline = Instant::now() + PATIENCE;
    while !settling.step().await? {
        if Instant::now() >= deadline {
            return Err(Error::Unsettled(settling.master.address().clone()));
        }
        sleep(POLL).await;
    }
    settling.conclude().await
}

struct Settling<'a> {
    context: &'a Context<'a>,
    /// The config epoch before the latest handover, and the state in which that paused the master.
    epoch: u64,
    goal: State,
    /// The node that takes writes, and its run id when it began to.
    master: Rc<Node>,
    run_id: Option<String>,
    /// The nodes that were masters before it.
    demoted: Vec<Rc<Node>>,
    /// Since when writes have been paused, if they still are.
    paused_at: Option<Instant>,
    longest_pause: Duration,
    /// When a sentinel was last seen to work towards this master.
    led_at: Instant,
    agreed_at: Option<Instant>,
    /// To report once the deployment is in order.
    failure: Option<Error>,
}

impl Settling<'_> {
    /// Looks once, and does what is due. Returns whether all is done.
    async fn step(&mut self) -> Result<bool, Error> {
        let picture = self.context.deployment.look().await;
        let Ok(named) = picture.named() else {
            return Ok(false);
        };
        let announced = named.is(&self.master);
        let newer = picture.latest()?.epoch > self.epoch;
        if !announced && newer && picture.state(named).is_ok_and(State::is_master) {
            self.failure = Some(Error::Overtaken(named.address().clone()));
            self.adopt(named.clone()).await;
            return Ok(false);
        }
        if self.is_lost(&picture) {
            return self.replace(&picture).await.map(|()| false);
        }
        let Some(state) = picture
            .state(&self.master)
            .ok()
            .filter(|state| state.is_master())
        else {
            return Ok(false);
        };
        self.gather(&picture).await;
        if announced || picture.leaders().next().is_some() {
            self.led_at = Instant::now();
        } else if self.led_at.elapsed() >= LEADERLESS {
            self.lead_again(&picture).await;
        }
        if !announced || picture.dissent(&self.master).is_some() {
            return Ok(false);
        }
        self.resume(Instant::now());
        let agreed_at = *self.agreed_at.get_or_insert_with(|| {
            (self.context.console)
                .say(format!("The sentinels name {} as the master.", self.master));
            Instant::now()
        });
        Ok(self
            .is_calm(&picture, state, agreed_at.elapsed() >= LINGER)
            .await)
    }

    async fn complete(&mut self, handover: Handover) -> Result<(), Error> {
        self.epoch = handover.plan().epoch();
        self.goal = handover.goal().clone();
        let Moved {
            master,
            paused_at,
            resumed_at,
            loss,
        } = handover.complete(self.context).await?;
        self.paused_at.get_or_insert(paused_at);
        if let Some(resumed_at) = resumed_at {
            self.resume(resumed_at);
        }
        self.failure = self.failure.take().or(loss);
        self.adopt(master).await;
        Ok(())
    }

    async fn adopt(&mut self, master: Rc<Node>) {
        self.run_id = master.run_id();
        self.demoted
            .push(std::mem::replace(&mut self.master, master));
        self.agreed_at = None;
        // The lock on the old master remains in any case.
        let _ = tokio::time::timeout(LEADERLESS, self.context.lock.extend(&self.master)).await;
        self.led_at = Instant::now();
    }

    fn resume(&mut self, at: Instant) {
        if let Some(since) = self.paused_at.take() {
            self.longest_pause = self.longest_pause.max(at - since);
        }
    }

    /// A master that only stalls may have writes that no replica has, so it gets its down-after.
    fn is_lost(&self, picture: &Picture) -> bool {
        let Err(error) = picture.state(&self.master) else {
            return self.master.run_id() != self.run_id;
        };
        let is_master = |address| picture.spells(address, &self.master);
        // One for each sentinel that knows the node.
        let verdicts: Vec<_> = (picture.opinions().iter())
            .filter_map(|opinion| {
                let view = opinion.view();
                let listed = opinion
                    .replicas()
                    .find(|replica| is_master(&replica.address));
                let named = is_master(&view.master).then_some(view.master_down);
                listed.map(|replica| replica.down).or(named)
            })
            .collect();
        error.is_death() || (verdicts.contains(&true) && !verdicts.contains(&false))
    }

    /// The new master is lost, and the others are its replicas. Before the announcement, Sentinel
    /// would wait for `failover-timeout`, so the survivor with the most data is promoted here.
    async fn replace(&mut self, picture: &Picture) -> Result<(), Error> {
        let (console, lost) = (self.context.console, &self.master);
        self.paused_at.get_or_insert_with(Instant::now);
        // After the announcement too: should the others go back to the old master, the leader
        // would not notice, and would name the lost node for good.
        if let Some(leader) = picture
            .leaders()
            .find(|leader| picture.selects(leader, lost))
        {
            let leader = leader.sentinel();
            if leader.withdraw().await.is_ok() {
                console.say(format!(
                    "Setback: {lost} is lost. Reset {leader}, to end its failover."
                ));
            }
            // The next look shows whether it was announced at the last moment.
            return Ok(());
        }
        let mut named = picture
            .opinions()
            .iter()
            .map(|opinion| &opinion.view().master);
        if named.any(|address| picture.spells(address, lost)) {
            return Err(Error::Died(lost.address().clone()));
        }
        if picture.leaders().next().is_some() {
            return Ok(());
        }
        let named = picture.named()?;
        let survivors = picture.states().filter(|(node, state)| {
            let allowed = node.is(named) || state.priority() != Some(0);
            allowed && !node.is(&self.master) && state.contains(&self.goal)
        });
        let best = survivors.max_by_key(|(node, state)| (state.offset(), node.is(named)));
        let (best, _) = best.ok_or_else(|| Error::Died(self.master.address().clone()))?;
        if best.promote().await.is_ok() {
            console.say(format!("Promoted {best}, which has the most data."));
            self.adopt(best.clone()).await;
        }
        Ok(())
    }

    /// Points at the master every node that replicates from elsewhere, or from nobody.
    async fn gather(&self, picture: &Picture) {
        let selected = |node| {
            picture
                .leaders()
                .any(|leader| picture.selects(leader, node))
        };
        let strays = picture.states().filter(|(node, state)| {
            let follows = state
                .upstream()
                .is_some_and(|at| picture.spells(&at, &self.master));
            !follows && !node.is(&self.master) && !selected(node)
        });
        join_all(strays.map(|(node, _)| node.follow(&self.master))).await;
    }

    /// No sentinel is going to announce the master. Another failover will, but it may select any
    /// replica, so it takes a whole handover. A failure is tried again at the next step.
    async fn lead_again(&mut self, picture: &Picture) {
        let again = async {
            let plan = Plan::new(picture, &self.master)?;
            (self.context.console).wait_for(&Error::Unsettled(self.master.address().clone()));
            Handover::start(self.context, plan, || Ok(())).await
        };
        if let Ok(handover) = again.await {
            let _ = self.complete(handover).await;
        }
    }

    /// Whether another switchover could begin. When `overdue`, says what is amiss and gives in.
    async fn is_calm(&self, picture: &Picture, master: &State, overdue: bool) -> bool {
        let mut others = picture.states().filter(|(node, _)| !node.is(&self.master));
        let unlinked = others.find(|(_, state)| !state.replicates(master));
        let amiss = (picture.agreed_master().err())
            .or(picture.check_quorum().err())
            .or(unlinked.map(|(node, _)| Error::Unlinked(node.address().clone())));
        if let Some(amiss) = amiss.as_ref().filter(|_| overdue) {
            self.context.console.say(format!("Warning: {amiss}."));
        }
        // Until a proxy has moved its subscribers, they hear their messages through the old master.
        overdue
            || (amiss.is_none() && matches!(self.master.subscribers(fleet::MOVING).await, Ok(0)))
    }

    async fn conclude(self) -> Result<(Rc<Node>, Duration), Error> {
        for node in self.demoted.iter().filter(|node| !node.is(&self.master)) {
            if node.kill_clients().await.is_ok() {
                self.context
                    .console
                    .say(format!("Disconnected the clients of {node}."));
            }
        }
        self.failure
            .map_or(Ok((self.master, self.longest_pause)), Err)
    }
}
