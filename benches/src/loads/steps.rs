//! Workloads that `redis-benchmark` cannot make. Each checks its replies, so an error is not timed.

use std::io::{self, BufRead, BufReader, Read};

use testkit::{Client, Value, encode, http_get};

use crate::contender::Contender;
use crate::driver::Step;

/// Repeats a pipeline of `depth` times `line`.
pub fn repeat(to: &Contender, client: usize, line: &str, depth: usize) -> Step {
    exchange(
        to.endpoint(client).connect(),
        encode(line.split(' ')).repeat(depth),
        depth,
    )
}

/// Repeats `line` on a connection that began with `opening`.
pub fn after(to: &Contender, client: usize, opening: &str, line: &str) -> Step {
    let mut connection = to.endpoint(client).connect();
    succeed(&connection.run(opening));
    exchange(connection, encode(line.split(' ')), 1)
}

pub fn transaction(to: &Contender, client: usize, length: usize) -> Step {
    let requests = [
        encode(["MULTI"]),
        encode(["INCR", "count"]).repeat(length),
        encode(["EXEC"]),
    ];
    exchange(to.endpoint(client).connect(), requests.concat(), length + 2)
}

pub fn optimistic(to: &Contender, client: usize) -> Step {
    let mut connection = to.endpoint(client).connect();
    let [watch, get, incr] =
        ["WATCH", "GET", "INCR"].map(|name| format!("{name} watched:{client}"));
    Box::new(move || {
        succeed(&connection.run(&watch));
        succeed(&connection.run(&get));
        assert_eq!(
            connection.pipeline(&["MULTI", &incr, "EXEC"])[2]
                .items()
                .len(),
            1
        );
    })
}

pub fn evalsha(to: &Contender, client: usize) -> Step {
    let mut connection = to.endpoint(client).connect();
    let sha = connection.call(["SCRIPT", "LOAD", &script(100)]).text();
    exchange(connection, encode(["EVALSHA", &sha, "1", "count"]), 1)
}

pub fn eval(to: &Contender, client: usize, size: usize) -> Step {
    exchange(
        to.endpoint(client).connect(),
        encode(["EVAL", &script(size), "1", "count"]),
        1,
    )
}

pub fn wait(to: &Contender, client: usize) -> Step {
    let requests = [encode(["SET", "written", "x"]), encode(["WAIT", "0", "0"])];
    exchange(to.endpoint(client).connect(), requests.concat(), 2)
}

pub fn queue(to: &Contender, client: usize, size: usize) -> Step {
    let key = unique("queue");
    let (wait, wake) = (
        encode(["BLPOP", &key, "0"]),
        encode(["RPUSH", &key, &"x".repeat(size)]),
    );
    let [mut consumer, mut producer] = [(); 2].map(|()| to.endpoint(client).connect());
    consumer.send_raw(&wait);
    Box::new(move || {
        producer.send_raw(&wake);
        succeed(&producer.read());
        succeed(&consumer.read());
        consumer.send_raw(&wait);
    })
}

pub fn stream(to: &Contender, client: usize) -> Step {
    let [mut consumer, mut producer] = [(); 2].map(|()| to.endpoint(client).connect());
    let key = unique("stream");
    let mut last = "0".to_owned();
    Box::new(move || {
        consumer.send(["XREAD", "BLOCK", "0", "STREAMS", &key, &last]);
        last = producer
            .call(["XADD", &key, "MAXLEN", "10", "*", "field", "value"])
            .text();
        assert_eq!(consumer.read().items().len(), 1);
    })
}

pub fn fan_out(to: &Contender, client: usize, audience: usize, size: usize) -> Step {
    let channel = unique("channel");
    let subscribe = |_| {
        let mut subscriber = to.endpoint(client).connect();
        succeed(&subscriber.call(["SUBSCRIBE", &channel]));
        subscriber
    };
    let mut subscribers: Vec<_> = (0..audience).map(subscribe).collect();
    let mut publisher = to.endpoint(client).connect();
    let publish = encode(["PUBLISH", &channel, &"x".repeat(size)]);
    Box::new(move || {
        publisher.send_raw(&publish);
        assert_eq!(publisher.read(), audience as i64);
        for subscriber in &mut subscribers {
            assert_eq!(subscriber.read().items()[2].bytes().len(), size);
        }
    })
}

