//! Waits for the master alone, while requests gather behind a batch that is in flight.
//!
//! Waking for each such request costs more than reading it, and gains nothing: it would only join
//! the others. The wait stops the whole worker, so it is taken only while one link has all its traffic.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::net::Stream;

/// Linux may add as much again, as the slack of its timers.
const LONGEST: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000,
};
/// A link has all the traffic once this many reads in a row were from it.
const ALONE: u32 = 8;

thread_local! {
    /// Over all of the worker's listeners: the link that was read last, and how often in a row.
    static STREAK: Cell<(RawFd, u32)> = const { Cell::new((-1, 0)) };
}

#[inline]
pub(super) fn note_read(link: &Stream) {
    STREAK.set((link.as_fd().as_raw_fd(), streak(link).saturating_add(1)));
}

/// Returns when the link has something to read, or after [`LONGEST`].
pub(super) fn wait_for(link: &Stream) {
    if streak(link) >= ALONE {
        // However it ends, the runtime looks at every socket next.
        let _ = poll(&mut [PollFd::new(link, PollFlags::IN)], Some(&LONGEST));
    }
}

#[inline]
fn streak(link: &Stream) -> u32 {
    let (last, count) = STREAK.get();
    if last == link.as_fd().as_raw_fd() {
        count
    } else {
        0
    }
}
