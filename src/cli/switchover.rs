//! The arguments of `masterline switchover`, and its two processes.
//!
//! The process that the user starts only waits. A second one, in a session of its own, does the
//! work, so that even `kill -9` of the first leaves nothing half done.

use std::process::{self, Command};
use std::time::Duration;
use std::{env, io};

use clap::Args;
use rustix::process::{Pid, Signal, getppid, kill_process, setsid};
use tokio::time::sleep;

use super::{Failure, Flags, block_on, checked};
use crate::address::Address;
use crate::config::{ConfigError, Route};
use crate::os::{self, Stop};
use crate::switchover::{self, Console, Request};

/// How often each of the two processes looks whether the other has ended.
const GLANCE: Duration = Duration::from_millis(10);

#[derive(Args)]
pub(super) struct Arguments {
    /// The replica to promote [default: Sentinel's choice]
    #[arg(long, value_name = "HOST:PORT")]
    to: Option<Address>,
    /// Do nothing unless this node is the master
    #[arg(long, value_name = "HOST:PORT")]
    from: Option<Address>,
    /// Make the checks, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do the work on behalf of this process.
    #[arg(long, hide = true)]
    parent: Option<i32>,
}

impl Arguments {
    pub fn run(self, mut flags: Flags) -> Result<(), Failure> {
        let Some(parent) = self.parent else {
            return block_on(delegate())?;
        };
        // This fails only in a process that already leads a group.
        let _ = setsid();
        let name = flags.master.take();
        let route = select(checked(&flags)?.routes, name)?;
        let request = Request {
            to: self.to,
            from: self.from,
            dry_run: self.dry_run,
        };
        block_on(work(&route, &request, Pid::from_raw(parent.max(0))))?
    }
}

async fn delegate() -> Result<(), Failure> {
    let mut signals = Signals::listen()?;
    let mut worker = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .arg(format!("--parent={}", process::id()))
        .spawn()?;
    let status = loop {
        if let Some(status) = worker.try_wait()? {
            break status;
        }
        tokio::select! {
            () = signals.next() => {
                let _ = kill_process(Pid::from_child(&worker), Signal::TERM);
            }
            () = sleep(GLANCE) => {}
        }
    };
    match status.code().and_then(|code| u8::try_from(code).ok()) {
        Some(0) => Ok(()),
        Some(code) => Err(Failure::Explained(code)),
        None => Err(io::Error::other(format!("the switchover ended with {status}")).into()),
    }
}

async fn work(route: &Route, request: &Request, parent: Option<Pid>) -> Result<(), Failure> {
    let mut signals = Signals::listen()?;
    let console = Console::open();
    let watch = async {
        while getppid() == parent {
            tokio::select! {
                () = signals.next() => break,
                () = sleep(GLANCE) => {}
            }
        }
        console.interrupt();
        std::future::pending().await
    };
    let outcome = tokio::select! {
        outcome = switchover::run(route, request, &console) => outcome,
        never = watch => never,
    };
    console.close();
    Ok(outcome?)
}

/// `--master` names the master of a sole route, and picks one of several.
fn select(mut routes: Vec<Route>, name: Option<String>) -> Result<Route, ConfigError> {
    if let [route] = routes.as_mut_slice() {
        route.master = name.or(route.master.take());
        return Ok(routes.remove(0));
    }
    match routes.iter().position(|route| route.master == name) {
        Some(index) => Ok(routes.remove(index)),
        None => {
            let names: Vec<_> = routes.iter().map(Route::name).collect();
            Err(ConfigError::Invalid(format!(
                "the file has several routes; choose one of {names:?} with --master"
            )))
        }
    }
}

/// SIGINT, SIGTERM and SIGHUP.
struct Signals {
    stop: Stop,
    hangups: tokio::signal::unix::Signal,
}

impl Signals {
    fn listen() -> io::Result<Self> {
        Ok(Self {
            stop: Stop::listen()?,
            hangups: os::hangups()?,
        })
    }

    async fn next(&mut self) {
        tokio::select! {
            () = self.stop.requested() => {}
            _ = self.hangups.recv() => {}
        }
    }
}
