//! A master, its replicas and their sentinels, and the ways to make them fail over.
//!
//! Node 0 starts as the master. A server that does not answer, because it is killed, frozen or cut
//! off, is left out of every question that is put to "all" of them.

mod builder;
mod config;

use std::time::Duration;

pub use builder::{DeploymentBuilder, Place};

use crate::{Ca, PATIENCE, Port, Server, Value, server_version, wait_for, wait_until, wait_within};

pub struct Deployment {
    nodes: Vec<Server>,
    sentinels: Vec<Server>,
    settings: DeploymentBuilder,
}

impl Deployment {
    /// A master, two replicas and three sentinels, with a down-after of one second.
    pub fn start() -> Self {
        Self::builder().start()
    }

    /// A master and one sentinel, for tests without a failover.
    pub fn single() -> Self {
        Self::builder()
            .replicas(0)
            .sentinels(1)
            .down_after(PATIENCE)
            .start()
    }

    pub fn builder() -> DeploymentBuilder {
        DeploymentBuilder::default()
    }

    /// The master's name in Sentinel.
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    pub fn nodes(&self) -> &[Server] {
        &self.nodes
    }

    pub fn node(&self, index: usize) -> &Server {
        &self.nodes[index]
    }

    pub fn sentinels(&self) -> &[Server] {
        &self.sentinels
    }

    pub fn sentinel(&self, index: usize) -> &Server {
        &self.sentinels[index]
    }

    /// The authority behind the deployment's certificates, if it speaks TLS.
    #[track_caller]
    pub fn ca(&self) -> &Ca {
        self.settings
            .ca
            .as_ref()
            .expect("the deployment has no TLS")
    }

    /// The node that the sentinel with the highest epoch names.
    #[track_caller]
    pub fn master(&self) -> &Server {
        wait_for("a sentinel to name the master", || self.elected())
    }

    /// Every node but the master.
    #[track_caller]
    pub fn replicas(&self) -> Vec<&Server> {
        let master = self.master();
        self.nodes.iter().filter(|node| *node != master).collect()
    }

    /// Runs `SENTINEL FAILOVER` on the sentinel `leader`, and returns the new master.
    ///
    /// The old master still says master then; [`Self::wait_settled`] waits for its demotion.
    #[track_caller]
    pub fn failover(&self, leader: usize) -> &Server {
        let old = self.begin_failover(leader);
        self.wait_switch(old)
    }

    /// Returns the old master as soon as the sentinel `leader` has accepted `SENTINEL FAILOVER`.
    #[track_caller]
    pub fn begin_failover(&self, leader: usize) -> &Server {
        let leader = self.sentinel(leader);
        // A leader that is behind would fail over a node that is no longer the master.
        let old = wait_for("the leader to know the master", || {
            self.elected()
                .filter(|master| self.named_by(leader) == Some(master))
        });
        wait_until("SENTINEL FAILOVER to be accepted", || {
            let reply = leader.client().call(["SENTINEL", "FAILOVER", self.name()]);
            let later = reply.is_error("NOGOODSLAVE") || reply.is_error("INPROG");
            assert!(
                reply == "OK" || later,
                "SENTINEL FAILOVER answered {reply:?}"
            );
            !later
        });
        old
    }

    /// Waits until every sentinel names one node other than `old`, and returns that node.
    #[track_caller]
    pub fn wait_switch(&self, old: &Server) -> &Server {
        // A split vote costs twice the failover timeout.
        let limit = PATIENCE + self.settings.down_after + 4 * self.settings.failover_timeout;
        wait_within(limit, "the sentinels to switch", || {
            self.agreed().filter(|new| *new != old)
        })
    }

    /// Waits until every node replicates from the master, and every sentinel could promote each.
    #[track_caller]
    pub fn wait_settled(&self) -> &Server {
        wait_within(2 * PATIENCE, "the topology to settle", || self.settled())
    }

    /// Waits until every replica that is connected has all that the master has now.
    #[track_caller]
    pub fn wait_replicated(&self) {
        let master = self.master();
        let replicas = self
            .nodes
            .iter()
            .filter(|node| node.replicates(master))
            .count();
        let mut client = master.client();
        // WAIT counts from this connection's last write, and PUBLISH is one that leaves no key.
        client.run("PUBLISH testkit mark");
        let limit = PATIENCE.as_millis() / 2;
        let confirmed = client.run(&format!("WAIT {replicas} {limit}")).int();
        assert!(
            confirmed >= replicas as i64,
            "{confirmed} of {replicas} replicas caught up"
        );
    }

