//! Takes requests from a client's inbox, in order, and sends, answers or holds each.

use std::time::Duration;

use crate::command::{Class, Traits};
use crate::relay::Relay;
use crate::relay::client::{Life, Patience, Terms, Verdict};
use crate::relay::errors::{self, LOADING, NO_MASTER};
use crate::relay::feature::{Admission, Judgement, Rewriter, read_only, wait, watches};
use crate::relay::key::{ClientKey, LinkKey};
use crate::relay::plan::Job;
use crate::relay::pool::{Aux, Flags, Mode, Sent};
use crate::relay::schedule::{Stall, WaitFor};
use crate::relay::{handshake, routing};
use crate::resp::request::{Bounds, ProtocolError, Request};
use crate::resp::{is_word, write};
use crate::session::tracking::redirect_of;
use crate::session::{Needs, Watch};
use crate::stats::CloseReason;

const SAMPLE_EVERY: Duration = Duration::from_millis(1);

impl Relay {
    /// Sends as much of a client's inbox as may go. `busy` is the error with which the server has
    /// just refused a link that the client may be waiting for.
    pub(in crate::relay) fn dispatch(&mut self, key: ClientKey, busy: Option<&[u8]>) {
        self.cx.schedule.stop_waiting(key);
        if self.clients[key].has_session() && !self.policy.read_only {
            watches::advance(
                &mut self.clients[key],
                &mut self.pool,
                &self.upstream,
                &mut self.cx,
            );
        }
        let mut outcome = self.ids.await_kill(&mut self.clients[key], &mut self.cx);
        let stall = loop {
            self.run_teardown();
            match outcome {
                _ if self.clients[key].is_closed() => return self.forget_if_done(key),
                Ok(()) => outcome = self.step(key, busy),
                Err(stall) => break stall,
            }
        };
        if stall.reason().is_some() {
            self.cx.schedule.wait(key, stall);
        }
        if self.clients[key].outbox().has_withheld() {
            self.reconfirm_pop(key);
        }
        if self.clients[key].has_session() {
            self.stay_present(key, stall);
        }
        self.after_dispatch(key, stall);
    }

    /// Tidies up after a client has gone as far as it can.
    #[inline]
    pub(in crate::relay) fn after_dispatch(&mut self, key: ClientKey, stall: Stall) {
        let (client, cx) = (&mut self.clients[key], &mut self.cx);
        client.rest(stall, cx);
        if client.outbox().is_jammed() && self.pool.profile_of(client).owes_login() {
            Admission::limit_stranger(client, cx);
        }
        if self.shutdown.is_draining() {
            self.shutdown
                .stop_taking(client, self.pool.profile_of(client).owes_login(), cx);
        }
        match (client.life(), client.route().own()) {
            (Life::Stopped | Life::HalfClosed, own) => {
                let own = own.map(|own| &mut self.pool[own]);
                self.shutdown
                    .wind_down(client, own, self.safety.guard().is_armed(), cx);
            }
            (Life::Open, Some(_)) if stall == Stall::Input && !client.outbox().is_jammed() => {
                self.release_link(key)
            }
            _ => {}
        }
        self.send_owed_flush(key);
        self.run_teardown();
        self.recharge(key);
    }