pub fn tracking(to: &Contender, client: usize) -> Step {
    let [mut reader, mut writer] = [(); 2].map(|()| to.endpoint(client).connect());
    reader
        .pipeline(&["HELLO 3", "CLIENT TRACKING ON"])
        .iter()
        .for_each(succeed);
    let key = unique("tracked");
    Box::new(move || {
        succeed(&reader.call(["GET", &key]));
        succeed(&writer.call(["INCR", &key]));
        assert_eq!(reader.read().items()[0], "invalidate");
    })
}

pub fn login(to: &Contender, client: usize) -> Step {
    let endpoint = to.endpoint(client).user("app", "secret");
    Box::new(move || succeed(&endpoint.connect().run("GET small")))
}

/// The small requests go one at a time, while the large reply is on its way to another client.
pub fn beside_bulk(to: &Contender, client: usize) -> Step {
    let [mut bulk, mut small] = [(); 2].map(|()| to.endpoint(client).connect());
    Box::new(move || {
        bulk.send(["GET", "1MiB"]);
        (0..50).for_each(|_| succeed(&small.run("GET small")));
        succeed(&bulk.read());
    })
}

pub fn unblock(to: &Contender, client: usize) -> Step {
    let [mut blocked, mut operator] = [(); 2].map(|()| to.endpoint(client).connect());
    let unblock = format!("CLIENT UNBLOCK {}", blocked.run("CLIENT ID").int());
    Box::new(move || {
        blocked.send(["BLPOP", "nothing", "0"]);
        while operator.run(&unblock).int() == 0 {}
        assert_eq!(blocked.read(), Value::Null);
    })
}

pub fn kill(to: &Contender, client: usize) -> Step {
    let endpoint = to.endpoint(client);
    let mut operator = endpoint.connect();
    Box::new(move || {
        let mut victim = endpoint.connect();
        let kill = format!("CLIENT KILL ID {}", victim.run("CLIENT ID").int());
        assert_eq!(operator.run(&kill), 1);
        victim.read_to_end();
    })
}

pub fn monitor(to: &Contender, client: usize) -> Step {
    let [mut monitor, mut watched] = [(); 2].map(|()| to.endpoint(client).connect());
    succeed(&monitor.run("MONITOR"));
    Box::new(move || {
        succeed(&watched.run("GET small"));
        while !monitor.read().text().contains("small") {}
    })
}

/// What `redis-cli --rdb` does.
pub fn sync(to: &Contender, client: usize) -> Step {
    let endpoint = to.endpoint(client);
    succeed(&endpoint.connect().run("CONFIG SET rdbcompression no"));
    Box::new(move || {
        let mut replica = endpoint.connect();
        replica.send(["SYNC"]);
        let mut stream = BufReader::with_capacity(1 << 18, replica.socket());
        // Empty lines keep the connection alive until the file is ready.
        let mut lines = stream.by_ref().lines().map_while(Result::ok);
        let length = lines.find_map(|line| line.strip_prefix('$')?.parse().ok());
        let length = length.expect("no snapshot");
        assert_eq!(
            io::copy(&mut stream.take(length), &mut io::sink()).ok(),
            Some(length)
        );
    })
}

pub fn scrape(to: &Contender, _client: usize) -> Step {
    let admin = to.admin.clone().expect("no metrics");
    Box::new(move || assert_eq!(http_get(&admin, "/metrics").expect("no answer").status, 200))
}

fn exchange(mut connection: Client, requests: Vec<u8>, replies: usize) -> Step {
    Box::new(move || {
        connection.send_raw(&requests);
        (0..replies).for_each(|_| succeed(&connection.read()));
    })
}

fn script(size: usize) -> String {
    format!("{:size$}", "return redis.call('INCR', KEYS[1])")
}

/// A name that no client of an earlier round still waits on.
fn unique(kind: &str) -> String {
    format!("{kind}:{}", fastrand::u64(..))
}

#[track_caller]
fn succeed(reply: &Value) {
    assert!(reply.error_code().is_none(), "{reply:?}");
}
