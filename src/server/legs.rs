//! How one route secures its three legs: clients, Redis and Sentinel.

use std::time::SystemTime;

use super::ServerError;
use crate::config::{self, Identity, Route};
use crate::metrics::Leg;
use crate::net::{self, Acceptor, Dialer};

pub(super) struct Legs {
    pub acceptor: Option<Acceptor>,
    pub redis: Dialer,
    pub sentinel: Dialer,
}

impl Legs {
    pub fn new(route: &Route) -> Result<Self, ServerError> {
        let within = |table| {
            move |cause| ServerError::Tls {
                route: route.name().to_owned(),
                table,
                cause: Box::new(cause),
            }
        };
        let acceptor = route.tls.as_ref().map(Acceptor::new).transpose();
        let dialer = |leg: &config::Leg| Dialer::new(leg.tls.as_ref());
        Ok(Self {
            acceptor: acceptor.map_err(within("route.tls"))?,
            redis: dialer(&route.redis).map_err(within("route.redis.tls"))?,
            sentinel: dialer(&route.sentinel).map_err(within("route.sentinel.tls"))?,
        })
    }

    /// Gives `newer`'s settings to the clones that workers and discovery hold.
    pub fn adopt(&mut self, newer: Self) {
        self.redis.adopt(&newer.redis);
        self.sentinel.adopt(&newer.sentinel);
        match (&self.acceptor, newer.acceptor) {
            (Some(acceptor), Some(newer)) => acceptor.adopt(&newer),
            (_, newer) => self.acceptor = newer,
        }
    }
}

/// When each certificate that the route presents expires.
pub(super) fn expiries(route: &Route) -> Vec<(Leg, SystemTime)> {
    fn own(leg: &config::Leg) -> Option<&Identity> {
        leg.tls.as_ref()?.identity.as_ref()
    }
    [
        (Leg::Client, route.tls.as_ref().map(|tls| &tls.identity)),
        (Leg::Redis, own(&route.redis)),
        (Leg::Sentinel, own(&route.sentinel)),
    ]
    .into_iter()
    .filter_map(|(leg, identity)| Some((leg, net::expiry(&identity?.cert)?)))
    .collect()
}
