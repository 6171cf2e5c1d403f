//! Draws the consequences of a client or a link that has ended.
//!
//! What is done here may end other clients and links. They are marked and queued, never torn down
//! from inside, so each teardown finds the state whole.

use crate::command::Class;
use crate::relay::budget::Charge;
use crate::relay::client::{Life, Stage};
use crate::relay::errors::{self, HELD_LIMIT, IN_DOUBT};
use crate::relay::feature::{read_only, wait, watches};
use crate::relay::key::{ClientKey, LinkKey, ProfileKey};
use crate::relay::pool::{Entry, Lane, Loss, Replay, Service, Use};
use crate::relay::safety::{self, fate};
use crate::relay::schedule::{Teardown, WaitFor};
use crate::relay::{Event, Relay, login};
use crate::session::Session;
use crate::stats::CloseReason;
use crate::topology::Signal;

impl Relay {
    #[inline]
    pub(in crate::relay) fn run_teardown(&mut self) {
        if self.cx.schedule.has_teardown() {
            self.drain_teardown();
        }
    }

    /// Frees a closed client that has no socket and no request on a link.
    pub(in crate::relay) fn forget_if_done(&mut self, key: ClientKey) {
        let client = &mut self.clients[key];
        if client.life() != Life::Gone || client.route().busy().is_some() {
            return self.recharge(key);
        }
        self.budget.charge(client, Charge::default(), &mut self.cx);
        self.pool.remove_client(client);
        self.clients.remove(key);
    }

    /// Closes the clients that hold the most, until this worker is within its share of each total.
    #[cold]
    pub(in crate::relay) fn shed_memory(&mut self) {
        for limit in 0.. {
            // What other workers hold may have shrunk, and spare buffers go before any client.
            self.cx.buffers.clear();
            self.budget.publish(&mut self.cx);
            let Some(excess) = self.budget.excess(limit) else {
                break;
            };
            if excess.is_empty() {
                continue;
            }
            let holders = self
                .cx
                .schedule
                .watched()
                .iter()
                .filter_map(|key| self.clients.get(key));
            let holders =
                holders.map(|client| (client, !self.pool.profile_of(client).owes_login()));
            for (key, reason) in excess.victims(holders) {
                match reason {
                    CloseReason::HeldLimit => {
                        self.clients[key].refuse(reason, HELD_LIMIT, &mut self.cx)
                    }
                    _ => self.clients[key].evict(reason, &mut self.cx),
                }
                self.run_teardown();
                self.recharge(key);
            }
        }
    }

    /// Takes every client's requests off a link, and its owner's session with them. `cut_off` says
    /// that the link was working until the server or the network ended it.
    pub(super) fn vacate(&mut self, key: LinkKey, usage: Use, loss: Loss, cut_off: bool) {
        let (link, cx) = (&self.pool[key], &mut self.cx);
        let owned = link.owned().copied();
        let mut owner = owned.map(|owned| &mut self.clients[owned.client()]);
        if let Some(client) = owner.as_deref_mut() {
            if cut_off && !link.is_half_closed() && !client.is_closed() {
                self.ids.handle_cut(client, cx);
            }
            if let Some(reason) = fate::cannot_move(client, link, cut_off, cx) {
                // Redis has given up the blocked command without a word.
                if let Some(sent) = fate::unanswered(link)
                    .filter(|sent| reason == CloseReason::Drain && !sent.is_muted())
                {
                    client.push_reply(
                        wait::timed_out(sent.command, self.pool.profile_of(client).resp3),
                        cx,
                    );
                }
                client.close(reason, cx);
            }
            self.ids.locate(client.key(), None, cx);
        }
        self.pool.disown(key, owner, usage, cx);
        self.recall(key, loss, |_| true);
        if let Some(owned) = owned {
            let client = &mut self.clients[owned.client()];
            watches::lose_link(client, &mut self.cx);
            if owned.replay() != Replay::Session && !client.is_closed() {
                self.ids
                    .invalidate(client, self.pool.profile_of(client).resp3, &mut self.cx);
            }
            if self.policy.read_only {
                read_only::place(client, &mut self.pool, &self.upstream);
            }
            self.cx.schedule.wake(owned.client());
        }
    }

