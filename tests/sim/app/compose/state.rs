//! The families of commands that concern a client's connection, or another's.

use super::Composer;
use crate::app::pipeline::Expect;
use crate::scenario::Feature;
use crate::session::{CHANNELS, KINDS, PASSWORD, PATTERNS, Tracking, User};

impl Composer<'_> {
    pub(super) fn login(&mut self) {
        let user: &str = match self.random.u8(..4) {
            0 | 1 if self.ledger.has(Feature::Revocation) => User::Leaver,
            1.. if self.ledger.has(Feature::Users) => {
                self.pick(&[User::NoWait, User::NoPublish, User::NoAdmin])
            }
            _ => User::Default,
        }
        .into();
        let password = if self.one_in(10) { "wrong" } else { PASSWORD };
        let password = match user == "default" && !self.ledger.has(Feature::Password) {
            true => PASSWORD,
            false => password,
        };
        let line = match self.random.u8(..10) {
            0 => format!("HELLO {} AUTH {user} {password}", self.pick(&[2, 3])),
            1 if user == "default" && self.ledger.has(Feature::Password) => {
                format!("AUTH {password}")
            }
            _ => format!("AUTH {user} {password}"),
        };
        self.state(&line);
    }

    pub(super) fn profile(&mut self) {
        let line = self.pick(&["SELECT 0", "SELECT 1", "HELLO 2", "HELLO 3"]);
        self.state(line);
    }

    pub(super) fn setting(&mut self) {
        let app = self.pipeline.app();
        match self.random.u8(..6) {
            0 => self.state(&format!("CLIENT SETNAME app{app}")),
            1 => self.state("CLIENT SETNAME "),
            2 => self.state("CLIENT NO-EVICT on"),
            3 => self.state("CLIENT NO-EVICT off"),
            4 => self.ask_ok(&format!("CLIENT SETINFO lib-name lib{app}")),
            _ => self.ask("CLIENT INFO", Expect::Info),
        }
    }

    /// Mostly one kind, so that subscribers, publishers and unsubscribers meet.
    fn kind(&mut self) -> usize {
        self.pick(&[0, 0, 0, 0, 1, 2])
    }

    pub(super) fn pub_sub(&mut self) {
        match self.random.u8(..8) {
            0 if !self.pipeline.session().resp3 => self.state("HELLO 3"),
            ..4 => self.subscription(),
            _ => {
                let verb = if self.kind() == 2 {
                    "SPUBLISH"
                } else {
                    "PUBLISH"
                };
                let line = format!("{verb} {} #", self.pick(&CHANNELS));
                self.change(&line, Expect::Published);
            }
        }
    }

    pub(super) fn subscription(&mut self) {
        let kind = self.kind();
        let leaves = self.pipeline.session().channels[kind] != 0 && !self.one_in(4);
        let leaves = leaves || self.one_in(12);
        let verb = if leaves { "UNSUBSCRIBE" } else { "SUBSCRIBE" };
        let mut line = KINDS[kind].to_uppercase() + verb;
        let count = match leaves {
            true => self.pick(&[0, 0, 1, 1, 2]),
            false => self.pick(&[1, 2, 2, 3]),
        };
        for _ in 0..count {
            line.push(' ');
            line += self.pick(if kind == 1 { &PATTERNS } else { &CHANNELS });
        }
        self.state(&line);
    }

    /// A client of the same listener that knows its id.
    fn neighbour(&mut self) -> Option<(usize, i64)> {
        let (app, accounts) = (self.pipeline.app(), self.ledger.accounts());
        let known = (accounts.iter().enumerate())
            .filter(|(at, other)| *at != app && other.listener == accounts[app].listener)
            .filter_map(|(at, other)| Some((at, other.id?)));
        self.random.choice(known.collect::<Vec<_>>())
    }

    pub(super) fn tracking(&mut self) {
        let (session, app) = (self.pipeline.session(), self.pipeline.app());
        match (session.tracking, self.random.u8(..8)) {
            (Tracking::Off, 0 | 1) => self.ask("CLIENT ID", Expect::Id),
            (Tracking::Off, 2 | 3) if !session.resp3 => self.state("HELLO 3"),
            (Tracking::Off, 2) => self.state("SUBSCRIBE a"),
            (Tracking::Off, _) => {
                let mut line = format!("CLIENT TRACKING on{}", self.pick(&["", "", " OPTIN"]));
                let target = self.neighbour().filter(|_| !self.one_in(3));
                line.extend(target.map(|(_, id)| format!(" REDIRECT {id}")));
                let target = target.map_or(app, |(target, _)| target);
                self.pipeline.habits.targets.push(target);
                self.ledger.deliveries.note_tracker(app, target);
                self.state(&line);
            }
            (_, 0) => self.state("CLIENT TRACKING off"),
            (Tracking::OptIn, _) => {
                self.ask_ok("CLIENT CACHING yes");
                self.read();
            }
            (Tracking::On, _) => self.read(),
        }
    }

    pub(super) fn ids(&mut self) {
        let may_kill = self.pipeline.session().user != Some(User::NoAdmin);
        match (self.random.u8(..8), self.neighbour()) {
            (0, Some((victim, id))) => {
                self.ledger.account(victim).kill_sent |= may_kill;
                self.ask(&format!("CLIENT KILL ID {id}"), Expect::Count);
            }
            (1 | 2, Some((victim, id))) => {
                self.ledger.account(victim).unblock_sent = true;
                self.ask(&format!("CLIENT UNBLOCK {id}"), Expect::Count);
            }
            (3, _) if !may_kill || self.one_in(2) => {
                self.ledger.facts.killed_by_type |= may_kill;
                self.ask("CLIENT KILL TYPE pubsub", Expect::Count);
            }
            (4, _) => self.ask("CLIENT INFO", Expect::Info),
            _ => self.ask("CLIENT ID", Expect::Id),
        }
    }

    pub(super) fn muting(&mut self) {
        // A muted refusal would leave the client unaware of its own state.
        if self.ledger.has(Feature::FewDescriptors) {
            return self.plain();
        }
        self.pipeline.set_muted(true);
        if self.random.bool() {
            self.ask_ok("CLIENT REPLY SKIP");
            self.write();
            return self.pipeline.set_muted(false);
        }
        self.ask_ok("CLIENT REPLY OFF");
        self.plain();
        self.pipeline.set_muted(false);
        self.ask_ok("CLIENT REPLY ON");
    }
}
