//! Checks each frame that a client gets against what Redis would have given it.

use masterline::command::Class;
use masterline::resp::{reply, write};
use masterline::stats::CloseReason;

use super::Origin;
use super::closes::Standing;
use super::errors::Errors;
use super::pipeline::{Expect, Pending, Pipeline};
use crate::clock::{self, MS, Time};
use crate::ledger::{Ledger, Listener, Tag, Told};
use crate::redis::{SCRIPTS, digest};
use crate::scenario::Feature;
use crate::session::{CHANNELS, KINDS, Session, User};

/// With nothing wrong and a node nearby, a reply takes far less. A request that waits for the
/// relay's next sweep takes more.
const PROMPT: Time = 60 * MS;

pub struct Judge {
    app: usize,
    origin: Origin,
    /// The session as the replies so far have confirmed it.
    heard: Session,
    errors: Errors,
    /// When it last wrote, or got a reply.
    progress_at: Time,
    /// When its WATCH was sent.
    watched_at: Time,
    /// The last write that it was told had succeeded, until a WAIT is answered.
    unwaited: Option<Tag>,
}

impl Judge {
    pub fn new(app: usize, origin: Origin, ledger: &Ledger) -> Self {
        Self {
            app,
            origin,
            heard: Session::new(ledger.has(Feature::Password)),
            errors: Errors::default(),
            progress_at: ledger.now,
            watched_at: 0,
            unwaited: None,
        }
    }

    pub fn must_close(&self) -> bool {
        self.errors.must_close()
    }

    pub fn note_progress(&mut self, now: Time) {
        self.progress_at = now;
    }

    /// Tells the ledger which pushes it can count on.
    pub fn publish_interests(&self, pipeline: &Pipeline, ledger: &mut Ledger) {
        let listens = |session: &Session| session.resp3 || session.is_subscribed();
        let (mut channels, mut attentive) = (self.heard.channels, listens(&self.heard));
        for pending in pipeline.pending() {
            (0..3).for_each(|kind| channels[kind] &= pending.after.channels[kind]);
            attentive &= listens(&pending.after);
        }
        // A message on its way to a replica may arrive after the UNSUBSCRIBE.
        let on_replica = ledger.accounts()[self.app].listener == Listener::Read;
        let forgive = on_replica && channels != self.heard.channels;
        ledger.deliveries.set_channels(self.app, channels, forgive);
        (ledger.deliveries).set_attentive(self.app, attentive, ledger.now);
    }

    pub fn check(&mut self, frame: &[u8], pipeline: &mut Pipeline, ledger: &mut Ledger) {
        let (app, shown) = (self.app, || clock::show(frame));
        if self.check_push(frame, pipeline, ledger) {
            return;
        }
        assert!(!self.must_close(), "app {app} is served in the wrong state");
        let mut pending = loop {
            let pending = pipeline.pop();
            match pending.unwrap_or_else(|| panic!("app {app} got {} unasked", shown())) {
                muted if muted.muted => self.errors.pass_muted(&muted, ledger),
                pending => break pending,
            }
        };
        self.check_promptness(&pending, pipeline, ledger);
        if let Expect::Exactly(replies) = &mut pending.expect
            && replies.len() > frame.len()
            && replies.starts_with(frame)
        {
            replies.drain(..frame.len());
            return pipeline.put_back(pending);
        }
        let outcome = match self.accept(&pending, frame, pipeline, ledger) {
            Some(outcome) => {
                self.heard = pending.after;
                Some(outcome)
            }
            None => {
                pending
                    .undo
                    .into_iter()
                    .for_each(|it| pipeline.roll_back(it));
                (self.errors).explain(&pending, frame, self.watched_at, &pipeline.habits, ledger)
            }
        };
        if matches!(pending.class, Class::Exec | Class::Discard) {
            self.errors.end_transaction();
        }
        match outcome {
            Some(outcome) => ledger.count(outcome),
            None => panic!("app {app} got {} without cause for {pending:?}", shown()),
        }
    }

    pub fn check_close(
        &self,
        reason: CloseReason,
        cut: bool,
        pipeline: &Pipeline,
        ledger: &mut Ledger,
    ) {
        let standing = Standing {
            app: self.app,
            origin: self.origin,
            heard: self.heard,
            errors: &self.errors,
            pipeline,
            mid_frame: cut,
        };
        assert!(
            standing.has_earned(reason, ledger),
            "app {} was closed without cause: {reason:?}, with {:?} unanswered",
            self.app,
            pipeline.first_unanswered()
        );
        ledger.count(reason.into());
    }

    fn check_promptness(&mut self, pending: &Pending, pipeline: &Pipeline, ledger: &Ledger) {
        let waited_since = std::mem::replace(&mut self.progress_at, ledger.now);
        // The guard's WAIT for a write may be behind the client's own.
        let blocks =
            pending.blocks() || pipeline.pending().iter().any(|it| it.class == Class::Wait);
        let slow = [
            Feature::SlowReaders,
            Feature::FarNodes,
            Feature::FewDescriptors,
        ];
        assert!(
            ledger.now < waited_since + PROMPT
                || blocks
                || slow.into_iter().any(|feature| ledger.has(feature))
                || ledger.troubles.held(waited_since),
            "{} was answered late without cause",
            pending.tag
        );
    }

