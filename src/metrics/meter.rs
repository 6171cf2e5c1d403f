//! A worker's way into a listener's totals.

use std::mem;
use std::sync::{Arc, Mutex};

use strum::IntoStaticStr;

use super::lock;
use super::traffic::Totals;
use crate::stats::{Gauges, Stats};

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Listener {
    Master,
    ReadOnly,
}

/// Each worker keeps a clone of its own.
#[derive(Debug)]
pub struct Meter {
    totals: Arc<Mutex<Totals>>,
    /// This copy's part in the totals' gauges.
    reported: Gauges,
}

impl Meter {
    pub(super) fn new(totals: Arc<Mutex<Totals>>) -> Self {
        Self {
            totals,
            reported: Gauges::default(),
        }
    }

    /// Takes the counts out of `stats`, and reports its gauges. It locks, so call it now and then.
    pub fn flush(&mut self, stats: &mut Stats) {
        let mut totals = lock(&self.totals);
        totals.take_counts(stats);
        totals.replace_gauges(mem::replace(&mut self.reported, stats.gauges), stats.gauges);
    }
}

impl Clone for Meter {
    fn clone(&self) -> Self {
        Self::new(self.totals.clone())
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        lock(&self.totals).replace_gauges(self.reported, Gauges::default());
    }
}
