//! Sees a failover through to a promoted node that has every write, while the master is paused.
//!
//! A leader that is lost is replaced. One whose selection is lost, or may lack writes, is first
//! made to drop its failover. At any time, at most one leader is at work on the command's behalf.

use std::rc::Rc;
use std::time::Duration;

use futures_util::future::{join, select_all};
use tokio::time::{Instant, sleep, timeout};

use super::handover::{ask_leader, prepare};
use super::node::{Node, State};
use super::picture::Picture;
use super::plan::Plan;
use super::sentinel::Sentinel;
use super::{Context, Error};
use crate::survey::MasterView;

/// A promotion takes three ticks of at most 100 ms. This leaves room for a stall.
const ONE_LEADER: Duration = Duration::from_secs(3);
/// For all leaders together. It outlasts the 5 s for which they may select a node that hangs.
const ALL_LEADERS: Duration = Duration::from_secs(8);
const NODE_POLL: Duration = Duration::from_millis(1);
const LEADER_POLL: Duration = Duration::from_millis(10);
/// The values of `failover-state` before a replica is selected.
const UNDECIDED: [&str; 2] = ["wait_start", "select_slave"];

/// Returns the promoted node. That is the paused master itself if the leader selects it, which it
/// can while the sentinels name another. After an error, no failover is under way.
pub async fn obtain(context: &Context<'_>, first: &Plan, goal: &State) -> Result<Rc<Node>, Error> {
    let deadline = Instant::now() + ALL_LEADERS;
    let mut next = None;
    loop {
        let plan = next.as_ref().unwrap_or(first);
        let leader = plan.leader();
        let setback = match timeout(ONE_LEADER, follow(context, plan, goal)).await {
            Ok(Ok(node)) => return Ok(node),
            Ok(Err(setback)) => setback,
            Err(_) => Error::Overdue(leader.address().clone()),
        };
        context.console.say(format!("Setback: {setback}."));
        if !matches!(setback, Error::Dropped(_)) {
            // A leader that hangs finds this order when it wakes.
            if let Ok(Ok(())) = timeout(LEADER_POLL * 20, leader.withdraw()).await {
                context
                    .console
                    .say(format!("Reset {leader}, to end its failover."));
            }
        }
        next = loop {
            let picture = context.deployment.look().await;
            if let Some(node) = promoted_anyway(&picture, first, goal) {
                return Ok(node);
            }
            // The sentinels may have begun a failover of their own, which the pause makes safe.
            let busy = picture.leaders().next().is_some();
            if Instant::now() >= deadline + if busy { ALL_LEADERS } else { Duration::ZERO } {
                return Err(setback);
            }
            if !busy {
                match recruit(context, &picture, first.master()).await {
                    Ok(plan) => break Some(plan),
                    Err(Error::NoReplica(_)) => return Err(setback),
                    // Nothing is left to pause, and Sentinel replaces a dead master by itself.
                    Err(error) if error.is_death() => return Err(error),
                    Err(_) => {}
                }
            }
            sleep(LEADER_POLL).await;
        };
    }
}

/// Follows one leader's failover up to the promotion.
async fn follow(context: &Context<'_>, plan: &Plan, goal: &State) -> Result<Rc<Node>, Error> {
    let leader = plan.leader();
    let view = watch(leader, |view| {
        !(view.failover.as_deref()).is_some_and(|state| UNDECIDED.contains(&state))
    });
    let selected = selection(context, plan, &view.await?)?;
    if let [node] = selected.as_slice() {
        context.console.say(format!("{leader} selected {node}."));
        if node.is(plan.master()) {
            return Ok(node.clone());
        }
    }
    let promotions = select_all(selected.iter().map(|node| Box::pin(promotion(node, goal))));
    let lost = join(context.priorities.suspend(), watch(leader, |_| false));
    tokio::select! {
        (promoted, ..) = promotions => promoted,
        ((), Err(setback)) = lost => Err(setback),
    }
}

/// Polls a leader until `enough` holds. Fails if it dies, or runs no failover.
async fn watch(
    leader: &Sentinel,
    enough: impl Fn(&MasterView) -> bool,
) -> Result<MasterView, Error> {
    loop {
        match leader.view().await? {
            view if view.failover.is_none() => {
                return Err(Error::Dropped(leader.address().clone()));
            }
            view if enough(&view) => return Ok(view),
            _ => sleep(LEADER_POLL).await,
        }
    }
}

/// The node that the leader has selected, in its spelling. If it lists none as selected, then all
/// the candidates that it does not list. Never empty.
fn selection(
    context: &Context<'_>,
    plan: &Plan,
    view: &MasterView,
) -> Result<Vec<Rc<Node>>, Error> {
    let listed = || view.replicas.iter().flatten();
    let Some(selected) = listed().find(|replica| replica.selected) else {
        let is_hidden =
            |node: &&Rc<Node>| listed().all(|replica| replica.address != *node.address());
        let hidden: Vec<_> = plan
            .candidates()
            .iter()
            .filter(is_hidden)
            .cloned()
            .collect();
        return match hidden.is_empty() {
            true => Err(Error::Overdue(plan.leader().address().clone())),
            false => Ok(hidden),
        };
    };
    let mut complete = plan.candidates().iter().chain([plan.master()]);
    match context.deployment.node(&selected.address) {
        Some(node) if complete.any(|other| other.is(&node)) => Ok(vec![node]),
        _ => Err(Error::Incomplete(selected.address.clone())),
    }
}

async fn promotion(node: &Rc<Node>, goal: &State) -> Result<Rc<Node>, Error> {
    loop {
        match node.state().await {
            Ok(state) if !state.contains(goal) => {
                return Err(Error::Incomplete(node.address().clone()));
            }
            Ok(state) if state.is_master() => return Ok(node.clone()),
            Err(error) if error.is_death() => return Err(error),
            _ => sleep(NODE_POLL).await,
        }
    }
}

/// A node that the sentinels have announced since, or that a lost leader has promoted.
fn promoted_anyway(picture: &Picture, plan: &Plan, goal: &State) -> Option<Rc<Node>> {
    if picture.latest().ok()?.epoch > plan.epoch() {
        let named = picture.named().ok()?;
        // A leader that is reset at the last moment keeps the old address under the new epoch.
        let stale = |state: &State| !state.is_master() || named.is(plan.master());
        if !picture.state(named).is_ok_and(stale) {
            return Some(named.clone());
        }
    }
    let unopposed = |node| {
        picture
            .leaders()
            .all(|leader| picture.selects(leader, node))
    };
    let mut promoted = picture.states().filter(|(node, state)| {
        !node.is(plan.master()) && state.is_master() && state.contains(goal) && unopposed(node)
    });
    promoted.next().map(|(node, _)| node.clone())
}

/// Has another sentinel begin a failover.
async fn recruit(
    context: &Context<'_>,
    picture: &Picture,
    master: &Rc<Node>,
) -> Result<Plan, Error> {
    let plan = Plan::new(picture, master)?;
    context.priorities.resume(picture).await?;
    prepare(context, &plan).await?;
    ask_leader(context, &plan).await?;
    Ok(plan)
}
