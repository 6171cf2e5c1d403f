//! Matches what a link has read to the requests in its log, and acts on each reply.

use crate::buffer::{Buffer, LARGE};
use crate::command::Class;
use crate::relay::backpressure::{self, Pace, Room};
use crate::relay::client::{Life, Stage};
use crate::relay::feature::{role, wait, watches};
use crate::relay::key::{ClientKey, LinkKey};
use crate::relay::pool::{
    self, Aux, Flags, Frame, Lane, Loss, Mode, Origin, Phase, Sent, Service, Stream, Use,
};
use crate::relay::safety::fate;
use crate::relay::safety::refusal::{self, Expectation, Refusal};
use crate::relay::schedule::WaitFor;
use crate::relay::{Event, Relay, errors, handshake, login};
use crate::resp::error::{self, ServerError};
use crate::resp::request::Request;
use crate::resp::{reply, write};
use crate::session::{Effect, Profile, Replies, Session, Transaction};
use crate::stats::CloseReason;
use crate::topology::Signal;

/// Stands for a reply that has been passed on in pieces: neither an error nor null.
const STREAMED: &[u8] = b"+\r\n";

impl Relay {
    /// Handles what was read into [`Relay::link_input`].
    pub(crate) fn handle_link_read(&mut self, key: LinkKey, length: usize) {
        self.take_frames(key, length > 0, false);
    }

    /// Handles input that had to wait for a lease. `fresh` says that there is some.
    pub(super) fn take_input(&mut self, key: LinkKey, fresh: bool) {
        self.take_frames(key, fresh, true);
    }

    fn take_frames(&mut self, key: LinkKey, mut fresh: bool, mut leased: bool) {
        let mut input = self.pool[key].lend_input();
        let mut whole = fresh;
        while whole && !input.is_empty() && !self.pool[key].is_closed() {
            // A large reply that is under way began under a lease.
            if !leased && self.pool[key].framer().stream().is_none() {
                leased = !self.safety.defers_input(&mut self.pool[key], &mut self.cx);
                if !leased {
                    fresh = false;
                    break;
                }
            }
            whole = self.pass_run(key, &mut input) || self.take_frame(key, &mut input);
            self.run_teardown();
        }
        self.pool[key].return_input(input, &mut self.cx);
        if fresh && !self.pool[key].is_closed() {
            self.after_read(key);
        }
        self.settle();
    }

    /// A client has read, or gone.
    pub(in crate::relay) fn resume_links_of(&mut self, key: ClientKey) {
        for link in self.clients[key].route().links() {
            if self.pool[link].is_paused() {
                self.clients[key].outbox_mut().note_slow_reader();
                self.pace(link);
            }
        }
    }

    /// Decides whether a link is read on.
    #[inline]
    pub(super) fn pace(&mut self, key: LinkKey) {
        let reader = self.pool[key]
            .reader()
            .map(|reader| &mut self.clients[reader]);
        let mut pace = Pace::Read;
        if let Some(client) = reader.filter(|client| client.outbox().is_jammed()) {
            let limit = self.policy.limits.client_backlog;
            let room = Room {
                limit,
                short: self.budget.is_short_for_replies(),
                holding: !self.upstream.is_open(),
            };
            pace = backpressure::pace_link(&self.pool[key], client, room);
            if pace == Pace::Adopt {
                self.cx
                    .schedule
                    .wake_waiting(WaitFor::Login(self.pool[key].profile()));
                self.pool.adopt(key, client, &mut self.cx);
                self.ids
                    .locate(client.key(), Some(&self.pool[key]), &mut self.cx);
                pace = backpressure::pace_link(&self.pool[key], client, room);
            }
        }
        self.pool[key].set_paused(pace == Pace::Pause, &mut self.cx);
    }

    /// Sends the invalidation that had to wait for the end of a frame or a retry.
    #[inline]
    pub(super) fn send_owed_flush(&mut self, key: ClientKey) {
        if self.ids.take_unflushed(key) {
            let client = &mut self.clients[key];
            self.ids
                .flush_cache(client, self.pool.profile_of(client).resp3, &mut self.cx);
        }
    }

