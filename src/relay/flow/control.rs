//! What happens without a request or its reply: leases, news from other workers, the guard's
//! verdicts, and the passing of time.

use std::time::Duration;

use crate::relay::client::WithheldReply;
use crate::relay::feature::{RemoteOp, wait};
use crate::relay::handshake;
use crate::relay::key::{ClientKey, LinkKey, ProfileKey};
use crate::relay::link_health::{self, Conditions, Upkeep};
use crate::relay::plan::Planner;
use crate::relay::pool::{Lane, Loss, Use};
use crate::relay::safety::{self, Confirmed, fate};
use crate::relay::schedule::WaitFor;
use crate::relay::{Event, Relay};
use crate::session::Needs;
use crate::stats::{CloseReason, Gauges};
use crate::timing::STRAGGLERS;
use crate::topology::{Cost, Leases};

/// A client past its backlog limit is closed once it has read nothing for this long.
const STUCK: Duration = Duration::from_millis(500);

impl Relay {
    /// Does what is due, and sends what can be sent.
    pub(crate) fn advance(&mut self) {
        let now = self.cx.now;
        if now >= self.sweeps.due() {
            self.sweep();
        }
        if self
            .cx
            .schedule
            .chores()
            .due()
            .is_some_and(|due| due <= now)
        {
            self.do_chores();
        }
        self.cx.schedule.wake_due(now);
        let outage = self.upstream.outage_mut();
        if outage.redial_at().is_some_and(|time| time <= now) {
            outage.send_scouts(&mut self.cx);
        }
        let busy = outage.take_busy().inspect(|_| self.cx.schedule.wake_all());
        while let Some(key) = self.cx.schedule.next_woken() {
            if let Some(client) = self.clients.get(key) {
                let busy = busy
                    .as_ref()
                    .filter(|(_, profiles)| profiles.contains(&client.profile()));
                self.dispatch(key, busy.map(|(error, _)| &error[..]));
                self.settle();
            }
        }
        (self.handover).advance(&self.pool, &mut self.upstream, &mut self.cx);
        (self.withdrawal).advance(&mut self.pool, &self.clients, &mut self.cx);
        if self.loader.is_loading() && self.upstream.master_allows(Needs::default()) {
            self.loader
                .advance(&mut self.pool, &self.upstream, &mut self.cx);
        }
        self.settle();
    }

    /// Discovery's answer to [`crate::topology::Signal::LeaseWanted`]. Set the topology that came
    /// with it first.
    pub fn handle_leases(&mut self, leases: Leases) {
        (self.safety).handle_leases(leases, &mut self.clients, &self.upstream, &mut self.cx);
        for key in self.safety.take_leased_links(&mut self.pool, &mut self.cx) {
            self.take_input(key, true);
        }
        self.settle();
    }

    /// Carries out what clients of any worker have asked for this worker's.
    pub fn handle_mail(&mut self) {
        for (id, op) in self.ids.take_mail(&mut self.cx) {
            let client = self
                .ids
                .client(id)
                .inspect(|&key| self.cx.schedule.wake(key));
            match (op, client) {
                (RemoteOp::Moved, _) => {
                    self.cx.schedule.wake_waiting(WaitFor::Redirect(id));
                    self.ids
                        .followers(id)
                        .into_iter()
                        .for_each(|key| self.follow_redirect(key));
                }
                (RemoteOp::Pin, Some(key)) => self.pin(key),
                (RemoteOp::Flush, Some(key)) => {
                    let client = &mut self.clients[key];
                    self.ids
                        .flush_cache(client, self.pool.profile_of(client).resp3, &mut self.cx);
                }
                (RemoteOp::Kill, Some(key)) => {
                    self.clients[key].close(CloseReason::Killed, &mut self.cx)
                }
                (_, None) => {}
            }
            self.settle();
        }
    }

