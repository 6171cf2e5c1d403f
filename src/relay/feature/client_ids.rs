//! Translates client ids in requests and replies, and follows the clients that others name.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use foldhash::HashMap;

use super::directory::{KILL_TIMEOUT, Location, NOBODY, RemoteOp};
use crate::command::{Class, Command};
use crate::relay::Event;
use crate::relay::client::Client;
use crate::relay::context::Context;
use crate::relay::key::ClientKey;
use crate::relay::pool::Link;
use crate::relay::schedule::{Stall, WaitFor};
use crate::relay::shared::Shared;
use crate::resp::request::Request;
use crate::resp::{integer, is_word, reply, write};
use crate::session::tracking::{Tracking, redirect_of};
use crate::stats::CloseReason;

const FLUSH_PUSH: &[u8] = b">2\r\n$10\r\ninvalidate\r\n_\r\n";
const FLUSH_MESSAGE: &[u8] = b"*3\r\n$7\r\nmessage\r\n$20\r\n__redis__:invalidate\r\n$-1\r\n";

pub(in crate::relay) struct ClientIds {
    shared: Arc<Shared>,
    worker: usize,
    /// The clients that have been told an id, both ways.
    ids: HashMap<ClientKey, i64>,
    keys: HashMap<i64, ClientKey>,
    /// Whose invalidations go, or are about to go, to which id, both ways.
    targets: BTreeSet<(ClientKey, i64)>,
    followers: BTreeSet<(i64, Option<ClientKey>)>,
    /// Clients that are owed an invalidation of everything, which must go between two frames.
    unflushed: BTreeSet<ClientKey>,
    /// Clients whose own link broke during a CLIENT KILL, and when.
    maybe_killed: HashMap<ClientKey, Instant>,
}