    /// Remembers the scripts in a request that the answer shows Redis to have.
    pub(super) fn learn_scripts(
        &mut self,
        sent: Sent,
        request: Option<&[u8]>,
        link: LinkKey,
        answer: &[u8],
    ) {
        if sent.flags.contains(Flags::NEW_SCRIPT) {
            let client = &self.clients[sent.client];
            let request = request.unwrap_or_else(|| self.pool[link].log().head_request());
            let (login, limit) = (
                &self.pool.link_profile(link).login,
                self.policy.limits.scripts,
            );
            self.cx.stats.scripts_evicted +=
                self.scripts
                    .learn(client.session().queued(), request, answer, login, limit);
        }
    }

    /// Passes on a client's consecutive ordinary replies. Returns whether there were any.
    #[inline]
    fn pass_run(&mut self, key: LinkKey, input: &mut Buffer) -> bool {
        let (link, cx) = (&mut self.pool[key], &mut self.cx);
        let Some(client) = link.reader().map(|reader| &mut self.clients[reader]) else {
            return false;
        };
        if link.is_tunnel() {
            // A tunnel's replies cannot be told apart, and so cannot be withheld.
            if client.writes().ends_on(key) && self.upstream.is_late(cx) {
                client.close(CloseReason::InDoubt, cx);
            }
            client.pass_reply(input, input.len(), cx);
            return true;
        }
        let special = client.is_closed()
            || client.outbox().retry().is_some()
            || client.session().is_listening();
        let ordinary = link.is_ready() && link.unleased_since().is_none();
        if special || link.framer().stream().is_some() || !ordinary {
            return false;
        }
        let withholding = self
            .safety
            .missing_proof(link, &self.upstream, cx)
            .is_some();
        let run = link.pass_run(client, input, withholding, cx);
        if run.count == 0 {
            return false;
        }
        if run.wrote {
            self.safety.note_acknowledged(cx.now);
        }
        if !client.is_idle() {
            cx.schedule.wake(client.key());
        }
        self.handover.recover(&mut self.upstream, cx);
        true
    }

    /// Handles the next frame. Returns whether all of it was there.
    #[inline(never)]
    fn take_frame(&mut self, key: LinkKey, input: &mut Buffer) -> bool {
        match self.pool[key].next_frame(input) {
            Frame::Whole(length) => {
                self.on_frame(key, &input[..length]);
                input.consume(length);
                return true;
            }
            Frame::LastChunk(stream, length) => {
                self.pass_chunk(stream, input, length);
                self.end_stream(key, stream);
                return true;
            }
            Frame::Chunk(stream, length) => self.pass_chunk(stream, input, length),
            Frame::Partial => self.begin_stream(key, input),
            Frame::Malformed => self.pool.close(key, Loss::Broken, &mut self.cx),
        }
        false
    }

    fn pass_chunk(&mut self, stream: Stream, input: &mut Buffer, length: usize) {
        match stream.to.and_then(|to| self.clients.get_mut(to)) {
            Some(client) => client.pass_reply(input, length, &mut self.cx),
            None => input.consume(length),
        }
    }

