//! `held` and `total_backlog` count every buffer, so memory stays near them and returns afterwards.

use std::collections::HashSet;
use std::convert::identity;
use std::thread;

use testkit::{Client, Deployment, Endpoint, Port, encode, wait_until};

use super::{MIB, Street, flood, set, set_header};

/// Each of the two totals.
const TOTAL: usize = 16 * MIB;

fn tight_street() -> Street {
    Street::with(&format!("held = {TOTAL}\ntotal_backlog = {TOTAL}"), &[])
}

/// Memory has stayed within twice the totals and 32 MiB, and returns once `clients` have left.
#[track_caller]
fn assert_near_the_totals(street: Street, clients: Vec<Client>) {
    street.wait_flood_over();
    street.assert_coping(street.calm.0 + 4 * TOTAL + 32 * MIB);
    drop(clients);
    street.assert_unharmed();
}

#[test]
fn half_sent_requests_stay_near_the_totals() {
    let street = tight_street();
    let mut clients = street.clients(60);
    flood(&mut clients, &set_header(7 * MIB), &vec![b'x'; MIB], 6);
    assert_near_the_totals(street, clients);
}

#[test]
fn open_transactions_stay_near_the_totals() {
    let street = tight_street();
    let mut clients = street.clients(40);
    flood(&mut clients, &encode(["MULTI"]), &set("k", 100_000), 60);
    assert_near_the_totals(street, clients);
}

#[test]
fn requests_in_flight_to_a_stalled_master_stay_near_the_totals() {
    let street = tight_street();
    let mut clients = street.clients(200);
    street.redis.node(0).freeze();
    flood(&mut clients, b"", &set("k", 200_000), 5);
    (0..200).for_each(|_| street.proxy.wait_caught_up());
    street.redis.node(0).thaw();
    assert_near_the_totals(street, clients);
}

#[test]
fn unread_replies_stay_near_the_totals() {
    let street = tight_street();
    street.store_big(12 * MIB);
    let mut clients = street.clients(30);
    flood(&mut clients, b"", &encode(["GET", "big"]), 1);
    assert_near_the_totals(street, clients);
}

#[test]
fn large_requests_that_together_exceed_the_total_take_turns() {
    let street = Street::with("held = '64MiB'", &[]);
    let request = set("k", 8 * MIB);
    thread::scope(|scope| {
        for mut client in street.clients(30) {
            let request = &request;
            scope.spawn(move || {
                client.send_raw(request);
                assert_eq!(client.read(), "OK");
            });
        }
    });
    street.assert_coping(street.calm.0 + 2 * 64 * MIB + 32 * MIB);
    street.assert_unharmed();
}

#[test]
fn a_trickling_sender_does_not_keep_others_from_their_turn() {
    let street = tight_street();
    let mut trickler = street.proxy.client();
    trickler.send_raw(&[set_header(12 * MIB), vec![b'x'; 9 * MIB]].concat());
    let mut sender = street.proxy.client();
    thread::scope(|scope| {
        let sending = scope.spawn(|| {
            for _ in 0..4 {
                sender.send_raw(&set("k", MIB));
                assert_eq!(sender.read(), "OK");
            }
        });
        wait_until("the large requests", || {
            trickler.send_raw(b"x");
            sending.is_finished()
        });
    });
}

/// One client adds state with `command`, 16 KiB at a time, up to four times `held`.
#[track_caller]
fn assert_counted_as_held(opening: &str, command: &str) {
    let street = Street::with("held = '1MiB'", &[]);
    let [mut hoarder, mut modest] = [(); 2].map(|()| street.proxy.client());
    assert_eq!(modest.pipeline(&["MULTI", "INCR n"]), ["OK", "QUEUED"]);
    assert_eq!(hoarder.run(opening).error_code(), None);

    let stopped = (0..256).any(|number| {
        let line = format!("{command} {number}:{}", "x".repeat(16 * 1024));
        let reply = hoarder.try_call(line.split(' '));
        !reply.is_ok_and(|reply| reply.error_code().is_none())
    });

    assert!(stopped, "the client kept all of it");
    street.proxy.wait_closed("held_limit");
    assert_eq!(modest.run("EXEC").items(), [1]);
    street.assert_unharmed();
}

#[test]
fn an_open_transaction_counts_as_held() {
    assert_counted_as_held("MULTI", "SET k");
}

#[test]
fn subscriptions_count_as_held() {
    assert_counted_as_held("PING", "SUBSCRIBE");
}

#[test]
fn tracking_prefixes_count_as_held() {
    assert_counted_as_held("HELLO 3", "CLIENT TRACKING ON BCAST PREFIX");
}

#[test]
fn names_count_as_held() {
    let street = Street::with("held = '1MiB'", &[]);
    let (mut clients, name) = (street.clients(200), "x".repeat(16 * 1024));
    let named = (clients.iter_mut())
        .map(|client| client.try_call(["CLIENT", "SETNAME", &name]))
        .filter(|reply| reply.as_ref().is_ok_and(|reply| *reply == "OK"))
        .count();
    assert!(named >= 16, "only {named} names fitted");
    street.proxy.wait_closed("held_limit");
    drop(clients);
    street.assert_unharmed();
}

/// The proxy must see all of such a reply, to learn whether the SELECT ran.
#[test]
fn the_reply_to_a_transaction_that_selects_counts_as_backlog() {
    let street = tight_street();
    street.store_big(MIB);
    let transaction = |gets| {
        [
            vec!["MULTI"],
            vec!["GET big"; gets],
            vec!["SELECT 1", "EXEC"],
        ]
        .concat()
    };
    let replies = street.proxy.client().pipeline(&transaction(4));
    assert_eq!(replies[6].items().len(), 5);

    let mut glutton = street.proxy.client();
    glutton.pipeline(&transaction(200)[..202]);
    glutton.send(["EXEC"]);
    assert!(glutton.try_read().is_err(), "all 200 MiB were buffered");
    street.proxy.wait_closed("backlog_limit");
    assert_near_the_totals(street, vec![glutton]);
}

#[test]
fn a_large_scan_reply_is_streamed_with_its_cursor_tagged() {
    const FIELDS: usize = 160;
    let port = Port::reserve();
    let route = format!("read_listen = '{}'", port.address());
    let street = Street::on(Deployment::single(), identity, &route, &[]);
    let (mut direct, value) = (street.redis.node(0).client(), "x".repeat(MIB));
    for field in 0..FIELDS {
        assert_eq!(direct.call(["HSET", "hash", &field.to_string(), &value]), 1);
    }

    let mut scanner = Endpoint::tcp(port.address()).connect();
    let (mut cursor, mut fields) = ("0".to_owned(), HashSet::new());
    loop {
        let reply = scanner.run(&format!("HSCAN hash {cursor} COUNT 100"));
        for pair in reply.items()[1].items().chunks(2) {
            assert!(fields.insert(pair[0].text()), "the iteration began again");
            assert_eq!(pair[1], value);
        }
        cursor = reply.items()[0].text();
        if cursor == "0" {
            break;
        }
    }
    assert_eq!(fields.len(), FIELDS);
    street.assert_coping(street.calm.0 + 32 * MIB);
    street.assert_unharmed();
}
