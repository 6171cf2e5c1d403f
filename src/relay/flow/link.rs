//! Finds a link for each request, and brings new links from connected to ready.

use crate::command::Class;
use crate::relay::client::{FirstLogin, Life, Stage};
use crate::relay::errors;
use crate::relay::feature::{Admission, Rewriter, read_only};
use crate::relay::handshake::{self, Hello, Replayed};
use crate::relay::key::{ClientKey, LinkKey, ProfileKey};
use crate::relay::login::{self, Venue};
use crate::relay::plan::Job;
use crate::relay::pool::{Loss, Phase, Replay, Service, Use};
use crate::relay::routing::{self, Choice};
use crate::relay::safety::fate;
use crate::relay::schedule::{Stall, WaitFor};
use crate::relay::{Event, Relay};
use crate::resp::error::{self, ServerError};
use crate::resp::write;
use crate::session::Needs;
use crate::session::tracking::Tracking;
use crate::stats::CloseReason;

impl Relay {
    #[inline(always)]
    pub(super) fn link_for(&mut self, key: ClientKey, job: &Job) -> Result<LinkKey, Stall> {
        let client = &self.clients[key];
        let choice = routing::choose(client, job, &self.pool, self.reply_limit.get(), self.cx.now)?;
        let profile = match job.class() {
            _ if matches!(choice, Choice::Follow(_)) || client.session().needs_link() => {
                client.profile()
            }
            // A busy server refuses SELECT, and a remedy needs no database.
            _ if job.is_urgent() => self
                .pool
                .profiles_mut()
                .with(client.profile(), |profile| profile.database = 0),
            Class::Scan { .. } if self.policy.read_only => {
                read_only::scan_profile(client, &mut self.pool, &self.upstream)
            }
            _ => client.profile(),
        };
        let link = match choice {
            Choice::Follow(link) => return Ok(link),
            Choice::Own => return self.own_link(key, profile, job.is_urgent()),
            Choice::Shared(lane) => {
                self.pool
                    .shared_link(profile, lane, &self.upstream, &mut self.cx)?
            }
        };
        if !self.reply_limit.is_settled() {
            let (link, profile) = self.pool.with_profile(link);
            self.reply_limit.ask(link, profile, &mut self.cx)?;
        }
        Ok(link)
    }

    /// For the AUTH, HELLO or SELECT at the head of a client's inbox.
    pub(super) fn link_for_login(&mut self, key: ClientKey) -> Result<LinkKey, Stall> {
        match login::find_venue(
            &mut self.clients[key],
            &mut self.pool,
            &self.upstream,
            &mut self.cx,
        )? {
            Venue::Link(link) => Ok(link),
            Venue::Own { profile, alone } => {
                let own = self.own_link(key, profile, false)?;
                if alone && !self.pool[own].log().is_empty() {
                    Err(Stall::Reply)
                } else {
                    Ok(own)
                }
            }
        }
    }

    /// The client's own link, with its session on it.
    pub(super) fn own_link(
        &mut self,
        key: ClientKey,
        profile: ProfileKey,
        urgent: bool,
    ) -> Result<LinkKey, Stall> {
        let unfit = |own: &LinkKey| {
            self.pool[*own].profile() != profile || self.pool[*own].is_half_closed()
        };
        if let Some(own) = self.clients[key].route().own().filter(unfit) {
            self.release_link(key);
            if self.clients[key].route().own().is_some() {
                if self.clients[key].is_settled() {
                    self.pool.close(own, Loss::Dropped, &mut self.cx);
                }
                return Err(Stall::Reply);
            }
        }
        let own = match self.clients[key].route().own() {
            Some(own) => own,
            None => {
                // Without a link for logins, no new client could come in.
                let urgent = urgent || self.pool.profiles().get(profile).owes_login();
                let own = self.pool.assign(
                    &mut self.clients[key],
                    profile,
                    urgent,
                    &self.upstream,
                    &mut self.cx,
                )?;
                if self.pool[own].is_ready() {
                    self.finish_handshake(own);
                }
                own
            }
        };
        // A link that does not answer its probe may be dead, and a write on it would be in doubt.
        let link = &self.pool[own];
        match link.is_ready() && !(link.is_stalled(self.cx.now) && link.owes_only_probes()) {
            true => Ok(own),
            false => Err(self.upstream.stall(WaitFor::OwnLink)),
        }
    }

