//! From a command's name to what the proxy must know about it, without allocating.

mod index;
mod table;

use bitflags::bitflags;
use index::{INDEX, Row};

/// A row of the command table: a command, a subcommand that differs from its parent, or the row
/// for every name that the table lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command(u16);

/// How a command is relayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Changes nothing, so it may be sent again.
    Read,
    /// A read whose reply names the node's role.
    Role,
    /// May change the server, and leaves the connection as it was.
    Write,
    Publish,
    /// Runs a script, which can answer with any error text.
    Script {
        body: bool,
        writes: bool,
    },
    ScriptLoad,
    ScriptFlush,
    /// A read whose cursor, at this argument, is valid on one server only.
    Scan {
        cursor: u8,
    },
    /// A write that may take long or disturb its connection.
    Admin,
    /// Ends trouble on the server, so it must not queue behind that trouble.
    Remedy,
    /// A blocking pop; its timeout is the first argument or the last.
    Pop {
        timeout_first: bool,
    },
    /// Blocks if it has the BLOCK option.
    StreamRead {
        group: bool,
    },
    Wait,
    Multi,
    Exec,
    Discard,
    Watch,
    Unwatch,
    Subscribe(Channels),
    Unsubscribe(Channels),
    Monitor,
    Auth,
    Hello,
    Select,
    Reset,
    Quit,
    SetInfo,
    /// Sets one property of the connection.
    Setting,
    Tracking,
    Caching,
    Reply,
    /// The command's reply describes connections, by id.
    Describe,
    Kill,
    Unblock,
    /// After it, the connection no longer gives one reply per request.
    Tunnel,
    /// Leaves state on the connection that cannot be replayed.
    Fragile,
    /// The start of an HTTP request. Redis closes the connection without a word.
    Http,
    /// May write, block or leave state behind.
    Unknown,
}

bitflags! {
    /// What sets a command apart from others of its class.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub struct Traits: u8 {
        /// A write whose reply can be as large as stored data.
        const RETURNS_DATA = 1;
        /// The reply holds stored data if the command has the GET option.
        const MAY_RETURN_DATA = 1 << 1;
        /// The command runs a function, whose body the proxy has not seen.
        const CALLS_FUNCTION = 1 << 2;
        /// The command's success closes the connection.
        const STOPS_SERVER = 1 << 3;
        /// A WAIT that also counts the local append-only file.
        const WAITS_FOR_AOF = 1 << 4;
        /// A CLIENT CACHING before it still applies to the command after it.
        const KEEPS_CACHING = 1 << 5;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channels {
    Plain,
    Pattern,
    Shard,
}

impl Command {
    pub const COUNT: usize = index::ROWS;
    pub const UNKNOWN: Self = Self(0);

    /// Finds a command in any letter case. `subcommand` is asked for only where it matters.
    #[inline(always)]
    pub fn find<'a>(name: &[u8], subcommand: impl FnOnce() -> Option<&'a [u8]>) -> Self {
        let Some(command) = INDEX.find(0, name).map(Self) else {
            return Self::unlisted(name);
        };
        if !command.row().has_children {
            return command;
        }
        let child = subcommand().and_then(|name| INDEX.find(command.0, name));
        child.map_or(command, Self)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        (0..Self::COUNT as u16).map(Self)
    }

    /// In lower case, as `get` or `client|kill`.
    pub fn name(self) -> &'static str {
        self.row().name
    }

    /// The command itself, or the parent of a subcommand.
    pub fn family(self) -> Self {
        match self.row().parent {
            0 => self,
            parent => Self(parent),
        }
    }

    #[inline]
    pub fn class(self) -> Class {
        self.row().class
    }

    /// A subcommand has the traits of its parent.
    pub fn has(self, traits: Traits) -> bool {
        self.family().row().traits.intersects(traits)
    }

    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0)
    }

    /// Redis compares the names that start an HTTP request as C strings.
    #[cold]
    fn unlisted(name: &[u8]) -> Self {
        match memchr::memchr(0, name).map(|end| Self::plain(&name[..end])) {
            Some(command) if command.class() == Class::Http => command,
            _ => Self::UNKNOWN,
        }
    }

    fn plain(name: &[u8]) -> Self {
        Self::find(name, || None)
    }

    #[inline]
    fn row(self) -> &'static Row {
        &INDEX.rows[self.index()]
    }
}

