//! Works out what the request at the head of a client's inbox needs. Planning changes nothing.

use super::client::Client;
use super::feature::{Cursors, read_only, wait};
use super::key::ClientKey;
use super::pool::{Flags, Mode, Pool, Sent};
use crate::command::{Class, Command};
use crate::policy::Policy;
use crate::resp::request::{Bounds, Request};
use crate::session::{Needs, Replies, Watch, blocking};
use crate::stats::Stats;

/// One request, or a whole transaction that is sent and answered as one.
#[derive(Clone, Copy, Debug)]
pub(super) struct Job {
    pub length: usize,
    /// How many requests come before the last.
    pub preface: u32,
    /// The last request's.
    pub command: Command,
    pub needs: Needs,
    pub mode: Mode,
    /// The job must run on a link of the client's own.
    pub private: bool,
    pub muted: bool,
    /// The job is inside MULTI, and will only be queued.
    pub queued: bool,
}

#[derive(Debug, Default)]
pub(super) struct Planner {
    /// The commands before the last, of the last transaction that was planned.
    preface: Vec<Command>,
}

impl Job {
    #[inline]
    pub fn class(&self) -> Class {
        self.command.class()
    }

    /// The job is a remedy, and is never held while there is a node to try.
    #[inline]
    pub fn is_urgent(&self) -> bool {
        !self.queued && self.class().is_urgent()
    }

    /// Whether the job writes, now or when its transaction is executed.
    #[inline]
    pub fn leads_to_write(&self) -> bool {
        self.needs.writes || self.class().writes()
    }

    /// Whether the requests that follow would run in the wrong state if this one failed.
    pub fn changes_session(&self) -> bool {
        !self.queued && self.class().changes_session()
    }

    #[inline]
    pub fn sent(&self, client: ClientKey) -> Sent {
        let mut flags = Flags::empty();
        flags.set(Flags::WRITES, self.needs.writes);
        flags.set(Flags::NAMES_ROLE, self.needs.role);
        flags.set(Flags::MUTED, self.muted);
        Sent {
            client,
            preface: self.preface,
            command: self.command,
            mode: self.mode,
            flags,
        }
    }
}

impl Planner {
    #[inline]
    pub fn plan(
        &mut self,
        client: &Client,
        length: usize,
        pool: &Pool,
        policy: &Policy,
        cursors: &Cursors,
    ) -> Job {
        use Class::*;
        let (session, profile) = (client.session(), pool.profile_of(client));
        let request = Request(&client.inbox()[..length]);
        let command = request.command();
        let class = command.class();
        let mut job = Job {
            length,
            preface: 0,
            command,
            needs: Needs::of(class),
            mode: Mode::Exclusive,
            private: true,
            muted: session.replies() != Replies::On,
            queued: false,
        };
        let rewritten = policy.read_only && read_only::must_rewrite(class, profile);
        // These flags last for one request, so its end must be seen before the next is planned.
        let skipping = session.replies() == Replies::SkipNext;
        if let Some(transaction) = session.transaction() {
            job.queued = class.is_queued();
            job.needs = if class == Exec {
                transaction.needs()
            } else {
                Needs::default()
            };
            if class.is_inert() && !rewritten && !skipping {
                job.mode = Mode::Queued;
            }
            return job;
        }
        if profile.owes_login() {
            return job;
        }
        let (plain, exclusive) = (Mode::Plain, Mode::Exclusive);
        (job.mode, job.private) = match class {
            Read | Role | Write | Publish | ScriptLoad | Exec | Discard => (plain, false),
            Script { .. } => (if rewritten { exclusive } else { plain }, false),
            Pop { .. } | StreamRead { .. } if !blocks(class, request) => (plain, false),
            Scan { .. } => (
                if cursors.tags(request) {
                    exclusive
                } else {
                    plain
                },
                false,
            ),
            SetInfo => (Mode::SetInfo, false),
            Unwatch if session.watch() == self::Watch::None => (plain, false),
            ScriptFlush | Reply => (exclusive, false),
            Wait if wait::may_pipeline(client, request, pool) => (plain, true),
            Unknown if session.is_pinned() => (plain, true),
            Multi | Caching if self.bundle(&mut job, client, policy) => (
                if session.watch() == self::Watch::Active {
                    exclusive
                } else {
                    plain
                },
                false,
            ),
            Pop { .. }
            | StreamRead { .. }
            | Wait
            | Admin
            | Remedy
            | Multi
            | Watch
            | Unwatch
            | Subscribe(_)
            | Unsubscribe(_)
            | Monitor
            | Auth
            | Hello
            | Select
            | Reset
            | Quit
            | Setting
            | Tracking
            | Caching
            | Describe
            | Kill
            | Unblock
            | Tunnel
            | Fragile
            | Http
            | Unknown => (exclusive, true),
        };
        if skipping || session.is_caching() {
            job.mode = exclusive;
        }
        job
    }

