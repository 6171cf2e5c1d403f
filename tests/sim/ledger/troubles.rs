//! When the proxy had a reason to hold, to fail a request or to move a client.

use crate::clock::{MS, Time};
use crate::scenario::Scenario;

/// After a fault, the proxy may wait this long before it dials or asks the replicas again.
const BACKOFF: Time = 400 * MS;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Listener {
    #[default]
    Write,
    Read,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// Discovery holds requests, and nothing is broken.
    Hold,
    /// A node is down, stalled, cut off or demoted, or a thread of the proxy is stalled.
    Fault,
}

pub struct Troubles {
    hold_timeout: Time,
    /// How long it may take to open a link and restore a session on it.
    reconnect: Time,
    present: Option<Trouble>,
    /// From the start of trouble until the proxy must have got over it. They do not overlap.
    outages: Vec<(Time, Time)>,
    /// When the proxy must have got over the last fault.
    fault_until: Option<Time>,
    /// For each listener, when it last lost a link.
    broken_at: [Option<Time>; 2],
    switched_at: Option<Time>,
    /// When the guard was last armed, which is the end of time while it is.
    guarded_until: Option<Time>,
    /// For how long after the last switch publishers were held, which is for ever while they are.
    publishers_held: Time,
}

impl Troubles {
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            hold_timeout: scenario.hold_timeout,
            reconnect: 20 * MS + 30 * scenario.latency,
            present: Some(Trouble::Hold),
            outages: vec![(0, Time::MAX)],
            fault_until: None,
            broken_at: [None; 2],
            switched_at: None,
            guarded_until: None,
            publishers_held: 0,
        }
    }

    pub fn set(&mut self, trouble: Option<Trouble>, now: Time) {
        let former = std::mem::replace(&mut self.present, trouble);
        if trouble == Some(Trouble::Fault) {
            self.fault_until = Some(Time::MAX);
        } else if former == Some(Trouble::Fault) {
            self.fault_until = Some(now + BACKOFF);
        }
        if trouble.is_some() {
            self.extend_outage(now, Time::MAX);
        } else if let Some(outage) = self.outages.last_mut().filter(|_| former.is_some()) {
            outage.1 = now.max(self.fault_until.unwrap_or(0)) + self.reconnect;
        }
    }

    pub fn set_guarded(&mut self, guarded: bool, now: Time) {
        self.guarded_until = match guarded {
            true => Some(Time::MAX),
            false => self.guarded_until.map(|until| until.min(now)),
        };
    }

    /// Returns for how long publishers were held, when that has just ended.
    pub fn set_publishers_held(&mut self, held: bool, now: Time) -> Option<Time> {
        let ended = !held && self.publishers_held == Time::MAX;
        if held {
            self.publishers_held = Time::MAX;
        } else if ended {
            self.publishers_held = now - self.switched_at?;
        }
        ended.then_some(self.publishers_held)
    }

    pub fn note_break(&mut self, listener: Listener, now: Time) {
        self.broken_at[listener as usize] = Some(now);
        self.extend_outage(now, now + self.reconnect);
    }

    pub fn note_switch(&mut self, now: Time) {
        self.switched_at = Some(now);
    }

    /// Whether a request that has been waiting since then met an outage as long as the hold.
    pub fn outlasted_hold(&self, since: Time, now: Time) -> bool {
        self.outlasted(since, now, 0)
    }

    /// The same for a PUBLISH, which is held until the subscribers have followed a switch.
    pub fn outlasted_hold_of_publish(&self, since: Time, now: Time) -> bool {
        self.outlasted(since, now, self.publishers_held)
    }

    /// Whether a fault came together with a failover or the guard.
    pub fn left_unconfirmed(&self, since: Time) -> bool {
        let since = Some(since);
        self.fault_until >= since && self.switched_at.max(self.guarded_until) >= since
    }

    /// Whether anything but an undisturbed planned failover has happened.
    pub fn upset(&self, listener: Listener, since: Time) -> bool {
        let recent = |time: Option<Time>| time.is_some_and(|time| time + self.reconnect >= since);
        self.fault_until >= Some(since)
            || recent(self.broken_at[listener as usize])
            || (listener == Listener::Read && recent(self.switched_at))
    }

    /// Whether a client may have lost the link that it had.
    pub fn moved(&self, listener: Listener, since: Time) -> bool {
        let switched = self.switched_at.map(|time| time + self.reconnect);
        self.upset(listener, since) || switched >= Some(since)
    }

    /// Whether a request may have been held.
    pub fn held(&self, since: Time) -> bool {
        let resubscribed =
            (self.switched_at).map(|time| (time + BACKOFF).saturating_add(self.publishers_held));
        self.outages.last().is_some_and(|outage| outage.1 >= since) || resubscribed >= Some(since)
    }

    fn outlasted(&self, since: Time, now: Time, extra: Time) -> bool {
        self.outages.iter().any(|&(start, end)| {
            // A request may have been waiting for a link when the outage began.
            let (start, end) = (
                start.saturating_sub(self.reconnect),
                end.saturating_add(extra),
            );
            since <= end && start + self.hold_timeout <= end.min(now)
        })
    }

    fn extend_outage(&mut self, now: Time, until: Time) {
        // A publisher that has been held since the last outage waits on.
        let unbroken = self.publishers_held == Time::MAX;
        match (self.outages.last_mut()).filter(|outage| outage.1 >= now || unbroken) {
            Some(outage) => outage.1 = outage.1.max(until),
            None => self.outages.push((now, until)),
        }
    }
}
