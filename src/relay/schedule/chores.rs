//! Work that a failover brings for thousands of links at once. It is done a slice at a time, so that
//! other clients are served in between.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::relay::key::{ClientKey, LinkKey};

const SLICE: usize = 32;
/// From one slice to the next. Any span makes the worker look at its sockets.
const REST: Duration = Duration::from_micros(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Chore {
    /// End a link to a former master.
    Leave(LinkKey),
    Wake(ClientKey),
}

#[derive(Debug, Default)]
pub(in crate::relay) struct Chores {
    queue: VecDeque<Chore>,
    /// When the next slice is due. `None` while there is nothing to do.
    due: Option<Instant>,
}

impl Chores {
    /// The chores are done in this order, and before those that were added earlier.
    pub fn add(&mut self, chores: Vec<Chore>, now: Instant) {
        chores
            .into_iter()
            .rev()
            .for_each(|it| self.queue.push_front(it));
        self.due = (!self.queue.is_empty()).then_some(now);
    }

    #[inline]
    pub fn due(&self) -> Option<Instant> {
        self.due
    }

    pub fn take_slice(&mut self, now: Instant) -> Vec<Chore> {
        let slice = self.queue.drain(..SLICE.min(self.queue.len())).collect();
        self.due = (!self.queue.is_empty()).then_some(now + REST);
        if self.queue.is_empty() {
            self.queue = VecDeque::new();
        }
        slice
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::link_keys;

    #[test]
    fn chores_come_in_slices_with_a_rest_in_between() {
        let (mut chores, now) = (Chores::default(), Instant::now());
        let all = link_keys::<{ SLICE + 1 }>().map(Chore::Leave);
        chores.add(all.to_vec(), now);
        assert_eq!(chores.due(), Some(now));
        assert_eq!(chores.take_slice(now), all[..SLICE]);
        assert_eq!(chores.due(), Some(now + REST));
        assert_eq!(chores.take_slice(now + REST), all[SLICE..]);
        assert_eq!(chores.due(), None);
    }
}
