//! A request that runs with nothing before or behind it, because it blocks, changes the session,
//! or is rewritten on the way. It stays in the inbox until it is over, and its state ends with it.

use std::time::Instant;

use crate::command::Class;
use crate::relay::key::ProfileKey;
use crate::relay::plan::Job;
use crate::resp::request::Request;
use crate::session::Session;
use crate::session::blocking::BlockingTimeout;

#[derive(Debug)]
pub(in crate::relay) struct Exclusive {
    length: usize,
    stage: Stage,
    kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) enum Stage {
    Unsent,
    Sent,
    /// A pop that is answered, and may yet have to be reissued.
    Withheld,
    /// Refused by the node, or by a script that only claims so.
    Refused,
}

#[derive(Debug)]
enum Kind {
    Other,
    Blocking(BlockingTimeout),
    /// SUBSCRIBE or UNSUBSCRIBE, which has a confirmation for each name.
    Subscribe {
        confirmed: usize,
        names: usize,
    },
    FirstLogin(FirstLogin),
}

/// An AUTH, HELLO or SELECT that finds out, for others to follow, whether Redis accepts a profile.
#[derive(Clone, Copy, Debug)]
pub(in crate::relay) struct FirstLogin {
    pub wanted: ProfileKey,
    /// No link could be opened with the credentials that the client has now.
    pub refused: bool,
}

impl Exclusive {
    pub fn new(job: &Job, request: Request<'_>, session: &Session, now: Instant) -> Self {
        let subscribe = |names| Kind::Subscribe {
            confirmed: 0,
            names,
        };
        let kind = match (job.class(), request.count() - 1) {
            _ if job.queued => Kind::Other,
            (Class::Unsubscribe(kind), 0) => subscribe(session.subscriptions(kind)),
            (Class::Subscribe(_) | Class::Unsubscribe(_), names) => subscribe(names),
            (class, _) => {
                BlockingTimeout::new(class, request, now).map_or(Kind::Other, Kind::Blocking)
            }
        };
        Self {
            length: job.length,
            stage: Stage::Unsent,
            kind,
        }
    }

    pub fn length(&self) -> usize {
        self.length
    }

    #[inline]
    pub fn stage(&self) -> Stage {
        self.stage
    }

    pub fn set_stage(&mut self, stage: Stage) {
        self.stage = stage;
    }

    #[inline]
    pub fn blocking(&self) -> Option<&BlockingTimeout> {
        match &self.kind {
            Kind::Blocking(timeout) => Some(timeout),
            _ => None,
        }
    }

    pub fn blocking_mut(&mut self) -> Option<&mut BlockingTimeout> {
        match &mut self.kind {
            Kind::Blocking(timeout) => Some(timeout),
            _ => None,
        }
    }

    pub fn first_login(&self) -> Option<FirstLogin> {
        match self.kind {
            Kind::FirstLogin(login) => Some(login),
            _ => None,
        }
    }

    pub fn set_first_login(&mut self, login: FirstLogin) {
        self.kind = Kind::FirstLogin(login);
    }

    /// Counts a confirmation. Returns whether it was the last; `None` if the request has none.
    pub fn confirm(&mut self) -> Option<bool> {
        let Kind::Subscribe { confirmed, names } = &mut self.kind else {
            return None;
        };
        *confirmed += 1;
        Some(confirmed >= names)
    }

    /// Whether the client has part of its answer, so that it cannot be sent again.
    pub fn is_partly_confirmed(&self) -> bool {
        matches!(self.kind, Kind::Subscribe { confirmed: 1.., .. })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    fn exclusive(line: &str) -> Exclusive {
        let mut bench = Bench::new();
        let client = bench.client(&[line]);
        let job = bench.plan(client);
        Exclusive::new(
            &job,
            Request(bench.clients[client].inbox()),
            &Session::EMPTY,
            bench.cx.now,
        )
    }

    #[test]
    fn a_subscribe_ends_with_the_confirmation_of_its_last_name() {
        let mut two = exclusive("SUBSCRIBE a b");
        assert!(!two.is_partly_confirmed());
        assert_eq!([two.confirm(), two.confirm()], [Some(false), Some(true)]);
        assert_eq!(exclusive("UNSUBSCRIBE").confirm(), Some(true));
        assert_eq!(exclusive("BLPOP q 0").confirm(), None);
        assert!(exclusive("BLPOP q 0").blocking().is_some());
    }
}
