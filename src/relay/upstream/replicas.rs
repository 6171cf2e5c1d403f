//! Spreads the clients of a read-only listener over the replicas that work.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::address::Address;

/// How long a replica that failed is left alone, if discovery still lists it.
const SHUN: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(in crate::relay) struct Replicas {
    /// Each with its fingerprint.
    listed: Vec<(Arc<Address>, u64)>,
    /// The replicas that could not be reached, and since when.
    shunned: Vec<(Address, Instant)>,
}

impl Replicas {
    pub(super) fn new(listed: &[Address]) -> Self {
        let mut replicas = Self {
            listed: Vec::new(),
            shunned: Vec::new(),
        };
        replicas.set_listed(listed);
        replicas
    }

    pub(super) fn set_listed(&mut self, listed: &[Address]) {
        let entry = |address: &Address| (Arc::new(address.clone()), fingerprint(address));
        self.listed = listed.iter().map(entry).collect();
    }

    pub fn is_usable(&self, replica: &Address) -> bool {
        self.usable().any(|(address, _)| **address == *replica)
    }

    /// Ranks the replicas by a hash with `key`, so that a change to the list moves few clients, and
    /// every proxy makes the same choice. `None` stands for the master.
    pub fn choose(&self, key: u64) -> Option<Arc<Address>> {
        let rank = |(_, fingerprint): &&(_, u64)| mix(fingerprint ^ mix(key));
        self.usable()
            .max_by_key(rank)
            .map(|(address, _)| Arc::clone(address))
    }

    /// Returns whether that is news.
    pub fn shun(&mut self, replica: &Address, now: Instant) -> bool {
        let news = !self.is_shunned(replica);
        if news {
            self.shunned.push((replica.clone(), now));
        }
        news
    }

    /// Returns whether any replica may be tried again.
    pub fn pardon(&mut self, now: Instant) -> bool {
        self.shunned
            .extract_if(.., |(_, since)| now >= *since + SHUN)
            .count()
            > 0
    }

    fn is_shunned(&self, replica: &Address) -> bool {
        self.shunned.iter().any(|(address, _)| address == replica)
    }

    fn usable(&self) -> impl Iterator<Item = &(Arc<Address>, u64)> {
        self.listed
            .iter()
            .filter(|(address, _)| !self.is_shunned(address))
    }
}

pub(super) fn fingerprint(replica: &Address) -> u64 {
    crate::topology::fingerprint(&replica.to_string())
}

/// Makes each bit depend on all the others. Unlike a hash table's hasher, it is the same in every build.
fn mix(value: u64) -> u64 {
    let wide = u128::from(value) * 0x9e37_79b9_7f4a_7c15;
    wide as u64 ^ (wide >> 64) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_spread_evenly_and_only_those_of_a_shunned_replica_move() {
        let (listed, now) = (
            ["a:1", "b:1", "c:1"].map(|it| it.parse().unwrap()),
            Instant::now(),
        );
        let mut replicas = Replicas::new(&listed);
        let choices = |replicas: &Replicas| -> Vec<_> {
            (0..900).flat_map(|key| replicas.choose(key)).collect()
        };
        let before = choices(&replicas);
        for replica in &listed {
            let share = before.iter().filter(|chosen| ***chosen == *replica).count();
            assert!((240..360).contains(&share), "{replica} has {share}");
        }
        assert!(replicas.shun(&listed[0], now) && !replicas.shun(&listed[0], now));
        for (old, new) in before.iter().zip(choices(&replicas)) {
            assert_eq!(*old != new, **old == listed[0]);
        }
        assert!(replicas.pardon(now + SHUN) && choices(&replicas) == before);
    }
}
