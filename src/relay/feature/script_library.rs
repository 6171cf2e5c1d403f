//! The script bodies that Redis has accepted from a listener's clients.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::session::Login;

/// Keeps the time to load them all well under a second.
pub(super) const MOST_SCRIPTS: usize = 10_000;

#[derive(Debug, Default)]
pub(in crate::relay) struct ScriptLibrary {
    shelves: Mutex<Shelves>,
    /// Rises whenever a script is forgotten.
    forgotten: AtomicU64,
    /// Rises with every SCRIPT FLUSH.
    flushes: AtomicU64,
}

#[derive(Debug, Default)]
struct Shelves {
    /// Oldest first. When room is needed, those that nobody has loaded or run by digest go first.
    scripts: [VecDeque<Arc<Script>>; 2],
    keys: HashSet<u64>,
    /// For each digest, whether a client has loaded it or run it by that.
    digests: HashMap<u64, bool>,
    bytes: usize,
    /// The latest credentials of each user that has sent a script, and how many of them are here.
    users: HashMap<Vec<u8>, (Login, usize)>,
    /// Some script may publish.
    publishes: bool,
}

#[derive(Debug)]
pub(super) struct Script {
    /// Stands for the user and the body.
    key: u64,
    /// Stands for its SHA-1 in hex.
    digest: u64,
    user: Vec<u8>,
    body: Vec<u8>,
}

impl Script {
    pub fn new(user: &[u8], body: &[u8]) -> Self {
        Self {
            key: hash((user, body)),
            digest: hash(sha1_smol::Sha1::from(body).digest().to_string().as_bytes()),
            user: user.to_vec(),
            body: body.to_vec(),
        }
    }

    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn body(&self) -> &[u8] {
        &self.body
    }
}

impl ScriptLibrary {
    /// Returns how many scripts were dropped to make room.
    pub(super) fn insert(&self, script: Script, login: &Login, loaded: bool, limit: usize) -> u64 {
        let mut shelves = self.shelves();
        *shelves.digests.entry(script.digest).or_default() |= loaded;
        if !shelves.keys.insert(script.key) {
            return 0;
        }
        shelves.publishes |= script
            .body
            .windows(7)
            .any(|word| word.eq_ignore_ascii_case(b"publish"));
        // The sender may have logged in before a change of password.
        shelves
            .users
            .entry(script.user.clone())
            .or_insert_with(|| (login.clone(), 0))
            .1 += 1;
        shelves.bytes += script.body.len();
        shelves.scripts[usize::from(loaded)].push_back(Arc::new(script));
        let mut dropped = 0;
        while (shelves.bytes > limit || shelves.keys.len() > MOST_SCRIPTS) && shelves.drop_oldest()
        {
            dropped += 1;
        }
        self.forgotten.fetch_add(dropped, Relaxed);
        dropped
    }

    /// A client has run a script by its digest.
    pub(super) fn note_use(&self, digest: u64) {
        self.shelves()
            .digests
            .entry(digest)
            .and_modify(|used| *used = true);
    }

    pub fn flush(&self) {
        *self.shelves() = Shelves::default();
        self.forgotten.fetch_add(1, Relaxed);
        self.flushes.fetch_add(1, Relaxed);
    }

    /// Keeps up with a user's password, which may change long after its scripts were sent.
    pub fn note_login(&self, login: &Login) {
        if let Some((known, _)) = self.shelves().users.get_mut(login.user()) {
            known.clone_from(login);
        }
    }

    pub fn may_publish(&self) -> bool {
        self.shelves().publishes
    }

    pub(super) fn forgotten(&self) -> u64 {
        self.forgotten.load(Relaxed)
    }

    pub(super) fn flushes(&self) -> u64 {
        self.flushes.load(Relaxed)
    }

    pub(super) fn login_of(&self, script: &Script) -> Option<Login> {
        self.shelves()
            .users
            .get(&script.user)
            .map(|(login, _)| login.clone())
    }

    /// All scripts, in one list for each user.
    pub(super) fn by_user(&self) -> VecDeque<Vec<Arc<Script>>> {
        let (shelves, mut users) = (self.shelves(), BTreeMap::<_, Vec<_>>::new());
        for script in shelves.scripts.iter().flatten() {
            users
                .entry(&script.user)
                .or_default()
                .push(Arc::clone(script));
        }
        users.into_values().collect()
    }

    fn shelves(&self) -> MutexGuard<'_, Shelves> {
        self.shelves.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Shelves {
    /// Returns whether there was one.
    fn drop_oldest(&mut self) -> bool {
        let [unused, used] = &mut self.scripts;
        while let Some(script) =
            unused.pop_front_if(|script| self.digests.get(&script.digest) == Some(&true))
        {
            used.push_back(script);
        }
        let Some(oldest) = unused.pop_front().or_else(|| used.pop_front()) else {
            return false;
        };
        self.digests.remove(&oldest.digest);
        self.keys.remove(&oldest.key);
        self.bytes -= oldest.body.len();
        match self.users.get_mut(&oldest.user) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => drop(self.users.remove(&oldest.user)),
        }
        true
    }
}

/// A hash that is equal on every worker.
pub(super) fn hash(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scripts_that_nobody_runs_by_digest_make_room_first() {
        let library = ScriptLibrary::default();
        let insert = |body: &[u8], loaded| {
            library.insert(Script::new(b"default", body), &Login::Anonymous, loaded, 3)
        };
        assert_eq!(
            [
                insert(b"a", true),
                insert(b"b", false),
                insert(b"c", false),
                insert(b"c", false)
            ],
            [0; 4]
        );
        library.note_use(Script::new(b"", b"b").digest());
        assert_eq!(insert(b"d", false), 1);
        let bodies: Vec<_> = library.by_user()[0]
            .iter()
            .map(|script| script.body[0])
            .collect();
        assert_eq!(bodies, b"dab");
    }
}
