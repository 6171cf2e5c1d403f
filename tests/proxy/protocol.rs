//! Requests and replies pass unchanged, in every shape that RESP allows.

use testkit::{Deployment, Endpoint, Load, Proxy, Value, encode, wait_until};

use crate::proxy_for;

/// One command for each type of reply.
const SHAPES: &[&str] = &[
    "FLUSHALL",
    "SET text value",
    "GET text",
    "GET missing",
    "INCR number",
    "INCR text",
    "RPUSH list a b c",
    "LRANGE list 0 -1",
    "LRANGE missing 0 -1",
    "MGET text missing number",
    "HSET hash field value",
    "HGETALL hash",
    "SADD set 1 2 3",
    "SMEMBERS set",
    "ZADD sorted 1.5 a inf b",
    "ZSCORE sorted b",
    "ZRANGE sorted 0 -1 WITHSCORES",
    "XADD stream 1-1 field value",
    "XREAD STREAMS stream 0",
    "XREAD STREAMS stream 5",
    "COMMAND INFO get",
    "PING",
    "PING message",
    "GET",
    "NOSUCHCOMMAND argument",
];

#[test]
fn a_write_reaches_the_master() {
    let (redis, proxy) = single();
    assert_eq!(proxy.client().run("SET k v"), "OK");
    assert_eq!(redis.master().run("GET k"), "v");
}

#[test]
fn every_type_of_reply_arrives_byte_for_byte() {
    let (redis, proxy) = single();
    for hello in ["HELLO 2", "HELLO 3"] {
        let replies = [redis.master().client(), proxy.client()].map(|mut client| {
            client.run(hello);
            let replies = SHAPES.iter().map(|line| {
                client.send_all(&[line]);
                client.read_raw().escape_ascii().to_string()
            });
            replies.collect::<Vec<_>>()
        });
        assert_eq!(replies[1], replies[0], "after {hello}");
    }
}

#[test]
fn a_pipeline_gets_the_replies_that_redis_gives() {
    let (redis, proxy) = single();
    assert_same_as_redis(&redis, &proxy, &commands(SHAPES));
}

#[test]
fn inline_commands_are_split_as_redis_splits_them() {
    let (redis, proxy) = single();
    let lines = b"FLUSHALL\r\nset \"a b\" 'c d'\nGET \"a b\"\r\n\r\n   \r\n\
        ECHO \"\\x00\\xff\\n\\\"\"\r\n  PING \t hi  \r\n*1\r\n$4\r\nPING\r\nECHO ''\r\n";
    assert_same_as_redis(&redis, &proxy, lines);
    assert_same_as_redis(&redis, &proxy, b"PING\r\nECHO \"unbalanced\r\n");
}

#[test]
fn a_request_may_arrive_a_byte_at_a_time() {
    let (_redis, proxy) = single();
    let mut client = proxy.client();
    let mut pacer = proxy.client();
    for byte in [encode(["SET", "k", "a\r\nb"]), b"GET k\r\n".to_vec()].concat() {
        client.send_raw(&[byte]);
        // A round trip in between makes the proxy read each byte on its own.
        pacer.run("PING");
    }
    assert_eq!(client.read(), "OK");
    assert_eq!(client.read(), "a\r\nb");
}

#[test]
fn binary_keys_and_values_of_any_size_come_back_intact() {
    let (_redis, proxy) = single();
    let mut client = proxy.client();
    let key = b"\0\r\n*1\r\n$4\r\nQUIT\r\n\xff".as_slice();
    let pattern = (0..=255).chain(*b"\r\n+OK\r\n$-1\r\n");
    let around_powers_of_two =
        (0..=22).flat_map(|power| [(1 << power) - 1, 1 << power, (1 << power) + 1]);
    for size in around_powers_of_two {
        let value: Vec<u8> = pattern.clone().cycle().take(size).collect();
        client.send_raw(
            &[
                encode([b"SET".as_slice(), key, &value]),
                encode([b"GET".as_slice(), key]),
            ]
            .concat(),
        );
        assert_eq!(client.read(), "OK");
        assert_eq!(client.read(), Value::Bulk(value));
    }
}

#[test]
fn concurrent_pipelines_are_never_crossed() {
    let redis = Deployment::single();
    for threads in ["1", "3"] {
        let proxy = proxy_for(&redis).args(["--threads", threads]).start();
        let load = Load::builder(proxy.endpoint())
            .pipeline(100)
            .mixed()
            .start();
        wait_until("20,000 writes", || load.acknowledged() > 20_000);
        load.finish(&mut redis.master().client()).assert_flawless();
    }
}

/// A master that never fails over, and a proxy on default settings.
pub fn single() -> (Deployment, Proxy) {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).start();
    (redis, proxy)
}

pub fn commands(lines: &[&str]) -> Vec<u8> {
    lines
        .iter()
        .flat_map(|line| encode(line.split(' ')))
        .collect()
}

/// Sends `requests` and a QUIT on a new connection, to Redis and to the proxy, and compares.
#[track_caller]
pub fn assert_same_as_redis(redis: &Deployment, proxy: &Proxy, requests: &[u8]) {
    let [direct, proxied] = [redis.master().address(), proxy.address()].map(|address| {
        let mut client = Endpoint::tcp(address).connect();
        client.send_raw(&[requests, &encode(["QUIT"])].concat());
        client.read_to_end().escape_ascii().to_string()
    });
    assert!(!direct.is_empty(), "Redis answered nothing");
    assert_eq!(proxied, direct);
}
