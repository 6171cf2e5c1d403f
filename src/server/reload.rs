//! Decides when settings are applied again.
//!
//! The config file is read only on SIGHUP, since it may be half edited. The secret and certificate
//! files that it names are polled by content, which sees every way of replacing them.

use std::convert::Infallible;
use std::time::Duration;

use tokio::signal::unix::Signal;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::route::{self, Running};
use super::{Launch, Server};
use crate::config::{Config, Document, Source};
use crate::os::{self, Phase};

const POLL: Duration = Duration::from_secs(1);
/// A change must stand this long, so that a new certificate is not tried with the old key.
const SETTLE: Duration = Duration::from_millis(250);

pub(super) struct Reloader {
    source: Source,
    /// The last one that was applied.
    document: Document,
    /// What it last resolved to, so that a bad file is reported once.
    seen: Result<Config, String>,
    at_start: Config,
}

impl Reloader {
    pub fn new(launch: Launch, config: Config) -> Self {
        Self {
            source: launch.source,
            document: launch.document,
            seen: Ok(config.clone()),
            at_start: config,
        }
    }

    /// May be cancelled at any point: a plan is committed between two waits.
    pub async fn run(mut self, server: &mut Server, mut hangups: Signal) -> Infallible {
        // A rotation that succeeds must not hide a config file that was refused.
        let mut file_applied = true;
        loop {
            tokio::select! {
                Some(()) = hangups.recv() => {
                    os::announce(Phase::Reloading);
                    let outcome = self.reload(server).await;
                    file_applied = outcome.is_ok();
                    server.shared.metrics.reloaded(file_applied);
                    report("SIGHUP", outcome);
                    os::announce(Phase::Ready);
                }
                seen = self.rotation() => {
                    let outcome = match &seen {
                        Ok(config) => apply(server, config).await,
                        Err(cause) => Err(cause.clone()),
                    };
                    server.shared.metrics.reloaded(outcome.is_ok() && file_applied);
                    report("rotated files", outcome);
                    self.seen = seen;
                }
            }
        }
    }

    async fn reload(&mut self, server: &mut Server) -> Result<(), String> {
        let source = self.source.clone();
        let (config, document) = aside(move || {
            let document = source.load()?;
            document.resolve().map(|config| (config, document))
        })
        .await?;
        apply(server, &config).await?;
        for (key, changed) in [
            ("admin", config.admin != self.at_start.admin),
            ("threads", config.threads != self.at_start.threads),
            ("log_format", config.log_format != self.at_start.log_format),
        ] {
            if changed {
                warn!("{key} has changed, and that takes a restart");
            }
        }
        self.document = document;
        self.seen = Ok(config);
        Ok(())
    }

    /// Waits until the files hold something new.
    async fn rotation(&self) -> Result<Config, String> {
        if !self.document.names_files() {
            return std::future::pending().await;
        }
        loop {
            sleep(POLL).await;
            let found = self.resolve().await;
            if found != self.seen {
                sleep(SETTLE).await;
                if self.resolve().await == found {
                    return found;
                }
            }
        }
    }

    async fn resolve(&self) -> Result<Config, String> {
        let document = self.document.clone();
        aside(move || document.resolve()).await
    }
}

async fn apply(server: &mut Server, config: &Config) -> Result<(), String> {
    let holdings: Vec<_> = server.routes.iter().map(Running::holdings).collect();
    let wanted = config.clone();
    let plans = aside(move || route::plan(&wanted, &holdings, false)).await?;
    server.commit(config, plans);
    Ok(())
}

fn report(trigger: &str, outcome: Result<(), String>) {
    match outcome {
        Ok(()) => info!(trigger, "reloaded"),
        Err(cause) => error!(trigger, "reload failed, and nothing has changed: {cause}"),
    }
}

/// Blocks on another thread: this one follows Sentinel, and a mount or a name server can hang.
async fn aside<T: Send + 'static, E: ToString + Send + 'static>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, String> {
    let outcome = spawn_blocking(work).await.map_err(|e| e.to_string())?;
    outcome.map_err(|error| error.to_string())
}
