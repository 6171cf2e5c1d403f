//! The user's side of a switchover: the lines that it prints, and the wish to stop it.

use std::cell::RefCell;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use super::Error;
use crate::logging::one_line;

/// A thread does the printing, so that a terminal that blocks cannot prolong a pause.
pub struct Console {
    lines: mpsc::Sender<String>,
    printer: JoinHandle<()>,
    interrupted: Arc<AtomicBool>,
    awaited: RefCell<String>,
}

impl Console {
    pub fn open() -> Self {
        let (lines, queue) = mpsc::channel();
        let interrupted = Arc::new(AtomicBool::new(false));
        let closed = interrupted.clone();
        let printer = thread::spawn(move || {
            for line in queue {
                if writeln!(io::stdout(), "{line}").is_err() {
                    closed.store(true, Ordering::Relaxed);
                }
            }
        });
        Self {
            lines,
            printer,
            interrupted,
            awaited: RefCell::default(),
        }
    }

    /// Has the switchover undo its changes and end, unless it is past the point of no return.
    pub fn interrupt(&self) {
        self.interrupted.store(true, Ordering::Relaxed);
    }

    /// Returns once every line is printed.
    pub fn close(self) {
        drop(self.lines);
        let _ = self.printer.join();
    }

    pub(super) fn say(&self, line: impl Display) {
        let _ = self.lines.send(one_line(&line.to_string()));
    }

    /// Says what stands in the way, unless that is what it said last.
    pub(super) fn wait_for(&self, obstacle: &Error) {
        let line = format!("Waiting: {obstacle}.");
        if self.awaited.replace(line.clone()) != line {
            self.say(line);
        }
    }

    pub(super) fn check_interrupt(&self) -> Result<(), Error> {
        match self.interrupted.load(Ordering::Relaxed) {
            true => Err(Error::Interrupted),
            false => Ok(()),
        }
    }
}
