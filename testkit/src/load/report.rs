//! What the clients of a load were told, held against what the master stores.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::time::{Duration, Instant};

use super::worker::Tally;

#[derive(Default)]
pub struct Report {
    pub acknowledged: usize,
    /// Writes that were acknowledged, and that the master does not hold.
    pub lost: usize,
    /// Extra copies that the master holds.
    pub duplicated: usize,
    /// Writes that the master holds ahead of an earlier one from the same client.
    pub reordered: usize,
    /// Replies that belong to another request.
    pub crossed: usize,
    /// Writes that the master holds, though their error was not `INDOUBT`.
    pub refused_yet_applied: usize,
    /// Reads that were answered correctly.
    pub reads: usize,
    /// Reads that found their data gone.
    pub empty_reads: usize,
    /// Counts by the error's first word.
    pub write_errors: BTreeMap<String, usize>,
    pub read_errors: BTreeMap<String, usize>,
    /// Connections that closed or timed out.
    pub dropped: usize,
    /// The longest time in which no write was acknowledged.
    pub longest_pause: Duration,
    /// The longest wait for one correct read.
    pub longest_read: Duration,
    /// Per writer, when each acknowledged write was sent and when it was answered.
    pub acks: Vec<Vec<(Instant, Instant)>>,
    /// When each lost write was acknowledged, in order.
    pub lost_at: Vec<Instant>,
}

impl Report {
    pub(super) fn new(tallies: Vec<Tally>, stored: &[String]) -> Self {
        let mut report = Self::default();
        let lengths = report.index(stored);
        for tally in tallies {
            report.add(tally, &lengths);
        }
        report.lost_at.sort();
        report.lost = report.lost_at.len();
        let pauses = report
            .ack_times()
            .windows(2)
            .map(|pair| pair[1] - pair[0])
            .max();
        report.longest_pause = pauses.unwrap_or_default();
        report
    }

    /// When each write was acknowledged, in order.
    pub fn ack_times(&self) -> Vec<Instant> {
        let mut times: Vec<_> = self
            .acks
            .iter()
            .flatten()
            .map(|(_, answered)| *answered)
            .collect();
        times.sort();
        times
    }

    /// The longest wait for one acknowledged write.
    pub fn longest_write(&self) -> Duration {
        let acks = self.acks.iter().flatten();
        let waits = acks.map(|(sent, answered)| *answered - *sent);
        waits.max().unwrap_or_default()
    }

    /// All error replies.
    pub fn errors(&self) -> usize {
        self.write_errors
            .values()
            .chain(self.read_errors.values())
            .sum()
    }

    /// The writes that were answered `INDOUBT`.
    pub fn in_doubt(&self) -> usize {
        self.write_errors.get("INDOUBT").copied().unwrap_or(0)
    }

    /// What holds in every fault: nothing repeated, reordered, crossed or falsely refused, and no
    /// connection dropped.
    #[track_caller]
    pub fn assert_consistent(&self) {
        assert!(
            self.acknowledged + self.reads > 0,
            "nothing was answered: {self}"
        );
        let faults = self.duplicated
            + self.reordered
            + self.crossed
            + self.refused_yet_applied
            + self.dropped;
        assert!(faults == 0, "a promise was broken: {self}");
    }

    /// What holds in a crash: consistent, and no error but `INDOUBT` for a write.
    #[track_caller]
    pub fn assert_only_in_doubt(&self) {
        self.assert_consistent();
        assert!(
            self.errors() == self.in_doubt() && self.empty_reads == 0,
            "clients saw errors: {self}"
        );
    }

    /// What holds in a planned failover: consistent, nothing lost and no error.
    #[track_caller]
    pub fn assert_flawless(&self) {
        self.assert_only_in_doubt();
        assert!(
            self.lost + self.errors() == 0,
            "writes were lost or in doubt: {self}"
        );
    }

    /// Counts faults in the list itself, and maps each id to the list's length after its push.
    fn index<'a>(&mut self, stored: &'a [String]) -> HashMap<&'a str, i64> {
        let mut lengths = HashMap::new();
        let mut latest = HashMap::new();
        for (length, id) in (1..).zip(stored) {
            if lengths.insert(id.as_str(), length).is_some() {
                self.duplicated += 1;
                continue;
            }
            let (writer, sequence) = id.split_once(':').expect("a foreign id");
            let sequence: u64 = sequence.parse().expect("a foreign id");
            self.reordered += usize::from(latest.insert(writer, sequence) > Some(sequence));
        }
        lengths
    }

    fn add(&mut self, tally: Tally, lengths: &HashMap<&str, i64>) {
        for ack in &tally.acks {
            match lengths.get(ack.id.as_str()) {
                None => self.lost_at.push(ack.answered),
                Some(length) => self.crossed += usize::from(*length != ack.length),
            }
        }
        for (id, code) in tally.failed_writes {
            self.refused_yet_applied +=
                usize::from(code != "INDOUBT" && lengths.contains_key(id.as_str()));
            *self.write_errors.entry(code).or_default() += 1;
        }
        for code in tally.read_errors {
            *self.read_errors.entry(code).or_default() += 1;
        }
        if !tally.acks.is_empty() {
            self.acks.push(
                tally
                    .acks
                    .iter()
                    .map(|ack| (ack.sent, ack.answered))
                    .collect(),
            );
        }
        self.acknowledged += tally.acks.len();
        self.reads += tally.reads;
        self.empty_reads += tally.empty_reads;
        self.crossed += tally.crossed;
        self.dropped += tally.dropped;
        self.longest_read = self.longest_read.max(tally.longest_read);
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} writes acknowledged, {} lost, {} duplicated, {} reordered, {} refused yet applied, \
             errors {:?}; {} reads, {} empty, errors {:?}; {} crossed replies, {} dropped \
             connections, longest pause {:.1?}",
            self.acknowledged,
            self.lost,
            self.duplicated,
            self.reordered,
            self.refused_yet_applied,
            self.write_errors,
            self.reads,
            self.empty_reads,
            self.read_errors,
            self.crossed,
            self.dropped,
            self.longest_pause,
        )
    }
}
