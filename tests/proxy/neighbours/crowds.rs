//! Ten times the clients, users, scripts or subscriptions cost the proxy about ten times the CPU.

use std::time::Duration;

use testkit::{
    Client, Crowd, Deployment, Endpoint, Port, Proxy, Value, raise_descriptor_limit, server_lacks,
    wait_until,
};

use super::growth::assert_proportionate;
use super::take_turn;
use crate::corners::{lone_master, steady};
use crate::proxy_for;

/// Runs `job` for `usual` and for ten times that, with room for a link for each client.
fn at_both_sizes<T>(usual: usize, job: impl Fn(usize) -> T) -> [T; 2] {
    let _turn = take_turn();
    raise_descriptor_limit(25 * usual as u64);
    [usual, 10 * usual].map(job)
}

#[track_caller]
fn assert_linear_through_a_failover(crowd: Crowd, usual: usize) {
    let [small, large] =
        at_both_sizes(usual, |size| crowd.measure(size, Duration::ZERO, proxy_for));
    assert_proportionate("setting up", small.set_up.cpu, large.set_up.cpu);
    assert_proportionate("blocking", small.blocked.cpu, large.blocked.cpu);
    assert_proportionate("the failover", small.failover.cpu, large.failover.cpu);
}

/// `job` returns the proxy's CPU time for that many clients.
#[track_caller]
fn assert_linear(usual: usize, job: fn(usize) -> Duration) {
    let [small, large] = at_both_sizes(usual, job);
    assert_proportionate("the job", small, large);
}

fn cpu_for(proxy: &Proxy, work: impl FnOnce()) -> Duration {
    let before = proxy.usage().cpu_time();
    work();
    proxy.usage().cpu_time() - before
}

/// Clients that have each run `line`.
fn clients(endpoint: &Endpoint, count: usize, line: &str) -> Vec<Client> {
    let join = |_| {
        let mut client = endpoint.connect();
        assert_eq!(client.run(line).error_code(), None);
        client
    };
    (0..count).map(join).collect()
}

/// Has every client block, and then pushes an element for each.
fn block_and_serve(redis: &Deployment, clients: &mut [Client]) -> Vec<Value> {
    let master = redis.node(0);
    for client in clients.iter_mut() {
        client.send_all(&["BLPOP jobs 0"]);
    }
    wait_until("all to block", || master.blocked_clients() == clients.len());
    master.run(&format!("RPUSH jobs{}", " job".repeat(clients.len())));
    clients.iter_mut().map(Client::read).collect()
}

#[test]
fn users_who_share_a_script() {
    assert_linear_through_a_failover(Crowd::UsersWithOneScript, 100);
}

#[test]
fn users_with_a_script_each() {
    assert_linear_through_a_failover(Crowd::UsersWithOwnScripts, 100);
}

#[test]
fn scripts_of_one_user() {
    assert_linear_through_a_failover(Crowd::Scripts, 500);
}

#[test]
fn blocked_clients() {
    assert_linear_through_a_failover(Crowd::BlockedClients, 200);
}

#[test]
fn subscribers() {
    assert_linear_through_a_failover(Crowd::Subscribers, 200);
}

#[test]
fn subscriptions_of_one_client() {
    assert_linear_through_a_failover(Crowd::Subscriptions, 500);
}

#[test]
fn held_pops_that_expire_one_by_one() {
    assert_linear(400, |count| {
        let redis = Deployment::single();
        let proxy = proxy_for(&redis).start();
        let mut clients = clients(&proxy.endpoint(), count, "PING");
        redis.node(0).kill();
        proxy.wait_metric(r#"masterline_route_state{state="no_master"}"#, 1.0);
        cpu_for(&proxy, || {
            for (index, client) in clients.iter_mut().enumerate() {
                client.send_all(&[format!("BLPOP jobs {:.3}", 0.1 + index as f64 * 0.002)]);
            }
            for client in &mut clients {
                assert_eq!(client.read(), Value::Null);
            }
        })
    });
}

#[test]
fn clients_that_each_ask_for_their_own_info() {
    if server_lacks("CLIENT INFO", 6, 2) {
        return;
    }
    assert_linear(200, |count| {
        let redis = Deployment::single();
        let proxy = proxy_for(&redis).start();
        let mut clients = clients(&proxy.endpoint(), count, "CLIENT ID");
        cpu_for(&proxy, || {
            for client in &mut clients {
                assert!(client.run("CLIENT INFO").text().starts_with("id="));
            }
        })
    });
}

#[test]
fn logins_and_closes_among_many_spare_links() {
    assert_linear(300, |count| {
        let redis = lone_master().password("pw").start();
        let proxy = proxy_for(&redis).start();
        let calm = proxy.usage().descriptors();
        let mut clients = clients(&proxy.endpoint(), count, "AUTH pw");
        block_and_serve(&redis, &mut clients);
        cpu_for(&proxy, || {
            for client in &mut clients {
                client.send_all(&["AUTH pw"]);
            }
            for mut client in clients {
                assert_eq!(client.read(), "OK");
            }
            redis.node(0).run("CLIENT KILL TYPE normal");
            wait_until("the links to close", || {
                proxy.usage().descriptors() <= calm + 20
            });
        })
    });
}

#[test]
fn pops_that_wait_for_the_replicas() {
    assert_linear(200, |count| {
        let redis = steady().replicas(1).sentinels(1).start();
        redis.wait_replicated();
        let proxy = proxy_for(&redis).route("durability = 'replicated'").start();
        proxy.wait_metric("masterline_guard_replicas", 1.0);
        let mut clients = clients(&proxy.endpoint(), count, "PING");
        cpu_for(&proxy, || {
            for reply in block_and_serve(&redis, &mut clients) {
                // A replica that is starved of CPU may confirm too late.
                assert!(
                    matches!(reply.error_code(), None | Some("INDOUBT")),
                    "{reply:?}"
                );
            }
        })
    });
}

#[test]
fn readers_whose_replica_dies() {
    assert_linear(200, |count| {
        let (redis, port) = (steady().replicas(1).sentinels(1).start(), Port::reserve());
        let route = format!("read_listen = '{}'", port.address());
        let proxy = proxy_for(&redis).route(&route).start();
        let endpoint = Endpoint::tcp(port.address());
        wait_until("the replica to serve reads", || {
            endpoint.connect().run("ROLE").items()[0] == "slave"
        });
        let mut clients = clients(&endpoint, count, "CLIENT SETNAME reader");
        cpu_for(&proxy, || {
            redis.node(1).kill();
            for client in &mut clients {
                client.send_all(&["GET k"]);
            }
            for client in &mut clients {
                assert_eq!(client.read(), Value::Null);
            }
        })
    });
}
