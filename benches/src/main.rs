//! Measures Masterline beside other proxies, on one machine in one run, and prints Markdown.
//!
//! Only ratios within one run count. The proxy has the last core to itself; Redis, Sentinel and
//! the load share the others.

mod compare;
mod contender;
mod cores;
mod driver;
mod failover;
mod growth;
mod loads;
mod memory;
mod options;
mod pause;
mod peers;
mod soak;
mod table;

use clap::Parser;

use crate::options::{Options, Suite};

fn main() {
    let options = Options::parse();
    let open_files = testkit::raise_descriptor_limit(peers::DESCRIPTORS);
    let cores = cores::Cores::claim();
    for suite in &options.suites {
        match suite {
            Suite::Table => compare::run("Core loads", loads::core(), &options, &cores),
            Suite::Wide => compare::run("Other workloads", loads::wide(), &options, &cores),
            Suite::Durability => compare::run("Durability", loads::durability(), &options, &cores),
            Suite::Memory => memory::run(&options, &cores),
            Suite::Failover => failover::run(&options, &cores),
            Suite::Switchover => pause::by_kind(&options, &cores),
            Suite::Crowded => pause::by_crowd(&options, &cores, open_files as usize),
            Suite::Growth => growth::run(&options, &cores, open_files as usize),
            Suite::Soak => soak::run(&options, &cores),
        }
    }
}
