//! The config files of nodes and sentinels.

use std::net::IpAddr;

use super::builder::Tier;
use crate::server::Launch;
use crate::{DeploymentBuilder, Endpoint, Place, Port, Server, server_version};

impl DeploymentBuilder {
    pub(super) fn node_launch(&self, index: usize, port: Port, master: Option<&Server>) -> Launch {
        let mut launch = self.launch(&self.nodes, index, port);
        let config = &mut launch.config;
        config.extend(
            [
                "save \"\"",
                // A sync through a file starts at once; a diskless one waits for a one-second timer.
                "repl-diskless-sync no",
                "repl-diskless-sync-delay 0",
            ]
            .map(String::from),
        );
        config.push(format!("replica-announce-ip {}", launch.place.host));
        if server_version().at_least(7, 0) {
            config.push("enable-debug-command yes".into());
        }
        config.extend(
            self.nodes
                .password
                .iter()
                .map(|password| format!("masterauth {password:?}")),
        );
        config
            .extend(master.map(|master| format!("replicaof {} {}", master.host(), master.port())));
        config.extend_from_slice(&self.nodes.config);
        launch
    }

    pub(super) fn sentinel_launch(
        &self,
        index: usize,
        port: Port,
        master: &Server,
        known: &[String],
    ) -> Launch {
        let mut launch = Launch {
            sentinel: true,
            ..self.launch(&self.sentinels, index, port)
        };
        let name = self.quoted_name();
        let quorum = self.quorum.unwrap_or(self.sentinels.count / 2 + 1);
        let config = &mut launch.config;
        if master.host().parse::<IpAddr>().is_err() {
            config.push("sentinel resolve-hostnames yes".into());
        }
        config.extend([
            format!("sentinel announce-ip {}", launch.place.host),
            format!(
                "sentinel monitor {name} {} {} {quorum}",
                master.host(),
                master.port()
            ),
            format!(
                "sentinel down-after-milliseconds {name} {}",
                self.down_after.as_millis()
            ),
            format!(
                "sentinel failover-timeout {name} {}",
                self.failover_timeout.as_millis()
            ),
        ]);
        let password = self.nodes.password.iter();
        config.extend(password.map(|password| format!("sentinel auth-pass {name} {password:?}")));
        config.extend_from_slice(known);
        config.extend_from_slice(&self.sentinels.config);
        launch
    }

    pub(super) fn quoted_name(&self) -> String {
        format!("{:?}", self.name)
    }

    pub(super) fn place_of(&self, tier: &Tier, index: usize) -> Place {
        tier.places.get(&index).unwrap_or(&self.place).clone()
    }

    /// What nodes and sentinels have in common.
    fn launch(&self, tier: &Tier, index: usize, port: Port) -> Launch {
        let place = self.place_of(tier, index);
        let mut endpoint = Endpoint::tcp(port.on(&place.host));
        // `localhost` may resolve to either family, and not every program picks the same.
        let bind = if place.host == "localhost" {
            "127.0.0.1 -::1"
        } else {
            &place.host
        };
        let mut config = vec![format!("bind {bind}"), "protected-mode no".into()];
        match &self.ca {
            None => config.push(format!("port {port}")),
            Some(ca) => {
                let identity = ca.issue(&["localhost", &place.host]);
                config.extend([
                    "port 0".into(),
                    format!("tls-port {port}"),
                    format!("tls-cert-file {:?}", identity.cert),
                    format!("tls-key-file {:?}", identity.key),
                    format!("tls-ca-cert-file {:?}", ca.cert()),
                    format!(
                        "tls-auth-clients {}",
                        if self.client_certificates {
                            "yes"
                        } else {
                            "no"
                        }
                    ),
                    "tls-replication yes".into(),
                ]);
                endpoint = endpoint.tls(ca.client_config(Some(&identity)));
            }
        }
        if let Some(password) = &tier.password {
            config.push(format!("requirepass {password:?}"));
            endpoint = endpoint.password(password);
        }
        Launch {
            sentinel: false,
            place,
            port,
            endpoint,
            config,
        }
    }
}

pub(super) fn sentinel_id() -> String {
    (0..40).map(|_| fastrand::digit(16)).collect()
}
