//! Keeps a SCAN cursor from one node off another, where it would skip keys without a sign.
//!
//! Cursors pass unchanged until a master that gave some is replaced. From then on they carry their
//! node's tag in bits that no real cursor reaches, and one with another tag, or none, starts the
//! iteration again. Keys may then repeat, which SCAN allows.
//!
//! Every proxy derives the same tag for a node, and keeps the tag on a cursor that has one, so an
//! iteration may move between proxies.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;

use super::{LinkId, Relay};
use crate::command::Class;
use crate::resp::request::Request;
use crate::resp::{reply, write};

/// Tagged cursors stay below 2^53, for clients that hold them as floats.
const TAG_SHIFT: u32 = 35;
const TAGS: u64 = (1 << (53 - TAG_SHIFT)) - 1;

impl Relay {
    /// Whether this request's cursor, and its reply's, are tagged ones.
    pub(super) fn tags_cursor(&self, request: Request<'_>) -> bool {
        self.policy.read_only
            || self.common.first_scan.load(Relaxed) < self.generation_number()
            || cursor_of(request)
                .is_some_and(|(_, cursor)| (1..=TAGS).contains(&(cursor >> TAG_SHIFT)))
    }

    pub(super) fn note_scan(&self) {
        if self.common.first_scan.load(Relaxed) > self.generation_number() {
            self.common
                .first_scan
                .fetch_min(self.generation_number(), Relaxed);
        }
    }

    pub(super) fn untag_cursor(&self, link: LinkId, request: Request<'_>) -> Option<Vec<u8>> {
        let (at, cursor) = cursor_of(request).filter(|_| self.tags_cursor(request))?;
        let current = cursor >> TAG_SHIFT == self.cursor_tag(link);
        let cursor = if current {
            cursor % (1 << TAG_SHIFT)
        } else {
            0
        };
        Some(request.rewrite(|index, _| (index == at).then(|| cursor.to_string().into_bytes())))
    }

    pub(super) fn tag_cursor(
        &self,
        link: LinkId,
        request: Request<'_>,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let element = reply::elements(answer)
            .next()
            .filter(|_| self.tags_cursor(request))?;
        let cursor = number(reply::text(element)?).filter(|&cursor| cursor != 0)?;
        let tagged = cursor | self.cursor_tag(link) << TAG_SHIFT;
        Some(reply::replace(
            answer,
            element,
            &write::string(b'$', tagged.to_string().as_bytes()),
        ))
    }

    /// Stands for the process that a link is connected to.
    pub(super) fn fingerprint(&self, link: LinkId) -> u64 {
        let master = self
            .topology
            .master
            .as_ref()
            .map_or(0, |master| master.fingerprint);
        let replica = self.link_profile(link).replica.as_ref();
        replica.map_or(master, |replica| {
            foldhash::quality::FixedState::default().hash_one(replica)
        })
    }

    fn cursor_tag(&self, link: LinkId) -> u64 {
        self.fingerprint(link) % TAGS + 1
    }
}

/// Which argument is the cursor, and its value.
fn cursor_of(request: Request<'_>) -> Option<(usize, u64)> {
    let Class::Scan { cursor } = request.command().class() else {
        return None;
    };
    Some((cursor.into(), number(request.argument(cursor.into())?)?))
}

fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.trim_start().parse().ok()
}
