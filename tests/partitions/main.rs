//! Network partitions under load, with every acknowledged write checked.
//!
//! These tests need root, so `scripts/partitions` runs them and `cargo test` does not.

mod network;

use std::time::{Duration, Instant};

use network::Host::{Node, Sentinel};
use network::{HOSTS, Host, Network};
use testkit::{Deployment, DeploymentBuilder, Load, Proxy, Report, wait_until};

const MASTER: Host = Node(0);
const PROXY: Host = Host::Proxy;
const ASYNC: &str = "async";
const REPLICATED: &str = "replicated";
/// Acknowledged writes may be lost for this long after a cut that leaves the proxy in a minority.
const CUT_OFF: Duration = Duration::from_millis(750);
/// The same, after a cut that the proxy can learn of only from the sentinels.
const BYSTANDER: Duration = Duration::from_secs(2);

#[test]
fn the_proxy_is_cut_off_with_the_master() {
    split(ASYNC, &[PROXY, MASTER]).assert_loss_ends_within(CUT_OFF);
}

#[test]
fn a_replica_and_a_sentinel_are_on_the_minority_side() {
    split(ASYNC, &[PROXY, MASTER, Node(1), Sentinel(0)]).assert_loss_ends_within(CUT_OFF);
}

#[test]
fn only_the_master_is_cut_off() {
    bystander(ASYNC, &[MASTER]).assert_loss_ends_within(BYSTANDER);
}

#[test]
fn only_the_master_and_a_replica_are_cut_off() {
    bystander(ASYNC, &[MASTER, Node(1)]).assert_loss_ends_within(BYSTANDER);
}

#[test]
fn packets_leave_the_minority_and_none_come_back() {
    let (stage, minority) = (Stage::start(ASYNC), [PROXY, MASTER]);
    let cut = stage.cut(&[(&others(&minority), &minority)]);
    stage.wait_switch();
    stage.heal(cut).assert_loss_ends_within(CUT_OFF);
}

#[test]
fn packets_reach_the_minority_and_none_leave_it() {
    let (stage, minority) = (Stage::start(ASYNC), [PROXY, MASTER]);
    let cut = stage.cut(&[(&minority, &others(&minority))]);
    stage.wait_switch();
    stage.heal(cut).assert_loss_ends_within(CUT_OFF);
}

#[test]
fn the_cut_outlasts_repl_timeout() {
    let deployment = Deployment::builder()
        .node_config("repl-timeout 4")
        .node_config("repl-ping-replica-period 1");
    let (stage, minority) = (Stage::on(deployment, ASYNC), [PROXY, MASTER, Node(1)]);
    let cut = stage.separate(&minority, &others(&minority));
    wait_until("the master to forget the far replica", || {
        stage.redis.node(0).info("connected_slaves").unwrap() == "1"
    });
    stage.wait_switch();
    let mut writer = stage.proxy.client();
    writer.send_all(&["SET late write"]);
    assert!(writer.is_silent_for(Duration::from_secs(2)));
    stage.heal(cut).assert_loss_ends_within(CUT_OFF);
}

#[test]
fn apps_carry_on_while_the_proxy_is_cut_off_from_the_sentinels() {
    let stage = Stage::start(ASYNC);
    let cut = stage.separate(&[PROXY], &[0, 1, 2].map(Sentinel));
    stage.proxy.wait_metric("masterline_guard_replicas", 2.0);
    let goal = stage.load.acknowledged() + 1000;
    wait_until("writes under the guard", || {
        stage.load.acknowledged() >= goal
    });
    stage.heal(cut).report.assert_flawless();
}

