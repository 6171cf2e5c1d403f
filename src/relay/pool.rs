//! A worker's links, and who may use which.
//!
//! A link's phase, use and profile change only in [`Pool::transition`], which moves it between the
//! lists in the same step. A client's own link and that link's owner are set together here too.

mod capacity;
mod dials;
mod link;
mod profiles;

use std::ops::{Index, IndexMut};
use std::sync::Arc;

use slotmap::SlotMap;

use self::capacity::{Capacity, Vacancy};
use self::dials::Dials;
use self::link::Place;
pub(super) use self::link::{
    Aux, Entry, Flags, Frame, Lane, Link, Mode, Origin, Owned, Phase, Reach, Recall, Recalled,
    Replay, STALLED, Sent, Service, Stream, Use, is_push,
};
use self::profiles::Profiles;
use super::Event;
use super::client::Client;
use super::context::Context;
use super::key::{LinkKey, ProfileKey};
use super::schedule::{Stall, Teardown, WaitFor};
use super::upstream::{Node, Upstream};
use crate::address::Address;
use crate::descriptors::{Descriptor, Descriptors, Purpose};
use crate::session::Profile;
use crate::topology::{Room, Signal};

/// Shared links for one profile and lane. All but the first exist only while those before are stalled.
const MOST_SHARED: usize = 8;

pub(super) struct Pool {
    links: SlotMap<LinkKey, Link>,
    profiles: Profiles,
    dials: Dials,
    capacity: Capacity,
    stamps: u64,
    descriptors: Arc<Descriptors>,
    /// The descriptors of private links that were lost, kept so that their owners can open others.
    reserved: Vec<Descriptor>,
    /// Those of other closed links, whose sockets are dropped before the next link is dialled.
    closing: Vec<Descriptor>,
}

/// Why a link is closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Loss {
    /// The socket failed, or the node turned the link down.
    Broken,
    /// The proxy has no more use for it.
    Dropped,
    /// The link's node is no longer the master.
    Switched,
}

impl Index<LinkKey> for Pool {
    type Output = Link;

    #[inline]
    fn index(&self, key: LinkKey) -> &Link {
        &self.links[key]
    }
}

impl IndexMut<LinkKey> for Pool {
    #[inline]
    fn index_mut(&mut self, key: LinkKey) -> &mut Link {
        &mut self.links[key]
    }
}

impl Pool {
    pub fn new(descriptors: Arc<Descriptors>) -> Self {
        Self {
            links: SlotMap::with_key(),
            profiles: Profiles::new(),
            dials: Dials::default(),
            capacity: Capacity::default(),
            stamps: 0,
            descriptors,
            reserved: Vec::new(),
            closing: Vec::new(),
        }
    }

    #[inline]
    pub fn get_mut(&mut self, key: LinkKey) -> Option<&mut Link> {
        self.links.get_mut(key)
    }

    /// `None` if the link is closed or gone.
    pub fn open(&self, key: LinkKey) -> Option<&Link> {
        self.links.get(key).filter(|link| !link.is_closed())
    }

    pub fn links(&self) -> impl Iterator<Item = &Link> {
        self.links.values()
    }

    pub fn open_where(&self, chosen: impl Fn(&Link) -> bool) -> Vec<LinkKey> {
        let links = self
            .links()
            .filter(|link| !link.is_closed() && chosen(link));
        links.map(Link::key).collect()
    }

    #[inline]
    pub fn profiles(&self) -> &Profiles {
        &self.profiles
    }

    pub fn profiles_mut(&mut self) -> &mut Profiles {
        &mut self.profiles
    }

    #[inline]
    pub fn profile_of(&self, client: &Client) -> &Profile {
        self.profiles.get(client.profile())
    }

    pub fn link_profile(&self, key: LinkKey) -> &Profile {
        self.profiles.get(self.links[key].profile())
    }

    pub fn with_profile(&mut self, key: LinkKey) -> (&mut Link, &Profile) {
        let link = &mut self.links[key];
        let profile = self.profiles.get(link.profile());
        (link, profile)
    }

