//! Requests that run with nothing before or behind them, because they block, change the session,
//! or are rewritten on the way.

use super::client::Stall;
use super::entry::{Entry, Kind};
use super::job::Job;
use super::{ClientId, LinkId, Relay};
use crate::command::{Class, Command};
use crate::resp::request::Request;
use crate::resp::{is_word, reply, write};
use crate::session::{Replies, Watch, patience};
use crate::stats::CloseReason;

impl Relay {
    pub(super) fn send_solo(&mut self, id: ClientId, job: &Job) -> Result<(), Stall> {
        let class = if job.queued { Class::Read } else { job.class() };
        let stranger = self.owes_login(id);
        let redirects = job.class() == Class::Tracking && self.policy.read_only;
        if (job.class() == Class::Describe || redirects) && !stranger {
            self.pin(id);
        }
        let link = match class {
            Class::Auth | Class::Hello | Class::Select => self.link_to_identify(id, job)?,
            Class::Wait if !stranger => return self.send_wait(id, job),
            _ => self.link_for(id, job)?,
        };
        if self.refuse_unguarded(id, link, job)? {
            return Ok(());
        }
        let client = &mut self.clients[id];
        // Inside MULTI nothing can be sent ahead of a WAIT to make it cover writes on another link.
        client.unvouched |= job.class() == Class::Wait
            && (client.scattered || ![0, self.links[link].serial].contains(&client.wrote_on));
        let transaction = client.session().transaction.as_ref();
        match class {
            Class::Tunnel if !stranger => return self.open_tunnel(id, link),
            Class::Exec if transaction.is_some_and(|open| open.tunnel) => {
                return self.open_tunnel(id, link);
            }
            Class::Describe | Class::Setting | Class::Subscribe(_) if !stranger => {
                self.label(id, link)
            }
            _ => {}
        }
        let inbox = std::mem::take(&mut self.clients[id].inbox);
        let wire = self.prepare(id, link, class, Request(&inbox[..job.length]));
        self.clients[id].inbox = inbox;
        self.launch(id, link, job, wire?);
        Ok(())
    }

    /// Puts a solo request on a link, as `wire` if that is given.
    pub(super) fn launch(&mut self, id: ClientId, link: LinkId, job: &Job, wire: Option<Vec<u8>>) {
        if !self.owes_login(id) {
            self.note(id, job);
        }
        let client = &mut self.clients[id];
        let bytes = wire.as_deref().unwrap_or(&client.inbox[..job.length]);
        self.links[link].log.append(bytes, &mut self.pool);
        self.links[link].visitors += u32::from(job.class() == Class::Wait);
        let entry = job.entry(id, bytes.len());
        if client.own == Some(link) {
            self.links[link].cancel_wait();
        }
        client.solo = Some(job.length);
        self.enter(link, entry);
        if job.needs.writes && !job.urgent {
            self.note_write(id, link);
            // Nothing goes behind a blocked command: some servers lose track of their input there.
            self.links[link].unsealed &= self.clients[id].patience.is_none();
        }
    }

    /// Answers an unsent job without the server.
    pub(super) fn answer(&mut self, id: ClientId, job: &Job, reply: &[u8]) {
        if !job.muted {
            self.tell(id, reply);
        }
        let entry = job.entry(id, job.length);
        super::deliver::tally(&mut self.stats, &entry, reply);
        self.count_preface(job);
        self.spend_flags(id, job.command);
        self.finish(id, job.length, job.preface + 1);
    }

