//! The choices for a [`Deployment`], and the order in which it starts.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::process::Command;
use std::time::Duration;

use super::config::sentinel_id;
use crate::{Ca, Deployment, Port, Server, server_version, wait_until};

/// Where one process runs.
#[derive(Clone, Debug)]
pub struct Place {
    /// The IP address or name that it binds and announces.
    pub host: String,
    /// A command that it runs through, and that must `exec` it: `ip netns exec a`, `taskset -c 1`.
    pub prefix: Vec<String>,
}

impl Place {
    pub fn new(host: &str, prefix: &[&str]) -> Self {
        Self {
            host: host.into(),
            prefix: prefix.iter().map(ToString::to_string).collect(),
        }
    }

    /// A command that runs `program` here.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let Some((first, rest)) = self.prefix.split_first() else {
            return Command::new(program);
        };
        let mut command = Command::new(first);
        command.args(rest).arg(program);
        command
    }
}

impl Default for Place {
    fn default() -> Self {
        Self::new("127.0.0.1", &[])
    }
}

/// What nodes and sentinels each have their own of.
#[derive(Default)]
pub(super) struct Tier {
    pub count: usize,
    pub password: Option<String>,
    pub config: Vec<String>,
    pub places: HashMap<usize, Place>,
}

pub struct DeploymentBuilder {
    pub(super) name: String,
    pub(super) nodes: Tier,
    pub(super) sentinels: Tier,
    pub(super) place: Place,
    pub(super) quorum: Option<usize>,
    pub(super) down_after: Duration,
    pub(super) failover_timeout: Duration,
    pub(super) ca: Option<Ca>,
    pub(super) client_certificates: bool,
    master_port: Option<u16>,
}

impl Default for DeploymentBuilder {
    fn default() -> Self {
        Self {
            name: "mymaster".into(),
            nodes: Tier {
                count: 3,
                ..Tier::default()
            },
            sentinels: Tier {
                count: 3,
                ..Tier::default()
            },
            place: Place::default(),
            quorum: None,
            down_after: Duration::from_secs(1),
            failover_timeout: Duration::from_secs(10),
            ca: None,
            client_certificates: false,
            master_port: None,
        }
    }
}

impl DeploymentBuilder {
    pub fn name(mut self, name: &str) -> Self {
        self.name = name.into();
        self
    }

    pub fn replicas(mut self, count: usize) -> Self {
        self.nodes.count = count + 1;
        self
    }

    pub fn sentinels(mut self, count: usize) -> Self {
        self.sentinels.count = count;
        self
    }

    /// The default is a majority of the sentinels.
    pub fn quorum(mut self, quorum: usize) -> Self {
        self.quorum = Some(quorum);
        self
    }

    pub fn down_after(mut self, period: Duration) -> Self {
        self.down_after = period;
        self
    }

    pub fn failover_timeout(mut self, period: Duration) -> Self {
        self.failover_timeout = period;
        self
    }

    pub fn master_port(mut self, port: u16) -> Self {
        self.master_port = Some(port);
        self
    }

    /// Adds a line to every node's config file. It overrides the defaults.
    pub fn node_config(mut self, line: &str) -> Self {
        self.nodes.config.push(line.into());
        self
    }

    /// Adds a line to every sentinel's config file. It overrides the defaults.
    pub fn sentinel_config(mut self, line: &str) -> Self {
        self.sentinels.config.push(line.into());
        self
    }

    /// `requirepass` on the nodes. Replicas, sentinels and [`Server::client`] use it.
    pub fn password(mut self, password: &str) -> Self {
        self.nodes.password = Some(password.into());
        self
    }

    /// `requirepass` on the sentinels. Their peers and [`Server::client`] use it.
    pub fn sentinel_password(mut self, password: &str) -> Self {
        self.sentinels.password = Some(password.into());
        self
    }

    /// An ACL user on every node: `user("app", "secret", "~* +@all")`.
    pub fn user(self, name: &str, password: &str, rules: &str) -> Self {
        self.node_config(&acl_line(name, password, rules))
    }

    /// An ACL user on every sentinel, from Redis 6.2 on.
    pub fn sentinel_user(self, name: &str, password: &str, rules: &str) -> Self {
        self.sentinel_config(&acl_line(name, password, rules))
    }

