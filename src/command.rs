//! From a command's name to what the proxy must know about it, without allocating.

mod table;

use table::GROUPS;

/// A row of the command table: a command, a subcommand that differs from its parent, or the row
/// for every name that the table lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command(u16);

/// How a command is relayed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Changes nothing, so it may be sent again.
    Read,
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
    /// Its reply describes connections, by id.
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channels {
    Plain,
    Pattern,
    Shard,
}

impl Command {
    pub const COUNT: usize = count_rows();
    pub const UNKNOWN: Self = Self(0);

    /// Finds a command in any letter case. `subcommand` is asked for only where it matters.
    #[inline]
    pub fn find<'a>(name: &[u8], subcommand: impl FnOnce() -> Option<&'a [u8]>) -> Self {
        let hash = hash_bytes(0, name);
        let Some(command) = probe(hash, |row| row.parent == 0 && same(row.own, name)) else {
            // Redis compares these two names as C strings.
            return match memchr::memchr(0, name).map(|end| Self::plain(&name[..end])) {
                Some(command) if command.class() == Class::Http => command,
                _ => Self::UNKNOWN,
            };
        };
        if !command.row().has_children {
            return command;
        }
        subcommand()
            .and_then(|sub| {
                let hash = hash_bytes(hash_bytes(hash, b"|"), sub);
                probe(hash, |row| row.parent == command.0 && same(row.own, sub))
            })
            .unwrap_or(command)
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

    #[inline]
    pub fn index(self) -> usize {
        usize::from(self.0)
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
                | Self::Write
                | Self::Publish
                | Self::Script { .. }
                | Self::ScriptLoad
                | Self::Pop { .. }
                | Self::StreamRead { .. }
        )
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

#[derive(Clone, Copy)]
struct Row {
    name: &'static str,
    /// The part of the name after the bar.
    own: &'static [u8],
    class: Class,
    parent: u16,
    has_children: bool,
}

const SLOTS: usize = 2048;

/// An open-addressing hash table, built at compile time. Row 0 marks an empty slot.
struct Index {
    rows: [Row; Command::COUNT],
    slots: [u16; SLOTS],
}

static INDEX: Index = build_index();

#[inline]
fn probe(hash: u32, matches: impl Fn(&Row) -> bool) -> Option<Command> {
    let mut slot = first_slot(hash);
    loop {
        let command = Command(INDEX.slots[slot]);
        if command == Command::UNKNOWN {
            return None;
        }
        if matches(command.row()) {
            return Some(command);
        }
        slot = (slot + 1) % SLOTS;
    }
}

#[inline]
fn same(lower: &[u8], name: &[u8]) -> bool {
    lower.len() == name.len()
        && (lower.iter().zip(name)).all(|(lower, byte)| *lower == byte.to_ascii_lowercase())
}

#[inline]
const fn hash_bytes(mut hash: u32, bytes: &[u8]) -> u32 {
    let mut at = 0;
    while at < bytes.len() {
        hash = hash.rotate_left(5) ^ (bytes[at] | 0x20) as u32;
        at += 1;
    }
    hash
}

#[inline]
const fn first_slot(hash: u32) -> usize {
    (hash.wrapping_mul(0x9e37_79b1) >> (32 - SLOTS.ilog2())) as usize
}

/// Splits off the first word of a group's list of names.
const fn first_word(names: &str) -> (&str, &str) {
    let mut end = 0;
    while end < names.len() && !names.as_bytes()[end].is_ascii_whitespace() {
        end += 1;
    }
    let (word, rest) = names.split_at(end);
    (word, rest.trim_ascii_start())
}

const fn count_rows() -> usize {
    let (mut count, mut group) = (1, 0);
    while group < GROUPS.len() {
        let mut names = GROUPS[group].1;
        while !names.is_empty() {
            names = first_word(names).1;
            count += 1;
        }
        group += 1;
    }
    count
}

const fn build_index() -> Index {
    let unknown = Row {
        name: "unknown",
        own: b"",
        class: Class::Unknown,
        parent: 0,
        has_children: false,
    };
    let mut index = Index {
        rows: [unknown; Command::COUNT],
        slots: [0; SLOTS],
    };
    let (mut row, mut group) = (1, 0);
    while group < GROUPS.len() {
        let (class, mut names) = GROUPS[group];
        while !names.is_empty() {
            let name;
            (name, names) = first_word(names);
            index.rows[row] = Row {
                name,
                own: name.as_bytes(),
                class,
                ..unknown
            };
            let mut slot = first_slot(hash_bytes(0, name.as_bytes()));
            while index.slots[slot] != 0 {
                slot = (slot + 1) % SLOTS;
            }
            index.slots[slot] = row as u16;
            row += 1;
        }
        group += 1;
    }
    while row > 1 {
        row -= 1;
        adopt(&mut index.rows, row);
    }
    index
}

/// Ties a subcommand's row to its parent's.
const fn adopt(rows: &mut [Row; Command::COUNT], child: usize) {
    let name = rows[child].name.as_bytes();
    let mut bar = 0;
    while bar < name.len() && name[bar] != b'|' {
        bar += 1;
    }
    if bar == name.len() {
        return;
    }
    let mut parent = 1;
    while !rows[parent]
        .name
        .as_bytes()
        .eq_ignore_ascii_case(name.split_at(bar).0)
    {
        parent += 1;
    }
    rows[parent].has_children = true;
    rows[child].parent = parent as u16;
    rows[child].own = name.split_at(bar + 1).1;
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
    fn near_misses_are_unknown() {
        for name in ["", "ge", "get\0", "gett", "client|kill", "kill", "unknown"] {
            assert_eq!(Command::plain(name.as_bytes()), Command::UNKNOWN, "{name}");
        }
        let reply = Command::find(b"client", || Some(b"reply\0x"));
        assert_eq!(reply.class(), Class::Unknown);
        assert_eq!(Command::plain(b"POST\0x").class(), Class::Http);
    }
}
