//! A queue in which each key stands at most once.

use std::collections::VecDeque;

use slotmap::{Key, SecondaryMap};

pub(in crate::relay) struct KeyQueue<K: Key> {
    /// May also hold keys whose place has since gone to a newer one.
    order: VecDeque<K>,
    members: SecondaryMap<K, ()>,
}

impl<K: Key> Default for KeyQueue<K> {
    fn default() -> Self {
        Self {
            order: VecDeque::new(),
            members: SecondaryMap::new(),
        }
    }
}

impl<K: Key> KeyQueue<K> {
    #[inline]
    pub fn push(&mut self, key: K) {
        if self.members.insert(key, ()).is_none() {
            self.order.push_back(key);
        }
    }

    /// The key's owner may be gone.
    #[inline]
    pub fn pop(&mut self) -> Option<K> {
        let key = self.order.pop_front()?;
        self.members.remove(key);
        Some(key)
    }

    /// Pops the next key that was not withdrawn.
    pub fn pop_member(&mut self) -> Option<K> {
        std::iter::from_fn(|| self.order.pop_front())
            .find(|&key| self.members.remove(key).is_some())
    }

    pub fn withdraw(&mut self, key: K) {
        self.members.remove(key);
    }

    pub fn contains(&self, key: K) -> bool {
        self.members.contains_key(key)
    }

    pub fn len(&self) -> usize {
        self.order.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = K> {
        self.order.iter().copied()
    }
}

#[cfg(test)]
mod tests {
    use slotmap::{DefaultKey, SlotMap};

    use super::*;

    #[test]
    fn a_stale_key_does_not_stand_in_for_the_one_that_took_its_place() {
        let (mut owners, mut queue) = (SlotMap::<DefaultKey, ()>::new(), KeyQueue::default());
        let stale = owners.insert(());
        queue.push(stale);
        queue.push(stale);
        owners.remove(stale);
        let fresh = owners.insert(());
        queue.push(fresh);
        assert_eq!(queue.pop(), Some(stale));
        assert!(queue.contains(fresh));
        assert_eq!([queue.pop(), queue.pop()], [Some(fresh), None]);
    }
}