impl Class {
    /// Whether, inside a transaction, it leaves the connection as it was and its request and reply
    /// pass unchanged.
    #[inline]
    pub fn is_inert(self) -> bool {
        matches!(
            self,
            Self::Read
                | Self::Role
                | Self::Write
                | Self::Publish
                | Self::Script { .. }
                | Self::ScriptLoad
                | Self::Pop { .. }
                | Self::StreamRead { .. }
        )
    }

    /// Whether later requests would run in the wrong state if this one were dropped.
    pub fn changes_session(self) -> bool {
        use Class::*;
        match self {
            Auth | Hello | Select | Reset | Setting | Tracking => true,
            Caching | Reply | Multi | Watch | Unwatch | Subscribe(_) | Unsubscribe(_) | Monitor => {
                true
            }
            Read
            | Role
            | Write
            | Publish
            | Script { .. }
            | ScriptLoad
            | ScriptFlush
            | Scan { .. }
            | Admin
            | Remedy
            | Pop { .. }
            | StreamRead { .. }
            | Wait
            | Exec
            | Discard
            | Quit
            | SetInfo
            | Describe
            | Kill
            | Unblock
            | Tunnel
            | Fragile
            | Http
            | Unknown => false,
        }
    }

    /// Whether, inside MULTI, it is queued rather than run.
    pub fn is_queued(self) -> bool {
        use Class::{Discard, Exec, Http, Multi, Quit, Reset, Watch};
        !matches!(self, Exec | Discard | Multi | Watch | Reset | Quit | Http)
    }

    /// Whether the command ends trouble on the server, and so must not wait behind that trouble.
    #[inline]
    pub fn is_urgent(self) -> bool {
        matches!(self, Self::Remedy | Self::Kill | Self::Unblock)
    }

    /// Whether the command runs code that can answer with any error, also after it has written.
    pub fn is_opaque(self) -> bool {
        matches!(self, Self::Script { .. } | Self::Unknown)
    }

    /// Whether sending it twice, or to a master that is about to be replaced, could do harm.
    #[inline]
    pub fn writes(self) -> bool {
        match self {
            Self::Script { writes, .. } => writes,
            Self::StreamRead { group } => group,
            Self::Write
            | Self::Publish
            | Self::ScriptFlush
            | Self::Admin
            | Self::Remedy
            | Self::Kill
            | Self::Unblock
            | Self::Pop { .. }
            | Self::Fragile
            | Self::Unknown => true,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_found_by_its_name_in_any_case() {
        for command in Command::all().skip(1) {
            let name = command.name().to_uppercase();
            let mut words = name.split('|').map(str::as_bytes);
            let found = Command::find(words.next().unwrap(), || words.next());
            assert_eq!(found.name(), command.name());
            assert_eq!(found, command, "{name} is listed twice");
        }
    }

    #[test]
    fn traits_belong_to_a_command_and_its_subcommands() {
        assert!(Command::plain(b"LPOP").has(Traits::RETURNS_DATA));
        assert!(!Command::plain(b"LPUSH").has(Traits::all()));
        assert!(Command::find(b"client", || Some(b"id")).has(Traits::KEEPS_CACHING));
    }

    #[test]
    fn near_misses_are_unknown() {
        for name in ["", "ge", "get\0", "gett", "client|kill", "kill", "unknown"] {
            assert_eq!(Command::plain(name.as_bytes()), Command::UNKNOWN, "{name}");
        }
        for command in Command::all().skip(1).filter(|c| c.family() == *c) {
            let name = command.name().as_bytes();
            for (at, bit) in (0..name.len()).flat_map(|at| (0..8).map(move |bit| (at, bit))) {
                let mut other = name.to_vec();
                other[at] ^= 1 << bit;
                let same = other.eq_ignore_ascii_case(name);
                assert_eq!(Command::plain(&other) == command, same, "{other:?}");
            }
        }
        let reply = Command::find(b"client", || Some(b"reply\0x"));
        assert_eq!(reply.class(), Class::Unknown);
        assert_eq!(Command::plain(b"POST\0x").class(), Class::Http);
    }
}
