//! Brings a link from connected to ready: credentials, the node's role, and its owner's session.

use super::client::Stall;
use super::entry::Kind;
use super::fate::Loss;
use super::link::{Role, State};
use super::{ClientId, Event, LinkId, Relay};
use crate::resp::request::Request;
use crate::resp::{reply, write};
use crate::session::Login;
use crate::stats::CloseReason;

impl Relay {
    pub(super) fn greet(&mut self, id: LinkId) {
        self.stats.links_opened += 1;
        self.links[id].state = State::Greeting;
        let profile = self.link_profile(id).clone();
        if let Some(auth) = profile.login.auth() {
            self.ask(id, Kind::Setup, &auth);
        }
        self.confirm_role(id);
        if let Some(select) = profile.select() {
            self.ask(id, Kind::Setup, &select);
        }
    }

    /// Keeps a link from its clients until the node has said what it is.
    pub(super) fn confirm_role(&mut self, id: LinkId) {
        self.links[id].state = State::Greeting;
        self.probe(id);
        if self.link_profile(id).login != Login::Owed {
            self.check_wait(id);
        }
    }

    /// Finds out whether a link is alive, and its node still in its role.
    pub(super) fn probe(&mut self, id: LinkId) {
        self.ask(id, Kind::Hello, self.link_profile(id).hello());
    }

    pub(super) fn on_hello(&mut self, id: LinkId, hello: &[u8]) {
        let owed = self.link_profile(id).login == Login::Owed;
        let role = self.links[id].role;
        if role == Role::Door {
            self.door.locked = reply::error_code(hello) == Some(b"NOAUTH");
        }
        match reply::error_code(hello) {
            Some(b"NOAUTH") if owed => return,
            // HELLO may be renamed, or on Redis 6.0 need a right. That says nothing of whether a
            // password is needed.
            Some(code)
                if (code == b"NOPERM" || hello.starts_with(b"-ERR unknown"))
                    && !self.link_profile(id).resp3 =>
            {
                // Behind a client's request it could land inside a transaction.
                let link = &self.links[id];
                if !owed && (link.state == State::Greeting || link.entries.is_empty()) {
                    self.ask(id, Kind::Role, &write::request(&["ROLE"]));
                }
                return;
            }
            Some(_) if self.links[id].is_ready() => return,
            Some(_) => return self.on_setup(id, hello),
            None if self.fits_role(id, hello) != Some(true) => return self.retire(id),
            None => {
                self.links[id].id = reply::field(hello, "id")
                    .and_then(reply::integer)
                    .unwrap_or(0)
            }
        }
        match role {
            Role::Own(owner) if owed => {
                self.admit(owner);
                self.links[id].profile = self.clients[owner].profile;
                if !self.links[id].is_closed() {
                    self.check_wait(id);
                }
            }
            Role::Spare if owed => self.lose_link(id, Loss::Dropped),
            Role::Shared => self.evacuate(self.links[id].profile),
            Role::Door => self.recover(),
            _ => {}
        }
    }

    /// A refusal leaves the role to discovery.
    pub(super) fn on_role(&mut self, id: LinkId, answer: &[u8]) {
        if self.fits_role(id, answer) == Some(false) {
            self.retire(id);
        }
    }

    /// Whether the reply to HELLO or ROLE names the role that the link needs, if it names one.
    pub(super) fn fits_role(&self, id: LinkId, answer: &[u8]) -> Option<bool> {
        let role = reply::field(answer, "role").or_else(|| reply::elements(answer).next())?;
        Some((reply::text(role)? == b"master") == self.link_profile(id).replica.is_none())
    }

    /// The reply to a request that sets up a link.
    pub(super) fn on_setup(&mut self, id: LinkId, reply: &[u8]) {
        let Some(code) = reply::error_code(reply) else {
            return;
        };
        let (profile, role) = (self.links[id].profile, self.links[id].role);
        if code == b"BUSY" {
            self.lose_link(id, Loss::Broken);
            return self.pass_on_busy(profile, reply);
        }
        // The rest of an error may quote an argument, and so a password.
        let shown = if reply.starts_with(b"-ERR max") {
            reply.trim_ascii()
        } else {
            code
        };
        if is_passing(reply) || !matches!(role, Role::Own(owner) if self.is_trying(owner, profile))
        {
            self.emit(Event::HandshakeRefused(
                String::from_utf8_lossy(shown).into_owned(),
            ));
        }
        if is_passing(reply) {
            return self.lose_link(id, Loss::Broken);
        }
        match role {
            Role::Own(owner) if self.is_trying(owner, profile) => {
                self.lose_link(id, Loss::Dropped);
                return self.answer_head(owner, |_, _| reply);
            }
            Role::Own(owner)
                if self.clients[owner].pioneering.is_some()
                    && !self.clients[owner].login_refused =>
            {
                self.clients[owner].login_refused = true;
            }
            Role::Own(owner) => self.close(owner, CloseReason::ReplayRefused),
            Role::Shared => {
                self.give_up_scripts(profile);
                for client in
                    self.clients_where(|c| c.waiting && c.profile == profile && c.own.is_none())
                {
                    self.close(client, CloseReason::ReplayRefused);
                }
            }
            Role::Door => return self.lose_link(id, Loss::Broken),
            _ => {}
        }
        self.lose_link(id, Loss::Dropped);
    }

