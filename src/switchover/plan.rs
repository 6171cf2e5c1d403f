//! Who takes part in one attempt: the master, the leader, and the replicas that it may select.

use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, timeout_at};

use super::Error;
use super::node::{Node, State};
use super::picture::{Opinion, Picture};
use super::sentinel::Sentinel;
use crate::survey::ListedReplica;

/// How long the replicas get to reach an offset. It bounds a pause that is called off.
const CATCH_UP: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(1);

pub struct Plan {
    /// The node that takes writes. After a lost leader, the sentinels may still name another.
    master: Rc<Node>,
    leader: Rc<Sentinel>,
    candidates: Vec<Rc<Node>>,
    /// Those that answered.
    sentinels: Vec<Rc<Sentinel>>,
    epoch: u64,
    down_after: Duration,
}

impl Plan {
    /// The leader is the fit sentinel with the lowest id, on another host than the master if
    /// there is one. Since the rule is fixed, two commands would meet at the same sentinel.
    pub fn new(picture: &Picture, master: &Rc<Node>) -> Result<Self, Error> {
        let state = picture.state(master)?;
        let fit = picture
            .opinions()
            .iter()
            .filter(|opinion| opinion.can_lead());
        let Some(leader) = fit.min_by_key(|opinion| opinion.is_beside_master()) else {
            let mut others = picture.nodes().filter(|node| !node.is(master));
            let hopeful = others.any(|node| match picture.state(node) {
                Ok(state) => state.priority() != Some(0),
                Err(error) => !error.is_death(),
            });
            return Err(match hopeful {
                true => Error::NoLeader,
                false => Error::NoReplica(master.address().clone()),
            });
        };
        let candidates: Vec<_> = (picture.nodes())
            .filter(|node| !node.is(master) && may_select(leader, node, picture, state))
            .cloned()
            .collect();
        let mut errors = candidates
            .iter()
            .filter_map(|node| picture.state(node).err());
        if let Some(denial) = errors.find(Error::is_denial) {
            return Err(denial);
        }
        let views = || picture.opinions().iter().map(Opinion::view);
        Ok(Self {
            master: master.clone(),
            leader: leader.sentinel().clone(),
            candidates,
            sentinels: (picture.opinions().iter())
                .map(|opinion| opinion.sentinel().clone())
                .collect(),
            epoch: picture.latest()?.epoch,
            down_after: views()
                .map(|view| view.down_after)
                .min()
                .unwrap_or_default(),
        })
    }

    pub fn master(&self) -> &Rc<Node> {
        &self.master
    }

    pub fn leader(&self) -> &Rc<Sentinel> {
        &self.leader
    }

    pub fn candidates(&self) -> &[Rc<Node>] {
        &self.candidates
    }

    pub fn sentinels(&self) -> &[Rc<Sentinel>] {
        &self.sentinels
    }

    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn down_after(&self) -> Duration {
        self.down_after
    }

    /// The candidate that the user has named, in whatever spelling.
    pub fn target(&self, picture: &Picture, to: &Node) -> Result<Rc<Node>, Error> {
        let at = || to.address().clone();
        let known = picture.nodes().find(|node| node.is(to));
        if let Some(known) = known
            && picture.state(known)?.priority() == Some(0)
        {
            return Err(Error::Barred(at()));
        }
        match self.candidates.iter().find(|node| node.is(to)) {
            Some(target) => Ok(target.clone()),
            // A node that has never answered may yet turn out to be the one.
            None if known.is_some()
                || self.candidates.iter().any(|node| node.run_id().is_none()) =>
            {
                Err(Error::Unlinked(at()))
            }
            None => Err(Error::Stranger(at())),
        }
    }

    /// Waits briefly until every candidate has what the master has now, and returns that state.
    pub async fn catch_up(&self) -> Result<State, Error> {
        let goal = self.master.state().await?;
        if !goal.is_master() {
            return Err(Error::Overtaken(
                goal.upstream().unwrap_or(self.master.address().clone()),
            ));
        }
        let deadline = Instant::now() + CATCH_UP;
        let waits = self.candidates.iter().map(|node| async {
            let reached = timeout_at(deadline, reach(node, &goal)).await;
            reached.unwrap_or_else(|_| Err(Error::Behind(node.address().clone())))
        });
        try_join_all(waits).await?;
        Ok(goal)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let candidates: Vec<_> = self.candidates.iter().map(ToString::to_string).collect();
        write!(
            f,
            "The master is {}. Sentinel may select {}.",
            self.master,
            candidates.join(" or ")
        )
    }
}

/// The leader selects from what it last read, or from what it reads as the failover begins.
fn may_select(leader: &Opinion, node: &Node, picture: &Picture, master: &State) -> bool {
    let is_node = |replica: &ListedReplica| replica.address == *node.address();
    let fit = |state: &State| state.replicates(master) && state.priority() != Some(0);
    let down = leader
        .replicas()
        .any(|replica| replica.down && is_node(replica));
    leader.eligible().any(is_node) || (!down && picture.state(node).is_ok_and(fit))
}

async fn reach(node: &Node, goal: &State) -> Result<(), Error> {
    loop {
        match node.state().await {
            Ok(state) if state.replicates(goal) && state.contains(goal) => return Ok(()),
            Ok(state) if state.replicates(goal) => sleep(POLL).await,
            Err(Error::Silent(at)) => return Err(Error::Behind(at)),
            _ => return Err(Error::Unlinked(node.address().clone())),
        }
    }
}
