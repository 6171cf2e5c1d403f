//! The truth about one schedule, which neither the proxy nor a client can see: where each request
//! went, and what went wrong when. It decides whether an error or a loss has a cause.

mod deliveries;
mod troubles;

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{Index, IndexMut};

pub use self::deliveries::Deliveries;
pub use self::troubles::{Listener, Trouble, Troubles};
use crate::clock::Time;
use crate::nodes::{Change, Node};
use crate::scenario::{Feature, Scenario};
use crate::session::{Session, User};

/// How often each outcome occurred.
pub type Coverage = BTreeMap<&'static str, u64>;

/// A set of clients, one bit for each.
pub type Apps = u64;

/// A client and the number of one of its requests, from 1. Most requests carry theirs as a key.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag {
    pub app: usize,
    pub number: usize,
}

pub struct Ledger {
    pub now: Time,
    pub scenario: Scenario,
    pub troubles: Troubles,
    pub deliveries: Deliveries,
    pub facts: Facts,
    accounts: Vec<Account>,
    /// For each link, the clients whose requests on it may be in doubt.
    excused: Vec<Apps>,
    /// Until when each failed master's acknowledgements are at risk, and which node succeeded it.
    exposures: Vec<(Time, usize)>,
    coverage: Coverage,
}

/// What has happened at some time, and stays true.
#[derive(Default)]
pub struct Facts {
    pub revoked: bool,
    /// The proxy asked for the limit on replies, and was refused.
    pub limit_hidden: bool,
    pub reloaded: bool,
    pub draining: bool,
    /// A master has given way by its own FAILOVER.
    pub handed_over: bool,
    pub descriptors_ran_short: bool,
    /// The former master, and since when another proxy may have acknowledged writes on the next.
    pub moved_elsewhere: Option<(usize, Time)>,
    /// When the keys that clients watch last changed.
    pub produced_at: Option<Time>,
    /// A client that may do so has sent a CLIENT KILL that names no id.
    pub killed_by_type: bool,
    pub scripts_flushed: bool,
    /// A bit for each script that a client of the write listener has been told is loaded.
    pub scripts: u8,
}

/// What others may know of a client.
#[derive(Default)]
pub struct Account {
    pub listener: Listener,
    /// The proxy's id for it, once it has asked.
    pub id: Option<i64>,
    /// None of its requests may reach Redis.
    pub unwelcome: bool,
    /// Its listener had more clients than it allows while this one was among them.
    pub crowded: bool,
    pub closed: bool,
    /// It closed its socket itself.
    pub left: bool,
    pub kill_sent: bool,
    pub unblock_sent: bool,
    /// How many links broke that had carried its requests.
    pub breaks: usize,
    records: Vec<Record>,
}

/// One request's story.
#[derive(Default)]
pub struct Record {
    /// When its client queued it for sending.
    pub since: Time,
    /// What the connection that runs it must look like.
    pub session: Session,
    /// It is in a transaction, and whether that watches a key.
    pub queued: Option<bool>,
    pub writes: bool,
    /// It runs a script or a module's command, which may or may not write.
    pub opaque: bool,
    pub reply_padding: usize,
    /// Whether it may be in doubt follows from its `link`.
    pub traced: bool,
    /// The last link that was given all of it.
    pub link: Option<usize>,
    pub ran_at: Option<Time>,
    /// A bit for each node that it was replicated to.
    pub copies: u8,
    /// A node refused it for being a replica, or for loading.
    pub bounced: bool,
    /// It was last read on a former master, though it came after a write on the next.
    pub stale: bool,
    /// The length of the stream when its XREAD first blocked, or when its WATCH ran.
    pub anchor: Option<usize>,
    pub told: Told,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Told {
    #[default]
    Nothing,
    Succeeded,
    DidNotRun,
}

impl Ledger {
    pub fn new(scenario: Scenario) -> Self {
        Self {
            now: 0,
            troubles: Troubles::new(&scenario),
            scenario,
            deliveries: Deliveries::default(),
            facts: Facts::default(),
            accounts: Vec::new(),
            excused: Vec::new(),
            exposures: Vec::new(),
            coverage: Coverage::new(),
        }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.scenario.has(feature)
    }

    pub fn count(&mut self, outcome: &'static str) {
        *self.coverage.entry(outcome).or_default() += 1;
    }

    pub fn into_coverage(self) -> Coverage {
        self.coverage
    }

    pub fn open_account(&mut self, listener: Listener) -> usize {
        self.accounts.push(Account {
            listener,
            ..Account::default()
        });
        self.accounts.len() - 1
    }

