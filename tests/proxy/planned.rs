//! What a planned failover keeps whole, whether Sentinel or `masterline switchover` leads it.

mod blocked;
mod early;
mod roles;
mod slots;
mod stalls;
mod subscribers;
mod watches;

use masterline::fleet::PROXIES;
use serde_json::Value;
use testkit::{
    Deployment, DeploymentBuilder, PATIENCE, Proxy, Server, Switchover, wait_for, wait_until,
};

use crate::{BINARY, proxy_for};

#[derive(Clone, Copy, Debug)]
enum Kind {
    Failover,
    Switchover,
}

const KINDS: [Kind; 2] = [Kind::Failover, Kind::Switchover];

/// Two proxies in front of a deployment that fails over only when a test says so.
struct Pair {
    a: Proxy,
    b: Proxy,
    redis: Deployment,
}

impl Pair {
    fn start() -> Self {
        Self::on(deployment())
    }

    /// Returns once each proxy has counted the other.
    fn on(deployment: DeploymentBuilder) -> Self {
        let redis = deployment.start();
        let [a, b] = [(); 2].map(|()| proxy_for(&redis).route("hold_timeout = '55s'").start());
        redis.wait_followed(2);
        let master = redis.master();
        wait_until("the proxies to meet", || listeners(master, PROXIES) == 2);
        for proxy in [&a, &b] {
            wait_until("a proxy to count both", || route(proxy)["proxies"] == 2);
        }
        Self { a, b, redis }
    }

    /// Returns the new master once both proxies serve it.
    fn fail_over(&self, kind: Kind) -> &Server {
        match kind {
            Kind::Failover => drop(self.redis.failover(0)),
            Kind::Switchover => drop(
                Switchover::builder(BINARY, &self.redis)
                    .run()
                    .assert_success(),
            ),
        }
        let master = self.redis.master();
        for proxy in [&self.a, &self.b] {
            wait_using(proxy, master);
        }
        master
    }
}

/// One replica and one sentinel.
fn deployment() -> DeploymentBuilder {
    let builder = Deployment::builder().replicas(1).sentinels(1);
    builder.down_after(PATIENCE).failover_timeout(PATIENCE)
}

fn listeners(node: &Server, channel: &str) -> i64 {
    node.run(&format!("PUBSUB NUMSUB {channel}")).items()[1].int()
}

fn route(proxy: &Proxy) -> Value {
    proxy.get("/status").json()["routes"][0].take()
}

fn wait_using(proxy: &Proxy, master: &Server) {
    wait_until("the proxy to use the new master", || {
        route(proxy)["master"]["address"] == master.address()
    });
}

fn wait_state(proxy: &Proxy, state: &str) {
    wait_until(state, || route(proxy)["state"] == state);
}

fn incident(proxy: &Proxy, kind: &str) -> Value {
    wait_for("an incident", || {
        let route = route(proxy);
        let mut incidents = route["incidents"].as_array()?.iter();
        incidents.find(|incident| incident["kind"] == kind).cloned()
    })
}

fn follow(replica: &Server, master: &Server) {
    let command = format!("REPLICAOF {} {}", master.host(), master.port());
    assert_eq!(replica.run(&command), "OK");
    wait_until("a node to follow another", || replica.replicates(master));
}
