//! The client ids that this proxy has given out, across its workers.
//!
//! A server's ids start again on every node, so after a failover an old one would name a stranger.
//! The proxy gives its own: twelve bits that mark them as this process's, then either a number for
//! one of its clients, or a node's tag and that node's id. All stay below 2^53, for JavaScript.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use foldhash::HashMap;

/// An id that no connection has.
pub(super) const NOBODY: i64 = i64::MAX;
/// The longest that a client whose link broke waits to hear whether it was killed.
pub(super) const KILL_TIMEOUT: Duration = Duration::from_secs(1);
/// How long after a CLIENT KILL's reply the links that it closed may still be noticed.
const KILL_GRACE: Duration = Duration::from_millis(100);

const MARK_SHIFT: u32 = 41;
const FOREIGN: i64 = 1 << 40;
const NODE_SHIFT: u32 = 32;

#[derive(Debug)]
pub(in crate::relay) struct Directory {
    mark: i64,
    next: i64,
    listings: HashMap<i64, Listing>,
    /// From a node's tag and its id for a link, to the client that owns the link.
    owners: HashMap<(u8, i64), i64>,
    /// For each worker, what it has yet to do about the clients with these ids.
    mail: Vec<Vec<(i64, RemoteOp)>>,
    /// How many CLIENT KILLs by filter are unanswered, and when the first and the last were sent.
    kills: Option<(usize, RangeInclusive<Instant>)>,
    /// A private link that broke in this span was closed by a CLIENT KILL.
    killed: Option<RangeInclusive<Instant>>,
}

#[derive(Debug)]
struct Listing {
    worker: usize,
    /// The node's tag, and its id for the client's link.
    link: Option<(u8, i64)>,
    /// Another client has named it, and may be about to act on its link.
    sought: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum RemoteOp {
    /// Keep a link of its own.
    Pin,
    /// Tell it to empty its cache.
    Flush,
    Kill,
    /// For every worker: it has another link, or none, or is gone.
    Moved,
}

/// What an id stands for on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Location {
    At(i64),
    /// A client of this proxy that has no link of its own there just now.
    Unlinked,
    Gone,
}

