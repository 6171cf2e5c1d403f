//! Starts real Redis, Sentinel and Masterline processes for tests, benchmarks and the demo.
//!
//! Everything blocks, and panics with a reason where a test could not go on. The `try_` methods
//! return the error instead. A process ends when its handle is dropped, and prints the end of its
//! log if the thread is panicking.
//!
//! ```text
//! let redis = Deployment::start();            // a master, two replicas, three sentinels
//! let proxy = Proxy::builder(BINARY).follow(&redis).start();
//! assert_eq!(proxy.client().call(["SET", "k", "v"]), "OK");
//!
//! let load = Load::builder(proxy.endpoint()).start();
//! let master = redis.failover(1);             // led by the second sentinel
//! redis.wait_settled();                       // the old master is demoted, about 11 s later
//! load.finish(&mut master.client()).assert_flawless();
//! ```

mod client;
mod crowd;
mod deployment;
mod endpoint;
mod http;
mod janitor;
mod load;
mod monitor;
mod port;
mod process;
mod proxy;
mod server;
mod switchover;
mod tls;
mod usage;
mod value;
mod wait;

pub use client::{Client, encode};
pub use crowd::{Crowd, CrowdCost, Gathering, PhaseCost};
pub use deployment::{Deployment, DeploymentBuilder, Place};
pub use endpoint::Endpoint;
pub use http::{Response, http_get};
pub use janitor::scratch_dir;
pub use load::{Load, LoadBuilder, Report};
pub use monitor::Monitor;
pub use port::Port;
pub use process::Process;
pub use proxy::{Proxy, ProxyBuilder};
pub use rustix::process::Signal;
pub use server::{Server, ServerVersion, cli_binary, server_binary, server_lacks, server_version};
pub use switchover::{Switchover, SwitchoverBuilder, SwitchoverOutcome};
pub use tls::{Ca, Identity};
pub use usage::{Usage, raise_descriptor_limit};
pub use value::Value;
pub use wait::{PATIENCE, wait_for, wait_until, wait_within};
