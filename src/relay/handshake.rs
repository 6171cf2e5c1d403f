//! What a link sends to become ready, and what the server's answers mean: credentials, the node's
//! role, and its owner's session.

use super::client::Client;
use super::context::Context;
use super::feature::Rewriter;
use super::pool::{Link, Phase, Replay, Service};
use super::schedule::{Stall, WaitFor};
use crate::resp::error::ServerError;
use crate::resp::request::Request;
use crate::resp::{reply, write};
use crate::session::{Profile, Watch, Watched};

/// What the reply to a link's HELLO says.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Hello {
    /// The node has the role that the link needs, and gave the link this id.
    Fit(i64),
    WrongRole,
    /// HELLO is renamed, or on Redis 6.0 needs a right. ROLE must tell instead.
    AskRole,
    /// The link cannot be set up.
    Refused,
    /// Nothing that the link did not know, or can act on.
    Nothing,
}

/// How far a session's replay has come.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Replayed {
    Whole,
    /// The next step follows the replies.
    Sent,
    /// The client with this id, which is to get the invalidations, has no link yet.
    Awaits(i64),
}

/// Asks whether a link is alive, and its node still in its role.
pub(super) fn probe(link: &mut Link, profile: &Profile, cx: &mut Context) {
    link.send_internal(Service::Hello, profile.hello(), cx);
}

pub(super) fn judge_hello(answer: &[u8], link: &Link, profile: &Profile) -> Hello {
    match ServerError::classify(answer) {
        None if fits_role(answer, link) != Some(true) => Hello::WrongRole,
        None => Hello::Fit(
            reply::field(answer, "id")
                .and_then(reply::integer)
                .unwrap_or(0),
        ),
        Some(ServerError::NoAuth) if profile.owes_login() => Hello::Nothing,
        // A forbidden HELLO says nothing of whether a password is needed.
        Some(error) if error.is_forbidden() && !profile.resp3 => {
            // Behind a client's request, ROLE could land inside a transaction.
            let clear = *link.phase() == Phase::Handshake || link.log().is_empty();
            if clear && !profile.owes_login() {
                Hello::AskRole
            } else {
                Hello::Nothing
            }
        }
        Some(_) if link.is_ready() => Hello::Nothing,
        Some(_) => Hello::Refused,
    }
}

/// Whether the reply to HELLO or ROLE names the role that the link needs, if it names one.
pub(super) fn fits_role(answer: &[u8], link: &Link) -> Option<bool> {
    let role = reply::field(answer, "role").or_else(|| reply::elements(answer).next())?;
    Some((reply::text(role)? == b"master") == link.node().is_master)
}

/// Takes the next step of replaying a session on its own link.
pub(super) fn replay(
    client: &Client,
    link: &mut Link,
    profile: &Profile,
    mut rewriter: Rewriter<'_>,
    cx: &mut Context,
) -> Replayed {
    let (session, owed) = (client.session(), link.log().entries().len());
    let step = match link.owned().map(|owned| owned.replay()) {
        Some(Replay::Session) if session.needs_link() => {
            replay_session(client, link, profile, &mut rewriter, cx)
        }
        Some(Replay::Queue) => replay_queue(client, link, profile, &mut rewriter, cx),
        _ => Ok(Replay::Done),
    };
    match (step, link.owned_mut()) {
        (Err(Stall::Link(WaitFor::Redirect(target))), _) => return Replayed::Awaits(target),
        (Ok(next), Some(owned)) => owned.set_replay(next),
        _ => {}
    }
    if link.log().entries().len() > owed {
        Replayed::Sent
    } else {
        Replayed::Whole
    }
}

/// Ends a client's transaction and watches, on its link too, when the proxy has answered its EXEC.
pub(super) fn discard_transaction(client: &mut Client, own: Option<&mut Link>, cx: &mut Context) {
    let watched = client.session().watch() != Watch::None;
    let undo = match client.change_session(|session| session.end_transaction()) {
        Some(_) => "DISCARD",
        None if watched => "UNWATCH",
        None => return,
    };
    if let Some(link) = own.filter(|link| {
        link.owned()
            .is_some_and(|it| it.replay() != Replay::Session)
    }) {
        link.send_internal(Service::Setup, &write::request(&[undo]), cx);
    }
}

