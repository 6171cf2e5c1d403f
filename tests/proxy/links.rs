//! Which clients share an upstream connection, and how one is kept from stalling the others.

use std::collections::HashSet;
use std::time::Duration;

use testkit::{Client, Deployment, Monitor, PATIENCE, Proxy, Value, server_lacks, wait_until};

use crate::protocol::{assert_same_as_redis, commands, single};
use crate::proxy_for;

/// Longer than a shared link may owe a reply before others avoid it.
const STALL: Duration = Duration::from_millis(500);

#[test]
fn clients_share_a_link_exactly_when_their_identity_is_the_same() {
    let (redis, proxy) = single();
    assert_eq!(
        redis.master().run("ACL SETUSER app on >secret ~* +@all"),
        "OK"
    );
    let mut monitor = Monitor::start(redis.master());
    let mut groups =
        ["PING", "SELECT 1", "HELLO 3", "AUTH app secret"].map(|line| clients(&proxy, 10, &[line]));
    let links: HashSet<_> = groups
        .iter_mut()
        .map(|group| wait_shared(&mut monitor, group))
        .collect();
    assert_eq!(links.len(), groups.len(), "{links:?}");
}

#[test]
fn each_thread_has_one_link() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).args(["--threads", "3"]).start();
    let mut monitor = Monitor::start(redis.master());
    let mut clients = clients(&proxy, 60, &["PING"]);
    wait_until("three links", || {
        links(&mut monitor, &mut clients).len() == 3
    });
}

#[test]
fn a_librarys_handshake_leaves_the_link_shared() {
    let (redis, proxy) = single();
    let handshake = [
        "HELLO 3",
        "CLIENT SETINFO LIB-NAME kit",
        "CLIENT SETINFO LIB-VER 1.0",
        "CLIENT MAINT_NOTIFICATIONS ON",
        "NOSUCHCOMMAND",
    ];
    let mut group = clients(&proxy, 10, &handshake);
    group.extend(clients(&proxy, 1, &["HELLO 3"]));
    wait_shared(&mut Monitor::start(redis.master()), &mut group);
}

#[test]
fn a_client_has_a_private_link_only_while_it_needs_one() {
    let (redis, proxy) = single();
    let mut monitor = Monitor::start(redis.master());
    let mut pair = clients(&proxy, 2, &["PING"]);
    for (begin, end) in [
        ("WATCH need", "UNWATCH"),
        ("SUBSCRIBE need", "UNSUBSCRIBE"),
        ("BLPOP need 0.01", "PING"),
        ("CLIENT TRACKING ON", "CLIENT TRACKING OFF"),
    ] {
        let shared = wait_shared(&mut monitor, &mut pair);
        assert_eq!(pair[0].run(begin).error_code(), None);
        if begin.ends_with("ON") {
            assert_ne!(monitor.link_of(&mut pair[0]), shared, "{begin}");
        } else {
            assert_ne!(monitor.sender_of("\"need\""), shared, "{begin}");
        }
        assert_eq!(pair[0].run(end).error_code(), None);
    }
    wait_shared(&mut monitor, &mut pair);
}

#[test]
fn a_pipeline_keeps_its_order_while_it_changes_links() {
    let (redis, proxy) = single();
    let round = [
        "RPUSH l a",
        "BLPOP l 1",
        "INCR n",
        "WATCH n",
        "GET n",
        "MULTI",
        "INCR n",
        "EXEC",
        "GET n",
        "SUBSCRIBE c",
        "UNSUBSCRIBE c",
        "SELECT 1",
        "INCR n",
        "SELECT 0",
        "LLEN l",
    ];
    let requests = [commands(&["FLUSHALL"]), commands(&round).repeat(20)].concat();
    assert_same_as_redis(&redis, &proxy, &requests);
}

#[test]
fn a_blocked_client_stalls_nobody() {
    let (redis, proxy) = single();
    let (mut blocked, mut other) = (proxy.client(), proxy.client());
    blocked.send_all(&["BLPOP jobs 0"]);
    wait_blocked(&redis);
    assert_eq!(other.run("RPUSH jobs job"), 1);
    assert_eq!(blocked.read().texts(), ["jobs", "job"]);
}

#[test]
fn script_kill_does_not_queue_behind_the_script() {
    let (redis, proxy) = single();
    let master = redis.master();
    assert_eq!(master.run("CONFIG SET lua-time-limit 50"), "OK");
    let mut runner = proxy.client();
    let mut direct = master.client();
    for mut killer in [Some(proxy.client()), None] {
        killer
            .iter_mut()
            .for_each(|early| assert_eq!(early.run("PING"), "PONG"));
        runner.send(["EVAL", "while true do end", "0"]);
        wait_until("the master to be busy", || {
            direct.run("PING").is_error("BUSY")
        });
        // An operator's redis-cli connects only once the trouble has begun.
        assert_eq!(
            killer.unwrap_or_else(|| proxy.client()).run("SCRIPT KILL"),
            "OK"
        );
        assert!(matches!(runner.read(), Value::Error(text) if text.contains("killed")));
    }
}