    /// Nodes and sentinels speak only TLS, with certificates from [`Deployment::ca`].
    ///
    /// Sentinel has one switch for its links to nodes and to peers, so the two go together.
    pub fn tls(mut self) -> Self {
        self.ca = Some(Ca::generate());
        self
    }

    /// Like [`Self::tls`], and every client must present a certificate.
    pub fn mutual_tls(mut self) -> Self {
        self.client_certificates = true;
        self.tls()
    }

    /// Everything runs on `::1`.
    pub fn ipv6(mut self) -> Self {
        self.place.host = "::1".into();
        self
    }

    /// Everything is announced as `localhost`, from Redis 6.2 on.
    pub fn hostnames(mut self) -> Self {
        self.place.host = "localhost".into();
        self.sentinel_config("sentinel announce-hostnames yes")
    }

    /// Where every process runs that has no place of its own.
    pub fn place(mut self, place: Place) -> Self {
        self.place = place;
        self
    }

    pub fn place_node(mut self, index: usize, place: Place) -> Self {
        self.nodes.places.insert(index, place);
        self
    }

    pub fn place_sentinel(mut self, index: usize, place: Place) -> Self {
        self.sentinels.places.insert(index, place);
        self
    }

    /// Returns once the deployment could fail over.
    #[track_caller]
    pub fn start(self) -> Deployment {
        let nodes = self.start_nodes();
        let sentinels = self.start_sentinels(&nodes);
        let deployment = Deployment {
            nodes,
            sentinels,
            settings: self,
        };
        if !deployment.sentinels.is_empty() {
            deployment.wait_settled();
        }
        deployment
    }

    #[track_caller]
    fn start_nodes(&self) -> Vec<Server> {
        let port = self.master_port.map_or_else(Port::reserve, Port::exactly);
        let master = Server::spawn(self.node_launch(0, port, None));
        // A replica that finds no master tries again only after a second.
        master.wait_up();
        let replicas: Vec<_> = (1..self.nodes.count)
            .map(|index| Server::spawn(self.node_launch(index, Port::reserve(), Some(&master))))
            .collect();
        for replica in &replicas {
            replica.wait_alive("to replicate", || replica.replicates(&master));
        }
        wait_until("the master to stream to its replicas", || {
            let info = master.ask(["INFO", "replication"]);
            info.is_some_and(|info| info.text().matches("state=online").count() == replicas.len())
        });
        [master].into_iter().chain(replicas).collect()
    }

    /// Each sentinel is told of the replicas and of its peers, which saves seconds of discovery.
    #[track_caller]
    fn start_sentinels(&self, nodes: &[Server]) -> Vec<Server> {
        let name = self.quoted_name();
        let ports: Vec<_> = (0..self.sentinels.count).map(|_| Port::reserve()).collect();
        let ids: Vec<_> = ports.iter().map(|_| sentinel_id()).collect();
        let peers: Vec<_> = (0..ports.len())
            .map(|index| {
                let host = self.place_of(&self.sentinels, index).host;
                format!(
                    "sentinel known-sentinel {name} {host} {} {}",
                    ports[index], ids[index]
                )
            })
            .collect();
        let replicas = nodes[1..].iter().map(|node| {
            format!(
                "sentinel known-replica {name} {} {}",
                node.host(),
                node.port()
            )
        });
        let sentinels: Vec<_> = (ports.into_iter().enumerate())
            .map(|(index, port)| {
                let mut known = peers.clone();
                known[index] = format!("sentinel myid {}", ids[index]);
                known.extend(replicas.clone());
                Server::spawn(self.sentinel_launch(index, port, &nodes[0], &known))
            })
            .collect();
        for sentinel in &sentinels {
            sentinel.wait_up();
        }
        for sentinel in &sentinels {
            sentinel.wait_alive("to reach its peers", || {
                let peers = sentinel.ask(["SENTINEL", "SENTINELS", &self.name]);
                peers.is_some_and(|peers| {
                    peers
                        .items()
                        .iter()
                        .all(|peer| *peer.field("flags") == "sentinel")
                })
            });
        }
        sentinels
    }
}

/// Redis 6.0 has no rules for channels, and rejects them.
fn acl_line(name: &str, password: &str, rules: &str) -> String {
    let known = |rule: &&str| {
        server_version().at_least(6, 2) || !(rule.starts_with('&') || rule.ends_with("channels"))
    };
    let rules: Vec<_> = rules.split_whitespace().filter(known).collect();
    format!("user {name} on >{password} {}", rules.join(" "))
}