    /// Starts to pass on a frame that has arrived in part, unless it is needed whole.
    fn begin_stream(&mut self, key: LinkKey, input: &mut Buffer) {
        let link = &self.pool[key];
        // A small frame waits until it is whole, so that a lost link leaves none half sent. So does
        // a large one on a link that Redis may well close.
        let least = if link.usage() == Use::Shared(Lane::Reads) {
            self.policy.limits.client_backlog
        } else {
            LARGE
        };
        let (start, mut rewritten) = (&input[..link.framer().scanned()], None);
        if start.len() < least.max(LARGE) || link.unleased_since().is_some() {
            return;
        }
        let stream = match link.log().head().map(|head| head.origin) {
            _ if self.is_push(key, start) => Stream {
                to: self.open_push(key),
                is_push: true,
            },
            Some(Origin::Client(sent)) if !self.clients[sent.client].is_closed() => {
                let client = &self.clients[sent.client];
                // Redis may cut the reply to a withdrawn read short, which is then sent again.
                let withdrawn =
                    link.is_half_closed() && client.life() == Life::Open && !sent.writes();
                if reply::is_error(start) || !may_stream(sent, client.session()) || withdrawn {
                    return;
                }
                if sent.mode == Mode::Exclusive {
                    rewritten = self
                        .cursors
                        .tag(client.exclusive_request(), start, link.node());
                }
                self.learn_scripts(sent, None, key, start);
                Stream {
                    to: self.open_reply(key, sent, STREAMED),
                    is_push: false,
                }
            }
            Some(Origin::Client(_) | Origin::Discard { .. }) => Stream {
                to: None,
                is_push: false,
            },
            Some(Origin::For(client, _)) if self.clients[client].is_closed() => Stream {
                to: None,
                is_push: false,
            },
            Some(Origin::For(..) | Origin::Proxy(_)) => return,
            None => return self.pool.close(key, Loss::Broken, &mut self.cx),
        };
        let length = self.pool[key].begin_stream(stream);
        if let Some(client) = stream.to.map(|to| &mut self.clients[to]) {
            client.outbox_mut().begin_stream();
            if let Some(start) = rewritten {
                client.push_reply(&start, &mut self.cx);
                return input.consume(length);
            }
        }
        self.pass_chunk(stream, input, length);
    }

    fn end_stream(&mut self, key: LinkKey, stream: Stream) {
        let to = stream.to.filter(|&to| self.clients.contains_key(to));
        to.inspect(|&to| self.clients[to].outbox_mut().end_frame());
        if !stream.is_push {
            self.on_reply(key, STREAMED, true);
        }
        to.inspect(|&to| self.send_owed_flush(to));
        if matches!(self.pool[key].phase(), Phase::Finishing(_)) {
            self.pool.close(key, Loss::Switched, &mut self.cx);
        }
    }

    fn on_frame(&mut self, key: LinkKey, frame: &[u8]) {
        if !self.is_push(key, frame) {
            return self.on_reply(key, frame, false);
        }
        if let Some(owner) = self.open_push(key) {
            self.clients[owner].push_reply(frame, &mut self.cx);
        }
    }

    fn is_push(&self, key: LinkKey, frame: &[u8]) -> bool {
        let link = &self.pool[key];
        let session = link
            .owner()
            .map_or(Session::blank(), |owner| self.clients[owner].session());
        pool::is_push(
            frame,
            session,
            self.pool.link_profile(key).resp3,
            link.log().is_empty(),
        )
    }

    /// Returns who is to get a push. Replies before it can no longer be withdrawn.
    fn open_push(&mut self, key: LinkKey) -> Option<ClientKey> {
        let owner = self.pool[key].owner()?;
        self.clients[owner].cancel_retry(&mut self.cx);
        Some(owner)
    }

    fn on_reply(&mut self, key: LinkKey, answer: &[u8], streamed: bool) {
        let Some(entry) = self.pool[key].log().head() else {
            return self.pool.close(key, Loss::Broken, &mut self.cx);
        };
        if let Some(sent) = entry.request().filter(|_| !streamed) {
            self.learn_scripts(sent, None, key, answer);
        }
        let client = entry
            .client()
            .filter(|&client| !self.clients[client].is_closed());
        match (entry.origin, client) {
            (Origin::Client(sent), Some(client)) => {
                match (self.refusal(key, sent, answer), sent.mode) {
                    (Some(refusal), _) => self.on_refusal(key, sent, refusal, answer),
                    (None, Mode::Exclusive) => self.on_exclusive_reply(key, sent, answer, streamed),
                    (None, _) => self.on_plain_reply(key, sent, answer, streamed),
                }
                let forgeable = matches!(sent.command.class(), Class::Script { .. });
                if ServerError::classify(answer) == Some(ServerError::Protocol) && !forgeable {
                    self.clients[client].close(CloseReason::ProtocolError, &mut self.cx);
                }
            }
            (origin, _) => {
                self.pool[key].complete_head(&mut self.clients, &mut self.cx);
                match (origin, client) {
                    (Origin::For(_, aux), Some(client)) => {
                        self.on_aux_reply(key, client, aux, answer)
                    }
                    (Origin::Proxy(service), _) => self.on_service_reply(key, service, answer),
                    _ => {}
                }
            }
        }
        client.inspect(|&client| self.clients[client].retry_if_drained(&mut self.cx));
    }

