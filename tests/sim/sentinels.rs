//! The sentinels: what each believes, and the reports and events that follow from it.

use std::time::Duration;

use masterline::address::Address;
use masterline::discovery::{
    Channel, FailoverState, Input, ListedReplica, MasterClaim, MasterLink, Roster, SentinelReport,
};

use crate::nodes::{self, Health, Nodes};

pub const NAME: &str = "m";
/// It leads every failover.
const LEADER: usize = 0;

pub struct Sentinels {
    /// Each one's epoch, and the master that it has stored.
    views: Vec<(u64, usize)>,
    progress: FailoverState,
    selected: Option<usize>,
    master_down: bool,
    /// The proxy reaches none of them.
    cut_off: bool,
    events: Vec<Input>,
}

pub fn address(sentinel: usize) -> Address {
    Address {
        host: "sentinel".into(),
        port: sentinel as u16 + 1,
    }
}

impl Sentinels {
    pub fn new(count: usize) -> Self {
        Self {
            views: vec![(0, 0); count],
            progress: FailoverState::Idle,
            selected: None,
            master_down: false,
            cut_off: false,
            events: Vec::new(),
        }
    }

    pub fn take_events(&mut self) -> Vec<Input> {
        std::mem::take(&mut self.events)
    }

    pub fn set_cut_off(&mut self, cut_off: bool) {
        self.cut_off = cut_off;
    }

    pub fn declare_down(&mut self) {
        self.master_down = true;
        for sentinel in 0..self.views.len() {
            self.emit(sentinel, Channel::SubjectivelyDown, None);
        }
    }

    pub fn elect(&mut self) {
        self.progress = FailoverState::Leading;
        self.emit(LEADER, Channel::TryFailover, None);
        self.emit(LEADER, Channel::ElectedLeader, None);
    }

    pub fn select(&mut self, heir: usize) {
        self.selected = Some(heir);
        self.emit(LEADER, Channel::SelectedReplica, self.selected);
    }

    pub fn is_unannounced(&self) -> bool {
        self.progress == FailoverState::Promoting
    }

    pub fn is_cut_off(&self) -> bool {
        self.cut_off
    }

    pub fn send_promotion(&mut self) {
        self.progress = FailoverState::Promoting;
        self.emit(LEADER, Channel::PromotionSent, self.selected);
    }

    pub fn abort(&mut self) {
        (self.progress, self.selected) = (FailoverState::Idle, None);
        self.emit(LEADER, Channel::AbortNoGoodReplica, None);
    }

    /// The leader sees the promotion and takes the new epoch.
    pub fn commit(&mut self) {
        self.views[LEADER].0 += 1;
        self.progress = FailoverState::Promoted;
        self.emit(LEADER, Channel::PromotedReplica, self.selected);
    }

    /// The followers take the leader's claim, and then the leader ends its failover.
    pub fn switch(&mut self) {
        let view = (self.views[LEADER].0, self.named(LEADER));
        for sentinel in (0..self.views.len()).rev() {
            self.emit(sentinel, Channel::SwitchMaster, Some(view.1));
            self.views[sentinel] = view;
        }
        (self.progress, self.selected, self.master_down) = (FailoverState::Idle, None, false);
    }

    /// `None` while the sentinel cannot be reached.
    pub fn report(&self, sentinel: usize, roster: bool, nodes: &Nodes) -> Option<SentinelReport> {
        let count = self.views.len() as u32;
        (!self.cut_off).then(|| SentinelReport {
            name: NAME.to_owned(),
            claim: MasterClaim {
                epoch: self.views[sentinel].0,
                address: nodes::address(self.named(sentinel)),
            },
            progress: match sentinel {
                LEADER => self.progress,
                _ => FailoverState::Idle,
            },
            subjectively_down: self.master_down,
            objectively_down: self.master_down,
            ping_pending: Duration::ZERO,
            since_pong: Duration::ZERO,
            quorum: count / 2 + 1,
            other_sentinels: count - 1,
            down_after: Duration::from_millis(200),
            failover_timeout: Duration::from_secs(20),
            roster: roster.then(|| self.roster(sentinel, nodes)),
        })
    }

    fn named(&self, sentinel: usize) -> usize {
        let promoted = sentinel == LEADER && self.progress == FailoverState::Promoted;
        (self.selected.filter(|_| promoted)).unwrap_or(self.views[sentinel].1)
    }

    fn roster(&self, sentinel: usize, nodes: &Nodes) -> Roster {
        let listed = |at: usize| ListedReplica {
            address: nodes::address(at),
            up: nodes[at].health != Health::Dead,
            link: match nodes.source(at) {
                Some(_) => MasterLink::Up,
                None if nodes[at].is_replica() => MasterLink::DownFor(Duration::ZERO),
                None => MasterLink::Never,
            },
            priority: 100,
            selected: sentinel == LEADER && self.selected == Some(at),
        };
        let peers = (0..self.views.len()).filter(|peer| *peer != sentinel);
        let replicas = (0..nodes.count()).filter(|at| *at != self.views[sentinel].1);
        Roster {
            run_id: Some(sentinel.to_string()),
            peers: peers.map(|at| (address(at), at.to_string())).collect(),
            replicas: replicas.map(listed).collect(),
            hides_replicas: false,
            lacks: None,
        }
    }

    /// An event about the sentinel's master, or about one of its replicas.
    fn emit(&mut self, sentinel: usize, channel: Channel, subject: Option<usize>) {
        let words = |at: usize| format!("node {}", at + 1);
        let master = format!("{NAME} {}", words(self.views[sentinel].1));
        let payload = match subject {
            None => format!("master {master}"),
            Some(at) if channel == Channel::SwitchMaster => format!("{master} {}", words(at)),
            Some(at) => format!("slave {} {} @ {master}", nodes::address(at), words(at)),
        };
        if !self.cut_off {
            self.events.push(Input::Event {
                sentinel: address(sentinel),
                channel,
                payload,
            });
        }
    }
}