    /// Arms or disarms the guard as the topology says.
    pub(in crate::relay) fn follow_guard(&mut self) {
        let was_armed = self.safety.guard().is_armed();
        let terms = self
            .upstream
            .topology()
            .guard
            .filter(|_| !self.policy.read_only);
        self.safety.guard_mut().set_terms(terms, self.cx.now);
        if was_armed && terms.is_none() {
            for probe in self.pool.open_where(|link| link.usage() == Use::GuardProbe) {
                self.pool.close(probe, Loss::Dropped, &mut self.cx);
            }
            self.follow_stuck_links();
        } else if !was_armed && terms.is_some() {
            for key in self.safety.withholding() {
                let Some(client) = self.clients.get(key) else {
                    continue;
                };
                let link = client
                    .outbox()
                    .withheld()
                    .next()
                    .and_then(|reply| self.pool.open(reply.link));
                // On another client's link, the WAIT could land inside a transaction.
                if let Some(link) = link
                    .filter(|link| link.owner().is_none_or(|owner| owner == key))
                    .map(|link| link.key())
                {
                    self.safety
                        .guard()
                        .await_replicas(client, &mut self.pool[link], &mut self.cx);
                    self.pace(link);
                }
            }
        }
    }

    /// The reply to the guard's WAIT.
    pub(super) fn on_confirmation(&mut self, key: LinkKey, answer: &[u8]) {
        let (link, cx) = (&mut self.pool[key], &mut self.cx);
        let late = self.upstream.is_late(cx);
        match self.safety.guard_mut().handle_wait(link, answer, late, cx) {
            Confirmed::Pending => {}
            Confirmed::Yes => {
                for client in link.confirmation_mut().drain() {
                    if let Some(client) = self.clients.get_mut(client) {
                        self.safety.release(client, |reply| reply.link == key, cx);
                    }
                }
                if link.usage() == Use::GuardProbe {
                    self.pool.close(key, Loss::Dropped, cx);
                }
            }
            Confirmed::Forbidden { strict } => {
                fate::unsend(link, &mut self.clients, cx);
                if strict {
                    self.fail_unconfirmed(key);
                }
            }
            Confirmed::No => {
                // This link's offset is the one that the replicas must reach, so it becomes the probe.
                self.vacate(key, Use::GuardProbe, Loss::Dropped, false);
                self.fail_unconfirmed(key);
                self.watch_guard(key);
            }
        }
        self.follow_stuck_links();
    }

    /// Has a withheld pop whose link is gone confirmed on another.
    pub(super) fn reconfirm_pop(&mut self, key: ClientKey) {
        let client = &self.clients[key];
        if client
            .outbox()
            .withheld_pop()
            .is_some_and(|pop| self.pool.open(pop.link).is_none())
            && self.safety.guard().is_armed()
            && self.upstream.master_allows(Needs::default())
            && let Ok(link) = self.own_link(key, client.profile(), false)
            && !self.pool[link].log().has_barrier()
        {
            self.clients[key].outbox_mut().move_pop(link);
            self.safety.guard().await_replicas(
                &self.clients[key],
                &mut self.pool[link],
                &mut self.cx,
            );
        }
    }

    /// Holds writes while this link's WAIT is overdue or has failed.
    pub(super) fn watch_guard(&mut self, key: LinkKey) {
        let link = &mut self.pool[key];
        if self.safety.guard_mut().watch(link, &mut self.cx) {
            fate::unsend(link, &mut self.clients, &mut self.cx);
        }
        self.follow_stuck_links();
    }

    #[inline]
    fn follow_stuck_links(&mut self) {
        let stuck = self.safety.guard().is_stuck();
        if stuck != self.upstream.is_guard_stuck() {
            self.upstream.set_guard_stuck(stuck, &mut self.cx);
            self.handover.recover(&mut self.upstream, &mut self.cx);
        }
    }

    pub(super) fn fail_withheld(&mut self, key: ClientKey, lost: impl Fn(&WithheldReply) -> bool) {
        safety::fail_withheld(
            key,
            lost,
            self.policy.in_doubt,
            &mut self.clients,
            &mut self.pool,
            &mut self.cx,
        );
    }

