//! Invalidations reach their client, whatever happens to the link that they come on.

use testkit::{Client, Endpoint, Port, Server, Value, server_lacks, wait_until};

use super::{lone_master, steady};
use crate::proxy_for;

/// The next reply, and how many pushes came before it.
fn read_reply(client: &mut Client) -> (Value, usize) {
    let mut pushes = 0;
    loop {
        match client.read() {
            Value::Push(_) => pushes += 1,
            reply => return (reply, pushes),
        }
    }
}

/// Returns the id of a client that listens for invalidations.
fn listen(listener: &mut Client) -> i64 {
    let id = listener.run("CLIENT ID").int();
    listener.run("SUBSCRIBE __redis__:invalidate");
    id
}

/// Reads and changes a key until the listener hears of that key, rather than of a flush.
#[track_caller]
fn wait_invalidated(key: &str, reader: &mut Client, listener: &mut Client, master: &Server) {
    wait_until("the key to be invalidated", || {
        assert_eq!(reader.call(["GET", key]).error_code(), None);
        master.client().call(["INCR", key]);
        loop {
            match &listener.read().items()[2] {
                Value::Null => return false,
                keys if keys.texts() == [key] => return true,
                _ => {}
            }
        }
    });
}

#[test]
fn a_push_behind_a_refused_write_is_delivered_and_so_is_the_refusal() {
    if server_lacks("CLIENT PAUSE WRITE", 6, 2) {
        return;
    }
    // A full table makes Redis invalidate keys between the replies of one pipeline.
    let redis = lone_master()
        .node_config("tracking-table-max-keys 1")
        .start();
    let proxy = proxy_for(&redis).start();
    let (mut client, master) = (proxy.client(), redis.master());
    assert_eq!(master.run("MSET a a b b c c d d e e"), "OK");
    client.run("HELLO 3");
    assert_eq!(client.run("CLIENT TRACKING on"), "OK");

    // The pause keeps the pipeline in the server while that becomes a replica.
    assert_eq!(master.run("CLIENT PAUSE 120000 WRITE"), "OK");
    client.send_all(&["INCR n", "GET a", "GET b", "GET c", "GET d", "GET e"]);
    wait_until("the write to be paused", || {
        master.run("CLIENT LIST").text().contains(" cmd=incr ")
    });
    let closed = Port::reserve();
    assert_eq!(master.run(&format!("REPLICAOF 127.0.0.1 {closed}")), "OK");
    assert_eq!(master.run("CLIENT UNPAUSE"), "OK");

    client.read().assert_error("READONLY");
    let mut pushes = 0;
    for key in ["a", "b", "c", "d", "e"] {
        let (reply, before) = read_reply(&mut client);
        assert_eq!(reply, key);
        pushes += before;
    }
    assert!(pushes > 0);
    assert_eq!(master.run("REPLICAOF NO ONE"), "OK");
    client.send(["INCR", "n"]);
    assert_eq!(read_reply(&mut client).0, 1);
}

#[test]
fn redirected_invalidations_work_on_the_read_only_listener_and_outlive_a_replica() {
    let redis = steady().sentinels(1).start();
    redis.wait_replicated();
    let port = Port::reserve();
    let proxy = proxy_for(&redis)
        .route(&format!("read_listen = '{}'", port.address()))
        .args(["--threads", "2"])
        .start();
    wait_until("both replicas to be readable", || {
        let status = proxy.get("/status").body.replace(' ', "");
        status.matches("\"readable\":true").count() == 2
    });
    let (endpoint, master) = (Endpoint::tcp(port.address()), redis.master());
    let mut listener = endpoint.connect();
    let track = format!("CLIENT TRACKING on REDIRECT {}", listen(&mut listener));
    // Enough of them to start out on both replicas.
    let mut readers: Vec<_> = (0..8).map(|_| endpoint.connect()).collect();
    for (number, reader) in readers.iter_mut().enumerate() {
        assert_eq!(reader.pipeline(&["PING", &track]), ["PONG", "OK"]);
        wait_invalidated(&format!("before:{number}"), reader, &mut listener, master);
    }

    let mut serving = None;
    wait_until("the readers to be on a replica", || {
        let port = readers[0].info("tcp_port");
        serving = (redis.nodes()[1..].iter()).find(|node| Some(node.port().to_string()) == port);
        serving.is_some()
    });
    serving.unwrap().kill();

    while listener.read().items()[2] != Value::Null {}
    for (number, reader) in readers.iter_mut().enumerate() {
        wait_invalidated(&format!("after:{number}"), reader, &mut listener, master);
    }
}

#[test]
fn a_redirect_that_was_replaced_is_not_replayed() {
    let redis = lone_master().start();
    let proxy = proxy_for(&redis).start();
    let [mut reader, mut former, mut listener] = [(); 3].map(|()| proxy.client());
    for target in [&mut former, &mut listener] {
        let track = format!("CLIENT TRACKING on REDIRECT {}", listen(target));
        assert_eq!(reader.run(&track), "OK");
    }
    assert_eq!(former.run("QUIT"), "OK");
    former.assert_closed();

    redis.master().run("CLIENT KILL TYPE normal");

    assert_eq!(listener.read().items()[2], Value::Null);
    wait_invalidated("key", &mut reader, &mut listener, redis.master());
}
