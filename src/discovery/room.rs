//! How many more links the master has room for.
//!
//! At every switch, each sentinel closes its connections to the nodes and opens new ones. If the
//! proxies have taken those slots by then, it finds the new master down and fails over again.

use std::time::Instant;

use super::input::Connections;
use crate::topology::Room;

/// Kept free for operators and for the proxies' health checks.
const FOR_TOOLS: i64 = 4;
/// Kept free, for each worker, for the links that many clients need.
const FOR_SHARED_LINKS: i64 = 8;

/// Those that connect to the master.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sharers {
    pub sentinels: usize,
    pub replicas: usize,
    /// Of all proxies.
    pub workers: usize,
}

#[derive(Debug, Default)]
pub(super) struct RoomGauge {
    room: Option<Room>,
}

impl RoomGauge {
    pub fn get(&self) -> Option<Room> {
        self.room
    }

    /// Each change wakes the workers, so a small one counts only if a worker has asked, at `wanted`.
    pub fn update(
        &mut self,
        connections: Option<Connections>,
        asked: Instant,
        wanted: Option<Instant>,
        sharers: Sharers,
    ) {
        let new = connections.map(|connections| measure(connections, asked, sharers));
        let is_news = |(old, new): (Room, Room)| {
            let change = (new.private_links - old.private_links).abs();
            change > old.private_links / 16 && change > 0
                || wanted.is_some_and(|wanted| old.asked < wanted && wanted <= asked)
        };
        if self.room.zip(new).is_none_or(is_news) {
            self.room = new;
        }
    }
}

fn measure(connections: Connections, asked: Instant, sharers: Sharers) -> Room {
    let (limit, workers) = (i64::from(connections.limit), sharers.workers.max(1) as i64);
    let deployment = (2 * sharers.sentinels + sharers.replicas) as i64 + FOR_TOOLS;
    // A very small limit must leave the clients something too.
    let free = limit - i64::from(connections.open) - deployment.min(limit / 4);
    let for_shared = (FOR_SHARED_LINKS * workers).min(limit / 8);
    // Others may be connecting too, so a worker takes half of its share and then asks again.
    let share = |free: i64| match free {
        1.. => (free + 2 * workers - 1) / (2 * workers),
        _ => free.div_euclid(workers),
    };
    Room {
        asked,
        private_links: share(free - for_shared),
        links: share(free),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const SHARERS: Sharers = Sharers {
        sentinels: 3,
        replicas: 2,
        workers: 2,
    };

    fn of_200(open: u32) -> Connections {
        Connections { open, limit: 200 }
    }

    #[test]
    fn workers_that_take_all_they_may_leave_the_deployment_its_slots() {
        let mut open = 0;
        while let links @ 1.. = measure(of_200(open), Instant::now(), SHARERS).links {
            open += links as u32 * SHARERS.workers as u32;
        }
        assert!((180..=190).contains(&open), "{open}");
        assert!(measure(of_200(open), Instant::now(), SHARERS).private_links < 0);
    }

    #[test]
    fn a_small_change_is_news_only_to_a_worker_that_asked() {
        let (mut gauge, start) = (RoomGauge::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        gauge.update(Some(of_200(10)), start, None, SHARERS);
        gauge.update(Some(of_200(11)), at(1), None, SHARERS);
        gauge.update(Some(of_200(11)), at(2), Some(at(3)), SHARERS);
        assert_eq!(gauge.get().unwrap().asked, start);
        gauge.update(Some(of_200(11)), at(3), Some(at(3)), SHARERS);
        assert_eq!(gauge.get().unwrap().asked, at(3));
        gauge.update(Some(of_200(100)), at(4), Some(at(3)), SHARERS);
        assert_eq!(gauge.get().unwrap().asked, at(4));
    }
}
