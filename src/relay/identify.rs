//! AUTH, HELLO, SELECT and RESET: the requests that move a client to another profile.
//!
//! Redis judges each one. Where a link of the wanted profile exists it runs there, since neither
//! success nor failure changes that link. Otherwise it runs on a private link, which becomes the
//! first of the new profile.
//!
//! A login must be first on its link: Redis 7.2 and later do not answer a failed one that has
//! unsent replies before it, and every later reply would go to the wrong client.

use super::client::Stall;
use super::fate::Loss;
use super::job::Job;
use super::link::{STALLED, State};
use super::profiles::ProfileId;
use super::{ClientId, LinkId, Relay};
use crate::command::Class;
use crate::resp::request::Request;
use crate::resp::{reply, write};
use crate::session::{Login, Profile};

/// Logins wait their turn once a profile has this many spare links.
const LOGIN_LINKS: usize = 4;

impl Relay {
    pub(super) fn link_to_identify(&mut self, id: ClientId, job: &Job) -> Result<LinkId, Stall> {
        let client = &self.clients[id];
        let mut current = client.profile;
        let change = self
            .profile(id)
            .after(job.class(), Request(&client.inbox[..job.length]));
        let logs_in = change.as_ref().is_none_or(|change| change.logs_in);
        let shareable = change.filter(|to| to.atomic && to.profile.login != Login::Owed);
        if let Some(change) = shareable.filter(|_| !client.session().needs_link()) {
            let wanted = self.profiles.intern(change.profile);
            if wanted == current && !logs_in {
                return self.shared_link(wanted);
            }
            if let Some(link) = if logs_in {
                self.empty_link(wanted)
            } else {
                self.ready_link(wanted)
            } {
                return Ok(link);
            }
            // A crowd of new clients takes turns on a few links, instead of opening one each.
            let group = &mut self.profiles[wanted];
            let working = group
                .spare
                .iter()
                .filter(|&&link| !self.links[link].is_stalled(self.now));
            let enough = logs_in && group.pioneer != Some(id) && working.count() >= LOGIN_LINKS;
            if enough || *group.pioneer.get_or_insert(id) != id {
                if !std::mem::replace(&mut self.clients[id].logging_in, true) {
                    group.logins.push_back(id);
                }
                self.set_alarm(self.now + STALLED);
                return Err(self.dialling());
            }
            self.clients[id].pioneering = Some(wanted);
            if logs_in && self.clients[id].login_refused {
                // Its present password is the one that it is replacing.
                current = wanted;
            }
        }
        let own = self.own_link(id, current)?;
        if logs_in && !self.links[own].entries.is_empty() {
            Err(Stall::Reply)
        } else {
            Ok(own)
        }
    }

    /// A link of this profile owes nothing, so the next client may log in on it.
    #[inline]
    pub(super) fn next_login(&mut self, profile: ProfileId) {
        while let Some(id) = self.profiles[profile].logins.pop_front() {
            let Some(client) = self.clients.get_mut(id) else {
                continue;
            };
            if std::mem::take(&mut client.logging_in)
                && matches!(client.stall, Stall::Link | Stall::Held)
            {
                return self.wake(id);
            }
        }
    }

    fn empty_link(&self, profile: ProfileId) -> Option<LinkId> {
        let group = &self.profiles[profile];
        let mut links = group.shared.iter().chain(group.spare.iter().rev()).copied();
        links.find(|&link| self.links[link].is_ready() && self.links[link].entries.is_empty())
    }

    pub(super) fn end_pioneering(&mut self, id: ClientId) {
        self.clients[id].login_refused = false;
        let Some(profile) = self.clients[id].pioneering.take() else {
            return;
        };
        if let Some(group) = self.profiles.get_mut(profile) {
            group.pioneer.take_if(|pioneer| *pioneer == id);
        }
        self.wake_waiting();
    }

    /// Whether a link was opened with the credentials that the client is about to send.
    pub(super) fn is_trying(&self, id: ClientId, profile: ProfileId) -> bool {
        self.clients[id].pioneering == Some(profile) && self.clients[id].solo.is_none()
    }

    /// Applies an AUTH, HELLO or SELECT. Returns what to send in place of the reply.
    pub(super) fn identified(
        &mut self,
        id: ClientId,
        link: LinkId,
        request: Request<'_>,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let class = request.command().class();
        let change = self.profile(id).after(class, request);
        let own = self.clients[id].own == Some(link);
        let accepted = !reply::is_error(answer);
        let partial = request.count() > 2 && change.as_ref().is_none_or(|change| !change.atomic);
        if own && !accepted && class == Class::Hello && partial {
            self.links[link].marked = true;
            self.retire_quietly(link);
        }
        let change = change.filter(|_| accepted)?;
        let (owed, logs_in) = (self.owes_login(id), change.logs_in);
        if logs_in {
            self.note_login(&change.profile.login);
        }
        let profile = self.profiles.intern(change.profile);
        self.set_profile(id, profile);
        if let Some(name) = change.name {
            let set_name = write::request(&[b"CLIENT".as_slice(), b"SETNAME", name]);
            self.clients[id].session_mut().set(Request(&set_name));
        }
        if own {
            self.links[link].profile = profile;
            self.links[link].cannot_wait &= !logs_in;
            if owed || (logs_in && self.guard.armed_at.is_some()) {
                self.confirm_role(link);
            }
        }
        let server_id = reply::field(answer, "id").filter(|_| class == Class::Hello)?;
        Some(reply::replace(
            answer,
            server_id,
            &write::integer(self.id_of(id)),
        ))
    }

    /// Applies a RESET, after which Redis must judge the client again.
    pub(super) fn was_reset(&mut self, id: ClientId, link: LinkId) {
        let replica = self.profile(id).replica.clone();
        let profile = self.profiles.intern(Profile {
            replica,
            ..Profile::default()
        });
        self.set_profile(id, profile);
        self.clients[id].serial = self.next_serial();
        self.clients[id].session_mut().reset();
        self.redirecting.remove(&id);
        self.links[link].profile = profile;
        match self.links[link].marked {
            true => self.retire_quietly(link),
            false => self.confirm_role(link),
        }
    }

    /// Closes a private link as soon as it owes nothing; its owner's session moves to another.
    pub(super) fn retire_quietly(&mut self, link: LinkId) {
        if self.links[link].entries.is_empty() {
            self.lose_link(link, Loss::Dropped);
        } else {
            self.unlist(link);
            self.links[link].state = State::Retiring;
        }
    }
}