    #[inline(never)]
    fn sweep(&mut self) {
        let slow = self.sweeps.begin(self.cx.now);
        let before = self.cx.stats.gauges;
        self.cx.stats.gauges = Gauges {
            clients: before.clients,
            ..Gauges::default()
        };
        let mut unsettled = false;
        for _ in 0..self.cx.schedule.watched().len() {
            if let Some(key) = self
                .cx
                .schedule
                .watched()
                .pop()
                .filter(|&key| self.clients.contains_key(key))
            {
                unsettled |= self.sweep_client(key);
            }
        }
        let conditions = Conditions {
            recheck_wait: slow && self.safety.guard().is_armed(),
            gate_open: self.upstream.is_open(),
            gate_shut: !self.upstream.master_allows(Needs::default()),
            short_of_room: self.pool.is_short_of_room(),
        };
        self.pool.capacity_mut().age(self.cx.now);
        self.pool.ask_for_room(&mut self.cx);
        for key in self.pool.open_where(|_| true) {
            unsettled |= self.sweep_link(key, conditions);
        }
        self.cx.stats.gauges.guard_stuck = usize::from(self.upstream.is_guard_stuck());
        self.upstream.outage_mut().send_scouts(&mut self.cx);
        if self.upstream.outage().is_unreachable() {
            self.look_for_master();
        } else if self.upstream.is_open() {
            self.pool.release_descriptors();
        }
        if self.upstream.replicas_mut().pardon(self.cx.now) {
            self.follow_replicas();
        }
        if slow {
            self.trim();
        }
        let held = |key| {
            self.clients
                .get(key)
                .map_or(0, |client| client.charge().requests)
        };
        self.budget.sweep(held, &mut self.cx);
        self.settle();
        unsettled |= self.upstream.outage().is_unreachable() || self.upstream.is_guard_stuck();
        unsettled |= self.budget.is_throttling() || self.loader.is_loading();
        let stats = &self.cx.stats;
        self.sweeps.end(
            unsettled,
            stats.gauges != before || stats.cost != Cost::default(),
        );
    }

    /// Returns whether the client needs another look soon.
    fn sweep_client(&mut self, key: ClientKey) -> bool {
        let (client, cx) = (&mut self.clients[key], &mut self.cx);
        let stuck = client
            .outbox()
            .jammed_since()
            .is_some_and(|since| cx.has_passed(since, STUCK));
        if stuck && client.outbox().sendable().len() >= self.policy.limits.client_backlog {
            client.evict(CloseReason::BacklogLimit, cx);
        }
        if client.outbox().has_withheld() {
            self.expire_withheld(key);
        }
        self.run_teardown();
        self.recharge(key);
        let (client, gauges) = (&self.clients[key], &mut self.cx.stats.gauges);
        // What is on a shared link is within the client's window, and an exclusive request counts once.
        let on_own = client.route().own().is_some() && client.exclusive().is_none();
        let held = client.inbox().len()
            + if on_own {
                client.route().in_flight().1
            } else {
                0
            };
        gauges.held_bytes += held;
        gauges.held_clients += usize::from(client.stall().is_held());
        gauges.backlog_bytes += client.outbox().len();
        let blocked = client.is_head_taken() && client.exclusive_request().0.len() == held;
        let unsettled = (held > 0 && !blocked) || client.outbox().len() > 0;
        if unsettled || client.charge() != Default::default() {
            self.cx.schedule.watch(key);
        }
        unsettled
    }

    /// Gives up on withheld replies that nothing has proved safe in time.
    fn expire_withheld(&mut self, key: ClientKey) {
        let overdue = self.safety.is_overdue(&self.upstream, self.cx.now);
        self.fail_withheld(key, |reply| !reply.pop && overdue(reply));
        self.reconfirm_pop(key);
        // With no new master to ask again, withholding the element would lose it for certain.
        self.safety.release(
            &mut self.clients[key],
            |reply| reply.pop && overdue(reply),
            &mut self.cx,
        );
    }