    /// Starts one more sentinel, which finds its peers in the usual way.
    #[track_caller]
    pub fn add_sentinel(&mut self) -> &Server {
        let index = self.sentinels.len();
        let launch = self
            .settings
            .sentinel_launch(index, Port::reserve(), self.master(), &[]);
        self.sentinels.push(Server::spawn(launch));
        self.sentinels[index].wait_up();
        &self.sentinels[index]
    }

    /// Has the kit use this login on every server, so that a test can change the usual password.
    pub fn log_in_as(&mut self, user: &str, password: &str) {
        for server in self.nodes.iter_mut().chain(&mut self.sentinels) {
            server.log_in_as(user, password);
        }
    }

    /// Has Sentinel demote an old master after about 5 s, not 11 s, and see the result within 1 s.
    /// The timers are fixed before Redis 7.0.
    #[track_caller]
    pub fn hasten(&self) {
        if server_version().at_least(7, 0) {
            for sentinel in &self.sentinels {
                assert_eq!(
                    sentinel.run("SENTINEL DEBUG INFO-PERIOD 1000 PUBLISH-PERIOD 1000"),
                    "OK"
                );
            }
        }
    }

    /// Waits until this many proxies listen to the events of every sentinel.
    #[track_caller]
    pub fn wait_followed(&self, proxies: usize) {
        for sentinel in &self.sentinels {
            wait_until("proxies to subscribe to every sentinel", || {
                sentinel
                    .run("CLIENT LIST")
                    .text()
                    .matches(" flags=P")
                    .count()
                    >= proxies
            });
        }
    }

    /// Changes `down-after-milliseconds` on every sentinel.
    #[track_caller]
    pub fn set_down_after(&self, period: Duration) {
        let millis = period.as_millis().to_string();
        for sentinel in &self.sentinels {
            let command = [
                "SENTINEL",
                "SET",
                self.name(),
                "down-after-milliseconds",
                &millis,
            ];
            assert_eq!(sentinel.client().call(command), "OK");
        }
    }

    /// The node that one sentinel names, if it answers.
    pub fn named_by(&self, sentinel: &Server) -> Option<&Server> {
        match self.query(sentinel, "GET-MASTER-ADDR-BY-NAME")? {
            Value::Array(address) => self.node_at(&address[1]),
            _ => None,
        }
    }

    fn query(&self, sentinel: &Server, subcommand: &str) -> Option<Value> {
        sentinel.ask(["SENTINEL", subcommand, self.name()])
    }

    fn node_at(&self, port: &Value) -> Option<&Server> {
        self.nodes
            .iter()
            .find(|node| i64::from(node.port()) == port.int())
    }

    fn elected(&self) -> Option<&Server> {
        let views = self.sentinels.iter().filter_map(|sentinel| {
            let epoch = self.query(sentinel, "MASTER")?.field("config-epoch").int();
            Some((epoch, self.named_by(sentinel)?))
        });
        views.max_by_key(|(epoch, _)| *epoch).map(|(_, node)| node)
    }

    fn agreed(&self) -> Option<&Server> {
        let mut named = self
            .sentinels
            .iter()
            .filter_map(|sentinel| self.named_by(sentinel));
        let first = named.next()?;
        named.all(|node| node == first).then_some(first)
    }

    fn settled(&self) -> Option<&Server> {
        let master = self.agreed().filter(|master| master.is_master())?;
        // Sentinel kills a node's clients as it demotes that node, which is then not absent.
        let answers = |node: &Server| (0..2).any(|_| node.ask(["ROLE"]).is_some());
        let replicas: Vec<_> = self
            .nodes
            .iter()
            .filter(|node| *node != master && answers(node))
            .collect();
        let settled = replicas.iter().all(|replica| replica.replicates(master))
            && self
                .sentinels
                .iter()
                .all(|sentinel| self.is_content(sentinel, &replicas).unwrap_or(true));
        settled.then_some(master)
    }

    /// Whether `sentinel` sees a healthy master and these replicas, and runs no failover.
    fn is_content(&self, sentinel: &Server, replicas: &[&Server]) -> Option<bool> {
        let master = self.query(sentinel, "MASTER")?;
        let listed = self.query(sentinel, "SLAVES")?;
        let healthy = |replica: &&Server| {
            listed.items().iter().any(|entry| {
                self.node_at(entry.field("port")) == Some(replica)
                    && *entry.field("flags") == "slave"
                    && *entry.field("role-reported") == "slave"
                    && *entry.field("runid") != ""
            })
        };
        Some(
            *master.field("flags") == "master"
                && *master.field("runid") != ""
                && replicas.iter().all(healthy),
        )
    }
}
