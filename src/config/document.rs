//! The settings as the operator wrote them: the shape of `proxy.toml`, and its defaults.
//!
//! Files that the settings name are not read here, so one document can be resolved again and
//! again as they rotate.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::file::read_toml;
use super::value::{Mode, Size, Span};
use super::{ConfigError, Durability, Endpoint, LogFormat, Overrides, Secret};
use crate::address::Address;
use crate::policy::InDoubt;

/// Where settings come from.
#[derive(Clone, Debug, Default)]
pub struct Source {
    pub file: Option<PathBuf>,
    pub overrides: Overrides,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Document {
    pub(super) admin: Address,
    pub(super) threads: usize,
    pub(super) log_format: LogFormat,
    pub(super) drain_timeout: Span,
    #[serde(rename = "route")]
    pub(super) routes: Vec<RouteTable>,
    /// Relative paths start here.
    #[serde(skip)]
    pub(super) directory: PathBuf,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [[route]] table")]
pub(super) struct RouteTable {
    pub master: Option<String>,
    pub sentinels: Vec<Address>,
    pub listen: Endpoint,
    pub read_listen: Option<Endpoint>,
    pub socket_mode: Mode,
    pub hold_timeout: Option<Span>,
    pub max_replica_lag: Span,
    pub in_doubt: InDoubt,
    pub split_brain_guard: bool,
    pub durability: Durability,
    pub allow_passwordless_remote: bool,
    pub lend_certificate: bool,
    pub limits: LimitsTable,
    pub tls: Option<ServerTlsTable>,
    pub redis: LegTable,
    pub sentinel: LegTable,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [route.limits] table")]
pub(super) struct LimitsTable {
    pub clients: Option<NonZeroUsize>,
    pub request: Option<Size>,
    pub held: Option<Size>,
    pub client_backlog: Option<Size>,
    pub total_backlog: Option<Size>,
    pub scripts: Option<Size>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [route.tls] table")]
pub(super) struct ServerTlsTable {
    pub cert: PathBuf,
    pub key: PathBuf,
    pub client_ca: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of credentials and TLS")]
pub(super) struct LegTable {
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
    pub password_env: Option<String>,
    pub tls: Option<ClientTlsTable>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table, such as [route.redis.tls]")]
pub(super) struct ClientTlsTable {
    pub ca: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub server_name: Option<String>,
    pub verify_name: Option<bool>,
}

impl Source {
    /// Reads the file, if there is one, and lays the overrides over it.
    pub fn load(&self) -> Result<Document, ConfigError> {
        let mut document = match &self.file {
            Some(path) => Document {
                directory: path.parent().unwrap_or(path).to_owned(),
                ..read_toml(path)?
            },
            None => Document::default(),
        };
        self.overrides.apply(&mut document)?;
        Ok(document)
    }
}

impl Document {
    /// The admin address, which can be had without the right to read any secret file.
    pub fn admin(&self) -> &Address {
        &self.admin
    }

    pub fn log_format(&self) -> LogFormat {
        self.log_format
    }

    /// Whether resolving reads a file, and so may come out differently next time.
    pub fn names_files(&self) -> bool {
        let in_leg = |leg: &LegTable| leg.password_file.is_some() || leg.tls.is_some();
        (self.routes.iter())
            .any(|route| route.tls.is_some() || in_leg(&route.redis) || in_leg(&route.sentinel))
    }
}

impl Default for Document {
    fn default() -> Self {
        Self {
            admin: loopback(9479),
            threads: 1,
            log_format: LogFormat::default(),
            drain_timeout: Span(Duration::from_secs(10)),
            routes: vec![RouteTable::default()],
            directory: PathBuf::new(),
        }
    }
}

impl Default for RouteTable {
    fn default() -> Self {
        Self {
            master: None,
            sentinels: vec![loopback(26379)],
            listen: Endpoint::Tcp(loopback(6479)),
            read_listen: None,
            socket_mode: Mode(0o660),
            hold_timeout: None,
            max_replica_lag: Span(Duration::from_secs(5)),
            in_doubt: InDoubt::default(),
            split_brain_guard: true,
            durability: Durability::default(),
            allow_passwordless_remote: false,
            lend_certificate: false,
            limits: LimitsTable::default(),
            tls: None,
            redis: LegTable::default(),
            sentinel: LegTable::default(),
        }
    }
}

fn loopback(port: u16) -> Address {
    Address {
        host: "127.0.0.1".to_owned(),
        port,
    }
}
