//! Blocking pops and stream reads: a failover is, at most, a wait that ends empty.

use std::time::{Duration, Instant};

use testkit::{Client, Deployment, Server, Value, server_version, wait_until};

use super::stage::{
    Failover, MOMENT, PROTOCOLS, Stage, assert_in_step, read_escaped, speaking, wait_blocked,
};
use crate::proxy_for;

in_both_failovers!(
    every_blocked_command_is_served_by_the_new_master,
    a_reissued_command_keeps_its_deadline,
    xread_from_the_end_skips_no_entry,
    a_client_that_has_gone_takes_no_job,
);

const PUSH: &str = "RPUSH KEY job";
const ZADD: &str = "ZADD KEY 1.5 job";
const XADD: &str = "XADD KEY 5-1 job 1";

/// The version that brought a command, the command, and one that serves it.
const COMMANDS: [((u32, u32), &str, &str); 11] = [
    ((6, 0), "BLPOP other KEY SECONDS", PUSH),
    ((6, 0), "brpop KEY SECONDS", PUSH),
    ((6, 0), "BRPOPLPUSH KEY taken SECONDS", PUSH),
    ((6, 2), "BLMOVE KEY taken LEFT RIGHT SECONDS", PUSH),
    ((7, 0), "BLMPOP SECONDS 1 KEY LEFT COUNT 2", PUSH),
    ((6, 0), "BZPOPMIN KEY SECONDS", ZADD),
    ((6, 0), "BZPOPMAX KEY SECONDS", ZADD),
    ((7, 0), "BZMPOP SECONDS 1 KEY MIN", ZADD),
    ((6, 0), "XREAD BLOCK MILLIS STREAMS KEY 0", XADD),
    ((6, 0), "xread count 1 block MILLIS streams KEY $", XADD),
    (
        (6, 0),
        "XREADGROUP GROUP block me BLOCK MILLIS STREAMS KEY >",
        XADD,
    ),
];

/// One of [`COMMANDS`], in one protocol, on a key of its own.
struct Case {
    protocol: u8,
    key: String,
    template: &'static str,
    feed: &'static str,
}

impl Case {
    fn all() -> Vec<Self> {
        let known = (COMMANDS.into_iter().enumerate())
            .filter(|(_, ((major, minor), ..))| server_version().at_least(*major, *minor));
        let cases = known.flat_map(|(index, (_, template, feed))| {
            PROTOCOLS.map(|protocol| Self {
                protocol,
                key: format!("queue:{index}:{protocol}"),
                template,
                feed,
            })
        });
        cases.collect()
    }

    /// Empties the key, and sends the command with a request behind it.
    fn block(&self, client: Client, master: &Server, timeout: Duration) -> Client {
        master.run(&format!("DEL {}", self.key));
        if self.template.contains("GROUP") {
            master.run(&format!("XGROUP CREATE {} block $ MKSTREAM", self.key));
        }
        let mut client = speaking(self.protocol, client);
        self.send(&mut client, timeout);
        client
    }

    fn send(&self, client: &mut Client, timeout: Duration) {
        let line = (self.template.replace("KEY", &self.key))
            .replace("SECONDS", &timeout.as_secs_f64().to_string())
            .replace("MILLIS", &timeout.as_millis().to_string());
        client.send_all(&[&line, "ECHO behind"]);
    }

    fn feed(&self, master: &Server) {
        let reply = master.run(&self.feed.replace("KEY", &self.key));
        assert_eq!(reply.error_code(), None);
    }
}

/// A blocked client for each case, through the proxy.
fn block_all(stage: &Stage, cases: &[Case], timeout: Duration) -> Vec<Client> {
    let master = stage.redis.master();
    let block = |case: &Case| case.block(stage.proxy.client(), master, timeout);
    let clients = cases.iter().map(block).collect();
    wait_blocked(master, cases.len());
    clients
}

fn answers(clients: &mut [Client]) -> Vec<String> {
    let answer = |client: &mut Client| {
        let answer = read_escaped(client);
        assert_eq!(client.read(), "behind", "after {answer}");
        answer
    };
    clients.iter_mut().map(answer).collect()
}

