//! How much of a shared link one client may take, by what its replies have been like.

use crate::buffer::LARGE;

/// How many requests a client may have on a shared link before it has earned more. Others may
/// have to wait for all of their replies.
const REQUESTS: u32 = 128;
const MOST_CREDIT: u32 = 896;
const SMALL_REPLY: usize = 4096;
/// A client whose request has been on this many links in a row that broke is taken for the cause.
const MOST_BREAKS: u8 = 4;

#[derive(Debug, Default)]
pub(in crate::relay) struct Window {
    credit: u32,
    /// How many links in a row broke with a request of the client's unanswered.
    breaks: u8,
    /// The client's replies have been large ever since a link broke on one.
    bulky: bool,
}

impl Window {
    #[inline]
    pub fn requests(&self) -> u32 {
        REQUESTS + self.credit
    }

    /// Widens for small replies, and narrows for large ones.
    #[inline]
    pub fn handle_replies(&mut self, replies: u32, bytes: usize) {
        let average_below = |size: usize| bytes < replies as usize * size;
        self.credit = match average_below(SMALL_REPLY) {
            true => MOST_CREDIT.min(self.credit + replies),
            false => 0,
        };
        self.bulky = (self.bulky || self.breaks > 0) && !average_below(LARGE);
        self.breaks = 0;
    }

    pub fn forget_breaks(&mut self) {
        self.breaks = 0;
    }

    /// Returns whether to give up on the client.
    pub fn handle_break(&mut self) -> bool {
        self.breaks += 1;
        self.breaks >= MOST_BREAKS
    }

    /// Whether the client's request may be what makes the server close links.
    #[inline]
    pub fn is_suspect(&self) -> bool {
        self.breaks > 1
    }

    /// Whether the client's replies may pass a server's limit for one connection.
    pub fn may_overflow_links(&self) -> bool {
        self.breaks > 0 || self.bulky
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_replies_widen_it_and_large_ones_after_a_break_keep_the_client_apart() {
        let mut window = Window::default();
        window.handle_replies(2000, 10_000);
        assert_eq!(window.requests(), 1024);
        window.handle_replies(1, LARGE);
        assert_eq!(
            (window.requests(), window.may_overflow_links()),
            (128, false)
        );
        assert!(!window.handle_break());
        window.handle_replies(1, LARGE);
        assert!(window.may_overflow_links() && !window.is_suspect());
        window.handle_replies(1, 10);
        assert!(!window.may_overflow_links());
    }
}
