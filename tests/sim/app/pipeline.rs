//! The requests that a client has made and that are not answered, each with the reply that Redis
//! would give it.

use std::collections::VecDeque;

use masterline::command::{Class, Command};
use masterline::resp::write;

use crate::clock::Time;
use crate::ledger::{Ledger, Record, Tag};
use crate::scenario::{Feature, LARGE};
use crate::session::Session;

pub struct Pipeline {
    app: usize,
    /// The session once every request has succeeded.
    session: Session,
    pending: VecDeque<Pending>,
    requests: Vec<Vec<u8>>,
    /// While it is inside MULTI, whether it watches a key.
    transaction: Option<bool>,
    muted: bool,
    /// It sends no more until its last request is answered.
    waiting: bool,
    ending: Option<Ending>,
    pub habits: Habits,
}

/// What a client has done, as far as it shapes its next requests or may cost it its connection.
#[derive(Default)]
pub struct Habits {
    pub cursor: String,
    /// The clients that it has had its invalidations sent to, itself included; the latest last.
    pub targets: Vec<usize>,
    /// Since when it has had state that cannot be replayed.
    pub fragile_since: Option<Time>,
    pub tunnels: bool,
    pub largest_request: usize,
    pub asked_for_large_reply: bool,
    pub has_listened: bool,
    /// It has piled up requests while it owed a password.
    pub flooded: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Quit,
    /// It shuts its sending side.
    HalfClose,
    Garbage,
}

#[derive(Debug)]
pub struct Pending {
    pub tag: Tag,
    pub class: Class,
    pub expect: Expect,
    /// The session once it has succeeded.
    pub after: Session,
    /// The session to go back to if it fails, for a request with nothing behind it.
    pub undo: Option<Session>,
    /// Later requests would run in the wrong state if it failed.
    pub changes_state: bool,
    pub muted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Expect {
    /// One frame or more.
    Exactly(Vec<u8>),
    Hello,
    /// The request's tag, and the client's last write.
    Data,
    /// The same, or NOSCRIPT unless this script was known to be loaded.
    Script {
        script: usize,
        known: bool,
    },
    Loaded(usize),
    Pong,
    Published,
    Queued,
    Exec {
        tags: Vec<Tag>,
        watched: bool,
    },
    /// A list's element or a stream's entry, or null after this long.
    Element(Option<Time>),
    Entry(Option<Time>),
    Scan,
    Replicas {
        wanted: i64,
        timeout: Time,
    },
    Id,
    Info,
    Count,
}

/// What is unusual about a request.
#[derive(Clone, Copy, Default)]
pub struct Form {
    pub writes: bool,
    pub inline: bool,
    /// The length of a last argument that is added to it.
    pub padding: usize,
    pub reply_padding: usize,
}

impl Pending {
    pub fn blocks(&self) -> bool {
        matches!(
            self.class,
            Class::Pop { .. } | Class::StreamRead { .. } | Class::Wait
        )
    }
}

impl Pipeline {
    pub fn new(app: usize, ledger: &Ledger) -> Self {
        Self {
            app,
            session: Session::new(ledger.has(Feature::Password)),
            pending: VecDeque::new(),
            requests: Vec::new(),
            transaction: None,
            muted: false,
            waiting: false,
            ending: None,
            habits: Habits::default(),
        }
    }

    pub fn app(&self) -> usize {
        self.app
    }

    pub fn session(&self) -> Session {
        self.session
    }

    pub fn pending(&self) -> &VecDeque<Pending> {
        &self.pending
    }

    pub fn first_unanswered(&self) -> Option<&Pending> {
        self.pending.iter().find(|pending| !pending.muted)
    }

    pub fn is_ready(&self) -> bool {
        !self.waiting && self.ending.is_none() && self.pending.len() < 24
    }

    pub fn ending(&self) -> Option<Ending> {
        self.ending
    }

    pub fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    pub fn shuts(&self) -> bool {
        self.ending == Some(Ending::HalfClose)
    }

