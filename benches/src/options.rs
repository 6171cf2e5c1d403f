//! The command line.

use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::{Parser, ValueEnum};

use crate::contender::MASTERLINE;

/// Measures Masterline beside other proxies, and prints Markdown tables.
#[derive(Parser)]
#[command(name = "benches/run", bin_name = "benches/run")]
pub struct Options {
    #[arg(value_enum, default_value = "table")]
    pub suites: Vec<Suite>,

    /// The masterline binary [default: a fresh release build]
    #[arg(long, value_parser = |path: &str| std::fs::canonicalize(path))]
    pub binary: PathBuf,

    /// Another masterline binary, to run beside the first as "Baseline"
    #[arg(long, value_name = "PATH", value_parser = |path: &str| std::fs::canonicalize(path))]
    baseline: Option<PathBuf>,

    /// Each figure is the median of this many interleaved rounds [default: 3; 20 in switchover]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: Option<u16>,

    /// About how long one load runs on one proxy in one round
    #[arg(long, default_value = "700ms", value_parser = humantime::parse_duration)]
    pub length: Duration,

    /// Run only the loads whose name contains this; may be repeated
    #[arg(long = "load", value_name = "TEXT")]
    loads: Vec<String>,

    /// Run only the proxies whose name contains this; may be repeated
    #[arg(long = "proxy", value_name = "TEXT")]
    proxies: Vec<String>,

    /// Add a proxy that is running on 127.0.0.1, and pin it; see --master-port
    #[arg(long = "extra", value_name = "NAME:PORT:PID", value_parser = running)]
    pub running: Vec<(String, u16, u32)>,

    /// Add a proxy by its command, which sh runs with $PORT and $MASTER_PORT set
    #[arg(long = "launch", value_name = "NAME=COMMAND", value_parser = launched)]
    pub launched: Vec<(String, String)>,

    /// Start the master on this port, so that other proxies can be pointed at it
    #[arg(long)]
    pub master_port: Option<u16>,

    /// How long the soak lasts
    #[arg(long, default_value = "15m", value_parser = humantime::parse_duration)]
    pub soak_length: Duration,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// redis-benchmark on Redis itself, Masterline, HAProxy, twemproxy and added proxies
    Table,
    /// Transactions, scripts, queues, pub/sub, TLS and more, against HAProxy
    Wide,
    /// Writes with two replicas, on the default and on `--durability replicated`
    Durability,
    /// Memory and CPU at rest, under light use and per idle client
    Memory,
    /// The time from the first +switch-master until writes flow, and the writes lost
    Failover,
    /// The pause that clients feel in a switchover, a SENTINEL FAILOVER and a crash
    Switchover,
    /// The same pause beside thousands of private links, and the gaps that subscribers get
    Crowded,
    /// CPU and memory at N and 10N clients, ACL users, scripts and subscriptions
    Growth,
    /// Mixed clients and a failover every 20 s; fails on a broken promise or on growing memory
    Soak,
}

impl Options {
    /// The name and path of the binary under test, and of the baseline if there is one.
    pub fn masterlines(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let baseline = self.baseline.as_deref().map(|path| ("Baseline", path));
        [(MASTERLINE, self.binary.as_path())]
            .into_iter()
            .chain(baseline)
    }

    pub fn rounds(&self) -> usize {
        self.rounds_or(3)
    }

    pub fn rounds_or(&self, usual: usize) -> usize {
        self.rounds.map_or(usual, usize::from)
    }

    pub fn wants_load(&self, name: &str) -> bool {
        selects(&self.loads, name)
    }

    pub fn wants_proxy(&self, name: &str) -> bool {
        selects(&self.proxies, name)
    }
}

fn selects(filters: &[String], name: &str) -> bool {
    let name = name.to_lowercase();
    filters.is_empty()
        || filters
            .iter()
            .any(|filter| name.contains(&filter.to_lowercase()))
}

fn running(text: &str) -> Result<(String, u16, u32), &'static str> {
    let parse = || match text.split(':').collect::<Vec<_>>()[..] {
        [name, port, pid] => Some((name.into(), port.parse().ok()?, pid.parse().ok()?)),
        _ => None,
    };
    parse().ok_or("expected NAME:PORT:PID")
}

fn launched(text: &str) -> Result<(String, String), &'static str> {
    let (name, command) = text.split_once('=').ok_or("expected NAME=COMMAND")?;
    Ok((name.into(), command.into()))
}
