//! What has gone wrong with the master since requests last flowed.

use std::time::{Duration, Instant};

use crate::relay::Event;
use crate::relay::context::Context;
use crate::relay::key::ProfileKey;
use crate::relay::schedule::{Stall, WaitFor};
use crate::topology::Signal;

const FIRST_BACKOFF: Duration = Duration::from_millis(4);
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);
/// How many waiting clients try the master after each pause. The rest follow the first success.
const SCOUTS: usize = 16;

#[derive(Debug)]
pub(in crate::relay) struct Outage {
    /// When the oldest request that it delayed was sent or held.
    stalled_since: Option<Instant>,
    /// A hold has expired, so further requests fail at once.
    failing: bool,
    /// The last attempt to open a link failed.
    unreachable: bool,
    backoff: Duration,
    redial_at: Option<Instant>,
    /// When the master last sent anything.
    answered_at: Instant,
    /// The BUSY error that these profiles' handshakes just got.
    busy: Option<(Vec<u8>, Vec<ProfileKey>)>,
}

impl Outage {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            stalled_since: None,
            failing: false,
            unreachable: false,
            backoff: Duration::ZERO,
            redial_at: None,
            answered_at: now,
            busy: None,
        }
    }

    pub fn is_failing(&self) -> bool {
        self.failing
    }

    pub fn is_unreachable(&self) -> bool {
        self.unreachable
    }

    #[inline]
    pub fn is_troubled(&self) -> bool {
        self.stalled_since.is_some() || self.failing
    }

    pub fn stalled_since(&self) -> Option<Instant> {
        self.stalled_since
    }

    #[inline]
    pub fn redial_at(&self) -> Option<Instant> {
        self.redial_at
    }

    pub fn note_stall(&mut self, since: Instant) {
        self.stalled_since = Some(
            self.stalled_since
                .map_or(since, |earlier| earlier.min(since)),
        );
    }

    #[inline]
    pub fn note_answer(&mut self, now: Instant) {
        self.answered_at = now;
    }

    /// A request has waited since then in vain. Others fail at once only if the master is the cause.
    pub fn note_expiry(&mut self, stall: Stall, since: Instant, cx: &mut Context) {
        let silent = self.answered_at <= since;
        let was = (self.failing, self.unreachable);
        match stall {
            Stall::Link(WaitFor::Redirect(_) | WaitFor::Kill)
            | Stall::Held(WaitFor::Subscribers) => {}
            Stall::Link(_) if silent => (self.failing, self.unreachable) = (true, true),
            Stall::Held(_) => self.failing = true,
            _ => {}
        }
        if was != (self.failing, self.unreachable) {
            cx.schedule.wake_all();
        }
    }

    /// A link could not be opened: waits before the next try, longer each time.
    pub fn back_off(&mut self, cx: &mut Context) {
        cx.schedule.emit(Event::Signal(Signal::Suspect));
        if !std::mem::replace(&mut self.unreachable, true) {
            // What they wait for has become a hold.
            cx.schedule.wake_all();
        }
        if self.redial_at.is_none_or(|time| time <= cx.now) {
            self.backoff = (self.backoff * 2).clamp(FIRST_BACKOFF, LONGEST_BACKOFF);
            self.redial_at = Some(cx.now + self.backoff.mul_f32(0.5 + cx.random.f32() / 2.0));
        }
    }

    /// Has a few of those that wait to dial do so, unless a pause is still running.
    pub fn send_scouts(&mut self, cx: &mut Context) {
        self.redial_at.take_if(|time| *time <= cx.now);
        if self.redial_at.is_none() {
            cx.schedule.wake_some(WaitFor::Redial, SCOUTS);
        }
    }

    /// A link has been opened, or there is another master to try.
    pub fn note_reached(&mut self, cx: &mut Context) {
        self.backoff = Duration::ZERO;
        self.redial_at = None;
        if std::mem::take(&mut self.unreachable) {
            cx.schedule.wake_all();
        }
    }

    pub fn stop_failing(&mut self) {
        self.failing = false;
    }

    pub fn end_stall(&mut self) {
        self.stalled_since = None;
    }

    pub fn note_busy(&mut self, profile: ProfileKey, error: &[u8]) {
        let (_, profiles) = self
            .busy
            .get_or_insert_with(|| (error.to_vec(), Vec::new()));
        if !profiles.contains(&profile) {
            profiles.push(profile);
        }
    }

    #[inline]
    pub fn take_busy(&mut self) -> Option<(Vec<u8>, Vec<ProfileKey>)> {
        self.busy.take()
    }
}

#[cfg(test)]
mod tests {
    use std::iter::from_fn;

    use super::*;
    use crate::relay::fixture::{Bench, client_keys};

    #[test]
    fn one_clients_expired_wait_fails_others_only_if_the_master_has_been_silent() {
        for (reason, answered, failing) in [
            (WaitFor::OwnLink, false, true),
            (WaitFor::OwnLink, true, false),
            (WaitFor::Redirect(7), false, false),
        ] {
            let cx = &mut Bench::new().cx;
            let mut outage = Outage::new(cx.now);
            outage.note_answer(cx.now + Duration::from_millis(answered.into()));
            outage.note_expiry(Stall::Link(reason), cx.now, cx);
            assert_eq!(outage.is_failing(), failing, "{reason:?}");
        }
    }

    #[test]
    fn a_few_clients_try_an_unreachable_master_and_all_follow_a_success() {
        let cx = &mut Bench::new().cx;
        let mut outage = Outage::new(cx.now);
        outage.back_off(cx);
        for client in client_keys::<100>() {
            cx.schedule.wait(client, Stall::Held(WaitFor::Redial));
        }
        let woken = |cx: &mut Context| from_fn(|| cx.schedule.next_woken()).count();
        outage.send_scouts(cx);
        assert_eq!(woken(cx), 0);
        cx.now += FIRST_BACKOFF;
        outage.send_scouts(cx);
        assert_eq!(woken(cx), SCOUTS);
        outage.note_reached(cx);
        assert_eq!(woken(cx), 100 - SCOUTS);
    }
}
