//! Keeps a SCAN cursor from one node off another, where it would skip keys without a sign.
//!
//! Cursors pass unchanged until a master that gave some is replaced. From then on they carry their
//! node's tag in bits that no real cursor reaches, and one with another tag, or none, starts the
//! iteration again. Keys may then repeat, which SCAN allows.
//!
//! Every proxy derives the same tag for a node, and keeps the tag on a cursor that has one, so an
//! iteration may move between proxies.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::command::Class;
use crate::relay::shared::Shared;
use crate::relay::upstream::Node;
use crate::resp::request::Request;
use crate::resp::{reply, write};

/// Tagged cursors stay below 2^53, for clients that hold them as floats.
const TAG_SHIFT: u32 = 35;
const TAGS: u64 = (1 << (53 - TAG_SHIFT)) - 1;

pub(in crate::relay) struct Cursors {
    shared: Arc<Shared>,
    /// The listener's clients move between nodes without a failover.
    always: bool,
    generation: u64,
}

impl Cursors {
    pub fn new(shared: Arc<Shared>, always: bool, generation: u64) -> Self {
        Self {
            shared,
            always,
            generation,
        }
    }

    pub fn set_generation(&mut self, generation: u64) {
        self.generation = generation;
    }

    /// Whether this request's cursor, and its reply's, are tagged ones.
    pub fn tags(&self, request: Request<'_>) -> bool {
        self.always
            || self.shared.first_scan().load(Relaxed) < self.generation
            || cursor_of(request)
                .is_some_and(|(_, cursor)| (1..=TAGS).contains(&(cursor >> TAG_SHIFT)))
    }

    /// A scan is being sent to the present master.
    pub fn note_scan(&self) {
        if self.shared.first_scan().load(Relaxed) > self.generation {
            self.shared.first_scan().fetch_min(self.generation, Relaxed);
        }
    }

    pub fn untag(&self, request: Request<'_>, node: Node) -> Option<Vec<u8>> {
        let (at, cursor) = cursor_of(request).filter(|_| self.tags(request))?;
        let cursor = if cursor >> TAG_SHIFT == tag(node) {
            cursor % (1 << TAG_SHIFT)
        } else {
            0
        };
        Some(request.rewrite(|index, _| (index == at).then(|| cursor.to_string().into_bytes())))
    }

    /// The reply, or the start of it, with its cursor tagged.
    pub fn tag(&self, request: Request<'_>, answer: &[u8], node: Node) -> Option<Vec<u8>> {
        let element = reply::elements(answer)
            .next()
            .filter(|_| cursor_of(request).is_some() && self.tags(request))?;
        let cursor = number(reply::text(element)?).filter(|&cursor| cursor != 0)?;
        let tagged = (cursor | tag(node) << TAG_SHIFT).to_string();
        Some(reply::replace(
            answer,
            element,
            &write::string(b'$', tagged.as_bytes()),
        ))
    }
}

fn tag(node: Node) -> u64 {
    node.fingerprint % TAGS + 1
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;
    use crate::resp::write::words;

    #[test]
    fn after_a_failover_a_cursor_continues_on_its_node_and_restarts_on_another() {
        let (mut cursors, start) = (Bench::new().cursors, words("SCAN 0"));
        let [here, there] = [1, 2].map(|fingerprint| Node {
            fingerprint,
            tag: 0,
            is_master: true,
        });
        cursors.note_scan();
        assert!(!cursors.tags(Request(&start)));
        cursors.set_generation(2);
        let tagged = cursors
            .tag(Request(&start), b"*2\r\n$2\r\n17\r\n*9\r\n$1", here)
            .unwrap();
        let cursor = reply::elements(&tagged)
            .next()
            .and_then(reply::text)
            .unwrap();
        let next = write::request(&[b"SCAN", cursor]);
        assert_eq!(cursors.untag(Request(&next), here), Some(words("SCAN 17")));
        assert_eq!(cursors.untag(Request(&next), there), Some(start));
    }
}