    fn on_aux_reply(&mut self, key: LinkKey, client: ClientKey, aux: Aux, answer: &[u8]) {
        let client = &mut self.clients[client];
        match aux {
            Aux::Anchor => client
                .exclusive_mut()
                .and_then(|head| head.blocking_mut())
                .into_iter()
                .for_each(|it| it.handle_anchor(answer)),
            Aux::Fence => client
                .writes_mut()
                .handle_fence(key, !reply::is_error(answer)),
            Aux::RefusalTest if handshake::fits_role(answer, &self.pool[key]) == Some(false) => {
                self.reject_node(key)
            }
            Aux::RefusalTest if ServerError::classify(answer) == Some(ServerError::Loading) => {
                self.note_loading(key)
            }
            Aux::RefusalTest => client.cancel_retry(&mut self.cx),
            Aux::Snapshot => {
                watches::handle_reply(client, key, answer, &mut self.pool, &mut self.cx)
            }
        }
    }

    fn on_service_reply(&mut self, key: LinkKey, service: Service, answer: &[u8]) {
        let cx = &mut self.cx;
        match service {
            Service::Setup => self.on_setup(key, answer),
            Service::Requeue if error::is_transient(answer) => self.on_setup(key, answer),
            Service::Compare => {
                if let Some(owner) = self.pool[key].owner() {
                    watches::handle_reply(&mut self.clients[owner], key, answer, &mut self.pool, cx)
                }
            }
            Service::Hello => self.on_hello(key, answer),
            // A refusal leaves the role to discovery.
            Service::Role if handshake::fits_role(answer, &self.pool[key]) == Some(false) => {
                self.reject_node(key)
            }
            Service::Requeue | Service::Role => {}
            Service::Admission => self
                .admission
                .handle_answer(key, answer, &mut self.pool, cx),
            Service::ScriptLoad if error::is_transient(answer) => {
                self.loader.handle_loss(1, cx);
                self.upstream.outage_mut().back_off(cx);
                self.pool.retire(key, cx);
            }
            Service::ScriptLoad => self.loader.handle_reply(answer, cx),
            Service::Confirm => self.on_confirmation(key, answer),
            Service::MayWait => {
                self.safety
                    .guard_mut()
                    .handle_may_wait(&mut self.pool[key], answer, cx)
            }
            Service::ReplyLimit => {
                self.reply_limit
                    .handle_reply(answer, self.pool.link_profile(key), cx)
            }
        }
    }

    fn refusal(&self, key: LinkKey, sent: Sent, answer: &[u8]) -> Option<Refusal> {
        if self.pool[key].unleased_since().is_some() && !sent.writes() {
            return Some(Refusal::Stale);
        }
        if sent.flags.contains(Flags::NAMES_ROLE) && !sent.writes() && !self.policy.read_only {
            let queued = self.clients[sent.client].session().queued();
            if role::says_replica(self.pool[key].log().head_request(), queued, answer) {
                return Some(Refusal::Replica);
            }
        }
        let new_master = self
            .handover
            .is_younger_than(self.upstream.topology().hold_timeout, self.cx.now);
        refusal::classify(
            sent,
            answer,
            Expectation {
                read_only: self.policy.read_only,
                new_master,
            },
        )
    }

