//! The client ids that this proxy has given out, across its workers.
//!
//! A server's ids start again on every node, so after a failover an old one would name a stranger.
//! The proxy gives its own: twelve bits that mark them as this process's, then either a number for
//! one of its clients, or a node's tag and that node's id. All stay below 2^53, for JavaScript.

use std::collections::HashMap;
use std::time::Instant;

/// An id that no connection has.
pub(super) const NOBODY: i64 = i64::MAX;

const MARK_SHIFT: u32 = 41;
const FOREIGN: i64 = 1 << 40;
const NODE_SHIFT: u32 = 32;

#[derive(Debug)]
pub(super) struct Directory {
    mark: i64,
    next: i64,
    listings: HashMap<i64, Listing>,
    /// What clients' own workers have yet to do to them.
    pub mail: Vec<(i64, Letter)>,
    /// Until then, a private link that breaks was killed on purpose.
    pub killing_until: Option<Instant>,
}

#[derive(Debug, Default)]
struct Listing {
    /// The node's tag, and its id for the client's link.
    link: Option<(u8, i64)>,
    /// Another client has named it, and may be about to act on its link.
    sought: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Letter {
    /// Keep a link of its own.
    Pin,
    /// Tell it to empty its cache.
    Flush,
    Kill,
}

/// What an id stands for on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Whereabouts {
    At(i64),
    /// A client of this proxy that has no link of its own there just now.
    Unlinked,
    Gone,
}

impl Directory {
    pub fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        Self {
            mark: random.i64(1..1 << 12),
            next: random.i64(0..FOREIGN / 2),
            listings: HashMap::new(),
            mail: Vec::new(),
            killing_until: None,
        }
    }

    pub fn enrol(&mut self) -> i64 {
        self.next = (self.next + 1) % FOREIGN;
        let id = self.mark << MARK_SHIFT | self.next;
        self.listings.insert(id, Listing::default());
        id
    }

    pub fn strike_off(&mut self, id: i64) {
        self.listings.remove(&id);
        self.mail.retain(|(to, _)| *to != id);
    }

    /// Records where a client is. Returns whether that is news to others who have sought it.
    pub fn locate(&mut self, id: i64, link: Option<(u8, i64)>) -> bool {
        self.listings.get_mut(&id).is_some_and(|listing| {
            std::mem::replace(&mut listing.link, link) != link && listing.sought
        })
    }

    pub fn gave(&self, id: i64) -> bool {
        id >> MARK_SHIFT == self.mark
    }

    pub fn is_client(&self, id: i64) -> bool {
        self.gave(id) && id & FOREIGN == 0
    }

    /// Returns whether there is such a client.
    pub fn post(&mut self, id: i64, letter: Letter) -> bool {
        let known = self.listings.contains_key(&id);
        if known {
            self.mail.push((id, letter));
        }
        known
    }

    /// An id that this proxy did not give is taken to be the node's own.
    pub fn seek(&mut self, id: i64, node: u8) -> Whereabouts {
        if !self.gave(id) {
            return Whereabouts::At(id);
        }
        if id & FOREIGN != 0 {
            return match (id >> NODE_SHIFT) as u8 == node {
                true => Whereabouts::At(id & i64::from(u32::MAX)),
                false => Whereabouts::Gone,
            };
        }
        let Some(listing) = self.listings.get_mut(&id) else {
            return Whereabouts::Gone;
        };
        if !std::mem::replace(&mut listing.sought, true) {
            self.mail.push((id, Letter::Pin));
        }
        match listing.link {
            Some((at, server_id)) if at == node => Whereabouts::At(server_id),
            _ => Whereabouts::Unlinked,
        }
    }

    /// From a node's ids to those that clients are shown.
    pub fn namer(&self, node: u8) -> impl Fn(i64) -> i64 + use<> {
        let linked = self
            .listings
            .iter()
            .filter_map(|(id, listing)| Some((listing.link?, *id)));
        let clients: HashMap<_, _> = linked.collect();
        let foreign = self.mark << MARK_SHIFT | FOREIGN | i64::from(node) << NODE_SHIFT;
        move |server_id| match clients.get(&(node, server_id)) {
            Some(id) => *id,
            None if (1..1 << NODE_SHIFT).contains(&server_id) => foreign | server_id,
            None => server_id,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_names_its_connection_on_one_node_and_nobody_on_another() {
        let mut directory = Directory::new(7);
        let client = directory.enrol();
        directory.locate(client, Some((1, 40)));
        let name = directory.namer(1);
        assert_eq!(name(40), client);
        let stranger = name(41);
        assert!(client.max(stranger) < 1 << 53);
        assert_eq!(directory.seek(stranger, 1), Whereabouts::At(41));
        assert_eq!(directory.seek(stranger, 2), Whereabouts::Gone);
        assert_eq!(directory.seek(client, 2), Whereabouts::Unlinked);
        directory.strike_off(client);
        assert_eq!(directory.seek(client, 1), Whereabouts::Gone);
    }
}
