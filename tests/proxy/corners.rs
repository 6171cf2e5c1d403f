//! Rare orders of events, each of which could break a promise.

mod expiry;
mod full_socket;
mod guard;
mod kills;
mod logins;
mod overlaps;
mod probes;
mod promotion;
mod pushes;
mod scripts;
mod stalls;

use testkit::{Deployment, DeploymentBuilder, PATIENCE};

/// A master that no stall gets replaced.
pub fn lone_master() -> DeploymentBuilder {
    steady().replicas(0).sentinels(1)
}

pub fn steady() -> DeploymentBuilder {
    Deployment::builder().down_after(PATIENCE)
}
