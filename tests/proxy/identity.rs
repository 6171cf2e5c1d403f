//! A client's user, database and protocol behave as on Redis, stay its own, and survive a failover.

use std::thread;

use testkit::{Client, Deployment, DeploymentBuilder, Proxy, Value, server_lacks};

use crate::protocol::{assert_same_as_redis, commands, single};
use crate::proxy_for;

const ALL: &str = "~* &* +@all";

#[test]
fn state_commands_answer_as_on_redis() {
    let (redis, proxy) = with_users(Deployment::builder().replicas(0).sentinels(1));
    // A refused login comes first, since Redis 8 drops its reply when others are still unsent.
    let conversations: &[&[&str]] = &[
        &[
            "FLUSHALL", "SELECT 3", "SET k 3", "SELECT 0", "GET k", "SELECT 3", "GET k",
        ],
        &[
            "SELECT 3",
            "SELECT 99",
            "GET k",
            "SELECT x",
            "SELECT -1",
            "SELECT 03",
            "SELECT",
            "GET k",
        ],
        &[
            "AUTH x",
            "AUTH",
            "AUTH a b c",
            "AUTH default x",
            "ACL WHOAMI",
        ],
        &["AUTH bob wrong", "ACL WHOAMI", "AUTH bob b", "ACL WHOAMI"],
        &[
            "HELLO 3 AUTH alice wrong",
            "HELLO 4",
            "HELLO x",
            "HELLO 3 NONSENSE",
            "GET missing",
        ],
        &[
            "AUTH alice a",
            "SELECT 3",
            "RESET",
            "ACL WHOAMI",
            "GET k",
            "RESET now",
        ],
        &[
            "CLIENT SETINFO LIB-NAME kit",
            "CLIENT SETINFO LIB-VER 1",
            "CLIENT SETINFO X y",
            "CLIENT SETINFO",
        ],
        &["MULTI", "SELECT 3", "GET k", "EXEC", "GET k"],
        &["MULTI", "SELECT 3", "DISCARD", "GET k"],
        &["SET k 0", "QUIT", "SET k after"],
    ];
    for conversation in conversations {
        assert_same_as_redis(&redis, &proxy, &commands(conversation));
    }
    assert_eq!(proxy.client().run("GET k"), "0");
}

#[test]
fn hello_describes_the_server_and_sets_the_protocol() {
    let (redis, proxy) = single();
    let direct = redis.master().run("HELLO 3");
    let mut client = proxy.client();
    let hello = client.run("HELLO 3");
    assert!(matches!(hello, Value::Map(_)), "{hello:?}");
    for field in ["server", "version", "proto", "mode", "role", "modules"] {
        assert_eq!(hello.field(field), direct.field(field));
    }
    assert_eq!(protocol_of(&mut client), 3);
    assert_eq!(protocol_of(&mut proxy.client()), 2);
    assert!(matches!(client.run("HELLO 2"), Value::Array(_)));
    assert_eq!(protocol_of(&mut client), 2);
}

#[test]
fn reset_forgets_user_database_protocol_and_name() {
    if server_lacks("RESET", 6, 2) {
        return;
    }
    let (redis, proxy) = with_users(Deployment::builder());
    let mut client = proxy.client();
    client.pipeline(&["HELLO 3 AUTH alice a SETNAME worker", "SELECT 1"]);
    assert_identity(&mut client, ("alice", 1, 3));
    assert_eq!(client.run("RESET"), "RESET");
    assert_identity(&mut client, ("default", 0, 2));
    redis.failover(0);
    assert_identity(&mut client, ("default", 0, 2));
    assert_eq!(client.run("CLIENT GETNAME"), Value::Null);
}

#[test]
fn quit_closes_only_its_own_client() {
    let (_redis, proxy) = single();
    let (mut leaver, mut stayer) = (proxy.client(), proxy.client());
    assert_eq!(stayer.run("INCR n"), 1);
    leaver.send_all(&["INCR n", "QUIT", "INCR n"]);
    assert_eq!(leaver.read_to_end(), b":2\r\n+OK\r\n");
    assert_eq!(stayer.run("INCR n"), 3);
}

