//! Finds out whether Redis closes a connection for the size of its unread replies.
//!
//! Such a limit is meant for one client, and a shared link holds the replies of many. Redis has
//! none for normal clients by default.

use std::time::{Duration, Instant};

use crate::relay::context::Context;
use crate::relay::pool::{Link, Service};
use crate::relay::schedule::{Stall, WaitFor};
use crate::resp::error::ServerError;
use crate::resp::{reply, write};
use crate::session::Profile;

/// One name each, as Redis 6 takes no more.
const SETTINGS: [&str; 2] = ["client-output-buffer-limit", "maxmemory-clients"];
/// An operator may change the settings at any time.
const ASK_EVERY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::relay) enum Limit {
    None,
    /// CONFIG GET is refused.
    Unknown,
    Set,
}

#[derive(Debug)]
pub(in crate::relay) struct ReplyLimit {
    /// `None` until the first answer. A new master is taken to be like the last until it has said.
    limit: Option<Limit>,
    asking: Asking,
    source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Asking {
    Due,
    /// With the number of replies that have come, and the worst of them.
    InFlight(usize, Limit),
    AnsweredAt(Instant),
}

/// Whose links to ask on. Each refusal is an entry in the ACL log, so there are two at most.
#[derive(Debug, PartialEq, Eq)]
enum Source {
    Anyone,
    User(Vec<u8>),
    Nobody,
}

impl ReplyLimit {
    pub fn new() -> Self {
        Self {
            limit: None,
            asking: Asking::Due,
            source: Source::Anyone,
        }
    }

    #[inline]
    pub fn get(&self) -> Limit {
        self.limit.unwrap_or(Limit::None)
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        self.limit.is_some() && self.asking != Asking::Due
    }

    /// Asks on a shared link if that is due. The first requests of all wait for the answer.
    pub fn ask(
        &mut self,
        link: &mut Link,
        profile: &Profile,
        cx: &mut Context,
    ) -> Result<(), Stall> {
        let eligible = match &self.source {
            Source::Anyone => true,
            Source::User(user) => user == profile.login.user(),
            Source::Nobody => false,
        };
        if self.asking == Asking::Due && eligible {
            self.asking = Asking::InFlight(0, Limit::None);
            for name in SETTINGS {
                link.send_internal(
                    Service::ReplyLimit,
                    &write::request(&["CONFIG", "GET", name]),
                    cx,
                );
            }
        }
        self.limit.map(drop).ok_or(Stall::Link(WaitFor::ReplyLimit))
    }

    pub fn handle_reply(&mut self, answer: &[u8], profile: &Profile, cx: &mut Context) {
        let Asking::InFlight(replies, worst) = self.asking else {
            return;
        };
        let worst = worst.max(read(answer));
        if replies + 1 < SETTINGS.len() {
            self.asking = Asking::InFlight(replies + 1, worst);
            return;
        }
        let user = profile.login.user();
        self.asking = Asking::AnsweredAt(cx.now);
        match ServerError::classify(answer) {
            None => (self.limit, self.source) = (Some(worst), Source::User(user.to_vec())),
            Some(error) if error.is_transient() => self.limit = self.limit.or(Some(worst)),
            Some(_) if user == b"default" => {
                (self.limit, self.source) = (self.limit.max(Some(worst)), Source::Nobody)
            }
            Some(_) => {
                self.limit = self.limit.max(Some(worst));
                self.source = Source::User(b"default".to_vec());
                self.asking = Asking::Due;
            }
        }
        cx.schedule.wake_waiting(WaitFor::ReplyLimit);
    }

    /// The link that was asked is gone.
    pub fn handle_loss(&mut self, cx: &mut Context) {
        self.asking = Asking::Due;
        cx.schedule.wake_waiting(WaitFor::ReplyLimit);
    }

    pub fn handle_switch(&mut self) {
        self.source = Source::Anyone;
        if let Asking::AnsweredAt(_) = self.asking {
            self.asking = Asking::Due;
        }
    }

    pub fn age(&mut self, now: Instant) {
        let old = matches!(self.asking, Asking::AnsweredAt(time) if now >= time + ASK_EVERY);
        if old && self.source != Source::Nobody {
            self.asking = Asking::Due;
        }
    }
}

fn read(answer: &[u8]) -> Limit {
    if reply::is_error(answer) {
        return Limit::Unknown;
    }
    // A server that lacks the setting answers with an empty list.
    let value = reply::elements(answer)
        .nth(1)
        .and_then(reply::text)
        .unwrap_or(b"0");
    let limits = match value.strip_prefix(b"normal ") {
        Some(classes) => classes.split(|&byte| byte == b' ').take(2).collect(),
        None => vec![value],
    };
    if limits.iter().all(|&limit| limit == b"0") {
        Limit::None
    } else {
        Limit::Set
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    fn setting(value: &str) -> Vec<u8> {
        write::request(&["name", value])
    }

    #[test]
    fn only_a_limit_on_normal_clients_counts() {
        for (value, limit) in [
            (
                "normal 0 0 0 slave 268435456 67108864 60 pubsub 33554432 8388608 60",
                Limit::None,
            ),
            ("normal 33554432 0 0 slave 0 0 0", Limit::Set),
            ("normal 0 8388608 60 slave 0 0 0", Limit::Set),
            ("0", Limit::None),
            ("5%", Limit::Set),
        ] {
            assert_eq!(read(&setting(value)), limit, "{value}");
        }
        assert_eq!(read(b"*0\r\n"), Limit::None);
    }

    #[test]
    fn requests_wait_for_the_first_answer_and_a_refusal_is_not_provoked_again() {
        let mut bench = Bench::new();
        let client = bench.client(&[]);
        let (key, mut limit) = (bench.own_link(client), ReplyLimit::new());
        let ((link, profile), cx) = (bench.pool.with_profile(key), &mut bench.cx);
        assert!(limit.ask(link, profile, cx).is_err());
        for _ in SETTINGS {
            limit.handle_reply(b"-NOPERM no\r\n", profile, cx);
        }
        limit.age(cx.now + ASK_EVERY);
        assert!(limit.is_settled() && limit.ask(link, profile, cx).is_ok());
        assert_eq!(
            (limit.get(), link.log().entries().len()),
            (Limit::Unknown, SETTINGS.len())
        );
    }
}
