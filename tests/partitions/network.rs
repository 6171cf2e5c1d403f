//! A network in which each process has a namespace of its own, and links can be cut.
//!
//! The test's namespace routes between the hosts. Cuts apply only to routed packets, so the test
//! and its clients reach every host throughout.

use std::process::Command;
use std::sync::atomic::{AtomicU8, Ordering};
use std::{env, fs};

use testkit::Place;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Host {
    Node(usize),
    Sentinel(usize),
    Proxy,
}

pub const HOSTS: [Host; 7] = [
    Host::Node(0),
    Host::Node(1),
    Host::Node(2),
    Host::Sentinel(0),
    Host::Sentinel(1),
    Host::Sentinel(2),
    Host::Proxy,
];

/// It ends with the namespaces that the script made for the whole run.
pub struct Network {
    id: u8,
}

impl Network {
    pub fn new() -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        assert!(
            env::var_os("MASTERLINE_TEST_ISOLATED").is_some(),
            "these tests change the network, so run them with scripts/partitions"
        );
        fs::write("/proc/sys/net/ipv4/ip_forward", "1").expect("cannot route");
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let network = Self { id };
        for host in HOSTS {
            let (name, subnet) = (network.namespace(host), network.subnet(host));
            for line in [
                format!("netns add {name}"),
                format!("link add {name} up type veth peer name eth0 netns {name}"),
                format!("address add {subnet}.1/24 dev {name}"),
                format!("-n {name} address add {subnet}.2/24 dev eth0"),
                format!("-n {name} link set lo up"),
                format!("-n {name} link set eth0 up"),
                format!("-n {name} route add default via {subnet}.1"),
            ] {
                run("ip", &line);
            }
        }
        run("nft", &format!("add table ip t{id}"));
        let hook = "{ type filter hook forward priority 0; }";
        run("nft", &format!("add chain ip t{id} cuts {hook}"));
        network
    }

    pub fn place(&self, host: Host) -> Place {
        let prefix = ["ip", "netns", "exec", &self.namespace(host)];
        Place::new(&self.address(host), &prefix)
    }

    /// Drops the packets of each pair, from the first hosts to the second, all from one moment on.
    pub fn cut(&self, pairs: &[(&[Host], &[Host])]) {
        let set = |hosts: &[Host]| {
            let addresses: Vec<_> = hosts.iter().map(|host| self.address(*host)).collect();
            addresses.join(",")
        };
        let rules = pairs.iter().map(|(from, to)| {
            let (id, from, to) = (self.id, set(from), set(to));
            format!("add rule ip t{id} cuts ip saddr {{ {from} }} ip daddr {{ {to} }} drop; ")
        });
        run("nft", &rules.collect::<String>());
    }

    pub fn heal(&self) {
        run("nft", &format!("flush chain ip t{} cuts", self.id));
    }

    fn namespace(&self, host: Host) -> String {
        format!("n{}h{}", self.id, number(host))
    }

    fn subnet(&self, host: Host) -> String {
        format!("10.{}.{}", self.id, number(host))
    }

    fn address(&self, host: Host) -> String {
        format!("{}.2", self.subnet(host))
    }
}

fn number(host: Host) -> usize {
    HOSTS.iter().position(|each| *each == host).unwrap()
}

fn run(program: &str, line: &str) {
    let status = Command::new(program).args(line.split_whitespace()).status();
    assert!(
        status.is_ok_and(|status| status.success()),
        "{program} {line}"
    );
}
