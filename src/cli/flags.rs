//! The flags, and the variables that stand in for them. Every subcommand takes them all.

use std::path::PathBuf;

use clap::Args;
use clap::builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser};
use serde::de::{DeserializeOwned, IntoDeserializer, value};
use tracing::Level;

use super::environment;
use crate::address::Address;
use crate::config::{ConfigError, Durability, Endpoint, LogFormat, Overrides, Source};
use crate::policy::InDoubt;

#[derive(Args)]
pub(super) struct Flags {
    /// Read settings from this TOML file
    #[arg(short, long, global = true, env = "MASTERLINE_CONFIG")]
    #[arg(value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// A sentinel to learn the others from; repeat it, or use commas [default: 127.0.0.1:26379]
    #[arg(long, global = true, env = "MASTERLINE_SENTINEL")]
    #[arg(value_name = "HOST:PORT", value_delimiter = ',')]
    sentinel: Vec<Address>,
    /// The master's name in Sentinel [default: the only one]
    #[arg(long, global = true, env = "MASTERLINE_MASTER", value_name = "NAME")]
    pub master: Option<String>,
    /// Where clients connect: HOST:PORT or unix:PATH [default: 127.0.0.1:6479]
    #[arg(long, global = true, env = "MASTERLINE_LISTEN", value_name = "ADDR")]
    listen: Option<Endpoint>,
    /// Where metrics, status and health are served [default: 127.0.0.1:9479]
    #[arg(long, global = true, env = "MASTERLINE_ADMIN")]
    #[arg(value_name = "HOST:PORT")]
    admin: Option<Address>,
    /// Worker threads [default: 1]
    #[arg(long, global = true, env = "MASTERLINE_THREADS", value_name = "N")]
    threads: Option<usize>,
    /// Whether a write is acknowledged before the replicas have it [default: async]
    #[arg(long, global = true, env = "MASTERLINE_DURABILITY")]
    #[arg(value_name = "MODE", value_parser = word::<Durability>(["async", "replicated"]))]
    durability: Option<Durability>,
    /// What a client gets for a write that may or may not have run; close suits Celery and RQ [default: error]
    #[arg(long, global = true, env = "MASTERLINE_IN_DOUBT")]
    #[arg(value_name = "HOW", value_parser = word::<InDoubt>(["error", "close"]))]
    in_doubt: Option<InDoubt>,
    /// Admit clients from other hosts even while Redis asks for no password
    #[arg(long, global = true, env = "MASTERLINE_ALLOW_PASSWORDLESS_REMOTE")]
    #[arg(value_parser = BoolishValueParser::new(), value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_passwordless_remote: Option<bool>,
    /// Share the ports of a running Masterline, which can then be stopped
    #[arg(long, global = true, env = "MASTERLINE_TAKEOVER")]
    #[arg(value_parser = BoolishValueParser::new())]
    pub takeover: bool,
    /// How log lines are written [default: text]
    #[arg(long, global = true, env = "MASTERLINE_LOG_FORMAT")]
    #[arg(value_name = "FORMAT", value_parser = word::<LogFormat>(["text", "json"]))]
    pub log_format: Option<LogFormat>,
    /// The least severe events to log
    #[arg(long, global = true, env = "MASTERLINE_LOG_LEVEL")]
    #[arg(value_name = "LEVEL", default_value = "info", value_parser = level())]
    pub log_level: Level,
}

impl Flags {
    pub fn source(&self) -> Result<Source, ConfigError> {
        Ok(Source {
            file: self.config.clone(),
            overrides: Overrides {
                admin: self.admin.clone(),
                threads: self.threads,
                log_format: self.log_format,
                master: self.master.clone(),
                listen: self.listen.clone(),
                sentinels: self.sentinel.clone(),
                durability: self.durability,
                in_doubt: self.in_doubt,
                allow_passwordless_remote: self.allow_passwordless_remote,
                redis: environment::login("REDIS")?,
                sentinel: environment::login("SENTINEL")?,
            },
        })
    }
}

/// Reads one of `words` as the file would.
fn word<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    words: [&'static str; 2],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(words)
        .try_map(|word| T::deserialize(IntoDeserializer::<value::Error>::into_deserializer(word)))
}

fn level() -> impl TypedValueParser<Value = Level> {
    PossibleValuesParser::new(["error", "warn", "info", "debug"]).try_map(|word| word.parse())
}
