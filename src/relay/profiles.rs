//! The profiles in use, each with the links that its clients may take.

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut};

use slab::Slab;

use super::{ClientId, LinkId, Relay};
use crate::session::{Login, Profile};

/// Zero is the profile of a new client.
pub(super) type ProfileId = usize;

#[derive(Debug)]
pub(super) struct Profiles {
    groups: Slab<Group>,
    ids: HashMap<Profile, ProfileId>,
    /// The profile of a client that was let in without a password, on the master.
    pub anonymous: ProfileId,
}

#[derive(Debug, Default)]
pub(super) struct Group {
    pub profile: Profile,
    pub clients: usize,
    /// The first that is not stalled takes the requests.
    pub shared: Vec<LinkId>,
    pub spare: Vec<LinkId>,
    /// The client that is finding out whether Redis accepts this profile, for others to follow.
    pub pioneer: Option<ClientId>,
    /// Clients that wait for a link of this profile to be free for their AUTH.
    pub logins: VecDeque<ClientId>,
}

impl Profiles {
    pub fn new() -> Self {
        let mut profiles = Self {
            groups: Slab::new(),
            ids: HashMap::new(),
            anonymous: 0,
        };
        profiles.intern(Profile::default());
        profiles.anonymous = profiles.with(0, |profile| profile.login = Login::Anonymous);
        profiles
    }

    pub fn intern(&mut self, profile: Profile) -> ProfileId {
        *self.ids.entry(profile).or_insert_with_key(|profile| {
            self.groups.insert(Group {
                profile: profile.clone(),
                ..Group::default()
            })
        })
    }

    /// The profile that differs from this one by a change.
    pub fn with(&mut self, id: ProfileId, change: impl FnOnce(&mut Profile)) -> ProfileId {
        let mut profile = self[id].profile.clone();
        change(&mut profile);
        self.intern(profile)
    }

    /// Forgets the profiles, and so the passwords, that no client and no link has.
    pub fn collect(&mut self, linked: impl Iterator<Item = ProfileId>) {
        let mut keep = vec![false; self.groups.capacity()];
        linked
            .chain([0, self.anonymous])
            .for_each(|id| keep[id] = true);
        self.groups
            .retain(|id, group| keep[id] || group.clients > 0);
        self.ids.retain(|_, id| self.groups.contains(*id));
    }

    pub fn get_mut(&mut self, id: ProfileId) -> Option<&mut Group> {
        self.groups.get_mut(id)
    }
}

impl Index<ProfileId> for Profiles {
    type Output = Group;

    #[inline]
    fn index(&self, id: ProfileId) -> &Group {
        &self.groups[id]
    }
}

impl IndexMut<ProfileId> for Profiles {
    #[inline]
    fn index_mut(&mut self, id: ProfileId) -> &mut Group {
        &mut self.groups[id]
    }
}

impl Relay {
    #[inline]
    pub(super) fn profile(&self, id: ClientId) -> &Profile {
        &self.profiles[self.clients[id].profile].profile
    }

    #[inline]
    pub(super) fn link_profile(&self, id: LinkId) -> &Profile {
        &self.profiles[self.links[id].profile].profile
    }

    #[inline]
    pub(super) fn owes_login(&self, id: ClientId) -> bool {
        matches!(self.profile(id).login, Login::Owed)
    }

    pub(super) fn set_profile(&mut self, id: ClientId, profile: ProfileId) {
        let former = std::mem::replace(&mut self.clients[id].profile, profile);
        self.profiles[former].clients -= 1;
        self.profiles[profile].clients += 1;
    }
}
