//! Rare orders of events, each of which could break a promise.

mod guard;
mod logins;
mod probes;
mod promotion;
mod pushes;
mod scripts;
mod stalls;

use testkit::{Deployment, DeploymentBuilder, PATIENCE};

/// A master that no stall gets replaced.
fn lone_master() -> DeploymentBuilder {
    steady().replicas(0).sentinels(1)
}

fn steady() -> DeploymentBuilder {
    Deployment::builder().down_after(PATIENCE)
}