    /// Takes back a request that the node refused without running it, to send it again.
    fn on_refusal(&mut self, key: LinkKey, sent: Sent, refusal: Refusal, answer: &[u8]) {
        let (client, cx) = (&mut self.clients[sent.client], &mut self.cx);
        client.outbox_mut().begin_retry();
        client.set_aside(sent, self.pool[key].log().head_request());
        if !sent.is_muted() && reply::last_error(answer, sent.preface).is_none() {
            // Should the retry be called off, the client must still not hear of a replica.
            let request = self.pool[key].log().head_request();
            client.push_reply(
                &errors::failure(request, sent.preface, errors::NO_MASTER),
                cx,
            );
        } else if !sent.is_muted() {
            client.push_reply(answer, cx);
        }
        let ran = sent.mode != Mode::Queued && client.session().transaction().is_none();
        let forgeable = ran
            && sent.command.class().is_opaque()
            && matches!(refusal, Refusal::Replica | Refusal::Loading);
        let (link, profile) = self.pool.with_profile(key);
        // One question behind the client's requests answers for them all.
        if forgeable && !client.route().is_testing_refusal() {
            let test = if refusal == Refusal::Replica {
                profile.hello()
            } else {
                b"*1\r\n$4\r\nPING\r\n"
            };
            link.send_for(client, Aux::RefusalTest, test, cx);
            client.route_mut().set_testing_refusal(true);
        }
        // The link's transaction is then doomed or over, or its CLIENT CACHING spent, and the client's is not.
        let stateful = !ran || client.session().is_caching() || sent.command.class() == Class::Exec;
        let diverged = stateful && sent.mode != Mode::Plain && link.owner().is_some();
        link.complete_head(&mut self.clients, cx);
        match refusal {
            _ if forgeable => {}
            Refusal::Replica => self.reject_node(key),
            _ if diverged => self.reject_node(key),
            _ => cx.schedule.emit(Event::Signal(Signal::Suspect)),
        }
        if refusal == Refusal::Loading && !forgeable {
            self.note_loading(key);
        }
        fate::unsend(&mut self.pool[key], &mut self.clients, &mut self.cx);
    }

    /// A master that is loading has restarted without its scripts, which discovery may not know yet.
    fn note_loading(&mut self, key: LinkKey) {
        if self.pool[key].node().is_master {
            self.loader.mark_stale(&mut self.cx);
        }
    }

    fn on_plain_reply(&mut self, key: LinkKey, sent: Sent, answer: &[u8], streamed: bool) {
        if !streamed {
            self.deliver(key, sent, answer);
        }
        let (client, link, cx) = (
            &mut self.clients[sent.client],
            &mut self.pool[key],
            &mut self.cx,
        );
        if client.outbox().retry().is_none() {
            let (request, accepted) = (link.log().head_request(), !reply::is_error(answer));
            cx.stats.count_reply(sent.command, sent.preface, answer);
            client.handle_replies(1, if streamed { LARGE } else { answer.len() });
            if sent.mode == Mode::Queued {
                client.change_session(|it| {
                    it.transaction_mut()
                        .map(|open| open.queue(sent.command.class(), request, accepted))
                });
            } else if sent.mode == Mode::SetInfo && accepted {
                client.change_session(|session| session.set_library(Request(request)));
                link.note_library();
            }
        }
        link.complete_head(&mut self.clients, cx);
        self.limit_transaction(sent.client);
    }

