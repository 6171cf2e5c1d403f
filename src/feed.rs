//! The channel between one route's discovery and its workers.
//!
//! A worker never blocks on it and never takes a lock to read the topology.

use std::future;
use std::sync::Arc;

use arc_swap::ArcSwap;
use tokio::sync::{Notify, mpsc, watch};

use crate::topology::{Leases, Signal, Topology};

/// A worker's end.
#[derive(Clone, Debug)]
pub struct Feed {
    shared: Arc<Shared>,
    changes: watch::Receiver<Leases>,
    reports: mpsc::UnboundedSender<Signal>,
}

/// Discovery's end.
#[derive(Debug)]
pub struct Publisher {
    shared: Arc<Shared>,
    changes: watch::Sender<Leases>,
    /// Bounded in effect: each worker sends one for each hold, and two for each generation.
    reports: mpsc::UnboundedReceiver<Signal>,
}

#[derive(Debug)]
struct Shared {
    topology: ArcSwap<Topology>,
    suspect: Notify,
    lease_wanted: Notify,
}

impl Feed {
    pub fn new(topology: Topology) -> (Publisher, Self) {
        let shared = Arc::new(Shared {
            topology: ArcSwap::from_pointee(topology),
            suspect: Notify::new(),
            lease_wanted: Notify::new(),
        });
        let (notify, changes) = watch::channel(Leases::default());
        let (reports, received) = mpsc::unbounded_channel();
        let publisher = Publisher {
            shared: Arc::clone(&shared),
            changes: notify,
            reports: received,
        };
        let feed = Self {
            shared,
            changes,
            reports,
        };
        (publisher, feed)
    }

    pub fn topology(&self) -> Arc<Topology> {
        self.shared.topology.load_full()
    }

    /// The topology, if it is no longer `known`.
    #[inline]
    pub fn replacement(&self, known: &Arc<Topology>) -> Option<Arc<Topology>> {
        let current = self.shared.topology.load();
        (!Arc::ptr_eq(&current, known)).then(|| Arc::clone(&current))
    }

    /// Waits for a topology or a lease from discovery, since this last returned. Cancel-safe. Never
    /// resolves once discovery is gone.
    pub async fn changed(&mut self) {
        if self.changes.changed().await.is_err() {
            future::pending().await
        }
    }

    /// A topology that is read afterwards covers them.
    pub fn leases(&self) -> Leases {
        *self.changes.borrow()
    }

    /// Waits until discovery has heard all that has arrived so far.
    pub async fn catch_up(&mut self) {
        self.changes.mark_unchanged();
        self.signal(Signal::LeaseWanted);
        self.changed().await;
    }

    /// Never blocks. Questions of one kind that discovery has not seen yet count as one.
    pub fn signal(&self, signal: Signal) {
        match signal {
            Signal::Suspect => self.shared.suspect.notify_one(),
            Signal::LeaseWanted => self.shared.lease_wanted.notify_one(),
            // Once discovery is gone nobody wants the report.
            report => drop(self.reports.send(report)),
        }
    }
}

impl Publisher {
    /// Wakes the workers, unless the topology is the one they have.
    pub fn publish(&self, topology: Topology) {
        if **self.shared.topology.load() != topology {
            self.shared.topology.store(Arc::new(topology));
            self.changes.send_modify(|_| {});
        }
    }

    pub fn renew(&self, leases: Leases) {
        self.changes.send_replace(leases);
    }

    /// The next signal from any worker. Cancel-safe.
    pub async fn signal(&mut self) -> Signal {
        tokio::select! {
            Some(report) = self.reports.recv() => report,
            () = self.shared.suspect.notified() => Signal::Suspect,
            () = self.shared.lease_wanted.notified() => Signal::LeaseWanted,
        }
    }
}
