//! Resident memory of each proxy at rest, and for each idle client.

use std::thread::sleep;
use std::time::Duration;

use crate::contender::{Arena, Setup};
use crate::cores::Cores;
use crate::options::Options;
use crate::table::{self, figure};

const CLIENTS: usize = 5000;
/// Lets a proxy give back the buffers of clients that have gone idle.
const REST: Duration = Duration::from_secs(2);

pub fn run(options: &Options, cores: &Cores) {
    let per_client = format!("KiB per idle client, of {CLIENTS}");
    table::begin("Memory", 1, &["Proxy", "MiB at rest", &per_client]);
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
        let _first = served(0);
        let at_rest = usage.rss() as f64;
        let _idle: Vec<_> = (0..CLIENTS).map(served).collect();
        sleep(REST);
        let each = (usage.rss() as f64 - at_rest) / CLIENTS as f64;
        table::row(&[
            contender.name,
            figure(at_rest / 1024.0 / 1024.0),
            figure(each / 1024.0),
        ]);
    }
}
