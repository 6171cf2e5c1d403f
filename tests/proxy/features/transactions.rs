//! MULTI, EXEC and WATCH: a transaction runs whole and once, or not at all.

use std::time::Duration;

use testkit::{Client, PATIENCE, Value, wait_until};

use super::stage::{Failover, PROTOCOLS, Stage, assert_in_step, read_escaped};

in_both_failovers!(
    an_open_transaction_is_replayed_whole,
    busy_transactions_are_never_half_applied,
    exec_answers_null_after_a_lost_watch,
);

fn an_open_transaction_is_replayed_whole(how: Failover) {
    let stage = Stage::start();
    let clients = PROTOCOLS.map(|protocol| {
        ["continued", "empty", "discarded", "doomed", "moving"].map(|key| {
            let mut client = stage.client(protocol);
            assert_eq!(client.run(&format!("SELECT {protocol}")), "OK");
            assert_eq!(client.run("MULTI"), "OK");
            match key {
                "empty" => return client,
                "doomed" => client.run("INCR").assert_error("ERR wrong number"),
                "moving" => assert_eq!(client.run(&format!("SELECT 1{protocol}")), "QUEUED"),
                _ => {}
            }
            assert_eq!(client.call(["INCR", key]), "QUEUED");
            client
        })
    });

    let master = stage.fail_over(how);

    for (protocol, mut clients) in PROTOCOLS.into_iter().zip(clients) {
        let [continued, empty, discarded, doomed, moving] = &mut clients;
        assert_eq!(continued.run("INCRBY continued 10"), "QUEUED");
        assert_eq!(continued.run("EXEC").texts(), ["1", "11"]);
        assert_eq!(empty.run("EXEC"), Value::Array(Vec::new()));
        assert_eq!(discarded.run("DISCARD"), "OK");
        doomed.run("EXEC").assert_error("EXECABORT");
        assert_eq!(moving.run("EXEC").texts(), ["OK", "1"]);
        assert_eq!(moving.run("KEYS *").texts(), ["moving"]);
        clients.iter_mut().for_each(assert_in_step);

        let mut direct = master.client();
        direct.run(&format!("SELECT {protocol}"));
        assert_eq!(direct.run("KEYS *").texts(), ["continued"]);
    }
}

#[test]
fn a_transaction_sent_with_no_master_runs_once_on_the_next() {
    let stage = Stage::start();
    let [mut begun, mut whole] = PROTOCOLS.map(|protocol| stage.client(protocol));
    begun.pipeline(&["MULTI", "INCR begun"]);

    let old = stage.begin_outage();
    begun.send_all(&["INCR begun", "EXEC"]);
    whole.send_all(&["MULTI", "INCR whole", "INCR whole", "EXEC"]);
    let master = stage.end_outage(old);

    assert_eq!(begun.read(), "QUEUED");
    assert_eq!(begun.read().texts(), ["1", "2"]);
    assert_eq!(whole.read_many(4)[3].texts(), ["1", "2"]);
    assert_eq!(master.run("MGET begun whole").texts(), ["2", "2"]);
}

#[test]
fn a_transaction_that_cannot_be_reopened_runs_none_of_its_commands() {
    let deployment = Stage::deployment().user("app", "secret", "~* +@all");
    let stage = Stage::with(deployment, 1, PATIENCE);
    assert_eq!(
        stage.redis.replicas()[0].run("ACL SETUSER app -multi"),
        "OK"
    );
    let mut client = stage.proxy.endpoint().user("app", "secret").connect();
    assert_eq!(client.pipeline(&["MULTI", "INCR first"])[1], "QUEUED");

    let master = stage.fail_over(Failover::Planned);

    client.send_all(&["INCR second", "EXEC"]);
    client.assert_closed();
    assert_eq!(master.run("DBSIZE"), 0);
}

#[test]
fn a_sent_exec_is_in_doubt_and_is_not_repeated() {
    let stage = Stage::start();
    let old = stage.redis.master();
    let mut clients = PROTOCOLS.map(|protocol| stage.client(protocol));
    for client in &mut clients {
        let replies = client.pipeline(&["MULTI", "INCR a", "DEBUG SLEEP 100", "INCR b"]);
        assert_eq!(replies[3], "QUEUED");
    }
    for client in &mut clients {
        client.send(["EXEC"]);
    }
    wait_until("EXEC to run", || old.ask(["PING"]).is_none());

    stage.kill(old);
    for client in &mut clients {
        client.read().assert_error("INDOUBT");
    }
    stage.end_outage(old);

    for client in &mut clients {
        assert_eq!(client.run("EXISTS a b"), 0);
        client.run("EXEC").assert_error("ERR EXEC without MULTI");
    }
}

