//! The read-only listener.

use std::collections::BTreeSet;

use testkit::{Client, Deployment, Endpoint, Port, Proxy, Server, wait_for, wait_until};

use crate::proxy_for;

struct Readers {
    proxy: Proxy,
    endpoint: Endpoint,
    clients: Vec<Client>,
    _port: Port,
}

impl Readers {
    /// Returns once the clients use every replica.
    fn start(redis: &Deployment, keys: &str) -> Self {
        assert_eq!(redis.master().run("SET k v"), "OK");
        redis.wait_replicated();
        let port = Port::reserve();
        let keys = format!("read_listen = '{}'\n{keys}", port.address());
        let proxy = proxy_for(redis).route(&keys).start();
        wait_until("every replica to be readable", || {
            let status = proxy.get("/status").body.replace(' ', "");
            status.matches("\"readable\":true").count() == redis.replicas().len()
        });
        let endpoint = Endpoint::tcp(port.address());
        Self {
            clients: (0..16).map(|_| endpoint.connect()).collect(),
            proxy,
            endpoint,
            _port: port,
        }
    }

    /// The ports of the nodes that answer the clients. Any error or closed client fails the test.
    fn nodes(&mut self) -> BTreeSet<u16> {
        let node = |client: &mut Client| {
            assert_eq!(client.run("GET k"), "v");
            client.info("tcp_port").unwrap().parse::<u16>().unwrap()
        };
        self.clients.iter_mut().map(node).collect()
    }

    #[track_caller]
    fn wait_on(&mut self, nodes: &[&Server]) {
        let ports: BTreeSet<_> = nodes.iter().map(|node| node.port()).collect();
        wait_until(&format!("the readers to use {ports:?}"), || {
            self.nodes() == ports
        });
    }

    /// Tries every way to write that there is, short of modules.
    fn assert_writes_refused(&self, master: &Server) {
        let script = "redis.call('set','written','1')";
        for command in [
            &["SET", "written", "1"][..],
            &["GETEX", "k", "EX", "1000"],
            &["BLPOP", "list", "1"],
            &["FLUSHALL"],
        ] {
            self.endpoint
                .connect()
                .call(command)
                .assert_error("READONLY");
        }
        let mut client = self.endpoint.connect();
        let reply = client.call(["EVAL", script, "0"]);
        assert!(reply.error_code().is_some(), "{reply:?}");
        let replies = client.pipeline(&["MULTI", "SET written 1", "EXEC", "GET k"]);
        replies[1].assert_error("READONLY");
        replies[2].assert_error("EXECABORT");
        assert_eq!(replies[3], "v");
        assert_eq!(master.run("EXISTS written"), 0);
        assert_eq!(master.run("TTL k"), -1);
    }
}

#[test]
fn readers_spread_over_replicas_leave_those_that_fail_and_fall_back_to_the_master() {
    let redis = Deployment::start();
    let [master, first, second] = [0, 1, 2].map(|index| redis.node(index));
    let mut readers = Readers::start(&redis, "");
    readers.wait_on(&[first, second]);
    readers.assert_writes_refused(master);

    first.kill();
    readers.wait_on(&[second]);
    second.freeze();
    readers.wait_on(&[master]);
    readers.assert_writes_refused(master);
    assert_eq!(readers.proxy.client().run("SET other 1"), "OK");

    second.thaw();
    readers.wait_on(&[second]);
}

#[test]
fn readers_leave_a_replica_that_is_promoted() {
    let redis = Deployment::start();
    let mut readers = Readers::start(&redis, "");
    readers.wait_on(&redis.replicas());
    let master = redis.failover(1);
    let other = wait_for("the other replica to follow", || {
        redis.nodes()[1..]
            .iter()
            .find(|node| node.replicates(master))
    });
    wait_until("the readers to settle on replicas", || {
        let nodes = readers.nodes();
        nodes.contains(&other.port()) && !nodes.contains(&master.port())
    });
    readers.assert_writes_refused(master);
}

#[test]
fn readers_leave_a_replica_that_lags_and_return_when_it_has_caught_up() {
    let redis = Deployment::builder().replicas(1).sentinels(1).start();
    let (master, replica) = (redis.node(0), redis.node(1));
    let mut readers = Readers::start(&redis, "max_replica_lag = '1s'");
    readers.wait_on(&[replica]);

    // A paused replica still answers reads, and applies nothing from its master.
    assert_eq!(replica.run("CLIENT PAUSE 120000 WRITE"), "OK");
    assert_eq!(master.run("SET fresh 1"), "OK");
    readers.wait_on(&[master]);
    assert_eq!(readers.clients[0].run("GET fresh"), "1");

    assert_eq!(replica.run("CLIENT UNPAUSE"), "OK");
    readers.wait_on(&[replica]);
}
