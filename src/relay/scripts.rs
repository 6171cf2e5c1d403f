//! Remembers script bodies, and loads them on a new master before any script is run there.
//!
//! Redis does not replicate its script cache, and a client whose connection stays open never
//! learns that it should send the bodies again.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;

use super::client::Stall;
use super::job::Job;
use super::link::{Kind, Role};
use super::profiles::ProfileId;
use super::{ClientId, LinkId, Relay};
use crate::command::Class;
use crate::resp::request::Request;
use crate::resp::write;
use crate::session::Login;

/// Keeps the time to load them all well under a second.
const MOST_SCRIPTS: usize = 10_000;

/// The scripts that the listener's clients have sent, oldest first.
#[derive(Debug, Default)]
pub(super) struct Library {
    /// When room is needed, those that nobody has loaded or run by digest go first.
    scripts: [VecDeque<Script>; 2],
    hashes: HashSet<u64>,
    /// For each digest, whether a client has run it by that.
    digests: HashMap<u64, bool>,
    bytes: usize,
    /// The latest credentials of each user that has sent one.
    logins: BTreeMap<Vec<u8>, Login>,
    /// Some script may publish.
    pub publishes: bool,
}

#[derive(Debug)]
struct Script {
    hash: u64,
    /// A hash of its SHA-1 in hex.
    digest: u64,
    user: Vec<u8>,
    body: Vec<u8>,
}

/// One worker's view.
#[derive(Debug, Default)]
pub(super) struct Loading {
    /// Hashes that the library is known to have, which spares taking its lock.
    seen: HashSet<u64, foldhash::fast::FixedState>,
    forgotten: u64,
    /// The master may lack the scripts.
    pub stale: bool,
    /// The users whose scripts have yet to be sent.
    due: Vec<Login>,
    /// SCRIPT LOADs that are on a link.
    pub unanswered: usize,
}

impl Library {
    /// Returns how many scripts were dropped to make room.
    fn insert(&mut self, script: Script, login: &Login, loaded: bool, limit: usize) -> u64 {
        if !self.hashes.insert(script.hash) {
            return 0;
        }
        self.publishes |= script
            .body
            .windows(7)
            .any(|word| word.eq_ignore_ascii_case(b"publish"));
        self.logins.insert(script.user.clone(), login.clone());
        self.bytes += script.body.len();
        self.digests.entry(script.digest).or_default();
        self.scripts[usize::from(loaded)].push_back(script);
        let mut dropped = 0;
        while self.bytes > limit || self.hashes.len() > MOST_SCRIPTS {
            let oldest = match self.scripts[0].pop_front() {
                Some(script) if self.digests.get(&script.digest) == Some(&true) => {
                    self.scripts[1].push_back(script);
                    continue;
                }
                oldest => oldest.or_else(|| self.scripts[1].pop_front()),
            };
            let Some(oldest) = oldest else { break };
            self.digests.remove(&oldest.digest);
            self.hashes.remove(&oldest.hash);
            self.bytes -= oldest.body.len();
            dropped += 1;
        }
        dropped
    }
}

impl Relay {
    pub(super) fn remember_scripts(&mut self, id: ClientId, job: &Job) {
        if self.policy.read_only {
            return;
        }
        let client = &self.clients[id];
        let login = &self.profiles[client.profile].profile.login;
        let forgotten = self.common.scripts_forgotten.load(Relaxed);
        if std::mem::replace(&mut self.scripts.forgotten, forgotten) != forgotten
            || self.scripts.seen.len() > 4 * MOST_SCRIPTS
        {
            self.scripts.seen.clear();
        }
        for request in Request::each(&client.inbox[..job.length]) {
            let (body, loaded) = match request.command().class() {
                Class::Script { body: true, .. } => (request.argument(1), false),
                Class::ScriptLoad => (request.argument(2), true),
                Class::Script { body: false, .. } => {
                    let digest = hash(request.argument(1).unwrap_or_default());
                    if self.scripts.seen.insert(digest) {
                        self.common
                            .scripts()
                            .digests
                            .entry(digest)
                            .and_modify(|run| *run = true);
                    }
                    continue;
                }
                _ => continue,
            };
            let limit = self.policy.limits.scripts;
            let Some(body) = body.filter(|body| body.len() <= limit) else {
                continue;
            };
            let key = hash((login.user(), body));
            if self.scripts.seen.insert(key) {
                let digest = hash(sha1_smol::Sha1::from(body).digest().to_string().as_bytes());
                self.scripts.seen.remove(&digest);
                let script = Script {
                    hash: key,
                    digest,
                    user: login.user().to_vec(),
                    body: body.to_vec(),
                };
                let dropped = self.common.scripts().insert(script, login, loaded, limit);
                self.common.scripts_forgotten.fetch_add(dropped, Relaxed);
                self.stats.scripts_evicted += dropped;
            }
        }
    }

    pub(super) fn forget_scripts(&mut self) {
        *self.common.scripts() = Library::default();
        self.common.scripts_forgotten.fetch_add(1, Relaxed);
    }

    /// Keeps up with a user's password, which may change long after its scripts were sent.
    pub(super) fn note_login(&mut self, login: &Login) {
        if let Some(known) = self.common.scripts().logins.get_mut(login.user()) {
            known.clone_from(login);
        }
    }

    /// Loads whatever the master may lack, and says whether that is done.
    #[inline]
    pub(super) fn await_scripts(&mut self) -> Result<(), Stall> {
        if std::mem::take(&mut self.scripts.stale) {
            self.scripts.due = self.common.scripts().logins.values().cloned().collect();
        }
        let mut outcome = Ok(());
        for login in std::mem::take(&mut self.scripts.due) {
            if let Err(stall) = self.load(&login) {
                self.scripts.due.push(login);
                outcome = Err(stall);
            }
        }
        outcome.and(if self.scripts.unanswered > 0 {
            Err(Stall::Link)
        } else {
            Ok(())
        })
    }

    /// The master refuses these credentials, so their scripts cannot be loaded.
    pub(super) fn give_up_scripts(&mut self, profile: ProfileId) {
        self.scripts
            .due
            .retain(|login| *login != self.profiles[profile].profile.login);
    }

    pub(super) fn on_script_loaded(&mut self, link: LinkId, answer: &[u8]) {
        self.scripts.unanswered -= 1;
        if super::greet::is_passing(answer) {
            self.scripts.stale = true;
            self.back_off();
            self.retire_quietly(link);
        } else if self.scripts.unanswered == 0 {
            self.wake_waiting();
        }
    }

    /// Sends one user's scripts, as that user.
    fn load(&mut self, login: &Login) -> Result<(), Stall> {
        let mut open = self
            .links_where(|link| link.role == Role::Shared && link.is_ready())
            .into_iter();
        let link = match open.find(|&link| self.link_profile(link).login.user() == login.user()) {
            Some(link) => link,
            None => {
                let profile = self
                    .profiles
                    .with(0, |profile| profile.login = login.clone());
                self.shared_link(profile)?
            }
        };
        let common = std::sync::Arc::clone(&self.common);
        for script in common.scripts().scripts.iter().flatten() {
            if script.user == login.user() {
                self.ask(
                    link,
                    Kind::Script,
                    &write::request(&[b"SCRIPT".as_slice(), b"LOAD", &script.body]),
                );
                self.scripts.unanswered += 1;
            }
        }
        Ok(())
    }
}

/// The same on every worker.
fn hash(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}
