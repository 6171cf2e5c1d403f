//! Assembles the proxy on the control thread, keeps it in step with its settings, and stops it.
//!
//! Starting is applying settings to a server that has no routes. Applying first does all that can
//! fail, and only then touches what runs, so bad settings change nothing.

mod legs;
mod reload;
mod route;
mod sockets;

use std::time::Duration;
use std::{io, mem};

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::admin;
use crate::config::{Config, ConfigError, Document, Endpoint, Source};
use crate::metrics::Metrics;
use crate::net::{ListenError, ListenOptions, Listener, TlsError};
use crate::os::{self, Phase};
use crate::worker::Workers;
use legs::Legs;
use reload::Reloader;
use route::{Plan, Running};

/// Long enough for the kernel to finish the handshakes that it has begun with local clients.
const LAST_HANDSHAKES: Duration = Duration::from_millis(2);
/// How long past `drain_timeout` a busy worker may take to report.
const GRACE: Duration = Duration::from_secs(1);

pub struct Launch {
    pub source: Source,
    /// What `source` gave at the start.
    pub document: Document,
    /// Share the addresses with a Masterline that is about to stop.
    pub takeover: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("route {route:?}: [{table}]: {cause}")]
    Tls {
        route: String,
        table: &'static str,
        cause: Box<TlsError>,
    },
    #[error(transparent)]
    Listen(#[from] ListenError),
    #[error("the system refused a resource: {0}")]
    System(#[from] io::Error),
}

struct Server {
    shared: Shared,
    routes: Vec<Running>,
}

/// What all routes use.
struct Shared {
    workers: Workers,
    threads: usize,
    metrics: Metrics,
    drain_timeout: Duration,
    /// Listeners that are closed and still owe replies.
    draining: JoinSet<()>,
}

/// Finds what [`run`] would refuse, short of an address that cannot be bound. Uses no socket.
pub fn check(config: &Config) -> Result<(), ServerError> {
    (config.routes.iter()).try_for_each(|route| Legs::new(route).map(drop))
}

/// Serves until SIGTERM or SIGINT.
pub async fn run(launch: Launch) -> Result<(), ServerError> {
    let mut stop = os::Stop::listen()?;
    let hangups = os::hangups()?;
    os::raise_descriptor_limit();

    let config = launch.document.resolve()?;
    let plans = route::plan(&config, &[], launch.takeover)?;
    let options = ListenOptions {
        takeover: launch.takeover,
        ..ListenOptions::default()
    };
    let admin = Listener::bind(&Endpoint::Tcp(config.admin.clone()), options)?;
    let version = env!("CARGO_PKG_VERSION");
    info!(%version, admin = %admin.endpoint(), threads = config.threads, "starting");
    let mut server = Server::new(&config)?;
    server.commit(&config, plans);
    tokio::spawn(admin::serve(admin, server.shared.metrics.clone())?);
    os::announce(Phase::Ready);

    let reloader = Reloader::new(launch, config);
    tokio::select! {
        () = stop.requested() => {}
        never = reloader.run(&mut server, hangups) => match never {},
    }
    tokio::select! {
        () = server.drain() => {}
        () = stop.requested() => warn!("told to stop again; not waiting for replies"),
    }
    Ok(())
}

impl Server {
    fn new(config: &Config) -> io::Result<Self> {
        Ok(Self {
            shared: Shared {
                workers: Workers::start(config.threads)?,
                threads: config.threads,
                metrics: Metrics::new(),
                drain_timeout: config.drain_timeout,
                draining: JoinSet::new(),
            },
            routes: Vec::new(),
        })
    }

    fn commit(&mut self, config: &Config, plans: Vec<Plan>) {
        self.shared.drain_timeout = config.drain_timeout;
        self.shared.workers.set_routes(config.routes.len());
        while self.shared.draining.try_join_next().is_some() {}
        let mut former: Vec<_> = mem::take(&mut self.routes).into_iter().map(Some).collect();
        for plan in plans {
            let running = plan.continues.and_then(|index| former[index].take());
            self.routes.push(plan.carry_out(running, &mut self.shared));
        }
        for removed in former.into_iter().flatten() {
            info!(route = %removed.name(), "route removed");
            removed.retire(&mut self.shared);
        }
    }

    async fn drain(mut self) {
        info!("stopping");
        os::announce(Phase::Stopping);
        self.shared.metrics.start_draining();
        self.routes.iter().for_each(Running::ignore_newcomers);
        sleep(LAST_HANDSHAKES).await;
        for route in self.routes {
            route.retire(&mut self.shared);
        }
        let deadline = self.shared.drain_timeout + GRACE;
        if timeout(deadline, self.shared.draining.join_all())
            .await
            .is_err()
        {
            warn!("the workers did not finish within drain_timeout");
        }
    }
}