    /// Counts a new client. Returns its profile.
    pub fn add_client(&mut self) -> ProfileKey {
        self.profiles.add_client(self.profiles.initial());
        self.profiles.initial()
    }

    pub fn remove_client(&mut self, client: &Client) {
        self.profiles.remove_client(client.profile());
    }

    pub fn move_client(&mut self, client: &mut Client, profile: ProfileKey) {
        self.profiles.remove_client(client.profile());
        self.profiles.add_client(profile);
        client.set_profile(profile);
    }

    /// A shared link that takes requests, for which one is opened if need be.
    #[inline]
    pub fn shared_link(
        &mut self,
        profile: ProfileKey,
        lane: Lane,
        upstream: &Upstream,
        cx: &mut Context,
    ) -> Result<LinkKey, Stall> {
        if let Some(link) = self.ready_link(profile, lane, cx) {
            return Ok(link);
        }
        let shared = self.profiles.shared(profile, lane);
        if shared.iter().all(|&link| self.links[link].is_ready()) {
            if shared.len() >= MOST_SHARED {
                return Ok(shared[cx.random.usize(..shared.len())]);
            }
            self.dial(profile, Use::Shared(lane), true, upstream, cx)?;
        }
        Err(upstream.stall(WaitFor::SharedLink(profile)))
    }

    /// A shared link that can take a request now, without a dial.
    #[inline(always)]
    pub fn ready_link(
        &mut self,
        profile: ProfileKey,
        lane: Lane,
        cx: &mut Context,
    ) -> Option<LinkKey> {
        let shared = self.profiles.shared(profile, lane);
        let free = |link: &Link| link.is_ready() && !link.is_stalled(cx.now);
        if let Some(&link) = shared.iter().find(|&&link| free(&self.links[link])) {
            return Some(link);
        }
        if shared.len() >= MOST_SHARED {
            return None;
        }
        self.take_spare(profile, Use::Shared(lane), cx)
    }

    /// A link of this profile that owes nothing, for one login. A spare one is lent for it.
    pub fn idle_link(&mut self, profile: ProfileKey, cx: &mut Context) -> Option<LinkKey> {
        let idle =
            |&link: &LinkKey| self.links[link].is_ready() && self.links[link].log().is_empty();
        let lanes = [Lane::General, Lane::Reads].map(|lane| self.profiles.shared(profile, lane));
        if let Some(shared) = lanes.into_iter().flatten().copied().find(idle) {
            return Some(shared);
        }
        let spare = self.profiles.spare(profile).take(MOST_SHARED).find(idle)?;
        self.transition(spare, cx, |place| place.usage = Use::Lent);
        Some(spare)
    }

    /// Makes a lent link spare again.
    pub fn take_back(&mut self, key: LinkKey, cx: &mut Context) {
        self.transition(key, cx, |place| place.usage = Use::Spare);
    }

    /// Gives a client a link of its own. The session has yet to be replayed on it.
    pub fn assign(
        &mut self,
        client: &mut Client,
        profile: ProfileKey,
        urgent: bool,
        upstream: &Upstream,
        cx: &mut Context,
    ) -> Result<LinkKey, Stall> {
        let usage = Use::Owned(Owned::new(client.key(), Replay::Session));
        let own = match self.take_spare(profile, usage, cx) {
            Some(spare) => spare,
            None => self.dial(profile, usage, urgent, upstream, cx)?,
        };
        client.route_mut().set_own(Some(own));
        Ok(own)
    }

    /// Makes a shared link that carries only one client's requests that client's own.
    pub fn adopt(&mut self, key: LinkKey, client: &mut Client, cx: &mut Context) {
        let owned = Owned::new(client.key(), Replay::Done);
        self.transition(key, cx, |place| place.usage = Use::Owned(owned));
        client.route_mut().set_own(Some(key));
    }

    /// Takes a client's own link from it: for the next client if `reuse` is safe, or else to close it.
    pub fn release(&mut self, client: &mut Client, reuse: bool, cx: &mut Context) {
        let Some(own) = client.route().own() else {
            return;
        };
        let link = &mut self.links[own];
        link.confirmation_mut().cancel();
        link.forget_pause();
        if !(reuse && link.is_reusable()) {
            self.close(own, Loss::Dropped, cx);
        }
        self.disown(own, Some(client), Use::Spare, cx);
    }