    /// Returns whether the frame answers no request.
    fn check_push(&mut self, frame: &[u8], pipeline: &Pipeline, ledger: &mut Ledger) -> bool {
        let app = self.app;
        let next = pipeline
            .first_unanswered()
            .map_or(self.heard, |it| it.after);
        if let [b'+', b'0'..=b'9', ..] = frame {
            assert!(self.heard.monitor, "app {app} got a line of MONITOR");
            ledger.count("monitored");
            return true;
        }
        let parts: Vec<_> = reply::elements(frame).collect();
        let (kind, channel, payload) = match parts[..] {
            [kind, payload] if text(kind) == Some("invalidate") => ("", None, payload),
            [kind, .., channel, payload] => {
                match text(kind).and_then(|it| it.strip_suffix("message")) {
                    Some(kind) => (kind, text(channel), payload),
                    None => return false,
                }
            }
            _ => return false,
        };
        let Some(channel) = CHANNELS.iter().position(|known| Some(*known) == channel) else {
            let key = reply::elements(payload).next().and_then(text);
            let tracker = key.map(|key| key["app".len()..].parse().unwrap());
            (ledger.deliveries).receive_invalidation(app, tracker, ledger.now);
            ledger.count(key.map_or("cache flushed", |_| "key invalidated"));
            return true;
        };
        let kind = KINDS.iter().position(|known| *known == kind).unwrap();
        assert!(
            (self.heard.channels[kind] | next.channels[kind]) & 1 << channel != 0,
            "app {app} got another's message: {}",
            clock::show(frame)
        );
        let tag = text(payload).and_then(Tag::parse).unwrap();
        ledger.deliveries.receive_message(app, kind, tag);
        ledger.count("message");
        true
    }

