//! Every request is answered, wherever in a burst the socket of a shared link fills.

use testkit::{Client, Deployment, Proxy, Value, encode};

use crate::proxy_for;

/// Too large to wait for a batch, and too small for a private link.
const VALUE: usize = 132_000;
/// More than a socket holds.
const PLENTY: usize = 64;

/// A shared link to a master that has just frozen, with one SET from each of `writers` sent to it.
struct Burst {
    writers: Vec<Client>,
    reader: Client,
    proxy: Proxy,
    redis: Deployment,
}

impl Burst {
    fn send(writers: usize) -> Self {
        let redis = Deployment::single();
        let proxy = proxy_for(&redis).start();
        let mut writers: Vec<_> = (0..writers).map(|_| proxy.client()).collect();
        let mut reader = proxy.client();
        // Requests gather into batches only on a link that has made a quick round trip.
        for _ in 0..2000 {
            assert_eq!(reader.run("PING"), "PONG");
        }
        for writer in &mut writers {
            assert_eq!(writer.run("PING"), "PONG");
        }
        let set = encode([b"SET".as_slice(), b"k", &vec![b'x'; VALUE]]);
        redis.node(0).freeze();
        for writer in &mut writers {
            writer.send_raw(&set);
            proxy.wait_caught_up();
        }
        Self {
            writers,
            reader,
            proxy,
            redis,
        }
    }
}

#[test]
fn a_small_request_behind_a_partly_written_one_strands_neither() {
    let fitting = Burst::send(PLENTY).redis.node(0).unread_bytes() / VALUE;
    for writers in fitting.saturating_sub(1)..=fitting + 2 {
        let mut burst = Burst::send(writers);
        burst.reader.send_all(&["GET other"]);
        burst.proxy.wait_caught_up();
        burst.redis.node(0).thaw();

        for writer in &mut burst.writers {
            assert_eq!(writer.read(), "OK");
        }
        assert_eq!(burst.reader.read(), Value::Null);
    }
}
