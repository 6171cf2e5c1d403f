//! Demands a cause for each reply that Redis, reached directly and in good health, would not give.

use masterline::command::Class;
use masterline::resp::reply;

use super::pipeline::{Expect, Habits, Pending};
use crate::clock::Time;
use crate::ledger::{Ledger, Listener, Tag, Told};
use crate::scenario::Feature;
use crate::session::{User, WRONG_PASSWORD};

/// What one client's errors so far entail.
#[derive(Default)]
pub struct Errors {
    /// When it last got an error that fails the writes behind it.
    failed_at: Option<Time>,
    /// Muted requests, whose errors it cannot see.
    muted: Vec<Tag>,
    /// A request of the open transaction has failed.
    doomed: bool,
    /// A request that changes its state has failed.
    must_close: bool,
    may_close: bool,
}

impl Errors {
    pub fn must_close(&self) -> bool {
        self.must_close
    }

    /// An error has left it in a state that the proxy need not keep.
    pub fn may_close(&self) -> bool {
        self.must_close || self.may_close
    }

    pub fn is_doomed(&self) -> bool {
        self.doomed
    }

    pub fn end_transaction(&mut self) {
        self.doomed = false;
    }

    /// A later reply shows that the proxy is done with a muted request.
    pub fn pass_muted(&mut self, pending: &Pending, ledger: &mut Ledger) {
        let (tag, record) = (pending.tag, &ledger[pending.tag]);
        let listener = ledger.accounts()[tag.app].listener;
        let refused = listener == Listener::Read || is_unguardable(tag, ledger);
        assert!(
            !record.writes
                || record.ran_at.is_some()
                || refused
                || ledger.troubles.held(record.since),
            "the muted write {tag} was dropped without cause"
        );
        self.muted.push(tag);
        ledger.count("muted");
    }

    /// Names the outcome, if the reply has a cause.
    pub fn explain(
        &mut self,
        pending: &Pending,
        frame: &[u8],
        watched_at: Time,
        habits: &Habits,
        ledger: &mut Ledger,
    ) -> Option<&'static str> {
        let outcome = match reply::error_code(frame) {
            Some(b"INDOUBT") => return self.explain_doubt(pending, ledger),
            Some(_) if is_from_node(pending, frame, habits, ledger) => "refused by Redis",
            Some(b"EXECABORT") if self.doomed => "EXECABORT",
            Some(_) => self.explain_refusal(pending, frame, ledger)?,
            // With no master to refuse it, or after a failover, a blocking command times out.
            None if pending.blocks() && matches!(pending.expect, Expect::Exactly(_)) => {
                let troubles = &ledger.troubles;
                let unasked =
                    troubles.held(ledger[pending.tag].since) || troubles.moved(Listener::Write, 0);
                (is_timeout(frame) && (unasked || ledger.facts.draining)).then_some("timed out")?
            }
            None => {
                let listener = ledger.accounts()[pending.tag.app].listener;
                let watched = matches!(pending.expect, Expect::Exec { watched: true, .. });
                // A replica gets the change later.
                let lag = Time::from(listener == Listener::Read) * ledger.scenario.replication_lag;
                let conflict = ledger.facts.produced_at.map(|at| at + lag) >= Some(watched_at);
                let lost = may_lose_watch(pending, listener, watched_at, habits, ledger);
                let outcome = if conflict {
                    "watch broken"
                } else {
                    "watch lost"
                };
                (watched && (conflict || lost) && reply::is_null(frame)).then_some(outcome)?
            }
        };
        self.doomed |= pending.expect == Expect::Queued;
        for tag in parts(pending) {
            ledger.tell(tag, Told::DidNotRun);
        }
        Some(outcome)
    }

    fn explain_doubt(&mut self, pending: &Pending, ledger: &Ledger) -> Option<&'static str> {
        let writes = ledger[pending.tag].writes || pending.class.writes();
        let reissued = matches!(pending.expect, Expect::Element(_));
        let allowed = writes && !reissued && !ledger.has(Feature::CloseInDoubt);
        self.failed_at = Some(ledger.now);
        self.must_close |= pending.class == Class::Exec && pending.undo.is_some();
        // A RESP2 subscriber that logs in cannot be asked whether its new user may WAIT.
        let unasked =
            is_unguardable(pending.tag, ledger) && ledger[pending.tag].session.is_subscribed();
        (allowed && (unasked || ledger.may_be_in_doubt(pending.tag))).then_some("INDOUBT")
    }

    /// The proxy's own errors, for a request that it did not send or that was only a read.
    fn explain_refusal(
        &mut self,
        pending: &Pending,
        frame: &[u8],
        ledger: &Ledger,
    ) -> Option<&'static str> {
        let (tag, record) = (pending.tag, &ledger[pending.tag]);
        let writes = record.writes || pending.class.writes();
        let on_read_listener = ledger.accounts()[tag.app].listener == Listener::Read;
        let outcome = match reply::error_code(frame)? {
            b"READONLY" => return (on_read_listener && writes).then_some("READONLY"),
            b"NOPERM" => return (writes && is_unguardable(tag, ledger)).then_some("NOPERM"),
            b"LOADING" => "LOADING",
            b"NOMASTER" => "NOMASTER",
            _ if frame.starts_with(b"-ERR max number of clients reached") => "no descriptor",
            _ => return None,
        };
        let caused = match outcome {
            "no descriptor" => ledger.facts.descriptors_ran_short,
            _ => {
                // A read that was sent cannot be sent again once a later write was sent too.
                let overtaken = outcome == "NOMASTER" && !writes && ledger.may_be_in_doubt(tag);
                overtaken || self.has_waited_out(pending, ledger)
            }
        };
        if !caused {
            let follows = writes && self.follows_failure(tag, ledger);
            return follows.then_some("failed behind an error");
        }
        self.failed_at = Some(ledger.now);
        let may_stay = outcome == "no descriptor" && pending.undo.is_some();
        self.must_close |= pending.changes_state && !may_stay;
        self.may_close |= pending.changes_state;
        Some(outcome)
    }

    /// Whether a request's hold may have expired. What waited behind a PUBLISH was held as long.
    pub fn has_waited_out(&self, pending: &Pending, ledger: &Ledger) -> bool {
        let (troubles, since) = (&ledger.troubles, ledger[pending.tag].since);
        match pending.class == Class::Publish || self.failed_at >= Some(since) {
            true => troubles.outlasted_hold_of_publish(since, ledger.now),
            false => troubles.outlasted_hold(since, ledger.now),
        }
    }

    fn follows_failure(&self, tag: Tag, ledger: &Ledger) -> bool {
        let unseen = |&muted: &Tag| {
            ledger.may_be_in_doubt(muted)
                || (ledger.troubles).outlasted_hold(ledger[muted].since, ledger.now)
        };
        self.failed_at >= Some(ledger[tag].since) || self.muted.iter().any(unseen)
    }
}

