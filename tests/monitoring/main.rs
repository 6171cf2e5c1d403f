//! Checks that need Prometheus, Chromium or a network of their own.
//!
//! `.ci/checks/monitoring` installs those and runs this. `cargo test` alone leaves it out.

mod browser;
mod doctor;
mod page;
mod prometheus;

use std::net::TcpListener;

use testkit::{Deployment, Place, Proxy, ProxyBuilder};

const BINARY: &str = env!("CARGO_BIN_EXE_masterline");

fn proxy_for(deployment: &Deployment) -> ProxyBuilder {
    Proxy::builder(BINARY).follow(deployment)
}

/// A host with a routable address, in the namespace that the script makes.
fn host(number: usize) -> Place {
    let address = format!("10.77.0.{number}");
    // Only an address of our own can be bound, so nothing is ever sent to another's.
    let bound = TcpListener::bind((address.as_str(), 0));
    bound.expect("run this through .ci/checks/monitoring");
    Place::new(&address, &[])
}
