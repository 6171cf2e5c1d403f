//! The command line: subcommands, their output and their exit codes.

mod environment;
mod flags;
mod switchover;

use std::fmt::Display;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use tracing::error;

use crate::config::{Config, ConfigError};
use crate::net::TlsError;
use crate::server::{self, Launch, ServerError};
use crate::{admin, doctor, logging};
use flags::Flags;

#[derive(Parser)]
#[command(version, about, after_help = environment::HELP)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(Subcommand)]
enum Command {
    /// Show what a running proxy sees
    Status {
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Examine the sentinels and nodes for what would spoil a failover
    Doctor,
    /// Move the master to a replica, with a short pause and no lost write
    Switchover(switchover::Arguments),
    /// Validate the settings and the files they name, without using the network
    Check {
        /// The same as --config
        file: Option<PathBuf>,
    },
    /// Ask a running proxy how it is, and exit with 0 or 1
    Probe {
        #[arg(value_enum, default_value_t = Probe::Ready)]
        what: Probe,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, ValueEnum)]
enum Probe {
    /// The process answers
    Live,
    /// It has found a master and is not stopping; stays true through a failover
    Ready,
    /// Every route has a master right now
    Master,
}

/// Why a command failed, in the one line that the user sees.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Server(#[from] ServerError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Admin(#[from] admin::client::Error),
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Switchover(#[from] crate::switchover::Error),
    /// A report or another process has said why. Holds the exit code.
    #[error("the command failed")]
    Explained(u8),
}

pub fn main() -> ExitCode {
    let Cli { command, flags } = environment::parse();
    let outcome = match command {
        None => serve(&flags).inspect_err(|failure| error!("{failure}")),
        Some(command) => command.run(flags).inspect_err(|failure| {
            if !matches!(failure, Failure::Explained(_)) {
                complain(failure);
            }
        }),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // As for a wrong flag, so that a supervisor can tell that trying again will not help.
        Err(
            Failure::Config(_) | Failure::Server(ServerError::Config(_) | ServerError::Tls { .. }),
        ) => ExitCode::from(2),
        Err(Failure::Explained(code)) => ExitCode::from(code),
        Err(_) => ExitCode::FAILURE,
    }
}

impl Command {
    fn run(self, mut flags: Flags) -> Result<(), Failure> {
        match self {
            Self::Status { json } => {
                let document = flags.source()?.load()?;
                let text = block_on(admin::client::status(document.admin(), json))??;
                print(text.trim_end())
            }
            Self::Doctor => {
                let report = block_on(doctor::examine(&checked(&flags)?))??;
                print(&report)?;
                match report.is_broken() {
                    true => Err(Failure::Explained(1)),
                    false => Ok(()),
                }
            }
            Self::Switchover(arguments) => arguments.run(flags),
            Self::Check { file } => {
                flags.config = file.or(flags.config);
                print(summary(&checked(&flags)?))
            }
            Self::Probe { what } => {
                let path = match what {
                    Probe::Live => "/healthz",
                    Probe::Ready => "/readyz",
                    Probe::Master => "/masterz",
                };
                block_on(admin::client::get(flags.source()?.load()?.admin(), path))??;
                Ok(())
            }
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "masterline", &mut script);
                print(String::from_utf8_lossy(&script).trim_end())
            }
        }
    }
}

fn serve(flags: &Flags) -> Result<(), Failure> {
    let loaded = flags
        .source()
        .and_then(|source| source.load().map(|document| (document, source)));
    let format = match &loaded {
        Ok((document, _)) => document.log_format(),
        Err(_) => flags.log_format.unwrap_or_default(),
    };
    logging::start(format, flags.log_level);
    for stray in environment::strays() {
        tracing::warn!("{stray}");
    }
    let (document, source) = loaded?;
    let launch = Launch {
        source,
        document,
        takeover: flags.takeover,
    };
    Ok(block_on(server::run(launch))??)
}

fn checked(flags: &Flags) -> Result<Config, Failure> {
    environment::strays().iter().for_each(complain);
    let config = flags.source()?.load()?.resolve()?;
    server::check(&config)?;
    Ok(config)
}

/// What `check` understood, so that a valid file that says something else shows it.
fn summary(config: &Config) -> String {
    let mut lines = vec![format!("ok: admin on {}", config.admin)];
    for route in &config.routes {
        let sentinels: Vec<_> = route.sentinels.iter().map(ToString::to_string).collect();
        let master = route.master.as_deref().unwrap_or("the only master");
        for (at, policy) in route.listeners() {
            let whose = if policy.read_only { "replicas of " } else { "" };
            let sentinels = sentinels.join(", ");
            lines.push(format!("  {at} -> {whose}{master}, through {sentinels}"));
        }
    }
    lines.join("\n")
}

fn block_on<T>(future: impl Future<Output = T>) -> io::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let outcome = runtime.block_on(future);
    // A name lookup or a file read that hangs must not delay the exit.
    runtime.shutdown_background();
    Ok(outcome)
}

fn print(text: impl Display) -> Result<(), Failure> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

fn complain(problem: &impl Display) {
    let line = logging::one_line(&problem.to_string());
    // With standard error closed, the exit code is all that is left.
    let _ = writeln!(io::stderr(), "masterline: {line}");
}
