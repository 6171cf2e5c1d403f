//! `MASTERLINE_*` variables. An empty one counts as unset, as Compose and Helm leave them so.

use std::env::{self, VarError};

use clap::error::{ContextKind, ContextValue};
use clap::{Arg, CommandFactory, FromArgMatches};

use super::Cli;
use crate::config::{ConfigError, LoginOverrides};

pub(super) const HELP: &str = "\
Flags beat variables, which beat the file. Credentials have no flags, which others could read:
  MASTERLINE_REDIS_USERNAME     MASTERLINE_REDIS_PASSWORD     MASTERLINE_REDIS_PASSWORD_FILE
  MASTERLINE_SENTINEL_USERNAME  MASTERLINE_SENTINEL_PASSWORD  MASTERLINE_SENTINEL_PASSWORD_FILE";

/// Parts of names that are not ours: Kubernetes sets the first two for a Service called
/// masterline, and the third belongs to the test suite.
const FOREIGN: [&str; 3] = ["_SERVICE_", "_PORT", "_TEST_"];

/// Parses the arguments and the variables, or exits with a message.
pub(super) fn parse() -> Cli {
    let mut command = Cli::command().mut_args(|arg| match is_set(&arg) {
        Some(false) => arg.env(None),
        _ => arg.hide_env_values(true),
    });
    let parsed = command.try_get_matches_from_mut(env::args_os());
    let parsed = parsed.and_then(|matches| Cli::from_arg_matches(&matches));
    parsed.unwrap_or_else(|mut error| {
        // The message would blame a flag that nobody typed.
        let blamed = error.get(ContextKind::InvalidArg).map(ToString::to_string);
        let variable = (command.get_arguments())
            .find(|arg| Some(arg.to_string()) == blamed && is_set(arg) == Some(true))
            .and_then(Arg::get_env);
        if let (Some(flag), Some(variable)) = (blamed, variable) {
            let both = format!("{flag}' or '{}", variable.display());
            error.insert(ContextKind::InvalidArg, ContextValue::String(both));
        }
        // A URL, or a piece of a client's connection string, may hold a password.
        let value = error.get(ContextKind::InvalidValue);
        if value.is_some_and(|value| value.to_string().contains(['@', '=', '/'])) {
            error.insert(
                ContextKind::InvalidValue,
                ContextValue::String("...".into()),
            );
        }
        error.exit()
    })
}

pub(super) fn login(leg: &str) -> Result<LoginOverrides, ConfigError> {
    let read = |key| {
        let name = format!("MASTERLINE_{leg}_{key}");
        match env::var(&name) {
            Err(VarError::NotUnicode(_)) => {
                Err(ConfigError::Invalid(format!("{name} is not UTF-8")))
            }
            value => Ok(value.ok().filter(|text| !text.is_empty())),
        }
    };
    match (read("PASSWORD")?, read("PASSWORD_FILE")?) {
        (Some(_), Some(_)) => Err(ConfigError::Invalid(format!(
            "set only one of MASTERLINE_{leg}_PASSWORD and MASTERLINE_{leg}_PASSWORD_FILE"
        ))),
        (password, file) => Ok(LoginOverrides {
            username: read("USERNAME")?,
            password: password.map(Into::into),
            password_file: file.map(Into::into),
        }),
    }
}

/// A message for each variable that has our prefix and no meaning: most likely a typo.
pub(super) fn strays() -> Vec<String> {
    let command = Cli::command();
    let is_known = |name: &str| {
        let mut of_flags = command.get_arguments().filter_map(Arg::get_env);
        of_flags.any(|known| known == name)
            || HELP.split_whitespace().any(|known| known == name)
            || FOREIGN.iter().any(|part| name.contains(part))
    };
    env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| name.starts_with("MASTERLINE_") && !is_known(name))
        .map(|name| format!("the variable {name} is not a setting; --help lists them"))
        .collect()
}

/// `None` where the variable is absent, and `Some(false)` where it is empty.
fn is_set(arg: &Arg) -> Option<bool> {
    Some(!env::var_os(arg.get_env()?)?.is_empty())
}