    /// Gives a link to a client that must be on the master even while it sends nothing.
    pub(super) fn stay_present(&mut self, key: ClientKey, stall: Stall) {
        let client = &self.clients[key];
        let (profile, own) = (client.profile(), client.route().own());
        let due = match stall {
            Stall::Input => own.is_none_or(|own| self.pool[own].profile() != profile),
            Stall::Held(_) | Stall::Link(WaitFor::Scripts) => {
                client.route().links().next().is_none()
            }
            Stall::Reply | Stall::Link(_) => false,
        };
        let rewatches = client.session().carries_watch() && self.upstream.is_open();
        if !due || !(client.session().is_present() || rewatches) {
            return;
        }
        let withdrawn = self.topology().demotion_due && client.blocking().is_some();
        if withdrawn && stall.is_held() && client.session().loses_nothing_with_its_link() {
            return;
        }
        if client.life() != Life::Open {
            // The client is leaving, so publishers need not wait for it.
            return self.handover.note_restored(key, &mut self.cx);
        }
        let allowed = (self.upstream).allows(self.pool.profile_of(client), Needs::default());
        let link = match self.clients[key].hold().retry_at(self.cx.now) {
            _ if !allowed => Err(Stall::Held(WaitFor::Master)),
            Some(time) => return self.cx.schedule.set_alarm(key, time),
            None => self.own_link(key, profile, false),
        };
        match link {
            Err(stall) if errors::shortage(stall).is_some() => {
                self.clients[key].close(CloseReason::ClientLimit, &mut self.cx)
            }
            Err(stall @ Stall::Held(_)) => self.cx.schedule.wait(key, stall),
            _ => {}
        }
    }

    /// Gives up the client's own link, if it has no more need of it.
    pub(super) fn release_link(&mut self, key: ClientKey) {
        let client = &mut self.clients[key];
        let open = client
            .route()
            .own()
            .is_some_and(|own| !self.pool[own].is_closed());
        if open && client.is_settled() && !client.session().needs_link() {
            let sought = self.ids.locate(key, None, &mut self.cx);
            self.pool.release(client, !sought, &mut self.cx);
        }
    }

    pub(in crate::relay) fn begin_handshake(&mut self, key: LinkKey) {
        self.cx.stats.links_opened += 1;
        let profile = self.pool.link_profile(key);
        let (auth, select) = (profile.login.auth(), profile.select());
        if let Some(auth) = auth {
            self.pool[key].send_internal(Service::Setup, &auth, &mut self.cx);
        }
        self.confirm_role(key);
        if let Some(select) = select {
            self.pool[key].send_internal(Service::Setup, &select, &mut self.cx);
        }
    }

    /// Keeps a link from its clients until the node has said what it is.
    pub(super) fn confirm_role(&mut self, key: LinkKey) {
        self.pool.set_phase(key, Phase::Handshake, &mut self.cx);
        let (link, profile) = self.pool.with_profile(key);
        handshake::probe(link, profile, &mut self.cx);
        if !profile.owes_login() {
            self.safety.guard().check_wait(link, &mut self.cx);
        }
    }

