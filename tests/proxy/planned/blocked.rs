//! Blocked clients in a switchover.

use masterline::fleet::PROXIES;
use testkit::{server_lacks, wait_until};

use super::{Pair, follow, wait_state};

#[test]
fn they_leave_the_master_while_it_is_paused_and_are_served_by_the_next() {
    if server_lacks("CLIENT PAUSE WRITE", 6, 2) {
        return;
    }
    let pair = Pair::start();
    let (old, new) = (pair.redis.node(0), pair.redis.node(1));
    let mut workers: Vec<_> = (0..100).map(|_| pair.a.client()).collect();
    workers[0].run("CLIENT SETNAME first");
    for worker in &mut workers {
        worker.send_all(&["BLPOP jobs 0"]);
    }
    let mut reader = pair.a.client();
    reader.send_all(&["XREAD BLOCK 0 STREAMS log $"]);
    wait_until("all to block", || old.blocked_clients() == 101);

    // The steps of a switchover, with a promotion that waits for the test.
    let mut operator = old.client();
    operator.call(["PUBLISH", PROXIES, "hold 3000"]);
    wait_state(&pair.a, "holding_writes");
    operator.run("CLIENT PAUSE 50000 WRITE");
    new.freeze();
    pair.redis.begin_failover(0);
    wait_until("all to be taken back", || {
        let clients = old.run("CLIENT LIST").text();
        !clients.contains("cmd=blpop") && !clients.contains("cmd=xread")
    });
    assert_eq!(pair.a.client().run("EXISTS jobs"), 0);
    let mut latecomer = pair.a.client();
    latecomer.send_all(&["XREAD BLOCK 0 STREAMS log $"]);
    wait_until("it to learn where $ stands", || old.calls("xrevrange") == 2);
    new.thaw();
    wait_until("the promotion", || new.is_master());
    follow(old, new);
    operator.run("CLIENT UNPAUSE");

    let mut producer = pair.b.client();
    producer.run("XADD log 1-1 first entry");
    let jobs: Vec<_> = (0..100).map(|job| format!("{job:03}")).collect();
    producer.run(&format!("RPUSH jobs {}", jobs.join(" ")));
    let mut popped: Vec<_> = (workers.iter_mut())
        .map(|worker| worker.read().items()[1].text())
        .collect();
    popped.sort();
    assert_eq!(popped, jobs);
    for mut reader in [reader, latecomer] {
        assert_eq!(reader.read().items()[0].items()[1].items().len(), 1);
    }
}
