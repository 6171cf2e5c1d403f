//! WAIT and WAITAOF, which count from their own connection's last write.
//!
//! On the link that carried the client's last write they are true as they are. If that link is
//! shared they run there in short slices, while other clients use another. On any other link a
//! replicated no-op goes first, which lifts that link's offset past the write.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::client::Stall;
use super::entry::Kind;
use super::job::Job;
use super::{ClientId, LinkId, Relay};
use crate::command::{Class, Command};
use crate::resp::request::Request;
use crate::resp::{integer, reply, write};

/// Is replicated, and changes nothing.
pub(super) const FENCE: [&str; 3] = ["PUBLISH", "__masterline__:wait", ""];
const BRIEF_MS: RangeInclusive<i64> = 1..=10_000;
const SLICE: Duration = Duration::from_millis(10);

impl Relay {
    pub(super) fn send_wait(&mut self, id: ClientId, job: &Job) -> Result<(), Stall> {
        let client = &self.clients[id];
        let (session, wrote_on) = (client.session(), client.wrote_on);
        let request = Request(&client.inbox[..job.length]);
        let counts = wrote_on != 0 && wanted(job.command, request).is_some();
        if counts && (client.unvouched || wrote_on <= self.generation.last_serial_before) {
            self.may_answer(id)?;
            let client = &mut self.clients[id];
            (client.unvouched, client.unwaited, client.scattered) = (false, false, false);
            self.answer(id, job, self.timed_out(id, job.command));
            return Ok(());
        }
        let scattered = client.scattered;
        let may_visit =
            counts && !scattered && !session.is_listening() && session.tracking.is_none();
        let mut shared = self.profiles[client.profile].shared.iter().copied();
        let visit = shared.find(|&link| may_visit && self.links[link].serial == wrote_on);
        let link = visit.map_or_else(|| self.link_for(id, job), Ok)?;
        if counts && (scattered || self.links[link].serial != wrote_on) {
            self.ask_for(id, link, Kind::Fence, &write::request(&FENCE));
        }
        let client = &self.clients[id];
        let request = Request(&client.inbox[..job.length]);
        let patience = client.patience.as_ref();
        let wire =
            patience.and_then(|patience| patience.reissue(request, self.now, visit.map(|_| SLICE)));
        self.launch(id, link, job, wire);
        Ok(())
    }

    /// Whether a WAIT is true as it is on the client's own link, and soon over.
    pub(super) fn may_pipeline_wait(
        &self,
        id: ClientId,
        command: Command,
        request: Request<'_>,
    ) -> bool {
        let client = &self.clients[id];
        let own = client.own.map(|own| &self.links[own]);
        let in_place = own.is_some_and(|own| own.serial == client.wrote_on && own.is_ready());
        let timeout = request.arguments().last().and_then(integer).unwrap_or(0);
        let brief = |wanted: Vec<i64>| {
            BRIEF_MS.contains(&timeout) || wanted.iter().all(|&count| count <= 0)
        };
        in_place
            && client.session().waits
            && !client.unvouched
            && !client.scattered
            && wanted(command, request).is_some_and(brief)
    }

    pub(super) fn on_fence(&mut self, id: ClientId, link: LinkId, answer: &[u8]) {
        match reply::is_error(answer) {
            true => self.clients[id].unvouched = true,
            false => self.clients[id].wrote_on = self.links[link].serial,
        }
    }

    /// Whether this reply ends only a slice of the client's wait.
    pub(super) fn must_wait_on(
        &self,
        id: ClientId,
        link: LinkId,
        command: Command,
        answer: &[u8],
    ) -> bool {
        let client = &self.clients[id];
        let (Some(length), Some(patience)) = (client.solo, &client.patience) else {
            return false;
        };
        let sliced = command.class() == Class::Wait && client.own != Some(link) && !client.ended;
        let got = reply::integer(answer)
            .into_iter()
            .chain(reply::elements(answer).filter_map(reply::integer));
        sliced
            && patience.deadline.is_none_or(|deadline| self.now < deadline)
            && wanted(command, Request(&client.inbox[..length])).is_some_and(|wanted| {
                wanted
                    .into_iter()
                    .zip(got)
                    .any(|(wanted, got)| got < wanted)
            })
    }

    /// Returns the reply to give instead, if the server's does not cover the client's writes.
    pub(super) fn waited(&mut self, id: ClientId, command: Command) -> Option<Vec<u8>> {
        let client = &mut self.clients[id];
        client.session_mut().waits = true;
        (client.unwaited, client.scattered) = (false, false);
        std::mem::take(&mut client.unvouched).then(|| self.timed_out(id, command).to_vec())
    }

    /// What a blocking command answers when its time is up and nothing came.
    pub(super) fn timed_out(&self, id: ClientId, command: Command) -> &'static [u8] {
        match command.name() {
            "wait" => b":0\r\n",
            "waitaof" => b"*2\r\n:0\r\n:0\r\n",
            _ => write::null_array(self.profile(id).resp3),
        }
    }
}

/// The counts that the request asks for; `None` if Redis will reject it.
fn wanted(command: Command, request: Request<'_>) -> Option<Vec<i64>> {
    let mut numbers: Vec<_> = request
        .arguments()
        .skip(1)
        .map(integer)
        .collect::<Option<_>>()?;
    let timeout = numbers.pop()?;
    (timeout >= 0 && numbers.len() == 1 + usize::from(command.name() == "waitaof"))
        .then_some(numbers)
}
