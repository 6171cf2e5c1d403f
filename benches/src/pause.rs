//! The pause that clients feel in each kind of failover, alone and beside a crowd.

mod broadcast;
mod round;

use std::time::Duration;

use broadcast::Audience;
use round::{Company, Kind, Outcome};
use testkit::Crowd;

use crate::cores::Cores;
use crate::options::Options;
use crate::table::{self, figure, median, millis};

const ROUNDS: usize = 20;
const ROUNDS_PER_CRASH: usize = 4;
const LINKS: usize = 9000;

pub fn by_kind(options: &Options, cores: &Cores) {
    let company = Company::Listening(Audience::new(1, 1, Duration::from_millis(5)));
    let mut kinds =
        [Kind::Switchover, Kind::SentinelFailover, Kind::Crash].map(|kind| (kind, vec![]));
    for number in 0..options.rounds_or(ROUNDS) {
        for (kind, outcomes) in &mut kinds {
            let due = *kind != Kind::Crash || number % ROUNDS_PER_CRASH == 0;
            if due && options.wants_load(kind.name()) {
                outcomes.push(round::run(*kind, company, number, options, cores));
            }
        }
    }

    begin("The pause that clients feel", &["Failover"]);
    for (kind, outcomes) in kinds.iter().filter(|(_, outcomes)| !outcomes.is_empty()) {
        row(&[kind.name()], outcomes);
    }
    let [(_, switchovers), ..] = &kinds;
    assert!(
        switchovers
            .iter()
            .all(|round| round.lost + round.errors == 0),
        "a switchover lost a write or caused an error"
    );
    let [ours, sentinels, _] = kinds.map(|(_, outcomes)| middle(&outcomes, |round| round.write));
    if (ours / sentinels).is_finite() {
        println!(
            "\nA switchover pauses writes for {} of the time that SENTINEL FAILOVER does.\n\
             Each reached its target with no error, no loss, no full resync and no priority changed.",
            figure(ours / sentinels)
        );
    }
}

pub fn by_crowd(options: &Options, cores: &Cores, open_files: usize) {
    assert!(open_files >= 2 * LINKS + 1000, "`ulimit -Hn` is too low");
    let listening = |subscribers, channels, rest| {
        Company::Listening(Audience::new(
            subscribers,
            channels,
            Duration::from_millis(rest),
        ))
    };
    let crowds = [
        ("No private links", Company::Nobody),
        (
            "9,000 blocked pops",
            Company::Idle(Crowd::BlockedClients, LINKS),
        ),
        (
            "9,000 idle subscribers",
            Company::Idle(Crowd::Subscribers, LINKS),
        ),
        ("3,000 subscribers, a publisher", listening(3000, 1, 50)),
        ("9,000 subscribers, a publisher", listening(LINKS, 1, 150)),
        (
            "100,000 channels of one subscriber, a publisher",
            listening(1, 100_000, 1),
        ),
    ];
    begin("The pause beside a crowd", &["Crowd", "Failover"]);
    for (name, company) in crowds {
        for kind in [Kind::Switchover, Kind::SentinelFailover] {
            if options.wants_load(&format!("{name} {}", kind.name())) {
                let run = |number| round::run(kind, company, number, options, cores);
                let outcomes: Vec<_> = (0..options.rounds()).map(run).collect();
                row(&[name, kind.name()], &outcomes);
            }
        }
    }
}

fn begin(title: &str, labels: &[&str]) {
    let figures = [
        "Rounds",
        "Longest write, ms",
        "in the worst round",
        "Longest read, ms",
        "Longest PUBLISH, ms",
        "Lost",
        "Errors",
        "Gaps",
        "Subscribers closed",
    ];
    table::begin(title, labels.len(), &[labels, &figures].concat());
}

fn row(labels: &[&str], outcomes: &[Outcome]) {
    let total = |of: fn(&Outcome) -> usize| outcomes.iter().map(of).sum::<usize>() as f64;
    let worst = outcomes.iter().map(|round| round.write).max();
    let heard: Vec<_> = outcomes.iter().filter_map(|round| round.heard).collect();
    let count = |of: fn(&broadcast::Heard) -> usize| {
        let total = heard.iter().map(of).reduce(|sum, count| sum + count);
        total.map_or(f64::NAN, |total| total as f64)
    };
    let figures = [
        outcomes.len() as f64,
        middle(outcomes, |round| round.write),
        worst.map_or(f64::NAN, millis),
        middle(outcomes, |round| round.read),
        median(heard.iter().map(|heard| millis(heard.longest_publish))),
        total(|round| round.lost),
        total(|round| round.errors),
        count(|heard| heard.gaps),
        count(|heard| heard.closed),
    ];
    let labels = labels.iter().map(ToString::to_string);
    table::row(&labels.chain(figures.map(figure)).collect::<Vec<_>>());
}

fn middle(outcomes: &[Outcome], of: fn(&Outcome) -> Duration) -> f64 {
    median(outcomes.iter().map(|round| millis(of(round))))
}
