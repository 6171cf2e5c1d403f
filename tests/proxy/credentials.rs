//! Redis alone decides who gets in, and the proxy needs no credentials of its own.

use testkit::{Deployment, Load, Monitor, PATIENCE, Value, encode, server_lacks};

use crate::protocol::{assert_same_as_redis, commands, single};
use crate::proxy_for;

const OWN_PASSWORD: &str = "[route.redis]\npassword = 'secret'";

#[test]
fn a_revoked_password_is_refused_while_its_link_lives_on() {
    let (redis, proxy) = single();
    assert_eq!(redis.master().run("ACL SETUSER app on >old ~* +@all"), "OK");
    let mut early = proxy.endpoint().user("app", "old").connect();
    assert_eq!(early.run("INCR n"), 1);

    assert_eq!(redis.master().run("ACL SETUSER app <old >new"), "OK");
    proxy.client().run("AUTH app old").assert_error("WRONGPASS");
    proxy
        .client()
        .run("HELLO 2 AUTH app old")
        .assert_error("WRONGPASS");
    early.run("AUTH app old").assert_error("WRONGPASS");
    assert_eq!(early.run("INCR n"), 2);
    assert_eq!(
        proxy.endpoint().user("app", "new").connect().run("INCR n"),
        3
    );
}

#[test]
fn a_link_from_before_requirepass_admits_no_stranger() {
    let (redis, proxy) = single();
    let mut early = proxy.client();
    assert_eq!(early.run("SET k v"), "OK");

    assert_eq!(redis.node(0).run("CONFIG SET requirepass secret"), "OK");
    let mut stranger = proxy.client();
    for reply in stranger.pipeline(&["GET k", "SET k stolen", "PING", "SELECT 1"]) {
        reply.assert_error("NOAUTH");
    }
    assert_eq!(early.run("GET k"), "v");
    assert_eq!(stranger.run("AUTH secret"), "OK");
    assert_eq!(stranger.run("GET k"), "v");
}

#[test]
fn a_disabled_default_user_admits_no_stranger() {
    let (redis, proxy) = single();
    let mut early = proxy.client();
    assert_eq!(early.run("SET k v"), "OK");
    assert_eq!(redis.node(0).run("ACL SETUSER default off"), "OK");
    proxy.client().run("GET k").assert_error("NOAUTH");
}

#[test]
fn a_client_that_owes_auth_is_treated_as_on_redis() {
    let redis = Deployment::builder()
        .replicas(0)
        .sentinels(1)
        .password("secret")
        .start();
    for route in ["", OWN_PASSWORD] {
        let proxy = proxy_for(&redis).route(route).start();
        assert_eq!(
            proxy.endpoint().password("secret").connect().run("SET k v"),
            "OK"
        );
        for requests in [
            commands(&[
                "AUTH wrong",
                "PING",
                "MULTI",
                "SUBSCRIBE c",
                "HELLO 3",
                "GET k",
            ]),
            commands(&["GET k", "AUTH secret", "GET k", "RESET", "GET k"]),
            [encode(["AUTH", "secret"]), encode(["MGET"; 50])].concat(),
        ] {
            assert_same_as_redis(&redis, &proxy, &requests);
        }
        for (claim, kind) in [("*11", "multibulk"), ("*2\r\n$4\r\nECHO\r\n$16385", "bulk")] {
            let mut client = proxy.client();
            client.send_raw(format!("{claim}\r\n").as_bytes());
            client.read().assert_error(&format!(
                "ERR Protocol error: unauthenticated {kind} length"
            ));
            client.assert_closed();
        }
    }
}

#[test]
fn one_clients_auth_lets_no_other_in() {
    let redis = Deployment::builder()
        .replicas(0)
        .sentinels(1)
        .password("secret")
        .start();
    let proxy = proxy_for(&redis).start();
    let (mut member, mut stranger) = (proxy.client(), proxy.client());
    member.run("GET k").assert_error("NOAUTH");
    stranger.run("GET k").assert_error("NOAUTH");
    assert_eq!(member.run("AUTH secret"), "OK");
    assert_eq!(member.run("SET k v"), "OK");
    stranger.run("GET k").assert_error("NOAUTH");
}

#[test]
fn logins_that_arrive_together_each_get_their_own_verdict() {
    let redis = Deployment::builder()
        .replicas(0)
        .sentinels(1)
        .password("secret")
        .start();
    let proxy = proxy_for(&redis).start();
    for _ in 0..5 {
        let mut clients: Vec<_> = (0..60)
            .map(|index| (proxy.client(), index % 3 == 0))
            .collect();
        // They all wait in the proxy's sockets, and so reach Redis in as few writes as it likes.
        proxy.freeze();
        for (client, member) in &mut clients {
            client.send_all(&[if *member { "AUTH secret" } else { "AUTH guess" }, "INCR n"]);
        }
        proxy.thaw();
        for (client, member) in &mut clients {
            let replies = client.read_many(2);
            let codes = [replies[0].error_code(), replies[1].error_code()];
            assert_eq!(
                codes,
                if *member {
                    [None, None]
                } else {
                    [Some("WRONGPASS"), Some("NOAUTH")]
                }
            );
        }
    }
    assert_eq!(redis.node(0).run("GET n"), "100");
}

