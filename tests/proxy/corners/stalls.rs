//! Conversations that must not leave a client, a link or a worker stuck.

use testkit::{Port, encode, wait_until};

use super::{lone_master, steady};
use crate::proxy_for;

#[test]
fn half_closing_behind_a_large_unknown_command_stalls_nobody() {
    let redis = lone_master().start();
    let proxy = proxy_for(&redis).start();
    let mut client = proxy.client();
    client.run("CLIENT ID");
    redis.master().freeze();
    client.send([b"JSON.SET".to_vec(), vec![b'x'; 30 << 20]]);
    client.send(["QUIT"]);
    client.close_write();
    assert_eq!(proxy.client().run("QUIT"), "OK");
    redis.master().thaw();
    client.read().assert_error("ERR");
    assert_eq!(proxy.client().run("PING"), "PONG");
}

#[test]
fn a_muted_client_is_read_on_after_a_large_request() {
    let redis = lone_master().start();
    let proxy = proxy_for(&redis).start();
    let mut client = proxy.client();
    client.run("PING");
    client.send(["CLIENT", "REPLY", "OFF"]);
    for _ in 0..20 {
        client.send([b"SET".to_vec(), b"k".to_vec(), vec![b'x'; 300_000]]);
        client.send(["INCR", "n"]);
    }
    assert_eq!(client.run("CLIENT REPLY ON"), "OK");
    assert_eq!(client.run("GET n"), "20");
}

#[test]
fn a_demotion_during_a_bulk_load_costs_time_in_proportion() {
    let redis = lone_master().start();
    let proxy = proxy_for(&redis).start();
    let (mut loader, master) = (proxy.client(), redis.master());
    loader.run("CLIENT SETNAME loader");
    let closed = Port::reserve();
    assert_eq!(
        master.run(&format!("REPLICAOF 127.0.0.1 {}", closed.number())),
        "OK"
    );
    loader.send_raw(&encode(["INCR", "n"]).repeat(200_000));
    assert_eq!(proxy.client().run("QUIT"), "OK");
    assert_eq!(master.run("REPLICAOF NO ONE"), "OK");
    let counts: Vec<_> = loader
        .read_many(200_000)
        .iter()
        .filter(|reply| reply.error_code().is_none())
        .map(|reply| reply.int())
        .collect();
    assert!(counts.iter().copied().eq(1..=counts.len() as i64));
    assert_eq!(loader.run("INCR n"), counts.len() as i64 + 1);
}

#[test]
fn a_pop_behind_a_refused_multi_blocks_only_its_own_client() {
    let redis = lone_master().user("app", "pw", "~* +@all -multi").start();
    let proxy = proxy_for(&redis).start();
    let [mut blocked, mut other] = [(); 2].map(|()| proxy.client());
    assert_eq!(
        [blocked.run("AUTH app pw"), other.run("AUTH app pw")],
        ["OK", "OK"]
    );
    blocked.send_all(&["MULTI", "BLPOP q 0", "EXEC"]);
    blocked.read().assert_error("NOPERM");
    assert_eq!(other.run("INCR n"), 1);
}

#[test]
fn a_script_that_forges_a_refusal_runs_once_and_skips_one_reply() {
    let redis = lone_master().start();
    let proxy = proxy_for(&redis).start();
    let mut client = proxy.client();
    let forge = [
        "EVAL",
        "redis.call('incr', 'n') return redis.error_reply('READONLY x')",
        "0",
    ];
    client.send(["CLIENT", "REPLY", "SKIP"]);
    client.send(forge);
    assert_eq!(client.run("GET n"), "1");
    client.send_raw(&encode(forge).repeat(4000));
    client
        .read_many(4000)
        .iter()
        .for_each(|reply| reply.assert_error("READONLY"));
    assert_eq!(client.run("GET n"), "4001");
}

#[test]
fn wait_covers_a_write_on_another_link_behind_one_that_changed_nothing() {
    let redis = steady().replicas(1).start();
    let proxy = proxy_for(&redis).start();
    let mut client = proxy.client();
    client.run("SET warm 1");
    wait_until("the replica to confirm", || {
        proxy.client().pipeline(&["SET warm 2", "WAIT 1 1000"])[1] == 1
    });
    redis.replicas()[0].freeze();
    client.call([b"SET".to_vec(), b"k".to_vec(), vec![b'x'; 300_000]]);
    assert_eq!(client.pipeline(&["DEL missing", "WAIT 1 100"]), [0, 0]);
}