impl Directory {
    pub fn new(workers: usize, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            mark: random.i64(1..1 << 12),
            next: random.i64(0..FOREIGN / 2),
            listings: HashMap::default(),
            owners: HashMap::default(),
            mail: vec![Vec::new(); workers],
            kills: None,
            killed: None,
        }
    }

    pub(super) fn enrol(&mut self, worker: usize) -> i64 {
        self.next = (self.next + 1) % FOREIGN;
        let id = self.mark << MARK_SHIFT | self.next;
        self.listings.insert(
            id,
            Listing {
                worker,
                link: None,
                sought: false,
            },
        );
        id
    }

    /// Returns whether there is mail about it.
    pub(super) fn remove(&mut self, id: i64) -> bool {
        self.locate(id, None);
        let sought = self
            .listings
            .remove(&id)
            .is_some_and(|listing| listing.sought);
        if sought {
            self.announce_move(id);
        }
        sought
    }

    /// Records where a client is. Returns whether that is news to others who have sought it.
    pub(super) fn locate(&mut self, id: i64, link: Option<(u8, i64)>) -> bool {
        let Some(listing) = self
            .listings
            .get_mut(&id)
            .filter(|listing| listing.link != link)
        else {
            return false;
        };
        if let Some(former) = std::mem::replace(&mut listing.link, link) {
            self.owners.remove(&former);
        }
        self.owners.extend(link.map(|link| (link, id)));
        let sought = listing.sought;
        if sought {
            self.announce_move(id);
        }
        sought
    }

    pub(super) fn is_sought(&self, id: i64) -> bool {
        self.listings.get(&id).is_some_and(|listing| listing.sought)
    }

    pub(super) fn gave(&self, id: i64) -> bool {
        id >> MARK_SHIFT == self.mark
    }

    pub(super) fn is_client(&self, id: i64) -> bool {
        self.gave(id) && id & FOREIGN == 0
    }

    /// Returns whether there is such a client.
    pub(super) fn post(&mut self, id: i64, op: RemoteOp) -> bool {
        let listing = self.listings.get(&id);
        listing
            .inspect(|listing| self.mail[listing.worker].push((id, op)))
            .is_some()
    }

    pub(super) fn has_mail(&self) -> bool {
        self.mail.iter().any(|mail| !mail.is_empty())
    }

    pub(super) fn take_mail(&mut self, worker: usize) -> Vec<(i64, RemoteOp)> {
        std::mem::take(&mut self.mail[worker])
    }

    /// An id that this proxy did not give is taken to be the node's own.
    pub(super) fn seek(&mut self, id: i64, node: u8) -> Location {
        if !self.gave(id) {
            return Location::At(id);
        }
        if id & FOREIGN != 0 {
            return match (id >> NODE_SHIFT) as u8 == node {
                true => Location::At(id & i64::from(u32::MAX)),
                false => Location::Gone,
            };
        }
        let Some(listing) = self.listings.get_mut(&id) else {
            return Location::Gone;
        };
        // On a read-only listener, pinning also brings it to the node where pinned clients meet.
        let elsewhere = listing.link.is_some_and(|(at, _)| at != node);
        if !std::mem::replace(&mut listing.sought, true) || elsewhere {
            self.mail[listing.worker].push((id, RemoteOp::Pin));
        }
        match listing.link {
            // Redis has not told the link its id, as before a login.
            Some((at, 0)) if at == node => Location::Gone,
            Some((at, server_id)) if at == node => Location::At(server_id),
            _ => Location::Unlinked,
        }
    }

    /// The id that clients are shown for one of a node's.
    pub(super) fn name(&self, node: u8, server_id: i64) -> i64 {
        match self.owners.get(&(node, server_id)) {
            Some(id) => *id,
            None if !(1..1 << NODE_SHIFT).contains(&server_id) => server_id,
            None => self.mark << MARK_SHIFT | FOREIGN | i64::from(node) << NODE_SHIFT | server_id,
        }
    }

    /// A CLIENT KILL that picks its victims by a filter is being sent.
    pub(super) fn begin_kill(&mut self, now: Instant) {
        let pending = self
            .kills
            .take()
            .filter(|(_, sent)| now < *sent.end() + KILL_TIMEOUT);
        let (count, first) = pending.map_or((0, now), |(count, sent)| (count, *sent.start()));
        self.kills = Some((count + 1, first..=now));
    }

    /// The CLIENT KILL has been answered.
    pub(super) fn end_kill(&mut self, killed_any: bool, now: Instant) {
        let (count, sent) = self.kills.take().unwrap_or((1, now..=now));
        if killed_any {
            let earlier = self.killed.take().filter(|span| span.end() >= sent.start());
            let start = earlier.map_or(*sent.start(), |span| *span.start().min(sent.start()));
            self.killed = Some(start..=now + KILL_GRACE);
        }
        self.kills = (count > 1).then(|| (count - 1, sent));
    }

    /// Whether a CLIENT KILL closed a private link that broke at this time. `None` until that is known.
    pub(super) fn was_killed(&self, broke_at: Instant, now: Instant) -> Option<bool> {
        let killed = self
            .killed
            .as_ref()
            .is_some_and(|span| span.contains(&broke_at));
        let pending = self
            .kills
            .as_ref()
            .is_some_and(|(_, sent)| *sent.start() <= broke_at && now < *sent.end() + KILL_TIMEOUT);
        (killed || !pending || now >= broke_at + KILL_TIMEOUT).then_some(killed)
    }

    fn announce_move(&mut self, id: i64) {
        (self.mail.iter_mut()).for_each(|mail| mail.push((id, RemoteOp::Moved)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_names_its_connection_on_one_node_and_nobody_on_another() {
        let mut directory = Directory::new(2, 7);
        let client = directory.enrol(1);
        directory.locate(client, Some((1, 40)));
        assert_eq!(directory.name(1, 40), client);
        let stranger = directory.name(1, 41);
        assert!(client.max(stranger) < 1 << 53);
        assert_eq!(directory.seek(stranger, 1), Location::At(41));
        assert_eq!(directory.seek(stranger, 2), Location::Gone);
        assert_eq!(directory.seek(client, 2), Location::Unlinked);
        assert_eq!(
            [0, 1].map(|worker| directory.take_mail(worker)),
            [vec![], vec![(client, RemoteOp::Pin)]]
        );
        directory.remove(client);
        assert_eq!(directory.seek(client, 1), Location::Gone);
        assert!(
            directory.name(1, 40) != client
                && directory.take_mail(0).contains(&(client, RemoteOp::Moved))
        );
    }

    #[test]
    fn a_link_that_breaks_during_a_kill_was_killed_only_if_redis_says_that_any_was() {
        for killed in [true, false] {
            let (mut directory, now) = (Directory::new(1, 7), Instant::now());
            directory.begin_kill(now);
            assert_eq!(directory.was_killed(now, now), None);
            assert_eq!(directory.was_killed(now, now + KILL_TIMEOUT), Some(false));
            directory.end_kill(killed, now);
            assert_eq!(directory.was_killed(now, now), Some(killed));
            assert_eq!(
                directory.was_killed(now + 2 * KILL_GRACE, now + 2 * KILL_GRACE),
                Some(false)
            );
        }
    }
}