#[test]
fn a_paused_write_delays_neither_reads_nor_the_unpause() {
    if server_lacks("CLIENT PAUSE WRITE", 6, 2) {
        return;
    }
    let (_redis, proxy) = single();
    let mut group = clients(&proxy, 3, &["PING"]);
    let [writer, reader, operator] = &mut group[..] else {
        unreachable!()
    };
    assert_eq!(operator.run("CLIENT PAUSE 600000 WRITE"), "OK");
    writer.send_all(&["SET k v"]);
    assert!(writer.is_silent_for(STALL));
    assert_eq!(reader.run("GET k"), Value::Null);
    assert_eq!(operator.run("CLIENT UNPAUSE"), "OK");
    assert_eq!(writer.read(), "OK");
}

#[test]
fn a_malformed_request_never_reaches_a_shared_link() {
    let (redis, proxy) = single();
    let mut monitor = Monitor::start(redis.master());
    let mut bystander = clients(&proxy, 1, &["PING"]);
    let link = wait_shared(&mut monitor, &mut bystander);
    let requests: [&[u8]; 7] = [
        b"*1\r\n+PING\r\n",
        b"*01\r\n$4\r\nPING\r\n",
        b"*1\r\n$-1\r\n",
        b"*1\r\n$04\r\nPING\r\n",
        b"*1\r\n$4\r\nPOST\r\n",
        b"*1\r\n$6\r\npost\0x\r\n",
        b"*2\r\n$3\r\nGET\r\n$100\r\nshort",
    ];
    for request in requests {
        let mut client = proxy.client();
        assert_eq!(client.run("PING"), "PONG");
        client.send_raw(request);
        client.close_write();
        client.read_to_end();
        assert_eq!(
            wait_shared(&mut monitor, &mut bystander),
            link,
            "after {}",
            request.escape_ascii()
        );
    }
}

#[test]
fn wait_counts_the_clients_own_write_and_stalls_nobody() {
    let redis = Deployment::builder()
        .replicas(1)
        .sentinels(1)
        .down_after(PATIENCE)
        .start();
    let proxy = proxy_for(&redis).start();
    let (mut writer, mut other) = (proxy.client(), proxy.client());
    redis.node(1).freeze();
    assert_eq!(writer.run("SET k v"), "OK");
    assert_eq!(writer.run("WAIT 1 100"), 0);

    writer.send_all(&["SET k w", "WAIT 1 0"]);
    wait_blocked(&redis);
    assert_eq!(other.run("GET k"), "w");
    redis.node(1).thaw();
    assert_eq!(writer.read(), "OK");
    assert_eq!(writer.read(), 1);
}

#[test]
fn an_idle_link_is_probed_and_its_death_costs_no_write() {
    let (redis, proxy) = single();
    let mut monitor = Monitor::start(redis.master());
    let mut client = clients(&proxy, 1, &["PING"]);
    let link = wait_shared(&mut monitor, &mut client);
    // The client is idle, so the next command on its link is the proxy's.
    monitor.sender_of(&format!("{link}]"));

    assert_eq!(redis.master().run(&format!("CLIENT KILL ADDR {link}")), 1);
    assert!(client[0].is_silent_for(STALL));
    assert_eq!(client[0].run("INCR n"), 1);
}

fn clients(proxy: &Proxy, count: usize, opening: &[&str]) -> Vec<Client> {
    let connect = |_| {
        let mut client = proxy.client();
        client.pipeline(opening);
        client
    };
    (0..count).map(connect).collect()
}

fn links(monitor: &mut Monitor, clients: &mut [Client]) -> HashSet<String> {
    clients
        .iter_mut()
        .map(|client| monitor.link_of(client))
        .collect()
}

/// Waits until the clients are on one link, and returns it. A return to it may lag.
#[track_caller]
fn wait_shared(monitor: &mut Monitor, clients: &mut [Client]) -> String {
    wait_until("the clients to share one link", || {
        links(monitor, clients).len() == 1
    });
    monitor.link_of(&mut clients[0])
}

#[track_caller]
fn wait_blocked(redis: &Deployment) {
    wait_until("a client to block", || {
        redis.node(0).info("blocked_clients").as_deref() == Some("1")
    });
}
