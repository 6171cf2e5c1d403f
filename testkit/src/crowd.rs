//! Takes a crowd of any size through a proxy's life, and measures what each phase costs the proxy.

mod gathering;
mod member;

use std::thread::sleep;
use std::time::Duration;

pub use gathering::Gathering;

use crate::{Deployment, Load, PATIENCE, Proxy, ProxyBuilder, Usage};

/// Enough that one round of probes more or less in the idle phase is a small share.
const IDLE_PERIODS: u32 = 4;

/// What there is many of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Crowd {
    /// Clients that share a link. A tenth of them block.
    Clients,
    /// Clients that all block.
    BlockedClients,
    /// ACL users with a client each, who all load one script. A tenth of them block.
    UsersWithOneScript,
    /// The same, each with a script of its own.
    UsersWithOwnScripts,
    /// Scripts of one user.
    Scripts,
    /// RESP3 clients with one channel each, who all block.
    Subscribers,
    /// Channels of one RESP3 client, who blocks.
    Subscriptions,
}

#[derive(Clone, Copy, Debug)]
pub struct PhaseCost {
    pub cpu: Duration,
    /// Resident bytes at the end of the phase, beyond those before the crowd came.
    pub memory: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct CrowdCost {
    /// Connecting, logging in, loading and subscribing.
    pub set_up: PhaseCost,
    pub idle: PhaseCost,
    /// Starting to block on BLPOP, and then resting.
    pub blocked: PhaseCost,
    /// From `SENTINEL FAILOVER` until every client, script and channel has worked on the new master.
    pub failover: PhaseCost,
    /// The longest wait of a plain reader during the failover.
    pub longest_read: Duration,
}

impl Crowd {
    /// The most descriptors that the proxy needs for a crowd of this size: clients and links.
    pub fn descriptors(self, size: usize) -> usize {
        let shared_links = if self.has_users() { size } else { 1 };
        self.clients(size) + shared_links + self.blockers(size)
    }

    /// Panics if a client gets a wrong answer. `rest` is the period of the proxy's probes of idle
    /// links, or zero to skip resting.
    #[track_caller]
    pub fn measure(
        self,
        size: usize,
        rest: Duration,
        proxy: impl FnOnce(&Deployment) -> ProxyBuilder,
    ) -> CrowdCost {
        let redis = self.deployment(size);
        let proxy = proxy(&redis).start();
        redis.wait_followed(1);
        proxy.wait_serving();
        let meter = Meter::new(&proxy);

        let mut members = Gathering::new(self, size);
        let set_up = meter.phase(|| members.join(&proxy.endpoint()));
        // A large crowd takes so long to join that its probes have begun. A small one's must too.
        sleep(rest * 3 / 2);
        let idle = meter.phase(|| sleep(rest * IDLE_PERIODS));
        let blocked = meter.phase(|| {
            members.block(redis.node(0));
            sleep(rest);
        });

        let reader = Load::builder(proxy.endpoint())
            .writers(0)
            .readers(1)
            .start();
        redis.wait_replicated();
        let failover = meter.phase(|| fail_over(&redis, &mut members));
        reader.wait_flowing();
        let report = reader.finish(&mut redis.master().client());
        report.assert_flawless();
        CrowdCost {
            set_up,
            idle,
            blocked,
            failover,
            longest_read: report.longest_read,
        }
    }

    fn has_users(self) -> bool {
        matches!(self, Self::UsersWithOneScript | Self::UsersWithOwnScripts)
    }

    fn clients(self, size: usize) -> usize {
        match self {
            Self::Scripts => 2,
            Self::Subscriptions => 1,
            _ => size,
        }
    }

    fn blockers(self, size: usize) -> usize {
        match self {
            Self::Clients | Self::UsersWithOneScript | Self::UsersWithOwnScripts => size / 10,
            Self::BlockedClients | Self::Subscribers => size,
            Self::Scripts | Self::Subscriptions => 1,
        }
    }

    fn deployment(self, size: usize) -> Deployment {
        let mut builder = Deployment::builder()
            .replicas(1)
            .sentinels(1)
            .down_after(PATIENCE)
            .failover_timeout(PATIENCE)
            .node_config(&format!("maxclients {}", size + size / 10 + 1000))
            .node_config("tcp-backlog 4096");
        for index in (0..size).filter(|_| self.has_users()) {
            let name = member::user(index);
            builder = builder.user(&name, &name, "~* &* +@all");
        }
        builder.start()
    }
}

/// The members that are not blocked send a request into the hold.
fn fail_over(redis: &Deployment, members: &mut Gathering) {
    let old = redis.begin_failover(0);
    redis.sentinel(0).wait_log("+elected-leader");
    members.write();
    members.assert_intact(redis.wait_switch(old));
}

struct Meter {
    usage: Usage,
    memory_before: usize,
}

impl Meter {
    fn new(proxy: &Proxy) -> Self {
        let usage = proxy.usage();
        Self {
            usage,
            memory_before: usage.rss(),
        }
    }

    fn phase(&self, work: impl FnOnce()) -> PhaseCost {
        let before = self.usage.cpu_time();
        work();
        PhaseCost {
            cpu: self.usage.cpu_time().saturating_sub(before),
            memory: self.usage.rss().saturating_sub(self.memory_before),
        }
    }
}
