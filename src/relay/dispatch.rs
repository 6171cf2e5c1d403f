//! Takes requests from a client's inbox, in order, and puts them on links.

use std::time::Duration;

use super::client::Stall;
use super::entry::{Entry, Kind};
use super::job::Job;
use super::link::Role;
use super::ports::READ_AHEAD;
use super::route::BULK;
use super::{ClientId, LinkId, Relay};
use crate::buffer::{Buffer, LARGE};
use crate::command::{Class, Command};
use crate::resp::request::{Bounds, EMPTY, Found, ProtocolError, Request, normalise};
use crate::resp::write;
use crate::session::patience::Patience;
use crate::session::{Needs, Watch};
use crate::stats::CloseReason;
use crate::topology::Cost;

/// How many requests one client may have on a shared link, before it has earned more by getting
/// small replies. Others may have to wait for all of their replies.
const WINDOW: u32 = 128;
/// How many bytes one client may have on a shared link, or unwritten on its own.
const WINDOW_BYTES: usize = 1 << 20;
const SAMPLE_EVERY: Duration = Duration::from_millis(1);

impl Relay {
    /// Sends as much of a client's inbox as may go.
    pub(super) fn dispatch(&mut self, id: ClientId) {
        let stall = loop {
            if self.clients[id].closed {
                return self.forget_if_done(id);
            }
            if let Err(stall) = self.step(id) {
                break stall;
            }
        };
        self.clients[id].stall = stall;
        match stall {
            Stall::Held | Stall::Link => self.enlist(id),
            Stall::Input if self.clients[id].session.is_some() => self.stay_present(id),
            Stall::Input | Stall::Reply => {}
        }
        self.rest(id);
    }

    /// Tidies up after a client has gone as far as it can.
    pub(super) fn rest(&mut self, id: ClientId) {
        if self.draining.is_some() {
            self.stop_taking(id);
        }
        let client = &mut self.clients[id];
        if client.stall == Stall::Held {
            client.held = client.inbox.len();
        }
        if client.finder.at_least() < LARGE {
            client.inbox.shrink(&mut self.pool);
        }
        if !client.inbox.is_empty() {
            if client.inbox.len() > self.policy.limits.held {
                return self.refuse_held(id);
            }
            self.touch_client(id);
            self.watch(id);
        }
        let client = &self.clients[id];
        if client.ended {
            self.wind_down(id);
        } else if client.own.is_some() && client.stall == Stall::Input && !client.jammed {
            self.release_link(id);
        }
    }

    /// Accounts for requests that have left the inbox for good, or for a link.
    #[inline]
    pub(super) fn took(&mut self, id: ClientId, length: usize, requests: u32) {
        let client = &mut self.clients[id];
        if client.held | client.poisoned > 0 {
            client.poisoned = client.poisoned.saturating_sub(length);
            let held = client.held > 0;
            client.held = client.held.saturating_sub(length);
            if held {
                self.count(Cost {
                    held: requests.into(),
                    ..Cost::default()
                });
            }
        }
        if self.clients[id].inbox.len() + length >= READ_AHEAD {
            // It may have been paused.
            self.touch_client(id);
        }
    }

    #[inline]
    fn step(&mut self, id: ClientId) -> Result<(), Stall> {
        let client = &self.clients[id];
        if client.inbox.is_empty() {
            return Err(Stall::Input);
        }
        if client.solo.is_some() || client.retraction.is_some() {
            return Err(Stall::Reply);
        }
        let bounds = Bounds::new(self.policy.limits.request, !self.owes_login(id));
        let client = &mut self.clients[id];
        let length = match client.finder.find(&client.inbox, &bounds) {
            Ok(Found::Request(length)) => length,
            Ok(Found::Partial) => return Err(Stall::Input),
            Ok(Found::Irregular(_)) if client.inbox.starts_with(EMPTY) => {
                client.inbox.consume(EMPTY.len());
                self.spend_flags(id, Command::UNKNOWN);
                self.took(id, EMPTY.len(), 0);
                return Ok(());
            }
            Ok(Found::Irregular(_)) => {
                self.regularise(id);
                return Ok(());
            }
            Err(error) => return self.reject(id, error),
        };
        let job = self.plan(id, length);
        match self.start(id, &job) {
            Err(stall @ (Stall::Held | Stall::Link)) => self.hold(id, &job, stall),
            outcome => outcome,
        }
    }