    pub fn take_requests(&mut self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.requests)
    }

    /// Adds a request, in which `#` stands for its tag. `expect` is its reply unless the session
    /// alone decides that.
    pub fn add(&mut self, line: &str, expect: Expect, form: Form, ledger: &mut Ledger) -> Tag {
        let (tag, before) = (ledger.next_tag(self.app), self.session);
        let tagged = line.contains('#');
        let line = line.replace('#', &tag.to_string());
        let words: Vec<_> = line.split(' ').collect();
        let command = Command::find(words[0].as_bytes(), || words.get(1).map(|it| it.as_bytes()));
        let (class, refusal) = (command.class(), before.refusal(&words));
        let queued = self.transaction.filter(|_| class != Class::Exec);
        let expect = match refusal {
            Some(error) => Expect::Exactly(error.into()),
            None => match self.session.apply(&words) {
                _ if queued.is_some() => Expect::Queued,
                Some(replies) if replies.is_empty() => Expect::Hello,
                Some(replies) => Expect::Exactly(replies),
                None => expect,
            },
        };
        self.session.finish(&words);
        self.session.fieldset |= class == Class::Fragile && refusal.is_none();
        self.habits.has_listened |= self.session.is_subscribed() || self.session.monitor;
        self.habits.largest_request = self.habits.largest_request.max(form.padding);
        self.habits.asked_for_large_reply |= form.reply_padding >= LARGE;
        ledger.count(command.name());
        let record = Record {
            since: ledger.now,
            session: before,
            queued,
            writes: form.writes,
            opaque: matches!(class, Class::Script { .. } | Class::Unknown),
            reply_padding: form.reply_padding,
            // A remedy is never held, so any switch may catch it on its way.
            traced: (tagged && class != Class::Remedy) || class == Class::Exec,
            ..Record::default()
        };
        ledger.add(self.app, record);
        self.pending.push_back(Pending {
            tag,
            class,
            expect,
            after: self.session,
            undo: None,
            changes_state: queued.is_none() && changes_state(class),
            muted: self.muted,
        });
        self.requests.push(encode(&words, form));
        tag
    }

    /// Sends nothing more until the last request is answered, and goes back to `session` if it
    /// fails.
    pub fn await_reply(&mut self, session: Session) {
        self.waiting = true;
        self.pending.back_mut().unwrap().undo = Some(session);
    }

    pub fn set_transaction(&mut self, transaction: Option<bool>) {
        self.transaction = transaction;
    }

    pub fn set_muted(&mut self, muted: bool) {
        self.muted = muted;
    }

    /// Its last bytes, which get no reply but perhaps an error.
    pub fn end(&mut self, ending: Ending, bytes: &[u8]) {
        self.ending = Some(ending);
        self.requests.push(bytes.into());
    }

    pub fn pop(&mut self) -> Option<Pending> {
        let pending = self.pending.pop_front()?;
        self.waiting &= pending.undo.is_none();
        Some(pending)
    }

    /// Returns a request that is owed more frames.
    pub fn put_back(&mut self, pending: Pending) {
        self.waiting |= pending.undo.is_some();
        self.pending.push_front(pending);
    }

    pub fn roll_back(&mut self, session: Session) {
        self.session = session;
    }
}

fn changes_state(class: Class) -> bool {
    use Class::*;
    matches!(class, Auth | Hello | Select | Reset | Setting | Tracking)
        || matches!(class, Caching | Reply | Multi | Watch | Unwatch | Monitor)
        || matches!(class, Subscribe(_) | Unsubscribe(_))
}

fn encode(words: &[&str], form: Form) -> Vec<u8> {
    if form.padding > 0 {
        let padding = vec![b'.'; form.padding];
        let words = words.iter().map(|word| word.as_bytes());
        write::request(&words.chain([&padding[..]]).collect::<Vec<_>>())
    } else if form.inline && !words.contains(&"") {
        (words.join(" ") + "\r\n").into()
    } else {
        write::request(words)
    }
}
