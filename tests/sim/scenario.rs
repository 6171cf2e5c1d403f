//! What one seed switches on. Each seed takes only a few features, so that any two meet often
//! and are not drowned by the rest.

use fastrand::Rng;
use masterline::policy::{InDoubt, Limits, Policy};
use strum::{EnumIter, IntoEnumIterator};

use crate::clock::{MS, Time, any_scale};
use crate::wire::Shape;

/// A request or reply of this size is passed on in pieces, and counts against the small limits.
pub const LARGE: usize = 64 * 1024;
/// The limit on one request under [`Feature::SmallLimits`].
pub const SMALL_REQUEST_LIMIT: usize = 4 * LARGE;
/// The nodes' `client-output-buffer-limit` under [`Feature::ReplyLimit`].
pub const REPLY_LIMIT: usize = 3 * LARGE;

/// Commands that belong together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter)]
pub enum Family {
    Plain,
    Login,
    Profile,
    Setting,
    Transaction,
    Pop,
    Stream,
    Wait,
    PubSub,
    Tracking,
    Ids,
    Muting,
    Scan,
    Script,
    Reset,
    Monitor,
    Unusual,
    Fragile,
    Ending,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter)]
pub enum Feature {
    /// The default user needs a password.
    Password,
    /// Clients log in as users that each lack a right.
    Users,
    /// One user's password is removed.
    Revocation,
    RemoteClients,
    RemoteAllowed,
    LargeValues,
    InlineRequests,
    SlowReaders,
    TightSockets,
    /// The nodes are too far away for requests to gather.
    FarNodes,
    SmallLimits,
    FewClients,
    FewDescriptors,
    ReplyLimit,
    CloseInDoubt,
    /// `in_doubt` changes to `close` on the way.
    Reload,
    Replicated,
    ShortHold,
    Drain,
    SeveralWorkers,
    ReadListener,
    BrokenLinks,
    /// An ACL keeps Sentinel's events from the proxy.
    NoEvents,
    /// An ACL keeps the proxy from the channels on which proxies meet.
    NoFleet,
    /// Each failover happens at `maxmemory`.
    FullMemory,
}

/// One seed in six plays one of these ordinary applications. Their races need three or four
/// features at once and little else, which chance would seldom bring together.
const THEMES: [(&[Family], &[Feature]); 4] = [
    // It starts its connections all at once, and some of them subscribe.
    (
        &[Family::Login, Family::PubSub, Family::PubSub],
        &[Feature::Password],
    ),
    // It wants every write replicated, over a poor network.
    (
        &[Family::Plain, Family::Login, Family::Wait, Family::Wait],
        &[Feature::Replicated, Feature::BrokenLinks],
    ),
    // It sends more than a socket takes.
    (&[Family::Plain], &[Feature::TightSockets]),
    // It guards its transactions with WATCH, and thinks in between.
    (&[Family::Transaction, Family::Transaction], &[]),
];

#[derive(Clone, Debug)]
pub struct Scenario {
    pub families: Vec<Family>,
    features: u32,
    pub workers: usize,
    pub nodes: usize,
    pub sentinels: usize,
    /// The most clients that are connected at once.
    pub crowd: usize,
    pub descriptors: usize,
    /// The nodes' `maxclients`, which runs short in place of the descriptors.
    pub slots: Option<usize>,
    pub hold_timeout: Time,
    /// The longest that bytes travel to a node.
    pub latency: Time,
    pub replication_lag: Time,
}

impl Feature {
    /// In how many seeds of a hundred it is on.
    fn share(self) -> u8 {
        match self {
            Self::Password | Self::BrokenLinks => 40,
            Self::Replicated | Self::FarNodes | Self::RemoteAllowed => 33,
            Self::Users | Self::ShortHold | Self::SeveralWorkers | Self::TightSockets => 25,
            Self::LargeValues => 10,
            Self::SmallLimits | Self::ReplyLimit => 6,
            Self::NoFleet => 15,
            Self::FullMemory => 3,
            Self::InlineRequests | Self::SlowReaders | Self::ReadListener => 15,
            Self::CloseInDoubt | Self::RemoteClients | Self::Drain | Self::Revocation => 10,
            Self::FewClients | Self::FewDescriptors | Self::Reload | Self::NoEvents => 6,
        }
    }
}