    /// Counts the requests before the last of the job that was just planned, as it leaves the inbox.
    #[inline]
    pub fn count_preface(&self, job: &Job, stats: &mut Stats) {
        if job.preface > 0 {
            for run in self.preface.chunk_by(PartialEq::eq) {
                stats.requests[run[0].index()] += run.len() as u64;
            }
        }
    }

    /// Extends a MULTI to its EXEC, or a CLIENT CACHING to the read that it is about, if all of it
    /// has arrived and none of it touches the session.
    fn bundle(&mut self, job: &mut Job, client: &Client, policy: &Policy) -> bool {
        let (commands, session, inbox) = (&mut self.preface, client.session(), &client.inbox()[..]);
        commands.clear();
        let caching = job.class() == Class::Caching;
        if session.is_listening()
            || session.watch() == Watch::Lost
            || session.replies() == Replies::SkipNext
            || (caching && (session.tracking().is_none() || session.watch() != Watch::None))
        {
            return false;
        }
        let bounds = Bounds::new(policy.limits.request, true);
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
                    let may_write = !caching && !policy.read_only;
                    let fits = length <= policy.limits.request && (may_write || !needs.writes);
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
                (class, true) if class.is_inert() && !blocks(class, request) => needs.add(class),
                _ => return false,
            }
            commands.push(command);
        }
        false
    }
}

fn blocks(class: Class, request: Request<'_>) -> bool {
    blocking::timeout_at(class, request).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    #[test]
    fn only_what_blocks_or_changes_the_session_leaves_the_shared_link() {
        let mut bench = Bench::new();
        for (lines, mode, private, preface) in [
            (&["SET k v"][..], Mode::Plain, false, 0),
            (&["XREAD STREAMS s 0"], Mode::Plain, false, 0),
            (&["XREAD BLOCK 0 STREAMS s 0"], Mode::Exclusive, true, 0),
            (&["MULTI", "INCR n", "EXEC"], Mode::Plain, false, 2),
            (&["MULTI", "INCR n"], Mode::Exclusive, true, 0),
            (&["MULTI", "SELECT 1", "EXEC"], Mode::Exclusive, true, 0),
            (&["MULTI", "BLPOP q 0", "EXEC"], Mode::Exclusive, true, 0),
            (&["JSON.GET k"], Mode::Exclusive, true, 0),
        ] {
            let client = bench.client(lines);
            let job = bench.plan(client);
            assert_eq!(
                (job.mode, job.private, job.preface),
                (mode, private, preface),
                "{lines:?}"
            );
        }
    }

    #[test]
    fn a_client_that_owes_a_password_shares_nothing() {
        let mut bench = Bench::new();
        let (client, owing) = (bench.client(&["GET k"]), bench.pool.profiles().initial());
        bench.pool.move_client(&mut bench.clients[client], owing);
        let job = bench.plan(client);
        assert_eq!((job.mode, job.private), (Mode::Exclusive, true));
    }
}
