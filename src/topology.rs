//! What discovery tells the workers, and what they tell it back.
//!
//! These types are the only meeting point of the control plane and the data plane.

use std::fmt;
use std::ops::AddAssign;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::address::Address;

/// An immutable snapshot of where one route's requests may go. Workers may skip snapshots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// The last node that Sentinel elected and that confirmed the role.
    pub master: Option<Master>,
    pub gate: Gate,
    /// A sentinel has set out to fail over, so a WATCH that began now would have to be carried over.
    pub forewarned: bool,
    /// A switchover has paused the master's writes, and is about to make it a replica.
    pub demotion_due: bool,
    /// Subscribers, on this proxy or another, may still be on their way to the master.
    pub awaits_subscribers: bool,
    /// Absent while the master does not say how many connections it has and takes.
    pub room: Option<Room>,
    pub guard: Option<Guard>,
    /// Replicas of `master` that are healthy and within the lag limit, in a stable order.
    pub replicas: Vec<Address>,
    pub hold_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Master {
    pub address: Address,
    /// Rises by one whenever another process becomes the master: a failover, or a restart.
    /// Unlike Sentinel's epoch, it never goes back.
    pub generation: u64,
    /// The same in every proxy for one master process, and different for the next.
    pub fingerprint: u64,
    /// Offsets prove that this node has every write that the master of the generation before had
    /// answered by this time.
    pub survived_until: Option<Instant>,
    /// Every proxy holds its publishers until this time, if a subscriber needs that long to get here.
    pub subscribers_due: Option<Instant>,
}

/// How many more links one worker may open than it had when the master was `asked`. Zero or less
/// says that the master is full, but for what its sentinels and replicas need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Room {
    pub asked: Instant,
    pub private_links: i64,
    /// The links that many clients need may take a few more.
    pub links: i64,
}

/// The latest times by which discovery had heard all that had arrived, and found nothing against
/// answering clients from the master in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leases {
    /// No proxy had moved to another master.
    pub reads: Option<Instant>,
    /// No replica had been told to take over.
    pub writes: Option<Instant>,
}

/// Which requests may be sent to the master.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Gate {
    Open,
    /// A failover is under way and the master still serves. Writes are held.
    ReadsOnly {
        since: Instant,
    },
    /// No node is known to be the master. Everything is held.
    Shut {
        since: Instant,
    },
}

/// A write is acknowledged only once the replicas have it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guard {
    /// How many replicas must confirm; at least one.
    pub replicas: u32,
    /// Where an ACL refuses WAIT, refuse the write instead of acknowledging it.
    pub strict: bool,
}

/// From a worker to discovery.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signal {
    /// A link broke, or the node refused as a master would not. Ask the sentinels and the node now.
    Suspect,
    /// Requests are under way. Hear all that has arrived, and renew the leases as soon as that allows.
    LeaseWanted,
    /// The worker has no write in flight, in the hold that began at this time.
    Drained(Instant),
    /// The worker's subscribers are all on the master of this generation.
    Resubscribed(u64),
    /// Every worker sends this once for each new generation that it sees, when writes flow again.
    Resumed(Pause),
}

/// One worker's account of a change of master.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pause {
    /// The generation that began.
    pub generation: u64,
    /// When the oldest request that the former master left unanswered was sent or held.
    pub stalled_since: Option<Instant>,
    pub resumed_at: Instant,
    /// When the former master answered the last write that a client was told had succeeded.
    pub last_acknowledged: Option<Instant>,
    pub cost: Cost,
}

/// Requests by what the loss of a master did to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cost {
    /// Waited for a master before they were sent.
    pub held: u64,
    /// Reads, refused requests and blocking pops that were sent again.
    pub resent: u64,
    pub in_doubt: u64,
    /// Answered with an error because no master came in time.
    pub expired: u64,
    /// Dropped unsent because their client had gone.
    pub abandoned: u64,
    /// WATCHes that could not be carried over, so that their EXEC answers null.
    pub watches_lost: u64,
}

impl Topology {
    /// A master that takes every request.
    pub fn serving(address: Address, generation: u64, hold_timeout: Duration) -> Self {
        Self {
            master: Some(Master {
                address,
                generation,
                fingerprint: generation,
                survived_until: None,
                subscribers_due: None,
            }),
            gate: Gate::Open,
            forewarned: false,
            demotion_due: false,
            awaits_subscribers: false,
            room: None,
            guard: None,
            replicas: Vec::new(),
            hold_timeout,
        }
    }
}

impl Leases {
    pub fn at(time: Instant) -> Self {
        Self {
            reads: Some(time),
            writes: Some(time),
        }
    }
}

impl Gate {
    pub fn held_since(self) -> Option<Instant> {
        match self {
            Self::Open => None,
            Self::ReadsOnly { since } | Self::Shut { since } => Some(since),
        }
    }
}

/// A hash on which every build on every platform agrees: the first eight bytes of the SHA-1.
///
/// Proxies tag SCAN cursors with it, so one that differed would restart the others' iterations.
pub fn fingerprint(text: &str) -> u64 {
    let [a, b, c, d, e, f, g, h, ..] = sha1_smol::Sha1::from(text).digest().bytes();
    u64::from_be_bytes([a, b, c, d, e, f, g, h])
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.held += other.held;
        self.resent += other.resent;
        self.in_doubt += other.in_doubt;
        self.expired += other.expired;
        self.abandoned += other.abandoned;
        self.watches_lost += other.watches_lost;
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} held, {} resent, {} in doubt, {} expired, {} abandoned",
            self.held, self.resent, self.in_doubt, self.expired, self.abandoned
        )?;
        match self.watches_lost {
            0 => Ok(()),
            count => write!(f, ", {count} WATCH lost"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_is_the_start_of_the_sha1() {
        assert_eq!(fingerprint("abc"), 0xa999_3e36_4706_816a);
    }
}