    /// Returns whether the link needs another look soon.
    fn sweep_link(&mut self, key: LinkKey, conditions: Conditions) -> bool {
        let Some(link) = self.pool.open(key) else {
            return false;
        };
        let (gauges, profile) = (&mut self.cx.stats.gauges, link.profile());
        match link.usage() {
            Use::Owned(_) | Use::Spare | Use::Lent => gauges.private_links += 1,
            Use::Shared(_) | Use::Admission | Use::GuardProbe => gauges.shared_links += 1,
        }
        let upkeep = link_health::judge(link, &self.pool, &self.clients, conditions, &self.cx);
        let cx = &mut self.cx;
        match upkeep {
            Upkeep::Nothing if cx.has_passed(link.used_at(), STRAGGLERS) => self.pool[key].trim(),
            Upkeep::Nothing | Upkeep::Watch => {}
            Upkeep::Close(loss) => {
                self.learn_fates(key);
                self.pool.close(key, loss, &mut self.cx);
            }
            Upkeep::Probe => self.probe(key),
            Upkeep::TakeBack => self.pool.take_back(key, cx),
            Upkeep::Bypass(_) if fate::movable(link).is_empty() => {}
            Upkeep::Bypass(lane) => self.seek_bypass(profile, lane),
            Upkeep::CheckWait => self.safety.guard().check_wait(&mut self.pool[key], cx),
            Upkeep::TimeOut(owner) => {
                self.pool.close(key, Loss::Dropped, cx);
                self.run_teardown();
                let resp3 = self.pool.profile_of(&self.clients[owner]).resp3;
                self.answer_head(owner, |job| wait::timed_out(job.command, resp3));
            }
        }
        if self.safety.guard().is_armed() {
            self.watch_guard(key);
        }
        self.run_teardown();
        upkeep != Upkeep::Nothing
    }

    fn seek_bypass(&mut self, profile: ProfileKey, lane: Lane) {
        if let Ok(other) = self
            .pool
            .shared_link(profile, lane, &self.upstream, &mut self.cx)
            && !self.pool[other].is_stalled(self.cx.now)
        {
            self.probe(other);
        }
    }

    fn probe(&mut self, key: LinkKey) {
        let (link, profile) = self.pool.with_profile(key);
        handshake::probe(link, profile, &mut self.cx);
    }

    /// Keeps trying while requests fail at once, so that the first after the outage succeeds.
    fn look_for_master(&mut self) {
        if !self.upstream.master_allows(Needs::default()) {
            return;
        }
        let idle = self
            .admission
            .link()
            .filter(|&key| self.pool[key].is_ready() && self.pool[key].log().is_empty());
        match idle {
            Some(key) if self.upstream.outage().is_failing() => self.probe(key),
            // An open link says nothing about whether a new one can be opened.
            Some(_) => {}
            None => {
                let profile = self.pool.profiles().initial();
                let _ =
                    self.admission
                        .open_link(profile, &mut self.pool, &self.upstream, &mut self.cx);
            }
        }
    }

    /// Gives back what has gone unused for a second.
    fn trim(&mut self) {
        self.cx.buffers.trim();
        // Under the guard no lease comes, which would take the served clients off the list.
        self.safety
            .release_leased(&mut self.clients, &self.upstream, &mut self.cx);
        if self.budget.is_burst_over() {
            self.cx.schedule.emit(Event::MemoryFreed);
        }
        self.planner = Planner::default();
        self.reply_limit.age(self.cx.now);
        let waiters = self.cx.schedule.waiters();
        let unsought: Vec<_> = self
            .pool
            .profiles()
            .keys()
            .filter(|&key| !waiters.any_for(WaitFor::Login(key)))
            .collect();
        unsought
            .into_iter()
            .for_each(|key| self.pool.profiles_mut().forget_if_unused(key));
    }
}
