//! Follows a new topology: the start and the end of a hold, and the move to another master.

use std::sync::Arc;

use crate::relay::Relay;
use crate::relay::feature::read_only;
use crate::relay::key::LinkKey;
use crate::relay::pool::{Aux, Entry, Loss, Origin, Phase};
use crate::relay::safety::fate;
use crate::relay::schedule::Chore;
use crate::relay::upstream::Withdrawal;
use crate::resp::write;
use crate::session::Session;
use crate::stats::CloseReason;
use crate::timing::STRAGGLERS;
use crate::topology::{Gate, Master, Topology};

impl Relay {
    pub(crate) fn set_topology(&mut self, topology: Arc<Topology>) {
        if (topology.master.as_ref()).is_some_and(|it| it.generation != self.upstream.generation())
        {
            for key in self.pool.open_where(|link| link.unleased_since().is_some()) {
                self.learn_fates(key);
            }
        }
        let former = self.upstream.set_topology(Arc::clone(&topology));
        let generation = self.upstream.generation();
        let replaced = (former.master.as_ref()).filter(|master| master.generation != generation);
        self.cursors.set_generation(generation);
        if let Some(master) = replaced {
            self.switch(master);
        }
        if former.room != topology.room || replaced.is_some() {
            self.pool.set_room(topology.room, &mut self.cx);
            let rest = Topology {
                room: topology.room,
                ..(*former).clone()
            };
            if rest == *topology {
                return;
            }
        }
        if replaced.is_some() {
            self.pool.capacity_mut().handle_switch(self.cx.now);
        }
        self.sweeps.note_activity();
        self.follow_guard();
        let address = |topology: &Topology| topology.master.as_ref().map(|it| it.address.clone());
        if former.gate != topology.gate
            || replaced.is_some()
            || address(&former) != address(&topology)
        {
            self.follow_gate(former.gate);
        }
        if topology.demotion_due != former.demotion_due && !self.policy.read_only {
            self.withdrawal = Withdrawal::new(topology.demotion_due, &self.pool);
        }
        (self.safety).release_leased(&mut self.clients, &self.upstream, &mut self.cx);
        if self.policy.read_only {
            self.follow_replicas();
        }
        self.cx.schedule.wake_all();
        self.settle();
    }

    #[inline(never)]
    pub(super) fn do_chores(&mut self) {
        for chore in self.cx.schedule.chores_mut().take_slice(self.cx.now) {
            match chore {
                Chore::Leave(link) => self.leave(link),
                Chore::Wake(client) => self.cx.schedule.wake(client),
            }
        }
        self.run_teardown();
    }

    /// Moves clients off the nodes that they should leave, and onto replicas that have come.
    pub(super) fn follow_replicas(&mut self) {
        let replicas = self.upstream.replicas();
        let should_leave =
            |replica: &Option<Arc<_>>| replica.as_ref().is_some_and(|it| !replicas.is_usable(it));
        for client in self.clients.values_mut() {
            // A tracker and the client that it redirects to must come together again.
            let paired = self.ids.is_sought(client.key())
                || (client.session().tracking()).is_some_and(|it| it.redirect().is_some());
            if paired
                || client.route().own().is_none()
                || should_leave(&self.pool.profile_of(client).replica)
            {
                read_only::place(client, &mut self.pool, &self.upstream);
            }
            if paired {
                self.cx.schedule.wake(client.key());
            }
        }
        for key in self
            .pool
            .open_where(|link| should_leave(&self.pool.link_profile(link.key()).replica))
        {
            self.pool.close(key, Loss::Dropped, &mut self.cx);
        }
        self.cx.schedule.wake_all();
    }

    fn follow_gate(&mut self, former: Gate) {
        self.upstream.outage_mut().note_reached(&mut self.cx);
        self.handover.recover(&mut self.upstream, &mut self.cx);
        for key in self.pool.open_where(|_| !self.upstream.is_open()) {
            fate::unsend(&mut self.pool[key], &mut self.clients, &mut self.cx);
            self.pace(key);
        }
        if self.policy.read_only {
            return;
        }
        if former.held_since() != self.upstream.topology().gate.held_since() {
            self.handover.follow_hold(&self.upstream, &self.pool);
        }
        let watchers = self
            .clients
            .values()
            .filter(|it| it.session().watched().is_some());
        let chores = watchers.map(|client| Chore::Wake(client.key())).collect();
        self.cx.schedule.chores_mut().add(chores, self.cx.now);
    }