#[test]
fn a_cut_between_the_proxy_and_the_master_loses_nothing() {
    let stage = Stage::start(ASYNC);
    let cut = stage.separate(&[PROXY], &[MASTER]);
    stage
        .proxy
        .wait_metric(r#"masterline_route_state{state="no_master"}"#, 1.0);
    stage.heal(cut).assert_nothing_lost();
}

#[test]
fn replicated_loses_nothing_when_the_proxy_is_cut_off_with_the_master() {
    split(REPLICATED, &[PROXY, MASTER]).assert_nothing_lost();
}

#[test]
fn replicated_loses_nothing_with_a_replica_on_the_minority_side() {
    split(REPLICATED, &[PROXY, MASTER, Node(1), Sentinel(0)]).assert_nothing_lost();
}

#[test]
fn replicated_loses_nothing_when_only_the_master_and_a_replica_are_cut_off() {
    bystander(REPLICATED, &[MASTER, Node(1)]).assert_nothing_lost();
}

/// Cuts `minority` off from all others until they have a new master.
fn split(durability: &str, minority: &[Host]) -> Outcome {
    let stage = Stage::start(durability);
    let cut = stage.separate(minority, &others(minority));
    stage.wait_switch();
    stage.heal(cut)
}

/// Like [`split`], but the proxy reaches everyone, so writes resume before the cut heals.
fn bystander(durability: &str, minority: &[Host]) -> Outcome {
    let stage = Stage::start(durability);
    let cut = stage.separate(minority, &others(&[minority, &[PROXY]].concat()));
    stage.wait_switch();
    stage
        .proxy
        .wait_metric(r#"masterline_failovers_total{kind="unplanned"}"#, 1.0);
    if durability == ASYNC {
        stage.load.wait_flowing();
    }
    stage.heal(cut)
}

fn others(hosts: &[Host]) -> Vec<Host> {
    HOSTS.into_iter().filter(|h| !hosts.contains(h)).collect()
}

struct Stage {
    load: Load,
    proxy: Proxy,
    redis: Deployment,
    network: Network,
}

struct Outcome {
    cut: Instant,
    report: Report,
}

impl Stage {
    fn start(durability: &str) -> Self {
        Self::on(Deployment::builder(), durability)
    }

    fn on(mut deployment: DeploymentBuilder, durability: &str) -> Self {
        let network = Network::new();
        for index in 0..3 {
            deployment = deployment
                .place_node(index, network.place(Node(index)))
                .place_sentinel(index, network.place(Sentinel(index)));
        }
        // The failover must come late enough that it is the guard which ends the loss.
        let redis = deployment.down_after(Duration::from_secs(4)).start();
        redis.hasten();
        let proxy = Proxy::builder(env!("CARGO_BIN_EXE_masterline"))
            .follow(&redis)
            .place(network.place(PROXY))
            .route("allow_passwordless_remote = true\nhold_timeout = '55s'")
            .route(&format!("durability = '{durability}'"))
            .start();
        proxy.wait_metric("masterline_sentinels_agreeing", 3.0);
        let load = Load::builder(proxy.endpoint()).start();
        redis.wait_replicated();
        Self {
            load,
            proxy,
            redis,
            network,
        }
    }

    /// Returns a time by which the cut was in place.
    fn cut(&self, pairs: &[(&[Host], &[Host])]) -> Instant {
        self.network.cut(pairs);
        Instant::now()
    }

    fn separate(&self, one: &[Host], other: &[Host]) -> Instant {
        self.cut(&[(one, other), (other, one)])
    }

    /// The last sentinel is never on the minority side.
    fn wait_switch(&self) {
        wait_until("the majority to switch", || {
            let named = self.redis.named_by(self.redis.sentinel(2));
            named.is_some_and(|master| master != self.redis.node(0))
        });
    }

    fn heal(self, cut: Instant) -> Outcome {
        self.network.heal();
        let master = self.redis.wait_settled();
        self.load.wait_flowing();
        let report = self.load.finish(&mut master.client());
        Outcome { cut, report }
    }
}

impl Outcome {
    #[track_caller]
    fn assert_loss_ends_within(&self, limit: Duration) {
        let Self { cut, report } = self;
        report.assert_only_in_doubt();
        let last = report
            .lost_at
            .last()
            .map_or(Duration::ZERO, |at| *at - *cut);
        println!("the last lost write was acknowledged {last:.2?} after the cut: {report}");
        assert!(last <= limit);
    }

    #[track_caller]
    fn assert_nothing_lost(&self) {
        self.report.assert_only_in_doubt();
        assert_eq!(self.report.lost, 0, "{}", self.report);
    }
}
