//! Mixed clients and a failover every 20 s, every third one a crash. Panics on a broken promise.
//!
//! Each cycle has audited loads of its own, since only a planned failover must lose nothing. The
//! residents stay connected from start to end, with the state that they set up once.

mod residents;

use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::{Deployment, Load, Proxy, Report};

use crate::contender::masterline;
use crate::cores::Cores;
use crate::options::Options;
use crate::table::{self, figure, median};
use residents::Residents;

const CYCLE: Duration = Duration::from_secs(20);
const MIB: f64 = (1 << 20) as f64;

pub fn run(options: &Options, cores: &Cores) {
    let redis = Deployment::builder()
        .down_after(Duration::from_secs(2))
        .start();
    redis.hasten();
    let proxy = masterline(options, &redis).place(cores.place(1)).start();
    redis.wait_followed(1);
    let residents = Residents::start(&proxy.endpoint());

    let columns = [
        "Fault",
        "At, s",
        "Acknowledged",
        "Lost",
        "In doubt",
        "Pause, ms",
        "MiB",
        "Descriptors",
    ];
    table::begin("Soak", 1, &columns);
    let start = Instant::now();
    let mut memory = Vec::new();
    while memory.is_empty() || start.elapsed() < options.soak_length {
        cycle(&redis, &proxy, memory.len(), start);
        residents.wait_flowing();
        memory.push(proxy.usage().rss() as f64 / MIB);
    }
    println!("\n{}", residents.finish());

    // The first quarter is left to warm up.
    let quarter = |index: usize| {
        let range = memory.len() * index / 4..(memory.len() * (index + 1)).div_ceil(4);
        median(memory[range].iter().copied())
    };
    let (early, late) = (quarter(1), quarter(3));
    println!(
        "{} failovers. Memory: {early:.1} MiB in the second quarter, {late:.1} MiB in the last.",
        memory.len()
    );
    assert!(late <= early * 1.05 + 0.5, "memory grew");
}

fn cycle(redis: &Deployment, proxy: &Proxy, number: usize, start: Instant) {
    let begun = Instant::now();
    let plain = Load::builder(proxy.endpoint()).pace(Duration::from_millis(20));
    let loads = [
        plain.clone(),
        plain
            .writers(2)
            .readers(2)
            .pipeline(16)
            .mixed()
            .pace(Duration::from_millis(50)),
    ]
    .map(|load| load.start());
    let crash = number % 3 == 2;
    if crash {
        let old = redis.master();
        old.kill();
        redis.wait_switch(old);
        old.restart();
    } else {
        redis.failover(number / 3 % 3);
    }
    let master = redis.wait_settled();
    sleep(CYCLE.saturating_sub(begun.elapsed()));

    let reports = loads.map(|load| {
        load.wait_flowing();
        let key = load.key();
        let report = load.finish(&mut master.client());
        master.client().call(["UNLINK", &key]);
        report
    });
    let [plain, pipelined] = &reports;
    let both = |of: fn(&Report) -> usize| (of(plain) + of(pipelined)).to_string();
    table::row(&[
        if crash { "crash" } else { "planned" }.into(),
        (begun - start).as_secs().to_string(),
        both(|report| report.acknowledged),
        both(|report| report.lost),
        both(|report| report.in_doubt()),
        plain.longest_pause.as_millis().to_string(),
        figure(proxy.usage().rss() as f64 / MIB),
        proxy.usage().descriptors().to_string(),
    ]);
    if crash {
        plain.assert_only_in_doubt();
        // A pipeline that is cut short is refused from there on.
        pipelined.assert_consistent();
    } else {
        reports.iter().for_each(Report::assert_flawless);
    }
}
