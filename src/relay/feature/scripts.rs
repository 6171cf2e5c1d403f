//! Learns script bodies from the replies to them.
//!
//! Redis does not replicate its script cache, and a client whose connection stays open never
//! learns that it should send the bodies again. A body is remembered only by the reply to it, so
//! one that Redis turns down displaces no other.

use std::collections::HashSet;
use std::sync::Arc;

use super::script_library::{MOST_SCRIPTS, Script, hash};
use crate::command::Class;
use crate::relay::errors::IN_DOUBT;
use crate::relay::shared::Shared;
use crate::resp::request::Request;
use crate::resp::{error, reply, write};
use crate::session::Login;

pub(in crate::relay) struct Scripts {
    shared: Arc<Shared>,
    /// Hashes that the library is known to have, which spares taking its lock.
    seen: HashSet<u64, foldhash::fast::FixedState>,
    /// The library's count of forgotten scripts when `seen` was last true.
    forgotten: u64,
}

/// How a request names a script.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mention<'a> {
    Load(&'a [u8]),
    Eval(&'a [u8]),
    /// Or a function's name, which matches no script.
    Digest(&'a [u8]),
}

impl Scripts {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            seen: HashSet::default(),
            forgotten: 0,
        }
    }

    /// Whether the reply to these requests may tell something new. `queued` holds the commands of
    /// the transaction that is open before them.
    pub fn is_news(&mut self, queued: &[u8], requests: &[u8], login: &Login) -> bool {
        self.refresh();
        let mut mentions = Request::each(queued)
            .chain(Request::each(requests))
            .filter_map(Mention::of);
        // A flush that is on its way may undo what is known.
        mentions
            .any(|it| matches!(it, Mention::Load(_)) || !self.seen.contains(&it.key(login.user())))
    }

    /// Remembers the scripts that the replies, which may be cut short, show Redis to have. Returns
    /// how many others were dropped for them.
    pub fn learn(
        &mut self,
        queued: &[u8],
        requests: &[u8],
        replies: &[u8],
        login: &Login,
        limit: usize,
    ) -> u64 {
        self.refresh();
        let (library, mut dropped) = (self.shared.scripts(), 0);
        for mention in accepted(queued, requests, replies) {
            let key = mention.key(login.user());
            let (body, loaded) = match (mention, self.seen.insert(key)) {
                (Mention::Load(body), _) => (body, true),
                (Mention::Eval(body), true) => (body, false),
                (Mention::Digest(_), true) => {
                    library.note_use(key);
                    continue;
                }
                (_, false) => continue,
            };
            if body.len() <= limit {
                let script = Script::new(login.user(), body);
                self.seen.remove(&script.digest());
                dropped += library.insert(script, login, loaded, limit);
            }
        }
        dropped
    }

    /// Drops what it knows if that may no longer be true.
    fn refresh(&mut self) {
        let forgotten = self.shared.scripts().forgotten();
        if std::mem::replace(&mut self.forgotten, forgotten) != forgotten
            || self.seen.len() > 4 * MOST_SCRIPTS
        {
            self.seen.clear();
        }
    }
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

    /// Whether Redis may have the script after this reply.
    fn is_accepted(self, answer: &[u8]) -> bool {
        match self {
            _ if answer == IN_DOUBT => true,
            Self::Load(_) => !reply::is_error(answer),
            Self::Eval(_) | Self::Digest(_) => error::has_compiled(answer),
        }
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;
    use crate::resp::write::words;

    #[test]
    fn a_body_is_news_until_a_reply_shows_that_redis_has_compiled_it() {
        let (mut scripts, login) = (Scripts::new(Bench::new().shared), &Login::Anonymous);
        let transaction = ["MULTI", "EVAL good 0", "EVAL bad 0", "EXEC"]
            .map(words)
            .concat();
        let replies = b"+OK\r\n+QUEUED\r\n+QUEUED\r\n*2\r\n:1\r\n-ERR Error compiling script\r\n";
        scripts.learn(&[], &transaction, replies, login, 100);
        let news = |scripts: &mut Scripts| {
            ["EVAL good 0", "EVAL bad 0"].map(|line| scripts.is_news(&[], &words(line), login))
        };
        assert_eq!(news(&mut scripts), [false, true]);
        scripts.shared.scripts().flush();
        assert_eq!(news(&mut scripts), [true, true]);
    }
}
