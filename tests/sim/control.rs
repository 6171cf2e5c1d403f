//! The control thread: feeds the real [`Discovery`] and publishes, as `sentinel::driver` does.

use std::sync::Arc;
use std::time::Duration;

use masterline::config::Durability;
use masterline::discovery::{
    Action, Census, Discovery, FleetNews, Input, NodeReport, Now, Settings, SubscriptionState,
};
use masterline::fleet::Notice;
use masterline::topology::{Leases, Topology};

use crate::clock::{self, MS, Time};
use crate::nodes::{self, Health};
use crate::redis::Redis;
use crate::scenario::{Feature, Scenario};
use crate::sentinels::{self, Sentinels};

/// Timers fire on multiples of this, so that one step serves several.
const TIMER_GRAIN: Time = 15 * MS;

pub struct Control {
    discovery: Discovery,
    hears_events: bool,
    /// A bit for each sentinel that has been asked for its events.
    listening: u8,
    inputs: Vec<Input>,
    /// Polls and probes whose peer has not answered.
    questions: Vec<Action>,
    topology: Arc<Topology>,
    leases: Leases,
    may_join: bool,
    /// The generation on whose master it has subscribed.
    joined: Option<u64>,
}

impl Control {
    pub fn new(scenario: &Scenario) -> Self {
        let settings = Settings {
            name: Some(sentinels::NAME.to_owned()),
            seeds: vec![sentinels::address(0)],
            hold_timeout: Some(Duration::from_micros(scenario.hold_timeout)),
            max_replica_lag: Duration::from_secs(5),
            split_brain_guard: true,
            durability: match scenario.has(Feature::Replicated) {
                true => Durability::Replicated,
                false => Durability::Async,
            },
        };
        let discovery = Discovery::new(settings, scenario.workers, clock::instant(0));
        Self {
            topology: Arc::new(discovery.topology()),
            discovery,
            hears_events: !scenario.has(Feature::NoEvents),
            listening: 0,
            inputs: Vec::new(),
            questions: Vec::new(),
            leases: Leases::default(),
            may_join: !scenario.has(Feature::NoFleet),
            joined: None,
        }
    }

    pub fn topology(&self) -> &Arc<Topology> {
        &self.topology
    }

    pub fn leases(&self) -> Leases {
        self.leases
    }

    /// Someone has published a notice on the master.
    pub fn notify(&mut self, notice: Notice) {
        let news = FleetNews::Notice(notice);
        (self.inputs).extend(
            self.joined
                .map(|generation| Input::Fleet { generation, news }),
        );
    }

    pub fn tell(&mut self, input: Input) {
        if self.hears_events || !matches!(input, Input::Event { .. }) {
            self.inputs.push(input);
        }
    }

    pub fn has_input(&self) -> bool {
        !self.inputs.is_empty()
    }

    pub fn deadline(&self) -> Time {
        clock::time(self.discovery.deadline()).next_multiple_of(TIMER_GRAIN)
    }

    /// Handles all that has arrived. Returns whether the workers are to be woken.
    pub fn step(&mut self, now: Time) -> bool {
        let instant = clock::instant(now);
        for input in self.inputs.drain(..) {
            self.discovery.handle(input, instant);
        }
        self.discovery.advance(Now {
            instant,
            unix: now as f64 / 1e6,
        });
        let topology = self.discovery.topology();
        let changed = topology != *self.topology;
        if changed {
            clock::trace(now, || format!("{topology:?}"));
            self.topology = Arc::new(topology);
        }
        while let Some(action) = self.discovery.poll_action() {
            if matches!(action, Action::Poll { .. } | Action::Probe { .. }) {
                self.questions.push(action);
            }
        }
        let renewed = self.discovery.grant_leases(instant);
        if let Some(leases) = renewed {
            clock::trace(now, || "lease".into());
            self.leases = leases;
        }
        changed || renewed.is_some()
    }

    /// Has each peer that can answer its question do so.
    pub fn collect_answers(&mut self, sentinels: &Sentinels, redis: &Redis) {
        if let Some(presence) = self.discovery.presence().filter(|_| self.may_join)
            && self.joined != Some(presence.generation)
            && redis.nodes[nodes::index(&presence.master)].health == Health::Up
        {
            let (generation, news) = (presence.generation, FleetNews::Joined);
            self.joined = Some(generation);
            self.inputs.push(Input::Fleet { generation, news });
        }
        for question in std::mem::take(&mut self.questions) {
            match self.answer(&question, sentinels, redis) {
                Some(answer) => self.inputs.push(answer),
                None => self.questions.push(question),
            }
        }
    }

    fn answer(&mut self, question: &Action, sentinels: &Sentinels, redis: &Redis) -> Option<Input> {
        match question {
            Action::Probe {
                node,
                asked,
                census,
            } => {
                let (at, presence) = (nodes::index(node), self.discovery.presence());
                let result = redis.nodes.probe(at)?.map(|report| NodeReport {
                    connections: redis.connections_of(at),
                    census: presence.filter(|_| *census).map(|presence| Census {
                        proxies: 1,
                        moving: presence.moving.into(),
                    }),
                    ..report
                });
                let (node, asked) = (node.clone(), *asked);
                Some(Input::Probe {
                    node,
                    asked,
                    result,
                })
            }
            Action::Poll {
                sentinel,
                asked,
                roster,
                ..
            } => {
                let at = nodes::index(sentinel);
                let report = sentinels.report(at, *roster, &redis.nodes)?;
                if self.listening & 1 << at == 0 {
                    self.listening |= 1 << at;
                    self.inputs.push(Input::Hearing {
                        sentinel: sentinel.clone(),
                        hearing: match self.hears_events {
                            true => SubscriptionState::Subscribed,
                            false => SubscriptionState::Forbidden("NOPERM".into()),
                        },
                    });
                }
                Some(Input::Report {
                    sentinel: sentinel.clone(),
                    asked: *asked,
                    result: Ok(report),
                })
            }
            _ => None,
        }
    }
}