    /// Called when a greeting link owes no reply, and when a spare link gets an owner.
    pub(super) fn finish_greeting(&mut self, id: LinkId) {
        let role = self.links[id].role;
        if self.links[id].state == State::Greeting && self.link_profile(id).replica.is_none() {
            if self.outage.unreachable {
                self.wake_waiting();
            }
            self.outage.reached();
            self.recover();
        }
        if let Role::Own(owner) = role
            && self.restore(owner, id) != Ok(false)
        {
            self.links[id].state = State::Greeting;
            return;
        }
        self.links[id].state = State::Ready;
        match role {
            Role::Own(owner) => {
                self.bind(owner);
                self.wake(owner);
                self.note_restored(owner);
            }
            Role::Spare => self.profiles[self.links[id].profile].spare.push(id),
            Role::Shared | Role::Door | Role::Probe => self.wake_waiting(),
        }
    }

    /// Shows the owner's library on its link, in place of any other client's.
    pub(super) fn label(&mut self, owner: ClientId, id: LinkId) {
        let (session, link) = (self.clients[owner].session(), &mut self.links[id]);
        if !std::mem::replace(&mut link.labelled, true)
            && (link.has_library || session.has_library())
        {
            link.has_library = true;
            for request in session.library_requests().collect::<Vec<_>>() {
                self.ask(id, Kind::Ignored, &request);
            }
        }
    }

    /// Replays a session on its new link. Returns whether there was anything to replay, or an
    /// error while the client that it redirects invalidations to has no link yet.
    fn restore(&mut self, owner: ClientId, id: LinkId) -> Result<bool, Stall> {
        if self.links[id].restored {
            return if self.links[id].queue_due {
                self.requeue(owner, id)
            } else {
                Ok(false)
            };
        }
        let session = self.clients[owner].session();
        if !session.needs_link() {
            self.links[id].restored = true;
            return Ok(false);
        }
        let (requests, present) = (session.replay(), session.is_present());
        self.links[id].queue_due = session.transaction.is_some();
        self.links[id].marked |= session.marks_link();
        if self.redirecting.contains(&owner) {
            // Two clients may redirect to each other.
            self.bind(owner);
        }
        let requests = self.translate_all(owner, id, requests)?;
        self.links[id].restored = true;
        if present {
            self.label(owner, id);
        }
        for request in &requests {
            self.ask(id, Kind::Setup, request);
        }
        Ok(!requests.is_empty())
    }

    /// Queues a transaction's commands again. They wait for MULTI's reply, because they would run
    /// at once if it were refused. Returns whether there were any.
    fn requeue(&mut self, owner: ClientId, id: LinkId) -> Result<bool, Stall> {
        let Some(transaction) = &self.clients[owner].session().transaction else {
            return Ok(false);
        };
        let mut queued = transaction.queued.clone();
        if transaction.nested {
            write::request_into(&mut queued, &["MULTI"]);
        }
        let requests = self.translate_all(
            owner,
            id,
            Request::each(&queued)
                .map(|queued| queued.0.to_vec())
                .collect(),
        )?;
        self.links[id].queue_due = false;
        for request in &requests {
            self.ask(id, Kind::Requeue, request);
        }
        Ok(!requests.is_empty())
    }

    fn translate_all(
        &mut self,
        owner: ClientId,
        id: LinkId,
        mut requests: Vec<Vec<u8>>,
    ) -> Result<Vec<Vec<u8>>, Stall> {
        for request in &mut requests {
            if let Some(translated) = self.translate(owner, id, Request(request))? {
                *request = translated;
            }
        }
        Ok(requests)
    }

    /// A script keeps the server busy. Clients that wait for a link are told so, as Redis would.
    fn pass_on_busy(&mut self, profile: super::profiles::ProfileId, error: &[u8]) {
        self.evacuate(profile);
        self.outage.busy = Some(error.to_vec());
        for client in self.clients_where(|c| c.profile == profile && (c.waiting || c.woken)) {
            self.dispatch(client);
        }
        self.outage.busy = None;
    }
}

/// Whether an error is about the node's condition, and may be gone at the next try.
pub(super) fn is_passing(error: &[u8]) -> bool {
    const CODES: [&[u8]; 8] = [
        b"LOADING",
        b"READONLY",
        b"MASTERDOWN",
        b"REDIRECT",
        b"NOREPLICAS",
        b"BUSY",
        b"DENIED",
        b"TRYAGAIN",
    ];
    error.starts_with(b"-ERR max number of clients")
        || reply::error_code(error).is_some_and(|code| CODES.contains(&code))
}
