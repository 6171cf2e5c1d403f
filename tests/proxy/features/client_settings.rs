//! What a client has set on its connection is set again on the next master, and only for it.

use testkit::{Client, PATIENCE, server_version, wait_until};

use super::stage::{Failover, PROTOCOLS, Stage, assert_in_step};

in_both_failovers!(
    settings_are_restored,
    silenced_replies_stay_silent,
    a_monitor_follows_the_new_master,
    a_client_that_cannot_be_restored_is_closed,
);

/// The version that brought a setting, the setting, and how CLIENT LIST shows it.
const SETTINGS: [((u32, u32), &str, &str); 5] = [
    ((6, 0), "SELECT 5", " db=5 "),
    ((7, 0), "CLIENT NO-EVICT on", " flags=e "),
    ((7, 2), "CLIENT NO-TOUCH on", " flags=T "),
    ((7, 2), "CLIENT SETINFO LIB-NAME mine", " lib-name=mine "),
    ((7, 2), "CLIENT SETINFO LIB-VER 1.2", " lib-ver=1.2 "),
];

/// The line of CLIENT LIST that describes the client which asks.
fn own_line(client: &mut Client) -> String {
    let id = format!("id={} ", client.run("CLIENT ID").int());
    let list = client.run("CLIENT LIST").text();
    let line = list.lines().find(|line| line.starts_with(&id));
    format!("{} ", line.expect("the client is not listed"))
}

fn settings_are_restored(how: Failover) {
    let stage = Stage::start();
    let mut clients = Vec::new();
    for ((major, minor), setting, shown) in SETTINGS {
        for protocol in PROTOCOLS {
            let mut client = stage.client(protocol);
            let known = server_version().at_least(major, minor);
            assert_eq!(client.run(setting) == "OK", known, "{setting}");
            clients.push((client, shown, known));
        }
    }
    let mut undone = stage.client(2);
    undone.pipeline(&[
        "CLIENT NO-EVICT on",
        "CLIENT NO-EVICT off",
        "CLIENT SETNAME old",
    ]);
    undone.call(["CLIENT", "SETNAME", ""]);
    let mut greeted = stage.client(2);
    greeted.run("HELLO 3 SETNAME greeted");
    greeted
        .call(["CLIENT", "SETNAME", "not valid"])
        .assert_error("ERR");

    stage.fail_over(how);

    let plain = own_line(&mut undone);
    assert!(plain.contains(" name= "), "{plain}");
    assert_eq!(greeted.run("CLIENT GETNAME"), "greeted");
    for (mut client, shown, known) in clients {
        let line = own_line(&mut client);
        assert_eq!(line.contains(shown), known, "{shown} in {line}");
        assert!(!plain.contains(shown), "{shown} in {plain}");
    }
}

fn silenced_replies_stay_silent(how: Failover) {
    let stage = Stage::start();
    let clients = PROTOCOLS.map(|protocol| {
        let [mut off, mut skipping] = [protocol; 2].map(|protocol| stage.client(protocol));
        skipping.send_all(&["CLIENT REPLY SKIP"]);
        off.send_all(&["CLIENT REPLY OFF", "INCR before"]);
        (off, skipping)
    });
    wait_until("the silent writes", || {
        stage.redis.master().run("GET before") == "2"
    });

    let master = stage.fail_over(how);

    for (mut off, mut skipping) in clients {
        off.send_all(&["INCR after", "NOSUCH", "CLIENT REPLY ON"]);
        assert_eq!(off.read(), "OK");
        assert_in_step(&mut off);
        skipping.send_all(&["INCR after"]);
        assert_in_step(&mut skipping);
    }
    assert_eq!(master.run("MGET before after").texts(), ["2", "4"]);
}

fn a_monitor_follows_the_new_master(how: Failover) {
    let stage = Stage::start();
    let mut monitors = PROTOCOLS.map(|protocol| stage.client(protocol));
    for monitor in &mut monitors {
        assert_eq!(monitor.run("MONITOR"), "OK");
    }
    let mut see = |word: &str| {
        stage.client(2).call(["SET", word, "1"]);
        for monitor in &mut monitors {
            loop {
                let line = monitor.read().text();
                assert!(line.contains("] \""), "not a monitor's line: {line}");
                if line.ends_with(&format!(r#""SET" "{word}" "1""#)) {
                    break;
                }
            }
        }
    };

    see("before");
    let master = stage.fail_over(how);
    wait_until("both monitors to attach", || {
        master.run("CLIENT LIST").text().matches("flags=O").count() == 2
    });
    see("after");
}

fn a_client_that_cannot_be_restored_is_closed(how: Failover) {
    let deployment = Stage::deployment().user("app", "secret", "~* +@all");
    let stage = Stage::with(deployment, 1, PATIENCE);
    assert_eq!(
        stage.redis.replicas()[0].run("ACL SETUSER app -client -select"),
        "OK"
    );
    let settings = ["CLIENT SETNAME app", "CLIENT TRACKING on", "SELECT 1"];
    let clients = settings.map(|setting| {
        let mut client = stage.client(2);
        assert_eq!(client.pipeline(&["AUTH app secret", setting])[1], "OK");
        client
    });
    let mut plain = stage.proxy.endpoint().user("app", "secret").connect();

    let master = stage.fail_over(how);

    for mut client in clients {
        let reply = client.try_call(["SET", "key", "1"]);
        assert!(reply.is_err(), "{reply:?}");
        client.assert_closed();
    }
    assert_in_step(&mut plain);
    assert!(!master.run("INFO keyspace").text().contains("keys="));
}
