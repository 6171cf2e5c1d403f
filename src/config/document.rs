//! The settings as the operator wrote them: the shape of `proxy.toml`, and its defaults.
//!
//! Files that the settings name are not read here, so one document can be resolved again and
//! again as they rotate.

use std::fs::File;
use std::io::{self, Read};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::value::{Mode, Size, Span};
use super::{ConfigError, Durability, Endpoint, LogFormat, Overrides, Secret};
use crate::address::Address;

/// A bundle of every public root is about a twentieth of this.
const LARGEST_FILE: u64 = 4 << 20;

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
    pub in_doubt: InDoubtWord,
    pub split_brain_guard: bool,
    pub durability: Durability,
    pub allow_passwordless_remote: bool,
    pub lend_certificate: bool,
    pub limits: LimitsTable,
    pub tls: Option<ServerTlsTable>,
    pub redis: LegTable,
    pub sentinel: LegTable,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum InDoubtWord {
    Error,
    Close,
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

impl Document {
    /// Reads the file, if there is one, and lays the overrides over it.
    pub fn load(path: Option<&Path>, overrides: &Overrides) -> Result<Self, ConfigError> {
        let mut document = match path {
            Some(path) => Self::parse(&read_text(path)?, path)?,
            None => Self::default(),
        };
        overrides.apply(&mut document)?;
        Ok(document)
    }

    /// The admin address, which can be had without the right to read any secret file.
    pub fn admin(&self) -> &Address {
        &self.admin
    }

    fn parse(text: &str, path: &Path) -> Result<Self, ConfigError> {
        let refusal = |key: &str, error: &toml::de::Error| {
            let start = error.span().map_or(0, |span| span.start);
            let message = error.message().replace("field", "key");
            ConfigError::Parse {
                path: path.to_owned(),
                line: 1 + text.bytes().take(start).filter(|&b| b == b'\n').count(),
                detail: match key {
                    "" => message,
                    "route" => "write [[route]], with two brackets, above each route".to_owned(),
                    key => format!("{key}: {message}"),
                },
            }
        };
        let toml = toml::Deserializer::parse(text).map_err(|error| refusal("", &error))?;
        let document = serde_path_to_error::deserialize(toml)
            .map_err(|error| refusal(&error.path().to_string(), error.inner()))?;
        Ok(Self {
            directory: path.parent().unwrap_or(path).to_owned(),
            ..document
        })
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
            in_doubt: InDoubtWord::Error,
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

pub(super) fn read_text(path: &Path) -> Result<String, ConfigError> {
    let read = || {
        let mut bytes = Vec::new();
        let mut file = File::open(path)?.take(LARGEST_FILE + 1);
        if file.read_to_end(&mut bytes)? as u64 > LARGEST_FILE {
            return Err(io::Error::other("it is larger than 4 MiB"));
        }
        String::from_utf8(bytes).map_err(|_| io::Error::other("it is not text saved as UTF-8"))
    };
    read().map_err(|cause| ConfigError::Read {
        path: path.to_owned(),
        cause,
    })
}

fn loopback(port: u16) -> Address {
    Address {
        host: "127.0.0.1".to_owned(),
        port,
    }
}
