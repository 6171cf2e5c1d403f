//! One route's share of the registry. Its series last as long as its [`RouteMetrics`].

use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::exposition::Exposition;
use super::history::History;
use super::traffic::{Totals, Traffic};
use super::{Listener, Meter, Metrics, Readiness, deployment, lock, timestamp};
use crate::status::{RouteStatus, State};

/// Dropping it removes the route from the metrics, the page and the probes.
pub struct RouteMetrics {
    route: Arc<Route>,
    observer: JoinHandle<()>,
}

/// One of a route's three kinds of connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Leg {
    Client,
    Redis,
    Sentinel,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RouteSnapshot {
    #[serde(flatten)]
    pub status: RouteStatus,
    /// Over all of the route's listeners.
    pub traffic: Traffic,
}

pub(super) struct Route {
    status: watch::Receiver<RouteStatus>,
    history: Arc<Mutex<History>>,
    /// One for each kind at most, so that a listener that is replaced carries on its series.
    listeners: Mutex<Vec<(Listener, Weak<Mutex<Totals>>)>>,
    certificates: Mutex<Vec<(Leg, SystemTime)>>,
}

impl RouteMetrics {
    /// The listener has series for as long as a copy of its meter exists.
    pub fn meter(&self, listener: Listener) -> Meter {
        let mut existing = self.route.listeners().into_iter();
        let found = existing.find(|(kind, _)| *kind == listener);
        Meter::new(found.map_or_else(|| self.route.add(listener), |(_, totals)| totals))
    }

    /// Replaces the times at which the certificates that Masterline shows expire.
    pub fn set_certificates(&self, certificates: Vec<(Leg, SystemTime)>) {
        *lock(&self.route.certificates) = certificates;
    }

    pub(super) fn start(metrics: Metrics, status: watch::Receiver<RouteStatus>) -> Self {
        let history = Arc::new(Mutex::new(History::new()));
        Self {
            observer: tokio::spawn(observe(metrics, status.clone(), history.clone())),
            route: Arc::new(Route {
                status,
                history,
                listeners: Mutex::default(),
                certificates: Mutex::default(),
            }),
        }
    }

    pub(super) fn downgrade(&self) -> Weak<Route> {
        Arc::downgrade(&self.route)
    }
}

impl Drop for RouteMetrics {
    fn drop(&mut self) {
        self.observer.abort();
    }
}

impl RouteSnapshot {
    /// The value of the route's `route` label.
    pub fn name(&self) -> &str {
        name(&self.status)
    }
}

impl Route {
    pub fn snapshot(&self) -> RouteSnapshot {
        let mut traffic = Traffic::default();
        for (_, totals) in self.listeners() {
            traffic.add(&lock(&totals));
        }
        let mut status = self.status.borrow().clone();
        // Discovery arms the guard, and only the workers know whether writes get past it.
        if status.state == State::Serving && traffic.guard_stuck {
            status.state = State::HoldingWrites;
            status.reason = Some("the replicas do not confirm writes".into());
        }
        RouteSnapshot { status, traffic }
    }

    pub fn export(&self, out: &mut Exposition) {
        let status = self.snapshot().status;
        let mut out = out.scope();
        let mut out = out.with("route", name(&status));
        deployment::export(&status, &mut out);

        // The observer may not have run yet, and `/status` already shows the incident.
        let mut history = lock(&self.history);
        history.catch_up(&status.incidents);
        history.export(&mut out);
        drop(history);

        for (listener, totals) in self.listeners() {
            // Copied, so that no worker waits for a scrape.
            let totals = lock(&totals).clone();
            totals.export(&mut out.with("listener", listener.into()));
        }
        let certificates = lock(&self.certificates);
        for leg in [Leg::Client, Leg::Redis, Leg::Sentinel] {
            let on_leg = certificates.iter().filter(|(other, _)| *other == leg);
            out.with("leg", leg.into()).gauge_if_known(
                "certificate_expiry_timestamp_seconds",
                "When the certificate that Masterline shows on this leg expires.",
                on_leg.map(|(_, expiry)| *expiry).min().map(timestamp),
            );
        }
    }

    fn listeners(&self) -> Vec<(Listener, Arc<Mutex<Totals>>)> {
        let listeners = lock(&self.listeners);
        let live = |(kind, totals): &(Listener, Weak<_>)| Some((*kind, totals.upgrade()?));
        listeners.iter().filter_map(live).collect()
    }

    fn add(&self, listener: Listener) -> Arc<Mutex<Totals>> {
        let totals = Arc::default();
        let mut listeners = lock(&self.listeners);
        listeners.retain(|(kind, _)| *kind != listener);
        listeners.push((listener, Arc::downgrade(&totals)));
        totals
    }
}

fn name(status: &RouteStatus) -> &str {
    status.name.as_deref().unwrap_or("default")
}

/// Counts incidents before newer ones push them out of the status, whether or not anyone scrapes.
async fn observe(
    metrics: Metrics,
    mut status: watch::Receiver<RouteStatus>,
    history: Arc<Mutex<History>>,
) {
    status.mark_changed();
    while status.changed().await.is_ok() {
        let status = status.borrow_and_update();
        lock(&history).catch_up(&status.incidents);
        // One route is enough: another's outage must not keep this one out of service.
        if status.master.is_some() {
            metrics.advance(Readiness::Ready);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::{Incident, Kind, Verdict};

    #[tokio::test]
    async fn incidents_count_once_even_if_they_leave_the_status_unscraped() {
        let (metrics, status) = (Metrics::new(), watch::Sender::new(RouteStatus::default()));
        let _route = metrics.route(status.subscribe());
        for number in 1..=100 {
            status.send_modify(|status| {
                status.incidents = (number.max(2) - 1..=number).map(failover).collect()
            });
            tokio::task::yield_now().await;
        }
        for text in [metrics.encode(), metrics.encode()] {
            for sample in [
                r#"_failovers_total{route="default",kind="planned"} 100"#,
                r#"_failover_duration_seconds_bucket{route="default",kind="planned",le="0.75"} 0"#,
                r#"_failover_duration_seconds_bucket{route="default",kind="planned",le="1"} 100"#,
                r#"_loss_bound_bytes_total{route="default"} 700"#,
            ] {
                assert!(text.contains(&format!("{sample}\n")), "no {sample}");
            }
            assert!(!text.contains("last_failover_phase"), "none was observed");
        }
    }

    fn failover(number: u64) -> Incident {
        Incident {
            number,
            kind: Kind::Planned,
            started: 0.0,
            duration_seconds: 1.0,
            from: "a:1".into(),
            to: "b:1".into(),
            epoch: number,
            phases: Vec::new(),
            events: Vec::new(),
            cost: None,
            verdict: Some(Verdict::AtMost { bytes: 7 }),
        }
    }
}
