//! One failover of a fresh deployment, with two proxies under load.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use testkit::{Crowd, Deployment, Gathering, Load, Report, Server, Switchover};

use super::broadcast::{Audience, Broadcast, Heard};
use crate::contender::masterline;
use crate::cores::Cores;
use crate::options::Options;

/// Sentinel's last INFO is then over a second old, as it nearly always is. A newer one would
/// shorten the wait for the next, which is most of the pause in `SENTINEL FAILOVER`.
const BEFORE: Duration = Duration::from_millis(1100);
const AFTER: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Switchover,
    SentinelFailover,
    Crash,
}

/// Who else uses the first proxy.
#[derive(Clone, Copy)]
pub enum Company {
    Nobody,
    Idle(Crowd, usize),
    /// With a publisher on the second proxy.
    Listening(Audience),
}

pub struct Outcome {
    /// The longest wait of any plain client.
    pub write: Duration,
    pub read: Duration,
    pub lost: usize,
    pub errors: usize,
    pub heard: Option<Heard>,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Switchover => "masterline switchover",
            Self::SentinelFailover => "SENTINEL FAILOVER",
            Self::Crash => "kill -9, down-after 1 s",
        }
    }

    fn deployment(self) -> Deployment {
        let builder = Deployment::builder().node_config("maxclients 12000");
        let redis = match self {
            // A split vote costs twice this, and so still fits into the default hold.
            Self::Crash => builder.failover_timeout(Duration::from_secs(3)),
            _ => builder.down_after(Duration::from_secs(30)),
        }
        .start();
        if self == Self::Switchover {
            redis.hasten();
        }
        redis
    }

    /// Returns the new master.
    fn strike<'a>(self, redis: &'a Deployment, number: usize, binary: &Path) -> &'a Server {
        match self {
            Self::Switchover => switch_over(redis, redis.node(1 + number % 2), binary),
            Self::SentinelFailover => redis.failover(number % redis.sentinels().len()),
            Self::Crash => {
                // Anywhere between two of Sentinel's pings.
                sleep(Duration::from_millis(fastrand::u64(..1000)));
                redis.node(0).kill();
                redis.wait_switch(redis.node(0))
            }
        }
    }
}

pub fn run(
    kind: Kind,
    company: Company,
    number: usize,
    options: &Options,
    cores: &Cores,
) -> Outcome {
    let redis = kind.deployment();
    let proxies = [(); 2].map(|()| masterline(options, &redis).place(cores.place(1)).start());
    redis.wait_followed(proxies.len());
    let endpoints = proxies.each_ref().map(|proxy| proxy.endpoint());
    let (mut idle, mut broadcast) = (None, None);
    match company {
        Company::Nobody => {}
        Company::Idle(crowd, size) => {
            let members = idle.insert(Gathering::new(crowd, size));
            members.join(&endpoints[0]);
            if crowd == Crowd::BlockedClients {
                members.block(redis.node(0));
            }
        }
        Company::Listening(audience) => {
            broadcast = Some(audience.start(&endpoints[0], &endpoints[1]))
        }
    }
    let loads = endpoints.map(|endpoint| Load::builder(endpoint).writers(4).readers(4).start());
    sleep(BEFORE);

    let before = traces(&redis);
    let master = kind.strike(&redis, number, &options.binary);
    idle.iter_mut()
        .for_each(|members| members.wait_moved(master));
    loads.iter().for_each(Load::wait_flowing);
    sleep(AFTER);
    let reports = loads.map(|load| load.finish(&mut master.client()));
    let heard = broadcast.map(Broadcast::finish);
    idle.iter_mut()
        .for_each(|members| members.assert_intact(master));

    reports.iter().for_each(Report::assert_consistent);
    if kind == Kind::Switchover {
        redis.wait_settled();
        assert_eq!(traces(&redis), before, "a switchover left a trace");
    }
    let [first, second] = &reports;
    Outcome {
        write: first.longest_write().max(second.longest_write()),
        read: first.longest_read.max(second.longest_read),
        lost: first.lost + second.lost,
        errors: first.errors() + second.errors() + heard.map_or(0, |heard| heard.errors),
        heard,
    }
}

fn switch_over<'a>(redis: &'a Deployment, target: &'a Server, binary: &Path) -> &'a Server {
    Switchover::builder(binary, redis)
        .to(target)
        .run()
        .assert_success();
    assert_eq!(redis.master(), target, "another node was promoted");
    target
}

/// For each node: the full resyncs that it has served, and its priority in memory and in its file.
fn traces(redis: &Deployment) -> Vec<[String; 3]> {
    let trace = |node: &Server| {
        let file = fs::read_to_string(node.dir().join("server.conf")).expect("no config file");
        let saved = file.lines().rev().find_map(|line| {
            (line.strip_prefix("replica-priority ")).or(line.strip_prefix("slave-priority "))
        });
        [
            node.info("sync_full").expect("INFO lacks a field"),
            node.run("CONFIG GET replica-priority").texts().remove(1),
            saved.unwrap_or("100").into(),
        ]
    };
    redis.nodes().iter().map(trace).collect()
}
