//! When descriptors run out, whoever needs one more is told so, and all else goes on.

use std::time::Duration;

use testkit::{Client, Deployment, Place, Proxy, wait_for, wait_until};

use crate::corners::steady;
use crate::proxy_for;

const OPEN_FILES: usize = 256;
const FULL: &str = "ERR max number of clients reached";

fn cramped_proxy(redis: &Deployment) -> Proxy {
    let cap = format!("--nofile={OPEN_FILES}");
    proxy_for(redis)
        .place(Place::new("127.0.0.1", &["prlimit", &cap]))
        .start()
}

/// A new client that has had a reply, or none if it was refused and closed.
#[track_caller]
fn try_join(proxy: &Proxy) -> Option<Client> {
    let mut client = proxy.client();
    // The refusal may come before the request has left.
    let _ = client.try_send_raw(b"PING\r\n");
    let reply = client.read();
    if reply == "PONG" {
        return Some(client);
    }
    reply.assert_error(FULL);
    client.assert_closed();
    None
}

/// Has more clients block than can have a link. Returns the blocked ones and the refused ones.
#[track_caller]
fn block_until_full(redis: &Deployment, proxy: &Proxy) -> (Vec<Client>, Vec<Client>) {
    let join = |_| try_join(proxy).expect("a client was refused early");
    let clients: Vec<_> = (0..OPEN_FILES * 5 / 8).map(join).collect();
    let (mut blocked, mut refused) = (Vec::new(), Vec::new());
    for mut client in clients {
        client.send_all(&["BLPOP jobs 0"]);
        let answered = wait_for("BLPOP to block or be refused", || {
            let answered = !client.is_silent_for(Duration::from_millis(1));
            (answered || redis.node(0).blocked_clients() > blocked.len()).then_some(answered)
        });
        if answered {
            client.read().assert_error(FULL);
            refused.push(client);
        } else {
            blocked.push(client);
        }
    }
    assert!(!blocked.is_empty() && !refused.is_empty());
    (blocked, refused)
}

#[track_caller]
fn assert_full_and_healthy(proxy: &Proxy) {
    assert!(try_join(proxy).is_none(), "a newcomer found room");
    assert_eq!(proxy.get("/healthz").status, 200);
}

/// Fails over, and has every client write to the new master.
#[track_caller]
fn assert_follow_a_failover(redis: &Deployment, proxy: &Proxy, clients: &mut [Client]) {
    let master = redis.failover(0);
    let port = master.port().to_string();
    wait_until("the proxy to switch", || {
        clients[0].info("tcp_port").as_ref() == Some(&port)
    });
    assert_eq!(proxy.get("/healthz").status, 200);
    for (count, client) in (1..).zip(clients.iter_mut()) {
        assert_eq!(client.run("INCR after"), count);
    }
    assert_eq!(master.run("GET after").int(), clients.len() as i64);
}

#[test]
fn a_request_that_finds_no_link_is_refused_and_its_client_stays() {
    let redis = Deployment::single();
    let proxy = cramped_proxy(&redis);
    let (mut blocked, mut refused) = block_until_full(&redis, &proxy);
    assert_full_and_healthy(&proxy);

    for (client, pusher) in blocked.iter_mut().zip((0..refused.len()).cycle()) {
        assert_eq!(refused[pusher].run("RPUSH jobs one"), 1);
        assert_eq!(client.read().texts(), ["jobs", "one"]);
    }
    let replies = refused[0].pipeline(&["RPUSH jobs two", "BLPOP jobs 0"]);
    assert_eq!(replies[1].texts(), ["jobs", "two"]);
    drop((blocked, refused));
    proxy.wait_serving();
}

#[test]
fn a_failover_is_followed_while_blocked_clients_have_every_descriptor() {
    let redis = steady().replicas(1).sentinels(1).start();
    let proxy = cramped_proxy(&redis);
    let (_blocked, mut refused) = block_until_full(&redis, &proxy);
    assert_follow_a_failover(&redis, &proxy, &mut refused);
}

#[test]
fn a_failover_is_followed_while_idle_clients_have_every_descriptor() {
    let redis = steady().replicas(1).sentinels(1).start();
    let proxy = cramped_proxy(&redis);
    let mut clients: Vec<_> = (0..OPEN_FILES).map_while(|_| try_join(&proxy)).collect();
    assert!(
        clients.len() > OPEN_FILES / 2,
        "only {} got in",
        clients.len()
    );
    assert_full_and_healthy(&proxy);
    assert_follow_a_failover(&redis, &proxy, &mut clients);
}