#[test]
fn a_library_name_is_never_shown_as_another_clients() {
    if server_lacks("CLIENT INFO", 6, 2) {
        return;
    }
    let (redis, proxy) = with_users(Deployment::builder());
    let (mut named, mut other) = (proxy.client(), proxy.client());
    // Before Redis 7.2 the command is refused, and then nobody may show the name.
    let accepted = named.run("CLIENT SETINFO LIB-NAME kit") == "OK";
    let mut check = || {
        assert_eq!(
            named.run("CLIENT INFO").text().contains("lib-name=kit"),
            accepted
        );
        assert!(!other.run("CLIENT INFO").text().contains("lib-name=kit"));
    };
    check();
    redis.failover(0);
    check();
}

#[test]
fn clients_that_keep_changing_identity_never_see_each_others() {
    let (_redis, proxy) = with_users(Deployment::builder().replicas(0).sentinels(1));
    thread::scope(|scope| {
        for offset in 0..6 {
            let mut client = proxy.client();
            scope.spawn(move || {
                for identity in identities().into_iter().cycle().skip(offset * 3).take(60) {
                    assume(&mut client, identity);
                    assert_identity(&mut client, identity);
                }
            });
        }
    });
    assert_identity(&mut proxy.client(), ("default", 0, 2));
}

#[test]
fn every_identity_survives_a_planned_failover() {
    identities_survive(|redis| {
        redis.failover(1);
    });
}

#[test]
fn every_identity_survives_a_crash() {
    identities_survive(|redis| {
        let old = redis.master();
        old.kill();
        redis.wait_switch(old);
    });
}

/// A user, a database and a protocol.
type Identity = (&'static str, usize, usize);

fn identities() -> Vec<Identity> {
    let with_user = |user| {
        [
            (user, 0, 2),
            (user, 1, 3),
            (user, 2, 2),
            (user, 0, 3),
            (user, 1, 2),
        ]
    };
    ["default", "alice", "bob"]
        .into_iter()
        .flat_map(with_user)
        .collect()
}

fn identities_survive(fault: fn(&Deployment)) {
    let (redis, proxy) = with_users(Deployment::builder());
    let mut clients: Vec<_> = identities()
        .into_iter()
        .map(|identity| (proxy.client(), identity))
        .collect();
    for (client, identity) in &mut clients {
        assume(client, *identity);
    }
    fault(&redis);
    for (client, identity) in &mut clients {
        assert_eq!(client.run("INCR writes").error_code(), None);
        assert_identity(client, *identity);
    }
    assert_eq!(
        redis
            .master()
            .client()
            .pipeline(&["SELECT 2", "GET writes"])[1],
        "3"
    );
}

/// Adds the users alice and bob, and marks databases 0 to 2 with their numbers.
fn with_users(builder: DeploymentBuilder) -> (Deployment, Proxy) {
    let redis = builder
        .user("alice", "a", ALL)
        .user("bob", "b", ALL)
        .start();
    let mut master = redis.master().client();
    for database in 0..3 {
        master.pipeline(&[
            format!("SELECT {database}"),
            format!("SET database {database}"),
        ]);
    }
    redis.wait_replicated();
    let proxy = proxy_for(&redis).start();
    (redis, proxy)
}

fn assume(client: &mut Client, (user, database, protocol): Identity) {
    let password = &user[..1];
    let replies = client.pipeline(&[
        format!("AUTH {user} {password}"),
        format!("SELECT {database}"),
        format!("HELLO {protocol}"),
    ]);
    assert!(
        replies.iter().all(|reply| reply.error_code().is_none()),
        "{replies:?}"
    );
}

#[track_caller]
fn assert_identity(client: &mut Client, (user, database, protocol): Identity) {
    assert_eq!(client.run("GET database"), database.to_string());
    assert_eq!(protocol_of(client), protocol);
    assert_eq!(client.run("ACL WHOAMI"), user);
}

fn protocol_of(client: &mut Client) -> usize {
    client.send(["GET", "missing"]);
    match client.read_raw().as_slice() {
        b"$-1\r\n" => 2,
        b"_\r\n" => 3,
        other => panic!("expected a null, got {}", other.escape_ascii()),
    }
}