    /// The same, for the request at the head of the inbox.
    pub(super) fn answer_head<'a>(
        &mut self,
        id: ClientId,
        reply: impl FnOnce(&Self, &Job) -> &'a [u8],
    ) {
        let head = Request::each(&self.clients[id].inbox).next();
        if let Some(length) = head.map(|request| request.0.len()) {
            let job = self.plan(id, length);
            self.answer(id, &job, reply(self, &job));
        }
    }

    /// Ends the request at the head of the inbox.
    pub(super) fn finish(&mut self, id: ClientId, length: usize, requests: u32) {
        let client = &mut self.clients[id];
        if client.closed {
            return;
        }
        client.inbox.consume(length);
        (client.solo, client.patience) = (None, None);
        client.answered();
        self.took(id, length, requests);
        self.release_link(id);
        self.end_pioneering(id);
        self.wake(id);
    }

    /// Ends the flags that last for one request.
    pub(super) fn spend_flags(&mut self, id: ClientId, command: Command) {
        let Some(session) = &mut self.clients[id].session else {
            return;
        };
        if session.replies == Replies::SkipNext {
            session.replies = Replies::On;
        }
        let lasts = session.transaction.is_some() || command.class() == Class::Multi;
        if !lasts && command.family().name() != "client" {
            session.caching = None;
        }
    }

    /// Ends the client's transaction and watches, when the proxy has answered its EXEC.
    pub(super) fn discard_transaction(&mut self, id: ClientId) {
        let client = &mut self.clients[id];
        let Some(session) = &mut client.session else {
            return;
        };
        let watched = session.watch != Watch::None;
        let undo = match session.end_transaction() {
            Some(_) => "DISCARD",
            None if watched => "UNWATCH",
            None => return,
        };
        if let Some(own) = client.own.filter(|&own| self.links[own].restored) {
            self.ask(own, Kind::Setup, &write::request(&[undo]));
        }
    }

    /// Forwards a request of a client whose replies are no longer counted.
    pub(super) fn send_through(
        &mut self,
        id: ClientId,
        link: LinkId,
        job: &Job,
    ) -> Result<(), Stall> {
        let mut job = *job;
        job.needs.writes |= job.class() == Class::Exec;
        if job.needs.writes && (self.topology.guard.is_some() || self.policy.read_only) {
            self.close(id, CloseReason::StateLost);
            return Ok(());
        }
        self.pass_gate(id, &job)?;
        if self.links[link].log.len() >= super::route::BULK {
            return Err(Stall::Reply);
        }
        self.stats.requests[job.command.index()] += 1;
        self.links[link]
            .log
            .take_from(&mut self.clients[id].inbox, job.length, &mut self.pool);
        self.took(id, job.length, 1);
        self.touch_link(link);
        Ok(())
    }

    /// A confirmation of the solo SUBSCRIBE or UNSUBSCRIBE. Returns whether it was the last.
    pub(super) fn on_confirmation(
        &mut self,
        id: ClientId,
        link: LinkId,
        entry: &Entry,
        frame: &[u8],
    ) -> bool {
        let name = reply::elements(frame).nth(1).and_then(reply::text);
        let session = self.clients[id].session_mut();
        match (entry.command.class(), name) {
            (Class::Subscribe(kind), Some(name)) => {
                session.channels_mut(kind).insert(name.to_vec());
            }
            (Class::Unsubscribe(kind), Some(name)) => {
                session.channels_mut(kind).remove(name);
            }
            _ => {}
        }
        let (had, owed) = &mut self.links[link].confirmations;
        *had += 1;
        had >= owed
    }

    /// The last id of a stream that the solo XREAD reads from `$`.
    pub(super) fn on_anchor(&mut self, id: ClientId, link: LinkId, newest: &[u8]) {
        let index = self.links[link].confirmations.0;
        self.links[link].confirmations.0 += 1;
        let anchors = self.clients[id]
            .patience
            .as_mut()
            .map(|patience| &mut patience.anchors);
        if let Some((_, anchor)) = anchors.and_then(|anchors| anchors.get_mut(index))
            && !reply::is_error(newest)
        {
            let entry_id = reply::elements(newest).flat_map(reply::elements).next();
            *anchor = entry_id.and_then(reply::text).unwrap_or(b"0-0").to_vec();
        }
    }

    /// Sends what must come before a request. Returns its form on the wire, if that differs.
    fn prepare(
        &mut self,
        id: ClientId,
        link: LinkId,
        class: Class,
        request: Request<'_>,
    ) -> Result<Option<Vec<u8>>, Stall> {
        let client = &mut self.clients[id];
        if let Some(patience) = &client.patience {
            let wire = patience.reissue(request, self.now, None);
            let anchored = patience.anchors.first().is_some_and(|(_, id)| id != b"$");
            if class == (Class::StreamRead { group: false }) && !anchored {
                self.anchor(id, link, request);
            }
            return Ok(wire);
        }
        let names = request.count() - 1;
        let owed = match class {
            Class::Unsubscribe(kind) if names == 0 => client.session().channels(kind).len(),
            _ => names,
        };
        self.links[link].confirmations = (0, owed);
        let is_mode = |mode: &[u8]| ["off", "skip"].iter().any(|word| is_word(mode, word));
        Ok(match class {
            // Redis judges the client's right to the command; the proxy does the muting.
            Class::Reply if names == 2 && request.argument(2).is_some_and(is_mode) => {
                Some(write::request(&["CLIENT", "REPLY", "ON"]))
            }
            // Redis would not answer a second MONITOR.
            Class::Monitor if names == 0 && client.session().monitor => {
                Some(self.profile(id).hello().to_vec())
            }
            _ => self.translate(id, link, request)?,
        })
    }

    /// Asks where each stream ends, so that a reissue of the XREAD starts there and not later.
    fn anchor(&mut self, id: ClientId, link: LinkId, request: Request<'_>) {
        let streams = patience::open_ended(request);
        self.links[link].confirmations = (0, 0);
        for (_, key) in &streams {
            let newest = write::request(&[b"XREVRANGE", *key, b"+", b"-", b"COUNT", b"1"]);
            self.ask_for(id, link, Kind::Anchor, &newest);
        }
        if let Some(patience) = &mut self.clients[id].patience {
            patience.anchors = streams.iter().map(|(at, _)| (*at, b"$".to_vec())).collect();
        }
    }

    /// Turns a private link into a plain pipe. The request that needs it is sent next.
    fn open_tunnel(&mut self, id: ClientId, link: LinkId) -> Result<(), Stall> {
        let state = &mut self.links[link];
        if !state.entries.is_empty() {
            return Err(Stall::Reply);
        }
        (state.tunnel, state.marked, state.frame) = (true, true, None);
        let session = self.clients[id].session_mut();
        session.fragile = true;
        session.end_transaction();
        let mode = match std::mem::take(&mut session.replies) {
            Replies::On => return Ok(()),
            Replies::Off => "OFF",
            Replies::SkipNext => "SKIP",
        };
        state
            .log
            .append(&write::request(&["CLIENT", "REPLY", mode]), &mut self.pool);
        Ok(())
    }
}
