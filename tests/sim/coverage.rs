//! What the default seeds must reach, so that a change to the model cannot quietly empty it.

use masterline::command::Command;

use crate::ledger::Coverage;

/// The least count of each outcome: about a quarter of what the default seeds give.
const OUTCOMES: &[(&str, u64)] = &[
    ("acknowledged", 10_000),
    ("read", 20_000),
    ("committed", 500),
    ("popped", 400),
    ("entry read", 300),
    ("timed out", 600),
    ("replicated", 2000),
    ("unreplicated", 600),
    ("published", 1000),
    ("message", 700),
    ("monitored", 500),
    ("key invalidated", 40),
    ("cache flushed", 10),
    ("identified", 1000),
    ("muted", 1000),
    ("scanned", 800),
    ("ran by digest", 100),
    ("switch", 500),
    ("followed early", 100),
    ("watch held", 200),
    ("watch checked", 6),
    ("watch checked in MULTI", 8),
    ("watch broken", 40),
    ("watch lost", 1),
    ("EXECABORT", 40),
    ("INDOUBT", 1000),
    ("LOADING", 200),
    ("NOMASTER", 500),
    ("NOPERM", 100),
    ("READONLY", 1000),
    ("failed behind an error", 700),
    ("no descriptor", 40),
    ("left", 200),
    ("protocol_error", 60),
    ("denied", 100),
    ("killed", 40),
    ("drain", 200),
    ("in_doubt", 70),
    ("partly_answered", 10),
    ("replay_refused", 30),
    ("state_lost", 100),
    ("breaks_links", 8),
    ("client_limit", 400),
    ("request_limit", 20),
    ("held_limit", 9),
    ("backlog_limit", 1),
    ("missed_messages", 1),
];

const LEAST_PER_CLASS: u64 = 40;

pub fn assert_every_class_was_sent(coverage: &Coverage) {
    for class in Command::all().map(Command::class) {
        let commands = Command::all().filter(|command| command.class() == class);
        let sent: u64 = commands.filter_map(|it| coverage.get(it.name())).sum();
        assert!(sent >= LEAST_PER_CLASS, "{class:?} was sent {sent} times");
    }
}

pub fn assert_outcomes_are_common(coverage: &Coverage) {
    let is_rare = |(outcome, least): &&(&str, u64)| coverage.get(outcome) < Some(least);
    let rare: Vec<_> = OUTCOMES.iter().filter(is_rare).collect();
    assert!(rare.is_empty(), "these fell short of their count: {rare:?}");
}
