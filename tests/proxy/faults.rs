//! Faults of real sentinels and masters under load, with every acknowledged write checked.

mod accounts;
mod durability;
mod leaders;
mod masters;
mod sentinels;

use std::time::Duration;

use serde_json::Value;
use testkit::{Deployment, DeploymentBuilder, Load, Proxy, Report, Server, wait_for, wait_until};

use crate::proxy_for;

/// Longer than any fault lasts, so that each shows as a pause.
const PATIENT: &str = "hold_timeout = '55s'";

/// A deployment, a proxy that has met all its sentinels, and the standard load.
pub struct Drill {
    pub load: Load,
    pub proxy: Proxy,
    pub redis: Deployment,
}

impl Drill {
    pub fn start() -> Self {
        Self::on(calm(), "")
    }

    /// `route` holds further keys for the proxy's route.
    pub fn on(deployment: DeploymentBuilder, route: &str) -> Self {
        let redis = deployment.start();
        redis.hasten();
        let proxy = proxy_for(&redis).route(route).start();
        let sentinels = redis.sentinels().len() as f64;
        proxy.wait_metric("masterline_sentinels_agreeing", sentinels);
        let load = Load::builder(proxy.endpoint())
            .writers(4)
            .readers(2)
            .start();
        Self { load, proxy, redis }
    }

    /// The record with this number, once it is finished.
    pub fn incident(&self, number: usize) -> Value {
        wait_for("the incident's record", || {
            let status = self.proxy.get("/status").json();
            status["routes"][0]["incidents"].get(number - 1).cloned()
        })
    }

    /// Lets the load run for this many more writes.
    pub fn write(&self, writes: usize) {
        let goal = self.load.acknowledged() + writes;
        wait_until("writes to be acknowledged", || {
            self.load.acknowledged() >= goal
        });
    }

    /// Waits for Sentinel to do all that it will, and for every client to be served after that.
    pub fn finish(self) -> Report {
        let master = self.redis.wait_settled();
        self.load.wait_flowing();
        self.load.finish(&mut master.client())
    }
}

/// A deployment in which a slow machine causes no failover.
fn calm() -> DeploymentBuilder {
    Deployment::builder().down_after(Duration::from_secs(5))
}

/// Leaves a replica promotable, and stops it from receiving anything.
fn detach(replica: &Server) {
    let mut client = replica.client();
    assert_eq!(client.run("CONFIG SET masterauth wrong"), "OK");
    assert_eq!(client.run("CLIENT KILL TYPE master"), 1);
}

fn reattach(replica: &Server) {
    assert_eq!(
        replica.client().call(["CONFIG", "SET", "masterauth", ""]),
        "OK"
    );
}

#[track_caller]
fn assert_nothing_lost(report: &Report) {
    report.assert_only_in_doubt();
    assert_eq!(report.lost, 0, "{report}");
}
