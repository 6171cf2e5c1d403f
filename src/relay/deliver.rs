//! Matches a reply to the request at the head of its link, and acts on it.

use super::entry::{Entry, Kind};
use super::fate::Loss;
use super::{ClientId, LinkId, Relay};
use crate::buffer::LARGE;
use crate::command::Class;
use crate::resp::reply;
use crate::stats::{CloseReason, Stats};

impl Relay {
    pub(super) fn on_reply(&mut self, id: LinkId, answer: &[u8], streamed: bool) {
        let Some(entry) = self.links[id].entries.front().copied() else {
            return self.lose_link(id, Loss::Broken);
        };
        if !streamed {
            self.learn_from_reply(id, answer);
        }
        let client = entry
            .client()
            .filter(|&client| !self.clients[client].closed);
        match (entry.kind, client) {
            (Kind::Solo, Some(client)) => self.on_solo_reply(client, id, entry, answer, streamed),
            (Kind::Plain | Kind::Queued | Kind::Library, Some(client)) => {
                self.on_plain_reply(client, id, &entry, answer, streamed);
            }
            _ => {
                self.retire_head(id);
                self.on_own_reply(id, entry.kind, client, answer);
            }
        }
        if let Some(client) = client {
            if answer.starts_with(b"-ERR Protocol error")
                && !matches!(entry.command.class(), Class::Script { .. })
            {
                self.close(client, CloseReason::ProtocolError);
            }
            self.retract_if_drained(client);
        }
    }

    fn on_own_reply(&mut self, id: LinkId, kind: Kind, client: Option<ClientId>, answer: &[u8]) {
        match (kind, client) {
            (Kind::Anchor, Some(client)) => self.on_anchor(client, id, answer),
            (Kind::Fence, Some(client)) => self.on_fence(client, id, answer),
            (Kind::Proof, Some(client)) => self.on_proof(client, id, answer),
            (Kind::Setup, _) => self.on_setup(id, answer),
            (Kind::Requeue, _) if super::greet::is_passing(answer) => self.on_setup(id, answer),
            (Kind::Hello, _) => self.on_hello(id, answer),
            (Kind::Role, _) => self.on_role(id, answer),
            (Kind::Screen, _) => self.on_screen(id, answer),
            (Kind::Script, _) => self.on_script_loaded(id, answer),
            (Kind::Confirm, _) => self.on_confirm(id, answer),
            (Kind::MayWait, _) => self.on_may_wait(id, answer),
            _ => {}
        }
    }

    fn on_plain_reply(
        &mut self,
        id: ClientId,
        link: LinkId,
        entry: &Entry,
        answer: &[u8],
        streamed: bool,
    ) {
        if !streamed && self.open_reply(link, entry, answer).is_some() {
            self.tell(id, answer);
        }
        self.clients[id].end_kept();
        if let Some(sent) = self.links[link].timed_at.filter(|_| entry.timed) {
            self.stats.latencies.push((entry.command, self.now - sent));
        }
        let log = std::mem::take(&mut self.links[link].log);
        let request = &log[..entry.length];
        let counts = self.clients[id].retraction.is_none();
        if counts {
            tally(&mut self.stats, entry, answer);
            self.clients[id].earn(1, if streamed { LARGE } else { answer.len() });
            self.clients[id].answered();
            if entry.kind == Kind::Library && !reply::is_error(answer) {
                self.set_library(id, link, request);
            }
        }
        let queued = (counts && entry.kind == Kind::Queued).then(|| request.to_vec());
        self.links[link].log = log;
        self.retire_head(link);
        if let Some(request) = queued {
            self.record_queued(id, entry.command.class(), &request, answer);
        }
    }

    fn on_solo_reply(
        &mut self,
        id: ClientId,
        link: LinkId,
        mut entry: Entry,
        answer: &[u8],
        streamed: bool,
    ) {
        let subscribes = matches!(
            entry.command.class(),
            Class::Subscribe(_) | Class::Unsubscribe(_)
        );
        if subscribes && matches!(answer, [b'*' | b'>', ..]) {
            // Confirmations are pushes, which CLIENT REPLY does not mute.
            entry.muted = false;
            if !self.on_confirmation(id, link, &entry, answer) {
                return self.tell(id, answer);
            }
        }
        self.links[link].confirmations = (0, 0);
        self.retire_head(link);
        if self.must_wait_on(id, link, entry.command, answer) {
            self.clients[id].solo = None;
            return;
        }
        let Some(length) = self.clients[id].solo else {
            return;
        };
        tally(&mut self.stats, &entry, answer);
        let instead = self.conclude(id, link, &mut entry, answer);
        let answer = instead.as_deref().unwrap_or(answer);
        if !streamed && self.open_reply(link, &entry, answer).is_some() {
            self.tell(id, answer);
        }
        let client = &mut self.clients[id];
        client.end_kept();
        // A pop that is kept back may yet have to be reissued.
        if !client.kept.last().is_some_and(|kept| kept.pop) {
            self.finish(id, length, entry.preface + 1);
        }
        self.recover();
    }

    /// Decides, before its first byte, what becomes of a reply. Returns who is to get it.
    pub(super) fn open_reply(
        &mut self,
        link: LinkId,
        entry: &Entry,
        answer: &[u8],
    ) -> Option<ClientId> {
        let id = entry.client().filter(|&id| !self.clients[id].closed)?;
        self.follow_refusal(id, link, entry);
        if entry.muted {
            return None;
        }
        let pop = entry.kind == Kind::Solo && self.clients[id].patience.is_some();
        let opaque = matches!(entry.command.class(), Class::Script { .. } | Class::Unknown);
        let remedy = matches!(
            entry.command.class(),
            Class::Remedy | Class::Kill | Class::Unblock
        );
        let failed = reply::is_error(answer) && entry.preface == 0 && !opaque;
        let no_effect = failed || (pop && reply::is_null(answer));
        if entry.writes && !(no_effect || remedy) {
            self.acknowledge(id, link, entry.preface, pop);
        }
        Some(id)
    }
}

/// Counts an answered entry's last request.
pub(super) fn tally(stats: &mut Stats, entry: &Entry, answer: &[u8]) {
    stats.requests[entry.command.index()] += 1;
    let last = if entry.preface == 0 {
        Some(answer)
    } else {
        last_line(answer)
    };
    stats.errors[entry.command.index()] += u64::from(last.is_some_and(reply::is_error));
}

/// The last reply of a transaction, if that is an EXECABORT or one of the proxy's own errors.
pub(super) fn last_line(replies: &[u8]) -> Option<&[u8]> {
    let start = memchr::memrchr(b'\n', replies.strip_suffix(b"\n")?)? + 1;
    let line = &replies[start..];
    (line.starts_with(b"-") && reply::frames(replies).last() == Some(line)).then_some(line)
}