    pub(super) fn on_hello(&mut self, key: LinkKey, answer: &[u8]) {
        let (link, profile) = self.pool.with_profile(key);
        let (usage, passwordless) = (link.usage(), profile.owes_login());
        if usage == Use::Admission {
            self.admission.handle_hello(answer);
        }
        match handshake::judge_hello(answer, link, profile) {
            Hello::Fit(id) => {
                link.set_server_id(id);
                link.confirmation_mut().handle_hello(answer);
            }
            Hello::WrongRole => return self.reject_node(key),
            Hello::AskRole => {
                return link.send_internal(Service::Role, &write::request(&["ROLE"]), &mut self.cx);
            }
            Hello::Refused => return self.on_setup(key, answer),
            Hello::Nothing => return,
        }
        match usage {
            Use::Owned(owned) if passwordless => {
                let client = &mut self.clients[owned.client()];
                Admission::admit(client, &self.policy, &mut self.pool, &mut self.cx);
                if client.is_closed() {
                    return self.pool.close(key, Loss::Dropped, &mut self.cx);
                }
                let profile = self.pool[key].profile();
                let profile = self.pool.profiles_mut().admitted(profile);
                self.pool.move_link(key, profile, &mut self.cx);
                self.safety
                    .guard()
                    .check_wait(&mut self.pool[key], &mut self.cx);
            }
            Use::Spare if passwordless => self.pool.close(key, Loss::Dropped, &mut self.cx),
            Use::Shared(_) => self.evacuate(self.pool[key].profile()),
            Use::Admission => self.handover.recover(&mut self.upstream, &mut self.cx),
            _ => {}
        }
    }

    /// The reply to a request that sets up a link.
    pub(super) fn on_setup(&mut self, key: LinkKey, answer: &[u8]) {
        let Some(error) = ServerError::classify(answer) else {
            return;
        };
        let (profile, usage) = (self.pool[key].profile(), self.pool[key].usage());
        let owner = self.pool[key].owner();
        let private = owner.is_some() && !self.pool.link_profile(key).owes_login();
        if error == ServerError::MaxClients && private && self.pool[key].node().is_master {
            return self.pool.handle_turned_away(key, &mut self.cx);
        }
        if let Some(owner) = owner.filter(|_| error == ServerError::OutOfMemory) {
            self.handover.excuse(owner);
            (self.clients[owner].hold()).back_off_among(self.handover.excused(), self.cx.now);
            (self.cx.schedule).emit(Event::HandshakeRefused(error::loggable(answer)));
            return self.pool.close(key, Loss::Dropped, &mut self.cx);
        }
        let loss = if error.is_transient() || usage == Use::Admission {
            Loss::Broken
        } else {
            Loss::Dropped
        };
        self.pool.close(key, loss, &mut self.cx);
        if error == ServerError::Busy {
            // Clients that wait for a link are told so, as Redis would tell them.
            self.upstream.outage_mut().note_busy(profile, answer);
            return self.evacuate(profile);
        }
        let owner = owner.map(|owner| &mut self.clients[owner]);
        let login = owner.as_ref().and_then(|it| {
            it.exclusive()
                .filter(|head| head.stage() == Stage::Unsent)?
                .first_login()
        });
        // The link was opened with the credentials that its owner is about to send.
        let trying = login.is_some_and(|login| login.wanted == profile) && !error.is_transient();
        if !trying {
            self.cx
                .schedule
                .emit(Event::HandshakeRefused(error::loggable(answer)));
        }
        match (owner, login) {
            _ if error.is_transient() => {}
            (Some(owner), _) if trying => {
                let owner = owner.key();
                self.answer_head(owner, |_| answer);
            }
            (Some(owner), Some(login)) if !login.refused => {
                let refused = FirstLogin {
                    refused: true,
                    ..login
                };
                owner
                    .exclusive_mut()
                    .into_iter()
                    .for_each(|head| head.set_first_login(refused));
            }
            (Some(owner), _) => owner.close(CloseReason::ReplayRefused, &mut self.cx),
            (None, _) if matches!(usage, Use::Shared(_)) => {
                self.loader
                    .give_up(&self.pool.link_profile(key).login, &mut self.cx);
                let waiters: Vec<_> = self
                    .cx
                    .schedule
                    .waiters()
                    .waiting_for(WaitFor::SharedLink(profile))
                    .collect();
                for waiter in waiters {
                    self.clients[waiter].close(CloseReason::ReplayRefused, &mut self.cx);
                }
            }
            (None, _) => {}
        }
    }

