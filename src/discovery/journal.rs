//! Turns the route's ups and downs into incidents, each recorded exactly once.
//!
//! An episode lasts from the first sign of trouble until writes flow again. If the master changed
//! meanwhile, its record waits for the workers' accounts; otherwise it is finished at once.

use std::mem;
use std::time::{Duration, Instant};

use super::election::Elected;
use super::gate::HoldReason;
use super::generation::Generation;
use super::input::{NodeReport, ReplicationInfo};
use super::sentinel_view::SentinelView;
use super::timeline::Timeline;
use super::{Action, Discovery, Now};
use crate::address::Address;
use crate::status::{Incident, Kind, Verdict};
use crate::topology::{Cost, Pause};

const WORKER_WAIT: Duration = Duration::from_secs(5);
/// How long a verdict waits for a last sample from the former master.
const SAMPLE_WAIT: Duration = Duration::from_millis(250);
/// Trouble this recent explains a failover that we did not see begin.
const RECENT: Duration = Duration::from_secs(2);

#[derive(Debug, Default)]
pub(super) struct Journal {
    pub timeline: Timeline,
    episode: Option<Episode>,
    handovers: Vec<Handover>,
    troubled: Option<Instant>,
    finished: u64,
}

/// The route at one moment.
#[derive(Debug)]
struct RouteCondition {
    /// Since when requests have been held.
    held: Option<Instant>,
    /// Since when the master has not answered, if that is long.
    stalled: Option<Instant>,
    /// A failover that is not stuck is showing.
    attempt: bool,
    /// Another node is elected and not yet confirmed.
    moving: bool,
    /// The leader of a failover has found the master down.
    master_failed: bool,
    /// The master or the sentinels are in a state that may lead to a failover.
    troubled: bool,
}

#[derive(Debug)]
struct Episode {
    since: Instant,
    held: Option<Instant>,
    attempt: Option<Instant>,
    master_failed: bool,
    /// Requests were held or stalled for some other reason than an aborted failover.
    outage: bool,
}

/// A change of master whose cost is not known yet.
#[derive(Debug)]
struct Handover {
    kind: Kind,
    former: Generation,
    to: Address,
    epoch: u64,
    successor: Option<ReplicationInfo>,
    timeline: Timeline,
    held: Instant,
    swapped: Instant,
    pauses: Vec<Pause>,
}

impl Discovery {
    pub(super) fn update_journal(&mut self, now: Now) {
        let Some(generation) = &self.generation else {
            return;
        };
        let stalled = self.stalled_since(now.instant);
        let leaders = || {
            self.sentinels
                .views
                .values()
                .filter(|view| view.attempt.is_some())
        };
        let condition = RouteCondition {
            held: self.held_since(),
            stalled,
            attempt: self.has_live_attempt(now.instant) || self.fleet.is_holding(),
            moving: self.hold_reason == Some(HoldReason::Unconfirmed),
            master_failed: (leaders().filter_map(SentinelView::current))
                .any(|report| report.objectively_down),
            troubled: self.guard_policy.doubt.is_some()
                || stalled.is_some()
                || self.hold_reason == Some(HoldReason::Unfit),
        };
        let ended = self.journal.observe(&condition, generation, now);
        let announced = !self.early.as_ref().is_some_and(|early| early.stands());
        self.journal.note_epoch(generation, self.election.elected());
        let handovers = std::iter::from_fn(|| self.journal.poll_handover(self.workers, now))
            .take(if announced { usize::MAX } else { 0 });
        let incidents = ended.into_iter().chain(handovers);
        (self.actions).extend(incidents.map(|incident| Action::Record(Box::new(incident))));
    }
}

impl Journal {
    /// Returns an abort or an outage, if one has just ended.
    fn observe(
        &mut self,
        condition: &RouteCondition,
        master: &Generation,
        now: Now,
    ) -> Option<Incident> {
        if condition.troubled {
            self.troubled = Some(now.instant);
        }
        let trouble = condition.held.into_iter().chain(condition.stalled).min();
        if self.episode.is_none() && trouble.is_none() && !condition.troubled {
            self.timeline.expire(now.instant);
        }
        let mut episode = self.episode.take().or(trouble.map(Episode::new))?;
        episode.held = condition.held;
        episode.master_failed |= condition.master_failed;
        if condition.attempt {
            episode.attempt.get_or_insert(now.instant);
        }
        let ended = if condition.attempt || condition.moving {
            None
        } else if let Some(since) = episode.attempt.take() {
            Some((Kind::Aborted, since))
        } else {
            episode.outage |= trouble.is_some();
            trouble.is_none().then_some((Kind::Outage, episode.since))
        };
        let incident = ended.map(|(kind, start)| {
            let mut incident = self.begin_record(kind, master, start, now.instant, now);
            incident.events = self.timeline.events(start);
            incident
        });
        let outage_unrecorded = episode.outage && matches!(ended, Some((Kind::Aborted, _)));
        if trouble.is_some() || outage_unrecorded {
            self.episode = Some(episode);
        } else {
            self.timeline = Timeline::default();
        }
        incident
    }