    fn on_exclusive_reply(&mut self, key: LinkKey, mut sent: Sent, answer: &[u8], streamed: bool) {
        let (client, cx) = (&mut self.clients[sent.client], &mut self.cx);
        if matches!(answer, [b'*' | b'>', ..])
            && let Some(last) = client.exclusive_mut().and_then(|head| head.confirm())
        {
            client
                .change_session(|session| session.apply_confirmation(sent.command.class(), answer));
            // Confirmations are pushes, which CLIENT REPLY does not mute.
            sent.flags -= Flags::MUTED;
            if !last {
                return client.push_reply(answer, cx);
            }
        }
        // The target of a REDIRECT may have left its link after that was named.
        let missed_target = sent.command.class() == Class::Tracking
            && ServerError::classify(answer) == Some(ServerError::NoRedirectTarget)
            && (self.ids).is_misdirected(client.exclusive_request(), &self.pool[key], cx);
        let again = missed_target || wait::needs_another_slice(client, key, answer, cx.now);
        self.pool[key].complete_head(&mut self.clients, cx);
        if again {
            return self.clients[sent.client].set_stage(Stage::Unsent);
        }
        cx.stats.count_reply(sent.command, sent.preface, answer);
        let instead = self.apply_session_reply(key, &mut sent, answer);
        if !streamed {
            self.deliver(key, sent, instead.as_deref().unwrap_or(answer));
        }
        let client = &mut self.clients[sent.client];
        match client.outbox().withheld_pop() {
            Some(_) => client.set_stage(Stage::Withheld),
            None => client.complete_exclusive(sent.preface + 1, &mut self.cx),
        }
        self.limit_transaction(sent.client);
        self.handover.recover(&mut self.upstream, &mut self.cx);
    }

    fn limit_transaction(&mut self, key: ClientKey) {
        if self.clients[key].session().queued().len() > self.policy.limits.request {
            self.clients[key].close(CloseReason::RequestLimit, &mut self.cx);
        }
    }

    fn deliver(&mut self, key: LinkKey, sent: Sent, answer: &[u8]) {
        if let Some(client) = self
            .open_reply(key, sent, answer)
            .map(|to| &mut self.clients[to])
        {
            client.push_reply(answer, &mut self.cx);
            client.outbox_mut().end_frame();
        }
    }

    /// Decides, before its first byte, what becomes of a reply. Returns who is to get it.
    fn open_reply(&mut self, key: LinkKey, sent: Sent, answer: &[u8]) -> Option<ClientKey> {
        let (client, link, class) = (
            &mut self.clients[sent.client],
            &mut self.pool[key],
            sent.command.class(),
        );
        match sent.writes() {
            true => client.cancel_retry(&mut self.cx),
            false => client.set_aside(sent, link.log().head_request()),
        }
        if sent.is_muted() || client.is_closed() {
            return None;
        }
        let failed = reply::is_error(answer) && sent.preface == 0 && !class.is_opaque();
        let no_effect = failed || (sent.blocks() && reply::is_null(answer));
        if sent.writes() && !no_effect && !class.is_urgent() {
            self.safety
                .ack_or_withhold(client, link, sent, &self.upstream, &mut self.cx);
        }
        Some(sent.client)
    }

    /// Applies the reply to the exclusive request. Returns what the client gets instead, if anything.
    fn apply_session_reply(
        &mut self,
        key: LinkKey,
        sent: &mut Sent,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let (owner, class, failed) = (sent.client, sent.command.class(), reply::is_error(answer));
        let stranger = self.owes_login(owner);
        let skipping = self.clients[owner].session().replies() == Replies::SkipNext;
        let instead = match self.clients[owner].apply_reply(sent.command, answer) {
            Effect::None => None,
            Effect::Executed(transaction) => {
                sent.flags
                    .set(Flags::CHANGES_SESSION, transaction.changes_session());
                Some(self.apply_results(key, owner, &transaction, answer))
            }
            effect => {
                let request = self.clients[owner].exclusive_request().0.to_vec();
                self.apply_effect(key, owner, effect, Request(&request), answer)
            }
        };
        if class == Class::Fragile && !failed {
            sent.flags |= Flags::CHANGES_SESSION;
        }
        let still_owes = stranger && self.owes_login(owner) && class != Class::Reset;
        let client = &mut self.clients[owner];
        if still_owes && failed {
            client.standing_mut().note_refusal();
        } else if still_owes {
            // The password may be gone, which admission must say. This link has confirmed no role.
            self.pool.retire(key, &mut self.cx);
            self.admission.renew(client);
        }
        if matches!(class, Class::Reply | Class::Reset) && answer != write::QUEUED && !failed {
            let muted =
                (class == Class::Reset && skipping) || client.session().replies() != Replies::On;
            sent.flags.set(Flags::MUTED, muted);
        }
        if client.route().own() == Some(key) && client.session().marks_link() {
            self.pool[key].note_session_state();
        }
        instead
    }

