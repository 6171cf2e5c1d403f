//! What one sentinel has said, by poll and by event.
//!
//! Polls and events travel on different connections, so a report may be older than an event that
//! arrived before it. Only a report that was asked for after the last such event may end or begin
//! the sentinel's [`FailoverAttempt`].

use std::time::{Duration, Instant};

use super::cadence::Cadence;
use super::event::{Channel, Event};
use super::input::{
    FailoverState, MasterClaim, Problem, Roster, SentinelReport, SubscriptionState,
};
use crate::address::Address;

/// A sentinel that has not reported for this long counts towards arming the guard.
const SILENCE: Duration = Duration::from_millis(500);
/// Sentinel pings at least once a second, so these limits show a cut-off master within 1.5 s.
const PING_OVERDUE: Duration = Duration::from_millis(400);
const PONG_OVERDUE: Duration = Duration::from_millis(1500);
const STOCK_FAILOVER_TIMEOUT: Duration = Duration::from_secs(180);
/// A forced failover has its leader within one tick of Sentinel's timer, which is at most 100 ms.
const FOREWARNING: Duration = Duration::from_millis(150);
const ROSTER_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct SentinelView {
    pub cadence: Cadence,
    /// The process that we expect at this address.
    pub run_id: Option<String>,
    pub report: Option<SentinelReport>,
    pub roster: Option<Roster>,
    /// Why the last poll failed.
    pub problem: Option<Problem>,
    pub hearing: SubscriptionState,
    pub attempt: Option<FailoverAttempt>,
    /// When a peer last listed this sentinel, or there was no peer to ask.
    pub listed: Instant,
    /// Only seeds that a reload has replaced lead to this sentinel, so its roster is ignored.
    pub orphaned: bool,
    /// When `report` arrived.
    heard: Instant,
    /// When `report` was asked for.
    asked: Instant,
    roster_due: Instant,
    /// When an event or an election last changed `attempt`. Older reports leave it alone.
    attempt_as_of: Instant,
    /// When it last set out to fail over.
    tried: Option<Instant>,
    /// When an event named a master that is not in use, and which, until a later poll has ended.
    announced: Option<(Instant, Option<Address>)>,
}

/// A failover that this sentinel leads.
#[derive(Debug)]
pub(super) struct FailoverAttempt {
    pub since: Instant,
    pub selected: Option<Address>,
    /// When the leader first reported the new epoch.
    pub promoted: Option<Instant>,
    /// The leader has sent the promotion, and will kill none of that node's clients again.
    pub sent: bool,
    /// The selected node is in use already, so the attempt holds nothing.
    pub followed: bool,
}

impl SentinelView {
    pub fn new(run_id: Option<String>, now: Instant) -> Self {
        Self {
            cadence: Cadence::default(),
            run_id,
            report: None,
            roster: None,
            problem: None,
            hearing: SubscriptionState::Disconnected,
            attempt: None,
            listed: now,
            orphaned: false,
            heard: now,
            asked: now,
            roster_due: now,
            attempt_as_of: now,
            tried: None,
            announced: None,
        }
    }

    pub fn handle_report(&mut self, mut report: SentinelReport, asked: Instant, now: Instant) {
        if asked >= self.attempt_as_of {
            self.follow(&report, now);
        }
        if self.claim() != Some(&report.claim) {
            // The roster at hand lists another master's replicas.
            self.roster_due = now;
            if let Some(roster) = &mut self.roster {
                roster.replicas.clear();
            }
        }
        if let Some(mut roster) = report.roster.take() {
            let selected = roster.replicas.iter().find(|replica| replica.selected);
            if let (Some(attempt), Some(selected)) = (&mut self.attempt, selected) {
                attempt.selected = Some(selected.address.clone());
            }
            self.roster_due = now + ROSTER_INTERVAL;
            if report.progress == FailoverState::Promoted {
                roster.replicas.clear();
            }
            self.run_id = roster.run_id.clone().or(self.run_id.take());
            self.roster = Some(roster);
        }
        self.report = Some(report);
        self.problem = None;
        self.heard = now;
        self.asked = asked;
    }

    pub fn handle_event(&mut self, event: &Event, now: Instant) {
        self.cadence.hurry(now);
        if event.is_about_roster() {
            self.roster_due = now;
        }
        match event.channel {
            Channel::ElectedLeader => self.attempt = Some(FailoverAttempt::new(now)),
            Channel::SelectedReplica => {
                let attempt = self.attempt.get_or_insert(FailoverAttempt::new(now));
                attempt.selected = event.subject.clone();
            }
            Channel::TryFailover => return self.tried = Some(now),
            channel if channel.is_abort() => self.attempt = None,
            _ => return,
        }
        self.attempt_as_of = now;
    }