    /// Sends a job or answers it, or says what it waits for.
    #[inline]
    fn start(&mut self, id: ClientId, job: &Job) -> Result<(), Stall> {
        if let Some(own) = self.clients[id].own.filter(|&own| self.links[own].tunnel) {
            return self.send_through(id, own, job);
        }
        if job.kind == Kind::Solo {
            if !self.clients[id].is_settled() {
                return Err(Stall::Reply);
            }
            let client = &mut self.clients[id];
            if client.patience.is_none() && !job.queued {
                let request = Request(&client.inbox[..job.length]);
                client.patience = Patience::new(job.class(), request, self.now).map(Box::new);
            }
            if self.settle_locally(id, job)? || self.screen(id, job)? {
                return Ok(());
            }
        }
        if self.policy.read_only && self.refuse_write(id, job)? {
            return Ok(());
        }
        let client = &self.clients[id];
        let writes = job.needs.writes || job.class().writes();
        if client.poisoned > 0 && writes && client.patience.is_none() {
            return self.fail_follower(id, job);
        }
        self.pass_gate(id, job)?;
        if job.kind == Kind::Solo {
            return self.send_solo(id, job);
        }
        let link = self.link_for(id, job)?;
        if !self.refuse_unguarded(id, link, job)? {
            self.send_run(id, link, job)?;
        }
        Ok(())
    }

    /// Answers what needs no server. Returns whether it did.
    fn settle_locally(&mut self, id: ClientId, job: &Job) -> Result<bool, Stall> {
        let client = &self.clients[id];
        let session = client.session();
        let bare = Request(&client.inbox).count() == 1;
        let reply = match (job.class(), &session.transaction) {
            (Class::Http, _) => {
                self.close(id, CloseReason::ProtocolError);
                return Ok(true);
            }
            (Class::Quit, _) => write::OK,
            (Class::Exec, Some(transaction)) if bare && transaction.broken => {
                b"-EXECABORT Transaction discarded because of previous errors.\r\n"
            }
            (Class::Exec, Some(open)) if bare && !open.doomed && session.watch == Watch::Lost => {
                write::null_array(self.profile(id).resp3)
            }
            (Class::Discard, Some(_)) if bare && client.own.is_none() => write::OK,
            _ => return Ok(false),
        };
        self.may_answer(id)?;
        self.answer(id, job, reply);
        match job.class() {
            Class::Quit => self.close(id, CloseReason::Left),
            _ => self.discard_transaction(id),
        }
        Ok(true)
    }