    /// Applies each command of a transaction by its element of EXEC's reply.
    fn apply_results(
        &mut self,
        key: LinkKey,
        owner: ClientKey,
        transaction: &Transaction,
        answer: &[u8],
    ) -> Vec<u8> {
        let (header, body) = reply::split_aggregate(answer);
        let (mut requests, mut rewritten) = (Request::each(transaction.queued()), header.to_vec());
        for element in reply::frames(body) {
            // An earlier command of the same transaction may have closed the client.
            let answers = !element.starts_with(b">") && !self.clients[owner].is_closed();
            let instead = answers
                .then(|| requests.next())
                .flatten()
                .and_then(|request| {
                    let effect = self.clients[owner].change_session(|session| {
                        session.apply(request.command(), request, element)
                    });
                    self.apply_effect(key, owner, effect, request, element)
                });
            rewritten.extend_from_slice(instead.as_deref().unwrap_or(element));
        }
        rewritten
    }

    fn apply_effect(
        &mut self,
        key: LinkKey,
        owner: ClientKey,
        effect: Effect,
        request: Request<'_>,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let (client, link, cx) = (&mut self.clients[owner], &mut self.pool[key], &mut self.cx);
        match effect {
            Effect::None | Effect::Executed(_) => {}
            Effect::Identity => return self.apply_identity(key, owner, request, answer),
            Effect::Reset => self.apply_reset(key, owner),
            Effect::Kill => return self.ids.handle_kill(owner, request, answer, cx),
            Effect::Cursor => return self.cursors.tag(request, answer, link.node()),
            Effect::Description => {
                return self
                    .ids
                    .describe(client, link, request.command(), answer, cx);
            }
            Effect::Waited if client.writes_mut().end_wait(wait::is_met(request, answer)) => {}
            Effect::Waited => return Some(wait::timed_out(request.command(), false).to_vec()),
            Effect::ScriptsFlushed => self.shared.scripts().flush(),
            Effect::Tracking => self.ids.handle_tracking(client),
            Effect::Library => link.note_library(),
            Effect::Residue => link.note_session_state(),
            Effect::Silence => return Some(Vec::new()),
        }
        None
    }

    /// Applies an AUTH, HELLO or SELECT. Returns what to send in place of the reply.
    fn apply_identity(
        &mut self,
        key: LinkKey,
        owner: ClientKey,
        request: Request<'_>,
        answer: &[u8],
    ) -> Option<Vec<u8>> {
        let (client, cx, class) = (
            &mut self.clients[owner],
            &mut self.cx,
            request.command().class(),
        );
        let (own, owed) = (
            client.route().own() == Some(key),
            self.pool.profile_of(client).owes_login(),
        );
        let change = self.pool.profile_of(client).after(class, request);
        if reply::is_error(answer) {
            let partial = class == Class::Hello
                && request.count() > 2
                && change.is_none_or(|change| !change.atomic);
            if own && partial {
                self.pool[key].note_session_state();
                self.pool.retire(key, cx);
            }
            return None;
        }
        let change = change?;
        if change.profile.login.is_oversized() {
            self.pool.close(key, Loss::Dropped, cx);
            client.close(CloseReason::RequestLimit, cx);
            return None;
        }
        if change.logs_in {
            self.shared.scripts().note_login(&change.profile.login);
        }
        let profile = self.pool.profiles_mut().intern(change.profile);
        self.pool.move_client(client, profile);
        if let Some(name) = change.name {
            let set_name = write::request(&[b"CLIENT".as_slice(), b"SETNAME", name]);
            client.change_session(|session| session.set(Request(&set_name)));
        }
        if own {
            self.pool.move_link(key, profile, cx);
            if change.logs_in {
                self.pool[key].confirmation_mut().set_forbidden(false);
            }
            // A RESP2 subscriber's link takes no other command.
            let confined = client.session().is_subscribed() && !self.pool.link_profile(key).resp3;
            if (owed || (change.logs_in && self.safety.guard().is_armed())) && !confined {
                self.confirm_role(key);
            }
        }
        let server_id = reply::field(answer, "id").filter(|_| class == Class::Hello)?;
        let own = self.clients[owner].route().own().map(|own| &self.pool[own]);
        Some(reply::replace(
            answer,
            server_id,
            &write::integer(self.ids.id_of(owner, own, &mut self.cx)),
        ))
    }

