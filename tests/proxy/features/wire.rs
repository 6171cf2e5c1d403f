//! Half-closed connections, bulk loading, and empty or malformed requests.

use std::io::Write;
use std::process::{Command, Stdio};

use testkit::{Client, Deployment, cli_binary, encode};

use super::stage::{Failover, MOMENT, Stage, assert_in_step};
use crate::proxy_for;

in_both_failovers!(a_request_may_straddle_a_failover);

/// All that a server says to `request`, up to its close.
fn transcript(mut client: Client, request: &[u8], half_close: bool) -> String {
    // A server may close before it has read the whole of a malformed request.
    let sent = client.try_send_raw(request);
    if half_close && sent.is_ok() {
        client.close_write();
    }
    client.read_to_end().escape_ascii().to_string()
}

fn assert_like_redis(redis: &Deployment, requests: &[&[u8]], half_close: bool) {
    let proxy = proxy_for(redis).start();
    let direct = testkit::Endpoint::tcp(redis.master().address());
    let differences = requests.iter().filter_map(|request| {
        let expected = transcript(direct.connect(), request, half_close);
        let found = transcript(proxy.client(), request, half_close);
        let shown = request[..request.len().min(80)].escape_ascii();
        (found != expected).then(|| format!("{shown}\n  direct: {expected}\n  proxy:  {found}\n"))
    });
    let differences: String = differences.collect();
    assert!(differences.is_empty(), "{differences}");
}

#[test]
fn malformed_requests_get_the_errors_of_redis() {
    let requests: &[&[u8]] = &[
        b"*x\r\n",
        b"*\r\n",
        b"*+1\r\n",
        b"*01\r\n",
        b"*1 \r\n",
        b"*3000000000\r\n",
        b"*1\r\n+PING\r\n",
        b"*1\r\n\r\n",
        b"*1\r\n*1\r\n",
        b"*1\r\n$\r\n",
        b"*1\r\n$-1\r\n",
        b"*1\r\n$04\r\n",
        b"*1\r\n$536870913\r\n",
        b"*1\r\n$99999999999999999999\r\n",
        b"ECHO \"open\r\n",
        b"ECHO 'open\r\n",
        b"PING\r\nECHO answered\r\n*x\r\nECHO unanswered\r\n",
        b"MULTI\r\nPING\r\n*x\r\n",
        b"SUBSCRIBE news\r\n*x\r\n",
        b"QUIT\r\n*x\r\n",
        b"POST / HTTP/1.1\r\n",
        b"host: localhost\r\n",
    ];
    assert_like_redis(&Deployment::single(), requests, false);
}

/// The texts are spelled out, since old servers lack some limits and Redis 8 can overlook others.
#[test]
fn oversized_requests_meet_the_limits_of_redis() {
    let redis = Stage::deployment().password("secret").start();
    let proxy = proxy_for(&redis).start();
    let digits = "1".repeat(70_000);
    for (logged_in, request, error) in [
        (false, "*11\r\n".into(), "unauthenticated multibulk length"),
        (
            false,
            "*1\r\n$16385\r\n".into(),
            "unauthenticated bulk length",
        ),
        (true, digits.clone(), "too big inline request"),
        (true, format!("*{digits}"), "too big mbulk count string"),
        (
            true,
            format!("*1\r\n${digits}"),
            "too big bulk count string",
        ),
    ] {
        let mut client = proxy.client();
        if logged_in {
            // The login lifts the limits for the requests that are right behind it.
            client.send_all(&["AUTH secret", &format!("ECHO {digits}")]);
            assert_eq!(client.read_many(2), ["OK", &digits]);
        }
        let expected = format!(r"-ERR Protocol error: {error}\r\n");
        assert_eq!(transcript(client, request.as_bytes(), false), expected);
    }
}

#[test]
fn requests_before_a_half_close_are_answered() {
    let requests: &[&[u8]] = &[
        b"",
        b"\r\n\n \t\r\n*0\r\n*-1\r\n*-7\r\n",
        b"SET key value\nGET key\nDEL key\n",
        b"*0\r\nPING\r\n\r\n*1\r\n$0\r\n\r\n",
        b"ECHO \"\\x41\\t\\xzz\"\r\nECHO 'a\\'b'\r\nECHO a\"b c\"\r\n",
        b"PING\r\n*2\r\n$4\r\nECHO\r\n$5\r\nha",
        b"PING\r\nPING",
        b"SELECT 1\r\nMULTI\r\nPING\r\nEXEC\r\n",
        b"CLIENT SETNAME brief\r\nCLIENT GETNAME\r\n",
        b"SUBSCRIBE a b\r\n",
        b"RPUSH ready job\r\nBLPOP ready 0\r\nPING\r\n",
        b"PING\r\nBLPOP idle 0\r\nPING\r\n",
        b"QUIT\r\nPING\r\n",
    ];
    assert_like_redis(&Deployment::single(), requests, true);
}

fn a_request_may_straddle_a_failover(how: Failover) {
    let stage = Stage::start();
    let requests = [encode(["INCR", "count"]), b"INCR count\r\n".into()];
    let mut halves = Vec::new();
    for request in &requests {
        for split in 1..request.len() {
            let mut client = stage.client(2);
            client.send_raw(&request[..split]);
            halves.push((client, &request[split..]));
        }
    }

    stage.fail_over(how);

    for ((mut client, rest), count) in halves.into_iter().zip(1..) {
        client.send_raw(rest);
        assert_eq!(client.read(), count);
        assert_in_step(&mut client);
    }
}

#[test]
fn with_no_master_a_half_close_drops_what_is_held_and_an_error_waits_its_turn() {
    let stage = Stage::start();
    let [mut leaving, mut malformed] = [2, 3].map(|protocol| stage.client(protocol));

    let old = stage.begin_outage();
    leaving.send_all(&["SET dropped 1"]);
    leaving.close_write();
    malformed.send_raw(b"\r\nINCR kept\r\n*0\r\n*x\r\n");
    leaving.assert_closed();
    assert!(malformed.is_silent_for(MOMENT));
    let master = stage.end_outage(old);

    assert_eq!(malformed.read(), 1);
    malformed
        .read()
        .assert_error("ERR Protocol error: invalid multibulk length");
    malformed.assert_closed();
    assert_eq!(master.run("KEYS *").texts(), ["kept"]);
}

#[test]
fn redis_cli_pipes_through_a_planned_failover() {
    const BATCH: usize = 20;
    let stage = Stage::start();
    let mut cli = Command::new(cli_binary())
        .args(["-p", &stage.proxy.port().to_string(), "--pipe"])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("cannot start redis-cli");
    let batch = encode(["INCR", "count"]).repeat(BATCH);
    let mut input = [(cli.stdin.take().expect("no pipe"), 0)];

    let master = stage.fail_over_during(Failover::Planned, &mut input, |(pipe, sent)| {
        pipe.write_all(&batch).expect("redis-cli stopped reading");
        *sent += BATCH;
    });

    let [(pipe, sent)] = input;
    drop(pipe);
    let output = cli.wait_with_output().expect("cannot wait for redis-cli");
    let summary = String::from_utf8_lossy(&output.stdout);
    assert!(
        summary.contains(&format!("errors: 0, replies: {sent}\n")),
        "{summary}"
    );
    assert_eq!(master.run("GET count"), sent.to_string());
}