    /// Takes clients' entries off a link, and gives each request its fate.
    pub(super) fn recall(&mut self, key: LinkKey, loss: Loss, chosen: impl Fn(&Entry) -> bool) {
        let owed_since = self.pool[key].active_at();
        let recall =
            self.pool[key].recall(|entry, _| chosen(entry), &mut self.clients, &mut self.cx);
        for recalled in recall.iter().filter(fate::is_in_doubt) {
            if let Some(sent) = recalled.entry.request() {
                let answer = errors::failure(recalled.request, sent.preface, IN_DOUBT);
                self.learn_scripts(sent, Some(recalled.request), key, &answer);
            }
        }
        for (client, requests) in fate::by_client(&recall) {
            let client = &mut self.clients[client];
            let sent = client
                .exclusive()
                .is_some_and(|head| head.stage() == Stage::Sent);
            if sent && client.exclusive_request().command().class() == Class::Kill {
                // No reply will say whom it killed, so nobody need wait for one.
                (self.ids).handle_kill(
                    client.key(),
                    client.exclusive_request(),
                    IN_DOUBT,
                    &mut self.cx,
                );
            }
            if loss != Loss::Dropped && client.blocking().is_none() {
                self.upstream.outage_mut().note_stall(owed_since);
            }
            fate::settle(client, &requests, loss, self.policy.in_doubt, &mut self.cx);
        }
        recall.discard(&mut self.cx.buffers);
        if self.pool[key].is_paused() {
            self.pace(key);
        }
    }

    /// The node answers on another link, so reads that are stuck behind one client's trouble go there.
    pub(super) fn evacuate(&mut self, profile: ProfileKey) {
        let lanes =
            [Lane::General, Lane::Reads].map(|lane| self.pool.profiles().shared(profile, lane));
        for key in lanes.concat() {
            let link = &mut self.pool[key];
            if link.is_ready() && link.is_stalled(self.cx.now) {
                fate::unsend(link, &mut self.clients, &mut self.cx);
                let movable = fate::movable(link);
                if !movable.is_empty() {
                    self.recall(key, Loss::Dropped, |entry| {
                        entry.client().is_some_and(|it| movable.contains(&it))
                    });
                }
            }
        }
    }

    /// Declares in doubt the writes that this link's WAIT can no longer confirm.
    pub(super) fn fail_unconfirmed(&mut self, key: LinkKey) {
        if !self.safety.guard().is_armed() {
            return;
        }
        for client in self.pool[key].confirmation().clients().to_vec() {
            let (clients, pool) = (&mut self.clients, &mut self.pool);
            safety::fail_withheld(
                client,
                |it| it.link == key && !it.pop,
                self.policy.in_doubt,
                clients,
                pool,
                &mut self.cx,
            );
        }
    }

    #[inline(never)]
    fn drain_teardown(&mut self) {
        while let Some(teardown) = self.cx.schedule.next_teardown() {
            match teardown {
                Teardown::Client(key) => self.tear_down_client(key),
                Teardown::Link { key, loss, opened } => self.tear_down_link(key, loss, opened),
                Teardown::Ownership(key) => self.release_link(key),
                Teardown::FirstLogin(key, wanted) => {
                    login::end_first(key, wanted, &self.clients, &mut self.pool, &mut self.cx)
                }
            }
        }
    }

    fn tear_down_client(&mut self, key: ClientKey) {
        self.release_link(key);
        if let Some(own) = self.clients[key].route().own() {
            self.pool.close(own, Loss::Dropped, &mut self.cx);
        }
        self.clients[key].change_session(|session| *session = Session::EMPTY);
        self.ids.remove(key, &mut self.cx);
        self.handover.note_restored(key, &mut self.cx);
        self.resume_links_of(key);
    }

    fn tear_down_link(&mut self, key: LinkKey, loss: Loss, opened: bool) {
        let (link, cx) = (&self.pool[key], &mut self.cx);
        let (usage, profile) = (link.usage(), link.profile());
        let owed = |service| {
            link.log()
                .entries()
                .iter()
                .filter(|entry| entry.service() == Some(service))
                .count()
        };
        if let scripts @ 1.. = owed(Service::ScriptLoad) {
            self.loader.handle_loss(scripts, cx);
        }
        if owed(Service::ReplyLimit) > 0 {
            self.reply_limit.handle_loss(cx);
        }
        if let Some(client) = link
            .framer()
            .stream()
            .and_then(|stream| self.clients.get_mut(stream.to?))
        {
            client.close(CloseReason::PartlyAnswered, cx);
        }
        let broke = loss == Loss::Broken && !link.is_half_closed();
        cx.stats.links_failed += u64::from(broke);
        match (broke, opened) {
            (true, true) => cx.schedule.emit(Event::Signal(Signal::Suspect)),
            (true, false) => self.avoid_node(key),
            (false, _) => {}
        }
        self.vacate(key, Use::Spare, loss, loss == Loss::Broken && opened);
        self.fail_unconfirmed(key);
        self.watch_guard(key);
        match usage {
            Use::Admission => self.admission.handle_loss(&mut self.cx),
            Use::Shared(_) => self.cx.schedule.wake_waiting(WaitFor::SharedLink(profile)),
            Use::Spare | Use::Lent => login::next_turn(profile, &mut self.cx),
            Use::Owned(_) | Use::GuardProbe => {}
        }
    }
}