    /// `successor` was seen to be elected at `elected`, and confirmed that with `probe`.
    pub fn hand_over(
        &mut self,
        former: Generation,
        successor: &Generation,
        elected: Instant,
        probe: &NodeReport,
        now: Instant,
    ) {
        let episode = self.episode.take().unwrap_or(Episode::new(now));
        let unplanned = match episode.attempt {
            Some(_) => episode.master_failed,
            None => self.troubled.is_some_and(|at| now - at < RECENT),
        };
        let kind = match former.master.address == successor.master.address {
            true if probe.empty => Kind::EmptyRestart,
            true => Kind::Restart,
            false if unplanned => Kind::Unplanned,
            false => Kind::Planned,
        };
        self.troubled = None;
        self.timeline.switch_polled = Some(elected);
        self.handovers.push(Handover {
            kind,
            former,
            to: successor.master.address.clone(),
            epoch: successor.epoch,
            successor: probe.lineage.clone(),
            timeline: mem::take(&mut self.timeline),
            held: episode.held.unwrap_or(now),
            swapped: now,
            pauses: Vec::new(),
        });
    }

    /// A master that was followed early gets its epoch later.
    fn note_epoch(&mut self, master: &Generation, elected: Option<&Elected>) {
        if let Some(handover) = self.handovers.last_mut()
            && let Some(elected) = elected.filter(|it| it.claim.address == master.master.address)
        {
            handover.epoch = elected.claim.epoch;
        }
    }

    pub fn handle_pause(&mut self, pause: Pause) {
        let mut handovers = self.handovers.iter_mut();
        if let Some(handover) =
            handovers.find(|h| h.former.master.generation + 1 == pause.generation)
        {
            handover.pauses.push(pause);
        }
    }

    /// The former masters whose offsets are still of interest.
    pub fn former_masters(&mut self) -> impl Iterator<Item = &mut Generation> {
        self.handovers.iter_mut().map(|h| &mut h.former)
    }

    /// Returns the oldest change of master, once the workers' accounts and the verdict are in.
    fn poll_handover(&mut self, workers: usize, now: Now) -> Option<Incident> {
        let handover = self.handovers.first()?;
        let waited = now.instant - handover.swapped;
        let complete = handover.pauses.len() >= workers;
        let acknowledged = (handover.pauses.iter())
            .filter_map(|pause| pause.last_acknowledged)
            .max();
        let verdict = match &handover.successor {
            Some(successor) if complete => handover.former.history.verdict(successor, acknowledged),
            _ => Verdict::Unknown,
        };
        let wait = match verdict {
            _ if !complete => WORKER_WAIT,
            Verdict::Unknown => SAMPLE_WAIT,
            _ => Duration::ZERO,
        };
        if waited < wait {
            return None;
        }
        let handover = self.handovers.remove(0);
        let (mut start, mut end, mut cost) = (handover.held, handover.swapped, Cost::default());
        for pause in &handover.pauses {
            start = start.min(pause.stalled_since.unwrap_or(start));
            end = end.max(pause.resumed_at);
            cost += pause.cost;
        }
        let Handover { kind, timeline, .. } = &handover;
        let phases =
            (kind.is_failover()).then(|| timeline.phases(start, end, *kind == Kind::Planned));
        Some(Incident {
            to: handover.to.to_string(),
            epoch: handover.epoch,
            phases: phases.unwrap_or_default(),
            events: timeline.events(start),
            cost: Some(cost),
            verdict: Some(verdict),
            ..self.begin_record(*kind, &handover.former, start, end, now)
        })
    }

    fn begin_record(
        &mut self,
        kind: Kind,
        master: &Generation,
        start: Instant,
        end: Instant,
        now: Now,
    ) -> Incident {
        self.finished += 1;
        Incident {
            number: self.finished,
            kind,
            started: now.unix - (now.instant - start).as_secs_f64(),
            duration_seconds: (end - start).as_secs_f64(),
            from: master.master.address.to_string(),
            to: master.master.address.to_string(),
            epoch: master.epoch,
            phases: Vec::new(),
            events: Vec::new(),
            cost: None,
            verdict: None,
        }
    }
}

impl Episode {
    fn new(since: Instant) -> Self {
        Self {
            since,
            held: None,
            attempt: None,
            master_failed: false,
            outage: false,
        }
    }
}
