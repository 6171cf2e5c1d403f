//! Paces new connections, so that a crowd neither overflows the server's accept backlog, which
//! costs each dropped connection a second, nor keeps the worker from its other clients.

use std::collections::VecDeque;

use crate::relay::key::LinkKey;

/// How many links may be waiting for the server's first word. Redis's stock backlog is 511.
const MOST_OPENING: usize = 128;
/// How many of those may be private links, which so leave room for those that many clients wait for.
const MOST_PRIVATE: usize = 96;

#[derive(Debug, Default)]
pub(super) struct Dials {
    /// Both queues may hold links that have been closed since.
    urgent: VecDeque<LinkKey>,
    private: VecDeque<LinkKey>,
    opening: Vec<LinkKey>,
}

impl Dials {
    pub fn push(&mut self, link: LinkKey, urgent: bool) {
        match urgent {
            true => self.urgent.push_back(link),
            false => self.private.push_back(link),
        }
    }

    /// `may` says whether an urgent link, or a private one, need wait for nothing else.
    #[inline]
    pub fn is_due(&self, may: impl Fn(bool) -> bool) -> bool {
        self.next_queue(may).is_some()
    }

    /// The next link to dial, and whether it is urgent. Call [`Dials::finish`] when it has answered
    /// or is closed.
    #[inline]
    pub fn start(&mut self, may: impl Fn(bool) -> bool) -> Option<(LinkKey, bool)> {
        let urgent = self.next_queue(may)?;
        let link = if urgent {
            &mut self.urgent
        } else {
            &mut self.private
        }
        .pop_front()?;
        self.opening.push(link);
        Some((link, urgent))
    }

    #[inline]
    fn next_queue(&self, may: impl Fn(bool) -> bool) -> Option<bool> {
        if !self.urgent.is_empty() && self.opening.len() < MOST_OPENING && may(true) {
            return Some(true);
        }
        (!self.private.is_empty() && self.opening.len() < MOST_PRIVATE && may(false))
            .then_some(false)
    }

    #[inline]
    pub fn finish(&mut self, link: LinkKey) {
        self.opening.retain(|&other| other != link);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::link_keys;

    fn start(dials: &mut Dials) -> Option<LinkKey> {
        dials.start(|_| true).map(|(link, _)| link)
    }

    #[test]
    fn a_crowd_of_private_links_waits_and_lets_a_shared_one_pass() {
        let ([shared, private @ ..], mut dials) = (link_keys::<200>(), Dials::default());
        private.iter().for_each(|&link| dials.push(link, false));
        assert_eq!(
            std::iter::from_fn(|| start(&mut dials)).count(),
            MOST_PRIVATE
        );
        dials.push(shared, true);
        assert_eq!([start(&mut dials), start(&mut dials)], [Some(shared), None]);
        dials.finish(shared);
        dials.finish(private[0]);
        assert_eq!(start(&mut dials), Some(private[MOST_PRIVATE]));
    }
}
