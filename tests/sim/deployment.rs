//! Carries out the steps of an incident on the nodes and the sentinels.

use fastrand::Rng;

use crate::clock::{MS, Time};
use crate::ledger::{Ledger, Listener};
use crate::nodes::Health;
use crate::redis::Redis;
use crate::scenario::Feature;
use crate::schedule::Step;
use crate::sentinels::Sentinels;

pub struct Deployment {
    pub redis: Redis,
    pub sentinels: Sentinels,
    /// The node that the present incident befalls, and the one that would replace it.
    subject: usize,
    heir: usize,
    /// Until when the subject's acknowledgements may be lost, should it be replaced.
    exposed_until: Option<Time>,
    /// The subject has made itself a replica, and Sentinel has not followed yet.
    handed_over: bool,
}

impl Deployment {
    pub fn new(ledger: &Ledger, random: Rng) -> Self {
        Self {
            redis: Redis::new(ledger, random),
            sentinels: Sentinels::new(ledger.scenario.sentinels),
            subject: 0,
            heir: 1,
            exposed_until: None,
            handed_over: false,
        }
    }

    /// Whether a node is in a condition that a planned failover alone does not bring about.
    pub fn is_faulty(&self) -> bool {
        let node = &self.redis.nodes[self.subject];
        node.health != Health::Up || node.isolated || self.handed_over || self.redis.is_strained()
    }

    pub fn take(&mut self, step: Step, ledger: &mut Ledger, random: &mut Rng) {
        let (redis, sentinels) = (&mut self.redis, &mut self.sentinels);
        let (subject, heir, count) = (self.subject, self.heir, redis.nodes.count());
        match step {
            Step::Begin => {
                self.subject = redis.nodes.master();
                self.heir = (self.subject + random.usize(1..count)) % count;
                self.exposed_until = None;
            }
            Step::Become(health) => {
                redis.nodes[subject].health = health;
                match health {
                    Health::Dead => redis.kill_links(subject, ledger),
                    _ => redis.serve_node(subject, ledger),
                }
            }
            Step::Restart => redis.nodes.restart(subject),
            Step::Isolate(isolated) => {
                redis.nodes[subject].isolated = isolated;
                redis.serve_node(subject, ledger);
            }
            Step::CutOffSentinels(cut_off) => sentinels.set_cut_off(cut_off),
            Step::Expose(millis) => self.exposed_until = Some(ledger.now + millis * MS),
            Step::CatchUp => redis.catch_up(heir, ledger),
            Step::HandOver => {
                self.handed_over = true;
                ledger.facts.handed_over = true;
                self.promote(ledger);
                self.redis.unblock_all(subject, ledger);
                self.redis.follow(subject, ledger);
            }
            Step::DeclareDown => sentinels.declare_down(),
            Step::Elect => sentinels.elect(),
            Step::Select => sentinels.select(heir),
            Step::Promote => {
                sentinels.send_promotion();
                redis.kill_links(heir, ledger);
                if !self.handed_over && self.redis.nodes[heir].is_replica() {
                    self.promote(ledger);
                }
            }
            Step::Commit => sentinels.commit(),
            Step::Switch => {
                sentinels.switch();
                if !(sentinels.is_cut_off() || ledger.has(Feature::NoEvents)) {
                    ledger.facts.moved_elsewhere = Some((subject, ledger.now));
                }
                self.handed_over = false;
            }
            Step::Abort => {
                sentinels.abort();
                // A master that is left demoted fails the probes of its links.
                if redis.nodes[subject].is_replica() {
                    ledger.troubles.note_break(Listener::Write, ledger.now);
                }
            }
            Step::Demote => {
                redis.kill_links(subject, ledger);
                redis.follow(subject, ledger);
            }
            Step::Pause(paused) => {
                redis.nodes[subject].paused = paused;
                redis.serve_node(subject, ledger);
            }
            Step::Repoint => {
                redis.unblock_all(subject, ledger);
                redis.follow(subject, ledger);
                redis.nodes[subject].paused = false;
                redis.serve_node(subject, ledger);
                if !ledger.has(Feature::NoEvents) {
                    ledger.facts.moved_elsewhere = Some((subject, ledger.now));
                }
            }
            Step::Exhaust(exhausted) => redis.exhausted = exhausted,
            Step::Notify(_) | Step::StallControl(_) | Step::StallWorker(_) => {}
        }
    }

    /// Makes the heir the master, and has the other replicas follow it.
    fn promote(&mut self, ledger: &mut Ledger) {
        self.redis.nodes.promote(self.heir);
        ledger.facts.moved_elsewhere = None;
        self.redis.note_promotion(self.subject, ledger);
        if let Some(until) = self.exposed_until {
            ledger.expose(until, self.heir);
        }
        for node in 0..self.redis.nodes.count() {
            if self.redis.nodes[node].is_replica() {
                self.redis.follow(node, ledger);
            }
        }
    }
}
