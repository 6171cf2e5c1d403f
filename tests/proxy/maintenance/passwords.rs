//! Rotates every password as the manual says. Then everything restarts, so that each login is made
//! again, from what was saved.

use testkit::{Deployment, DeploymentBuilder, Endpoint, Server};

use super::script::{Operator, Task};
use super::{Traffic, deployment, restart_everything};
use crate::proxy_for;

const OLD: &str = "old";
/// With what a shell or `printf` could mangle.
const NEW: &str = r"-new%s\$secret*#1";
const ALL: &str = "~* &* +@all";
/// The test's own login, which does not change.
const OBSERVER: &str = "observer";

/// Who logs in as one user.
#[derive(Clone, Copy)]
enum Holder {
    Replicas,
    Sentinels,
    Peers,
    Proxies,
    Applications,
    Operator,
}

#[derive(Clone, Copy, PartialEq)]
enum Tier {
    Nodes,
    Sentinels,
}

struct Rotation<'a> {
    redis: &'a Deployment,
    operator: Operator<'a>,
    traffic: Traffic,
    rotated: Vec<(&'a [Server], &'a str)>,
}

impl<'a> Rotation<'a> {
    fn start(redis: &'a Deployment, proxy_user: &str, application_user: &str) -> Self {
        let proxy = || {
            let login =
                |leg| format!("{leg} = {{ username = '{proxy_user}', password_file = '{leg}' }}");
            (proxy_for(redis).route(&login("redis")))
                .route(&login("sentinel"))
                .file("redis", OLD)
                .file("sentinel", OLD)
        };
        let mut operator = Operator::new(redis);
        operator.redis_login = ["default", OLD];
        operator.sentinel_login = ["default", OLD];
        Self {
            redis,
            operator,
            traffic: Traffic::start_with(proxy, |endpoint| endpoint.user(application_user, OLD)),
            rotated: Vec::new(),
        }
    }

    fn rotate(&mut self, tier: Tier, user: &'a str, holders: &[Holder]) {
        let (servers, add, remove) = match tier {
            Tier::Nodes => (self.redis.nodes(), Task::AddOnNodes, Task::RemoveOnNodes),
            Tier::Sentinels => (
                self.redis.sentinels(),
                Task::AddOnSentinels,
                Task::RemoveOnSentinels,
            ),
        };
        self.run(add, user);
        for holder in holders {
            self.give(*holder, tier, user);
        }
        self.run(remove, user);
        self.rotated.push((servers, user));
    }

    fn give(&mut self, holder: Holder, tier: Tier, user: &'a str) {
        match (holder, tier) {
            (Holder::Replicas, _) => self.run(Task::GiveToReplicas, user),
            (Holder::Sentinels, _) => self.run(Task::GiveToSentinels, user),
            (Holder::Peers, _) => self.run(Task::GiveToPeers, user),
            (Holder::Proxies, Tier::Nodes) => self.give_to_proxies("redis"),
            (Holder::Proxies, Tier::Sentinels) => self.give_to_proxies("sentinel"),
            (Holder::Applications, _) => {
                (self.traffic).roll_out(self.redis, |endpoint| endpoint.user(user, NEW));
            }
            (Holder::Operator, Tier::Nodes) => self.operator.redis_login = [user, NEW],
            (Holder::Operator, Tier::Sentinels) => self.operator.sentinel_login = [user, NEW],
        }
    }

    fn give_to_proxies(&self, file: &str) {
        for proxy in &self.traffic.proxies {
            let (file, admin) = (proxy.dir().join(file), proxy.admin_address());
            let file = file.to_str().unwrap();
            let variables = [("FILE", file), ("ADMIN", &admin), ("NEW", NEW)];
            self.operator.run(Task::GiveToProxy, &variables);
        }
    }

    fn run(&self, task: Task, user: &str) {
        self.operator.run(task, &[("ACCOUNT", user), ("NEW", NEW)]);
    }

    fn finish(self) {
        restart_everything(self.redis, &self.operator);
        self.traffic.assert_flawless(self.redis);
        for server in self.redis.nodes().iter().chain(self.redis.sentinels()) {
            assert_eq!(
                server.run("ACL LOG").items(),
                [""; 0],
                "{server:?} refused someone"
            );
        }
        for (servers, user) in self.rotated {
            for server in servers {
                let log_in = |password| Endpoint::tcp(server.address()).user(user, password);
                assert!(log_in(NEW).try_connect().is_ok(), "{user} on {server:?}");
                assert!(log_in(OLD).try_connect().is_err(), "{user} on {server:?}");
            }
        }
    }
}

fn secured(adjust: impl FnOnce(DeploymentBuilder) -> DeploymentBuilder) -> Option<Deployment> {
    let mut redis = deployment(|builder| {
        adjust(builder.password(OLD).sentinel_password(OLD))
            .user(OBSERVER, OBSERVER, ALL)
            .sentinel_user(OBSERVER, OBSERVER, ALL)
    })?;
    redis.log_in_as(OBSERVER, OBSERVER);
    Some(redis)
}

#[test]
fn a_requirepass_that_everyone_shares_is_rotated() {
    use Holder::{Applications, Operator, Peers, Proxies, Replicas, Sentinels};
    let Some(redis) = secured(|builder| builder) else {
        return;
    };
    let mut rotation = Rotation::start(&redis, "default", "default");
    let everyone = [Replicas, Sentinels, Proxies, Applications, Operator];
    rotation.rotate(Tier::Nodes, "default", &everyone);
    rotation.rotate(Tier::Sentinels, "default", &[Peers, Proxies, Operator]);
    rotation.finish();
}

#[test]
fn the_password_of_each_acl_user_is_rotated() {
    let on_nodes = [
        ("replica", Holder::Replicas),
        ("sentinel", Holder::Sentinels),
        ("masterline", Holder::Proxies),
        ("app", Holder::Applications),
    ];
    let on_sentinels = [("peer", Holder::Peers), ("masterline", Holder::Proxies)];
    let Some(redis) = secured(|mut builder| {
        for (user, _) in on_nodes {
            builder = builder.user(user, OLD, ALL);
        }
        for (user, _) in on_sentinels {
            builder = builder.sentinel_user(user, OLD, ALL);
        }
        (builder.node_config("masteruser replica"))
            .sentinel_config("sentinel auth-user mymaster sentinel")
            .sentinel_config("sentinel sentinel-user peer")
            .sentinel_config(&format!("sentinel sentinel-pass {OLD}"))
    }) else {
        return;
    };
    let mut rotation = Rotation::start(&redis, "masterline", "app");
    for (user, holder) in on_nodes {
        rotation.rotate(Tier::Nodes, user, &[holder]);
    }
    for (user, holder) in on_sentinels {
        rotation.rotate(Tier::Sentinels, user, &[holder]);
    }
    rotation.finish();
}
