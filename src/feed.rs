//! The channel between one route's discovery and its workers.
//!
//! A worker never blocks on it and never takes a lock to read the topology.

use std::future;
use std::sync::Arc;
use std::time::Instant;

use arc_swap::ArcSwap;
use tokio::sync::{Notify, mpsc, watch};

use crate::topology::{Pause, Signal, Topology};

/// A worker's end.
#[derive(Clone, Debug)]
pub struct Feed {
    shared: Arc<Shared>,
    /// Carries the start of the latest lease.
    changes: watch::Receiver<Option<Instant>>,
    pauses: mpsc::UnboundedSender<Pause>,
}

/// Discovery's end.
#[derive(Debug)]
pub struct Publisher {
    shared: Arc<Shared>,
    changes: watch::Sender<Option<Instant>>,
    /// Bounded in effect: each worker sends one for each generation.
    pauses: mpsc::UnboundedReceiver<Pause>,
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
        let (notify, changes) = watch::channel(None);
        let (pauses, received) = mpsc::unbounded_channel();
        let publisher = Publisher {
            shared: Arc::clone(&shared),
            changes: notify,
            pauses: received,
        };
        let feed = Self {
            shared,
            changes,
            pauses,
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

    /// When the latest lease began. A topology that is read afterwards covers it.
    pub fn lease(&self) -> Option<Instant> {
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
            // Once discovery is gone nobody wants the account.
            Signal::Resumed(pause) => drop(self.pauses.send(pause)),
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

    /// Tells the workers that no promotion had been announced by this time.
    pub fn renew_lease(&self, time: Instant) {
        self.changes.send_replace(Some(time));
    }

    /// The next signal from any worker. Cancel-safe.
    pub async fn signal(&mut self) -> Signal {
        tokio::select! {
            Some(pause) = self.pauses.recv() => Signal::Resumed(pause),
            () = self.shared.suspect.notified() => Signal::Suspect,
            () = self.shared.lease_wanted.notified() => Signal::LeaseWanted,
        }
    }
}