    /// Sends a job, and with it the plain reads and writes that follow.
    #[inline]
    fn send_run(&mut self, id: ClientId, link: LinkId, job: &Job) -> Result<(), Stall> {
        let (client, state) = (&self.clients[id], &self.links[link]);
        let (slots, bytes, longest) = match state.role {
            Role::Shared => (
                (WINDOW + client.credit).saturating_sub(client.outstanding),
                client.outstanding_bytes,
                BULK,
            ),
            _ => (u32::MAX, state.log.len() - state.written, usize::MAX),
        };
        if slots == 0 || bytes >= WINDOW_BYTES {
            return Err(Stall::Reply);
        }
        let writes_may_follow = client.poisoned == 0
            && !state.cannot_wait
            && !self.policy.read_only
            && self.gate_allows(id, Needs::of(Class::Write));
        self.note(id, job);
        let first = job.entry(id, job.length);
        self.enter(link, first);

        let bounds = Bounds::new(self.policy.limits.request.min(longest), true);
        let (client, state) = (&mut self.clients[id], &mut self.links[link]);
        let (mut length, mut count, mut wrote) = (job.length, 1, first.writes);
        let inbox = &client.inbox[..];
        while job.kind == Kind::Plain && count < slots && length < inbox.len().min(WINDOW_BYTES) {
            let Some(request) = Request::first(&inbox[length..], &bounds) else {
                break;
            };
            let (next, command) = (request.0.len(), request.command());
            let writes = match command.class() {
                Class::Read => false,
                Class::Write if writes_may_follow => true,
                _ => break,
            };
            state.entries.push_back(Entry {
                length: next,
                command,
                writes,
                preface: 0,
                ..first
            });
            (length, count, wrote) = (length + next, count + 1, wrote | writes);
        }
        client.outstanding += count - 1;
        client.outstanding_bytes += length - job.length;
        state
            .log
            .take_from(&mut client.inbox, length, &mut self.pool);
        if self.now >= self.next_sample && state.timed_at.is_none() {
            let chosen = state.entries.len() - 1 - self.random.usize(..count as usize);
            let entry = &mut state.entries[chosen];
            entry.timed = !matches!(entry.command.class(), Class::Unknown | Class::Wait);
            state.timed_at = entry.timed.then_some(self.now);
            self.next_sample = self.now + SAMPLE_EVERY;
        }
        if wrote {
            self.note_write(id, link);
        }
        self.took(id, length, count + job.preface);
        Ok(())
    }

    /// Remembers what must outlast the master about a job that is being sent.
    #[inline]
    pub(super) fn note(&mut self, id: ClientId, job: &Job) {
        self.count_preface(job);
        match job.class() {
            Class::Scan { .. } => self.note_scan(),
            Class::Wait if job.kind == Kind::Plain => self.clients[id].unwaited = false,
            Class::Script { .. } | Class::ScriptLoad => self.remember_scripts(id, job),
            Class::Exec if job.needs.scripts => self.remember_scripts(id, job),
            _ => {}
        }
    }

    #[inline]
    pub(super) fn note_write(&mut self, id: ClientId, link: LinkId) {
        let (client, link) = (&mut self.clients[id], &mut self.links[link]);
        if client.wrote_on != link.serial {
            client.scattered |=
                client.unwaited && client.wrote_on > self.generation.last_serial_before;
        }
        (client.wrote_on, client.unwaited, client.burst_wrote) = (link.serial, true, true);
        link.unsealed |= self.topology.guard.is_some();
        if self.guard.armed_at.is_none() {
            self.renew_trust();
        }
    }

    fn regularise(&mut self, id: ClientId) {
        let client = &mut self.clients[id];
        let mut regular = Buffer::default();
        normalise(&client.inbox, regular.room(LARGE / 2, &mut self.pool));
        client.inbox.clear();
        client.inbox.release(&mut self.pool);
        client.inbox = regular;
        if client.poisoned > 0 {
            client.poison();
        }
    }

    fn reject(&mut self, id: ClientId, error: ProtocolError) -> Result<(), Stall> {
        if !self.clients[id].is_settled() {
            return Err(Stall::Reply);
        }
        let client = &mut self.clients[id];
        let judged = !matches!(error, ProtocolError::TooLarge(_));
        if let Some(own) = client.own.filter(|&own| judged && self.links[own].tunnel) {
            // Only Redis knows which replies must come before the error.
            let all = client.inbox.len();
            self.links[own]
                .log
                .take_from(&mut client.inbox, all, &mut self.pool);
            client.ended = true;
            self.touch_link(own);
            return Err(Stall::Input);
        }
        let reason = match error {
            ProtocolError::TooLarge(_) => CloseReason::RequestLimit,
            ProtocolError::UnauthenticatedCount | ProtocolError::UnauthenticatedLength => {
                if self.screen_for_size(id)? {
                    return Ok(());
                }
                CloseReason::ProtocolError
            }
            _ => CloseReason::ProtocolError,
        };
        self.refuse(id, reason, &error.reply());
        Ok(())
    }
}
