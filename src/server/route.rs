//! One route at work, and the two steps that bring it to new settings.
//!
//! A listener keeps its clients while its route, its address and its use of TLS stay the same.

use std::mem;
use std::sync::Arc;

use tracing::{info, warn};

use super::legs::{self, Legs};
use super::{ServerError, Shared, sockets};
use crate::config::{Config, Endpoint, Route};
use crate::metrics::{self, RouteMetrics};
use crate::net::{ListenOptions, Listener};
use crate::policy::Policy;
use crate::sentinel::{self, Follower};
use crate::worker::{Service, ServiceHandle};

pub(super) struct Running {
    settings: Route,
    legs: Legs,
    follower: Arc<Follower>,
    metrics: RouteMetrics,
    doors: Vec<Door>,
}

/// All that a route needs and that could have failed.
pub(super) struct Plan {
    /// The position of the running route that this one continues.
    pub continues: Option<usize>,
    settings: Route,
    legs: Legs,
    openings: Vec<Opening>,
}

/// What planning needs to know of a running route, in a form that another thread can take.
pub(super) struct Holdings {
    master: Option<String>,
    /// The name that Sentinel gave.
    learned: Option<String>,
    doors: Vec<(Purpose, Arc<Listener>)>,
}

/// A listener that the workers serve.
struct Door {
    purpose: Purpose,
    /// A copy of the workers' socket.
    listener: Arc<Listener>,
    handle: ServiceHandle,
    /// Discovery goes on until the last client is answered.
    follower: Arc<Follower>,
}

struct Opening {
    purpose: Purpose,
    policy: Policy,
    listener: Listener,
    for_workers: Listener,
}

/// What a listener cannot change under its clients.
#[derive(Clone, PartialEq)]
struct Purpose {
    endpoint: Endpoint,
    read_only: bool,
    tls: bool,
}

/// One plan for each route of `config`. Dropping them undoes everything.
///
/// This blocks: it resolves names, and may read the system's roots.
pub(super) fn plan(
    config: &Config,
    running: &[Holdings],
    takeover: bool,
) -> Result<Vec<Plan>, ServerError> {
    let plan = |route: &Route| {
        let legs = Legs::new(route)?;
        let continues = running.iter().position(|former| former.continues_as(route));
        let options = ListenOptions {
            takeover,
            socket_mode: route.socket_mode,
        };
        let mut openings = Vec::new();
        for (purpose, policy) in purposes(route) {
            if continues.is_some_and(|index| running[index].serves(&purpose)) {
                continue;
            }
            let held = running.iter().flat_map(|route| &route.doors);
            let listener = sockets::obtain(&purpose.endpoint, held.map(|(_, it)| &**it), options)?;
            openings.push(Opening {
                purpose,
                policy,
                for_workers: listener.try_clone()?,
                listener,
            });
        }
        Ok(Plan {
            continues,
            settings: route.clone(),
            legs,
            openings,
        })
    };
    config.routes.iter().map(plan).collect()
}

impl Plan {
    pub fn carry_out(self, former: Option<Running>, shared: &mut Shared) -> Running {
        let mut route = match former {
            Some(mut route) if route.settings != self.settings => {
                route.change(self.settings, self.legs, shared);
                route
            }
            Some(unchanged) => unchanged,
            None => Running::start(self.settings, self.legs, shared),
        };
        for opening in self.openings {
            route.open(opening, shared);
        }
        for door in &route.doors {
            if let Err(error) = door.listener.set_socket_mode(route.settings.socket_mode) {
                warn!(listen = %door.listener.endpoint(), %error, "cannot set socket_mode");
            }
        }
        route
            .metrics
            .set_certificates(legs::expiries(&route.settings));
        route
    }
}

impl Holdings {
    /// Spelling out the name that was learned from Sentinel does not make another route.
    fn continues_as(&self, route: &Route) -> bool {
        self.master == route.master || (route.master.is_some() && self.learned == route.master)
    }

    fn serves(&self, purpose: &Purpose) -> bool {
        self.doors.iter().any(|(served, _)| served == purpose)
    }
}

impl Running {
    pub fn holdings(&self) -> Holdings {
        let share = |door: &Door| (door.purpose.clone(), Arc::clone(&door.listener));
        Holdings {
            master: self.settings.master.clone(),
            learned: self.follower.status().borrow().name.clone(),
            doors: self.doors.iter().map(share).collect(),
        }
    }

    pub fn name(&self) -> &str {
        self.settings.name()
    }

    pub fn ignore_newcomers(&self) {
        for Door { listener, .. } in &self.doors {
            if let Err(error) = listener.ignore_newcomers() {
                warn!(listen = %listener.endpoint(), %error, "late connections may be reset");
            }
        }
    }

    pub fn retire(self, shared: &mut Shared) {
        self.doors.into_iter().for_each(|door| door.close(shared));
    }

    fn start(settings: Route, legs: Legs, shared: &Shared) -> Self {
        let (redis, sentinel) = (legs.redis.clone(), legs.sentinel.clone());
        let follower = sentinel::follow(&settings, redis, sentinel, shared.threads);
        Self {
            metrics: shared.metrics.route(follower.status()),
            settings,
            legs,
            follower: Arc::new(follower),
            doors: Vec::new(),
        }
    }

    fn change(&mut self, settings: Route, legs: Legs, shared: &mut Shared) {
        self.legs.adopt(legs);
        self.follower.reload(&settings);
        for door in mem::take(&mut self.doors) {
            match purposes(&settings).find(|(purpose, _)| *purpose == door.purpose) {
                Some((_, policy)) => {
                    door.handle.update(policy);
                    self.doors.push(door);
                }
                None => door.close(shared),
            }
        }
        self.settings = settings;
    }

    fn open(&mut self, opening: Opening, shared: &Shared) {
        let Purpose { read_only, tls, .. } = opening.purpose;
        let listen = opening.listener.endpoint();
        info!(route = %self.name(), %listen, read_only, tls, "listening");
        let handle = shared.workers.serve(Service {
            name: self.name().to_owned(),
            listener: opening.for_workers,
            acceptor: self.legs.acceptor.clone(),
            dialer: self.legs.redis.clone(),
            policy: opening.policy,
            feed: self.follower.feed(),
            meter: self.metrics.meter(match read_only {
                true => metrics::Listener::ReadOnly,
                false => metrics::Listener::Master,
            }),
        });
        self.doors.push(Door {
            purpose: opening.purpose,
            listener: Arc::new(opening.listener),
            handle,
            follower: Arc::clone(&self.follower),
        });
    }
}

impl Door {
    /// Lets go of our copy first, so that the socket closes the moment that the workers' does.
    fn close(self, shared: &mut Shared) {
        drop(self.listener);
        let (drain, follower) = (self.handle.drain(shared.drain_timeout), self.follower);
        shared.draining.spawn(async move {
            drain.await;
            drop(follower);
        });
    }
}

fn purposes(route: &Route) -> impl Iterator<Item = (Purpose, Policy)> {
    route.listeners().map(|(endpoint, mut policy)| {
        policy.limits = policy.limits.within(crate::os::memory());
        let purpose = Purpose {
            endpoint: endpoint.clone(),
            read_only: policy.read_only,
            tls: route.tls.is_some(),
        };
        (purpose, policy)
    })
}
