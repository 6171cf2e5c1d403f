//! `masterline switchover`: moves the master to a replica, with a short pause and no lost write.
//!
//! Sentinel still selects, promotes and announces. The command stops writes around the promotion,
//! and puts the other nodes under the new master at once, which lets the proxies follow early.
//!
//! Up to `SENTINEL FAILOVER`, every setback undoes what was done, and the command tries again or
//! fails. That part is here. From then on it can only go forward: see [`promotion`] and [`settle`].

mod console;
mod deployment;
mod error;
mod handover;
mod lock;
mod node;
mod pause;
mod peer;
mod picture;
mod plan;
mod priorities;
mod promotion;
mod rights;
mod sentinel;
mod settle;

use std::rc::Rc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::address::Address;
use crate::config::Route;
use crate::sentinel::query::Access;
pub use console::Console;
use deployment::Deployment;
pub use error::Error;
use handover::Handover;
use lock::Lock;
use node::Node;
use pause::Laggards;
use picture::Picture;
use plan::Plan;
use priorities::Priorities;

/// How long the command waits for the deployment to be ready. Sentinel alone may take 10 s to
/// read a priority.
const PATIENCE: Duration = Duration::from_secs(30);
const DRY_RUN_PATIENCE: Duration = Duration::from_secs(3);
const RETRY: Duration = Duration::from_millis(50);

pub struct Request {
    pub to: Option<Address>,
    pub from: Option<Address>,
    pub dry_run: bool,
}

pub async fn run(route: &Route, request: &Request, console: &Console) -> Result<(), Error> {
    let redis = Access::new(&route.redis)?;
    let named = |address: &Option<Address>| Some(Node::new(&redis, address.as_ref()?));
    let (from, to) = (named(&request.from), named(&request.to));
    // A stop hook on a replica must not depend on the sentinels.
    if let Some(from) = &from
        && let Some(reason) = why_not_master(from).await?
    {
        console.say(format!("Nothing to do: {reason}."));
        return Ok(());
    }
    let context = Context {
        deployment: Deployment::find(route, redis).await?,
        console,
        lock: Lock::default(),
        laggards: Laggards::default(),
        priorities: Priorities::default(),
    };
    let mut switchover = Switchover {
        context: &context,
        from,
        to,
        dry_run: request.dry_run,
        origin: None,
    };
    let outcome = switchover.persist().await;
    let restored = context.priorities.restore(console).await;
    console.say(outcome?);
    restored
}

/// What every step works with.
struct Context<'a> {
    deployment: Deployment,
    console: &'a Console,
    lock: Lock,
    laggards: Laggards,
    priorities: Priorities,
}

struct Switchover<'a> {
    context: &'a Context<'a>,
    from: Option<Node>,
    to: Option<Node>,
    dry_run: bool,
    /// The run id of the master to move away from, once the checks have passed.
    origin: Option<String>,
}

impl Switchover<'_> {
    /// Tries until it succeeds or waiting cannot help. Returns the last line to print.
    async fn persist(&mut self) -> Result<String, Error> {
        let console = self.context.console;
        let patience = if self.dry_run {
            DRY_RUN_PATIENCE
        } else {
            PATIENCE
        };
        let deadline = Instant::now() + patience;
        loop {
            console.check_interrupt()?;
            let obstacle = match self.attempt().await {
                // The other may well move the master away, which is all that a stop hook asks.
                Err(rival @ (Error::Locked | Error::Preempted(_))) if self.from.is_some() => rival,
                Err(error) if error.may_pass() => error,
                outcome => return outcome,
            };
            if Instant::now() >= deadline {
                return Err(Error::GaveUp(patience, obstacle.into()));
            }
            console.wait_for(&obstacle);
            sleep(RETRY).await;
        }
    }

    async fn attempt(&mut self) -> Result<String, Error> {
        let context = self.context;
        if let Some(from) = &self.from
            && let Some(reason) = why_not_master(from).await?
        {
            return Ok(format!("Nothing to do: {reason}."));
        }
        let picture = context.deployment.look().await;
        rights::check(&picture).await?;
        context.lock.check_free(&picture).await?;
        let master = picture.agreed_master()?;
        if let Some(to) = &self.to {
            to.state().await?;
        }
        if let Some(reason) = self.why_needless(&master) {
            return Ok(format!("Nothing to do: {reason}."));
        }
        picture.check_quorum()?;
        let plan = Plan::new(&picture, &master)?;
        let target = self.to.as_ref().map(|to| plan.target(&picture, to));
        let target = target.transpose()?;
        master.check_read_only().await?;
        if !self.dry_run {
            context.lock.take(&picture, &master).await?;
        }
        self.pin(&plan)?;
        if self.dry_run {
            plan.catch_up().await?;
            let to = target.map_or("the replica that Sentinel selects".into(), |to| {
                to.to_string()
            });
            return Ok(format!(
                "A switchover would move the master to {to}. Nothing was changed."
            ));
        }
        self.switch(&picture, plan, target).await
    }

    async fn switch(
        &self,
        picture: &Picture,
        plan: Plan,
        target: Option<Rc<Node>>,
    ) -> Result<String, Error> {
        let context = self.context;
        if let Some(target) = &target {
            context
                .priorities
                .favour(target, &plan, picture, context.console)
                .await?;
        }
        let old = plan.master().clone();
        let handover = Handover::start(context, plan, || context.console.check_interrupt()).await?;
        let (new, pause) = settle::finish(context, handover).await?;
        if new.is(&old) {
            return Err(Error::Returned(old.address().clone()));
        }
        match target {
            Some(target) if !new.is(&target) => Err(Error::Elsewhere {
                master: new.address().clone(),
                target: target.address().clone(),
            }),
            _ => Ok(format!("Writes paused for {} ms.", pause.as_millis())),
        }
    }

    fn why_needless(&self, master: &Node) -> Option<String> {
        match (&self.from, &self.to) {
            (Some(from), _) if !from.is(master) => {
                Some(format!("the master is {master}, not {from}"))
            }
            (_, Some(to)) if to.is(master) => Some(format!("{to} is the master already")),
            _ => None,
        }
    }

    /// A failover that comes first has moved the master, and a second move was not asked for.
    fn pin(&mut self, plan: &Plan) -> Result<(), Error> {
        let master = plan.master();
        if self.origin.is_none() {
            self.origin = master.run_id();
            self.context.console.say(plan);
        }
        match self.origin == master.run_id() {
            true => Ok(()),
            false => Err(Error::Overtaken(master.address().clone())),
        }
    }
}

/// A node that refuses the login or the handshake may well be the master, so that is an error.
async fn why_not_master(node: &Node) -> Result<Option<String>, Error> {
    match node.state_patiently().await {
        Ok(state) if state.is_master() => Ok(None),
        Ok(_) => Ok(Some(format!("{node} is a replica"))),
        Err(error) if error.is_absence() => Ok(Some(error.to_string())),
        Err(error) => Err(error),
    }
}
