//! The sentinels and nodes of one master, with a connection to each.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use futures_util::future::{join, join_all};

use super::Error;
use super::node::{Node, State};
use super::picture::{Opinion, Picture, States};
use super::sentinel::Sentinel;
use crate::address::Address;
use crate::config::Route;
use crate::sentinel::query::Access;
use crate::survey::{MAX_PEERS, NoView, Survey};

pub struct Deployment {
    /// In the order in which they are asked to lead.
    sentinels: Vec<Rc<Sentinel>>,
    /// Every spelling of a node that has been heard of.
    nodes: RefCell<BTreeMap<Address, Rc<Node>>>,
    redis: Access,
    survey: Survey,
}

impl Deployment {
    pub async fn find(route: &Route, redis: Access) -> Result<Self, Error> {
        let access = Access::new(&route.sentinel)?;
        let survey = Survey::of_sentinels(route, &access).await;
        let Some(latest) = survey.latest() else {
            return Err(why_unheard(survey));
        };
        let peers = survey
            .views()
            .flat_map(|(_, view)| view.peers.iter().flatten());
        let announced: BTreeMap<_, _> = peers.map(|peer| (&peer.address, &peer.run_id)).collect();
        // One address for each process. An announced one is best, since a seed may be a balancer.
        let mut by_id = BTreeMap::new();
        for (address, answer) in &survey.sentinels {
            let own = answer.as_ref().ok().and_then(|view| view.id.as_ref());
            let id = own.or(announced.get(address).copied()).cloned();
            let id = id.unwrap_or_else(|| format!("{}:{}", survey.host(address), address.port));
            let rank = (answer.is_ok(), announced.contains_key(address));
            let best = by_id.entry(id).or_insert((rank, address));
            *best = (*best).max((rank, address));
        }
        let sentinels = (by_id.into_values())
            .map(|(_, at)| Rc::new(Sentinel::new(&access, at, &latest.name, survey.host(at))))
            .collect();
        Ok(Self {
            sentinels,
            nodes: RefCell::default(),
            redis,
            survey,
        })
    }

    /// Asks every sentinel and node. One that is silent delays only the first look.
    pub async fn look(&self) -> Picture {
        let opinions = join_all(self.sentinels.iter().map(|sentinel| async {
            let (view, tilted) = join(sentinel.view(), sentinel.is_tilted()).await;
            let view = view?;
            let beside_master = sentinel.host() == self.survey.host(&view.master);
            Ok(Opinion::new(sentinel.clone(), view, tilted, beside_master))
        }));
        let answers: Vec<Result<_, Error>> = opinions.await;
        let mut errors = answers.iter().filter_map(|answer| answer.as_ref().err());
        let denial = errors.find(|error| error.is_denial()).cloned();
        let opinions: Vec<_> = answers.into_iter().flatten().collect();
        let mut heard: BTreeSet<_> = self.nodes.borrow().keys().cloned().collect();
        heard.extend(
            opinions
                .iter()
                .flat_map(|opinion| opinion.view().nodes())
                .cloned(),
        );
        let mut states = self.ask(heard).await;
        let masters = opinions
            .iter()
            .filter_map(|opinion| states.get(&opinion.view().master));
        let unlisted = (masters.filter_map(|(_, state)| state.as_ref().ok()))
            .flat_map(State::replicas)
            .filter(|address| !states.contains_key(address))
            .collect();
        states.extend(self.ask(unlisted).await);
        Picture::new(opinions, denial, states)
    }

    /// A sentinel among those that answer that is running a failover, or has ended one after `epoch`.
    pub async fn find_rival(&self, among: &[Rc<Sentinel>], epoch: u64) -> Option<Address> {
        let views = join_all(among.iter().map(|sentinel| sentinel.view())).await;
        let mut views = among.iter().zip(views);
        let rival = views.find(|(_, view)| {
            view.as_ref()
                .is_ok_and(|view| view.failover.is_some() || view.epoch > epoch)
        });
        rival.map(|(sentinel, _)| sentinel.address().clone())
    }

    /// `None` beyond the number of nodes that a real deployment has.
    pub fn node(&self, address: &Address) -> Option<Rc<Node>> {
        let mut nodes = self.nodes.borrow_mut();
        if nodes.len() < MAX_PEERS && !nodes.contains_key(address) {
            nodes.insert(address.clone(), Rc::new(Node::new(&self.redis, address)));
        }
        nodes.get(address).cloned()
    }

    async fn ask(&self, addresses: BTreeSet<Address>) -> States {
        let nodes = addresses.iter().filter_map(|address| self.node(address));
        let states = join_all(nodes.map(|node| async {
            let state = node.state().await;
            (node.address().clone(), (node, state))
        }));
        states.await.into_iter().collect()
    }
}

/// The most telling of the sentinels' failures.
fn why_unheard(survey: Survey) -> Error {
    let errors = survey.sentinels.into_iter().filter_map(|(at, answer)| {
        Some(match answer.err()? {
            NoView::Query(error) => Error::query(&at, error),
            NoView::Name(Some(names)) if !names.is_empty() => Error::Name(at, names),
            NoView::Name(_) => Error::Unmonitored(at),
        })
    });
    errors
        .min_by_key(Error::is_absence)
        .unwrap_or(Error::NoSentinel)
}
