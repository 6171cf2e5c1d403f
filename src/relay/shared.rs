//! What the workers of one listener share. Plain requests touch none of it.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::budget::{ListenerMemory, ProcessMemory};
use super::feature::{Directory, ScriptLibrary};
use crate::descriptors::Descriptors;

#[derive(Debug)]
pub struct Shared {
    workers: usize,
    joined: AtomicUsize,
    clients: AtomicUsize,
    descriptors: Arc<Descriptors>,
    memory: ListenerMemory,
    /// The first generation in which a cursor may have been passed on.
    first_scan: AtomicU64,
    scripts: ScriptLibrary,
    directory: Mutex<Directory>,
}

impl Shared {
    /// `seed` sets this process's client ids apart from other proxies'.
    pub fn new(
        workers: usize,
        seed: u64,
        descriptors: Arc<Descriptors>,
        memory: Arc<ProcessMemory>,
    ) -> Self {
        Self {
            workers,
            joined: AtomicUsize::new(0),
            clients: AtomicUsize::new(0),
            descriptors,
            memory: ListenerMemory::new(memory),
            first_scan: AtomicU64::new(u64::MAX),
            scripts: ScriptLibrary::default(),
            directory: Mutex::new(Directory::new(workers, seed)),
        }
    }

    pub(super) fn workers(&self) -> usize {
        self.workers
    }

    /// Gives a worker its number.
    pub(super) fn join(&self) -> usize {
        self.joined.fetch_add(1, Relaxed) % self.workers
    }

    pub(super) fn clients(&self) -> usize {
        self.clients.load(Relaxed)
    }

    /// Returns how many there were before.
    pub(super) fn add_client(&self) -> usize {
        self.clients.fetch_add(1, Relaxed)
    }

    pub(super) fn remove_client(&self) {
        self.clients.fetch_sub(1, Relaxed);
    }

    pub(super) fn descriptors(&self) -> &Arc<Descriptors> {
        &self.descriptors
    }

    pub(super) fn memory(&self) -> &ListenerMemory {
        &self.memory
    }

    pub(super) fn first_scan(&self) -> &AtomicU64 {
        &self.first_scan
    }

    pub(super) fn scripts(&self) -> &ScriptLibrary {
        &self.scripts
    }

    pub(super) fn directory(&self) -> MutexGuard<'_, Directory> {
        self.directory
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}
