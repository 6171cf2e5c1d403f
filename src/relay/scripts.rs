//! Remembers script bodies, and loads them on a new master before any script is run there.
//!
//! Redis does not replicate its script cache, and a client whose connection stays open never
//! learns that it should send the bodies again. A body is remembered only by the reply to it, so
//! one that Redis turns down displaces no other.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;

use super::client::Stall;
use super::entry::{Entry, Kind};
use super::hold::IN_DOUBT;
use super::job::Job;
use super::link::Role;
use super::profiles::ProfileId;
use super::{ClientId, LinkId, Relay, Shared};
use crate::command::Class;
use crate::resp::request::Request;
use crate::resp::{reply, write};
use crate::session::Login;

/// Keeps the time to load them all well under a second.
const MOST_SCRIPTS: usize = 10_000;
/// How the errors begin that Redis gives without having compiled the script.
const NOT_COMPILED: [&str; 15] = [
    "-NOPERM ",
    "-NOAUTH ",
    "-NOSCRIPT ",
    "-BUSY ",
    "-LOADING ",
    "-ERR unknown command",
    "-ERR wrong number of arguments",
    "-ERR Can't execute",
    "-ERR value is not an integer",
    "-ERR Number of keys",
    "-ERR Error compiling script",
    "-ERR Invalid script shebang",
    "-ERR Unexpected engine",
    "-ERR Unexpected flag",
    "-ERR Unknown lua shebang",
];