    /// Call it when a link in its handshake owes no reply, and when a spare link gets an owner.
    pub(super) fn finish_handshake(&mut self, key: LinkKey) {
        let cx = &mut self.cx;
        let (link, profile) = self.pool.with_profile(key);
        let (usage, profile_key, shaking) = (
            link.usage(),
            link.profile(),
            *link.phase() == Phase::Handshake,
        );
        let reached = shaking && link.node().is_master;
        let mut replayed = Replayed::Whole;
        if let Some(client) = link.owner().map(|owner| &self.clients[owner]) {
            if client
                .session()
                .tracking()
                .and_then(Tracking::redirect)
                .is_some()
            {
                // Two clients may redirect to each other.
                self.ids.locate(client.key(), Some(link), cx);
            }
            let rewriter = Rewriter::new(&mut self.ids, &self.cursors, self.policy.read_only);
            replayed = handshake::replay(client, link, profile, rewriter, cx);
            if let Replayed::Awaits(target) = replayed {
                self.ids.follow(client.key(), target);
            }
            if replayed == Replayed::Whole {
                self.ids.locate(client.key(), Some(link), cx);
                let (owner, master) = (client.key(), self.upstream.topology().master.as_ref());
                if (self.handover).is_overdue(
                    owner,
                    master.and_then(|it| it.subscribers_due),
                    cx.now,
                ) {
                    self.clients[owner].close(CloseReason::MissedMessages, cx);
                }
                self.handover.note_restored(owner, cx);
            }
        }
        // A node may yet refuse the replay, and the next dial must then wait longer.
        if reached && replayed != Replayed::Sent {
            self.upstream.outage_mut().note_reached(cx);
            self.handover.recover(&mut self.upstream, cx);
        }
        if replayed != Replayed::Whole {
            return self.pool.set_phase(key, Phase::Handshake, cx);
        }
        self.pool.set_phase(key, Phase::Ready, cx);
        match usage {
            Use::Owned(owned) if shaking => {
                cx.schedule.wake(owned.client());
                self.leave_if_misdirected(owned.client(), key);
            }
            Use::Shared(_) => cx.schedule.wake_waiting(WaitFor::SharedLink(profile_key)),
            Use::Admission => cx.schedule.wake_waiting(WaitFor::Admission),
            _ => {}
        }
    }

    /// The client that this one's invalidations go to has another link, or none.
    pub(super) fn follow_redirect(&mut self, key: ClientKey) {
        let Some(own) = self.clients[key]
            .route()
            .own()
            .and_then(|own| self.pool.open(own))
        else {
            return;
        };
        let replaying = own
            .owned()
            .is_some_and(|owned| owned.replay() != Replay::Done);
        if !replaying {
            self.leave_if_misdirected(key, own.key());
        } else if *own.phase() == Phase::Handshake && own.log().is_empty() {
            self.finish_handshake(own.key());
        }
    }

    /// The node is not what this link needs. Nothing more is sent on it.
    pub(super) fn reject_node(&mut self, key: LinkKey) {
        if *self.pool[key].phase() != Phase::Retiring {
            self.avoid_node(key);
        }
        fate::unsend(&mut self.pool[key], &mut self.clients, &mut self.cx);
        self.pool.retire(key, &mut self.cx);
        self.cx
            .schedule
            .wake_waiting(WaitFor::SharedLink(self.pool[key].profile()));
    }

    /// A link's node would not serve: tries another replica, or the master again after a while.
    pub(super) fn avoid_node(&mut self, key: LinkKey) {
        let Some(replica) = self.pool.link_profile(key).replica.clone() else {
            return self.upstream.outage_mut().back_off(&mut self.cx);
        };
        if !self.upstream.replicas_mut().shun(&replica, self.cx.now) {
            return;
        }
        for client in self.clients.values_mut() {
            if self.pool.profile_of(client).replica.as_ref() == Some(&replica) {
                read_only::place(client, &mut self.pool, &self.upstream);
                self.cx.schedule.wake(client.key());
            }
        }
    }

    fn leave_if_misdirected(&mut self, key: ClientKey, own: LinkKey) {
        let client = &self.clients[key];
        let tracking = client.session().tracking().map(Tracking::latest);
        if tracking.is_some_and(|it| self.ids.is_misdirected(it, &self.pool[own], &mut self.cx)) {
            match client.blocking() {
                Some(_) => self.pool.close(own, Loss::Dropped, &mut self.cx),
                None => self.pool.retire(own, &mut self.cx),
            }
        }
    }
}
