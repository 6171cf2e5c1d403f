//! Has Redis judge every new client that sends no password.
//!
//! A link that was opened before `requirepass` was set stays logged in, so having a link proves
//! nothing. One question on a link of its own answers for every client that connected before it
//! was asked.

use crate::policy::Policy;
use crate::relay::client::Client;
use crate::relay::context::Context;
use crate::relay::errors::{DENIED, UNAUTHENTICATED_FLOOD};
use crate::relay::key::{LinkKey, ProfileKey};
use crate::relay::pool::{Loss, Pool, Service};
use crate::relay::schedule::{Stall, WaitFor};
use crate::relay::upstream::Upstream;
use crate::resp::error::{self, ServerError};
use crate::resp::reply;
use crate::session::Needs;
use crate::stats::CloseReason;

/// A client that Redis has not let in is not read past this.
pub(in crate::relay) const STRANGER_READ_AHEAD: usize = 1 << 20;
/// A handshake may have a few commands before its login. A client with this many is not logging in.
const MOST_REFUSALS: u8 = 64;
/// Succeeds only while the default user needs no password, or has this one.
const ANY_PASSWORD: &[u8] =
    b"*3\r\n$4\r\nAUTH\r\n$7\r\ndefault\r\n$34\r\nmasterline-asks-is-password-needed\r\n";

#[derive(Debug, Default)]
pub(in crate::relay) struct Admission {
    link: Option<LinkKey>,
    /// The link is not logged in, so any command shows whether a password is needed.
    locked: bool,
    tickets: u64,
    /// The last ticket that the unanswered question covers.
    asked: Option<u64>,
    /// The last ticket that `passwordless` holds for.
    judged: u64,
    passwordless: bool,
}

/// What admission knows of one client.
#[derive(Debug)]
pub(in crate::relay) struct Standing {
    /// The client is on this host.
    local: bool,
    /// Numbers the clients in the order in which they came to owe a password.
    ticket: u64,
    /// How many of its requests Redis has refused since.
    refusals: u8,
}

#[derive(Debug, PartialEq, Eq)]
pub(in crate::relay) enum Judgement {
    /// Redis asks for no password. The client has been let in or closed, so plan its job again.
    Passwordless,
    OwesPassword,
}

impl Standing {
    pub fn ticket(&self) -> u64 {
        self.ticket
    }

    /// Whether the client may come in while Redis asks for no password.
    pub fn is_trusted(&self, policy: &Policy) -> bool {
        self.local || policy.allow_passwordless_remote
    }

    pub fn note_refusal(&mut self) {
        self.refusals = self.refusals.saturating_add(1);
    }
}

impl Admission {
    pub fn enrol(&mut self, local: bool) -> Standing {
        self.tickets += 1;
        Standing {
            local,
            ticket: self.tickets,
            refusals: 0,
        }
    }

    /// Makes Redis judge a client again.
    pub fn renew(&mut self, client: &mut Client) {
        *client.standing_mut() = self.enrol(client.standing().local);
    }

    /// Finds out whether a client needs a password, and lets it in if not.
    pub fn judge(
        &mut self,
        client: &mut Client,
        urgent: bool,
        policy: &Policy,
        pool: &mut Pool,
        upstream: &Upstream,
        cx: &mut Context,
    ) -> Result<Judgement, Stall> {
        if client.standing().ticket <= self.judged {
            if !self.passwordless {
                return Ok(Judgement::OwesPassword);
            }
            Self::admit(client, policy, pool, cx);
            return Ok(Judgement::Passwordless);
        }
        if !urgent && !upstream.allows(pool.profile_of(client), Needs::default()) {
            return Err(Stall::Held(WaitFor::Master));
        }
        let key = self.open_link(client.profile(), pool, upstream, cx)?;
        let (link, profile) = pool.with_profile(key);
        // Like any AUTH, the question must be first on its link.
        if link.log().is_empty() {
            self.asked = Some(self.tickets);
            link.mark_used(cx.now);
            link.send_internal(
                Service::Admission,
                if self.locked {
                    profile.hello()
                } else {
                    ANY_PASSWORD
                },
                cx,
            );
        }
        Err(match upstream.outage().is_failing() {
            true => Stall::Held(WaitFor::Admission),
            false => Stall::Link(WaitFor::Admission),
        })
    }

