//! What each proxy takes at rest, under light use, and for each idle client.

use std::thread::sleep;
use std::time::{Duration, Instant};

use testkit::Usage;

use crate::contender::{Arena, Setup};
use crate::cores::Cores;
use crate::options::Options;
use crate::table::{self, figure, median};

const CLIENTS: usize = 5000;
/// Lets a proxy give back the buffers of clients that have gone idle.
const REST: Duration = Duration::from_secs(2);

/// Light use: this many writes, with a pause before each.
const TRICKLE: (usize, Duration) = (40, Duration::from_millis(100));

pub fn run(options: &Options, cores: &Cores) {
    let per_client = format!("KiB per idle client, of {CLIENTS}");
    table::begin(
        "Memory",
        1,
        &[
            "Proxy",
            "MiB at rest",
            &per_client,
            "% of a core at rest",
            "% at 10 writes a second",
            "p50 µs of those",
        ],
    );
    let mut arena = Arena::new(Setup::Everyone, options, cores);
    for contender in arena.contenders() {
        let Some(usage) = contender.usage else {
            continue;
        };
        let served = |index| {
            let mut client = contender.endpoint(index).connect();
            assert_eq!(client.run("GET missing").error_code(), None);
            client
        };
        let mut first = served(0);
        let at_rest = usage.rss() as f64;
        let idle_share = share_of_core(usage, || sleep(REST));
        let mut latencies = Vec::new();
        let light_share = share_of_core(usage, || {
            for _ in 0..TRICKLE.0 {
                sleep(TRICKLE.1);
                let sent = Instant::now();
                assert_eq!(first.run("SET light x"), "OK");
                latencies.push(sent.elapsed().as_secs_f64() * 1e6);
            }
        });
        let _idle: Vec<_> = (0..CLIENTS).map(served).collect();
        sleep(REST);
        let each = (usage.rss() as f64 - at_rest) / CLIENTS as f64;
        table::row(&[
            contender.name,
            figure(at_rest / 1024.0 / 1024.0),
            figure(each / 1024.0),
            figure(idle_share),
            figure(light_share),
            figure(median(latencies)),
        ]);
    }
}

/// In per cent.
fn share_of_core(usage: Usage, period: impl FnOnce()) -> f64 {
    let (start, before) = (Instant::now(), usage.cpu_time());
    period();
    100.0 * (usage.cpu_time() - before).div_duration_f64(start.elapsed())
}
