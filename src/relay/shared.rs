//! What the workers of one listener share. Plain requests touch none of it.

use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::directory::Directory;
use super::scripts::Library;

#[derive(Debug, Default)]
pub struct ProcessMemory;

#[derive(Debug)]
pub struct Shared {
    pub(super) workers: usize,
    pub(super) clients: AtomicUsize,
    pub(super) held_bytes: AtomicUsize,
    pub(super) backlog_bytes: AtomicUsize,
    /// The first generation in which a cursor may have been passed on.
    pub(super) first_scan: AtomicU64,
    /// Rises whenever a script is forgotten.
    pub(super) scripts_forgotten: AtomicU64,
    scripts: Mutex<Library>,
    directory: Mutex<Directory>,
}

impl Shared {
    /// `seed` sets this process's client ids apart from other proxies'.
    pub fn new(
        workers: usize,
        seed: u64,
        _: std::sync::Arc<crate::descriptors::Descriptors>,
        _: std::sync::Arc<ProcessMemory>,
    ) -> Self {
        Self {
            workers,
            clients: AtomicUsize::new(0),
            held_bytes: AtomicUsize::new(0),
            backlog_bytes: AtomicUsize::new(0),
            first_scan: AtomicU64::new(u64::MAX),
            scripts_forgotten: AtomicU64::new(0),
            scripts: Mutex::default(),
            directory: Mutex::new(Directory::new(seed)),
        }
    }

    pub(super) fn scripts(&self) -> MutexGuard<'_, Library> {
        self.scripts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn directory(&self) -> MutexGuard<'_, Directory> {
        self.directory
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }
}
