//! The connected clients of a crowd.

use std::mem::replace;
use std::time::{Duration, Instant};

use super::Crowd;
use super::member::{Member, QUEUE};
use crate::{Endpoint, Server, wait_until};

const STANDSTILL: Duration = Duration::from_secs(3);

pub struct Gathering {
    crowd: Crowd,
    size: usize,
    members: Vec<Member>,
    /// How many of the members, from the first on, are blocked.
    blocked: usize,
}

impl Gathering {
    /// Nobody is connected until [`Self::join`].
    pub fn new(crowd: Crowd, size: usize) -> Self {
        Self {
            crowd,
            size,
            members: Vec::new(),
            blocked: 0,
        }
    }

    /// Connects, logs in, loads and subscribes.
    #[track_caller]
    pub fn join(&mut self, endpoint: &Endpoint) {
        let Self { crowd, size, .. } = *self;
        let join = |index| Member::join(crowd, size, index, endpoint.clone());
        self.members.extend((0..crowd.clients(size)).map(join));
    }

    /// Has the crowd's share of members block on `master`.
    #[track_caller]
    pub fn block(&mut self, master: &Server) {
        self.blocked = self.crowd.blockers(self.size);
        (self.members[..self.blocked].iter_mut()).for_each(Member::block);
        self.wait_blocked(master);
    }

    /// Has each member that is not blocked make one write.
    #[track_caller]
    pub fn write(&mut self) {
        let free = &mut self.members[self.blocked..];
        free.iter_mut().for_each(Member::send_write);
        free.iter_mut().for_each(Member::read_write);
    }

    /// Waits until `master` has the crowd's blocked pops and channels.
    #[track_caller]
    pub fn wait_moved(&mut self, master: &Server) {
        self.wait_blocked(master);
        let channels: usize = self.members.iter().map(Member::channels).sum();
        wait_until("the crowd to subscribe", || {
            let count = master.info("pubsub_channels");
            count.and_then(|count| count.parse().ok()) >= Some(channels)
        });
    }

    /// Serves the blocked members. Then every client, script and channel must work on `master`.
    #[track_caller]
    pub fn assert_intact(&mut self, master: &Server) {
        self.wait_blocked(master);
        let mut direct = master.client();
        direct.run(&format!("RPUSH {QUEUE}{}", " job".repeat(self.blocked)));
        (self.members[..self.blocked].iter_mut()).for_each(Member::read_job);
        self.blocked = 0;
        for member in &mut self.members {
            member.assert_intact(&mut direct);
        }
    }

    /// When the count stands still, looks for a member that was answered instead.
    #[track_caller]
    fn wait_blocked(&mut self, master: &Server) {
        let (mut count, mut since) = (0, Instant::now());
        wait_until("the crowd to block", || {
            if replace(&mut count, master.blocked_clients()) != count {
                since = Instant::now();
            } else if since.elapsed() > STANDSTILL {
                (self.members[..self.blocked].iter_mut()).for_each(Member::assert_unanswered);
                since = Instant::now();
            }
            count == self.blocked
        });
    }
}