    /// Gives a link another use. `owner` must be its owner, if it has one.
    pub fn disown(
        &mut self,
        key: LinkKey,
        owner: Option<&mut Client>,
        usage: Use,
        cx: &mut Context,
    ) {
        debug_assert_eq!(self.links[key].owner(), owner.as_deref().map(Client::key));
        self.transition(key, cx, |place| place.usage = usage);
        if let Some(owner) = owner {
            owner.route_mut().set_own(None);
        }
    }

    pub fn dial_for_admission(
        &mut self,
        profile: ProfileKey,
        upstream: &Upstream,
        cx: &mut Context,
    ) -> Result<LinkKey, Stall> {
        self.dial(profile, Use::Admission, true, upstream, cx)
    }

    /// Records that a request has moved a private link to another profile.
    pub fn move_link(&mut self, key: LinkKey, profile: ProfileKey, cx: &mut Context) {
        self.transition(key, cx, |place| place.profile = profile);
    }

    /// Moves a link on in its life. One that is on its way out never comes back.
    pub fn set_phase(&mut self, key: LinkKey, phase: Phase, cx: &mut Context) {
        let current = self.links[key].phase();
        let allowed = match current {
            Phase::Closed | Phase::Finishing(_) => false,
            Phase::Superseded => phase == Phase::Parting,
            Phase::Parting => matches!(phase, Phase::Finishing(_)),
            Phase::Retiring => matches!(phase, Phase::Finishing(_)),
            _ => *current != phase,
        };
        if allowed {
            self.transition(key, cx, |place| place.phase = phase);
        }
    }

    /// Sends nothing more on a link, and closes it as soon as it owes nothing.
    pub fn retire(&mut self, key: LinkKey, cx: &mut Context) {
        match self.links[key].log().is_empty() {
            true => self.close(key, Loss::Dropped, cx),
            false => self.set_phase(key, Phase::Retiring, cx),
        }
    }

    /// Closes a link. What was on it is dealt with in its teardown.
    pub fn close(&mut self, key: LinkKey, loss: Loss, cx: &mut Context) {
        let link = &mut self.links[key];
        let opened = match link.phase() {
            Phase::Closed => return,
            Phase::Queued(_) | Phase::Dialling | Phase::Handshake => false,
            _ => true,
        };
        match link.owner().is_some() && loss != Loss::Dropped {
            true => self.reserved.extend(link.take_descriptor()),
            false => self.closing.extend(link.take_descriptor()),
        }
        self.dials.finish(key);
        self.transition(key, cx, |place| place.phase = Phase::Closed);
        cx.schedule.defer(Teardown::Link { key, loss, opened });
    }

    /// Forgets a link whose socket has been dropped.
    pub fn remove(&mut self, key: LinkKey, cx: &mut Context) {
        if let Some(link) = self.links.remove(key) {
            self.profiles.unlist(key, link.place());
            link.discard(cx);
            self.closing.pop();
        }
    }

    #[inline]
    pub fn has_dials(&self) -> bool {
        (self.dials).is_due(|urgent| self.capacity.vacancy(urgent) != Vacancy::Unknown)
    }

    #[inline]
    pub fn poll_dial(&mut self, cx: &mut Context) -> Option<(LinkKey, Address)> {
        loop {
            let vacancy = |urgent| self.capacity.vacancy(urgent);
            let (key, urgent) = self.dials.start(|it| vacancy(it) != Vacancy::Unknown)?;
            match self.links.get(key).map(Link::phase).cloned() {
                Some(Phase::Queued(_)) if self.is_full(&self.links[key].node(), urgent) => {
                    self.close(key, Loss::Dropped, cx)
                }
                Some(Phase::Queued(address)) => {
                    self.set_phase(key, Phase::Dialling, cx);
                    self.ask_for_room(cx);
                    return Some((key, address));
                }
                _ => self.dials.finish(key),
            }
        }
    }

