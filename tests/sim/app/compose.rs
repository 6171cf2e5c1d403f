//! Chooses a client's next requests, from the families of commands that the seed has switched on.

mod state;

use fastrand::Rng;
use masterline::resp::write;

use super::pipeline::{Ending, Expect, Form, Pipeline};
use crate::clock::{MS, Time, any_scale};
use crate::ledger::{Ledger, Listener, Tag};
use crate::redis::{SCRIPTS, digest, info};
use crate::scenario::{Family, Feature, LARGE};
use crate::session::{CHANNELS, KINDS, PATTERNS, Tracking};

struct Composer<'a> {
    pipeline: &'a mut Pipeline,
    ledger: &'a mut Ledger,
    random: &'a mut Rng,
}

pub fn burst(pipeline: &mut Pipeline, ledger: &mut Ledger, random: &mut Rng) {
    let groups = [1, 1, 1, 2, 2, 4][random.usize(..6)];
    let mut composer = Composer {
        pipeline,
        ledger,
        random,
    };
    for _ in 0..groups {
        if composer.pipeline.is_ready() {
            composer.group();
        }
    }
}

/// Has a client's state checked once more, and then ends its subscriptions one at a time. One that
/// the proxy has lost count of shows when it gives the link away too early.
pub fn epilogue(pipeline: &mut Pipeline, ledger: &mut Ledger, random: &mut Rng) {
    let channels = pipeline.session().channels;
    let mut composer = Composer {
        pipeline,
        ledger,
        random,
    };
    composer.ping();
    for (kind, names) in [CHANNELS, PATTERNS, CHANNELS].iter().enumerate() {
        for at in (0..names.len()).filter(|at| channels[kind] & 1 << at != 0) {
            composer.ask_ok(&format!(
                "{}UNSUBSCRIBE {}",
                KINDS[kind].to_uppercase(),
                names[at]
            ));
            composer.ping();
        }
    }
}