fn serve(cases: &[Case], clients: &mut [Client], master: &Server) -> Vec<String> {
    wait_blocked(master, cases.len());
    cases.iter().for_each(|case| case.feed(master));
    answers(clients)
}

fn block_direct(cases: &[Case], master: &Server, timeout: Duration) -> Vec<Client> {
    let block = |case: &Case| case.block(master.client(), master, timeout);
    cases.iter().map(block).collect()
}

fn served_direct(cases: &[Case], master: &Server) -> Vec<String> {
    let mut clients = block_direct(cases, master, Duration::ZERO);
    serve(cases, &mut clients, master)
}

fn expired_direct(cases: &[Case], master: &Server) -> Vec<String> {
    answers(&mut block_direct(cases, master, MOMENT))
}

fn every_blocked_command_is_served_by_the_new_master(how: Failover) {
    let (stage, cases) = (Stage::start(), Case::all());
    let expected = served_direct(&cases, stage.redis.master());
    let mut clients = block_all(&stage, &cases, Duration::ZERO);

    let master = stage.fail_over(how);

    assert_eq!(serve(&cases, &mut clients, master), expected);
    clients.iter_mut().for_each(assert_in_step);
}

fn a_reissued_command_keeps_its_deadline(how: Failover) {
    const TIMEOUT: Duration = Duration::from_secs(12);
    /// A command that was reissued with its whole timeout would be this late.
    const SPENT: Duration = Duration::from_secs(3);

    let (stage, cases) = (Stage::start(), Case::all());
    let expected = expired_direct(&cases, stage.redis.master());
    let first_sent = Instant::now();
    let mut clients = block_all(&stage, &cases, TIMEOUT);
    let last_sent = Instant::now();
    assert!(clients[0].is_silent_for(SPENT));

    stage.fail_over(how);

    assert!(!clients[0].is_silent_for(TIMEOUT));
    let waited = first_sent.elapsed();
    assert!(waited + MOMENT >= TIMEOUT, "answered after {waited:?}");
    assert_eq!(answers(&mut clients), expected);
    let waited = last_sent.elapsed();
    assert!(waited < TIMEOUT + SPENT, "answered after {waited:?}");
}

#[test]
fn with_no_master_a_command_is_answered_null_at_its_deadline() {
    const TIMEOUT: Duration = Duration::from_secs(4);

    let (stage, cases) = (Stage::start(), Case::all());
    let expected = expired_direct(&cases, stage.redis.master());
    let mut late: Vec<_> = (cases.iter().map(|case| stage.client(case.protocol))).collect();
    let mut early = block_all(&stage, &cases, TIMEOUT);

    stage.begin_outage();
    let sent = Instant::now();
    for (case, client) in cases.iter().zip(&mut late) {
        case.send(client, TIMEOUT);
    }

    for clients in [&mut early, &mut late] {
        let nulls: Vec<_> = clients.iter_mut().map(read_escaped).collect();
        assert_eq!(nulls, expected);
    }
    assert!(sent.elapsed() + MOMENT >= TIMEOUT);
}

#[test]
fn an_expired_hold_fails_no_blocked_command() {
    let stage = Stage::with(Stage::deployment(), 1, Duration::from_secs(1));
    let [mut waiting, mut looping, mut plain] = [2, 3, 2].map(|protocol| stage.client(protocol));
    waiting.send_all(&["BLPOP jobs 0"]);
    wait_blocked(stage.redis.master(), 1);

    let old = stage.begin_outage();
    plain.run("SET key value").assert_error("LOADING");
    assert_eq!(looping.run("BLPOP idle 1.5"), Value::Null);
    assert_eq!(looping.run("XREAD BLOCK 50 STREAMS idle $"), Value::Null);
    assert!(waiting.is_silent_for(MOMENT));
    stage.end_outage(old).run("RPUSH jobs job");

    assert_eq!(waiting.read().texts(), ["jobs", "job"]);
}

