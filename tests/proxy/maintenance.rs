//! Runs the commands of docs/maintenance.md, and the shipped stop hooks, with two proxies under load.

mod passwords;
mod script;
mod stop_hooks;

use testkit::{Deployment, DeploymentBuilder, Endpoint, Load, PATIENCE, Proxy, ProxyBuilder};
use testkit::{Server, Signal, server_lacks};

use crate::proxy_for;
use script::{Operator, Task};

/// Two proxies with a load on each.
struct Traffic {
    loads: [Load; 2],
    proxies: [Proxy; 2],
}

impl Traffic {
    fn start(redis: &Deployment) -> Self {
        Self::start_with(|| proxy_for(redis), |endpoint| endpoint)
    }

    fn start_with(proxy: impl Fn() -> ProxyBuilder, log_in: impl Fn(Endpoint) -> Endpoint) -> Self {
        let proxies = [(); 2].map(|()| proxy().start());
        let loads = proxies
            .each_ref()
            .map(|proxy| load(log_in(proxy.endpoint())));
        Self { loads, proxies }
    }

    /// Replaces the clients with new ones, as an application's rollout does.
    fn roll_out(&mut self, redis: &Deployment, log_in: impl Fn(Endpoint) -> Endpoint) {
        for (proxy, running) in self.proxies.iter().zip(&mut self.loads) {
            let old = std::mem::replace(running, load(log_in(proxy.endpoint())));
            assert_flawless(old, redis);
        }
    }

    #[track_caller]
    fn assert_flawless(self, redis: &Deployment) {
        for load in self.loads {
            assert_flawless(load, redis);
        }
    }
}

fn load(endpoint: Endpoint) -> Load {
    Load::builder(endpoint).writers(2).readers(2).start()
}

#[track_caller]
fn assert_flawless(load: Load, redis: &Deployment) {
    load.wait_flowing();
    load.finish(&mut redis.master().client()).assert_flawless();
}

/// Sentinel starts no failover of its own in it. None where the server is too old for the manual.
fn deployment(adjust: impl FnOnce(DeploymentBuilder) -> DeploymentBuilder) -> Option<Deployment> {
    (!server_lacks("maintenance", 6, 2)).then(|| {
        let redis = adjust(Deployment::builder().down_after(PATIENCE)).start();
        redis.hasten();
        redis
    })
}

/// As a service manager does it.
fn stop(server: &Server) {
    server.signal(Signal::TERM);
    assert!(server.wait_exit().success());
}

/// Restarts every sentinel and then every node, each exactly once, and the master last.
fn restart_everything(redis: &Deployment, operator: &Operator) {
    let sentinels: Vec<_> = redis.sentinels().iter().collect();
    assert_eq!(operator.run(Task::RestartSentinels, &[]), sentinels);
    let nodes = [redis.replicas(), vec![redis.master()]].concat();
    assert_eq!(operator.run(Task::RestartNodes, &[]), nodes);
    assert_ne!(Some(&redis.master()), nodes.last());
}

#[test]
fn every_server_restarts_and_the_master_moves_back() {
    let Some(redis) = deployment(|builder| builder) else {
        return;
    };
    let traffic = Traffic::start(&redis);
    let operator = Operator::new(&redis);
    restart_everything(&redis, &operator);
    operator.run(Task::MoveMaster, &[("TARGET", &redis.node(0).address())]);
    assert_eq!(redis.master(), redis.node(0));
    traffic.assert_flawless(&redis);
}