impl Composer<'_> {
    fn group(&mut self) {
        let (session, families) = (self.pipeline.session(), &self.ledger.scenario.families);
        let family = families.get(self.random.usize(..=families.len())).copied();
        match family.unwrap_or(Family::Plain) {
            _ if session.user.is_none() => self.as_stranger(),
            Family::Ending => self.ending(),
            _ if self.pipeline.habits.tunnels => self.read(),
            Family::Reset if self.may_reset() && self.one_in(2) => self.state("RESET"),
            _ if session.monitor => self.ping(),
            _ if session.is_confined() => match self.random.u8(..8) {
                0 => self.write(),
                1 => self.ping(),
                _ => self.subscription(),
            },
            Family::Plain if self.one_in(3) && self.may_write() => {
                self.ask("INFO #", Expect::Exactly(info("master").into()))
            }
            Family::Plain | Family::Reset => self.plain(),
            Family::Login => self.login(),
            Family::Profile => self.profile(),
            Family::Setting => self.setting(),
            Family::Transaction => self.transaction(),
            Family::Pop => self.pop(),
            Family::Stream => self.stream(),
            Family::Wait => self.wait(),
            Family::PubSub => self.pub_sub(),
            Family::Tracking => self.tracking(),
            Family::Ids => self.ids(),
            Family::Muting => self.muting(),
            Family::Scan => self.scan(),
            Family::Script => self.script(),
            Family::Monitor if self.one_in(4) => self.state("MONITOR"),
            Family::Monitor => self.write(),
            Family::Unusual => self.unusual(),
            Family::Fragile => self.fragile(),
        }
    }

    fn may_write(&self) -> bool {
        self.ledger.accounts()[self.pipeline.app()].listener == Listener::Write
    }

    /// A client that owes a password has no id on the server for a REDIRECT to name.
    fn may_reset(&self) -> bool {
        !(self.ledger.has(Feature::Password)
            && self.ledger.scenario.families.contains(&Family::Tracking))
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.random.u8(..count) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())]
    }

    fn send(&mut self, line: &str, expect: Expect, mut form: Form) -> Tag {
        form.inline = self.ledger.has(Feature::InlineRequests) && self.random.bool();
        self.pipeline.add(line, expect, form, self.ledger)
    }

    fn ask(&mut self, line: &str, expect: Expect) {
        self.send(line, expect, Form::default());
    }

    fn ask_ok(&mut self, line: &str) {
        self.ask(line, Expect::Exactly(write::OK.into()));
    }

    fn change(&mut self, line: &str, expect: Expect) -> Tag {
        let form = Form {
            writes: true,
            ..Form::default()
        };
        self.send(line, expect, form)
    }

    /// A request that changes the session. If it may fail and leave the client open, nothing is
    /// sent behind it.
    fn state(&mut self, line: &str) {
        let before = self.pipeline.session();
        self.ask_ok(line);
        let may_fail = line.contains("leaver") || line.contains("REDIRECT");
        let short = [Feature::FewDescriptors, Feature::FullMemory];
        if may_fail || short.into_iter().any(|feature| self.ledger.has(feature)) {
            self.pipeline.await_reply(before);
        }
    }

    fn padding(&mut self) -> usize {
        match self.ledger.has(Feature::LargeValues) && self.one_in(5) {
            true => self.pick(&[1, 1, 2, 2, 4, 6]) * LARGE + self.random.usize(..LARGE / 8),
            false => 0,
        }
    }

    fn access(&mut self, line: &str, writes: bool) -> Tag {
        let padding = self.padding();
        let in_request = writes && !self.one_in(3);
        let form = Form {
            writes,
            padding: if in_request { padding } else { 0 },
            reply_padding: if in_request { 0 } else { padding },
            ..Form::default()
        };
        // Of the two writes, only this one has a reply as large as the data.
        let returns_data = line.starts_with("SET") && form.reply_padding > 0;
        self.send(
            if returns_data { "GETSET # v" } else { line },
            Expect::Data,
            form,
        )
    }

    fn read(&mut self) {
        self.access("GET #", false);
    }

    fn write(&mut self) {
        self.access("SET # v", true);
    }

    fn ping(&mut self) {
        self.ask("PING #", Expect::Pong);
    }

    fn plain(&mut self) {
        for _ in 0..self.pick(&[1, 1, 2, 3]) {
            match self.random.bool() {
                true => self.read(),
                false => self.write(),
            }
        }
    }

    fn as_stranger(&mut self) {
        match self.random.u8(..128) {
            0 if self.ledger.has(Feature::LargeValues) => self.flood(),
            ..8 => drop(self.change("SET # v", Expect::Data)),
            8..16 => self.ping(),
            _ => self.login(),
        }
    }

    /// More than a client that owes a password may pile up, in requests that Redis allows it.
    fn flood(&mut self) {
        let form = Form {
            padding: 16_000,
            ..Form::default()
        };
        self.pipeline.habits.flooded = true;
        for _ in 0..80 {
            self.send("GET #", Expect::Data, form);
        }
    }

    fn transaction(&mut self) {
        let (before, watched) = (self.pipeline.session(), self.one_in(3));
        if watched {
            self.ask_ok("WATCH #");
            if self.one_in(4) {
                return self.ask_ok("UNWATCH");
            }
        }
        self.ask_ok("MULTI");
        self.pipeline.set_transaction(Some(watched));
        let (discards, selects) = (self.one_in(8), self.one_in(8));
        if selects && !discards {
            self.ask_ok(&format!("SELECT {}", 1 - before.database));
        }
        let scripts = self.ledger.scenario.families.contains(&Family::Script) && self.may_write();
        let mut queue = |_| match self.random.u8(..4) {
            0 => self.access("GET #", false),
            1 if scripts => self.change(&format!("EVAL {} 1 #", SCRIPTS[0]), Expect::Data),
            _ => self.access("SET # v", true),
        };
        let tags: Vec<_> = (0..1 + usize::from(watched || selects))
            .map(&mut queue)
            .collect();
        if discards {
            self.pipeline.set_transaction(None);
            return self.ask_ok("DISCARD");
        }
        let form = Form {
            writes: tags.iter().any(|tag| self.ledger[*tag].writes),
            ..Form::default()
        };
        self.send("EXEC", Expect::Exec { tags, watched }, form);
        self.pipeline.set_transaction(None);
        if selects {
            self.pipeline.await_reply(before);
        }
    }

    /// In milliseconds; zero waits for ever.
    fn timeout(&mut self) -> (Time, Option<Time>) {
        let millis = match self.one_in(5) {
            true => 0,
            false => 1 + any_scale(self.random, 512),
        };
        (millis, (millis > 0).then_some(millis * MS))
    }

    fn pop(&mut self) {
        let (millis, timeout) = self.timeout();
        let seconds = format!("{}.{:03}", millis / 1000, millis % 1000);
        let line = match self.random.u8(..4) {
            0 => format!("BLMPOP {seconds} 1 # LEFT"),
            1 => format!("XREADGROUP GROUP g c BLOCK {millis} STREAMS # >"),
            _ => format!("BLPOP # {seconds}"),
        };
        self.change(&line, Expect::Element(timeout));
    }

    fn stream(&mut self) {
        let (millis, timeout) = self.timeout();
        let line = format!("XREAD BLOCK {millis} STREAMS # $");
        self.ask(&line, Expect::Entry(timeout));
    }

    fn wait(&mut self) {
        if self.random.bool() {
            self.write();
        }
        let (wanted, millis) = (self.pick(&[1, 1, 1, 1, 2]), self.pick(&[5, 25, 60]));
        let timeout = millis * MS;
        let line = format!("WAIT {wanted} {millis}");
        self.ask(&line, Expect::Replicas { wanted, timeout });
    }

    fn scan(&mut self) {
        let cursor = match self.pipeline.habits.cursor.clone() {
            cursor if cursor.is_empty() || self.one_in(8) => "0".into(),
            cursor => cursor,
        };
        let line = match self.random.bool() {
            true => format!("SCAN {cursor} MATCH #"),
            false => format!("HSCAN # {cursor}"),
        };
        self.ask(&line, Expect::Scan);
    }

    fn script(&mut self) {
        let script = self.pick(&[0, 0, 1, 2]);
        let known = self.may_write() && self.ledger.facts.scripts & 1 << script != 0;
        let (body, expect) = (SCRIPTS[script], Expect::Script { script, known });
        match self.random.u8(..24) {
            0 => {
                self.ledger.facts.scripts_flushed = true;
                self.ask_ok("SCRIPT FLUSH");
            }
            1..5 => self.ask(&format!("SCRIPT LOAD {body}"), Expect::Loaded(script)),
            5..9 => drop(self.change(&format!("EVAL {body} 1 #"), expect)),
            9..11 => self.ask(&format!("EVAL_RO {body} 1 #"), expect),
            11..15 => self.ask(&format!("EVALSHA_RO {} 1 #", digest(body)), expect),
            _ => drop(self.change(&format!("EVALSHA {} 1 #", digest(body)), expect)),
        }
    }

    fn unusual(&mut self) {
        let error = |text: &str| Expect::Exactly(text.into());
        match self.random.u8(..4) {
            0 => self.ask("NOSUCH #", error("-ERR unknown command 'NOSUCH'\r\n")),
            1 => self.ask(
                "SCRIPT KILL #",
                error("-NOTBUSY No scripts in execution.\r\n"),
            ),
            2 => drop(self.access("MODULE.WRITE #", true)),
            _ => drop(self.access("FLUSHDB #", true)),
        }
    }

    fn fragile(&mut self) {
        let before = self.pipeline.session();
        match self.random.u8(..6) {
            0 if !before.is_subscribed() && before.tracking == Tracking::Off => {
                self.pipeline.habits.tunnels = true;
                self.ask_ok("REPLCONF capa #");
            }
            1 => drop(self.change("HIMPORT PREPARE #", Expect::Data)),
            _ => return self.plain(),
        }
        (self.pipeline.habits.fragile_since).get_or_insert(self.ledger.now);
        self.pipeline.await_reply(before);
    }

    fn ending(&mut self) {
        match self.random.u8(..12) {
            0 | 1 if self.pipeline.habits.tunnels => self.ping(),
            0 => {
                self.ask_ok("QUIT");
                self.pipeline.end(Ending::Quit, b"");
            }

            1 if self.random.bool() => self.pipeline.end(Ending::Garbage, b"*1\r\n:1\r\n"),
            1 => {
                self.ledger.count("post");
                self.pipeline.end(Ending::Garbage, b"POST / HTTP/1.1\r\n");
            }
            2..5 => self.pipeline.end(Ending::HalfClose, b""),
            _ => self.ping(),
        }
    }
}
