//! The command table as an open-addressing hash table, built at compile time.

use super::table::{GROUPS, TRAITS};
use super::{Class, Traits};

pub(super) const ROWS: usize = count_rows();
const SLOTS: usize = 2048;
/// In every byte, the bit that makes a letter lower case.
const CASE: u64 = u64::from_le_bytes([0x20; 8]);

pub(super) static INDEX: Index = Index::build();

/// Row 0 stands for unknown names, for no parent, and for an empty slot.
pub(super) struct Index {
    pub rows: [Row; ROWS],
    slots: [u16; SLOTS],
}

#[derive(Clone, Copy)]
pub(super) struct Row {
    pub name: &'static str,
    pub class: Class,
    pub traits: Traits,
    pub parent: u16,
    pub has_children: bool,
    /// The part of the name after the bar.
    own: &'static [u8],
    digest: u64,
    /// The case bits of the digest's letters.
    letters: u64,
}

impl Index {
    /// The row of a command, or of one of `parent`'s subcommands, in any letter case.
    #[inline(always)]
    pub fn find(&self, parent: u16, name: &[u8]) -> Option<u16> {
        let digest = digest(name);
        let mut slot = first_slot(parent, digest);
        loop {
            let found = self.slots[slot];
            if found == 0 {
                return None;
            }
            let row = &self.rows[usize::from(found)];
            if digest | row.letters == row.digest
                && (row.parent, row.own.len()) == (parent, name.len())
                && (name.len() <= 8 || row.own.eq_ignore_ascii_case(name))
            {
                return Some(found);
            }
            slot = (slot + 1) % SLOTS;
        }
    }

    const fn build() -> Self {
        let mut index = Self {
            rows: [Row::new("unknown", Class::Unknown); ROWS],
            slots: [0; SLOTS],
        };
        let (mut row, mut group) = (1, 0);
        while group < GROUPS.len() {
            let (class, mut names) = GROUPS[group];
            while !names.is_empty() {
                let name;
                (name, names) = first_word(names);
                index.rows[row] = Row::new(name, class);
                row += 1;
            }
            group += 1;
        }
        row = 1;
        while row < ROWS {
            index.adopt(row);
            let mut slot = first_slot(index.rows[row].parent, index.rows[row].digest);
            while index.slots[slot] != 0 {
                slot = (slot + 1) % SLOTS;
            }
            index.slots[slot] = row as u16;
            row += 1;
        }
        group = 0;
        while group < TRAITS.len() {
            let (traits, mut names) = TRAITS[group];
            while !names.is_empty() {
                let name;
                (name, names) = first_word(names);
                row = index.position(name);
                index.rows[row].traits = index.rows[row].traits.union(traits);
            }
            group += 1;
        }
        index
    }

    /// A name that the table lacks fails the build.
    const fn position(&self, name: &str) -> usize {
        let mut row = 1;
        while !self.rows[row].name.eq_ignore_ascii_case(name) {
            row += 1;
        }
        row
    }

    /// Ties a subcommand's row to its parent's.
    const fn adopt(&mut self, child: usize) {
        let Row { name, own, .. } = self.rows[child];
        if own.len() == name.len() {
            return;
        }
        let parent = self.position(name.split_at(name.len() - own.len() - 1).0);
        self.rows[parent].has_children = true;
        self.rows[child].parent = parent as u16;
    }
}

impl Row {
    const fn new(name: &'static str, class: Class) -> Self {
        let mut start = name.len();
        while start > 0 && name.as_bytes()[start - 1] != b'|' {
            start -= 1;
        }
        let own = name.as_bytes().split_at(start).1;
        let digest = digest(own);
        Self {
            name,
            class,
            traits: Traits::empty(),
            parent: 0,
            has_children: false,
            own,
            digest,
            // Among the bytes of names, only letters have both the case bit and the one above it.
            letters: digest & (digest >> 1) & CASE,
        }
    }
}

/// Every byte of a name of up to eight, and the two ends of a longer one.
#[inline(always)]
const fn digest(name: &[u8]) -> u64 {
    u64::from_le_bytes(match (name.first_chunk(), name.last_chunk(), name) {
        (Some(&[a, b, c, d]), Some(&[e, f, g, h]), _) => [a, b, c, d, e, f, g, h],
        (_, _, &[a, b, c]) => [a, b, c, 0, 0, 0, 0, 0],
        (_, _, &[a, b]) => [a, b, 0, 0, 0, 0, 0, 0],
        (_, _, &[a]) => [a, 0, 0, 0, 0, 0, 0, 0],
        _ => [0; 8],
    })
}

#[inline(always)]
const fn first_slot(parent: u16, digest: u64) -> usize {
    let hash = ((digest | CASE) ^ parent as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (hash >> (64 - SLOTS.ilog2())) as usize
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
