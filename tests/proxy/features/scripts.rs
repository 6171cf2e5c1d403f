//! A script that any client has sent through the proxy is on the next master before any request.

use testkit::{Client, PATIENCE, Server, server_version};

use super::stage::{Failover, PROTOCOLS, Stage};

in_both_failovers!(
    remembered_scripts_work_inside_multi,
    only_a_flush_that_ran_forgets_scripts,
);

/// The size of a script that is meant to fill the proxy's memory of them.
const BODY: usize = 1 << 20;

fn fitting() -> usize {
    masterline::policy::Limits::default().scripts / BODY
}

fn body(result: &str) -> String {
    format!("return '{result}'")
}

/// Asks for a digest without loading the script.
fn digest(server: &Server, body: &str) -> String {
    let command = ["EVAL", "return redis.sha1hex(ARGV[1])", "0", body];
    server.client().call(command).text()
}

fn load(client: &mut Client, body: &str) -> String {
    client.call(["SCRIPT", "LOAD", body]).text()
}

/// Redis replicates scripts before 7.0, which would hide what the proxy does.
fn flush_replicas(stage: &Stage) {
    stage.redis.wait_replicated();
    for replica in stage.redis.replicas() {
        assert_eq!(replica.run("SCRIPT FLUSH"), "OK");
    }
}

fn remembered_scripts_work_inside_multi(how: Failover) {
    let stage = Stage::threaded();
    let mut results = vec!["loaded", "evaluated", "queued", "inline"];
    load(&mut stage.client(2), &body("loaded"));
    stage.client(3).call(["EVAL", &body("evaluated"), "0"]);
    let mut author = stage.client(2);
    author.run("MULTI");
    author.call(["eval", &body("queued"), "0"]);
    author.run("EXEC");
    author.send_raw(b"script load \"return 'inline'\"\r\n");
    author.read();
    if server_version().at_least(7, 0) {
        author.call(["EVAL_RO", &body("read-only"), "0"]);
        results.push("read-only");
    }
    drop(author);

    let digests = results
        .iter()
        .map(|result| digest(stage.redis.master(), &body(result)));
    let calls = digests.map(|digest| format!("EVALSHA {digest} 0"));
    let transaction: Vec<_> = (["MULTI".into()]
        .into_iter()
        .chain(calls)
        .chain(["EXEC".into()]))
    .collect();
    let mut callers = [2, 2, 3, 3].map(|protocol| stage.client(protocol));
    flush_replicas(&stage);

    stage.fail_over_during(how, &mut callers, |client| {
        let outcome = client.pipeline(&transaction).remove(transaction.len() - 1);
        if how == Failover::Planned || !outcome.is_error("INDOUBT") {
            assert_eq!(outcome.texts(), results);
        }
    });
}

fn only_a_flush_that_ran_forgets_scripts(how: Failover) {
    let deployment = Stage::deployment().user("guest", "secret", "+ping");
    let stage = Stage::with(deployment, 2, PATIENCE);
    let mut clients = PROTOCOLS.map(|protocol| stage.client(protocol));
    let [one, other] = &mut clients;
    let flushed = [load(one, &body("a")), load(other, &body("b"))];
    let again = load(one, &body("again"));
    assert_eq!(other.run("SCRIPT FLUSH"), "OK");
    load(one, &body("again"));
    let kept = load(other, &body("kept"));

    one.pipeline(&["MULTI", "SCRIPT FLUSH", "DISCARD"]);
    other.run("AUTH guest secret");
    other.run("SCRIPT FLUSH").assert_error("NOPERM");
    let refused = digest(stage.redis.master(), &body("refused"));
    let attempt = other.call(["SCRIPT", "LOAD", &body("refused")]);
    attempt.assert_error("NOPERM");
    flush_replicas(&stage);

    stage.fail_over(how);

    let exists = one.call([
        "SCRIPT",
        "EXISTS",
        &flushed[0],
        &flushed[1],
        &refused,
        &again,
        &kept,
    ]);
    assert_eq!(exists.texts(), ["0", "0", "0", "1", "1"]);
}

#[test]
fn the_oldest_scripts_are_forgotten_past_the_limit() {
    let fitting = fitting();
    let stage = Stage::threaded();
    let mut client = stage.client(2);
    let padding = "x".repeat(BODY);
    let digests: Vec<_> = (0..fitting + 4)
        .map(|number| load(&mut client, &format!("return {number} -- {padding}")))
        .collect();
    flush_replicas(&stage);

    stage.fail_over(Failover::Planned);

    let exists = client.run(&format!("SCRIPT EXISTS {}", digests.join(" ")));
    let (oldest, newest) = (&exists.items()[..4], &exists.items()[fitting / 2..]);
    assert!(oldest.iter().all(|found| *found == 0), "{exists:?}");
    assert!(newest.iter().all(|found| *found == 1), "{exists:?}");
}

#[test]
fn a_script_in_use_outlasts_one_off_scripts() {
    let stage = Stage::start();
    let mut client = stage.client(2);
    // As ioredis does: the body once, and the digest ever after.
    client.call(["EVAL", &body("used"), "0"]);
    let call = format!("EVALSHA {} 0", digest(stage.redis.master(), &body("used")));
    let padding = "x".repeat(BODY);
    for number in 0..fitting() + 4 {
        client.call(["EVAL", &format!("return {number} -- {padding}"), "0"]);
        assert_eq!(client.run(&call), "used");
    }
    flush_replicas(&stage);

    stage.fail_over(Failover::Planned);

    assert_eq!(client.run(&call), "used");
}

#[test]
fn scripts_are_reloaded_as_their_author_when_the_proxy_has_no_password() {
    let deployment = Stage::deployment()
        .password("unknown-to-the-proxy")
        .user("author", "secret", "~* +@all")
        .user("caller", "secret", "~* +evalsha");
    let stage = Stage::with(deployment, 2, PATIENCE);
    let connect = |user| stage.proxy.endpoint().user(user, "secret").connect();
    let digest = load(&mut connect("author"), &body("shared"));
    let mut callers = ["caller"; 2].map(connect);
    flush_replicas(&stage);

    stage.redis.failover(0);

    for caller in &mut callers {
        assert_eq!(caller.call(["EVALSHA", &digest, "0"]), "shared");
    }
}