    pub fn note_announcement(&mut self, master: Option<Address>, now: Instant) {
        self.announced = Some((now, master));
    }

    /// The failure of an earlier poll says nothing: this process may have stood still.
    pub fn end_poll(&mut self, asked: Instant) {
        self.announced.take_if(|(at, _)| *at <= asked);
    }

    pub fn note_master(&mut self, address: &Address) {
        (self.announced).take_if(|(_, master)| master.as_ref() == Some(address));
    }

    /// An event has named another master, and the poll that will bear it out is still to come.
    pub fn has_unread_announcement(&self) -> bool {
        self.announced.is_some()
    }

    /// When its forewarning of a failover ends, if that is yet to come.
    pub fn forewarns_until(&self, now: Instant) -> Option<Instant> {
        Some(self.tried? + FOREWARNING).filter(|until| now < *until)
    }

    /// When its current report was asked for.
    pub fn asked(&self) -> Option<Instant> {
        self.is_reachable().then_some(self.asked)
    }

    /// Ends an attempt that the election of `epoch` has finished or overtaken.
    pub fn end_finished_attempt(&mut self, epoch: u64, just_elected: bool, now: Instant) {
        let Some(attempt) = &self.attempt else {
            return;
        };
        // A sentinel's events may arrive though its polls have never worked.
        let own = self.claim().map(|claim| claim.epoch);
        let timeout = (self.report.as_ref()).map_or(STOCK_FAILOVER_TIMEOUT, |r| r.failover_timeout);
        let finished = attempt.promoted.is_some() && own <= Some(epoch);
        let overtaken = just_elected && own < Some(epoch);
        // A leader that lives gives up after its timeout.
        let abandoned = !self.is_reachable() && now - self.heard.max(attempt.since) > timeout;
        if overtaken {
            self.attempt_as_of = now;
            self.cadence.hurry(now);
        }
        if finished || overtaken || abandoned {
            self.attempt = None;
        }
    }

    pub fn wants_roster(&self, now: Instant) -> bool {
        let choice_unknown = self.attempt.as_ref().is_some_and(|a| a.selected.is_none());
        now >= self.roster_due || choice_unknown || self.problem.is_some()
    }

    pub fn claim(&self) -> Option<&MasterClaim> {
        self.report.as_ref().map(|report| &report.claim)
    }

    /// The sentinel's report, unless the last poll failed.
    pub fn current(&self) -> Option<&SentinelReport> {
        self.report.as_ref().filter(|_| self.problem.is_none())
    }

    pub fn is_reachable(&self) -> bool {
        self.current().is_some()
    }

    /// The sentinel has reported before, and not lately.
    pub fn is_silent(&self, now: Instant) -> bool {
        self.report.is_some() && now - self.heard >= SILENCE
    }

    /// The sentinel's current report, if the flags in it describe the master of `claim`.
    pub fn report_on(&self, claim: &MasterClaim) -> Option<&SentinelReport> {
        self.current().filter(|report| {
            let same = report.claim.epoch == claim.epoch || report.claim.address == claim.address;
            same && report.progress != FailoverState::Promoted
        })
    }

    /// For how long this leader had been reporting its promoted replica, as of the last poll.
    pub fn promoted_for(&self) -> Duration {
        let promoted = self.attempt.as_ref().and_then(|attempt| attempt.promoted);
        promoted.map_or(Duration::ZERO, |at| self.asked - at)
    }

    fn follow(&mut self, report: &SentinelReport, now: Instant) {
        if matches!(
            report.progress,
            FailoverState::Idle | FailoverState::Candidate
        ) {
            self.attempt = None;
            return;
        }
        let attempt = self.attempt.get_or_insert(FailoverAttempt::new(now));
        if report.progress == FailoverState::Promoted {
            attempt.selected = Some(report.claim.address.clone());
            attempt.promoted.get_or_insert(now);
        } else if attempt.promoted.is_some() {
            *attempt = FailoverAttempt::new(now);
        }
        attempt.sent |= report.progress == FailoverState::Promoting;
    }
}

impl FailoverAttempt {
    fn new(since: Instant) -> Self {
        Self {
            since,
            selected: None,
            promoted: None,
            sent: false,
            followed: false,
        }
    }
}

impl SentinelReport {
    /// The sentinel gets no answer from the master, though perhaps not yet for down-after.
    pub(super) fn misses_master(&self) -> bool {
        self.subjectively_down || self.ping_pending > PING_OVERDUE || self.since_pong > PONG_OVERDUE
    }
}
