//! Runs loads on every contender in interleaved rounds, and prints the medians.

use std::time::Duration;

use testkit::Usage;

use crate::contender::{Arena, Contender, MASTERLINE};
use crate::cores::Cores;
use crate::driver::Timing;
use crate::loads::{self, Load};
use crate::options::Options;
use crate::table::{self, figure, median};

const WARM_UP: Duration = Duration::from_millis(100);

struct Sample {
    timing: Timing,
    /// Microseconds of CPU per operation.
    proxy_cpu: f64,
    master_cpu: f64,
}

/// One contender's rounds of one load, or why they stopped.
type Rounds = Result<Vec<Sample>, String>;

pub fn run(title: &str, mut loads: Vec<Load>, options: &Options, cores: &Cores) {
    loads.retain(|load| options.wants_load(load.name));
    let columns = [
        "Load",
        "Through",
        "Per second",
        "p50 µs",
        "p99 µs",
        "Proxy CPU µs",
        "Master CPU µs",
        "Rate ÷ Masterline's",
        "Masterline's CPU ÷ this",
    ];
    table::begin(title, 2, &columns);
    for group in loads.chunk_by(|a, b| a.setup == b.setup) {
        let mut arena = Arena::new(group[0].setup, options, cores);
        loads::seed(&mut arena.redis.node(0).client());
        let contenders = arena.contenders();
        let master = arena.redis.node(0).usage();
        for load in group {
            let entrants: Vec<_> = contenders
                .iter()
                .filter(|contender| load.suits(contender))
                .collect();
            print_rows(load, &entrants, &measure(load, &entrants, master, options));
        }
    }
}

fn measure(load: &Load, entrants: &[&Contender], master: Usage, options: &Options) -> Vec<Rounds> {
    let warm_up = |contender: &&Contender| Ok(vec![sample(load, contender, master, WARM_UP, 0.0)?]);
    let mut results: Vec<Rounds> = entrants.iter().map(warm_up).collect();
    for round in 0..options.rounds() {
        // Each round starts with another contender, so that nobody always follows the same one.
        for index in (0..entrants.len()).map(|turn| (turn + round) % entrants.len()) {
            if let Ok(samples) = &mut results[index] {
                let rate = samples[round].timing.per_second;
                match sample(load, entrants[index], master, options.length, rate) {
                    Ok(sample) => samples.push(sample),
                    Err(cause) => results[index] = Err(cause),
                }
            }
        }
    }
    for samples in results.iter_mut().flatten() {
        samples.remove(0);
    }
    results
}

fn sample(
    load: &Load,
    contender: &Contender,
    master: Usage,
    length: Duration,
    rate: f64,
) -> Result<Sample, String> {
    let micros = |usage: Usage| usage.cpu_time().as_secs_f64() * 1e6;
    let mut marks = Vec::new();
    let mut mark = || marks.push((contender.usage.map_or(f64::NAN, micros), micros(master)));
    let timing = load.driver.run(contender, length, rate, &mut mark)?;
    let operations = timing.operations as f64;
    Ok(Sample {
        timing,
        proxy_cpu: (marks[1].0 - marks[0].0) / operations,
        master_cpu: (marks[1].1 - marks[0].1) / operations,
    })
}

fn print_rows(load: &Load, entrants: &[&Contender], results: &[Rounds]) {
    let middle = |rounds: &Rounds, of: fn(&Sample) -> f64| median(rounds.iter().flatten().map(of));
    let rate = |rounds: &Rounds| middle(rounds, |sample| sample.timing.per_second);
    let cpu = |rounds: &Rounds| middle(rounds, |sample| sample.proxy_cpu);
    let ours = entrants
        .iter()
        .position(|contender| contender.name == MASTERLINE);
    let (our_rate, our_cpu) = ours.map_or((f64::NAN, f64::NAN), |ours| {
        (rate(&results[ours]), cpu(&results[ours]))
    });
    for (contender, rounds) in entrants.iter().zip(results) {
        if let Err(cause) = rounds {
            table::row(&[load.name, &contender.name, &format!("failed: {cause}")]);
            continue;
        }
        let figures = [
            rate(rounds),
            middle(rounds, |sample| sample.timing.p50_micros),
            middle(rounds, |sample| sample.timing.p99_micros),
            cpu(rounds),
            middle(rounds, |sample| sample.master_cpu),
            rate(rounds) / our_rate,
            our_cpu / cpu(rounds),
        ];
        table::row(
            &[
                &[load.name.into(), contender.name.clone()][..],
                &figures.map(figure),
            ]
            .concat(),
        );
    }
}
