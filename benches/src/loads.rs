//! The loads of each suite, and the data that they read.

mod steps;

use testkit::Client;

use crate::contender::{Contender, Setup};
use crate::driver::{Driver, Step};

const SCRAPE: &str = "a /metrics scrape";

pub struct Load {
    pub name: &'static str,
    pub setup: Setup,
    pub driver: Driver,
}

impl Load {
    pub fn suits(&self, contender: &Contender) -> bool {
        self.name != SCRAPE || contender.admin.is_some()
    }
}

pub fn seed(master: &mut Client) {
    for (key, size) in [
        ("small", 3),
        ("16KiB", 16 << 10),
        ("1MiB", 1 << 20),
        ("32MiB", 32 << 20),
    ] {
        assert_eq!(
            master.call([b"SET".as_slice(), key.as_bytes(), &vec![b'x'; size]]),
            "OK"
        );
    }
    for (key, length) in [("list", 100), ("long", 100_000)] {
        assert_eq!(
            master.call([vec!["RPUSH", key], vec!["xxx"; length]].concat()),
            length as i64
        );
    }
}

pub fn core() -> Vec<Load> {
    let load =
        |name, clients, pipeline, args| benchmark(Setup::Everyone, name, clients, pipeline, args);
    vec![
        load("50 connections, GET", 50, 1, "GET small"),
        load("1,000 connections, GET", 1000, 1, "GET small"),
        load("50, pipeline 16, GET", 50, 16, "GET small"),
        load("50, pipeline 16, SET", 50, 16, "-t set"),
        load("16, pipeline 128, GET", 16, 128, "GET small"),
        load("50, LRANGE of 100", 50, 1, "LRANGE list 0 99"),
        load("50, 16 KiB GET", 50, 1, "GET 16KiB"),
        load("50, 16 KiB SET", 50, 1, "-t set -d 16384"),
        load("8, 1 MiB GET", 8, 1, "GET 1MiB"),
        load("8, 1 MiB SET", 8, 1, "-t set -d 1048576"),
        load("a connection per request", 50, 1, "-k 0 GET small"),
        load("one connection", 1, 1, "GET small"),
    ]
}

pub fn durability() -> Vec<Load> {
    vec![
        benchmark(Setup::Replicas, "50 connections, SET", 50, 1, "-t set"),
        benchmark(Setup::Replicas, "50, pipeline 16, SET", 50, 16, "-t set"),
    ]
}

pub fn wide() -> Vec<Load> {
    let load = |name, clients, connect| stepped(Setup::Plain, name, clients, connect);
    let tls = |name, clients, connect| stepped(Setup::Tls, name, clients, connect);
    let throughout = |name, clients, connect| stepped(Setup::TlsThroughout, name, clients, connect);
    vec![
        load("transaction of 2", 16, |to, client| {
            steps::transaction(to, client, 2)
        }),
        load("transaction of 1,000", 4, |to, client| {
            steps::transaction(to, client, 1000)
        }),
        load("WATCH, GET, transaction", 16, steps::optimistic),
        load("EVALSHA", 16, steps::evalsha),
        load("EVAL of 100 bytes", 16, |to, client| {
            steps::eval(to, client, 100)
        }),
        load("EVAL of 16 KiB", 16, |to, client| {
            steps::eval(to, client, 16 << 10)
        }),
        load("blocking queue, small jobs", 16, |to, client| {
            steps::queue(to, client, 10)
        }),
        load("blocking queue, 64 KiB jobs", 4, |to, client| {
            steps::queue(to, client, 64 << 10)
        }),
        load("blocking XREAD", 16, steps::stream),
        load("publish to 1", 16, |to, client| {
            steps::fan_out(to, client, 1, 10)
        }),
        load("publish to 100", 2, |to, client| {
            steps::fan_out(to, client, 100, 10)
        }),
        load("publish 64 KiB to 10", 2, |to, client| {
            steps::fan_out(to, client, 10, 64 << 10)
        }),
        load("RESP3 GET", 16, |to, client| {
            steps::after(to, client, "HELLO 3", "GET small")
        }),
        load("tracking: read, write, invalidation", 16, steps::tracking),
        load("named clients, GET", 16, |to, client| {
            steps::after(to, client, "CLIENT SETNAME app", "GET small")
        }),
        load("SET and WAIT", 16, steps::wait),
        load("SCAN", 16, |to, client| {
            steps::repeat(to, client, "SCAN 0", 1)
        }),
        load("AUTH on each new connection", 16, steps::login),
        load("32 MiB GET", 1, |to, client| {
            steps::repeat(to, client, "GET 32MiB", 1)
        }),
        load("LRANGE of 100,000", 1, |to, client| {
            steps::repeat(to, client, "LRANGE long 0 -1", 1)
        }),
        load("50 GETs beside a 1 MiB GET", 4, steps::beside_bulk),
        load("CLIENT UNBLOCK", 4, steps::unblock),
        load("connect, CLIENT ID, CLIENT KILL", 4, steps::kill),
        load("GET under MONITOR", 1, steps::monitor),
        load(SCRAPE, 1, steps::scrape),
        // It leaves the master with a replication backlog, so it comes last.
        load("SYNC of 34 MiB", 1, steps::sync),
        tls("TLS, 50 connections", 50, |to, client| {
            steps::repeat(to, client, "GET small", 1)
        }),
        tls("TLS, 50, batches of 16", 50, |to, client| {
            steps::repeat(to, client, "GET small", 16)
        }),
        tls("TLS, 1 MiB GET", 4, |to, client| {
            steps::repeat(to, client, "GET 1MiB", 1)
        }),
        tls("TLS, AUTH on each new connection", 4, steps::login),
        throughout("TLS on every leg, 50 connections", 50, |to, client| {
            steps::repeat(to, client, "GET small", 1)
        }),
        throughout("TLS on every leg, 1 MiB GET", 4, |to, client| {
            steps::repeat(to, client, "GET 1MiB", 1)
        }),
        benchmark(
            Setup::Unix,
            "Unix socket, 50 connections",
            50,
            1,
            "GET small",
        ),
        benchmark(
            Setup::Unix,
            "Unix socket, 50, pipeline 16",
            50,
            16,
            "GET small",
        ),
        stepped(Setup::ManyRoutes, "16 routes, GET", 32, |to, client| {
            steps::repeat(to, client, "GET small", 1)
        }),
        benchmark(
            Setup::TwoThreads,
            "two threads, 50, pipeline 16",
            50,
            16,
            "GET small",
        ),
    ]
}

fn benchmark(
    setup: Setup,
    name: &'static str,
    clients: usize,
    pipeline: usize,
    args: &'static str,
) -> Load {
    Load {
        name,
        setup,
        driver: Driver::Benchmark {
            clients,
            pipeline,
            args,
        },
    }
}

fn stepped(
    setup: Setup,
    name: &'static str,
    clients: usize,
    connect: fn(&Contender, usize) -> Step,
) -> Load {
    Load {
        name,
        setup,
        driver: Driver::Steps { clients, connect },
    }
}
