//! One move of the master: from the pause to the moment when the other nodes follow the new one.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{join, join_all, try_join};
use tokio::time::{Instant, sleep, timeout};

use super::node::{Node, State};
use super::pause::Pause;
use super::plan::Plan;
use super::{Context, Error, promotion};

/// The time from the hold to `SENTINEL FAILOVER` is taken as this much, and so many times what the
/// same checks took without a pause. To miss the leader's tick costs 75 ms, so it errs on the long side.
const HEAD_START: Duration = Duration::from_millis(8);
const HEAD_START_REHEARSALS: u32 = 4;
/// How long the nodes get to link to the new master before the proxies are assumed to wait for
/// Sentinel's announcement.
const LINKING: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(1);
/// A paused master still sends its replicas a PING now and then, of this many bytes.
const PING_BYTES: u64 = 14;

/// A failover that has been asked for, on a master whose writes are paused.
pub struct Handover {
    plan: Plan,
    pause: Pause,
    /// The master's last state.
    goal: State,
}

/// A move that Sentinel has yet to announce.
pub struct Moved {
    pub master: Rc<Node>,
    pub paused_at: Instant,
    /// When the last node linked to the new master, which lets the proxies follow.
    pub resumed_at: Option<Instant>,
    /// The pause did not hold.
    pub loss: Option<Error>,
}

impl Handover {
    /// After an error, the master takes writes as before. `last_check` is the last chance of one.
    pub async fn start(
        context: &Context<'_>,
        plan: Plan,
        last_check: impl Fn() -> Result<(), Error>,
    ) -> Result<Self, Error> {
        let console = context.console;
        let rehearsal = Instant::now();
        prepare(context, &plan).await?;
        let head_start = HEAD_START + rehearsal.elapsed() * HEAD_START_REHEARSALS;
        plan.leader().approach_tick(head_start).await;
        last_check()?;
        let pause = Pause::new(&plan);
        let steps = async {
            pause.begin(console, &context.laggards).await?;
            let goal = prepare(context, &plan).await?;
            last_check()?;
            ask_leader(context, &plan).await?;
            Ok(goal)
        };
        match pause.cover(steps).await {
            Ok(goal) => Ok(Self { plan, pause, goal }),
            // That failover will promote a replica, so the pause is left to run out.
            Err(error @ Error::Preempted(_)) => Err(error),
            Err(error) => {
                pause.call_off(console).await;
                Err(error)
            }
        }
    }

    pub fn goal(&self) -> &State {
        &self.goal
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Waits for the promotion, and puts every other node under the promoted one.
    pub async fn complete(self, context: &Context<'_>) -> Result<Moved, Error> {
        let Self { plan, pause, goal } = &self;
        let old = plan.master();
        let master = match pause.cover(promotion::obtain(context, plan, goal)).await {
            Ok(master) => master,
            Err(cause) => {
                pause.call_off(context.console).await;
                return Err(Error::Abandoned(old.address().clone(), cause.into()));
            }
        };
        let mut moved = Moved {
            master: master.clone(),
            paused_at: pause.since(),
            resumed_at: None,
            loss: None,
        };
        if master.is(old) {
            pause.lift().await;
            return Ok(moved);
        }
        context.console.say(format!("{master} is promoted."));
        // Side by side, so that no node waits for another. The rest are seen to afterwards.
        let replicas = plan.candidates().iter().filter(|node| !node.is(&master));
        let replicas = join_all(replicas.map(|node| attach(context, node, &master)));
        let ((demoted, loss), replicas) = join(self.demote(context, &master), replicas).await;
        moved.loss = loss;
        if demoted && !replicas.contains(&false) {
            moved.resumed_at = Some(Instant::now());
        }
        Ok(moved)
    }

    /// Returns whether the old master has linked, and whether it had writes that the new one lacks.
    async fn demote(&self, context: &Context<'_>, master: &Node) -> (bool, Option<Error>) {
        let old = self.plan.master();
        let last = old.state().await;
        let linked = attach(context, old, master).await;
        let diverged = last
            .ok()
            .zip(master.state().await.ok())
            .is_some_and(|(last, new)| {
                let shared = new.progress_in(&self.goal).unwrap_or(0);
                last.progress_in(&self.goal) > Some(shared + PING_BYTES)
            });
        let loss = Error::Diverged(master.address().clone(), old.address().clone());
        // Without a pause, the sentinels' own messages move the offset.
        (linked, (diverged && old.can_pause()).then_some(loss))
    }
}

/// Makes sure that the leader may select any candidate, and that no other sentinel is at work.
/// Two sentinels would each accept a failover.
pub async fn prepare(context: &Context<'_>, plan: &Plan) -> Result<State, Error> {
    let alone = async {
        match context
            .deployment
            .find_rival(plan.sentinels(), plan.epoch())
            .await
        {
            Some(rival) => Err(Error::Preempted(rival)),
            None => Ok(()),
        }
    };
    Ok(try_join(plan.catch_up(), alone).await?.0)
}

/// Succeeds unless it is certain that this failover has not begun.
pub async fn ask_leader(context: &Context<'_>, plan: &Plan) -> Result<(), Error> {
    let leader = plan.leader();
    if let Ok(Err(refusal)) = leader.fail_over().await {
        return Err(match refusal.to_string().split(' ').next() {
            Some("INPROG") => Error::Preempted(leader.address().clone()),
            Some("NOGOODSLAVE") => Error::NoLeader,
            _ => leader.peer().blame(refusal),
        });
    }
    context.console.say(format!(
        "The replicas have every write. Asked {leader} to fail over."
    ));
    Ok(())
}

/// Points `node` at `master`, and returns whether it has linked in time.
async fn attach(context: &Context<'_>, node: &Node, master: &Node) -> bool {
    let linked = async {
        node.follow(master).await?;
        context
            .console
            .say(format!("{node} is a replica of {master}."));
        let stream = master.state().await?;
        while !node.state().await?.replicates(&stream) {
            sleep(POLL).await;
        }
        Ok::<_, Error>(())
    };
    matches!(timeout(LINKING, linked).await, Ok(Ok(())))
}
