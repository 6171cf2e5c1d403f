//! A master's replication offset over time, and what it proves about the next master.
//!
//! A sample that was asked for at time T covers every write that the master had answered by T. The
//! reverse does not hold, since hellos and other clients raise the offset too, so a difference of
//! offsets is only ever an upper bound on a loss.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::input::ReplicationInfo;
use crate::status::Verdict;

/// Half an hour of a busy master, or 20 s of a hold that other clients write through.
const MAX_SAMPLES: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct OffsetHistory {
    lineage: Option<ReplicationInfo>,
    /// Offsets and times both rise.
    samples: VecDeque<OffsetSample>,
}

/// The first and the last probe that found one offset.
#[derive(Debug)]
struct OffsetSample {
    offset: u64,
    first: Instant,
    last: Instant,
}

impl OffsetHistory {
    pub fn record(&mut self, lineage: &ReplicationInfo, asked: Instant) {
        if !self.is_stream_of(lineage) {
            self.samples.clear();
        }
        self.lineage = Some(lineage.clone());
        match self.samples.back_mut() {
            Some(sample) if sample.offset == lineage.offset => sample.last = asked,
            _ => self.samples.push_back(OffsetSample {
                offset: lineage.offset,
                first: asked,
                last: asked,
            }),
        }
        if self.samples.len() > MAX_SAMPLES {
            self.samples.pop_front();
        }
    }

    pub fn is_stream_of(&self, node: &ReplicationInfo) -> bool {
        self.lineage.as_ref().is_some_and(|own| own.id == node.id)
    }

    /// Whether `successor` was promoted from a replica of this master.
    pub fn is_parent_of(&self, successor: &ReplicationInfo) -> bool {
        let parent = successor.parent.as_ref().map(|(id, _)| id);
        self.lineage
            .as_ref()
            .is_some_and(|own| Some(&own.id) == parent)
    }

    /// The latest time by which everything that this master had answered is on `successor`.
    pub fn survived_until(&self, successor: &ReplicationInfo) -> Option<Instant> {
        let shared = self.shared_with(successor)?;
        let mut covered = self.samples.iter().filter(|sample| sample.offset <= shared);
        covered.next_back().map(|sample| sample.last)
    }

    /// Judges the writes answered until `acknowledged`.
    ///
    /// With no such write, the data that the master began with is still at stake, and any sample
    /// covers that.
    pub fn verdict(&self, successor: &ReplicationInfo, acknowledged: Option<Instant>) -> Verdict {
        let covering = (self.samples.iter()).find(|sample| Some(sample.last) >= acknowledged);
        match (covering, self.shared_with(successor)) {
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

    /// The offset up to which this master's stream and the successor's are provably one.
    fn shared_with(&self, successor: &ReplicationInfo) -> Option<u64> {
        let own = self.lineage.as_ref()?;
        match (&own.parent, &successor.parent) {
            // The successor was its replica.
            (_, Some((parent, end))) if *parent == own.id => Some(*end),
            // The successor is the master before, and never learned that it had been replaced.
            (Some((parent, end)), _) if *parent == successor.id => Some(successor.offset.min(*end)),
            // The successor was still a replica of the master before.
            (Some((ours, end)), Some((theirs, their_end))) if ours == theirs => {
                Some(*end.min(their_end))
            }
            _ => None,
        }
    }
}
