//! What happens to the nodes in a failover, and what Sentinel's events make discovery publish.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;
use masterline::address::Address;
use masterline::topology::{Gate, Guard, Master, Topology};

use crate::redis::{Condition, Node};

pub struct Sentinel {
    pub topology: Topology,
    /// The node that the topology names.
    pub master: usize,
    /// The node that was last promoted, and when.
    promoted: (usize, Option<Instant>),
    script: VecDeque<(Instant, Step)>,
    /// The control thread does not run, so workers hear nothing.
    pub stalled: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    /// `+elected-leader`
    Hold,
    /// `+elected-leader`, for a master that does not answer
    Shut,
    /// `+switch-master`
    Switch,
    /// `-failover-abort-…`
    Abort,
    Promote,
    Become(Condition),
    Isolate(bool),
    Arm(bool),
    Stall(bool),
}

impl Sentinel {
    pub fn new(replicated: bool, hold_timeout: Duration) -> Self {
        let topology = Topology {
            master: Some(master(0, None)),
            gate: Gate::Open,
            guard: replicated.then_some(Guard {
                replicas: 1,
                strict: true,
            }),
            replicas: Vec::new(),
            hold_timeout,
        };
        Self {
            topology,
            master: 0,
            promoted: (0, None),
            script: VecDeque::new(),
            stalled: false,
        }
    }

    pub fn is_quiet(&self) -> bool {
        self.script.is_empty()
    }

    pub fn would_vouch(&self) -> bool {
        !self.stalled && (self.topology.gate == Gate::Open || self.promoted.0 == self.master)
    }

    /// Schedules one incident. Each number is the least delay before its step, in milliseconds.
    pub fn plan(&mut self, random: &mut Rng, mut now: Instant) {
        use Condition::{Dead, Frozen, Loading, Master, Replica};
        use Step::*;
        let steps: &[(u64, Step)] = match random.usize(..12) {
            0 => &[(0, Hold), (100, Promote), (50, Switch)],
            // A slow script: what is in flight runs only after the promotion.
            1 => &[
                (0, Become(Frozen)),
                (50, Hold),
                (100, Promote),
                (0, Become(Master)),
                (100, Switch),
            ],
            2 => &[(0, Hold), (100, Abort)],
            3 => &[(0, Become(Dead)), (200, Shut), (10, Promote), (50, Switch)],
            4 => &[
                (0, Become(Frozen)),
                (200, Shut),
                (10, Promote),
                (50, Switch),
            ],
            5 => &[
                (0, Become(Replica)),
                (0, Promote),
                (100, Shut),
                (100, Switch),
            ],
            6 => &[(0, Become(Loading)), (100, Become(Master))],
            7 => &[(0, Become(Frozen)), (200, Become(Master))],
            // Arming comes first, so that no write is acknowledged unguarded after the cut.
            8 => &[
                (0, Arm(true)),
                (0, Isolate(true)),
                (600, Promote),
                (300, Switch),
                (0, Arm(false)),
            ],
            // The election is heard only after the promotion.
            9 => &[
                (0, Stall(true)),
                (100, Promote),
                (20, Hold),
                (0, Stall(false)),
                (50, Switch),
            ],
            // Or just before it.
            10 => &[
                (0, Stall(true)),
                (100, Hold),
                (0, Stall(false)),
                (5, Promote),
                (50, Switch),
            ],
            _ => &[
                (0, Arm(true)),
                (10, Isolate(true)),
                (400, Isolate(false)),
                (100, Arm(false)),
            ],
        };
        for &(delay, step) in steps {
            now += Duration::from_millis(delay + random.u64(..=3 * delay));
            self.script.push_back((now, step));
        }
    }

    /// When the next step is due.
    pub fn alarm(&self) -> Option<Instant> {
        self.script.front().map(|(due, _)| *due)
    }

    /// Takes the next step that is due.
    pub fn step(&mut self, nodes: &mut Vec<Node>, now: Instant) -> Option<Step> {
        let (_, step) = self.script.pop_front_if(|(due, _)| *due <= now)?;
        let strict = self.topology.guard.is_some_and(|guard| guard.strict);
        let node = &mut nodes[self.master];
        match step {
            Step::Hold => self.topology.gate = Gate::ReadsOnly { since: now },
            Step::Shut => self.topology.gate = Gate::Shut { since: now },
            Step::Abort => self.topology.gate = Gate::Open,
            Step::Become(condition) => node.condition = condition,
            Step::Arm(armed) if !strict => {
                self.topology.guard = armed.then_some(Guard {
                    replicas: 1,
                    strict,
                })
            }
            Step::Arm(_) => {}
            Step::Stall(stalled) => self.stalled = stalled,
            Step::Isolate(isolated) => {
                node.isolated = isolated;
                node.replicated = if strict {
                    node.replicated
                } else {
                    node.writes.len()
                };
            }
            Step::Promote => {
                // Without the guard only a replica that has caught up keeps the promise.
                let lagging = node.isolated || (strict && node.condition != Condition::Master);
                let writes = node.writes[..if lagging {
                    node.replicated
                } else {
                    node.writes.len()
                }]
                    .to_vec();
                self.promoted = (
                    self.master + 1,
                    (!lagging).then_some(now - Duration::from_nanos(1)),
                );
                node.isolated = true;
                nodes.push(Node {
                    replicated: writes.len(),
                    writes,
                    ..Node::default()
                });
            }
            Step::Switch => {
                self.master = self.promoted.0;
                self.topology.master = Some(master(self.master, self.promoted.1));
                self.topology.gate = Gate::Open;
            }
        }
        Some(step)
    }
}

fn master(node: usize, survived_until: Option<Instant>) -> Master {
    let address = Address {
        host: "node".into(),
        port: node as u16,
    };
    Master {
        address,
        generation: node as u64 + 1,
        fingerprint: node as u64,
        survived_until,
    }
}
