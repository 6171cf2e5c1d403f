//! A client's id names that client for as long as it lives, and never any other.

use testkit::{Client, Value, server_version, wait_until};

use super::stage::{Failover, Stage, assert_in_step, wait_blocked};
use crate::proxy_for;

in_both_failovers!(
    a_client_finds_itself_and_its_named_peers,
    an_id_hits_its_own_client,
    a_stale_or_foreign_id_hits_no_other_client,
);

/// Clients of both protocols on both workers, with their ids.
fn identified(stage: &Stage) -> [(i64, Client); 4] {
    [2, 2, 3, 3].map(|protocol| {
        let mut client = stage.client(protocol);
        (client.run("CLIENT ID").int(), client)
    })
}

/// A field of one line of CLIENT LIST.
#[track_caller]
fn field<'a>(line: &'a str, key: &str) -> &'a str {
    let mut fields = line.split_whitespace();
    let value = fields.find_map(|field| field.strip_prefix(key)?.strip_prefix('='));
    value.unwrap_or_else(|| panic!("no {key} in {line:?}"))
}

fn listed(client: &mut Client, name: &str) -> Option<String> {
    let list = client.run("CLIENT LIST").text();
    let mut lines = list.lines().filter(|line| field(line, "name") == name);
    let line = lines.next()?;
    assert_eq!(lines.next(), None, "{name} is listed twice");
    Some(line.into())
}

fn a_client_finds_itself_and_its_named_peers(how: Failover) {
    let stage = Stage::threaded();
    let elsewhere = proxy_for(&stage.redis).start();
    let mut clients = identified(&stage);
    for (id, client) in &mut clients {
        assert_eq!(client.run(&format!("CLIENT SETNAME worker-{id}")), "OK");
    }
    let mut check = || {
        for (id, client) in &mut clients {
            let (name, number) = (format!("worker-{id}"), id.to_string());
            // The client says nothing until its peers have found it, as an idle worker would.
            wait_until("another proxy to list the name", || {
                listed(&mut elsewhere.client(), &name).is_some()
            });
            let mut peer = stage.client(2);
            let line = listed(&mut peer, &name).expect("the peer is not listed");
            assert_eq!(field(&line, "id"), number);
            assert_eq!(client.run("CLIENT ID"), *id);
            assert_eq!(client.run("CLIENT GETNAME"), name);
            if server_version().at_least(6, 2) {
                for found in [
                    client.run("CLIENT INFO"),
                    peer.run(&format!("CLIENT LIST ID {id}")),
                ] {
                    let found = found.text();
                    assert_eq!(found.lines().count(), 1, "{found}");
                    for key in ["id", "name", "addr"] {
                        assert_eq!(field(&found, key), field(&line, key));
                    }
                }
            }
        }
    };

    check();
    stage.fail_over(how);
    check();
}

fn an_id_hits_its_own_client(how: Failover) {
    let stage = Stage::threaded();
    let mut clients = identified(&stage);
    for (_, client) in &mut clients[..3] {
        client.send_all(&["BLPOP jobs 0"]);
    }
    wait_blocked(stage.redis.master(), 3);
    let mut operator = stage.client(2);

    let master = stage.fail_over(how);
    wait_blocked(master, 3);

    let [(first, timed_out), (second, failed), _, (last, _)] = &mut clients;
    assert_eq!(operator.run(&format!("CLIENT UNBLOCK {last}")), 0);
    assert_eq!(operator.run(&format!("CLIENT UNBLOCK {first}")), 1);
    assert_eq!(timed_out.read(), Value::Null);
    assert_eq!(operator.run(&format!("client unblock {second} ERROR")), 1);
    failed.read().assert_error("UNBLOCKED client unblocked");
    wait_blocked(master, 1);

    for (number, (id, mut client)) in clients.into_iter().enumerate() {
        if number != 2 {
            assert_in_step(&mut client);
        }
        assert_eq!(operator.run(&format!("CLIENT KILL ID {id}")), 1);
        client.assert_closed();
    }
    wait_blocked(master, 0);
}

fn a_stale_or_foreign_id_hits_no_other_client(how: Failover) {
    let stage = Stage::threaded();
    let elsewhere = proxy_for(&stage.redis).start();
    let gone = identified(&stage).map(|(id, _)| id);
    let mut foreigners = [(); 4].map(|()| elsewhere.client());
    let foreign = foreigners
        .each_mut()
        .map(|client| client.run("CLIENT ID").int());

    let master = stage.fail_over(how);

    // Enough for the new master to have given out every number that the old one had.
    let mut bystanders: Vec<_> = (0..200).map(|_| master.client()).collect();
    bystanders.extend(identified(&stage).map(|(_, client)| client));
    for client in &mut bystanders {
        client.send_all(&["BLPOP jobs 0"]);
    }
    wait_blocked(master, bystanders.len());
    let mut operator = stage.client(2);
    for id in gone.into_iter().chain(foreign) {
        assert_eq!(operator.run(&format!("CLIENT UNBLOCK {id}")), 0);
        let killed = operator.run(&format!("CLIENT KILL ID {id}"));
        assert!(killed == 0 || foreign.contains(&id), "{id}: {killed:?}");
    }
    let redirect = operator.run(&format!("CLIENT TRACKING on REDIRECT {}", gone[0]));
    redirect.assert_error("ERR The client ID you want redirect to does not exist");
    assert_eq!(
        master.info("blocked_clients"),
        Some(bystanders.len().to_string())
    );
}

#[test]
fn the_id_in_hello_is_the_clients_own() {
    let stage = Stage::threaded();
    let mut clients = [(); 4].map(|()| stage.proxy.client());
    let ids = clients
        .each_mut()
        .map(|client| client.run("HELLO 3").field("id").int());

    assert_eq!(clients[0].run("CLIENT ID"), ids[0]);
    assert_eq!(clients[0].run(&format!("CLIENT KILL ID {}", ids[1])), 1);

    clients[1].assert_closed();
    for number in [0, 2, 3] {
        assert_eq!(clients[number].run("CLIENT ID"), ids[number]);
    }
}

#[test]
fn a_client_killed_by_its_listed_address_is_closed() {
    let stage = Stage::threaded();
    let mut operator = stage.client(2);
    for (form, answer) in [("KILL", "OK"), ("KILL ADDR", "1")] {
        let mut client = stage.client(2);
        client.run("CLIENT SETNAME stuck");
        let line = listed(&mut operator, "stuck").expect("the client is not listed");

        let reply = operator.run(&format!("CLIENT {form} {}", field(&line, "addr")));

        assert_eq!(reply.text(), answer);
        client.assert_closed();
    }
    assert_in_step(&mut operator);
}
