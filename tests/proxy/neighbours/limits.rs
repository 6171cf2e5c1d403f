//! Past each limit: a refusal that touches only the client at fault, and a metric.

use testkit::{Client, Value, encode, server_lacks};

use super::{MIB, Street, set};
use crate::fate::Stage;

#[test]
fn a_client_past_the_limit_on_clients_is_turned_away() {
    // The bystander is two of the five.
    let street = Street::with("clients = 5", &[]);
    let mut admitted = [(); 3].map(|()| street.proxy.client());
    admitted
        .iter_mut()
        .for_each(|client| assert_eq!(client.run("PING"), "PONG"));

    let mut extra = street.proxy.client();
    extra
        .read()
        .assert_error("ERR max number of clients reached");
    extra.assert_closed();
    street.proxy.wait_closed("client_limit");

    drop(admitted);
    street.proxy.wait_serving();
    street.assert_unharmed();
}

#[test]
fn a_request_past_its_limit_is_refused_before_it_has_arrived() {
    let street = Street::with("request = '1MiB'", &[]);
    let mut client = street.proxy.client();
    client.send_raw(&set("within", MIB - 100));
    assert_eq!(client.read(), "OK");
    client.send_raw(&set("beyond", 2 * MIB)[..100]);
    client.read().assert_error("ERR");
    client.assert_closed();
    street.proxy.wait_closed("request_limit");
    street.assert_unharmed();
}

#[test]
fn a_transaction_past_the_request_limit_does_not_run() {
    let street = Street::with("request = '1MiB'", &[]);
    let transaction = [
        encode(["MULTI"]),
        set("k", MIB / 4).repeat(8),
        encode(["EXEC"]),
    ]
    .concat();
    overreach(&mut street.proxy.client(), &transaction);
    street.proxy.wait_closed("request_limit");
    assert_eq!(street.proxy.client().run("GET k"), Value::Null);
    street.assert_unharmed();
}

#[test]
fn the_client_that_fills_the_hold_is_the_one_closed() {
    let stage = Stage::new("[route.limits]\nheld = '1MiB'");
    let [mut before, mut flooder, mut after] = [(); 3].map(|()| stage.client());
    stage.crash();
    before.send_all(&["INCR before"]);
    overreach(&mut flooder, &set("flood", 1000).repeat(4000));
    after.send_all(&["INCR after"]);
    stage.proxy.wait_closed("held_limit");

    stage.recover();
    assert_eq!([before.read(), after.read()], [1, 1]);
    assert_eq!(after.run("GET flood"), Value::Null);
}

#[test]
fn a_client_past_its_backlog_is_closed() {
    backlog_closes_the_glutton("client_backlog = '1MiB'");
}

#[test]
fn the_total_backlog_closes_those_who_do_not_read() {
    backlog_closes_the_glutton("total_backlog = '1MiB'");
}

#[test]
fn scripts_past_their_limit_are_forgotten_oldest_first() {
    if server_lacks("a script cache that is not replicated", 7, 0) {
        return;
    }
    let stage = Stage::new("[route.limits]\nscripts = '64KiB'");
    let mut client = stage.client();
    let load = |number| {
        client
            .call([
                "SCRIPT",
                "LOAD",
                &format!("return {number} -- {:10000}", ""),
            ])
            .text()
    };
    let shas: Vec<_> = (0..20).map(load).collect();
    assert_eq!(client.call(["EVALSHA", &shas[0], "0"]), 0);
    stage
        .proxy
        .wait_metric("masterline_scripts_evicted_total", 13.0);

    stage.recover();
    assert_eq!(client.call(["EVALSHA", &shas[19], "0"]), 19);
    client
        .call(["EVALSHA", &shas[1], "0"])
        .assert_error("NOSCRIPT");
}

fn backlog_closes_the_glutton(limit: &str) {
    let street = Street::with(limit, &[]);
    street.store_big(32 * MIB);
    let [mut glutton, mut other] = [(); 2].map(|()| street.proxy.client());
    assert_eq!([glutton.run("PING"), other.run("PING")], ["PONG"; 2]);
    // Alone on its link it would only be made to wait, so a write is sent right behind it.
    street.proxy.freeze();
    glutton.send_all(&["GET big"; 8]);
    other.send(["INCR", "behind"]);
    street.proxy.thaw();
    street.proxy.wait_closed("backlog_limit");
    assert_eq!(other.read(), 1);
    assert!(glutton.read_to_end().len() < 8 * 32 * MIB);
    street.assert_unharmed();
}

/// Sends what it can of `requests`, and waits for the close.
#[track_caller]
fn overreach(client: &mut Client, requests: &[u8]) {
    // The close may come before the last byte has left.
    let _ = client.try_send_raw(requests);
    client.read_to_end();
}