    pub fn set_room(&mut self, room: Option<Room>, cx: &mut Context) {
        let accepted = |room: Room| {
            let counted = |link: &&Link| link.takes_slot() && link.was_accepted_before(room.asked);
            (room, self.links().filter(counted).count())
        };
        self.capacity.set_room(room.map(accepted));
        self.ask_for_room(cx);
    }

    /// Closes a link that the master has no slot for.
    pub fn handle_turned_away(&mut self, key: LinkKey, cx: &mut Context) {
        self.close(key, Loss::Dropped, cx);
        self.capacity.handle_turned_away(cx.now);
    }

    pub fn capacity_mut(&mut self) -> &mut Capacity {
        &mut self.capacity
    }

    pub fn is_capacity_counted(&self) -> bool {
        self.links().filter(|link| link.takes_slot()).count() == self.capacity.open()
    }

    /// Has discovery look at the master again, if links wait for that.
    pub fn ask_for_room(&self, cx: &mut Context) {
        if (self.dials).is_due(|urgent| self.capacity.vacancy(urgent) == Vacancy::Unknown) {
            cx.schedule.emit(Event::Signal(Signal::Suspect));
        }
    }

    /// The server has sent something on this link, and so has accepted it.
    #[inline]
    pub fn note_answer(&mut self, key: LinkKey, cx: &mut Context) {
        self.links[key].note_accepted(cx.now);
        self.dials.finish(key);
        self.ask_for_room(cx);
    }

    /// Lets anyone have the descriptors of lost links, now that their owners have had their chance.
    pub fn release_descriptors(&mut self) {
        self.reserved = Vec::new();
    }

    /// Whether a sweep that is short of descriptors will find one to free.
    pub fn has_unneeded_shared_link(&self) -> bool {
        let unneeded = |link: &Link| self.profiles.clients(link.profile()) == 0;
        self.links()
            .any(|link| matches!(link.usage(), Use::Shared(_)) && unneeded(link))
    }

    /// Whether a link that nobody needs takes a descriptor, or a slot on the master, from others.
    pub fn is_short_of_room(&self) -> bool {
        self.descriptors.take(Purpose::Client).is_none()
            || self.capacity.vacancy(false) == Vacancy::Full
    }

    fn is_full(&self, node: &Node, urgent: bool) -> bool {
        node.is_master && self.capacity.vacancy(urgent) == Vacancy::Full
    }

    fn take_spare(&mut self, profile: ProfileKey, usage: Use, cx: &mut Context) -> Option<LinkKey> {
        let newest = self.profiles.spare(profile).next();
        let link = newest.filter(|&link| !self.links[link].is_stalled(cx.now))?;
        self.transition(link, cx, |place| place.usage = usage);
        Some(link)
    }

    fn dial(
        &mut self,
        profile: ProfileKey,
        usage: Use,
        urgent: bool,
        upstream: &Upstream,
        cx: &mut Context,
    ) -> Result<LinkKey, Stall> {
        let (address, node) = upstream.destination(self.profiles.get(profile), cx.now)?;
        if self.is_full(&node, urgent) {
            // Others may have left since discovery last looked.
            cx.schedule.emit(Event::Signal(Signal::Suspect));
            return Err(Stall::Held(WaitFor::Slot));
        }
        let purpose = if urgent {
            Purpose::SharedLink
        } else {
            Purpose::PrivateLink
        };
        let descriptor = self
            .descriptor(purpose, cx)
            .ok_or(Stall::Held(WaitFor::Descriptor))?;
        let place = Place {
            profile,
            usage,
            phase: Phase::Queued(address),
            stamp: 0,
        };
        let key = self
            .links
            .insert_with_key(|key| Link::new(key, place, node, descriptor, cx.now));
        self.profiles.list(key, self.links[key].place());
        self.dials.push(key, urgent);
        self.ask_for_room(cx);
        Ok(key)
    }