    /// No lease will come for what the link has read. Its reads are sent again, but among the replies
    /// may be the refusals of writes, which would otherwise be in doubt, and where an XREAD's `$` stands.
    pub(super) fn learn_fates(&mut self, key: LinkKey) {
        let Some(link) = (self.pool.open(key)).filter(|it| it.unleased_since().is_some()) else {
            return;
        };
        let session = link.owner().map(|owner| self.clients[owner].session());
        let is_anchor = |entry: &Entry| matches!(entry.origin, Origin::For(_, Aux::Anchor));
        if (link.owes_write() || link.log().entries().iter().any(is_anchor))
            && session.is_none_or(Session::loses_nothing_with_its_link)
        {
            self.take_input(key, true);
        }
    }

    fn switch(&mut self, former: &Master) {
        self.handover.report(&mut self.upstream, &mut self.cx);
        let topology = Arc::clone(self.upstream.topology());
        let successor =
            (topology.master.as_ref()).filter(|it| it.generation == former.generation + 1);
        let survived_until = successor.and_then(|master| master.survived_until);
        for key in self.safety.withholding() {
            if let Some(client) = self.clients.get_mut(key) {
                self.safety.release(
                    client,
                    |reply| Some(reply.answered_at) <= survived_until,
                    &mut self.cx,
                );
                self.fail_withheld(key, |_| true);
            }
        }
        self.run_teardown();
        let acknowledged_at = self.safety.take_last_acknowledged();
        self.leave_master();
        for client in self.clients.values_mut() {
            (client.writes_mut()).handle_switch(acknowledged_at <= survived_until);
            client.hold().retry_now();
            // A whole master has come and gone without this subscriber.
            let passed_over = (successor.is_none() && client.session().is_subscribed())
                || (self.handover).is_overdue(client.key(), former.subscribers_due, self.cx.now);
            if passed_over && !self.policy.read_only {
                client.close(CloseReason::MissedMessages, &mut self.cx);
            }
        }
        self.run_teardown();
        self.upstream.outage_mut().stop_failing();
        self.upstream.outage_mut().note_reached(&mut self.cx);
        if !self.policy.read_only {
            (self.handover).begin(&self.clients, &self.upstream, acknowledged_at, &mut self.cx);
        }
        self.reply_limit.handle_switch();
        self.loader.mark_stale(&mut self.cx);
        // Starts on the scripts before any request needs them.
        let _ = self.loader.await_loaded(&self.upstream);
    }

    /// Ends the links to the former master: at once those that clients wait on, and in turn the
    /// private ones that are at rest, of which there may be thousands.
    fn leave_master(&mut self) {
        let mut resting = Vec::new();
        for key in self.pool.open_where(|link| link.node().is_master) {
            let link = &self.pool[key];
            let reader = link.framer().stream().and_then(|stream| stream.to);
            if let Some(reader) = reader {
                // Cutting a reply short would cost its client the connection.
                let phase = Phase::Finishing(self.cx.now + STRAGGLERS);
                self.pool.set_phase(key, phase, &mut self.cx);
                self.recall(key, Loss::Switched, |entry| entry.client() != Some(reader));
            } else if let Some(owner) = link.owner().filter(|_| link.is_at_rest()) {
                self.ids.locate(owner, None, &mut self.cx);
                self.pool.set_phase(key, Phase::Superseded, &mut self.cx);
                let session = self.clients[owner].session();
                // These miss something for as long as they are away.
                let in_haste = session.is_subscribed() || session.tracking().is_some();
                resting.push((!in_haste, key));
            } else if !matches!(link.phase(), Phase::Superseded | Phase::Parting) {
                self.leave(key);
            }
        }
        resting.sort_by_key(|(patient, _)| *patient);
        let chores = resting.into_iter().map(|(_, key)| Chore::Leave(key));
        (self.cx.schedule.chores_mut()).add(chores.collect(), self.cx.now);
        self.run_teardown();
    }

    /// Messages may still be on their way to a subscriber. The answer to a PING comes behind them.
    fn leave(&mut self, key: LinkKey) {
        let Some(link) = self.pool.open(key) else {
            return;
        };
        let subscriber = (link.owner()).filter(|&it| self.clients[it].session().is_subscribed());
        let Some(subscriber) = subscriber else {
            return self.pool.close(key, Loss::Switched, &mut self.cx);
        };
        let unread = link.unleased_since().is_some();
        if !link.may_part() || self.clients[subscriber].session().transaction().is_some() {
            if link.has_unread_message() {
                self.clients[subscriber].close(CloseReason::MissedMessages, &mut self.cx);
            }
            return self.pool.close(key, Loss::Switched, &mut self.cx);
        }
        self.ids.locate(subscriber, None, &mut self.cx);
        self.pool.set_phase(key, Phase::Parting, &mut self.cx);
        self.recall(key, Loss::Switched, |_| true);
        self.pool[key].send_unheeded(&write::request(&["PING"]), &mut self.cx);
        self.pool[key].mark_active(self.cx.now);
        self.pool[key].set_unleased_since(None, &mut self.cx);
        self.run_teardown();
        self.take_input(key, unread);
    }
}
