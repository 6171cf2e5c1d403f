//! What becomes of a request when the master is lost, by how far the request had got.

mod expiry;
mod late;
mod refused;

use std::time::Duration;

use testkit::{Client, Deployment, PATIENCE, Port, Proxy, Server, Value};

use crate::proxy_for;

/// A request that goes unanswered for this long has been held, or sent to a frozen master.
const SILENCE: Duration = Duration::from_millis(400);

/// A deployment that fails over only when told to, and its proxy.
pub struct Stage {
    pub proxy: Proxy,
    pub redis: Deployment,
}

impl Stage {
    pub fn new(route: &str) -> Self {
        let redis = Deployment::builder()
            .replicas(1)
            .sentinels(1)
            .down_after(PATIENCE)
            .start();
        assert_eq!(redis.node(0).run("SET k v"), "OK");
        redis.wait_replicated();
        Self {
            proxy: proxy_for(&redis).route(route).start(),
            redis,
        }
    }

    /// A client whose link is open.
    pub fn client(&self) -> Client {
        let mut client = self.proxy.client();
        assert_eq!(client.run("GET k"), "v");
        client
    }

    /// Kills the master, and returns once the proxy knows.
    pub fn crash(&self) {
        let mut canary = self.client();
        self.redis.node(0).kill();
        canary.send_all(&["GET k"]);
        assert!(canary.is_silent_for(SILENCE));
    }

    /// Kills the master after the proxy has sent it these commands, and before it runs them.
    fn crash_with_in_flight(&self, client: &mut Client, lines: &[impl AsRef<str>]) {
        self.redis.node(0).freeze();
        client.send_all(lines);
        assert!(client.is_silent_for(SILENCE));
        self.redis.node(0).kill();
    }

    pub fn recover(&self) -> &Server {
        self.redis.failover(0)
    }
}

#[test]
fn unsent_requests_are_held_and_sent_in_order() {
    let stage = Stage::new("");
    let mut early = stage.client();
    stage.crash();
    let mut late = stage.proxy.client();
    early.send_all(&["RPUSH l a", "LLEN l", "RPUSH l b"]);
    late.send_all(&["SELECT 1", "INCR n"]);
    assert!(early.is_silent_for(SILENCE));
    early.send_all(&["LRANGE l 0 -1"]);

    stage.recover();
    assert_eq!(early.read_many(3), [1, 1, 2]);
    assert_eq!(early.read().texts(), ["a", "b"]);
    assert_eq!(late.read(), "OK");
    assert_eq!(late.read(), 1);
}

#[test]
fn a_write_refused_as_read_only_is_held_and_sent_again() {
    let stage = Stage::new("");
    let mut client = stage.client();
    let (master, nowhere) = (stage.redis.node(0), Port::reserve());
    assert_eq!(master.run(&format!("REPLICAOF 127.0.0.1 {nowhere}")), "OK");
    client.send_all(&["INCR n", "INCR n"]);
    assert!(client.is_silent_for(SILENCE));
    assert_eq!(master.run("REPLICAOF NO ONE"), "OK");
    assert_eq!(client.read_many(2), [1, 2]);
    assert_eq!(master.run("GET n"), "2");
}

#[test]
fn a_sent_read_is_sent_again() {
    let stage = Stage::new("");
    let mut client = stage.client();
    stage.crash_with_in_flight(&mut client, &["GET k", "STRLEN k"]);
    stage.recover();
    assert_eq!(client.read(), "v");
    assert_eq!(client.read(), 1);
}

#[test]
fn a_sent_read_is_not_moved_past_a_later_write() {
    let stage = Stage::new("");
    let mut client = stage.client();
    stage.crash_with_in_flight(&mut client, &["GET k", "SET k w"]);
    client.read().assert_error("NOMASTER");
    client.read().assert_error("INDOUBT");
}

#[test]
fn a_sent_write_is_in_doubt_at_once_and_never_repeated() {
    let stage = Stage::new("");
    let mut client = stage.client();
    stage.crash_with_in_flight(&mut client, &["INCR n"]);
    client.read().assert_error("INDOUBT");
    stage.recover();
    assert_eq!(client.run("INCR n"), 1);
}

#[test]
fn a_write_in_doubt_closes_its_client_where_a_variable_says_so() {
    let mut stage = Stage::new("");
    let proxy = proxy_for(&stage.redis).env("MASTERLINE_IN_DOUBT", "close");
    stage.proxy = proxy.start();
    let (mut writer, mut reader) = (stage.client(), stage.client());
    stage.crash_with_in_flight(&mut writer, &["INCR n"]);
    writer.assert_closed();
    stage.recover();
    assert_eq!(reader.run("GET n"), Value::Null);
}

#[test]
fn a_client_with_half_a_reply_is_closed() {
    let stage = Stage::new("");
    // Far more than socket buffers hold, so most of it is still on the master when that dies.
    let size = 256 << 20;
    assert_eq!(
        stage
            .redis
            .node(0)
            .run(&format!("SETRANGE big {} x", size - 1)),
        size
    );
    let mut client = stage.client();
    client.send_all(&["GET big"]);
    assert!(!client.is_silent_for(PATIENCE));
    stage.redis.node(0).kill();

    let received = client.read_to_end();
    let body = received
        .strip_prefix(format!("${size}\r\n").as_bytes())
        .expect("the reply's header");
    assert!(
        body.len() < size as usize && *body == *vec![0; body.len()],
        "something was spliced in"
    );
}

#[test]
fn a_held_write_is_dropped_when_its_client_leaves() {
    let stage = Stage::new("");
    let [mut closer, mut aborter, mut stayer] = [(); 3].map(|()| stage.client());
    stage.crash();
    closer.send_all(&["RPUSH l closer"]);
    aborter.send_all(&["RPUSH l aborter"]);
    stayer.send_all(&["RPUSH l stayer"]);
    assert!(stayer.is_silent_for(SILENCE));
    drop(closer);
    aborter.abort();

    stage.recover();
    assert_eq!(stayer.read(), 1);
    assert_eq!(stayer.run("LRANGE l 0 -1").texts(), ["stayer"]);
}

#[test]
fn a_pipeline_is_not_continued_after_a_write_in_doubt() {
    let stage = Stage::new("");
    let mut client = stage.client();
    // More than one client may have on a shared link, so that some are still unsent.
    stage.crash_with_in_flight(&mut client, &["INCR n"; 2000]);
    let master = stage.recover();

    let replies = client.read_many(2000);
    let sent = replies
        .iter()
        .take_while(|reply| reply.is_error("INDOUBT"))
        .count();
    assert!((1..replies.len()).contains(&sent), "{sent} were in doubt");
    replies[sent..]
        .iter()
        .for_each(|reply| reply.assert_error("NOMASTER"));
    assert_eq!(master.run("GET n"), Value::Null);
    assert_eq!(client.run("INCR n"), 1);
}