/// Redis 8 gives no reply to a refused login while it owes others on the same connection.
#[test]
fn a_refused_login_amid_other_traffic_shifts_nobodys_replies() {
    let (redis, proxy) = single();
    assert_eq!(
        redis.node(0).run("ACL SETUSER app on >secret ~* +@all"),
        "OK"
    );
    let load = Load::builder(proxy.endpoint()).pipeline(16).start();
    let mut client = proxy.client();
    for login in ["AUTH app guess", "HELLO 2 AUTH app guess"].repeat(50) {
        let replies = client.pipeline(&["PING", login, "ACL WHOAMI"]);
        replies[1].assert_error("WRONGPASS");
        assert_eq!(replies[2], "default");
    }
    load.finish(&mut redis.node(0).client()).assert_flawless();
}

#[test]
fn a_client_that_the_new_master_refuses_is_closed() {
    let redis = Deployment::start();
    // ACLs are not replicated, so only this node knows the user.
    assert_eq!(
        redis.master().run("ACL SETUSER app on >secret ~* +@all"),
        "OK"
    );
    let proxy = proxy_for(&redis).start();
    let mut client = proxy.endpoint().user("app", "secret").connect();
    assert_eq!(client.run("SET before 1"), "OK");

    let master = redis.failover(0);
    assert_eq!(proxy.client().run("SET bystander 1"), "OK");
    let reply = client.try_call(["SET", "after", "1"]);
    assert!(!reply.is_ok_and(|reply| reply.error_code().is_none()));
    client.assert_closed();
    assert_eq!(master.run("GET after"), Value::Null);
}

#[test]
fn the_proxys_own_user_carries_no_clients_request() {
    let redis = Deployment::builder()
        .user("proxy", "secret", "~* &* +@all")
        .start();
    let proxy = proxy_for(&redis)
        .route("[route.redis]\nusername = 'proxy'\npassword = 'secret'")
        .start();
    let mut client = proxy.client();
    assert_eq!(client.run("ACL WHOAMI"), "default");
    let master = redis.failover(0);
    assert_eq!(client.run("SET k v"), "OK");
    let link = Monitor::start(master).link_of(&mut client);
    let clients = master.run("CLIENT LIST").text();
    let entry = clients
        .lines()
        .find(|entry| entry.contains(&format!(" addr={link} ")));
    assert!(
        entry.is_some_and(|entry| entry.contains(" user=default")),
        "{clients}"
    );
}

#[test]
fn a_failover_needs_no_credentials_but_the_clients() {
    // This user may run neither ROLE nor PING.
    let rules = "~load:* +rpush +hset +hget";
    let redis = Deployment::builder()
        .password("secret")
        .user("app", "least", rules)
        .start();
    let proxy = proxy_for(&redis).start();
    let loads = [
        proxy.endpoint().password("secret"),
        proxy.endpoint().user("app", "least"),
    ]
    .map(|endpoint| Load::builder(endpoint).writers(2).readers(2).start());
    redis.wait_followed(1);
    let master = redis.failover(1);
    for load in loads {
        load.wait_flowing();
        load.finish(&mut master.client()).assert_flawless();
    }
}

#[test]
fn without_credentials_a_replica_is_still_told_from_a_master() {
    let redis = Deployment::builder()
        .password("secret")
        .down_after(PATIENCE)
        .start();
    let proxy = proxy_for(&redis).route("hold_timeout = '1s'").start();
    let (master, replica) = (redis.node(0), redis.node(1));
    assert_eq!(master.run("SET k stale"), "OK");
    // Sentinel goes on naming this node for a long while.
    assert_eq!(
        master.run(&format!("REPLICAOF {} {}", replica.host(), replica.port())),
        "OK"
    );

    let mut client = proxy.client();
    client.send_all(&["AUTH secret", "GET k", "QUIT"]);
    let replies = String::from_utf8(client.read_to_end()).unwrap();
    assert!(!replies.contains("stale"), "{replies}");
}

#[test]
fn scripts_are_reloaded_as_the_user_who_sent_them() {
    if server_lacks("a script cache that is not replicated", 7, 0) {
        return;
    }
    let redis = Deployment::builder()
        .password("secret")
        .user("app", "a", "~* +@all")
        .user("proxy", "p", "+role +ping +info")
        .start();
    let proxy = proxy_for(&redis)
        .route("[route.redis]\nusername = 'proxy'\npassword = 'p'")
        .start();
    let mut client = proxy.endpoint().user("app", "a").connect();
    let sha = client.call(["SCRIPT", "LOAD", "return 7"]).text();
    let master = redis.failover(0);
    assert_eq!(client.call(["EVALSHA", &sha, "0"]), 7);
    let refusals = format!("{:?}", master.run("ACL LOG"));
    assert!(!refusals.contains("script"), "{refusals}");
}
