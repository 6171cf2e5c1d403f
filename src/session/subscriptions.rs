//! The channels, patterns and shard channels that Redis has confirmed to one client.

use std::collections::BTreeSet;

use crate::command::Channels;
use crate::resp::write;

/// What a name costs beyond its bytes: its allocation and its place in the tree.
const OVERHEAD: usize = 48;

#[derive(Debug, Default)]
pub(super) struct Subscriptions {
    names: [BTreeSet<Box<[u8]>>; 3],
    footprint: usize,
}

impl Subscriptions {
    pub const EMPTY: Self = Self {
        names: [BTreeSet::new(), BTreeSet::new(), BTreeSet::new()],
        footprint: 0,
    };

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.footprint == 0
    }

    pub fn count(&self, kind: Channels) -> usize {
        self.names[kind as usize].len()
    }

    pub fn footprint(&self) -> usize {
        self.footprint
    }

    pub fn insert(&mut self, kind: Channels, name: &[u8]) {
        if self.names[kind as usize].insert(name.into()) {
            self.footprint += name.len() + OVERHEAD;
        }
    }

    pub fn remove(&mut self, kind: Channels, name: &[u8]) {
        if self.names[kind as usize].remove(name) {
            self.footprint -= name.len() + OVERHEAD;
        }
    }

    /// One request for each name, so that each has one reply.
    pub fn replay(&self, mut send: impl FnMut(&[u8])) {
        let verbs = [b"SUBSCRIBE".as_slice(), b"PSUBSCRIBE", b"SSUBSCRIBE"];
        let mut request = Vec::new();
        for (verb, names) in verbs.into_iter().zip(&self.names) {
            for name in names {
                request.clear();
                write::request_into(&mut request, &[verb, name]);
                send(&request);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_counts_once_and_only_under_its_kind() {
        let mut subscriptions = Subscriptions::default();
        subscriptions.insert(Channels::Plain, b"");
        subscriptions.insert(Channels::Plain, b"");
        subscriptions.remove(Channels::Pattern, b"");
        assert_eq!(
            (
                subscriptions.count(Channels::Plain),
                subscriptions.is_empty()
            ),
            (1, false)
        );
        subscriptions.remove(Channels::Plain, b"");
        assert!(subscriptions.is_empty());
    }
}
