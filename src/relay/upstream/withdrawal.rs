//! Takes blocked requests back from a master that a switchover has paused.
//!
//! A demotion would end them all in one go, and with thousands of them the node serves nobody
//! meanwhile. Redis gives up a blocked request when its link is half closed. That is safe only in a
//! pause: a push that it reads in the same turn would hand its element to the departed client.

use crate::command::Class;
use crate::relay::client::Clients;
use crate::relay::context::Context;
use crate::relay::key::LinkKey;
use crate::relay::pool::{Link, Pool};
use crate::relay::safety::fate;

/// How many closes a read may find ahead of it in the server.
const AT_ONCE: usize = 128;

#[derive(Debug, Default)]
pub(in crate::relay) struct Withdrawal {
    waiting: Vec<LinkKey>,
    /// Half closed, until the server closes them.
    closing: Vec<LinkKey>,
}

impl Withdrawal {
    pub fn new(due: bool, pool: &Pool) -> Self {
        Self {
            waiting: pool.open_where(|link| due && link.owner().is_some()),
            closing: Vec::new(),
        }
    }

    #[inline]
    pub fn advance(&mut self, pool: &mut Pool, clients: &Clients, cx: &mut Context) {
        if self.waiting.is_empty() {
            return;
        }
        self.closing.retain(|&key| pool.open(key).is_some());
        while self.closing.len() < AT_ONCE
            && let Some(key) = self.waiting.pop()
        {
            if pool.open(key).is_some_and(|it| may_withdraw(it, clients)) {
                pool[key].half_close(cx);
                self.closing.push(key);
            }
        }
    }
}

fn may_withdraw(link: &Link, clients: &Clients) -> bool {
    link.is_at_rest()
        && !link.framer().is_mid_frame()
        && fate::unanswered(link).is_some_and(|sent| {
            sent.command.class() != Class::Wait
                && clients[sent.client].session().loses_nothing_with_its_link()
        })
}
