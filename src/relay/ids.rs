//! Translates client ids in requests and replies, and carries out what one client asks for another.

use std::time::Duration;

use super::client::Stall;
use super::directory::{Letter, NOBODY, Whereabouts};
use super::fate::Loss;
use super::link::State;
use super::{ClientId, Event, LinkId, Relay};
use crate::command::{Class, Command};
use crate::resp::request::Request;
use crate::resp::{integer, is_word, reply, write};
use crate::stats::CloseReason;

/// How long after a CLIENT KILL's reply the links that it closed may still be noticed.
const KILL_GRACE: Duration = Duration::from_millis(100);

impl Relay {
    /// Carries out what clients of any worker have asked for this worker's.
    pub fn handle_mail(&mut self) {
        let mine = |(to, _): &mut (i64, Letter)| self.by_id.contains_key(to);
        let mail: Vec<_> = self.common.directory().mail.extract_if(.., mine).collect();
        for (to, letter) in mail {
            let Some(&id) = self.by_id.get(&to) else {
                continue;
            };
            match letter {
                Letter::Pin => self.pin(id),
                Letter::Flush => self.flush_cache(id),
                Letter::Kill => self.close(id, CloseReason::Killed),
            }
            self.wake(id);
        }
        for id in self.redirecting.clone() {
            self.follow_redirect(id);
        }
        self.wake_waiting();
    }

    pub(super) fn id_of(&mut self, id: ClientId) -> i64 {
        if self.clients[id].id == 0 {
            self.clients[id].id = self.common.directory().enrol();
            self.by_id.insert(self.clients[id].id, id);
            self.bind(id);
        }
        self.clients[id].id
    }

    /// Publishes which connection on the server is this client's.
    pub(super) fn bind(&mut self, id: ClientId) {
        if let Some(own) = self.clients[id].own {
            self.locate(id, Some((self.node_tag(own), self.links[own].id)));
        }
    }

    /// Returns whether another client may be about to act on the link that this one had.
    pub(super) fn unbind(&mut self, id: ClientId) -> bool {
        self.locate(id, None)
    }

    pub(super) fn strike_off(&mut self, id: ClientId) {
        self.redirecting.remove(&id);
        self.note_restored(id);
        if self.by_id.remove(&self.clients[id].id).is_some() {
            self.unbind(id);
            self.common.directory().strike_off(self.clients[id].id);
        }
    }

    /// A request as the link's node must get it, if that differs from the client's.
    pub(super) fn translate(
        &mut self,
        id: ClientId,
        link: LinkId,
        request: Request<'_>,
    ) -> Result<Option<Vec<u8>>, Stall> {
        let class = request.command().class();
        if let Class::Scan { .. } = class {
            return Ok(self.untag_cursor(link, request));
        }
        if self.must_run_read_only(id, class) {
            return Ok(Some(
                request.rewrite(|at, name| (at == 0).then(|| [name, b"_RO"].concat())),
            ));
        }
        if !matches!(
            class,
            Class::Tracking | Class::Describe | Class::Kill | Class::Unblock
        ) || self.owes_login(id)
        {
            return Ok(None);
        }
        let by_letter = class == Class::Kill && self.victim(request).is_some();
        let redirect = redirect_of(request).filter(|_| class == Class::Tracking);
        let (node, mut unlinked) = (self.node_tag(link), false);
        let mut directory = self.common.directory();
        let letters = directory.mail.len();
        if class == Class::Kill && !by_letter {
            directory.killing_until = Some(self.now + 10 * KILL_GRACE);
        }
        let translated = request.rewrite(|at, argument| {
            let named = integer(argument)?;
            if class == Class::Tracking && redirect != Some((at, named)) {
                return None;
            }
            let found = if by_letter {
                Whereabouts::Gone
            } else {
                directory.seek(named, node)
            };
            unlinked |= found == Whereabouts::Unlinked;
            let server_id = if let Whereabouts::At(server_id) = found {
                server_id
            } else {
                NOBODY
            };
            if redirect.is_some() {
                self.links[link].redirect = (server_id != NOBODY).then_some(server_id);
            }
            Some(server_id.to_string().into_bytes())
        });
        let has_mail = directory.mail.len() > letters;
        drop(directory);
        if has_mail {
            self.emit(Event::Mail);
        }
        if unlinked && redirect.is_some() {
            Err(Stall::Link)
        } else {
            Ok(Some(translated))
        }
    }

    /// Rewrites the reply to a command that describes connections.
    pub(super) fn describe(
        &mut self,
        id: ClientId,
        link: LinkId,
        command: Command,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let own_id = self.id_of(id);
        let redirect = self.clients[id]
            .session()
            .tracking
            .as_ref()
            .and_then(|tracking| tracking.redirect);
        match command.name() {
            "client|id" => return Some(write::integer(own_id)),
            "client|getredir" => return redirect.map(write::integer),
            "client|trackinginfo" => {
                return Some(reply::replace(
                    answer,
                    reply::field(answer, "redirect")?,
                    &write::integer(redirect?),
                ));
            }
            _ => {}
        }
        let name = self.common.directory().namer(self.node_tag(link));
        let mut text = Vec::with_capacity(answer.len() + answer.len() / 8);
        for field in reply::text(answer)?.split_inclusive(|byte| b" \n".contains(byte)) {
            let keys = [b"id=".as_slice(), b"txt:id=", b"redir="];
            let key = keys
                .into_iter()
                .find(|key| field.starts_with(key))
                .unwrap_or(field);
            let value = field[key.len()..].trim_ascii_end();
            match integer(value) {
                Some(server_id) => text.extend(reply::replace(
                    field,
                    value,
                    name(server_id).to_string().as_bytes(),
                )),
                None => text.extend_from_slice(field),
            }
        }
        Some(write::string(answer[0], &text))
    }

