//! The standard load: writers that push unique ids, and readers. Nobody ever resends.
//!
//! All writers push to one list, so each acknowledgement carries a position that no other has. Each
//! read has an answer that no neighbouring read has. A crossed reply therefore cannot pass.

mod report;
mod worker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

pub use report::Report;
use worker::{Tally, Worker};

use crate::{Client, Endpoint, wait_until};

#[derive(Clone)]
pub struct LoadBuilder {
    endpoint: Endpoint,
    writers: usize,
    readers: usize,
    pipeline: usize,
    mixed: bool,
    pace: Duration,
}

/// A running load. A client whose connection drops counts that, and connects again.
pub struct Load {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<Tally>>,
}

struct Shared {
    settings: LoadBuilder,
    /// Unique to this load, so that several can run on one master.
    prefix: String,
    stop: AtomicBool,
    acknowledged: AtomicUsize,
    /// Per client, the rounds in which no request failed.
    rounds: Vec<AtomicUsize>,
}

impl LoadBuilder {
    pub fn writers(self, writers: usize) -> Self {
        Self { writers, ..self }
    }

    pub fn readers(self, readers: usize) -> Self {
        Self { readers, ..self }
    }

    /// Each client sends this many requests before it reads the replies.
    pub fn pipeline(self, pipeline: usize) -> Self {
        Self { pipeline, ..self }
    }

    /// Writers put a read after each write.
    pub fn mixed(self) -> Self {
        Self {
            mixed: true,
            ..self
        }
    }

    /// The mean rest between one client's rounds. Zero means flat out.
    pub fn pace(self, pace: Duration) -> Self {
        Self { pace, ..self }
    }

    /// Returns once every client has been answered.
    #[track_caller]
    pub fn start(self) -> Load {
        let clients = self.writers + self.readers;
        let shared = Arc::new(Shared {
            prefix: format!("load:{:08x}", fastrand::u32(..)),
            stop: AtomicBool::new(false),
            acknowledged: AtomicUsize::new(0),
            rounds: (0..clients).map(|_| AtomicUsize::new(0)).collect(),
            settings: self,
        });
        let workers: Vec<_> = (0..clients)
            .map(|index| Worker::connect(index, shared.clone()))
            .collect();
        let workers = workers
            .into_iter()
            .map(|worker| thread::spawn(|| worker.run()))
            .collect();
        let load = Load { shared, workers };
        load.wait_flowing();
        load
    }
}

impl Load {
    /// Eight writers and eight readers, each making about a hundred requests a second.
    pub fn builder(endpoint: Endpoint) -> LoadBuilder {
        let pace = Duration::from_millis(10);
        LoadBuilder {
            endpoint,
            writers: 8,
            readers: 8,
            pipeline: 1,
            mixed: false,
            pace,
        }
    }

    /// The list that the writers push to.
    pub fn key(&self) -> String {
        self.shared.list()
    }

    /// Writes acknowledged so far.
    pub fn acknowledged(&self) -> usize {
        self.shared.acknowledged.load(Ordering::Relaxed)
    }

    /// Waits until every client has had a round succeed that it began after this call.
    #[track_caller]
    pub fn wait_flowing(&self) {
        let rounds = || {
            self.shared
                .rounds
                .iter()
                .map(|rounds| rounds.load(Ordering::Relaxed))
        };
        let before: Vec<_> = rounds().collect();
        wait_until("every client of the load to be answered", || {
            rounds().zip(&before).all(|(now, before)| now >= before + 2)
        });
    }

    /// Stops the clients, and compares what they were told with what `master` holds.
    #[track_caller]
    pub fn finish(mut self, master: &mut Client) -> Report {
        self.shared.stop.store(true, Ordering::Relaxed);
        let tallies = self
            .workers
            .drain(..)
            .map(|worker| worker.join().expect("a client panicked"))
            .collect();
        Report::new(tallies, &stored_ids(master, &self.key()))
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
    }
}

impl Shared {
    fn list(&self) -> String {
        format!("{}:ids", self.prefix)
    }
}

/// Reads in pages, so that a long list does not stall the master into a failover.
fn stored_ids(master: &mut Client, key: &str) -> Vec<String> {
    const PAGE: usize = 50_000;
    let mut ids = Vec::new();
    loop {
        let page = master
            .run(&format!(
                "LRANGE {key} {} {}",
                ids.len(),
                ids.len() + PAGE - 1
            ))
            .texts();
        if page.is_empty() {
            return ids;
        }
        ids.extend(page);
    }
}
