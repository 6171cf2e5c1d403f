//! Requests that are held for the whole `hold_timeout`.

use std::time::{Duration, Instant};

use testkit::Value;

use super::Stage;

const HOLD: Duration = Duration::from_secs(3);

fn stage() -> Stage {
    Stage::new(&format!("hold_timeout = '{}s'", HOLD.as_secs()))
}

/// Promotes the replica, and waits until the proxy uses it.
fn recover(stage: &Stage) {
    stage.recover();
    stage.proxy.wait_serving();
}

#[test]
fn an_expired_hold_answers_loading_until_a_master_is_back() {
    let stage = stage();
    let mut client = stage.client();
    let start = Instant::now();
    stage.crash();
    client.run("INCR n").assert_error("LOADING");
    assert!(
        start.elapsed() >= HOLD,
        "expired after {:?}",
        start.elapsed()
    );

    let expired = Instant::now();
    client.run("INCR n").assert_error("LOADING");
    stage.proxy.client().run("GET k").assert_error("LOADING");
    assert!(expired.elapsed() < HOLD, "later requests were held too");

    recover(&stage);
    assert_eq!(client.run("INCR n"), 1);
}

#[test]
fn a_burst_with_a_sent_write_is_not_invited_to_retry() {
    let stage = stage();
    let mut client = stage.client();
    stage.crash_with_in_flight(&mut client, &["INCR n", "GET n"]);
    client.read().assert_error("INDOUBT");
    client.read().assert_error("NOMASTER");
}

#[test]
fn no_write_of_an_expired_pipeline_is_applied() {
    let stage = stage();
    let mut client = stage.client();
    stage.crash();
    for reply in client.pipeline(&["INCR n"; 100]) {
        assert!(
            reply.is_error("LOADING") || reply.is_error("NOMASTER"),
            "{reply:?}"
        );
    }
    recover(&stage);
    assert_eq!(client.run("GET n"), Value::Null);
}

#[test]
fn a_transaction_that_spans_an_expiry_is_never_half_applied() {
    let stage = stage();
    let (mut client, mut witness) = (stage.client(), stage.client());
    assert_eq!(client.pipeline(&["MULTI", "INCR n"]), ["OK", "QUEUED"]);
    stage.crash();
    witness.run("GET k").assert_error("LOADING");
    let queued = client.run("INCR n");
    recover(&stage);

    let replies = client.pipeline(&["INCR n", "EXEC"]);
    if queued == "QUEUED" {
        assert_eq!(replies[1].items(), [1, 2, 3]);
    } else {
        replies[1].assert_error("EXECABORT");
        assert_eq!(client.run("GET n"), Value::Null);
    }
}

#[test]
fn a_state_command_that_cannot_be_applied_closes_its_client() {
    let stage = stage();
    let clients = ["SELECT 7", "AUTH someone secret", "MULTI"].map(|line| (line, stage.client()));
    stage.crash();
    stage.proxy.client().run("GET k").assert_error("LOADING");
    for (line, mut client) in clients {
        client.send_all(&[line, "INCR n"]);
        let replies = String::from_utf8(client.read_to_end()).unwrap();
        assert!(
            replies.lines().all(|reply| reply.starts_with('-')),
            "{line}: {replies}"
        );
    }
}