    /// After a RESET, Redis must judge the client again.
    fn apply_reset(&mut self, key: LinkKey, owner: ClientKey) {
        let client = &mut self.clients[owner];
        let replica = self.pool.profile_of(client).replica.clone();
        let profile = self.pool.profiles_mut().intern(Profile {
            replica,
            ..Profile::default()
        });
        self.pool.move_client(client, profile);
        self.admission.renew(client);
        self.ids.handle_tracking(client);
        let sought = self.ids.is_sought(owner);
        if sought {
            // Others still refer to it by its id, and may be about to name this link.
            client.change_session(Session::pin);
        }
        self.pool.move_link(key, profile, &mut self.cx);
        self.pool[key].confirmation_mut().set_forbidden(false);
        match self.pool[key].has_session_state() && !sought {
            true => self.pool.retire(key, &mut self.cx),
            false => self.confirm_role(key),
        }
    }

    fn after_read(&mut self, key: LinkKey) {
        let (link, cx) = (&mut self.pool[key], &mut self.cx);
        self.sweeps.note_activity();
        link.after_read(cx);
        if link.node().is_master {
            self.upstream.outage_mut().note_answer(cx.now);
        }
        let (usage, profile, drained) = (link.usage(), link.profile(), link.log().is_empty());
        match (link.phase(), usage) {
            (Phase::Handshake, _) => {
                self.pool.note_answer(key, cx);
                drained.then(|| self.finish_handshake(key));
            }
            _ if !drained => {}
            (Phase::Retiring, _) => return self.pool.close(key, Loss::Dropped, cx),
            (Phase::Parting, _) => return self.pool.close(key, Loss::Switched, cx),
            (_, Use::Owned(owned)) if !self.clients[owned.client()].inbox().is_empty() => {
                cx.schedule.wake(owned.client())
            }
            (_, Use::Admission) => cx.schedule.wake_waiting(WaitFor::Admission),
            (_, Use::Lent) => self.pool.take_back(key, cx),
            _ => {}
        }
        if drained && matches!(usage, Use::Shared(_) | Use::Spare | Use::Lent) {
            login::next_turn(profile, &mut self.cx);
        }
        self.pace(key);
        let link = &self.pool[key];
        if let Some(reader) = link
            .reader()
            .filter(|_| link.owner().is_some() || link.framer().is_mid_frame())
        {
            self.recharge(reader);
        }
    }
}

/// Whether a reply may be passed on before all of it has come.
fn may_stream(sent: Sent, session: &Session) -> bool {
    match (sent.mode, sent.command.class()) {
        _ if sent.flags.contains(Flags::NAMES_ROLE) && !sent.writes() => false,
        (Mode::Plain, _) => true,
        (Mode::Queued | Mode::SetInfo, _) => false,
        (Mode::Exclusive, Class::Exec) => {
            !session.transaction().is_some_and(Transaction::is_special)
        }
        (Mode::Exclusive, class) => {
            class.is_inert()
                || matches!(
                    class,
                    Class::Scan { .. } | Class::Admin | Class::Unknown | Class::Fragile
                )
        }
    }
}