fn xread_from_the_end_skips_no_entry(how: Failover) {
    let stage = Stage::start();
    let old = stage.redis.master();
    old.client().pipeline(&[
        "XADD filled 1-1 old 1",
        "XADD quiet 1-1 old 1",
        "XADD emptied 1-1 old 1",
        "XDEL emptied 1-1",
    ]);
    let mut clients = Vec::new();
    for protocol in PROTOCOLS {
        for streams in ["filled $", "absent $", "emptied $", "quiet filled $ $"] {
            let mut client = stage.client(protocol);
            client.send_all(&[format!("XREAD BLOCK 0 STREAMS {streams}")]);
            clients.push(client);
        }
    }
    wait_blocked(old, clients.len());

    stage.fail_over_unseen(how, |master| {
        for stream in ["filled", "absent", "emptied"] {
            assert_eq!(master.run(&format!("XADD {stream} 2-1 new 1")), "2-1");
        }
    });

    for client in &mut clients {
        let entries = read_escaped(client);
        assert!(entries.contains("new"), "{entries}");
        assert!(!entries.contains("old"), "{entries}");
        assert_in_step(client);
    }
}

fn a_client_that_has_gone_takes_no_job(how: Failover) {
    let stage = Stage::start();
    let old = stage.redis.master();
    let keys = ["jobs", "jobs", "jobs", "jobs", "witness"];
    let [early, closed, reset, mut half_closed, mut witness] = keys.map(|key| {
        let mut client = stage.client(2);
        client.send(["BLPOP", key, "0"]);
        client
    });
    wait_blocked(old, 5);
    drop(early);
    wait_blocked(old, 4);

    let master = stage.fail_over_unseen(how, |master| {
        drop(closed);
        reset.abort();
        half_closed.close_write();
        master.run("RPUSH jobs job");
        master.run("RPUSH witness job");
    });

    assert_eq!(witness.read().texts(), ["witness", "job"]);
    half_closed.assert_closed();
    assert_eq!(stage.client(2).run("LLEN jobs"), 1);
    wait_blocked(master, 0);
}

#[test]
fn a_planned_failover_neither_loses_nor_repeats_a_job() {
    let stage = Stage::start();
    let roles = [(2, true), (3, true), (2, false), (3, false), (2, false)];
    let mut hands =
        roles.map(|(protocol, produces)| (stage.client(protocol), produces, Vec::new()));

    stage.fail_over_during(Failover::Planned, &mut hands, |(client, produces, jobs)| {
        if *produces {
            let job = fastrand::u64(..).to_string();
            assert!(client.call(["RPUSH", "jobs", &job]).int() > 0);
            jobs.push(job);
        } else if let popped @ (Value::Array(_) | Value::Error(_)) = client.run("BLPOP jobs 0.5") {
            jobs.push(popped.items()[1].text());
        }
    });

    let [mut produced, mut consumed] =
        [Vec::new(), stage.client(2).run("LRANGE jobs 0 -1").texts()];
    for (_, produces, jobs) in hands {
        if produces {
            &mut produced
        } else {
            &mut consumed
        }
        .extend(jobs);
    }
    let lost: Vec<_> = produced
        .iter()
        .filter(|job| !consumed.contains(job))
        .collect();
    assert!(lost.is_empty(), "lost {lost:?}");
    assert_eq!(consumed.len(), produced.len(), "some jobs were taken twice");
}

#[test]
fn a_blocked_client_stalls_no_other() {
    let stage = Stage::start();
    let [mut consumer, mut producer] = [stage.client(2), stage.client(2)];
    consumer.send_all(&["SET before 1", "BLPOP jobs 0", "GET after"]);
    assert_eq!(consumer.read(), "OK");
    wait_until("the pop to block", || {
        producer.info("blocked_clients").as_deref() == Some("1")
    });

    producer.pipeline(&["SET after 2", "RPUSH jobs job"]);

    assert_eq!(consumer.read().texts(), ["jobs", "job"]);
    assert_eq!(consumer.read(), "2");
}

#[test]
fn a_slow_handshake_does_not_hide_an_element() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).start();
    let mut client = proxy.client();
    assert_eq!(client.run("RPUSH jobs one"), 1);
    redis.node(0).freeze();
    client.send(["BLPOP", "jobs", "0.01"]);
    let waited = client.is_silent_for(Duration::from_millis(300));
    redis.node(0).thaw();
    assert!(waited);
    assert_eq!(client.read().texts(), ["jobs", "one"]);
}
