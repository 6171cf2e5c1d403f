//! Steers Sentinel's choice with `replica-priority`, and puts every value back.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;

use super::node::Node;
use super::picture::{Opinion, Picture};
use super::plan::Plan;
use super::{Console, Error};

const SETTING: &str = "replica-priority";
/// The lowest number wins, and zero means never.
const BEST: u32 = 1;
/// A leader reads a replica's INFO again as its failover begins, if what it has is a second old.
const REREAD_AFTER: Duration = Duration::from_millis(1100);

#[derive(Default)]
pub struct Priorities {
    target: RefCell<Option<Rc<Node>>>,
    changes: RefCell<Vec<Change>>,
    /// Since when the temporary values are back after [`Self::suspend`].
    resumed: Cell<Option<Instant>>,
}

#[derive(Clone)]
struct Change {
    node: Rc<Node>,
    original: u32,
    temporary: u32,
}

impl Priorities {
    /// Makes `target` the best candidate. Succeeds once every sentinel that may come to lead has
    /// read that, since each selects from what it last read.
    pub async fn favour(
        &self,
        target: &Rc<Node>,
        plan: &Plan,
        picture: &Picture,
        console: &Console,
    ) -> Result<(), Error> {
        self.target.replace(Some(target.clone()));
        let priority = |node: &Node| picture.state(node).ok()?.priority();
        let own = priority(target).ok_or_else(|| Error::Unlinked(target.address().clone()))?;
        let rivals = plan.candidates().iter().filter(|node| !node.is(target));
        let rivals: Vec<_> = rivals
            .filter_map(|node| {
                Some((
                    node,
                    priority(node).filter(|other| (BEST..=own).contains(other))?,
                ))
            })
            .collect();
        if !rivals.is_empty() && own != BEST {
            self.change(target, own, BEST, console).await?;
        }
        for (rival, _) in rivals.iter().filter(|(_, priority)| *priority == BEST) {
            self.change(rival, BEST, BEST + 1, console).await?;
        }
        match rivals.is_empty() {
            true => check_favoured(target, picture),
            false => Err(Error::Unfavoured(target.address().clone())),
        }
    }

    /// Puts the originals back in memory. Done between the selection and the promotion, this keeps
    /// the temporary values out of the file that Sentinel has the node write.
    pub async fn suspend(&self) {
        self.resumed.set(None);
        self.set_all(|change| change.original).await;
    }

    /// Undoes [`Self::suspend`] for another leader. Fails while that may go by the originals.
    pub async fn resume(&self, picture: &Picture) -> Result<(), Error> {
        let target = self.target.borrow().clone();
        let Some(target) = target.filter(|target| picture.state(target).is_ok()) else {
            return Ok(());
        };
        if self.resumed.get().is_none() {
            self.set_all(|change| change.temporary).await;
            self.resumed.set(Some(Instant::now()));
        }
        let reread = self
            .resumed
            .get()
            .is_some_and(|at| at.elapsed() >= REREAD_AFTER);
        match reread {
            true => Ok(()),
            false => check_favoured(&target, picture),
        }
    }

    /// Puts the originals back, in memory and in the files.
    pub async fn restore(&self, console: &Console) -> Result<(), Error> {
        let changes = self.changes.take();
        let restored = changes
            .iter()
            .map(|Change { node, original, .. }| async move {
                let set = ["CONFIG", "SET", SETTING, &original.to_string()];
                // Where the rewrite fails, Sentinel's has failed too.
                match node.peer().order([&set, &["CONFIG", "REWRITE"]]).await {
                    Ok([Ok(_), _]) => {
                        console.say(format!("Restored {SETTING} {original} on {node}."));
                        Ok(())
                    }
                    _ => {
                        let error = Error::PriorityLeft(node.address().clone(), *original);
                        console.say(format!("Warning: {error}."));
                        Err(error)
                    }
                }
            });
        join_all(restored).await.into_iter().collect()
    }

    async fn change(
        &self,
        node: &Rc<Node>,
        original: u32,
        temporary: u32,
        console: &Console,
    ) -> Result<(), Error> {
        if !self
            .changes
            .borrow()
            .iter()
            .any(|change| change.node.is(node))
        {
            console.say(format!(
                "Changing {SETTING} on {node} from {original} to {temporary}, for now."
            ));
            self.changes.borrow_mut().push(Change {
                node: node.clone(),
                original,
                temporary,
            });
        }
        set(node, temporary).await
    }

    async fn set_all(&self, value: impl Fn(&Change) -> u32) {
        let changes = self.changes.borrow().clone();
        join_all(
            changes
                .iter()
                .map(|change| set(&change.node, value(change))),
        )
        .await;
    }
}

async fn set(node: &Node, priority: u32) -> Result<(), Error> {
    let command = ["CONFIG", "SET", SETTING, &priority.to_string()];
    node.peer().ask_one(&command).await.map(drop)
}

fn check_favoured(target: &Node, picture: &Picture) -> Result<(), Error> {
    let mut leaders = picture
        .opinions()
        .iter()
        .filter(|opinion| opinion.can_lead());
    match leaders.all(|opinion| favours(opinion, target, picture)) {
        true => Ok(()),
        false => Err(Error::Unfavoured(target.address().clone())),
    }
}

/// Whether this sentinel would select `target`, whatever the offsets.
fn favours(opinion: &Opinion, target: &Node, picture: &Picture) -> bool {
    let is_target = |address| picture.spells(address, target);
    let mut own = opinion
        .eligible()
        .filter(|replica| replica.examined && is_target(&replica.address));
    own.any(|own| {
        let mut others = opinion
            .eligible()
            .filter(|replica| !is_target(&replica.address));
        others.all(|other| other.priority > own.priority)
    })
}
