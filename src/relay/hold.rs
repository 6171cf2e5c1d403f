//! Which requests must wait for a master, for how long, and what they are told if none comes.

use std::time::{Duration, Instant};

use super::client::Stall;
use super::job::Job;
use super::{ClientId, Event, Relay};
use crate::command::Class;
use crate::resp::request::Request;
use crate::resp::write;
use crate::session::Needs;
use crate::stats::CloseReason;
use crate::topology::{Cost, Gate, Signal};

/// Nothing ran. Clients retry this prefix.
pub(super) const LOADING: &[u8] =
    b"-LOADING Masterline has no master for this request; it was not sent\r\n";
/// Nothing ran, but a client that reran its whole pipeline would repeat an earlier write.
pub(super) const NO_MASTER: &[u8] =
    b"-NOMASTER Masterline lost the master during this pipeline; this request did not run\r\n";
pub(super) const IN_DOUBT: &[u8] =
    b"-INDOUBT Masterline lost the master after sending this write; it may or may not have run\r\n";

/// A wait for a link that is longer than this is trouble, not a handshake.
const SLOW_DIAL: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(4);
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);

/// What has gone wrong since requests last flowed.
#[derive(Debug, Default)]
pub(super) struct Outage {
    /// When the oldest request that it delayed was sent or held.
    pub stalled_since: Option<Instant>,
    pub cost: Cost,
    /// A hold has expired, so further requests fail at once.
    pub failing: bool,
    /// The last attempt to open a link failed.
    pub unreachable: bool,
    backoff: Duration,
    pub redial_at: Option<Instant>,
    /// When refused requests may be tried again.
    pub retry_at: Option<Instant>,
    /// While waiting clients are dispatched: the BUSY error that a handshake just got.
    pub busy: Option<Vec<u8>>,
}

impl Outage {
    pub fn stalled(&mut self, since: Instant) {
        self.stalled_since = Some(
            self.stalled_since
                .map_or(since, |earlier| earlier.min(since)),
        );
    }

    pub fn reached(&mut self) {
        (self.unreachable, self.backoff, self.redial_at) = (false, Duration::ZERO, None);
    }
}

/// The replies to a job that fails as a whole: its preface as Redis would accept it, and the error.
pub(super) fn failure(requests: &[u8], preface: u32, error: &[u8]) -> Vec<u8> {
    let opens =
        |request: &Request<'_>| matches!(request.command().class(), Class::Multi | Class::Caching);
    let preface = preface as usize;
    let opening = Request::each(requests)
        .take(preface)
        .take_while(opens)
        .count();
    [
        &write::OK.repeat(opening),
        &write::QUEUED.repeat(preface - opening),
        error,
    ]
    .concat()
}

impl Relay {
    #[inline]
    pub(super) fn gate_allows(&self, id: ClientId, needs: Needs) -> bool {
        (self.policy.read_only && self.profile(id).replica.is_some()) || self.master_allows(needs)
    }

    #[inline]
    pub(super) fn master_allows(&self, needs: Needs) -> bool {
        let writes = needs.writes && !self.policy.read_only;
        match self.topology.gate {
            Gate::Open => !(writes && self.guard.stuck) && self.topology.master.is_some(),
            Gate::ReadsOnly { .. } => !writes,
            Gate::Shut { .. } => false,
        }
    }

    #[inline]
    pub(super) fn pass_gate(&mut self, id: ClientId, job: &Job) -> Result<(), Stall> {
        if job.urgent {
            return Ok(());
        }
        if !self.gate_allows(id, job.needs) {
            return Err(Stall::Held);
        }
        if self.clients[id].refused {
            self.wait_until(self.outage.retry_at)?;
            self.clients[id].refused = false;
        }
        if job.needs.scripts {
            self.await_scripts()?;
        }
        if job.needs.publishes || job.needs.scripts {
            self.await_subscribers(job)?;
        }
        Ok(())
    }

    pub(super) fn wait_until(&mut self, time: Option<Instant>) -> Result<(), Stall> {
        match time.filter(|time| self.now < *time) {
            Some(time) => {
                self.set_alarm(time);
                Err(Stall::Held)
            }
            None => Ok(()),
        }
    }

    pub(super) fn enlist(&mut self, id: ClientId) {
        if !std::mem::replace(&mut self.clients[id].waiting, true) {
            self.waiting.push(id);
        }
    }