    /// Answers the request at the head of the inbox without the server.
    pub(super) fn answer_head<'a>(&mut self, key: ClientKey, reply: impl FnOnce(&Job) -> &'a [u8]) {
        let head = Request::each(self.clients[key].inbox()).next();
        if let Some(length) = head.map(|request| request.0.len()) {
            let job = self.plan(key, length);
            self.answer(key, &job, reply(&job));
        }
    }

    /// Gives a client an identity on the server, which others may refer to.
    pub(super) fn pin(&mut self, key: ClientKey) {
        self.clients[key].change_session(|session| session.pin());
        if self.policy.read_only {
            read_only::place(&mut self.clients[key], &mut self.pool, &self.upstream);
        }
    }

    #[inline]
    fn plan(&mut self, key: ClientKey, length: usize) -> Job {
        self.planner.plan(
            &self.clients[key],
            length,
            &self.pool,
            &self.policy,
            &self.cursors,
        )
    }

    /// Deals with one job, or says what it waits for.
    #[inline]
    fn step(&mut self, key: ClientKey, busy: Option<&[u8]>) -> Result<(), Stall> {
        let client = &mut self.clients[key];
        if client.inbox().is_empty() {
            return Err(Stall::Input);
        }
        if client.is_head_taken() {
            return Err(Stall::Reply);
        }
        let stranger = self.pool.profile_of(client).owes_login();
        if stranger {
            Admission::limit_stranger(client, &mut self.cx);
        }
        let length = match client.next_request(
            &Bounds::new(self.policy.limits.request, !stranger),
            &mut self.cx,
        ) {
            Ok(length) => length.ok_or(Stall::Input)?,
            Err(error) => return self.reject(key, error),
        };
        let job = self.plan(key, length);
        match self.start(key, &job) {
            Err(stall) if stall.reason().is_some() => self.hold(key, &job, stall, busy),
            outcome => outcome,
        }
    }

    #[inline]
    fn start(&mut self, key: ClientKey, job: &Job) -> Result<(), Stall> {
        let client = &mut self.clients[key];
        let tunnel = client
            .route()
            .own()
            .filter(|&own| self.pool[own].is_tunnel());
        if job.mode != Mode::Exclusive || tunnel.is_some() {
            client.end_exclusive(&mut self.cx);
        } else if !client.is_settled() {
            return Err(Stall::Reply);
        } else {
            client.begin_exclusive(job, &mut self.cx);
            if let Some(reply) = self.local_reply(key, job) {
                return self.answer_locally(key, job, reply);
            }
            if self.check_passwordless(key, job)? == Judgement::Passwordless {
                return Ok(());
            }
        }
        if let Some(tunnel) = tunnel {
            return self.send_through(key, tunnel, job);
        }
        let client = &self.clients[key];
        if self.policy.read_only && read_only::refuses(job.class(), self.pool.profile_of(client)) {
            return self.fail(key, job, errors::READ_ONLY, CloseReason::StateLost);
        }
        if client.inbox().is_poisoned() && job.leads_to_write() && client.blocking().is_none() {
            let expired = client.inbox().is_expired() || self.upstream.outage().is_failing();
            return self.expire(key, job, expired);
        }
        self.pass_gate(key, job)?;
        match job.mode {
            Mode::Exclusive => self.send_exclusive(key, job),
            _ => self.send_run(key, job),
        }
    }

    /// The reply to an exclusive job that needs no server.
    fn local_reply(&self, key: ClientKey, job: &Job) -> Option<&'static [u8]> {
        let client = &self.clients[key];
        let session = client.session();
        let open = session
            .transaction()
            .filter(|_| Request(client.inbox()).count() == 1);
        match (job.class(), open) {
            (Class::Http, _) => Some(b""),
            (Class::Quit, _) => Some(write::OK),
            (Class::Exec, Some(open)) if open.is_broken() => Some(errors::EXEC_ABORT),
            (Class::Exec, Some(open)) if open.is_sound() && session.watch() == Watch::Lost => {
                Some(write::null_array(self.pool.profile_of(client).resp3))
            }
            (Class::Discard, Some(_)) if client.route().own().is_none() => Some(write::OK),
            _ => None,
        }
    }

    #[inline(never)]
    fn answer_locally(&mut self, key: ClientKey, job: &Job, reply: &[u8]) -> Result<(), Stall> {
        if job.class() == Class::Http {
            self.clients[key].close(CloseReason::ProtocolError, &mut self.cx);
            return Ok(());
        }
        self.clients[key].may_answer()?;
        self.answer(key, job, reply);
        match job.class() {
            Class::Quit => self.clients[key].close(CloseReason::Left, &mut self.cx),
            _ => self.discard_transaction(key),
        }
        Ok(())
    }

    /// Lets a new client in if Redis would. One that logs in by itself needs no such question.
    #[inline(never)]
    fn check_passwordless(&mut self, key: ClientKey, job: &Job) -> Result<Judgement, Stall> {
        let client = &mut self.clients[key];
        let profile = self.pool.profile_of(client);
        let logs_in = || {
            profile
                .after(job.class(), client.exclusive_request())
                .is_some_and(|change| change.logs_in)
        };
        if !profile.owes_login() || (logs_in() && client.standing().is_trusted(&self.policy)) {
            return Ok(Judgement::OwesPassword);
        }
        self.admission.judge(
            client,
            job.is_urgent(),
            &self.policy,
            &mut self.pool,
            &self.upstream,
            &mut self.cx,
        )
    }

    #[inline]
    fn pass_gate(&mut self, key: ClientKey, job: &Job) -> Result<(), Stall> {
        let (client, now) = (&mut self.clients[key], self.cx.now);
        if job.is_urgent() {
            return Ok(());
        }
        if !self
            .upstream
            .allows(self.pool.profile_of(client), job.needs)
        {
            return Err(Stall::Held(WaitFor::Master));
        }
        if (client.has_session() || job.mode == Mode::Exclusive) && !self.policy.read_only {
            watches::pass(client, job, &self.upstream)?;
            // An XREAD that has yet to learn where its `$` stands must ask this master.
            if self.upstream.topology().demotion_due
                && job.class() == (Class::StreamRead { group: false })
                && client.blocking().is_some()
                && client.anchor_requests().is_empty()
            {
                return Err(Stall::Held(WaitFor::Master));
            }
        }
        if let Some(time) = client.hold().retry_at(now) {
            self.cx.schedule.set_alarm(key, time);
            return Err(Stall::Held(WaitFor::Retry));
        }
        if job.needs.scripts {
            self.loader.await_loaded(&self.upstream)?;
        }
        if (job.needs.publishes || job.needs.scripts)
            && self.upstream.topology().awaits_subscribers
            && !self.policy.read_only
            && (job.needs.publishes
                || job.command.has(Traits::CALLS_FUNCTION)
                || self.shared.scripts().may_publish())
        {
            return Err(Stall::Held(WaitFor::Subscribers));
        }
        Ok(())
    }

    /// Sends a job, and with it the plain reads and writes that follow.
    #[inline]
    fn send_run(&mut self, key: ClientKey, job: &Job) -> Result<(), Stall> {
        let link = self.link_for(key, job)?;
        if job.needs.writes && self.safety.guard().forbids_writes(&self.pool[link]) {
            return self.fail(key, job, errors::UNGUARDED, CloseReason::StateLost);
        }
        let (limit, longest) = (self.reply_limit.get(), self.policy.limits.request);
        let mut reach = routing::reach(&self.clients[key], job, &self.pool[link], limit, longest)?;
        reach.writes &= !self.policy.read_only && self.upstream.is_flowing();
        let first = self.on_send(key, job);
        let (client, link, cx) = (&mut self.clients[key], &mut self.pool[link], &mut self.cx);
        let run = link.send_run(client, first, job.length, reach, cx);
        if cx.now >= self.next_sample && link.sample(run, cx) {
            self.next_sample = cx.now + SAMPLE_EVERY;
        }
        if run.wrote {
            self.safety.note_write(client, link, cx);
        }
        Ok(())
    }

    #[inline(never)]
    fn send_exclusive(&mut self, key: ClientKey, job: &Job) -> Result<(), Stall> {
        let runs = (!job.queued).then_some(job.class());
        let logged_in = !self.owes_login(key);
        let redirects = job.class() == Class::Tracking
            && self.policy.read_only
            && redirect_of(self.clients[key].exclusive_request()).is_some();
        if redirects && logged_in {
            self.pin(key);
        } else if job.class() == Class::Describe && logged_in {
            // On its way to another replica a subscriber would miss messages.
            match self.clients[key].session().is_subscribed() {
                true => self.clients[key].change_session(|session| session.pin()),
                false => self.pin(key),
            }
        }
        let link = match runs {
            Some(Class::Auth | Class::Hello | Class::Select) => self.link_for_login(key)?,
            Some(Class::Wait) if logged_in => return self.send_wait(key, job),
            _ => self.link_for(key, job)?,
        };
        if job.needs.writes
            && !job.is_urgent()
            && self.safety.guard().forbids_writes(&self.pool[link])
        {
            return self.fail(key, job, errors::UNGUARDED, CloseReason::StateLost);
        }
        let (client, cx) = (&mut self.clients[key], &mut self.cx);
        let (link, profile) = self.pool.with_profile(link);
        let tunnels = match runs {
            Some(Class::Exec) => client
                .session()
                .transaction()
                .is_some_and(|open| open.needs_tunnel()),
            class => class == Some(Class::Tunnel) && logged_in,
        };
        if tunnels {
            // The request that needs the tunnel is the first to go through it.
            return link
                .log()
                .is_empty()
                .then(|| link.open_tunnel(client, cx))
                .ok_or(Stall::Reply);
        }
        let request = client.exclusive_request();
        let mutes = |mode: &[u8]| ["off", "skip"].iter().any(|word| is_word(mode, word));
        let wire = match (runs, client.blocking(), request.count()) {
            (_, Some(timeout), _) => timeout.reissue(request, cx.now, None),
            // Redis judges the client's right to the command; the proxy does the muting.
            (Some(Class::Reply), _, 3) if request.argument(2).is_some_and(mutes) => {
                Some(write::request(&["CLIENT", "REPLY", "ON"]))
            }
            // Redis would not answer a second MONITOR.
            (Some(Class::Monitor), _, 1) if client.session().is_monitoring() => {
                Some(profile.hello().to_vec())
            }
            _ => Rewriter::new(&mut self.ids, &self.cursors, self.policy.read_only)
                .rewrite(request, link, profile, cx)?,
        };
        match runs {
            Some(Class::Describe | Class::Setting | Class::Subscribe(_)) if logged_in => {
                link.send_setinfo(client.session(), cx)
            }
            Some(Class::StreamRead { group: false }) => {
                for anchor in client.anchor_requests() {
                    link.send_for(client, Aux::Anchor, &anchor, cx);
                }
            }
            None if job.class() == Class::Wait => {
                client.writes_mut().handle_queued_wait(link.key())
            }
            _ => {}
        }
        let link = link.key();
        self.put_exclusive(key, link, job, wire);
        Ok(())
    }

    fn send_wait(&mut self, key: ClientKey, job: &Job) -> Result<(), Stall> {
        let method = wait::method(&self.clients[key], &self.pool);
        let (link, slice) = match method {
            wait::Method::Deny => {
                self.clients[key].may_answer()?;
                self.clients[key].writes_mut().end_wait(false);
                self.answer(key, job, wait::timed_out(job.command, false));
                return Ok(());
            }
            wait::Method::Visit(link) => (link, Some(wait::SLICE)),
            wait::Method::Fenced | wait::Method::Plain => (self.link_for(key, job)?, None),
        };
        let (client, cx) = (&mut self.clients[key], &mut self.cx);
        if method == wait::Method::Fenced && client.writes().covering_link() != Some(link) {
            self.pool[link].send_for(client, Aux::Fence, wait::FENCE, cx);
        }
        let wire = client
            .blocking()
            .and_then(|timeout| timeout.reissue(client.exclusive_request(), cx.now, slice));
        self.put_exclusive(key, link, job, wire);
        Ok(())
    }

    fn put_exclusive(&mut self, key: ClientKey, link: LinkKey, job: &Job, wire: Option<Vec<u8>>) {
        let mut sent = if self.owes_login(key) {
            job.sent(key)
        } else {
            self.on_send(key, job)
        };
        let (client, link, cx) = (&mut self.clients[key], &mut self.pool[link], &mut self.cx);
        sent.flags.set(Flags::BLOCKS, client.blocking().is_some());
        link.send_exclusive(client, sent, wire.as_deref(), cx);
        if job.needs.writes && !job.is_urgent() {
            self.safety.note_write(client, link, cx);
        }
    }

    /// Forwards a request of a client whose replies are no longer counted.
    #[inline(never)]
    fn send_through(&mut self, key: ClientKey, link: LinkKey, job: &Job) -> Result<(), Stall> {
        let needs = Needs {
            writes: job.needs.writes || job.class() == Class::Exec,
            ..job.needs
        };
        if needs.writes && (self.safety.guard().is_armed() || self.policy.read_only) {
            self.clients[key].close(CloseReason::StateLost, &mut self.cx);
            return Ok(());
        }
        self.pass_gate(key, &Job { needs, ..*job })?;
        if self.pool[link].log().unwritten() >= routing::BULK {
            return Err(Stall::Reply);
        }
        self.cx.stats.requests[job.command.index()] += 1;
        self.clients[key].hold().end();
        if needs.writes {
            self.clients[key].writes_mut().handle_write(link);
        }
        self.pool[link].send_through(&mut self.clients[key], job.length, &mut self.cx);
        Ok(())
    }

    /// Remembers what must outlast the master about a job that is being sent.
    #[inline]
    fn on_send(&mut self, key: ClientKey, job: &Job) -> Sent {
        let (client, mut sent) = (&mut self.clients[key], job.sent(key));
        self.planner.count_preface(job, &mut self.cx.stats);
        self.safety.note_request(&mut self.cx);
        match job.class() {
            Class::Scan { .. } => self.cursors.note_scan(),
            Class::Wait if job.mode == Mode::Plain => _ = client.writes_mut().end_wait(false),
            _ if job.needs.scripts && !self.policy.read_only => {
                let (queued, login) = (
                    client.session().queued(),
                    &self.pool.profile_of(client).login,
                );
                sent.flags.set(
                    Flags::NEW_SCRIPT,
                    self.scripts
                        .is_news(queued, &client.inbox()[..job.length], login),
                );
            }
            _ => {}
        }
        sent
    }

    /// Keeps a job waiting, or ends it if it may wait no longer.
    #[inline(never)]
    fn hold(
        &mut self,
        key: ClientKey,
        job: &Job,
        stall: Stall,
        busy: Option<&[u8]>,
    ) -> Result<(), Stall> {
        let (client, cx) = (&mut self.clients[key], &mut self.cx);
        if let Some(error) = errors::shortage(stall).or(busy.filter(|_| !job.changes_session())) {
            self.fail(key, job, error, CloseReason::ClientLimit)?;
            self.clients[key].poison(false);
            return Ok(());
        }
        let (held, since) = (stall.is_held(), client.hold().begin(cx.now));
        let patience = match client.blocking() {
            Some(_) if held && self.shutdown.is_draining() => Patience::Blocking(Some(cx.now)),
            Some(timeout) => Patience::Blocking(timeout.deadline()),
            None if client.inbox().is_expired()
                || (held && self.upstream.outage().is_failing()) =>
            {
                Patience::Timeout(Duration::ZERO)
            }
            None => Patience::Timeout(self.upstream.topology().hold_timeout),
        };
        let terms = Terms {
            held,
            patience,
            half_closed: client.life() == Life::HalfClosed,
        };
        let verdict = client.hold().judge(terms, cx.now);
        if held && client.blocking().is_none() && verdict != Verdict::Abandon {
            self.upstream.outage_mut().note_stall(since);
        }
        match verdict {
            Verdict::Wait { until } => {
                // A remedy does not queue behind the crowd that waits to dial.
                let redial_at = self
                    .upstream
                    .outage()
                    .redial_at()
                    .filter(|time| job.is_urgent() && cx.now < *time);
                until
                    .into_iter()
                    .chain(redial_at)
                    .for_each(|time| cx.schedule.set_alarm(key, time));
                return Err(stall);
            }
            Verdict::Abandon => client.abandon(cx),
            Verdict::TimeOut => {
                client.may_answer()?;
                let reply = wait::timed_out(job.command, self.pool.profile_of(client).resp3);
                self.answer(key, job, reply);
            }
            Verdict::Expire => {
                client.may_answer()?;
                if !client.inbox().is_expired() {
                    self.upstream.outage_mut().note_expiry(stall, since, cx);
                }
                self.expire(key, job, true)?;
                // Only a publisher waits for subscribers, so what follows it may yet be served.
                self.clients[key].poison(stall != Stall::Held(WaitFor::Subscribers));
            }
        }
        Ok(())
    }

    /// Fails a job for want of a master. Unless a hold has `expired`, an earlier error is the cause.
    fn expire(&mut self, key: ClientKey, job: &Job, expired: bool) -> Result<(), Stall> {
        let retryable = expired && !self.clients[key].hold().pipeline_wrote();
        self.fail(
            key,
            job,
            if retryable { LOADING } else { NO_MASTER },
            CloseReason::StateLost,
        )?;
        self.cx
            .count(|cost| cost.expired = u64::from(job.preface) + 1);
        Ok(())
    }

    /// Answers an unsent job with an error, so that nothing around it is half applied. A client that
    /// cannot go on without it is closed for `reason`.
    #[inline(never)]
    fn fail(
        &mut self,
        key: ClientKey,
        job: &Job,
        error: &[u8],
        reason: CloseReason,
    ) -> Result<(), Stall> {
        self.clients[key].may_answer()?;
        self.answer(
            key,
            job,
            &errors::failure(self.clients[key].inbox(), job.preface, error),
        );
        let client = &mut self.clients[key];
        if job.changes_session()
            || client
                .route()
                .own()
                .is_some_and(|own| self.pool[own].is_tunnel())
        {
            client.close(reason, &mut self.cx);
        } else if matches!(job.class(), Class::Exec | Class::Discard) {
            self.discard_transaction(key);
        } else {
            client.change_session(|session| session.transaction_mut().map(|open| open.doom()));
        }
        Ok(())
    }

    fn answer(&mut self, key: ClientKey, job: &Job, reply: &[u8]) {
        self.planner.count_preface(job, &mut self.cx.stats);
        self.clients[key].answer(job, reply, &mut self.cx);
    }

    fn discard_transaction(&mut self, key: ClientKey) {
        let client = &mut self.clients[key];
        let own = client.route().own().map(|own| &mut self.pool[own]);
        handshake::discard_transaction(client, own, &mut self.cx);
    }

    #[inline(never)]
    fn reject(&mut self, key: ClientKey, error: ProtocolError) -> Result<(), Stall> {
        let (client, cx) = (&mut self.clients[key], &mut self.cx);
        if !client.is_settled() {
            return Err(Stall::Reply);
        }
        let tunnel = client
            .route()
            .own()
            .filter(|&own| self.pool[own].is_tunnel());
        let reason = match (error, tunnel) {
            (ProtocolError::TooLarge(_), _) => CloseReason::RequestLimit,
            (_, Some(tunnel)) => {
                // Only Redis knows which replies must come before the error.
                self.pool[tunnel].send_through(client, client.inbox().len(), cx);
                client.stop();
                return Err(Stall::Input);
            }
            (ProtocolError::UnauthenticatedCount | ProtocolError::UnauthenticatedLength, _) => {
                match self.admission.judge(
                    client,
                    false,
                    &self.policy,
                    &mut self.pool,
                    &self.upstream,
                    cx,
                ) {
                    Ok(Judgement::Passwordless) => return Ok(()),
                    Ok(Judgement::OwesPassword) => CloseReason::ProtocolError,
                    Err(stall) => return self.hold_oversized(key, stall),
                }
            }
            _ => CloseReason::ProtocolError,
        };
        self.clients[key].refuse(reason, &error.reply(), &mut self.cx);
        Ok(())
    }

    /// Holds a request that is past the limits of a client that owes a password, while nobody can
    /// say whether this client does.
    fn hold_oversized(&mut self, key: ClientKey, stall: Stall) -> Result<(), Stall> {
        let client = &mut self.clients[key];
        if let Some(request) = Request::first(
            client.inbox(),
            &Bounds::new(self.policy.limits.request, true),
        ) {
            let length = request.0.len();
            let job = self.plan(key, length);
            return self.hold(key, &job, stall, None);
        }
        let due = client.hold().begin(self.cx.now) + self.upstream.topology().hold_timeout;
        match errors::shortage(stall) {
            Some(error) => client.refuse(CloseReason::ClientLimit, error, &mut self.cx),
            _ if self.cx.now >= due => client.refuse(CloseReason::StateLost, LOADING, &mut self.cx),
            _ => {
                self.cx.schedule.set_alarm(key, due);
                return Err(stall);
            }
        }
        Ok(())
    }
}
