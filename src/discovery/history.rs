//! A master's replication offset over time, and what it proves about the next master.
//!
//! A sample that was asked for at time T covers every write that the master had answered by T. The
//! reverse does not hold, since hellos and other clients raise the offset too, so a difference of
//! offsets is only ever an upper bound on a loss.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::input::Lineage;
use crate::status::Verdict;

/// Half an hour of a busy master, or 20 s of a hold that other clients write through.
const MAX_SAMPLES: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct History {
    lineage: Option<Lineage>,
    /// Offsets and times both rise.
    samples: VecDeque<Sample>,
}

/// The first and the last probe that found one offset.
#[derive(Debug)]
struct Sample {
    offset: u64,
    first: Instant,
    last: Instant,
}

impl History {
    pub fn record(&mut self, lineage: &Lineage, asked: Instant) {
        if !self.is_stream_of(lineage) {
            self.samples.clear();
        }
        self.lineage = Some(lineage.clone());
        match self.samples.back_mut() {
            Some(sample) if sample.offset == lineage.offset => sample.last = asked,
            _ => self.samples.push_back(Sample {
                offset: lineage.offset,
                first: asked,
                last: asked,
            }),
        }
        if self.samples.len() > MAX_SAMPLES {
            self.samples.pop_front();
        }
    }

    pub fn is_stream_of(&self, node: &Lineage) -> bool {
        self.lineage.as_ref().is_some_and(|own| own.id == node.id)
    }

    /// The latest time by which everything that this master had answered is on `heir`.
    pub fn survived_until(&self, heir: &Lineage) -> Option<Instant> {
        let shared = self.shared_with(heir)?;
        let mut covered = self.samples.iter().filter(|sample| sample.offset <= shared);
        covered.next_back().map(|sample| sample.last)
    }

    /// Judges the writes answered until `acknowledged`.
    ///
    /// With none, what the master inherited is still at stake, and any sample covers that.
    pub fn verdict(&self, heir: &Lineage, acknowledged: Option<Instant>) -> Verdict {
        let covering = (self.samples.iter()).find(|sample| Some(sample.last) >= acknowledged);
        match (covering, self.shared_with(heir)) {
            (Some(sample), Some(shared)) if sample.offset <= shared => Verdict::Lossless,
            (Some(sample), Some(shared)) => Verdict::AtMost {
                bytes: sample.offset - shared,
            },
            _ => Verdict::Unknown,
        }
    }

    /// How far behind, in bytes and in time, a replica was that had `offset` when `asked`.
    pub fn lag(&self, offset: u64, asked: Instant) -> (u64, Duration) {
        let next = self.samples.partition_point(|s| s.offset <= offset);
        let known = self.samples.partition_point(|s| s.first <= asked);
        if known <= next {
            return (0, Duration::ZERO);
        }
        let bytes = self.samples[known - 1].offset.saturating_sub(offset);
        (bytes, asked - self.samples[next].first)
    }

    /// The offset up to which this master's stream and the heir's are provably one.
    fn shared_with(&self, heir: &Lineage) -> Option<u64> {
        let own = self.lineage.as_ref()?;
        match (&own.parent, &heir.parent) {
            // The heir was its replica.
            (_, Some((parent, end))) if *parent == own.id => Some(*end),
            // The heir is the master before, and never learned that it had been replaced.
            (Some((parent, end)), _) if *parent == heir.id => Some(heir.offset.min(*end)),
            // The heir was still a replica of the master before.
            (Some((ours, end)), Some((theirs, their_end))) if ours == theirs => {
                Some(*end.min(their_end))
            }
            _ => None,
        }
    }
}
