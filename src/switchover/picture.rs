//! What the sentinels and nodes said at one moment.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use super::Error;
use super::node::{Node, State};
use super::sentinel::Sentinel;
use crate::address::Address;
use crate::survey::{ListedReplica, MasterView};

/// Sentinel passes over a replica that has not answered for this long,
const SILENCE_LIMIT: Duration = Duration::from_secs(5);
/// or that has been without its master for this many times down-after.
const UNLINKED_LIMIT: u32 = 10;

pub struct Picture {
    /// Of the sentinels that answered.
    opinions: Vec<Opinion>,
    /// From a sentinel that refused the user.
    denial: Option<Error>,
    states: States,
}

/// Each node's answer, under each of its spellings.
pub type States = BTreeMap<Address, (Rc<Node>, Result<State, Error>)>;

/// What one sentinel said.
pub struct Opinion {
    sentinel: Rc<Sentinel>,
    view: MasterView,
    tilted: bool,
    beside_master: bool,
}

impl Picture {
    pub fn new(opinions: Vec<Opinion>, denial: Option<Error>, states: States) -> Self {
        Self {
            opinions,
            denial,
            states,
        }
    }

    /// A sentinel that refuses the user could be running a failover unseen.
    pub fn check_logins(&self) -> Result<(), Error> {
        self.denial.clone().map_or(Ok(()), Err)
    }

    pub fn opinions(&self) -> &[Opinion] {
        &self.opinions
    }

    /// The view with the highest epoch.
    pub fn latest(&self) -> Result<&MasterView, Error> {
        let views = self.opinions.iter().map(Opinion::view);
        views.max_by_key(|view| view.epoch).ok_or(Error::NoSentinel)
    }

    /// The sentinels that are running a failover.
    pub fn leaders(&self) -> impl Iterator<Item = &Opinion> {
        self.opinions
            .iter()
            .filter(|opinion| opinion.view.failover.is_some())
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Rc<Node>> {
        self.states.values().map(|(node, _)| node)
    }

    /// The nodes that answered.
    pub fn states(&self) -> impl Iterator<Item = (&Rc<Node>, &State)> {
        (self.states.values()).filter_map(|(node, state)| Some((node, state.as_ref().ok()?)))
    }

    pub fn node(&self, address: &Address) -> Option<&Rc<Node>> {
        self.states.get(address).map(|(node, _)| node)
    }

    pub fn state(&self, node: &Node) -> Result<&State, Error> {
        match self.states.get(node.address()) {
            Some((_, state)) => state.as_ref().map_err(Error::clone),
            None => Err(Error::Silent(node.address().clone())),
        }
    }

    /// Whether `address` is a spelling of `node`.
    pub fn spells(&self, address: &Address, node: &Node) -> bool {
        self.node(address).is_some_and(|other| other.is(node))
    }

    /// Whether the failover of this sentinel has selected `node`.
    pub fn selects(&self, leader: &Opinion, node: &Node) -> bool {
        (leader.replicas()).any(|replica| replica.selected && self.spells(&replica.address, node))
    }

    /// The node that the highest epoch names.
    pub fn named(&self) -> Result<&Rc<Node>, Error> {
        let address = &self.latest()?.master;
        self.node(address)
            .ok_or_else(|| Error::Silent(address.clone()))
    }

    /// The master, if no failover runs, every sentinel names it, and it says so too.
    pub fn agreed_master(&self) -> Result<Rc<Node>, Error> {
        if let Some(leader) = self.leaders().next() {
            return Err(Error::FailingOver(leader.sentinel.address().clone()));
        }
        let master = self.named()?;
        let at = || master.address().clone();
        if let Some(other) = self.dissent(master) {
            return Err(Error::Disagreement(at(), other.clone()));
        }
        match self.state(master)? {
            state if state.is_handing_over() => Err(Error::HandingOver(at())),
            state if state.is_master() => Ok(master.clone()),
            _ => Err(Error::NotMaster(at())),
        }
    }

    /// Another node than `master` that a sentinel names.
    pub fn dissent(&self, master: &Node) -> Option<&Address> {
        let mut named = self.opinions.iter().map(|opinion| &opinion.view.master);
        named.find(|address| !self.spells(address, master))
    }

    pub fn check_quorum(&self) -> Result<(), Error> {
        let needs = self
            .opinions
            .iter()
            .map(|opinion| opinion.view.votes_needed());
        match (self.opinions.len(), needs.max().unwrap_or(1)) {
            (answering, needed) if answering < needed => Err(Error::NoQuorum { answering, needed }),
            _ => Ok(()),
        }
    }
}

impl Opinion {
    pub fn new(
        sentinel: Rc<Sentinel>,
        view: MasterView,
        tilted: bool,
        beside_master: bool,
    ) -> Self {
        Self {
            sentinel,
            view,
            tilted,
            beside_master,
        }
    }

    pub fn sentinel(&self) -> &Rc<Sentinel> {
        &self.sentinel
    }

    pub fn view(&self) -> &MasterView {
        &self.view
    }

    /// Whether it may go down together with the master.
    pub fn is_beside_master(&self) -> bool {
        self.beside_master
    }

    pub fn can_lead(&self) -> bool {
        !self.tilted && self.eligible().any(|replica| replica.examined)
    }

    pub fn replicas(&self) -> impl Iterator<Item = &ListedReplica> {
        self.view.replicas.iter().flatten()
    }

    /// The replicas among which it would select now.
    pub fn eligible(&self) -> impl Iterator<Item = &ListedReplica> {
        self.replicas().filter(|replica| {
            replica.up
                && replica.priority != 0
                && replica.silent_for <= SILENCE_LIMIT
                && replica.unlinked_for <= self.view.down_after.saturating_mul(UNLINKED_LIMIT)
        })
    }
}
