//! What one client has set up on its connection, beyond its [`Profile`].
//!
//! A session changes only when Redis has confirmed the change, so it can always be replayed on
//! another link.

pub mod patience;
mod profile;

use std::collections::BTreeSet;

pub use profile::{Login, Profile};

use crate::command::{Channels, Class, Command};
use crate::resp::request::Request;
use crate::resp::{is_word, write};

#[derive(Debug, Default)]
pub struct Session {
    /// The requests in force, one for each property.
    settings: Vec<(Command, Vec<u8>)>,
    /// From CLIENT SETINFO: the library's name and version.
    library: [Vec<u8>; 2],
    channels: [BTreeSet<Vec<u8>>; 3],
    pub tracking: Option<Tracking>,
    /// A CLIENT CACHING that waits for its command.
    pub caching: Option<Vec<u8>>,
    pub monitor: bool,
    pub transaction: Option<Box<Transaction>>,
    pub watch: Watch,
    pub replies: Replies,
    /// It has an identity on the server, or state that a module may keep there.
    pub pinned: bool,
    /// It has used WAIT, which counts from its own connection's writes.
    pub waits: bool,
    /// It has state that cannot be replayed.
    pub fragile: bool,
}

#[derive(Debug, Default)]
pub struct Tracking {
    /// Each may add prefixes to those before it.
    pub requests: Vec<Vec<u8>>,
    /// The id that invalidations go to, as the client knows it.
    pub redirect: Option<i64>,
}

#[derive(Debug, Default)]
pub struct Transaction {
    /// The requests that Redis answered with QUEUED.
    pub queued: Vec<u8>,
    pub needs: Needs,
    /// A queued command will change the session, or has a reply that must be rewritten.
    pub special: bool,
    /// EXEC's reply will not be one well-formed frame.
    pub tunnel: bool,
    /// MULTI or WATCH was sent inside it, which dooms it on some servers.
    pub nested: bool,
    /// Redis refused to queue a command.
    pub doomed: bool,
    /// It must abort, and its link does not know.
    pub broken: bool,
}

/// What a request needs of the master before it may be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    pub writes: bool,
    pub publishes: bool,
    /// It runs a script, or depends on which are loaded.
    pub scripts: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Watch {
    #[default]
    None,
    Active,
    /// The link that watched is gone, so the next EXEC must fail.
    Lost,
}

/// CLIENT REPLY. Links always reply; the proxy drops what the client asked not to get.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Replies {
    #[default]
    On,
    Off,
    SkipNext,
}

impl Session {
    /// The session of a client that has set nothing.
    pub const EMPTY: Self = Self {
        settings: Vec::new(),
        library: [Vec::new(), Vec::new()],
        channels: [BTreeSet::new(), BTreeSet::new(), BTreeSet::new()],
        tracking: None,
        caching: None,
        monitor: false,
        transaction: None,
        watch: Watch::None,
        replies: Replies::On,
        pinned: false,
        waits: false,
        fragile: false,
    };

    /// Whether its requests must run on a link of its own.
    #[inline]
    pub fn needs_link(&self) -> bool {
        self.transaction.is_some() || self.watch == Watch::Active || self.waits || self.is_present()
    }

    /// Whether it must be connected to the master even while it sends nothing.
    #[inline]
    pub fn is_present(&self) -> bool {
        self.pinned || self.fragile || self.marks_link() || self.is_listening()
    }

    /// Whether it leaves something on a link that the next owner must not inherit.
    #[inline]
    pub fn marks_link(&self) -> bool {
        !self.settings.is_empty() || self.tracking.is_some() || self.monitor || self.pinned
    }

    /// Whether the server sends it frames that answer no request, other than invalidations.
    #[inline]
    pub fn is_listening(&self) -> bool {
        self.monitor || self.is_subscribed()
    }

    #[inline]
    pub fn is_subscribed(&self) -> bool {
        self.channels.iter().any(|names| !names.is_empty())
    }

    /// The commands of the open transaction.
    pub fn queued(&self) -> &[u8] {
        self.transaction.as_ref().map_or(&[], |open| &open.queued)
    }

    pub fn channels(&self, kind: Channels) -> &BTreeSet<Vec<u8>> {
        &self.channels[kind as usize]
    }

    pub fn channels_mut(&mut self, kind: Channels) -> &mut BTreeSet<Vec<u8>> {
        &mut self.channels[kind as usize]
    }

    /// Records a setting that Redis accepted.
    pub fn set(&mut self, request: Request<'_>) {
        let command = request.command();
        let undone = match command.name() {
            "readwrite" => Command::find(b"readonly", || None),
            _ => command,
        };
        self.settings.retain(|(set, _)| *set != undone);
        let off = match (command.name(), request.argument(2)) {
            ("client|setname", Some(name)) => name.is_empty(),
            (_, Some(value)) => is_word(value, "off"),
            (_, None) => undone != command,
        };
        if !off {
            self.settings.push((command, request.0.to_vec()));
        }
    }

