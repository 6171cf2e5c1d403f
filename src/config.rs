//! Validated settings.
//!
//! A [`Config`] holds the contents of the secret and certificate files that it names, so two
//! that compare equal behave alike, and a rotated file shows as a difference.

mod document;
mod error;
mod file;
mod overrides;
mod resolve;
mod value;

use std::path::PathBuf;
use std::time::Duration;

use crate::address::Address;
use crate::policy::{InDoubt, Limits, Policy};

pub use document::{Document, Source};
pub use error::ConfigError;
pub use overrides::{LoginOverrides, Overrides};
pub use value::{Durability, Endpoint, LogFormat, Secret};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    pub admin: Address,
    pub threads: usize,
    pub log_format: LogFormat,
    /// How long a listener that closes may take to answer what is in flight.
    pub drain_timeout: Duration,
    /// At least one. No two have the same `master`.
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Route {
    /// `None` means the one master that the sentinels monitor, and only a sole route has it.
    pub master: Option<String>,
    /// At least one.
    pub sentinels: Vec<Address>,
    pub listen: Endpoint,
    pub read_listen: Option<Endpoint>,
    /// Permission bits of the route's Unix sockets.
    pub socket_mode: u32,
    /// `None` means the master's down-after, plus 10 s.
    pub hold_timeout: Option<Duration>,
    /// A replica further behind than this serves no reads.
    pub max_replica_lag: Duration,
    pub in_doubt: InDoubt,
    pub split_brain_guard: bool,
    pub durability: Durability,
    pub allow_passwordless_remote: bool,
    pub limits: Limits,
    /// Towards clients.
    pub tls: Option<ServerTls>,
    pub redis: Leg,
    pub sentinel: Leg,
}

/// How Masterline itself reaches Redis, or Sentinel.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Leg {
    pub credentials: Option<Credentials>,
    pub tls: Option<ClientTls>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credentials {
    /// `None` means the default user.
    pub username: Option<String>,
    pub password: Secret,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerTls {
    pub identity: Identity,
    /// Clients must show a certificate that this CA signed.
    pub client_ca: Option<Pem>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientTls {
    /// `None` means the system's roots.
    pub ca: Option<Pem>,
    pub identity: Option<Identity>,
    /// Expected in every node's certificate, in place of the host that was dialled.
    pub server_name: Option<String>,
    pub verify_name: bool,
}

/// A certificate chain and its private key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub cert: Pem,
    pub key: Pem,
}

/// A PEM file as it was when it was read. Any of them may hold a key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pem {
    pub path: PathBuf,
    pub text: Secret,
}

impl Route {
    /// What the route is called in messages.
    pub fn name(&self) -> &str {
        self.master.as_deref().unwrap_or("default")
    }

    /// Each address that the route listens on, with the policy for its clients.
    pub fn listeners(&self) -> impl Iterator<Item = (&Endpoint, Policy)> {
        let policy = |read_only| Policy {
            in_doubt: self.in_doubt,
            read_only,
            allow_passwordless_remote: self.allow_passwordless_remote || self.verifies_clients(),
            limits: self.limits,
        };
        let reads = self.read_listen.iter().map(move |at| (at, policy(true)));
        [(&self.listen, policy(false))].into_iter().chain(reads)
    }

    fn verifies_clients(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.client_ca.is_some())
    }
}