impl ClientIds {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            worker: shared.join(),
            shared,
            ids: HashMap::default(),
            keys: HashMap::default(),
            targets: BTreeSet::new(),
            followers: BTreeSet::new(),
            unflushed: BTreeSet::new(),
            maybe_killed: HashMap::default(),
        }
    }

    /// What CLIENT ID tells a client.
    pub fn id_of(&mut self, client: ClientKey, own: Option<&Link>, cx: &mut Context) -> i64 {
        if let Some(&id) = self.ids.get(&client) {
            return id;
        }
        let id = self.shared.directory().enrol(self.worker);
        self.ids.insert(client, id);
        self.keys.insert(id, client);
        self.locate(client, own, cx);
        id
    }

    pub fn is_sought(&self, client: ClientKey) -> bool {
        self.ids
            .get(&client)
            .is_some_and(|&id| self.shared.directory().is_sought(id))
    }

    pub fn client(&self, id: i64) -> Option<ClientKey> {
        self.keys.get(&id).copied()
    }

    /// Publishes which connection on the server is this client's. Returns whether another client
    /// may be about to act on the link that it had.
    pub fn locate(&self, client: ClientKey, own: Option<&Link>, cx: &mut Context) -> bool {
        let link = own.map(|link| (link.node().tag, link.server_id()));
        let sought = self
            .ids
            .get(&client)
            .is_some_and(|&id| self.shared.directory().locate(id, link));
        if sought {
            cx.schedule.emit(Event::Mail);
        }
        sought
    }

    pub fn remove(&mut self, client: ClientKey, cx: &mut Context) {
        self.unfollow(client);
        self.unflushed.remove(&client);
        self.maybe_killed.remove(&client);
        if let Some(id) = self.ids.remove(&client) {
            self.keys.remove(&id);
            if self.shared.directory().remove(id) {
                cx.schedule.emit(Event::Mail);
            }
        }
    }

    /// What clients of any worker have asked for this worker's.
    pub fn take_mail(&mut self, cx: &mut Context) -> Vec<(i64, RemoteOp)> {
        cx.schedule.wake_waiting(WaitFor::Kill);
        self.shared.directory().take_mail(self.worker)
    }

    /// A request with the ids that the link's node knows.
    pub fn translate(
        &mut self,
        request: Request<'_>,
        link: &mut Link,
        cx: &mut Context,
    ) -> Result<Vec<u8>, Stall> {
        let class = request.command().class();
        let by_mail = class == Class::Kill && self.victim(request).is_some();
        let redirect = redirect_of(request).filter(|_| class == Class::Tracking);
        let (mut directory, mut target) = (self.shared.directory(), Location::Gone);
        if class == Class::Kill && !by_mail {
            directory.begin_kill(cx.now);
        }
        let translated = request.rewrite(|at, argument| {
            let named = integer(argument)
                .filter(|&named| class != Class::Tracking || redirect == Some((at, named)))?;
            target = if by_mail {
                Location::Gone
            } else {
                directory.seek(named, link.node().tag)
            };
            Some(server_id(target).unwrap_or(NOBODY).to_string().into_bytes())
        });
        if directory.has_mail() {
            cx.schedule.emit(Event::Mail);
        }
        match (redirect, link.owned_mut()) {
            (Some((_, id)), _) if target == Location::Unlinked => {
                return Err(Stall::Link(WaitFor::Redirect(id)));
            }
            (Some(_), Some(owned)) => owned.set_redirect(server_id(target)),
            _ => {}
        }
        Ok(translated)
    }

    /// Rewrites the reply to a command that describes connections.
    pub fn describe(
        &mut self,
        client: &Client,
        link: &Link,
        command: Command,
        answer: &[u8],
        cx: &mut Context,
    ) -> Option<Vec<u8>> {
        let own_id = self.id_of(client.key(), Some(link), cx);
        let redirect = client.session().tracking().and_then(Tracking::redirect);
        match command.name() {
            "client|id" => return Some(write::integer(own_id)),
            "client|getredir" => return redirect.map(write::integer),
            "client|trackinginfo" => {
                return Some(reply::replace(
                    answer,
                    reply::field(answer, "redirect")?,
                    &write::integer(redirect?),
                ));
            }
            _ => {}
        }
        let mut text = Vec::with_capacity(answer.len() + answer.len() / 8);
        for field in reply::text(answer)?.split_inclusive(|byte| b" \n".contains(byte)) {
            let keys = [b"id=".as_slice(), b"txt:id=", b"redir="];
            let value = keys
                .into_iter()
                .find_map(|key| field.strip_prefix(key))
                .map(<[u8]>::trim_ascii_end);
            match value.and_then(|value| Some((value, integer(value)?))) {
                Some((value, server_id)) => {
                    let id = self.shared.directory().name(link.node().tag, server_id);
                    text.extend(reply::replace(field, value, id.to_string().as_bytes()));
                }
                None => text.extend_from_slice(field),
            }
        }
        Some(write::string(answer[0], &text))
    }

    /// Applies a CLIENT KILL that Redis has judged. Returns the reply to give instead.
    pub fn handle_kill(
        &mut self,
        killer: ClientKey,
        request: Request<'_>,
        answer: &[u8],
        cx: &mut Context,
    ) -> Option<Vec<u8>> {
        cx.schedule.emit(Event::Mail);
        let Some((victim, skip_me)) = self.victim(request) else {
            let killed_any = !reply::is_error(answer) && reply::integer(answer) != Some(0);
            self.shared.directory().end_kill(killed_any, cx.now);
            return None;
        };
        reply::integer(answer)?;
        let spared = skip_me && self.ids.get(&killer) == Some(&victim);
        let killed = !spared && self.shared.directory().post(victim, RemoteOp::Kill);
        Some(write::integer(u8::from(killed)))
    }

    /// The server has ended a client's own link. Closes the client if a CLIENT KILL did that.
    pub fn handle_cut(&mut self, client: &mut Client, cx: &mut Context) {
        self.maybe_killed.insert(client.key(), cx.now);
        // A client that has to wait for the verdict does so when it is dispatched.
        let _ = self.await_kill(client, cx);
    }

    /// Keeps a client that may have been killed from going on, until Redis has answered the kill.
    #[inline]
    pub fn await_kill(&mut self, client: &mut Client, cx: &mut Context) -> Result<(), Stall> {
        let key = client.key();
        let Some(&broke_at) = self.maybe_killed.get(&key) else {
            return Ok(());
        };
        let Some(killed) = self.shared.directory().was_killed(broke_at, cx.now) else {
            cx.schedule.set_alarm(key, broke_at + KILL_TIMEOUT);
            return Err(Stall::Link(WaitFor::Kill));
        };
        self.maybe_killed.remove(&key);
        if killed {
            client.close(CloseReason::Killed, cx);
        }
        Ok(())
    }

    /// A client's tracking has changed.
    pub fn handle_tracking(&mut self, client: &mut Client) {
        self.unfollow(client.key());
        if let Some(target) = client.session().tracking().and_then(Tracking::redirect) {
            self.follow(client.key(), target);
            // An id that came straight from a server means nothing on the next.
            if !self.shared.directory().gave(target) {
                client.change_session(|session| session.make_fragile());
            }
        }
    }

    pub fn follow(&mut self, client: ClientKey, target: i64) {
        self.targets.insert((client, target));
        self.followers.insert((target, Some(client)));
    }

    pub fn followers(&self, target: i64) -> Vec<ClientKey> {
        let from = self.followers.range((target, None)..);
        from.map_while(|&(id, client)| client.filter(|_| id == target))
            .collect()
    }

    /// Whether a CLIENT TRACKING was sent with a connection that its target no longer has.
    pub fn is_misdirected(&self, tracking: Request<'_>, own: &Link, cx: &mut Context) -> bool {
        let target = redirect_of(tracking).map(|(_, target)| target);
        let found = target.map(|target| self.shared.directory().seek(target, own.node().tag));
        if found == Some(Location::Unlinked) && self.shared.directory().has_mail() {
            cx.schedule.emit(Event::Mail);
        }
        let redirect = own.owned().and_then(|owned| owned.redirect());
        found.is_some_and(|found| {
            found != Location::Gone && redirect.map(Location::At) != Some(found)
        })
    }

    /// The server has forgotten what this client cached, so the client must too.
    pub fn invalidate(&mut self, client: &mut Client, resp3: bool, cx: &mut Context) {
        match client.session().tracking().map(Tracking::redirect) {
            Some(Some(target)) => {
                self.shared.directory().post(target, RemoteOp::Flush);
                cx.schedule.emit(Event::Mail);
            }
            Some(None) if resp3 => self.flush_cache(client, resp3, cx),
            _ => {}
        }
    }

    /// Sends the invalidation of everything, as soon as it can go between two frames.
    pub fn flush_cache(&mut self, client: &mut Client, resp3: bool, cx: &mut Context) {
        if client.outbox().is_mid_frame() || client.outbox().retry().is_some() {
            self.unflushed.insert(client.key());
        } else if resp3 {
            client.push_reply(FLUSH_PUSH, cx);
        } else if client.session().is_subscribed() {
            client.push_reply(FLUSH_MESSAGE, cx);
        }
    }

    #[inline]
    pub fn take_unflushed(&mut self, client: ClientKey) -> bool {
        !self.unflushed.is_empty() && self.unflushed.remove(&client)
    }

    fn unfollow(&mut self, client: ClientKey) {
        for (_, target) in self
            .targets
            .extract_if((client, i64::MIN)..=(client, i64::MAX), |_| true)
        {
            self.followers.remove(&(target, Some(client)));
        }
    }

    /// The client of this proxy that a CLIENT KILL names by its id alone, and SKIPME.
    fn victim(&self, request: Request<'_>) -> Option<(i64, bool)> {
        let (mut victim, mut skip_me) = (None, true);
        let mut arguments = request.arguments().skip(2);
        while let Some(filter) = arguments.next() {
            match arguments.next()? {
                value if is_word(filter, "id") => victim = integer(value),
                value if is_word(filter, "skipme") => skip_me = is_word(value, "yes"),
                _ => return None,
            }
        }
        Some((
            victim.filter(|&victim| self.shared.directory().is_client(victim))?,
            skip_me,
        ))
    }
}

