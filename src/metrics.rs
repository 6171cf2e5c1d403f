//! What the process knows about itself, for Prometheus, the status page and the probes.
//!
//! Nothing here is computed per request. Discovery publishes a status and workers add their counts
//! now and then; a scrape reads both. Every label comes from a closed set, but for the names of
//! routes and the addresses of nodes, and every counter of a route exists from the route's start.

mod commands;
mod deployment;
mod exposition;
mod histogram;
mod history;
mod meter;
mod resources;
mod route;
mod series;
mod traffic;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use strum::{EnumCount, EnumIter, IntoEnumIterator, IntoStaticStr};
use tokio::sync::watch;

use crate::status::RouteStatus;
use exposition::Exposition;
use route::Route;

pub use meter::{Listener, Meter};
pub use route::{Leg, RouteMetrics, RouteSnapshot};
pub use traffic::Traffic;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The registry. Clones share it.
#[derive(Clone)]
pub struct Metrics {
    process: Arc<Mutex<Process>>,
    exposition: Arc<Mutex<Exposition>>,
}

/// The document that `/status` serves. Times are in seconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub version: String,
    pub started: f64,
    pub now: f64,
    pub readiness: Readiness,
    /// The last reload was refused, so the settings in force are older than the files.
    pub reload_failed: bool,
    pub routes: Vec<RouteSnapshot>,
}

/// The state only moves forward. A failover that took every proxy out of service would be an outage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Readiness {
    /// No route has had a master yet.
    Starting,
    Ready,
    Draining,
}

/// Why the admin port gave up on a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumCount, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum AdminRefusal {
    Connections,
    HeaderSize,
    Timeout,
    Malformed,
}

struct Process {
    started: SystemTime,
    readiness: Readiness,
    routes: Vec<Weak<Route>>,
    reloads_applied: u64,
    reloads_refused: u64,
    reload_failed: bool,
    admin_refusals: [u64; AdminRefusal::COUNT],
}

impl Metrics {
    /// The media type of [`Self::encode`].
    pub const FORMAT: &str = "text/plain; version=0.0.4; charset=utf-8";

    pub fn new() -> Self {
        let process = Process {
            started: SystemTime::now(),
            readiness: Readiness::Starting,
            routes: Vec::new(),
            reloads_applied: 0,
            reloads_refused: 0,
            reload_failed: false,
            admin_refusals: Default::default(),
        };
        Self {
            process: Arc::new(Mutex::new(process)),
            exposition: Arc::default(),
        }
    }

    /// Reports on a route until the result is dropped. Call it inside a runtime.
    pub fn route(&self, status: watch::Receiver<RouteStatus>) -> RouteMetrics {
        let handle = RouteMetrics::start(self.clone(), status);
        let mut process = lock(&self.process);
        process.routes.retain(|route| route.strong_count() > 0);
        process.routes.push(handle.downgrade());
        handle
    }

    pub fn reloaded(&self, applied: bool) {
        let mut process = lock(&self.process);
        process.reloads_applied += u64::from(applied);
        process.reloads_refused += u64::from(!applied);
        process.reload_failed = !applied;
    }

    pub fn start_draining(&self) {
        self.advance(Readiness::Draining);
    }

    pub fn admin_refused(&self, reason: AdminRefusal) {
        lock(&self.process).admin_refusals[reason as usize] += 1;
    }

    pub fn readiness(&self) -> Readiness {
        lock(&self.process).readiness
    }

    pub fn snapshot(&self) -> Snapshot {
        let routes = self.routes().iter().map(|route| route.snapshot()).collect();
        let process = lock(&self.process);
        Snapshot {
            version: VERSION.into(),
            started: timestamp(process.started),
            now: timestamp(SystemTime::now()),
            readiness: process.readiness,
            reload_failed: process.reload_failed,
            routes,
        }
    }

    /// Every series, in Prometheus's text format.
    pub fn encode(&self) -> String {
        let mut out = lock(&self.exposition);
        lock(&self.process).export(&mut out);
        resources::export(&mut out.scope());
        for route in self.routes() {
            route.export(&mut out);
        }
        out.encode()
    }

    fn advance(&self, readiness: Readiness) {
        let mut process = lock(&self.process);
        process.readiness = process.readiness.max(readiness);
    }

    fn routes(&self) -> Vec<Arc<Route>> {
        let process = lock(&self.process);
        process.routes.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Default for Metrics {
    fn default() -> Self {
        Self::new()
    }
}

impl Process {
    fn export(&self, out: &mut Exposition) {
        let mut out = out.scope();
        out.with("version", VERSION)
            .gauge("build_info", "The running version.", true);
        out.gauge(
            "process_start_time_seconds",
            "When the process started.",
            timestamp(self.started),
        );
        out.gauge(
            "ready",
            "1 from the first confirmed master until the drain.",
            self.readiness == Readiness::Ready,
        );
        for (result, count) in [
            ("applied", self.reloads_applied),
            ("refused", self.reloads_refused),
        ] {
            out.with("result", result).counter(
                "reloads_total",
                "Reloads of the settings, secrets and certificates.",
                count,
            );
        }
        out.gauge(
            "last_reload_successful",
            "0 while the last reload stands refused.",
            !self.reload_failed,
        );
        for reason in AdminRefusal::iter() {
            out.with("reason", reason.into()).counter(
                "admin_refusals_total",
                "Admin connections closed for passing a limit or not speaking HTTP.",
                self.admin_refusals[reason as usize],
            );
        }
    }
}

/// Counts stay usable after a panic elsewhere, and are most wanted then.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn timestamp(time: SystemTime) -> f64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_secs_f64()
}