    /// Keeps a job waiting, or ends it if it may wait no longer.
    pub(super) fn hold(&mut self, id: ClientId, job: &Job, stall: Stall) -> Result<(), Stall> {
        let client = &mut self.clients[id];
        let since = *client.held_since.get_or_insert(self.now);
        let deadline = client.patience.as_ref().map(|patience| patience.deadline);
        if client.hung_up {
            if stall == Stall::Held || self.has_passed(since, SLOW_DIAL) {
                self.clients[id].stall = Stall::Held;
                self.abandon(id);
                return Err(Stall::Input);
            }
            self.set_alarm(since + SLOW_DIAL);
        }
        if stall == Stall::Held && deadline.is_none() {
            self.outage.stalled(since);
        }
        if let Some(busy) = self.outage.busy.clone().filter(|_| !changes_state(job)) {
            return self.fail(id, job, &busy);
        }
        let due = match (deadline, stall) {
            (Some(_), _) if self.draining.is_some() && stall == Stall::Held => self.now,
            (Some(None), _) => return Err(stall),
            (Some(Some(deadline)), Stall::Link) => deadline.max(since + SLOW_DIAL),
            (Some(Some(deadline)), _) => deadline,
            (None, Stall::Held) if self.outage.failing => self.now,
            (None, _) => since + self.topology.hold_timeout,
        };
        if self.now < due {
            self.set_alarm(due);
            return Err(stall);
        }
        self.may_answer(id)?;
        if deadline.is_some() {
            self.answer(id, job, self.timed_out(id, job.command));
            return Ok(());
        }
        self.outage.failing = true;
        self.outage.unreachable |= stall == Stall::Link;
        self.count(Cost {
            expired: u64::from(job.preface) + 1,
            ..Cost::default()
        });
        self.fail(
            id,
            job,
            if self.clients[id].burst_wrote {
                NO_MASTER
            } else {
                LOADING
            },
        )
    }

    /// Fails a write that arrived before one of the proxy's own errors was given.
    pub(super) fn fail_follower(&mut self, id: ClientId, job: &Job) -> Result<(), Stall> {
        let expired = self.outage.failing && !self.clients[id].burst_wrote;
        let poisoned = self.clients[id].poisoned;
        self.fail(id, job, if expired { LOADING } else { NO_MASTER })?;
        self.clients[id].poisoned = poisoned.saturating_sub(job.length);
        self.count(Cost {
            expired: u64::from(job.preface) + 1,
            ..Cost::default()
        });
        Ok(())
    }

    /// Answers an unsent job with an error, so that nothing around it is half applied.
    pub(super) fn fail(&mut self, id: ClientId, job: &Job, error: &[u8]) -> Result<(), Stall> {
        self.may_answer(id)?;
        let reply = failure(&self.clients[id].inbox, job.preface, error);
        self.answer(id, job, &reply);
        let client = &mut self.clients[id];
        client.poison();
        if client.own.is_some_and(|own| self.links[own].tunnel) || changes_state(job) {
            self.close(id, CloseReason::StateLost);
        } else if matches!(job.class(), Class::Exec | Class::Discard) {
            self.discard_transaction(id);
        } else if let Some(transaction) =
            client.session.as_mut().and_then(|s| s.transaction.as_mut())
        {
            transaction.broken = true;
        }
        Ok(())
    }

    /// Drops the requests of a client that has gone, since it may have sent copies elsewhere.
    pub(super) fn abandon(&mut self, id: ClientId) {
        let client = &mut self.clients[id];
        if client.stall == Stall::Held {
            let abandoned = Request::each(&client.inbox).count() as u64;
            client.inbox.clear();
            (client.patience, client.held) = (None, 0);
            self.count(Cost {
                abandoned,
                held: abandoned,
                ..Cost::default()
            });
        }
    }

    pub(super) fn refuse_held(&mut self, id: ClientId) {
        let error = b"-NOMASTER Masterline holds too many bytes of requests (limits.held)\r\n";
        self.refuse(id, CloseReason::HeldLimit, error);
    }

    /// A link could not be opened: waits before the next try, longer each time.
    pub(super) fn back_off(&mut self) {
        self.emit(Event::Signal(Signal::Suspect));
        self.outage.unreachable = true;
        if self.outage.redial_at.is_none_or(|time| time <= self.now) {
            let backoff = (self.outage.backoff * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
            self.outage.backoff = backoff;
            self.outage.redial_at = Some(self.now + backoff.mul_f32(0.5 + self.random.f32() / 2.0));
        }
    }

    /// The master has answered. If writes may flow as well, whatever went wrong is over.
    #[inline]
    pub(super) fn recover(&mut self) {
        let troubled = self.outage.stalled_since.is_some() || self.outage.failing;
        if troubled && self.topology.gate == Gate::Open && !self.guard.stuck {
            self.outage.failing = false;
            if self.generation.resuming.is_none() {
                (self.outage.stalled_since, self.outage.cost) = (None, Cost::default());
            }
        }
    }
}

/// Whether the requests that follow would run in the wrong state if this one failed.
fn changes_state(job: &Job) -> bool {
    use Class::*;
    match job.class() {
        _ if job.queued => false,
        Auth | Hello | Select | Reset | Setting | Tracking | Caching | Reply => true,
        Multi | Watch | Unwatch | Subscribe(_) | Unsubscribe(_) | Monitor => true,
        _ => false,
    }
}
