//! Drives one route's discovery: the only writer of its topology.
//!
//! The code here moves bytes and reads the clock. Every decision is [`crate::discovery`]'s.

mod codec;
mod driver;
mod failure;
mod peer_connection;
mod poll;
mod presence;
mod probe;
pub mod query;
mod subscription;

use std::time::Instant;

use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::config::Route;
use crate::discovery::{Discovery, Settings};
use crate::feed::Feed;
use crate::net::Dialer;
use crate::status::RouteStatus;
use driver::Driver;
use query::Access;

/// One route's running discovery. Dropping it stops that, and leaves the last topology in place.
#[derive(Debug)]
pub struct Follower {
    feed: Feed,
    status: watch::Receiver<RouteStatus>,
    settings: watch::Sender<Settings>,
    redis: watch::Sender<Access>,
    sentinel: watch::Sender<Access>,
    task: JoinHandle<()>,
}

/// Starts on the current runtime. `workers` is how many workers serve the route.
pub fn follow(route: &Route, redis: Dialer, sentinel: Dialer, workers: usize) -> Follower {
    let now = Instant::now();
    let discovery = Discovery::new(route.into(), workers, now);
    let (publisher, feed) = Feed::new(discovery.topology());
    let (shown, status) = watch::channel(discovery.status(now));
    let settings = watch::Sender::new(route.into());
    let redis = watch::Sender::new(Access {
        dialer: redis,
        credentials: route.redis.credentials.clone(),
    });
    let sentinel = watch::Sender::new(Access {
        dialer: sentinel,
        credentials: route.sentinel.credentials.clone(),
    });
    let driver = Driver {
        discovery,
        publisher,
        status: shown,
        status_due: now,
        settings: settings.subscribe(),
        redis: redis.subscribe(),
        sentinel: sentinel.subscribe(),
    };
    Follower {
        feed,
        status,
        settings,
        redis,
        sentinel,
        task: tokio::spawn(driver.run()),
    }
}

impl Follower {
    pub fn feed(&self) -> Feed {
        self.feed.clone()
    }

    pub fn status(&self) -> watch::Receiver<RouteStatus> {
        self.status.clone()
    }

    /// Applies new settings for the same master, and keeps the topology.
    ///
    /// Query connections are opened again, so that a wrong credential or certificate shows now and
    /// not in the next failover.
    pub fn reload(&self, route: &Route) {
        for (access, leg) in [
            (&self.redis, &route.redis),
            (&self.sentinel, &route.sentinel),
        ] {
            access.send_modify(|access| access.credentials.clone_from(&leg.credentials));
        }
        self.settings.send_replace(route.into());
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.task.abort();
    }
}