    /// Applies a CLIENT KILL that Redis has judged.
    pub(super) fn killed(
        &mut self,
        id: ClientId,
        request: Request<'_>,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let Some((victim, skip_me)) = self.victim(request) else {
            self.common.directory().killing_until = Some(self.now + KILL_GRACE);
            return None;
        };
        reply::integer(answer)?;
        let spared = skip_me && victim == self.clients[id].id;
        let killed = !spared && self.common.directory().post(victim, Letter::Kill);
        self.emit(Event::Mail);
        Some(write::integer(u8::from(killed)))
    }

    pub(super) fn is_killing(&self) -> bool {
        self.common
            .directory()
            .killing_until
            .is_some_and(|until| self.now <= until)
    }

    /// Applies a CLIENT TRACKING that Redis accepted.
    pub(super) fn tracked(&mut self, id: ClientId, request: Request<'_>) {
        let redirect = redirect_of(request).map(|(_, target)| target);
        // An id that came straight from a server means nothing on the next.
        let portable = redirect.is_none_or(|target| self.common.directory().gave(target));
        let session = self.clients[id].session_mut();
        if let Some(tracking) = &mut session.tracking {
            // Only the last request's REDIRECT counts, and an earlier target may have gone.
            for earlier in &mut tracking.requests {
                *earlier = without_redirect(Request(earlier));
            }
            tracking.requests.dedup();
        }
        session.set_tracking(request, redirect);
        session.fragile |= !portable;
        match session.tracking.is_some() && redirect.is_some() {
            true => self.redirecting.insert(id),
            false => self.redirecting.remove(&id),
        };
    }

    /// The server has forgotten what this client cached, so the client must too.
    pub(super) fn invalidate(&mut self, id: ClientId) {
        match self.clients[id]
            .session()
            .tracking
            .as_ref()
            .map(|tracking| tracking.redirect)
        {
            Some(Some(target)) => {
                self.common.directory().post(target, Letter::Flush);
                self.emit(Event::Mail);
            }
            Some(None) if self.profile(id).resp3 => self.flush_cache(id),
            _ => {}
        }
    }

    /// Sends the invalidation of everything, as soon as it can go between two frames.
    pub(super) fn flush_cache(&mut self, id: ClientId) {
        self.clients[id].owes_flush =
            self.is_mid_frame(id) || self.clients[id].retraction.is_some();
        if self.clients[id].owes_flush {
            self.watch(id);
        } else if self.profile(id).resp3 {
            self.tell(id, b">2\r\n$10\r\ninvalidate\r\n_\r\n");
        } else if self.clients[id].session().is_subscribed() {
            self.tell(
                id,
                b"*3\r\n$7\r\nmessage\r\n$20\r\n__redis__:invalidate\r\n$-1\r\n",
            );
        }
    }

    /// Tells a link's node from the masters before it.
    fn node_tag(&self, link: LinkId) -> u8 {
        match self.link_profile(link).replica {
            Some(_) => self.fingerprint(link) as u8,
            None => self.generation_number() as u8,
        }
    }

    fn locate(&mut self, id: ClientId, link: Option<(u8, i64)>) -> bool {
        let id = self.clients[id].id;
        let sought = id != 0 && self.common.directory().locate(id, link);
        if sought {
            self.emit(Event::Mail);
        }
        sought
    }

    /// Moves a tracking client to a new link if the target of its invalidations has moved.
    fn follow_redirect(&mut self, id: ClientId) {
        let client = &self.clients[id];
        let target = client
            .session()
            .tracking
            .as_ref()
            .and_then(|tracking| tracking.redirect);
        let (Some(own), Some(target)) = (client.own, target) else {
            return;
        };
        let link = &self.links[own];
        if !link.restored || link.queue_due {
            if link.state == State::Greeting && link.entries.is_empty() {
                self.finish_greeting(own);
            }
            return;
        }
        let found = self.common.directory().seek(target, self.node_tag(own));
        let changing = client.solo.is_some() && client.patience.is_none();
        if found != Whereabouts::Gone
            && link.redirect.map(Whereabouts::At) != Some(found)
            && !changing
        {
            self.lose_link(own, Loss::Dropped);
        }
    }

    /// The client of this proxy that a CLIENT KILL names by its id alone, and SKIPME.
    fn victim(&self, request: Request<'_>) -> Option<(i64, bool)> {
        let (mut victim, mut skip_me) = (None, true);
        let mut arguments = request.arguments().skip(2);
        while let Some(filter) = arguments.next() {
            match arguments.next()? {
                value if is_word(filter, "id") => victim = integer(value),
                value if is_word(filter, "skipme") => skip_me = is_word(value, "yes"),
                _ => return None,
            }
        }
        Some((
            victim.filter(|&victim| self.common.directory().is_client(victim))?,
            skip_me,
        ))
    }
}

/// Which argument of a CLIENT TRACKING is the id after REDIRECT, and that id.
fn redirect_of(request: Request<'_>) -> Option<(usize, i64)> {
    let mut arguments = request.arguments().enumerate().skip(3);
    loop {
        let (_, option) = arguments.next()?;
        if is_word(option, "prefix") {
            arguments.next();
        } else if is_word(option, "redirect") {
            return arguments
                .next()
                .and_then(|(at, id)| Some((at, integer(id)?)));
        }
    }
}

fn without_redirect(request: Request<'_>) -> Vec<u8> {
    let mut arguments: Vec<_> = request.arguments().collect();
    if let Some((at, _)) = redirect_of(request) {
        arguments.drain(at - 1..=at);
    }
    write::request(&arguments)
}
