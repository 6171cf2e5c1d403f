//! How long a client's next request may wait for a link or a master, and what ends the wait.

use std::time::{Duration, Instant};

/// A wait for a link that is longer than this is trouble, not a handshake.
const SLOW_DIAL: Duration = Duration::from_secs(1);
/// The pause before a refused request is sent again.
const RETRY_AFTER: Duration = Duration::from_millis(25);

#[derive(Debug, Default)]
pub(in crate::relay) struct Hold {
    /// Since when the client has waited, with no reply in between.
    since: Option<Instant>,
    retry_at: Option<Instant>,
    /// A write was sent since the client was last idle.
    wrote: bool,
}

/// What bears on one request's wait.
#[derive(Clone, Copy, Debug)]
pub(in crate::relay) struct Terms {
    /// The request waits for the end of an outage, and not just for a handshake.
    pub held: bool,
    pub patience: Patience,
    /// The client has shut its sending side, which looks the same as leaving.
    pub half_closed: bool,
}

#[derive(Clone, Copy, Debug)]
pub(in crate::relay) enum Patience {
    /// From the start of the wait. Zero while requests fail at once.
    Timeout(Duration),
    /// A blocking command waits for a master as long as it would wait for data.
    Blocking(Option<Instant>),
}

#[derive(Debug, PartialEq, Eq)]
pub(in crate::relay) enum Verdict {
    Wait {
        until: Option<Instant>,
    },
    /// Drop the client's requests, since it may have sent copies elsewhere.
    Abandon,
    /// Answer as a blocking command does when nothing came.
    TimeOut,
    Expire,
}

impl Hold {
    /// Returns when the wait began.
    pub fn begin(&mut self, now: Instant) -> Instant {
        *self.since.get_or_insert(now)
    }

    #[inline]
    pub fn end(&mut self) {
        self.since = None;
    }

    pub fn judge(&mut self, terms: Terms, now: Instant) -> Verdict {
        let since = self.begin(now);
        let slow_at = since + SLOW_DIAL;
        if terms.half_closed && (terms.held || now >= slow_at) {
            return Verdict::Abandon;
        }
        let (due, verdict) = match terms.patience {
            Patience::Timeout(timeout) => (Some(since + timeout), Verdict::Expire),
            Patience::Blocking(deadline) if terms.held => (deadline, Verdict::TimeOut),
            // An element may be there, and only the server can tell.
            Patience::Blocking(deadline) => {
                (deadline.map(|end| end.max(slow_at)), Verdict::TimeOut)
            }
        };
        if due.is_some_and(|due| now >= due) {
            return verdict;
        }
        let until = due
            .into_iter()
            .chain(terms.half_closed.then_some(slow_at))
            .min();
        Verdict::Wait { until }
    }

    pub fn back_off(&mut self, now: Instant) {
        self.retry_at = Some(now + RETRY_AFTER);
    }

    /// Each try costs a new connection, so the more clients that make one, the longer each waits.
    pub fn back_off_among(&mut self, clients: usize, now: Instant) {
        self.retry_at = Some(now + 4 * RETRY_AFTER + Duration::from_millis(clients as u64));
    }

    /// When its refused request may be sent again, if that is yet to come.
    #[inline]
    pub fn retry_at(&self, now: Instant) -> Option<Instant> {
        self.retry_at.filter(|time| now < *time)
    }

    pub fn retry_now(&mut self) {
        self.retry_at = None;
    }

    #[inline]
    pub fn begin_pipeline(&mut self) {
        self.wrote = false;
    }

    #[inline]
    pub fn note_write(&mut self) {
        self.wrote = true;
    }

    /// Whether running the present pipeline again would repeat a write.
    pub fn pipeline_wrote(&self) -> bool {
        self.wrote
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_wait_ends_in_its_own_way() {
        let start = Instant::now();
        let at = |millis| start + Duration::from_millis(millis);
        let wait = |millis| Verdict::Wait {
            until: Some(at(millis)),
        };
        let (plain, pop) = (
            Patience::Timeout(at(5000) - start),
            Patience::Blocking(Some(at(100))),
        );
        for (held, patience, half_closed, now, verdict) in [
            (true, plain, false, 0, wait(5000)),
            (true, plain, false, 5000, Verdict::Expire),
            (true, plain, true, 0, Verdict::Abandon),
            (false, plain, true, 0, wait(1000)),
            (true, pop, false, 100, Verdict::TimeOut),
            (false, pop, false, 100, wait(1000)),
            (
                true,
                Patience::Blocking(None),
                false,
                9000,
                Verdict::Wait { until: None },
            ),
        ] {
            let (mut hold, terms) = (
                Hold::default(),
                Terms {
                    held,
                    patience,
                    half_closed,
                },
            );
            hold.begin(start);
            assert_eq!(hold.judge(terms, at(now)), verdict, "{terms:?}");
        }
    }
}