    /// Redis asks for no password.
    pub fn admit(client: &mut Client, policy: &Policy, pool: &mut Pool, cx: &mut Context) {
        if !client.standing().is_trusted(policy) {
            return client.refuse(CloseReason::Denied, DENIED, cx);
        }
        let profile = pool.profiles_mut().admitted(client.profile());
        pool.move_client(client, profile);
    }

    /// Closes a client that owes a password, and piles up requests instead of giving it.
    pub fn limit_stranger(client: &mut Client, cx: &mut Context) {
        if client.inbox().len() >= STRANGER_READ_AHEAD
            && client.standing().refusals >= MOST_REFUSALS
        {
            match client.outbox().is_jammed() {
                true => client.evict(CloseReason::RequestLimit, cx),
                false => client.refuse(CloseReason::RequestLimit, UNAUTHENTICATED_FLOOD, cx),
            }
        }
    }

    pub fn link(&self) -> Option<LinkKey> {
        self.link
    }

    /// Opens the link unless there is one. Its handshake also shows that a master is back.
    pub fn open_link(
        &mut self,
        profile: ProfileKey,
        pool: &mut Pool,
        upstream: &Upstream,
        cx: &mut Context,
    ) -> Result<LinkKey, Stall> {
        let link = match self.link {
            Some(link) => link,
            None => *self
                .link
                .insert(pool.dial_for_admission(profile, upstream, cx)?),
        };
        if pool[link].is_ready() {
            Ok(link)
        } else {
            Err(upstream.stall(WaitFor::Admission))
        }
    }

    pub fn handle_hello(&mut self, answer: &[u8]) {
        self.locked = ServerError::classify(answer) == Some(ServerError::NoAuth);
    }

    pub fn handle_answer(
        &mut self,
        link: LinkKey,
        answer: &[u8],
        pool: &mut Pool,
        cx: &mut Context,
    ) {
        if error::is_transient(answer) {
            return pool.close(link, Loss::Broken, cx);
        }
        self.judged = self.asked.take().unwrap_or(self.judged);
        self.passwordless = !reply::is_error(answer);
        cx.schedule.wake_waiting(WaitFor::Admission);
        if !self.passwordless && !self.locked {
            // A new link can ask without filling the ACL log with failed logins.
            pool.close(link, Loss::Dropped, cx);
        }
    }

    pub fn handle_loss(&mut self, cx: &mut Context) {
        self.link = None;
        self.asked = None;
        cx.schedule.wake_waiting(WaitFor::Admission);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::client::Life;
    use crate::relay::fixture::Bench;
    use crate::relay::pool::Phase;

    #[test]
    fn an_answer_admits_only_the_local_clients_that_came_before_the_question() {
        let (mut bench, mut admission) = (Bench::new(), Admission::default());
        let [local, remote, later] = [(); 3].map(|()| bench.client(&[]));
        let Bench {
            clients,
            pool,
            upstream,
            cx,
            policy,
            ..
        } = &mut bench;
        for (key, is_local) in [(local, true), (remote, false)] {
            *clients[key].standing_mut() = admission.enrol(is_local);
        }
        let waits = Err(Stall::Link(WaitFor::Admission));
        for _ in ["dial", "ask"] {
            assert_eq!(
                admission.judge(&mut clients[local], false, policy, pool, upstream, cx),
                waits
            );
            pool.set_phase(admission.link().unwrap(), Phase::Ready, cx);
        }
        admission.renew(&mut clients[later]);
        admission.handle_answer(admission.link().unwrap(), b"+OK\r\n", pool, cx);
        let judged = [local, remote, later]
            .map(|key| admission.judge(&mut clients[key], false, policy, pool, upstream, cx));
        assert_eq!(
            judged,
            [
                Ok(Judgement::Passwordless),
                Ok(Judgement::Passwordless),
                waits
            ]
        );
        assert_eq!(
            [local, remote].map(|key| clients[key].life()),
            [Life::Open, Life::Closing(CloseReason::Denied)]
        );
    }
}
