//! The profiles in use, each with the links that its clients may take.

use std::collections::{BTreeMap, HashMap};

use slotmap::SlotMap;

use super::link::{Lane, Phase, Place, Use};
use crate::relay::key::{ClientKey, LinkKey, ProfileKey};
use crate::session::{Login, Profile};

#[derive(Debug)]
pub(in crate::relay) struct Profiles {
    groups: SlotMap<ProfileKey, Group>,
    keys: HashMap<Profile, ProfileKey>,
    /// The spare links that are ready, by profile and then by when they became so.
    spare: BTreeMap<(ProfileKey, u64), LinkKey>,
    /// The profile of a new client.
    initial: ProfileKey,
    /// The profile of a client that was let in without a password, on the master.
    anonymous: ProfileKey,
}

#[derive(Debug, Default)]
struct Group {
    profile: Profile,
    clients: usize,
    links: usize,
    /// By lane. The first that is not stalled takes the requests.
    shared: [Vec<LinkKey>; 2],
    lent: usize,
    /// The client that is finding out whether Redis accepts this profile, for others to follow.
    first_login: Option<ClientKey>,
}

impl Profiles {
    pub(super) fn new() -> Self {
        let mut profiles = Self {
            groups: SlotMap::with_key(),
            keys: HashMap::new(),
            spare: BTreeMap::new(),
            initial: ProfileKey::default(),
            anonymous: ProfileKey::default(),
        };
        profiles.initial = profiles.intern(Profile::default());
        profiles.anonymous = profiles.with(profiles.initial, |it| it.login = Login::Anonymous);
        profiles
    }

    #[inline]
    pub fn get(&self, key: ProfileKey) -> &Profile {
        &self.groups[key].profile
    }

    pub fn initial(&self) -> ProfileKey {
        self.initial
    }

    /// The key lasts while a client or a link has it, and at least until the next sweep.
    pub fn intern(&mut self, profile: Profile) -> ProfileKey {
        *self.keys.entry(profile).or_insert_with_key(|profile| {
            self.groups.insert(Group {
                profile: profile.clone(),
                ..Group::default()
            })
        })
    }

    /// The profile that differs from this one by a change.
    pub fn with(&mut self, key: ProfileKey, change: impl FnOnce(&mut Profile)) -> ProfileKey {
        let mut profile = self.get(key).clone();
        change(&mut profile);
        self.intern(profile)
    }

    /// The profile of a client of this one that Redis has let in without a password.
    pub fn admitted(&mut self, key: ProfileKey) -> ProfileKey {
        match key == self.initial {
            true => self.anonymous,
            false => self.with(key, |profile| profile.login = Login::Anonymous),
        }
    }

    #[inline]
    pub fn shared(&self, key: ProfileKey, lane: Lane) -> &[LinkKey] {
        &self.groups[key].shared[lane as usize]
    }

    /// Newest first.
    pub fn spare(&self, key: ProfileKey) -> impl Iterator<Item = LinkKey> {
        self.spare
            .range((key, 0)..=(key, u64::MAX))
            .rev()
            .map(|(_, link)| *link)
    }

    pub(super) fn any_spare(&self) -> Option<LinkKey> {
        self.spare.values().next().copied()
    }

    pub fn lent(&self, key: ProfileKey) -> usize {
        self.groups[key].lent
    }

    pub fn clients(&self, key: ProfileKey) -> usize {
        self.groups[key].clients
    }

    pub fn first_login(&self, key: ProfileKey) -> Option<ClientKey> {
        self.groups.get(key)?.first_login
    }

    pub fn set_first_login(&mut self, key: ProfileKey, client: Option<ClientKey>) {
        self.groups[key].first_login = client;
    }

    pub(super) fn add_client(&mut self, key: ProfileKey) {
        self.groups[key].clients += 1;
    }

    pub(super) fn remove_client(&mut self, key: ProfileKey) {
        self.groups[key].clients -= 1;
    }

    /// Enters a link in the list that its place calls for.
    pub(super) fn list(&mut self, link: LinkKey, place: &Place) {
        let group = &mut self.groups[place.profile];
        group.links += 1;
        match (place.usage, &place.phase) {
            (_, phase) if phase.is_ending() => {}
            (Use::Shared(lane), _) => group.shared[lane as usize].push(link),
            (Use::Spare, Phase::Ready) => _ = self.spare.insert((place.profile, place.stamp), link),
            (Use::Lent, _) => group.lent += 1,
            _ => {}
        }
    }

    /// Undoes [`Profiles::list`] for the same place.
    pub(super) fn unlist(&mut self, link: LinkKey, place: &Place) {
        let group = &mut self.groups[place.profile];
        group.links -= 1;
        match (place.usage, &place.phase) {
            (_, phase) if phase.is_ending() => {}
            (Use::Shared(lane), _) => group.shared[lane as usize].retain(|&other| other != link),
            (Use::Spare, _) => _ = self.spare.remove(&(place.profile, place.stamp)),
            (Use::Lent, _) => group.lent -= 1,
            _ => {}
        }
    }

    /// Forgets a profile, and so its password, unless a client or a link has it.
    pub fn forget_if_unused(&mut self, key: ProfileKey) {
        let unused =
            |group: &Group| group.clients + group.links == 0 && group.first_login.is_none();
        if ![self.initial, self.anonymous].contains(&key)
            && self.groups.get(key).is_some_and(unused)
            && let Some(group) = self.groups.remove(key)
        {
            self.keys.remove(&group.profile);
        }
    }

    pub fn keys(&self) -> impl Iterator<Item = ProfileKey> {
        self.groups.keys()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_profiles_share_a_key_until_nobody_uses_it() {
        let mut profiles = Profiles::new();
        let initial = profiles.initial();
        let [first, second] = [(); 2].map(|()| profiles.with(initial, |it| it.database = 1));
        assert_eq!(first, second);
        profiles.add_client(first);
        profiles.forget_if_unused(first);
        assert!(profiles.keys().any(|key| key == first));
        profiles.remove_client(first);
        profiles.forget_if_unused(first);
        assert!(profiles.keys().all(|key| key != first));
    }
}