    fn descriptor(&mut self, purpose: Purpose, cx: &mut Context) -> Option<Descriptor> {
        let free = match purpose {
            Purpose::PrivateLink => self
                .reserved
                .pop()
                .or_else(|| self.descriptors.take(purpose)),
            _ => self
                .descriptors
                .take(purpose)
                .or_else(|| self.reserved.pop()),
        };
        free.or_else(|| self.closing.pop()).or_else(|| {
            self.close(self.profiles.any_spare()?, Loss::Dropped, cx);
            self.closing.pop()
        })
    }

    fn transition(&mut self, key: LinkKey, cx: &mut Context, change: impl FnOnce(&mut Place)) {
        let took_slot = self.links[key].takes_slot();
        let place = self.links[key].place_mut();
        self.profiles.unlist(key, place);
        change(place);
        self.stamps += 1;
        place.stamp = self.stamps;
        self.profiles.list(key, place);
        let link = &self.links[key];
        self.capacity.recount(took_slot, link.takes_slot());
        if *link.phase() != Phase::Superseded {
            cx.schedule.flush_link(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    #[test]
    fn a_link_that_is_lent_for_a_login_goes_to_nobody_else() {
        let mut bench = Bench::new();
        let [first, second] = [(); 2].map(|()| bench.client(&[]));
        let link = bench.own_link(first);
        let Bench {
            pool,
            clients,
            upstream,
            cx,
            ..
        } = &mut bench;
        let profile = clients[first].profile();
        pool.release(&mut clients[first], true, cx);
        assert_eq!(pool.idle_link(profile, cx), Some(link));
        assert_ne!(
            pool.assign(&mut clients[second], profile, false, upstream, cx),
            Ok(link)
        );
        assert_eq!(pool.ready_link(profile, Lane::General, cx), None);
        pool.take_back(link, cx);
        assert_eq!(pool.ready_link(profile, Lane::General, cx), Some(link));
    }

    #[test]
    fn a_link_with_session_state_is_closed_and_never_comes_back() {
        let mut bench = Bench::new();
        let client = bench.client(&[]);
        let link = bench.own_link(client);
        let Bench {
            pool, clients, cx, ..
        } = &mut bench;
        pool[link].note_session_state();
        pool.release(&mut clients[client], true, cx);
        pool.set_phase(link, Phase::Ready, cx);
        assert!(pool[link].is_closed() && clients[client].route().own().is_none());
        assert_eq!(pool.profiles().spare(clients[client].profile()).count(), 0);
    }

    #[test]
    fn the_last_descriptors_go_to_shared_links_and_to_owners_that_lost_theirs() {
        let mut bench = Bench::with_descriptors(16);
        let owners = [(); 13].map(|()| bench.client(&[]));
        let Bench {
            pool,
            clients,
            upstream,
            cx,
            ..
        } = &mut bench;
        let profile = clients[owners[0]].profile();
        let links = owners.map(|key| pool.assign(&mut clients[key], profile, false, upstream, cx));
        assert_eq!(links[12], Err(Stall::Held(WaitFor::Descriptor)));
        let shared = pool.shared_link(profile, Lane::General, upstream, cx);
        assert_eq!(shared, Err(Stall::Link(WaitFor::SharedLink(profile))));
        pool.close(links[0].unwrap(), Loss::Switched, cx);
        assert!(
            pool.assign(&mut clients[owners[12]], profile, false, upstream, cx)
                .is_ok()
        );
        pool.release(&mut clients[owners[1]], false, cx);
        let again = pool.assign(&mut clients[owners[1]], profile, false, upstream, cx);
        assert!(again.is_ok(), "the closed link kept its descriptor");
    }

    #[test]
    fn a_password_is_forgotten_with_its_last_client_and_link() {
        let mut bench = Bench::new();
        let key = bench.client(&[]);
        let Bench { pool, clients, .. } = &mut bench;
        let (client, former) = (&mut clients[key], pool.profiles().initial());
        let other = pool
            .profiles_mut()
            .with(former, |profile| profile.database = 7);
        for (profile, profiles) in [(other, 3), (former, 2)] {
            pool.move_client(client, profile);
            pool.profiles_mut().forget_if_unused(other);
            assert_eq!(pool.profiles().keys().count(), profiles);
        }
    }
}