    pub fn accounts(&self) -> &[Account] {
        &self.accounts
    }

    pub fn account(&mut self, app: usize) -> &mut Account {
        &mut self.accounts[app]
    }

    /// The tag that a client's next record gets.
    pub fn next_tag(&self, app: usize) -> Tag {
        let number = self.accounts[app].records.len() + 1;
        Tag { app, number }
    }

    pub fn add(&mut self, app: usize, record: Record) {
        self.accounts[app].records.push(record);
    }

    /// Notes that what these clients have on a link may never be answered or proven.
    pub fn excuse(&mut self, link: usize, apps: Apps) {
        self.excused.resize(self.excused.len().max(link + 1), 0);
        self.excused[link] |= apps;
    }

    pub fn expose(&mut self, until: Time, heir: usize) {
        self.exposures.push((until, heir));
    }

    /// Notes that a write took effect, which it may do only once.
    pub fn run(&mut self, tag: Tag) {
        let now = self.now;
        let record = &mut self[tag];
        assert!(record.ran_at.is_none(), "write {tag} was repeated");
        assert!(record.told != Told::DidNotRun, "{tag} was refused and ran");
        record.ran_at = Some(now);
    }

    /// Notes what a client was told of a request.
    pub fn tell(&mut self, tag: Tag, told: Told) {
        let record = &mut self[tag];
        match told {
            Told::DidNotRun => assert!(record.ran_at.is_none(), "{tag} ran and was refused"),
            _ => assert!(record.ran_at.is_some(), "{tag} succeeded and never ran"),
        }
        record.told = told;
    }

    /// Whether a request was sent, and then its link was lost, or a failover or the guard left it
    /// unconfirmed.
    pub fn may_be_in_doubt(&self, tag: Tag) -> bool {
        let (record, troubles) = (&self[tag], &self.troubles);
        let (listener, since) = (self.accounts[tag.app].listener, record.since);
        if !record.traced {
            return troubles.moved(listener, since);
        }
        let Some(link) = record.link else {
            return false;
        };
        let excused = self.excused.get(link).copied().unwrap_or(0);
        excused & 1 << tag.app != 0
            || troubles.left_unconfirmed(since)
            || troubles.outlasted_hold(since, self.now)
            || (listener == Listener::Read && troubles.moved(listener, since))
    }

    /// Whether a failover may take away what a request did, though its client was told of it.
    pub fn may_be_lost(&self, tag: Tag, ran_at: Time) -> bool {
        let record = &self[tag];
        let unguarded = record.session.user == Some(User::NoWait);
        let at_risk = |&(until, heir): &(Time, usize)| {
            (ran_at <= until || unguarded) && record.copies & 1 << heir == 0
        };
        !self.has(Feature::Replicated) && self.exposures.iter().any(at_risk)
    }

    /// The last write before `tag` that its client was told of, and that must survive.
    pub fn last_safe_write(&self, tag: Tag) -> usize {
        let mut earlier = (1..tag.number).rev();
        (earlier.find(|&number| self.must_survive(Tag { number, ..tag }))).unwrap_or(0)
    }

    /// Checks, at the end, that the master has every write that it must.
    pub fn audit_writes(&self, master: &Node) {
        for (app, account) in self.accounts.iter().enumerate() {
            for number in 1..=account.records.len() {
                let tag = Tag { app, number };
                assert!(
                    !self.must_survive(tag) || master.log().contains(&Change::Write(tag)),
                    "write {tag} was acknowledged and lost"
                );
            }
        }
    }

    fn must_survive(&self, tag: Tag) -> bool {
        let record = &self[tag];
        record.told == Told::Succeeded && !self.may_be_lost(tag, record.ran_at.unwrap())
    }
}

impl Index<Tag> for Ledger {
    type Output = Record;

    fn index(&self, tag: Tag) -> &Record {
        &self.accounts[tag.app].records[tag.number - 1]
    }
}

impl IndexMut<Tag> for Ledger {
    fn index_mut(&mut self, tag: Tag) -> &mut Record {
        &mut self.accounts[tag.app].records[tag.number - 1]
    }
}

impl Tag {
    pub fn parse(word: &str) -> Option<Self> {
        let (app, number) = word.strip_prefix('#')?.split_once('.')?;
        Some(Self {
            app: app.parse().ok()?,
            number: number.parse().ok()?,
        })
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "#{}.{}", self.app, self.number)
    }
}

impl fmt::Debug for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