    /// Names the outcome, if the frame is the request's ordinary reply.
    fn accept(
        &mut self,
        pending: &Pending,
        frame: &[u8],
        pipeline: &mut Pipeline,
        ledger: &mut Ledger,
    ) -> Option<&'static str> {
        let (tag, since) = (pending.tag, ledger[pending.tag].since);
        let (first, second) = {
            let mut elements = reply::elements(frame);
            (elements.next(), elements.next())
        };
        let names_tag = |frame: &[u8]| text(frame).and_then(Tag::parse) == Some(tag);
        if matches!(pending.class, Class::Tracking | Class::Reset | Class::Hello) {
            ledger.deliveries.set_cached(self.app, None);
        }
        match &pending.expect {
            Expect::Exactly(replies) => {
                if pending.class == Class::Watch {
                    self.watched_at = since;
                }
                (replies == frame).then_some("as Redis would")
            }
            Expect::Hello => {
                let id = reply::integer(reply::field(frame, "id")?)?;
                let replica = reply::field(frame, "role").and_then(text) == Some("replica");
                let on_master = ledger.accounts()[self.app].listener == Listener::Write;
                assert!(!(replica && on_master), "{tag} was told of a replica");
                let fits = frame.starts_with(b"%") == pending.after.resp3;
                fits.then(|| self.check_id(id, false, ledger))
            }
            Expect::Id => Some(self.check_id(reply::integer(frame)?, true, ledger)),
            Expect::Info => {
                let (id, library) = text(frame)?.strip_prefix("id=")?.split_once(" lib-name=")?;
                let own = ["\n".into(), format!("lib{}\n", self.app)].contains(&library.into());
                own.then(|| self.check_id(id.parse().unwrap(), true, ledger))
            }
            Expect::Count => reply::integer(frame).map(|_| "counted"),
            Expect::Data => self.check_data(tag, frame, pipeline, ledger),
            Expect::Script { known, .. } if reply::error_code(frame) == Some(b"NOSCRIPT") => {
                let facts = &ledger.facts;
                (!known || facts.scripts_flushed || facts.revoked).then_some("NOSCRIPT")
            }
            Expect::Script { script, .. } => {
                self.check_data(tag, frame, pipeline, ledger)?;
                match pending.class {
                    Class::Script { body: true, .. } => Some(self.note_loaded(*script, ledger)),
                    _ => Some("ran by digest"),
                }
            }
            Expect::Loaded(script) => (text(frame)? == digest(SCRIPTS[*script]))
                .then(|| self.note_loaded(*script, ledger)),
            Expect::Pong => names_tag(second.unwrap_or(frame)).then_some("read"),
            Expect::Published => {
                let own = reply::integer(frame)? as usize == tag.app * 1000 + tag.number;
                own.then_some("published")
            }
            Expect::Queued => (frame == write::QUEUED).then_some("queued"),
            Expect::Exec { tags, .. } => {
                let results: Vec<_> = reply::elements(frame).collect();
                let own = results.get(results.len().checked_sub(tags.len())?..)?;
                for (tag, result) in tags.iter().zip(own) {
                    self.check_data(*tag, result, pipeline, ledger)?;
                }
                (!self.errors.is_doomed()).then_some("committed")
            }
            Expect::Element(timeout) | Expect::Entry(timeout) if reply::is_null(frame) => {
                let over = timeout.is_some_and(|timeout| ledger.now >= since + timeout);
                let ended = ledger.accounts()[self.app].unblock_sent || ledger.facts.draining;
                (over || ended).then_some("timed out")
            }
            Expect::Element(_) => {
                let element = reply::integer(second.filter(|_| first.is_some_and(names_tag))?)?;
                ledger.receive_element(element as usize, tag);
                Some("popped")
            }
            Expect::Entry(_) => {
                let entry = reply::integer(second.filter(|_| first.is_some_and(names_tag))?)?;
                let listener = ledger.accounts()[self.app].listener;
                let next = ledger[tag].anchor.is_none_or(|it| entry as usize <= it + 1);
                assert!(
                    next || ledger.troubles.upset(listener, since),
                    "{tag} skipped an entry"
                );
                Some("entry read")
            }
            Expect::Scan => {
                pipeline.habits.cursor = text(first?)?.into();
                names_tag(reply::elements(second?).next()?).then_some("scanned")
            }
            Expect::Replicas { wanted, timeout } => {
                // Redis gives up what is blocked when its client shuts the sending side.
                let timeout = if pipeline.shuts() { 0 } else { *timeout };
                Some(self.check_wait(tag, reply::integer(frame)?, *wanted, timeout, ledger))
            }
        }
    }

    fn check_data(
        &mut self,
        tag: Tag,
        frame: &[u8],
        pipeline: &Pipeline,
        ledger: &mut Ledger,
    ) -> Option<&'static str> {
        let mut parts = reply::text(frame)?.splitn(3, |byte| *byte == b' ');
        let mut word = || str::from_utf8(parts.next()?).ok();
        let (named, seen) = (Tag::parse(word()?)?, word()?.parse::<usize>().ok()?);
        if named != tag || parts.next()?.len() != ledger[tag].reply_padding {
            return None;
        }
        let safe = ledger.last_safe_write(tag);
        assert!(seen < tag.number, "{tag} ran after the later write {seen}");
        assert!(seen >= safe, "{tag} missed the acknowledged write {safe}");
        if ledger[tag].writes {
            ledger.tell(tag, Told::Succeeded);
            self.unwaited = Some(tag);
            return Some("acknowledged");
        }
        let on_master = ledger.accounts()[self.app].listener == Listener::Write;
        assert!(
            !(ledger[tag].stale && on_master),
            "{tag} read from a former master"
        );
        let (session, since) = (ledger[tag].session, ledger[tag].since);
        if session.is_tracked() && (session.resp3 || session.redirects) {
            let cached = pipeline
                .habits
                .targets
                .last()
                .map(|target| (since, *target));
            ledger.deliveries.set_cached(self.app, cached);
        }
        Some("read")
    }

    fn check_wait(
        &mut self,
        tag: Tag,
        count: i64,
        wanted: i64,
        timeout: Time,
        ledger: &Ledger,
    ) -> &'static str {
        let write = self.unwaited.take();
        if let Some(write) = write {
            assert!(
                count <= ledger[write].copies.count_ones().into(),
                "{tag} counted {count} replicas that lack write {write}"
            );
        }
        let (listener, record) = (ledger.accounts()[self.app].listener, &ledger[tag]);
        let cut_short = ledger.facts.draining
            || listener == Listener::Read
            || record.session.user == Some(User::NoPublish)
            || ledger.troubles.moved(listener, 0);
        assert!(
            count >= wanted || ledger.now >= record.since + timeout || cut_short,
            "{tag} gave up on the replicas without cause"
        );
        if count >= wanted {
            "replicated"
        } else {
            "unreplicated"
        }
    }

    /// Only an id that it asked for makes a client known to others.
    fn check_id(&self, id: i64, asked: bool, ledger: &mut Ledger) -> &'static str {
        let listener = ledger.accounts()[self.app].listener;
        for (app, other) in ledger.accounts().iter().enumerate() {
            if let Some(known) = other.id.filter(|_| other.listener == listener) {
                assert_eq!(known == id, app == self.app, "app {} got id {id}", self.app);
            }
        }
        if asked {
            ledger.account(self.app).id = Some(id);
        }
        "identified"
    }

    fn note_loaded(&self, script: usize, ledger: &mut Ledger) -> &'static str {
        if ledger.accounts()[self.app].listener == Listener::Write {
            ledger.facts.scripts |= 1 << script;
        }
        "script accepted"
    }
}

fn text(frame: &[u8]) -> Option<&str> {
    str::from_utf8(reply::text(frame)?).ok()
}
