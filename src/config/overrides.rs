//! Settings from flags and variables, which beat the file.

use std::path::{self, Path, PathBuf};

use super::document::LegTable;
use super::error::invalid;
use super::{ConfigError, Document, Durability, Endpoint, LogFormat, Secret};
use crate::address::Address;
use crate::policy::InDoubt;

#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub admin: Option<Address>,
    pub threads: Option<usize>,
    pub log_format: Option<LogFormat>,
    /// `master` and `listen` fit only a sole route. The rest apply to every route.
    pub master: Option<String>,
    pub listen: Option<Endpoint>,
    pub sentinels: Vec<Address>,
    pub durability: Option<Durability>,
    pub in_doubt: Option<InDoubt>,
    pub allow_passwordless_remote: Option<bool>,
    pub redis: LoginOverrides,
    pub sentinel: LoginOverrides,
}

#[derive(Clone, Debug, Default)]
pub struct LoginOverrides {
    pub username: Option<String>,
    pub password: Option<Secret>,
    pub password_file: Option<PathBuf>,
}

impl Overrides {
    pub(super) fn apply(&self, document: &mut Document) -> Result<(), ConfigError> {
        set(&mut document.admin, &self.admin);
        set(&mut document.threads, &self.threads);
        set(&mut document.log_format, &self.log_format);
        if document.routes.len() > 1 && (self.master.is_some() || self.listen.is_some()) {
            return invalid(
                "--master and --listen (MASTERLINE_MASTER, MASTERLINE_LISTEN) \
                 fit one route, and the file has several",
            );
        }
        let listen = match &self.listen {
            Some(Endpoint::Unix(path)) => Some(Endpoint::Unix(absolute(path)?)),
            other => other.clone(),
        };
        for route in &mut document.routes {
            route.master = self.master.clone().or(route.master.take());
            set(&mut route.listen, &listen);
            if !self.sentinels.is_empty() {
                route.sentinels.clone_from(&self.sentinels);
            }
            set(&mut route.durability, &self.durability);
            set(&mut route.in_doubt, &self.in_doubt);
            set(
                &mut route.allow_passwordless_remote,
                &self.allow_passwordless_remote,
            );
            self.redis.apply(&mut route.redis)?;
            self.sentinel.apply(&mut route.sentinel)?;
        }
        Ok(())
    }
}

impl LoginOverrides {
    fn apply(&self, leg: &mut LegTable) -> Result<(), ConfigError> {
        leg.username = self.username.clone().or(leg.username.take());
        if self.password.is_some() || self.password_file.is_some() {
            leg.password.clone_from(&self.password);
            leg.password_file = self.password_file.as_deref().map(absolute).transpose()?;
            leg.password_env = None;
        }
        Ok(())
    }
}

fn set<T: Clone>(setting: &mut T, value: &Option<T>) {
    if let Some(value) = value {
        setting.clone_from(value);
    }
}

/// A path from outside the file is relative to the working directory, not to the file.
fn absolute(path: &Path) -> Result<PathBuf, ConfigError> {
    path::absolute(path).map_err(|cause| ConfigError::Read {
        path: path.to_owned(),
        cause,
    })
}
