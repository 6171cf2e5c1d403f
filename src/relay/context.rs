//! What every part of a relay may borrow: the time, spare buffers, the counters and the schedule.

use std::time::{Duration, Instant};

use super::schedule::Schedule;
use crate::buffer::BufferPool;
use crate::stats::Stats;
use crate::topology::Cost;

pub(super) struct Context {
    pub now: Instant,
    pub buffers: BufferPool,
    pub stats: Stats,
    pub schedule: Schedule,
    pub random: fastrand::Rng,
    /// What has been counted since requests last flowed.
    outage_cost: Cost,
}

impl Context {
    pub fn new(seed: u64, now: Instant) -> Self {
        Self {
            now,
            buffers: BufferPool::default(),
            stats: Stats::default(),
            schedule: Schedule::default(),
            random: fastrand::Rng::with_seed(seed),
            outage_cost: Cost::default(),
        }
    }

    #[inline]
    pub fn has_passed(&self, since: Instant, span: Duration) -> bool {
        self.now.saturating_duration_since(since) >= span
    }

    /// Counts what the loss of a master did to some requests.
    pub fn count(&mut self, fill: impl FnOnce(&mut Cost)) {
        let mut cost = Cost::default();
        fill(&mut cost);
        self.stats.cost += cost;
        self.outage_cost += cost;
    }

    pub fn take_outage_cost(&mut self) -> Cost {
        std::mem::take(&mut self.outage_cost)
    }
}
