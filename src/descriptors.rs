//! Shares the process's file descriptors among the clients and links of all listeners.
//!
//! The admin port and discovery take theirs from outside this budget, so no crowd can starve them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// For the standard streams, the control thread's runtime, the admin listener, files and DNS.
const FIXED: usize = 16;
const PER_WORKER: usize = 4;
/// For a route's listeners, and discovery's connections to seven sentinels and six nodes.
const PER_ROUTE: usize = 24;

/// The descriptors that clients and links may take.
#[derive(Debug)]
pub struct Descriptors {
    limit: AtomicUsize,
    taken: AtomicUsize,
}

/// The right to have one socket open. Dropping it gives the right back.
#[derive(Debug)]
pub struct Descriptor(Arc<Descriptors>);

/// As descriptors run out, new clients are refused first and shared links last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Client,
    PrivateLink,
    SharedLink,
}

impl Descriptors {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self {
            limit: AtomicUsize::new(limit),
            taken: AtomicUsize::new(0),
        })
    }

    /// Sets the budget to what the rest of the process leaves of its limit on open files.
    pub fn fit(&self, open_files: usize, workers: usize, routes: usize) {
        let admin = (open_files / 32).min(crate::admin::MAX_CONNECTIONS);
        let reserved = FIXED + admin + workers * PER_WORKER + routes * PER_ROUTE;
        let limit = open_files.saturating_sub(reserved).max(open_files / 2);
        self.limit.store(limit, Relaxed);
    }

    pub fn take(self: &Arc<Self>, purpose: Purpose) -> Option<Descriptor> {
        let limit = self.limit.load(Relaxed);
        let step = (limit / 64).clamp(4, 256).min(limit / 4);
        let most = match purpose {
            Purpose::Client => limit - 2 * step,
            Purpose::PrivateLink => limit - step,
            Purpose::SharedLink => limit,
        };
        let one_more = |taken: usize| (taken < most).then(|| taken + 1);
        let granted = self.taken.fetch_update(Relaxed, Relaxed, one_more).is_ok();
        granted.then(|| Descriptor(Arc::clone(self)))
    }

    pub fn taken(&self) -> usize {
        self.taken.load(Relaxed)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.0.taken.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_leave_some_for_private_links_and_those_for_shared_ones() {
        let descriptors = Descriptors::new(0);
        descriptors.fit(1024, 2, 1);
        let exhaust =
            |purpose| -> Vec<_> { std::iter::from_fn(|| descriptors.take(purpose)).collect() };
        let taken = [Purpose::Client, Purpose::PrivateLink, Purpose::SharedLink].map(exhaust);
        assert_eq!(taken.each_ref().map(Vec::len), [916, 14, 14]);
        drop(taken);
        assert_eq!(descriptors.taken(), 0);
    }
}