/// Whether the client that gets this one's invalidations, or its link, may have gone.
pub fn may_lack_target(app: usize, habits: &Habits, ledger: &Ledger) -> bool {
    habits.targets.iter().any(|&target| {
        let account = &ledger.accounts()[target];
        let cut_off = ledger.troubles.upset(account.listener, 0);
        target != app && (account.closed || account.kill_sent || ledger.facts.draining || cut_off)
    })
}

/// An undisturbed planned failover carries a WATCH over, but for some kinds of client.
fn may_lose_watch(
    pending: &Pending,
    listener: Listener,
    since: Time,
    habits: &Habits,
    ledger: &Ledger,
) -> bool {
    let (troubles, session) = (&ledger.troubles, ledger[pending.tag].session);
    let particular = listener == Listener::Read
        || session.user == Some(User::NoAdmin)
        || habits.has_listened
        || ledger.facts.descriptors_ran_short
        || ledger.facts.revoked;
    troubles.upset(listener, since) || (particular && troubles.moved(listener, since))
}

fn is_timeout(frame: &[u8]) -> bool {
    reply::is_null(frame) || frame == b":0\r\n"
}

/// The requests that run if this one does.
pub fn parts(pending: &Pending) -> Vec<Tag> {
    match &pending.expect {
        Expect::Exec { tags, .. } => tags.clone(),
        _ => vec![pending.tag],
    }
}

/// Every write must be confirmed, and this client's cannot be.
fn is_unguardable(tag: Tag, ledger: &Ledger) -> bool {
    ledger.has(Feature::Replicated) && ledger[tag].session.user == Some(User::NoWait)
}

/// Whether a node gave this error, and the proxy may pass it on.
fn is_from_node(pending: &Pending, frame: &[u8], habits: &Habits, ledger: &Ledger) -> bool {
    let (tag, accounts) = (pending.tag, ledger.accounts());
    let on_read_listener = accounts[tag.app].listener == Listener::Read;
    let starts = |text: &str| frame.starts_with(text.as_bytes());
    match pending.class {
        Class::Auth | Class::Hello if starts(WRONG_PASSWORD) => {
            pending.undo.is_some() && ledger.facts.revoked
        }
        Class::Tracking if starts("-ERR The client ID") => may_lack_target(tag.app, habits, ledger),
        Class::Wait if starts("-ERR WAIT cannot") || starts("-UNBLOCKED force") => {
            let number = tag.number - 1;
            let behind_refusal = number > 0 && ledger[Tag { number, ..tag }].bounced;
            let upset = ledger.troubles.upset(Listener::Write, ledger[tag].since);
            on_read_listener || behind_refusal || upset
        }
        Class::Subscribe(_) if starts("-OOM") => ledger.has(Feature::FullMemory),
        // A refusal that stands, where the node's own answer would name a replica.
        Class::Role if starts("-NOMASTER") => ledger[tag].bounced,
        Class::Script { .. } if starts("-ERR Write commands") => on_read_listener,
        // The proxy holds a refused request, unless a later write ran or a push came between.
        _ if starts("-READONLY You") || starts("-LOADING Redis") || starts("-EXECABORT") => {
            let later = tag.number + 1..ledger.next_tag(tag.app).number;
            let mut later = later.map(|number| &ledger[Tag { number, ..tag }]);
            let overtaken = later.any(|record| record.link.is_some() || !record.traced);
            let pushed = habits.has_listened || accounts[tag.app].id.is_some();
            let stands = overtaken || pushed || !habits.targets.is_empty() || habits.tunnels;
            // Whether a script's error is the node's own may be impossible to tell, and then the
            // refusals behind it stand too.
            let mut so_far = (1..=tag.number).map(|number| &ledger[Tag { number, ..tag }]);
            let opaque = so_far.any(|record| record.opaque && record.bounced);
            let bounced = parts(pending).iter().any(|part| ledger[*part].bounced);
            bounced && (stands || opaque)
        }
        _ => false,
    }
}
