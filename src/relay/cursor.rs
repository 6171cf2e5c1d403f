//! Keeps a SCAN cursor from one node off another, where it would skip keys without a sign.
//!
//! Cursors pass unchanged until a master that gave some is replaced. From then on they carry their
//! node's tag in bits that no real cursor reaches, and one with another tag, or none, starts the
//! iteration again. Keys may then repeat, which SCAN allows.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;

use super::{LinkId, Relay};
use crate::resp::request::Request;
use crate::resp::{reply, write};

/// Tagged cursors stay below 2^53, for clients that hold them as floats.
const TAG_SHIFT: u32 = 44;

impl Relay {
    #[inline]
    pub(super) fn tags_cursors(&self) -> bool {
        self.policy.read_only || self.common.first_scan.load(Relaxed) < self.tenure_number()
    }

    pub(super) fn note_scan(&self) {
        if self.common.first_scan.load(Relaxed) > self.tenure_number() {
            self.common
                .first_scan
                .fetch_min(self.tenure_number(), Relaxed);
        }
    }

    /// Tells a link's node from those before it. Never zero.
    pub(super) fn node_tag(&self, link: LinkId) -> u8 {
        let node = match &self.link_profile(link).replica {
            Some(replica) => foldhash::quality::FixedState::default().hash_one(replica),
            None => self.tenure_number(),
        };
        (node % 255) as u8 + 1
    }

    pub(super) fn untag_cursor(
        &self,
        link: LinkId,
        request: Request<'_>,
        at: usize,
    ) -> Option<Vec<u8>> {
        let cursor =
            number(request.argument(at)?).filter(|&cursor| cursor != 0 && self.tags_cursors())?;
        let current = cursor >> TAG_SHIFT == u64::from(self.node_tag(link));
        let cursor = if current {
            cursor % (1 << TAG_SHIFT)
        } else {
            0
        };
        Some(request.rewrite(|index, _| (index == at).then(|| cursor.to_string().into_bytes())))
    }

    pub(super) fn tag_cursor(&self, link: LinkId, answer: &[u8]) -> Option<Vec<u8>> {
        let element = reply::elements(answer)
            .next()
            .filter(|_| self.tags_cursors())?;
        let cursor = number(reply::text(element)?).filter(|&cursor| cursor != 0)?;
        let tagged = cursor | u64::from(self.node_tag(link)) << TAG_SHIFT;
        Some(reply::replace(
            answer,
            element,
            &write::string(b'$', tagged.to_string().as_bytes()),
        ))
    }
}

fn number(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok()?.trim_start().parse().ok()
}
