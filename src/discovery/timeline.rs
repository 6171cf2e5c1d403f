//! Sentinel's events around one incident, and the phases that they mark.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::event::Channel;
use crate::address::Address;
use crate::status::{Event, Phase, PhaseTime};

const MAX_EVENTS: usize = 128;
/// Events may come this long before anything else shows that an incident has begun.
const LEAD: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub(super) struct Timeline {
    entries: VecDeque<TimedEvent>,
    /// When a poll showed the switch, which can be before any event does.
    pub switch_polled: Option<Instant>,
    /// The switch came before the leader had seen the promotion.
    pub unannounced: bool,
}

#[derive(Clone, Debug)]
struct TimedEvent {
    at: Instant,
    sentinel: Address,
    channel: Channel,
    payload: String,
}

impl Timeline {
    pub fn record(&mut self, sentinel: Address, channel: Channel, payload: String, at: Instant) {
        if self.entries.len() == MAX_EVENTS {
            // The oldest mark how the incident began, and the newest how it ended.
            self.entries.remove(MAX_EVENTS / 2);
        }
        self.entries.push_back(TimedEvent {
            at,
            sentinel,
            channel,
            payload,
        });
    }

    /// Drops the events that led to nothing.
    pub fn expire(&mut self, now: Instant) {
        self.entries.retain(|entry| now - entry.at < LEAD);
    }

    pub fn events(&self, start: Instant) -> Vec<Event> {
        let event = |entry: &TimedEvent| Event {
            offset_seconds: offset(start, entry.at),
            sentinel: entry.sentinel.to_string(),
            name: <&str>::from(entry.channel).to_owned(),
            detail: entry.payload.clone(),
        };
        self.entries.iter().map(event).collect()
    }

    /// The phases of a failover. Attempts that failed before it count as its election.
    pub fn phases(&self, start: Instant, resumed: Instant, planned: bool) -> Vec<PhaseTime> {
        let times = |channel| {
            let entries = self.entries.iter().filter(move |e| e.channel == channel);
            entries.map(|entry| entry.at)
        };
        let unplanned = |channel| times(channel).next().filter(|_| !planned);
        let down = unplanned(Channel::SubjectivelyDown);
        let agreed = unplanned(Channel::ObjectivelyDown);
        let tried = times(Channel::TryFailover).next_back().filter(|_| planned);
        let elected = times(Channel::ElectedLeader).next_back();
        let promoted = times(Channel::PromotedReplica).next_back();
        let promoted = promoted.or(self.switch_polled.filter(|_| self.unannounced));
        let switched = times(Channel::SwitchMaster).chain(self.switch_polled).min();
        [
            (Phase::Detection, Some(start), down),
            (Phase::Agreement, down, agreed),
            (Phase::Election, agreed.or(tried), elected),
            (Phase::Promotion, elected, promoted),
            (Phase::Announcement, promoted, switched),
            (Phase::Swap, switched, Some(resumed)),
        ]
        .into_iter()
        .filter_map(|(phase, from, to)| {
            Some(PhaseTime {
                phase,
                offset_seconds: offset(start, from?),
                duration_seconds: to?.checked_duration_since(from?)?.as_secs_f64(),
            })
        })
        .collect()
    }
}

fn offset(start: Instant, at: Instant) -> f64 {
    // Each subtraction saturates at zero.
    (at - start).as_secs_f64() - (start - at).as_secs_f64()
}
