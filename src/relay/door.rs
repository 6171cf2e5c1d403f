//! Has Redis judge every new client that sends no password.
//!
//! A link that was opened before `requirepass` was set stays logged in, so having a link proves
//! nothing. One question on a link of its own answers for every client that connected before it
//! was asked.

use super::client::Stall;
use super::entry::Kind;
use super::fate::Loss;
use super::job::Job;
use super::link::Role;
use super::{ClientId, LinkId, Relay};
use crate::command::Class;
use crate::resp::reply;
use crate::resp::request::{Bounds, Finder, Found, Request};
use crate::session::{Login, Needs};
use crate::stats::CloseReason;

/// Succeeds only while the default user needs no password, or has this one.
const ANY_PASSWORD: &[u8] =
    b"*3\r\n$4\r\nAUTH\r\n$7\r\ndefault\r\n$34\r\nmasterline-asks-is-password-needed\r\n";
const DENIED: &[u8] = b"-DENIED Redis asks for no password, so Masterline serves only clients on \
    its own host. Set a password on Redis, or allow_passwordless_remote on the route\r\n";

#[derive(Debug, Default)]
pub(super) struct Door {
    pub link: Option<LinkId>,
    /// The link is not logged in, so any command shows whether a password is needed.
    pub locked: bool,
    /// The last serial that the unanswered question covers.
    asked: Option<u64>,
    /// The last serial that `open` holds for.
    judged: u64,
    open: bool,
}

impl Door {
    pub fn lose_link(&mut self) {
        (self.link, self.asked) = (None, None);
    }
}

impl Relay {
    /// Lets a new client in if Redis would. Returns whether that changed the client, so that its
    /// job must be planned again.
    pub(super) fn screen(&mut self, id: ClientId, job: &Job) -> Result<bool, Stall> {
        if !self.owes_login(id) {
            return Ok(false);
        }
        let request = Request(&self.clients[id].inbox[..job.length]);
        let logs_in = matches!(job.class(), Class::Auth | Class::Hello)
            && (self.profile(id).after(job.class(), request)).is_some_and(|change| change.logs_in);
        if logs_in && self.may_enter_freely(id) {
            return Ok(false);
        }
        self.judge(id, job.urgent)
    }

    /// The same, for a request that is past the limits of a client that owes a password.
    pub(super) fn screen_for_size(&mut self, id: ClientId) -> Result<bool, Stall> {
        let stall = match self.judge(id, false) {
            Err(stall) => stall,
            judged => return judged,
        };
        // With nobody to ask, take the request in far enough to hold it like any other.
        let client = &mut self.clients[id];
        let bounds = Bounds::new(self.policy.limits.request, true);
        match Finder::default().find(&client.inbox, &bounds) {
            Ok(Found::Request(length)) => {
                let job = self.plan(id, length);
                self.hold(id, &job, stall).map(|()| true)
            }
            _ => self.hold_unfinished(id, stall).map(|()| true),
        }
    }

    /// Redis asks for no password.
    pub(super) fn admit(&mut self, id: ClientId) {
        if !self.may_enter_freely(id) {
            return self.refuse(id, CloseReason::Denied, DENIED);
        }
        let profile = match self.clients[id].profile {
            0 => self.profiles.anonymous,
            owed => self
                .profiles
                .with(owed, |profile| profile.login = Login::Anonymous),
        };
        self.set_profile(id, profile);
    }

    pub(super) fn on_screen(&mut self, id: LinkId, answer: &[u8]) {
        if super::greet::is_passing(answer) {
            return self.lose_link(id, Loss::Broken);
        }
        self.door.judged = self.door.asked.take().unwrap_or(self.door.judged);
        self.door.open = !reply::is_error(answer);
        self.wake_waiting();
        if !self.door.open && !self.door.locked {
            // A new link can ask without filling the ACL log with failed logins.
            self.lose_link(id, Loss::Dropped);
        }
    }

    /// Opens the door's link unless there is one. Its handshake also shows that a master is back.
    pub(super) fn door_link(&mut self, id: Option<ClientId>) -> Result<LinkId, Stall> {
        let link = match self.door.link {
            Some(link) => link,
            None => self.dial(id.map_or(0, |id| self.clients[id].profile), Role::Door)?,
        };
        self.door.link = Some(link);
        if self.links[link].is_ready() {
            Ok(link)
        } else {
            Err(self.dialling())
        }
    }

    fn judge(&mut self, id: ClientId, urgent: bool) -> Result<bool, Stall> {
        if self.clients[id].serial <= self.door.judged {
            if self.door.open {
                self.admit(id);
            }
            return Ok(self.door.open);
        }
        if !urgent && !self.gate_allows(id, Needs::default()) {
            return Err(Stall::Held);
        }
        let link = self.door_link(Some(id))?;
        // Like any AUTH, the question must be first on its link.
        if self.links[link].entries.is_empty() {
            self.door.asked = Some(self.serial);
            self.links[link].used_at = self.now;
            let question = if self.door.locked {
                self.link_profile(link).hello()
            } else {
                ANY_PASSWORD
            };
            self.ask(link, Kind::Screen, question);
        }
        Err(if self.outage.failing {
            Stall::Held
        } else {
            Stall::Link
        })
    }

    fn may_enter_freely(&self, id: ClientId) -> bool {
        self.clients[id].local || self.policy.allow_passwordless_remote
    }

    /// Bounds the wait of a request that cannot be read whole before its client is let in.
    fn hold_unfinished(&mut self, id: ClientId, stall: Stall) -> Result<(), Stall> {
        let due = *self.clients[id].held_since.get_or_insert(self.now) + self.topology.hold_timeout;
        if self.now < due {
            self.set_alarm(due);
            return Err(stall);
        }
        self.refuse(id, CloseReason::StateLost, super::hold::LOADING);
        Ok(())
    }
}
