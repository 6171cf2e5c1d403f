//! Keeps a worker's links within the master's `maxclients`, less what its sentinels need.

use std::time::{Duration, Instant};

use crate::topology::Room;

/// However many others are connected, a worker may try for this many links that all its clients need.
const ALWAYS: usize = 3;
/// After the master has turned a link away, no more are opened for this long.
const FULL_FOR: Duration = Duration::from_secs(1);
/// A master that was full this recently is taken to have a successor with as little room.
const REMEMBERED_FOR: Duration = Duration::from_secs(30);
/// The slots that are then left free, for as long as the sentinels may be connecting anew.
const LEFT_FREE: usize = 16;
const LEFT_FREE_FOR: Duration = Duration::from_secs(15);

#[derive(Debug, Default)]
pub(in crate::relay) struct Capacity {
    /// The links to the master that are being dialled or are open.
    open: usize,
    /// Discovery's figures, and how many links the master had accepted by the time of them.
    room: Option<(Room, usize)>,
    /// The most private links, until this time, as learned from a link that was turned away.
    ceiling: Option<(usize, Instant)>,
    /// How many links were open when one was last turned away, and when that was.
    turned_away: Option<(usize, Instant)>,
}

/// Whether one more link may be dialled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Vacancy {
    Free,
    /// Discovery must look at the master again.
    Unknown,
    Full,
}

impl Capacity {
    pub fn vacancy(&self, urgent: bool) -> Vacancy {
        if !urgent && self.ceiling.is_some_and(|(most, _)| self.open >= most) {
            return Vacancy::Full;
        }
        let Some((room, accepted)) = self.room.filter(|_| !urgent || self.open >= ALWAYS) else {
            return Vacancy::Free;
        };
        let more = if urgent {
            room.links
        } else {
            room.private_links
        };
        match more {
            _ if (self.open as i64) < accepted as i64 + more => Vacancy::Free,
            1.. => Vacancy::Unknown,
            _ => Vacancy::Full,
        }
    }

    pub fn recount(&mut self, before: bool, after: bool) {
        self.open = self.open + usize::from(after) - usize::from(before);
    }

    pub fn open(&self) -> usize {
        self.open
    }

    pub fn set_room(&mut self, room: Option<(Room, usize)>) {
        self.room = room;
    }

    /// The master has turned away a link, which is no longer counted.
    pub fn handle_turned_away(&mut self, now: Instant) {
        let most = self
            .ceiling
            .map_or(self.open, |(most, _)| most.min(self.open));
        self.ceiling = Some((most, now + FULL_FOR));
        self.turned_away = Some((most, now));
    }

    /// Call it after [`Capacity::set_room`] for the new master.
    pub fn handle_switch(&mut self, now: Instant) {
        let recent = |(_, at): &(usize, Instant)| self.room.is_none() && now < *at + REMEMBERED_FOR;
        let lower = |(most, _): (usize, _)| (most - LEFT_FREE.min(most / 2), now + LEFT_FREE_FOR);
        self.ceiling = self.turned_away.filter(recent).map(lower);
    }

    pub fn age(&mut self, now: Instant) {
        self.ceiling.take_if(|(_, until)| now >= *until);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_open(open: usize) -> Capacity {
        Capacity {
            open,
            ..Capacity::default()
        }
    }

    #[test]
    fn a_share_that_is_used_up_waits_and_only_a_full_master_refuses() {
        let vacancies = |open, private_links, links| {
            let (mut capacity, asked) = (with_open(open), Instant::now());
            let room = Room {
                asked,
                private_links,
                links,
            };
            capacity.set_room(Some((room, 10)));
            [false, true].map(|urgent| capacity.vacancy(urgent))
        };
        assert_eq!(vacancies(12, 2, 3), [Vacancy::Unknown, Vacancy::Free]);
        assert_eq!(vacancies(10, 0, 1), [Vacancy::Full, Vacancy::Free]);
        assert_eq!(vacancies(8, -1, 0), [Vacancy::Free, Vacancy::Free]);
    }

    #[test]
    fn without_figures_a_refusal_leaves_the_next_master_some_room() {
        let (mut capacity, now) = (with_open(190), Instant::now());
        capacity.handle_turned_away(now);
        assert_eq!(capacity.vacancy(false), Vacancy::Full);
        capacity.age(now + FULL_FOR);
        assert_eq!(capacity.vacancy(false), Vacancy::Free);
        capacity.handle_switch(now + 2 * FULL_FOR);
        capacity.open = 190 - LEFT_FREE;
        assert_eq!(capacity.vacancy(false), Vacancy::Full);
        assert_eq!(capacity.vacancy(true), Vacancy::Free);
    }
}
