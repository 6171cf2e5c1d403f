//! Generates one load on one contender, and times it from the client's side.

use std::process::Command;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use testkit::{Process, wait_within};

use crate::contender::{Contender, Door};
use crate::table::quantile;

/// One client's next operation.
pub type Step = Box<dyn FnMut() + Send>;

pub enum Driver {
    /// `redis-benchmark`, with these further arguments. An operation is a request.
    Benchmark {
        clients: usize,
        pipeline: usize,
        args: &'static str,
    },
    /// A thread for each client, which `connect` prepares. An operation is a step.
    Steps {
        clients: usize,
        connect: fn(&Contender, usize) -> Step,
    },
}

/// What the clients saw.
pub struct Timing {
    pub operations: usize,
    pub per_second: f64,
    pub p50_micros: f64,
    pub p99_micros: f64,
}

impl Driver {
    /// Runs for about `length`, if the contender manages `rate` operations a second. Calls `mark`
    /// just before and just after the part that it times.
    pub fn run(
        &self,
        contender: &Contender,
        length: Duration,
        rate: f64,
        mark: &mut dyn FnMut(),
    ) -> Result<Timing, String> {
        match *self {
            Self::Benchmark {
                clients,
                pipeline,
                args,
            } => {
                let batch = clients * pipeline;
                // Enough rounds that connecting is a small share, but few in a first, blind run.
                let least = if rate > 0.0 { 100 } else { 10 };
                let rounds = (rate * length.as_secs_f64()) as usize / batch;
                let operations = (rounds.max(least) * batch).max(500);
                let mut command = benchmark_command(&contender.doors[0]);
                command
                    .args(format!("-c {clients} -P {pipeline} -n {operations} {args}").split(' '));
                mark();
                let timing = benchmark(command, operations);
                mark();
                timing
            }
            Self::Steps { clients, connect } => steps(
                (0..clients)
                    .map(|index| connect(contender, index))
                    .collect(),
                length,
                mark,
            ),
        }
    }
}

fn benchmark_command(door: &Door) -> Command {
    let mut command = Command::new("redis-benchmark");
    match door {
        Door::Tcp(port) => command.args(["-p", &port.to_string()]),
        Door::Tls(..) => panic!("redis-benchmark would count its handshakes among the requests"),
        Door::Unix(path) => command.arg("-s").arg(path),
    };
    command.arg("--csv");
    command
}

fn benchmark(command: Command, operations: usize) -> Result<Timing, String> {
    const LIMIT: Duration = Duration::from_secs(30);
    let process = Process::spawn("redis-benchmark", command);
    let start = Instant::now();
    wait_within(2 * LIMIT, "redis-benchmark", || {
        (process.exit_status().is_some() || start.elapsed() > LIMIT).then_some(())
    });
    let log = process.log();
    let last = log.lines().last().unwrap_or("no answer");
    // The columns are the test, its rate, and the mean, least, p50, p95, p99 and most milliseconds.
    let figures: Vec<f64> = last
        .split("\",\"")
        .skip(1)
        .filter_map(|cell| cell.trim_matches('"').parse().ok())
        .collect();
    match figures[..] {
        [per_second, _, _, p50, _, p99, _] => Ok(Timing {
            operations,
            per_second,
            p50_micros: p50 * 1e3,
            p99_micros: p99 * 1e3,
        }),
        _ => Err(last.into()),
    }
}

fn steps(
    mut clients: Vec<Step>,
    length: Duration,
    mark: &mut dyn FnMut(),
) -> Result<Timing, String> {
    // A first step opens the links, which is not what is being timed.
    clients.iter_mut().for_each(|step| step());
    let gate = Barrier::new(clients.len() + 1);
    let (latencies, elapsed) = thread::scope(|scope| {
        let threads: Vec<_> = (clients.iter_mut())
            .map(|step| {
                scope.spawn(|| {
                    gate.wait();
                    repeat(step, length)
                })
            })
            .collect();
        mark();
        let start = Instant::now();
        gate.wait();
        let latencies: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        mark();
        (latencies, start.elapsed())
    });
    let latencies: Result<Vec<_>, _> = latencies.into_iter().collect();
    let mut latencies = latencies.map_err(|_| "a client failed")?.concat();
    Ok(Timing {
        operations: latencies.len(),
        per_second: latencies.len() as f64 / elapsed.as_secs_f64(),
        p50_micros: quantile(&mut latencies, 0.5),
        p99_micros: quantile(&mut latencies, 0.99),
    })
}

/// Returns each step's microseconds.
fn repeat(step: &mut Step, length: Duration) -> Vec<f64> {
    let mut latencies = Vec::new();
    let start = Instant::now();
    while start.elapsed() < length {
        let begun = Instant::now();
        step();
        latencies.push(begun.elapsed().as_secs_f64() * 1e6);
    }
    latencies
}