/// The scripts that Redis has accepted from the listener's clients, oldest first.
#[derive(Debug, Default)]
pub(super) struct Library {
    /// When room is needed, those that nobody has loaded or run by digest go first.
    scripts: [VecDeque<Script>; 2],
    hashes: HashSet<u64>,
    /// For each digest, whether a client has loaded it or run it by that.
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

/// How a request names a script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mention<'a> {
    Load(&'a [u8]),
    Eval(&'a [u8]),
    /// Or a function's name, which matches no script.
    Digest(&'a [u8]),
}

impl<'a> Mention<'a> {
    fn of(request: Request<'a>) -> Option<Self> {
        match request.command().class() {
            Class::ScriptLoad => request.argument(2).map(Self::Load),
            Class::Script { body: true, .. } => request.argument(1).map(Self::Eval),
            Class::Script { body: false, .. } => request.argument(1).map(Self::Digest),
            _ => None,
        }
    }

    fn key(self, user: &[u8]) -> u64 {
        match self {
            Self::Load(body) | Self::Eval(body) => hash((user, body)),
            Self::Digest(digest) => hash(digest),
        }
    }

    /// Whether Redis may have the script after this reply. It keeps one that fails as it runs.
    fn is_accepted(self, answer: &[u8]) -> bool {
        let starts_with = |start: &&str| answer.starts_with(start.as_bytes());
        // A command that the script ran can give the same errors, followed by where that was.
        let ran = || {
            let place = answer.rsplit(|&byte| byte == b' ').next();
            place.is_some_and(|place| place.starts_with(b"@user_script:"))
        };
        match self {
            _ if !reply::is_error(answer) || answer == IN_DOUBT => true,
            Self::Load(_) => false,
            _ => !NOT_COMPILED.iter().any(starts_with) || ran(),
        }
    }
}

impl Loading {
    /// Drops what it knows if that may no longer be true.
    fn refresh(&mut self, common: &Shared) {
        let forgotten = common.scripts_forgotten.load(Relaxed);
        if std::mem::replace(&mut self.forgotten, forgotten) != forgotten
            || self.seen.len() > 4 * MOST_SCRIPTS
        {
            self.seen.clear();
        }
    }
}

impl Library {
    /// Returns how many scripts were dropped to make room.
    fn insert(&mut self, script: Script, login: &Login, loaded: bool, limit: usize) -> u64 {
        *self.digests.entry(script.digest).or_default() |= loaded;
        if !self.hashes.insert(script.hash) {
            return 0;
        }
        self.publishes |= script
            .body
            .windows(7)
            .any(|word| word.eq_ignore_ascii_case(b"publish"));
        // The sender may have logged in before a change of password.
        (self.logins.entry(script.user.clone())).or_insert_with(|| login.clone());
        self.bytes += script.body.len();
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
    /// Has the reply to a job that is being sent looked at, if it may tell something new.
    pub(super) fn remember_scripts(&mut self, id: ClientId, job: &Job) {
        if self.policy.read_only || job.queued {
            return;
        }
        self.scripts.refresh(&self.common);
        let client = &mut self.clients[id];
        let user = self.profiles[client.profile].profile.login.user();
        let is_news = |mention| match mention {
            // A flush that is on its way may undo what is known.
            Mention::Load(_) => true,
            _ => !self.scripts.seen.contains(&mention.key(user)),
        };
        if Request::each(client.session().queued())
            .chain(Request::each(&client.inbox[..job.length]))
            .filter_map(Mention::of)
            .any(is_news)
        {
            client.script_replies = client.outstanding + 1;
        }
    }

    /// Called with the reply to a link's head, or with the start of one that is streamed.
    pub(super) fn learn_from_reply(&mut self, link: LinkId, answer: &[u8]) {
        let head = self.links[link].entries.front().and_then(Entry::client);
        if let Some(id) = head.filter(|&id| self.clients[id].script_replies > 0) {
            self.clients[id].script_replies -= 1;
            let log = std::mem::take(&mut self.links[link].log);
            self.learn(id, &log[..self.links[link].entries[0].length], answer);
            self.links[link].log = log;
        }
    }

    /// Remembers those of the scripts in `requests` that the replies show Redis to have.
    pub(super) fn learn(&mut self, id: ClientId, requests: &[u8], replies: &[u8]) {
        if self.policy.read_only || self.owes_login(id) {
            return;
        }
        self.scripts.refresh(&self.common);
        let client = &self.clients[id];
        let login = &self.profiles[client.profile].profile.login;
        let limit = self.policy.limits.scripts;
        for mention in accepted(client.session().queued(), requests, replies) {
            let key = mention.key(login.user());
            let news = self.scripts.seen.insert(key);
            let (body, loaded) = match mention {
                Mention::Load(body) => (body, true),
                Mention::Eval(body) if news => (body, false),
                Mention::Digest(_) if news => {
                    let mut library = self.common.scripts();
                    library.digests.entry(key).and_modify(|used| *used = true);
                    continue;
                }
                _ => continue,
            };
            if body.len() > limit {
                continue;
            }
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

/// The scripts that Redis has, by the replies to `requests`, which may be cut short. `queued` holds
/// the commands of the transaction that was open before them.
fn accepted<'a>(queued: &'a [u8], requests: &'a [u8], mut replies: &[u8]) -> Vec<Mention<'a>> {
    let (mut transaction, mut accepted) = (Vec::new(), Vec::new());
    let mut judge = |request, answer| {
        accepted.extend(Mention::of(request).filter(|mention| mention.is_accepted(answer)));
    };
    let answers = std::iter::from_fn(|| {
        let length = reply::frames(replies).next().unwrap_or(replies).len();
        replies.split_off(..length).filter(|_| length > 0)
    });
    let is_reply = |frame: &&[u8]| !frame.starts_with(b">");
    for (request, answer) in Request::each(requests).zip(answers.filter(is_reply)) {
        if answer == write::QUEUED {
            transaction.push(request);
        } else if request.command().class() != Class::Exec {
            judge(request, answer);
        } else if answer == IN_DOUBT || (answer.starts_with(b"*") && !reply::is_null(answer)) {
            let mut results = reply::elements(answer).filter(is_reply);
            for request in Request::each(queued).chain(transaction.drain(..)) {
                // One whose result is not here has at least been allowed into the queue.
                judge(request, results.next().unwrap_or_default());
            }
        }
    }
    accepted
}

/// The same on every worker.
fn hash(value: impl Hash) -> u64 {
    foldhash::quality::FixedState::default().hash_one(value)
}
