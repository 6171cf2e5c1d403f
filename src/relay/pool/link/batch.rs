//! Lets new requests gather while a batch is in flight, so that they leave as the next one.
//!
//! Each write costs both the proxy and the server more than the requests in it. The server would
//! not have begun on them until it had finished the others, so they lose one round trip of the
//! network at most. Requests gather only while a reply is due, and every reply ends the wait.

use std::time::{Duration, Instant};

use super::log::Log;

/// Requests gather only for a master whose round trip can be this short.
const NEAR: Duration = Duration::from_micros(100);
/// A batch is written at once when it has this many runs of requests, or this many bytes.
const MOST_RUNS: u32 = 32;
const MOST_BYTES: usize = 128 * 1024;

#[derive(Debug, Default)]
pub(super) struct Batch {
    distance: Distance,
    /// How many times entries were added since the link was last written.
    runs: u32,
    /// The socket took only part of the last write, so the rest is overdue.
    behind: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Distance {
    #[default]
    Unknown,
    /// The oldest unanswered request was written at this time.
    Measuring(Instant),
    Near,
}

impl Batch {
    #[inline]
    pub fn is_gathering(&self, log: &Log) -> bool {
        self.distance == Distance::Near
            && (1..MOST_RUNS).contains(&self.runs)
            && !self.behind
            && log.is_in_flight()
            && log.unwritten() < MOST_BYTES
            && !log.has_barrier()
    }

    #[inline]
    pub fn add_run(&mut self) {
        self.runs = self.runs.saturating_add(1);
    }

    /// Call it before the log is told of the write.
    #[inline]
    pub fn handle_written(&mut self, length: usize, log: &Log, now: Instant) {
        if log.is_unsent() && self.distance != Distance::Near {
            self.distance = Distance::Measuring(now);
        }
        self.behind = length < log.writable().len();
        self.runs = 0;
    }

    #[inline]
    pub fn handle_read(&mut self, now: Instant) {
        if let Distance::Measuring(sent) = self.distance {
            self.distance = if now < sent + NEAR {
                Distance::Near
            } else {
                Distance::Unknown
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::entry::{Origin, Service};
    use super::*;
    use crate::buffer::BufferPool;

    #[test]
    fn requests_gather_behind_a_whole_write_to_a_near_master_and_never_behind_a_partial_one() {
        for (round_trip, taken, gathers) in [(50, 8, true), (500, 8, false), (50, 6, false)] {
            let (mut batch, mut log, now) = (Batch::default(), Log::default(), Instant::now());
            let add = |batch: &mut Batch, log: &mut Log| {
                log.push(
                    Origin::Proxy(Service::Hello),
                    b"four",
                    &mut BufferPool::default(),
                );
                batch.add_run();
            };
            (0..2).for_each(|_| add(&mut batch, &mut log));
            batch.handle_written(taken, &log, now);
            log.handle_written(taken, false);
            batch.handle_read(now + Duration::from_micros(round_trip));
            add(&mut batch, &mut log);
            assert_eq!(
                batch.is_gathering(&log),
                gathers,
                "{round_trip} µs, {taken} bytes"
            );
        }
    }
}
