//! Works out what the request at the head of a client's inbox needs.

use super::entry::{Entry, Kind};
use super::{ClientId, Relay};
use crate::command::{Class, Command};
use crate::resp::request::{Bounds, Request};
use crate::session::{Needs, Replies, Session, Watch, patience};

/// One request, or a whole transaction that is sent and answered as one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub length: usize,
    /// How many requests come before the last.
    pub preface: u32,
    /// The last request's.
    pub command: Command,
    pub needs: Needs,
    pub kind: Kind,
    /// It must run on a link of the client's own.
    pub private: bool,
    /// It is a remedy, and is never held while there is a node to try.
    pub urgent: bool,
    pub muted: bool,
    /// It is inside MULTI, and will only be queued.
    pub queued: bool,
}

impl Job {
    #[inline]
    pub fn class(&self) -> Class {
        self.command.class()
    }

    #[inline]
    pub fn entry(&self, client: ClientId, length: usize) -> Entry {
        Entry {
            length,
            client: client as u32,
            preface: self.preface,
            command: self.command,
            kind: self.kind,
            writes: self.needs.writes,
            muted: self.muted,
            timed: false,
        }
    }
}

/// Whether a request inside MULTI is queued rather than run.
pub(super) fn is_queued(class: Class) -> bool {
    use Class::{Discard, Exec, Http, Multi, Quit, Reset, Watch};
    !matches!(class, Exec | Discard | Multi | Watch | Reset | Quit | Http)
}

impl Relay {
    #[inline]
    pub(super) fn plan(&mut self, id: ClientId, length: usize) -> Job {
        let mut bundled = std::mem::take(&mut self.bundled);
        let job = self.classify(id, length, &mut bundled);
        self.bundled = bundled;
        job
    }

    /// Counts the requests before the last of the job that was just planned, as it leaves the inbox.
    pub(super) fn count_preface(&mut self, job: &Job) {
        for run in self.bundled[..job.preface as usize].chunk_by(PartialEq::eq) {
            self.stats.requests[run[0].index()] += run.len() as u64;
        }
    }

    #[inline]
    fn classify(&self, id: ClientId, length: usize, bundled: &mut Vec<Command>) -> Job {
        let client = &self.clients[id];
        let session = client.session();
        let request = Request(&client.inbox[..length]);
        let command = request.command();
        let class = command.class();
        let mut job = Job {
            length,
            preface: 0,
            command,
            needs: Needs::of(class),
            kind: Kind::Solo,
            private: true,
            urgent: false,
            muted: session.replies != Replies::On,
            queued: false,
        };
        let rewritten = self.must_run_read_only(id, class);
        if let Some(transaction) = &session.transaction {
            job.queued = is_queued(class);
            job.needs = if class == Class::Exec {
                transaction.needs
            } else {
                Needs::default()
            };
            if class.is_inert() && !rewritten && session.replies != Replies::SkipNext {
                job.kind = Kind::Queued;
            }
            return job;
        }
        (job.kind, job.private) = match class {
            Class::Pop { .. } | Class::StreamRead { .. }
                if patience::timeout_at(class, request).is_some() =>
            {
                (Kind::Solo, true)
            }
            _ if rewritten => (Kind::Solo, false),
            _ if class.is_inert() => (Kind::Plain, false),
            Class::SetInfo => (Kind::Library, false),
            Class::Exec | Class::Discard => (Kind::Plain, false),
            Class::Unwatch if session.watch == Watch::None => (Kind::Plain, false),
            Class::Scan { .. } if self.tags_cursor(request) => (Kind::Solo, false),
            Class::Scan { .. } => (Kind::Plain, false),
            Class::ScriptFlush | Class::Reply => (Kind::Solo, false),
            Class::Wait if self.may_pipeline_wait(id, command, request) => (Kind::Plain, true),
            Class::Unknown if session.pinned => (Kind::Plain, true),
            Class::Multi | Class::Caching
                if self.bundle(&mut job, &client.inbox, session, bundled) =>
            {
                let watching = session.watch == Watch::Active;
                (if watching { Kind::Solo } else { Kind::Plain }, false)
            }
            _ => (Kind::Solo, true),
        };
        job.urgent = matches!(class, Class::Remedy | Class::Kill | Class::Unblock);
        // These flags last for one request, so its end must be seen before the next is planned.
        if session.replies == Replies::SkipNext || session.caching.is_some() {
            job.kind = Kind::Solo;
        }
        if self.owes_login(id) {
            (job.kind, job.private) = (Kind::Solo, true);
        }
        job
    }

    /// Extends a MULTI to its EXEC, or a CLIENT CACHING to the read that it is about, if all of it
    /// has arrived and none of it touches the session.
    fn bundle(
        &self,
        job: &mut Job,
        inbox: &[u8],
        session: &Session,
        commands: &mut Vec<Command>,
    ) -> bool {
        commands.clear();
        let caching = job.class() == Class::Caching;
        if session.is_listening()
            || session.watch == Watch::Lost
            || session.replies == Replies::SkipNext
            || (caching && (session.tracking.is_none() || session.watch != Watch::None))
        {
            return false;
        }
        let bounds = Bounds::new(self.policy.limits.request, true);
        let (mut length, mut needs, mut open) = (0, Needs::default(), false);
        while let Some(request) = Request::first(&inbox[length..], &bounds) {
            let command = request.command();
            length += request.0.len();
            match (command.class(), open) {
                (Class::Read, true) => {}
                (Class::Write, true) => needs.writes = true,
                (Class::Caching, _) if commands.is_empty() => {}
                (Class::Multi, false) if request.count() == 1 => open = true,
                (Class::Exec, true) | (Class::Read, false) => {
                    let may_write = !caching && !self.policy.read_only;
                    let fits = length <= self.policy.limits.request && (may_write || !needs.writes);
                    if fits {
                        *job = Job {
                            length,
                            preface: commands.len() as u32,
                            command,
                            needs,
                            ..*job
                        };
                    }
                    return fits;
                }
                // If an ACL refused MULTI, a blocking command would run, and hold up the link.
                (class @ (Class::Pop { .. } | Class::StreamRead { .. }), true)
                    if patience::timeout_at(class, request).is_some() =>
                {
                    return false;
                }
                (class, true) if class.is_inert() => needs.add(class),
                _ => return false,
            }
            commands.push(command);
        }
        false
    }
}