fn replay_session(
    client: &Client,
    link: &mut Link,
    profile: &Profile,
    rewriter: &mut Rewriter<'_>,
    cx: &mut Context,
) -> Result<Replay, Stall> {
    let session = client.session();
    let tracking = session
        .tracking()
        .map(|tracking| rewriter.rewrite(tracking.latest(), link, profile, cx));
    let tracking = tracking.transpose()?.flatten();
    if session.marks_link() {
        link.note_session_state();
    }
    if session.is_present() {
        link.send_setinfo(session, cx);
    }
    if let Some((watch, reads)) = session.watched().and_then(Watched::restore) {
        link.send_internal(Service::Setup, &watch, cx);
        (reads.iter()).for_each(|read| link.send_internal(Service::Compare, read, cx));
    }
    session.replay(tracking.as_deref().map(Request), |request| {
        link.send_internal(Service::Setup, request, cx)
    });
    Ok(if session.transaction().is_some() {
        Replay::Queue
    } else {
        Replay::Done
    })
}

/// The queued commands wait for MULTI's reply, because they would run at once if it were refused.
fn replay_queue(
    client: &Client,
    link: &mut Link,
    profile: &Profile,
    rewriter: &mut Rewriter<'_>,
    cx: &mut Context,
) -> Result<Replay, Stall> {
    let Some(transaction) = client.session().transaction() else {
        return Ok(Replay::Done);
    };
    let mut rewritten = Vec::new();
    for (index, request) in Request::each(transaction.queued()).enumerate() {
        rewritten.extend(
            rewriter
                .rewrite(request, link, profile, cx)?
                .map(|wire| (index, wire)),
        );
    }
    let mut rewritten = rewritten.into_iter().peekable();
    for (index, request) in Request::each(transaction.queued()).enumerate() {
        let wire = rewritten.next_if(|(at, _)| *at == index);
        link.send_internal(
            Service::Requeue,
            wire.as_ref().map_or(request.0, |(_, wire)| wire),
            cx,
        );
    }
    if transaction.is_nested() {
        link.send_internal(Service::Requeue, &write::request(&["MULTI"]), cx);
    }
    Ok(Replay::Done)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::Class;
    use crate::relay::fixture::Bench;
    use crate::resp::write::{OK, words};

    #[test]
    fn hello_confirms_the_role_or_says_why_not() {
        let mut bench = Bench::new();
        let client = bench.client(&[]);
        let key = bench.own_link(client);
        bench.pool.set_phase(key, Phase::Handshake, &mut bench.cx);
        let (link, profile) = bench.pool.with_profile(key);
        for (answer, hello) in [
            ("*4\r\n+id\r\n:7\r\n+role\r\n+master\r\n", Hello::Fit(7)),
            ("*2\r\n+role\r\n+replica\r\n", Hello::WrongRole),
            ("-ERR unknown command 'HELLO'\r\n", Hello::AskRole),
            ("-NOAUTH Authentication required.\r\n", Hello::Refused),
        ] {
            assert_eq!(judge_hello(answer.as_bytes(), link, profile), hello);
        }
    }

    #[test]
    fn a_transactions_commands_are_replayed_only_in_the_step_after_its_multi() {
        let mut bench = Bench::new();
        let (key, multi, incr) = (bench.client(&[]), words("MULTI"), words("INCR n"));
        bench.clients[key].change_session(|session| {
            session.apply(Request(&multi).command(), Request(&multi), OK);
            session
                .transaction_mut()
                .unwrap()
                .queue(Class::Write, &incr, true);
        });
        let own = bench.own_link(key);
        let both = [&*multi, &incr].concat();
        for (replayed, sent) in [
            (Replayed::Sent, &multi),
            (Replayed::Sent, &both),
            (Replayed::Whole, &both),
        ] {
            let (link, profile) = bench.pool.with_profile(own);
            let rewriter = Rewriter::new(&mut bench.ids, &bench.cursors, false);
            assert_eq!(
                replay(&bench.clients[key], link, profile, rewriter, &mut bench.cx),
                replayed
            );
            assert_eq!(link.output(), sent);
        }
    }
}