impl Scenario {
    pub fn new(random: &mut Rng) -> Self {
        let (families, features) = match THEMES.get(random.usize(..THEMES.len() * 6)) {
            Some((families, features)) => (families.to_vec(), features.to_vec()),
            None => (draw_families(random), draw_features(random)),
        };
        let features = (features.iter()).fold(0, |set, feature| set | 1 << *feature as u32);
        let has = |feature| features & 1 << feature as u32 != 0;
        let slots = (has(Feature::FewDescriptors) && random.bool()).then(|| random.usize(8..16));
        let mut either = |feature, range, otherwise| match has(feature) {
            true => random.u64(range),
            false => otherwise,
        };
        Self {
            families,
            features,
            workers: either(Feature::SeveralWorkers, 2..4, 1) as usize,
            descriptors: match slots {
                Some(_) => 1000,
                None => either(Feature::FewDescriptors, 8..16, 1000) as usize,
            },
            slots,
            hold_timeout: either(Feature::ShortHold, 100 * MS..500 * MS, 10_000 * MS),
            latency: either(Feature::FarNodes, 200..2 * MS, 40),
            nodes: random.usize(2..=3),
            sentinels: if random.u8(..4) == 0 { 3 } else { 1 },
            crowd: random.usize(2..=6),
            replication_lag: any_scale(random, 4 * MS),
        }
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.features & 1 << feature as u32 != 0
    }

    pub fn features(&self) -> Vec<Feature> {
        Feature::iter().filter(|one| self.has(*one)).collect()
    }

    pub fn policy(&self, read_only: bool) -> Policy {
        let mut limits = Limits::default();
        if self.has(Feature::SmallLimits) {
            limits.request = SMALL_REQUEST_LIMIT;
            limits.client_backlog = 4 * LARGE;
            (limits.held, limits.total_backlog) = (6 * LARGE, 6 * LARGE);
        }
        if self.has(Feature::FewClients) {
            limits.clients = 3;
        }
        Policy {
            in_doubt: match self.has(Feature::CloseInDoubt) {
                true => InDoubt::Close,
                false => InDoubt::Error,
            },
            read_only,
            allow_passwordless_remote: self.has(Feature::RemoteAllowed),
            limits,
        }
    }

    /// A new socket's. Large values get buffers that keep the number of steps within bounds.
    pub fn shape(&self, random: &mut Rng) -> Shape {
        let large = self.has(Feature::LargeValues);
        Shape {
            capacity: match (self.has(Feature::TightSockets), large) {
                (true, false) => random.usize(24..200),
                (true, true) => random.usize(LARGE / 4..LARGE),
                (false, _) => random.usize(LARGE..4 * LARGE),
            },
            choppy: random.u8(..4) == 0,
        }
    }
}

fn draw_families(random: &mut Rng) -> Vec<Family> {
    // What nearly every application does is chosen more often.
    let mut families = vec![Family::Plain, Family::Login, Family::PubSub, Family::Wait];
    families.retain(|_| random.u8(..5) == 0);
    for _ in 0..random.usize(1..=3) {
        families.extend(random.choice(Family::iter()));
    }
    families
}

fn draw_features(random: &mut Rng) -> Vec<Feature> {
    let chosen = Feature::iter().filter(|feature| random.u8(..100) < feature.share());
    let mut features: Vec<_> = chosen.collect();
    // These matter most where values are large.
    if features.contains(&Feature::LargeValues) {
        let burdens = [
            Feature::SlowReaders,
            Feature::SmallLimits,
            Feature::TightSockets,
        ];
        features.extend(burdens.into_iter().filter(|_| random.bool()));
        features.extend((random.u8(..4) == 0).then_some(Feature::ReplyLimit));
    }
    features
}