fn server_id(location: Location) -> Option<i64> {
    match location {
        Location::At(id) => Some(id),
        Location::Unlinked | Location::Gone => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;
    use crate::resp::write::words;

    #[test]
    fn a_redirect_waits_for_its_targets_link_and_then_names_that() {
        let mut bench = Bench::new();
        let [tracker, target] = [(); 2].map(|()| bench.client(&[]));
        let [own, other] = [tracker, target].map(|client| bench.own_link(client));
        let Bench { ids, pool, cx, .. } = &mut bench;
        let id = ids.id_of(target, None, cx);
        let request = words(&format!("CLIENT TRACKING ON PREFIX 5 REDIRECT {id}"));
        assert_eq!(
            ids.translate(Request(&request), &mut pool[own], cx),
            Err(Stall::Link(WaitFor::Redirect(id)))
        );
        ids.follow(tracker, id);

        pool[other].set_server_id(42);
        assert!(ids.locate(target, Some(&pool[other]), cx));
        assert_eq!(
            ids.take_mail(cx),
            [(id, RemoteOp::Pin), (id, RemoteOp::Moved)]
        );
        assert_eq!(ids.followers(id), [tracker]);
        let translated = ids.translate(Request(&request), &mut pool[own], cx);
        assert_eq!(
            translated,
            Ok(words("CLIENT TRACKING ON PREFIX 5 REDIRECT 42"))
        );
        ids.remove(tracker, cx);
        assert_eq!(ids.followers(id), []);
    }
}