    /// Records a CLIENT SETINFO that Redis accepted.
    pub fn set_library(&mut self, request: Request<'_>) {
        if let (Some(attribute), Some(value)) = (request.argument(2), request.argument(3)) {
            self.library[usize::from(is_word(attribute, "lib-ver"))] = value.to_vec();
        }
    }

    /// Records a CLIENT TRACKING that Redis accepted.
    pub fn set_tracking(&mut self, request: Request<'_>, redirect: Option<i64>) {
        if request.argument(2).is_some_and(|mode| is_word(mode, "off")) {
            (self.tracking, self.caching) = (None, None);
            return;
        }
        let tracking = self.tracking.get_or_insert_default();
        tracking.requests.retain(|earlier| earlier != request.0);
        tracking.requests.push(request.0.to_vec());
        tracking.redirect = redirect;
    }

    /// What RESET leaves.
    pub fn reset(&mut self) {
        self.settings
            .retain(|(command, _)| command.name() == "client|capa");
        *self = Self {
            settings: std::mem::take(&mut self.settings),
            library: std::mem::take(&mut self.library),
            ..Self::EMPTY
        };
    }

    pub fn has_library(&self) -> bool {
        self.library.iter().any(|value| !value.is_empty())
    }

    /// The requests that put this client's library on a link, in place of any other.
    pub fn library_requests(&self) -> impl Iterator<Item = Vec<u8>> {
        let attributes = [b"lib-name".as_slice(), b"lib-ver"].into_iter();
        (attributes.zip(&self.library)).map(|(attribute, value)| {
            write::request(&[b"CLIENT", b"SETINFO".as_slice(), attribute, value])
        })
    }

    /// The requests that bring a fresh link to this state, each with one reply. Ids in
    /// them are still the client's, and an open transaction is left empty.
    pub fn replay(&self) -> Vec<Vec<u8>> {
        let mut requests: Vec<_> = self.settings.iter().map(|(_, set)| set.clone()).collect();
        requests.extend(
            self.tracking
                .iter()
                .flat_map(|tracking| tracking.requests.clone()),
        );
        requests.extend(self.monitor.then(|| write::request(&["MONITOR"])));
        let verbs = [b"SUBSCRIBE".as_slice(), b"PSUBSCRIBE", b"SSUBSCRIBE"];
        for (verb, names) in verbs.into_iter().zip(&self.channels) {
            requests.extend(names.iter().map(|name| write::request(&[verb, name])));
        }
        requests.extend(self.caching.clone());
        requests.extend(
            self.transaction
                .as_ref()
                .map(|_| write::request(&["MULTI"])),
        );
        requests
    }

    /// Its link is gone, and with it what only that link knew.
    pub fn lose_link(&mut self) {
        if self.watch == Watch::Active {
            self.watch = Watch::Lost;
        }
        if let Some(transaction) = &mut self.transaction {
            transaction.broken |= transaction.doomed;
        }
    }

    pub fn end_transaction(&mut self) -> Option<Box<Transaction>> {
        (self.watch, self.caching) = (Watch::None, None);
        self.transaction.take()
    }
}

impl Transaction {
    /// Whether the client's session depends on whether its EXEC ran.
    pub fn changes_session(&self) -> bool {
        use Class::{Auth, Fragile, Hello, Select, Setting, Tracking};
        let changes = |class| matches!(class, Auth | Hello | Select | Setting | Tracking | Fragile);
        Request::each(&self.queued).any(|request| changes(request.command().class()))
    }

    /// Records Redis's answer to a command sent inside it.
    pub fn queue(&mut self, class: Class, request: &[u8], accepted: bool) {
        if !accepted {
            self.doomed = true;
            return;
        }
        self.queued.extend_from_slice(request);
        self.needs.add(class);
        self.special |= !class.is_inert();
        self.tunnel |= matches!(
            class,
            Class::Subscribe(_)
                | Class::Unsubscribe(_)
                | Class::Monitor
                | Class::Reply
                | Class::Tunnel
        );
    }
}

impl Needs {
    #[inline]
    pub fn of(class: Class) -> Self {
        Self {
            writes: class.writes(),
            publishes: class == Class::Publish,
            scripts: matches!(
                class,
                Class::Script { .. } | Class::ScriptLoad | Class::ScriptFlush
            ),
        }
    }

    #[inline]
    pub fn add(&mut self, class: Class) {
        let other = Self::of(class);
        self.writes |= other.writes;
        self.publishes |= other.publishes;
        self.scripts |= other.scripts;
    }
}
