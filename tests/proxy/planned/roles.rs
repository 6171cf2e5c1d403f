//! A master that has been made a replica behind the proxy's back.

use testkit::Client;

use super::{Pair, follow, wait_state};

#[test]
fn role_hello_and_info_never_say_replica() {
    let pair = Pair::start();
    let (old, new) = (pair.redis.node(0), pair.redis.node(1));
    let questions: [&[&str]; 5] = [
        &["ROLE"],
        &["HELLO 2"],
        &["INFO"],
        &["PING", "INFO replication"],
        &["MULTI", "ROLE", "INFO replication", "EXEC"],
    ];
    // Each has a link of its own, so that each question meets the replica by itself.
    let named = |_| {
        let mut client = pair.b.client();
        client.run("CLIENT SETNAME asker");
        client
    };
    let mut clients: [Client; 5] = questions.map(named);
    let mut in_multi = named(&[]);
    in_multi.pipeline(&["MULTI", "ROLE"]);
    new.run("REPLICAOF NO ONE");
    let demotion = format!("REPLICAOF {} {}", new.host(), new.port());
    assert_eq!(old.run(&demotion), "OK");
    (clients.iter_mut().zip(questions)).for_each(|(client, lines)| client.send_all(lines));
    in_multi.send_all(&["EXEC"]);
    wait_state(&pair.b, "no_master");

    old.run("REPLICAOF NO ONE");
    follow(new, old);
    let counts = questions.iter().map(|lines| lines.len()).chain([1]);
    for (client, count) in clients.iter_mut().chain([&mut in_multi]).zip(counts) {
        let replies: Vec<_> = (0..count).flat_map(|_| client.read_raw()).collect();
        let text = String::from_utf8_lossy(&replies);
        let says = |role: &str| {
            [format!("\n{role}\r"), format!("role:{role}")]
                .iter()
                .any(|it| text.contains(it))
        };
        assert!(
            says("master") && !says("slave") && !says("replica"),
            "{text}"
        );
    }
}