#[test]
fn a_command_whose_hold_expired_dooms_its_transaction() {
    let stage = Stage::with(Stage::deployment(), 1, Duration::from_secs(1));
    let mut clients = PROTOCOLS.map(|protocol| stage.client(protocol));
    for client in &mut clients {
        assert_eq!(client.pipeline(&["MULTI", "INCR before"])[1], "QUEUED");
    }

    let old = stage.begin_outage();
    for client in &mut clients {
        let reply = client.run("INCR during");
        let code = reply.error_code();
        assert!(matches!(code, Some("LOADING" | "NOMASTER")), "{reply:?}");
    }
    let master = stage.end_outage(old);

    for client in &mut clients {
        assert_ne!(client.run("INCR after"), 1);
        client.run("EXEC").assert_error("EXECABORT");
        assert_in_step(client);
    }
    assert_eq!(master.run("DBSIZE"), 0);
}

fn busy_transactions_are_never_half_applied(how: Failover) {
    struct Teller {
        client: Client,
        pipelined: bool,
        committed: i64,
    }
    const TRANSFER: [&str; 4] = ["MULTI", "DECR from", "INCR to", "EXEC"];

    let stage = Stage::start();
    let forms = [(2, false), (2, true), (3, false), (3, true)];
    let mut tellers = forms.map(|(protocol, pipelined)| Teller {
        client: stage.client(protocol),
        pipelined,
        committed: 0,
    });

    let master = stage.fail_over_during(how, &mut tellers, |teller| {
        let replies = if teller.pipelined {
            teller.client.pipeline(&TRANSFER)
        } else {
            TRANSFER.map(|line| teller.client.run(line)).into()
        };
        if how == Failover::Crash && replies[3].is_error("INDOUBT") {
            return;
        }
        let [_, _, _, Value::Array(balances)] = &replies[..] else {
            panic!("the transaction answered {replies:?}");
        };
        assert_eq!(balances[0].int() + balances[1].int(), 0);
        teller.committed += 1;
    });

    let moved = master.run("GET to").int();
    assert_eq!(master.run("GET from").int(), -moved);
    if how == Failover::Planned {
        assert_eq!(
            moved,
            tellers.iter().map(|teller| teller.committed).sum::<i64>()
        );
    }
}

fn exec_answers_null_after_a_lost_watch(how: Failover) {
    /// What a watching client says before and after the failover, and whether its EXEC runs.
    const CASES: [(&[&str], &[&str], bool); 8] = [
        (&[], &["MULTI"], false),
        (&["MULTI", "INCR aborted"], &[], false),
        (&[], &["GET watched", "WATCH other", "MULTI"], false),
        (&[], &["UNWATCH", "MULTI"], true),
        (&[], &["MULTI", "DISCARD", "MULTI"], true),
        (&[], &["MULTI", "EXEC", "WATCH watched", "MULTI"], true),
        (&["UNWATCH"], &["MULTI"], true),
        (&["MULTI", "EXEC"], &["MULTI"], true),
    ];

    let stage = Stage::start();
    // This key keeps even a planned failover from carrying the watch over.
    stage.client(2).run("SETRANGE large 2000000 x");
    let clients = PROTOCOLS.map(|protocol| {
        CASES.map(|(before, ..)| {
            let mut client = stage.client(protocol);
            assert_eq!(client.run("WATCH watched large"), "OK");
            client.pipeline(before);
            client
        })
    });

    let master = stage.fail_over(how);

    for (null, clients) in [r"*-1\r\n", r"_\r\n"].into_iter().zip(clients) {
        for (mut client, case @ (_, after, runs)) in clients.into_iter().zip(CASES) {
            client.pipeline(after);
            let key = if runs { "committed" } else { "aborted" };
            assert_eq!(client.call(["SET", key, "1"]), "QUEUED", "{case:?}");
            client.send(["EXEC"]);
            let expected = if runs { r"*1\r\n+OK\r\n" } else { null };
            assert_eq!(read_escaped(&mut client), expected, "{case:?}");
            assert_in_step(&mut client);
        }
    }
    assert_eq!(master.run("EXISTS committed aborted"), 1);
    assert_eq!(master.run("GET committed"), "1");
}
