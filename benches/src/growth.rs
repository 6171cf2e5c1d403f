//! What ten times the clients, users, scripts and subscriptions cost in CPU and memory.

use std::panic::catch_unwind;
use std::path::Path;
use std::time::Duration;

use testkit::{Crowd, CrowdCost, PhaseCost, Proxy};

use crate::cores::Cores;
use crate::options::Options;
use crate::table::{self, figure, millis};

const CROWDS: [(&str, Crowd); 7] = [
    ("Clients", Crowd::Clients),
    ("Clients that all block", Crowd::BlockedClients),
    ("ACL users, one script", Crowd::UsersWithOneScript),
    ("ACL users, a script each", Crowd::UsersWithOwnScripts),
    ("Scripts of one user", Crowd::Scripts),
    ("Subscribers", Crowd::Subscribers),
    ("Subscriptions of one client", Crowd::Subscriptions),
];
const USUAL: usize = 1000;
const FACTOR: usize = 10;
/// How often the proxy probes an idle link.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

pub fn run(options: &Options, cores: &Cores, open_files: usize) {
    let columns = [
        "Crowd",
        "Through",
        "Phase",
        "N",
        "10N",
        "CPU ms at N",
        "at 10N",
        "Ratio",
        "MiB at N",
        "at 10N",
        "Ratio",
        "Longest read, ms at N",
        "at 10N",
    ];
    table::begin(
        &format!("Growth, with {open_files} open files"),
        3,
        &columns,
    );
    for (name, crowd) in CROWDS
        .into_iter()
        .filter(|(name, _)| options.wants_load(name))
    {
        let size = usual_size(crowd, open_files);
        for (proxy, binary) in options.masterlines() {
            if options.wants_proxy(proxy) {
                let sizes = [size, FACTOR * size];
                let costs = sizes.map(|size| measure(crowd, size, binary, cores));
                print_rows([name, proxy], sizes, costs);
            }
        }
    }
}

/// The largest round size whose tenfold leaves the proxy a twentieth of its open files.
fn usual_size(crowd: Crowd, open_files: usize) -> usize {
    let fits = |size: &usize| crowd.descriptors(FACTOR * size) <= open_files - open_files / 20;
    let mut sizes = (100..=USUAL).rev().step_by(100);
    sizes.find(fits).expect("`ulimit -Hn` is too low")
}

/// None if the proxy gave a wrong answer or stalled; the reason is on standard error.
fn measure(crowd: Crowd, size: usize, binary: &Path, cores: &Cores) -> Option<CrowdCost> {
    let proxy = |redis: &_| Proxy::builder(binary).follow(redis).place(cores.place(1));
    catch_unwind(|| crowd.measure(size, KEEP_ALIVE, proxy)).ok()
}

fn print_rows(labels: [&str; 2], sizes: [usize; 2], costs: [Option<CrowdCost>; 2]) {
    let both = |of: &dyn Fn(CrowdCost) -> f64| costs.map(|cost| cost.map_or(f64::NAN, of));
    let with_ratio = |[small, large]: [f64; 2]| [small, large, large / small];
    let row = |phase: &str, of: fn(CrowdCost) -> PhaseCost, reads: [f64; 2]| {
        let cpu = with_ratio(both(&|cost| millis(of(cost).cpu)));
        let memory = with_ratio(both(&|cost| of(cost).memory as f64 / 1024.0 / 1024.0));
        let figures = [&sizes.map(|size| size as f64)[..], &cpu, &memory, &reads].concat();
        let labels = labels.into_iter().chain([phase]).map(String::from);
        table::row(
            &labels
                .chain(figures.into_iter().map(figure))
                .collect::<Vec<_>>(),
        );
    };
    row("set up", |cost| cost.set_up, [f64::NAN; 2]);
    row("idle", |cost| cost.idle, [f64::NAN; 2]);
    row("blocked", |cost| cost.blocked, [f64::NAN; 2]);
    row(
        "failover",
        |cost| cost.failover,
        both(&|cost| millis(cost.longest_read)),
    );
}
