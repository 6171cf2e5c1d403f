//! Redis limits the replies that one connection has pending. Clients that each stay far below that
//! limit see no error, although their replies together would exceed it on a shared link.

use testkit::{Client, Value};

use super::{MIB, Street};
use crate::corners::lone_master;

const CLIENTS: usize = 100;
const ROUNDS: usize = 3;

/// Clients log in as a user with these ACL rules.
fn limited_street(rules: &str) -> Street {
    let redis = lone_master()
        .node_config("client-output-buffer-limit normal 32mb 0 0")
        .user("app", "pw", &format!("~* {rules}"))
        .start();
    let street = Street::on(redis, |endpoint| endpoint.user("app", "pw"), "", &[]);
    street.store_big(MIB);
    street
}

/// Sends every client's `lines` so that the proxy finds them together, and returns the replies.
/// A `#` stands for the client's number.
fn all_at_once(street: &Street, clients: &mut [Client], lines: &[&str]) -> Vec<Vec<Value>> {
    street.proxy.freeze();
    for (number, client) in clients.iter_mut().enumerate() {
        let numbered = |line: &&str| line.replace('#', &number.to_string());
        client.send_all(&lines.iter().map(numbered).collect::<Vec<_>>());
    }
    street.proxy.thaw();
    let read = |client: &mut Client| client.read_many(lines.len());
    clients.iter_mut().map(read).collect()
}

/// Every client gets a mebibyte from `request`, after the Lua code `prepare` has run for its number.
#[track_caller]
fn assert_all_served(prepare: &str, request: &str) {
    let street = limited_street("+@all");
    let (mut clients, mut direct) = (street.clients(CLIENTS), street.redis.node(0).client());
    for _ in 0..ROUNDS {
        for number in 0..CLIENTS {
            let prepared = direct.call(["EVAL", prepare, "1", &format!("key:{number}")]);
            assert_eq!(prepared.error_code(), None);
        }
        for replies in all_at_once(&street, &mut clients, &[request]) {
            assert_eq!(replies[0].bytes().len(), MIB);
        }
    }
    drop(clients);
    street.assert_unharmed();
}

#[test]
fn large_replies_to_reads() {
    assert_all_served("", "GET big");
}

#[test]
fn large_replies_to_getset() {
    let prepare = "redis.call('set', KEYS[1], redis.call('get', 'big'))";
    assert_all_served(prepare, "GETSET key:# small");
}

#[test]
fn large_replies_to_pops() {
    let prepare = "redis.call('rpush', KEYS[1], redis.call('get', 'big'))";
    assert_all_served(prepare, "LPOP key:#");
}

#[test]
fn large_replies_to_scripts() {
    assert_all_served("", "EVAL return(redis.call('get',KEYS[1])) 1 big");
}

#[test]
fn large_replies_between_the_writes_of_a_pipeline() {
    let street = limited_street("+@all");
    let mut clients = street.clients(CLIENTS);
    for round in 0..ROUNDS as i64 {
        for replies in all_at_once(&street, &mut clients, &["INCR n:#", "GET big", "INCR n:#"]) {
            assert_eq!(replies[0], 2 * round + 1);
            assert_eq!(replies[1].bytes().len(), MIB);
            assert_eq!(replies[2], 2 * round + 2);
        }
    }
    drop(clients);
    street.assert_unharmed();
}

#[test]
fn large_replies_to_reads_beside_writers_where_config_is_refused() {
    let street = limited_street("+@all -@dangerous");
    let mut clients = street.clients(CLIENTS);
    let mut writers = street.clients(4);
    for round in 1..=ROUNDS as i64 {
        street.proxy.freeze();
        for (number, writer) in writers.iter_mut().enumerate() {
            writer.send_all(&[format!("INCR n:{number}")]);
        }
        for replies in all_at_once(&street, &mut clients, &["GET big"]) {
            assert_eq!(replies[0].bytes().len(), MIB);
        }
        for writer in &mut writers {
            assert_eq!(writer.read(), round);
        }
    }
    drop((clients, writers));
    street.assert_unharmed();
}
