//! More blocked workers than `maxclients`.

use testkit::{Client, Deployment, Load, Proxy, Server, server_lacks, wait_until};

use super::{Kind, Pair};
use crate::proxy_for;

const MAX_CLIENTS: usize = 200;
const REFUSAL: &[u8] = b"-ERR max number of clients reached\r\n";

fn deployment() -> testkit::DeploymentBuilder {
    let limit = format!("maxclients {MAX_CLIENTS}");
    Deployment::builder()
        .down_after(testkit::PATIENCE)
        .node_config(&limit)
}

#[test]
fn the_excess_gets_the_error_of_redis_and_the_deployment_keeps_its_slots() {
    if server_lacks("maxclients in INFO", 6, 2) {
        return;
    }
    let pair = Pair::on(deployment());
    let load = Load::builder(pair.a.endpoint()).start();
    let proxies = [&pair.a, &pair.b].into_iter().cycle();
    let mut workers: Vec<_> = proxies.take(300).map(Proxy::client).collect();
    workers
        .iter_mut()
        .for_each(|it| it.send_all(&["BLPOP jobs 0"]));
    let old = pair.redis.master();
    drop_refused(&mut workers, &mut old.client());
    assert!(
        workers.len() > MAX_CLIENTS * 2 / 3,
        "only {} are served",
        workers.len()
    );

    let new = pair.fail_over(Kind::Switchover);
    drop_refused(&mut workers, &mut new.client());
    assert!(
        workers.len() > MAX_CLIENTS * 2 / 3,
        "only {} are served",
        workers.len()
    );
    assert_eq!(pair.redis.wait_settled(), new);
    for node in [old, new] {
        assert_eq!(node.info("rejected_connections").unwrap(), "0");
    }
    assert_eq!(
        pair.b.client().pipeline(&["SELECT 3", "INCR newcomer"])[1],
        1
    );
    load.finish(&mut new.client()).assert_flawless();
}

#[test]
fn a_proxy_without_credentials_learns_the_limit_and_leaves_the_next_master_room() {
    let redis = deployment().password("secret").start();
    let proxy = proxy_for(&redis).start();
    let login = || proxy.endpoint().password("secret").connect();
    let mut direct = redis.master().client();
    let mut workers: Vec<_> = (0..300).map(|_| login()).collect();
    workers
        .iter_mut()
        .for_each(|it| it.send_all(&["BLPOP jobs 0"]));
    drop_refused(&mut workers, &mut direct);

    let new: &Server = redis.failover(1);
    drop_refused(&mut workers, &mut new.client());
    assert!(
        workers.len() > MAX_CLIENTS * 2 / 3,
        "only {} are served",
        workers.len()
    );
    assert_eq!(new.info("rejected_connections").unwrap(), "0");
}

/// Waits until each worker is blocked on the master or has been refused, and drops the latter.
fn drop_refused(workers: &mut Vec<Client>, master: &mut Client) {
    wait_until("each worker to be blocked or refused", || {
        workers.retain_mut(|worker| {
            let waiting = !worker.has_input();
            assert!(waiting || worker.read_raw() == REFUSAL);
            waiting
        });
        master.info("blocked_clients") == Some(workers.len().to_string())
    });
}
