//! Asks every sentinel and node of a route, once and side by side. No command here writes.

mod node;
mod sentinel;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::lookup_host;
use tokio::time::timeout;

use crate::address::Address;
use crate::config::Route;
use crate::net::TlsError;
use crate::sentinel::query::{Access, QueryError};

pub use node::{Node, ReplicationRole};
pub use sentinel::{ListedReplica, MasterView, NoView};

/// Of each kind. A sentinel that lists more is not describing a real deployment.
pub const MAX_PEERS: usize = 128;
const RESOLVE_DEADLINE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Survey {
    /// The configured sentinels and those that they list. One may be here under two addresses.
    pub sentinels: BTreeMap<Address, Result<MasterView, NoView>>,
    /// The master and the replicas of [`Self::latest`].
    pub nodes: BTreeMap<Address, Result<Node, QueryError>>,
    addresses: BTreeMap<String, IpAddr>,
}

impl Survey {
    pub async fn take(route: &Route) -> Result<Self, TlsError> {
        let (sentinels, nodes) = (Access::new(&route.sentinel)?, Access::new(&route.redis)?);
        let mut survey = Self::default();
        survey.ask_sentinels(route, &sentinels, true).await;
        survey.ask_nodes(&nodes).await;
        survey.resolve().await;
        Ok(survey)
    }

    /// Asks no node, and does not try whether the sentinels' events may be heard.
    pub async fn of_sentinels(route: &Route, access: &Access) -> Self {
        let mut survey = Self::default();
        survey.ask_sentinels(route, access, false).await;
        survey.resolve().await;
        survey
    }

    pub fn views(&self) -> impl Iterator<Item = (&Address, &MasterView)> {
        let answers = self.sentinels.iter();
        answers.filter_map(|(address, answer)| Some((address, answer.as_ref().ok()?)))
    }

    /// The view with the highest epoch, and among those the fullest.
    pub fn latest(&self) -> Option<&MasterView> {
        let views = self.views().map(|(_, view)| view);
        views.max_by_key(|view| (view.epoch, view.nodes().count()))
    }

    /// One spelling for a host, whether it was given by name or by number.
    pub fn host(&self, address: &Address) -> String {
        let resolved = self.addresses.get(&address.host);
        resolved.map_or_else(|| address.host.clone(), IpAddr::to_string)
    }

    pub fn is_loopback(&self, address: &Address) -> bool {
        (self.addresses.get(&address.host)).is_some_and(IpAddr::is_loopback)
    }

    async fn ask_sentinels(&mut self, route: &Route, access: &Access, events: bool) {
        let mut name = route.master.clone();
        let mut next: BTreeSet<_> = route.sentinels.iter().cloned().collect();
        while !next.is_empty() {
            let asked = next
                .iter()
                .map(|at| MasterView::ask(access, at, name.as_deref(), events));
            let answers = join_all(asked).await;
            self.sentinels.extend(next.into_iter().zip(answers));
            name = name.or_else(|| Some(self.latest()?.name.clone()));
            let peers = self
                .views()
                .flat_map(|(_, view)| view.peers.iter().flatten());
            let unasked: BTreeSet<_> = peers
                .map(|peer| peer.address.clone())
                .filter(|address| !self.sentinels.contains_key(address))
                .collect();
            let room = MAX_PEERS.saturating_sub(self.sentinels.len());
            next = unasked.into_iter().take(room).collect();
        }
    }

    async fn ask_nodes(&mut self, access: &Access) {
        let nodes = self.latest().into_iter().flat_map(MasterView::nodes);
        let nodes: Vec<_> = nodes.take(MAX_PEERS).cloned().collect();
        let answers = join_all(nodes.iter().map(|at| Node::ask(access, at))).await;
        self.nodes = nodes.into_iter().zip(answers).collect();
    }

    async fn resolve(&mut self) {
        let masters = self.views().map(|(_, view)| &view.master);
        let all = self
            .sentinels
            .keys()
            .chain(self.nodes.keys())
            .chain(masters);
        let hosts: BTreeSet<_> = all.map(|address| address.host.clone()).collect();
        let lookups = hosts.into_iter().map(|host| async move {
            let found = timeout(RESOLVE_DEADLINE, lookup_host((host.clone(), 0))).await;
            let first = found.ok()?.ok()?.map(|at| at.ip().to_canonical()).min()?;
            Some((host, first))
        });
        self.addresses = join_all(lookups).await.into_iter().flatten().collect();
    }
}
