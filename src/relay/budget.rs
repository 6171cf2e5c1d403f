//! Counts the memory that clients make the proxy hold, and keeps the totals within their limits.
//!
//! Past half of a limit, clients with much to send are read one at a time, so that each can finish
//! and give its memory back. Past the whole of it, the largest holders are closed.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::client::Client;
use super::context::Context;
use super::key::ClientKey;
use super::pool::Pool;
use super::schedule::KeyQueue;
use super::shared::Shared;
use crate::buffer::LARGE;
use crate::policy::Limits;
use crate::stats::CloseReason;

/// Less than this counts as nothing. The limit on clients allows for it.
const NEGLIGIBLE: usize = 1024;
/// A client that is about to log in may hold this much without being the first to be closed.
const NEWCOMER: usize = 4 * NEGLIGIBLE;
/// A client that holds less than this in requests is always read.
const ALLOWANCE: usize = LARGE;
/// Other workers hear of a change once it is this large, or at the next sweep.
const GRAIN: usize = 4 * LARGE;
/// Less than this is not worth giving back to the system.
const BURST: usize = 4 << 20;

/// What all listeners of the process hold.
#[derive(Debug, Default)]
pub struct ProcessMemory {
    bytes: AtomicUsize,
    /// How many relays hold at least a grain.
    holders: AtomicUsize,
}

/// What all workers of one listener hold.
#[derive(Debug)]
pub(super) struct ListenerMemory {
    requests: AtomicUsize,
    replies: AtomicUsize,
    process: Arc<ProcessMemory>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Charge {
    /// With the session, and the requests that wait for their replies.
    pub requests: usize,
    pub replies: usize,
}

pub(super) struct Budget {
    shared: Arc<Shared>,
    own: Charge,
    /// For requests, for replies, and for the process.
    totals: [Total; 3],
    /// Requests are read one large sender at a time.
    throttling: bool,
    turn: Option<Turn>,
    /// Large senders that wait for their turn.
    throttled: KeyQueue<ClientKey>,
    /// The most that this worker has held since the allocator was last told, and in this second.
    peak: usize,
    recent_peak: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Total {
    limit: usize,
    /// This worker's part, as it is and as the others know it.
    own: usize,
    published: usize,
    others: usize,
    /// How many workers share the limit.
    sharers: usize,
}

#[derive(Clone, Copy, Debug)]
struct Turn {
    client: ClientKey,
    /// What it held at its first read, or at the last sweep since.
    held: Option<usize>,
}

/// How many bytes this worker must free, and of which kind.
#[derive(Clone, Copy, Debug)]
pub(super) struct Excess {
    bytes: usize,
    requests: bool,
    replies: bool,
}

impl ListenerMemory {
    pub fn new(process: Arc<ProcessMemory>) -> Self {
        Self {
            requests: AtomicUsize::new(0),
            replies: AtomicUsize::new(0),
            process,
        }
    }
}

impl Charge {
    #[inline]
    pub fn of(client: &Client, pool: &Pool) -> Self {
        let mut requests = client.inbox().footprint();
        let mut replies = client.outbox().footprint();
        if client.has_session() {
            requests += client.session().footprint();
        }
        if let Some(retry) = client.outbox().retry() {
            requests += retry.requests.len();
        }
        for link in client.route().links().map(|link| &pool[link]) {
            requests += match link.owner() {
                Some(_) => link.log().footprint(),
                None => client.route().in_flight().1,
            };
            if link.framer().is_mid_frame() && link.reader() == Some(client.key()) {
                replies += link.input_footprint();
            }
        }
        let counted = |bytes| if bytes < NEGLIGIBLE { 0 } else { bytes };
        Self {
            requests: counted(requests),
            replies: counted(replies),
        }
    }
}

impl Budget {
    pub fn new(shared: Arc<Shared>, limits: &Limits, cx: &mut Context) -> Self {
        let mut budget = Self {
            shared,
            own: Charge::default(),
            totals: Default::default(),
            throttling: false,
            turn: None,
            throttled: KeyQueue::default(),
            peak: 0,
            recent_peak: 0,
        };
        budget.set_limits(limits, cx);
        budget
    }

    pub fn set_limits(&mut self, limits: &Limits, cx: &mut Context) {
        let limits = [limits.held, limits.total_backlog, limits.process];
        for (total, limit) in self.totals.iter_mut().zip(limits) {
            total.limit = limit;
        }
        let smallest = limits.into_iter().min().unwrap_or(0);
        cx.buffers.set_limit(smallest / 8 / self.shared.workers());
        self.publish(cx);
    }

    pub fn own(&self) -> Charge {
        self.own
    }

    #[inline]
    pub fn charge(&mut self, client: &mut Client, charge: Charge, cx: &mut Context) {
        if charge != client.charge() {
            self.change(client, charge, cx);
        }
    }

    /// Whether a client is to be left unread for the sake of the totals.
    #[inline]
    pub fn throttles(&self, client: &Client) -> bool {
        self.throttling
            && client.charge().requests >= ALLOWANCE
            && self.turn.is_none_or(|turn| turn.client != client.key())
    }

    /// A client that is throttled has more to send.
    pub fn enqueue(&mut self, client: ClientKey, cx: &mut Context) {
        self.throttled.push(client);
        if self.turn.is_none() {
            self.pass_turn(cx);
        }
    }

    /// A sender that had only a few bytes waiting has no use for its turn.
    #[inline]
    pub fn note_read(&mut self, client: &Client, length: usize, cx: &mut Context) {
        let is_first = |turn: &&mut Turn| turn.client == client.key() && turn.held.is_none();
        if let Some(turn) = self.turn.as_mut().filter(is_first) {
            turn.held = Some(client.charge().requests);
            if length < NEGLIGIBLE {
                self.pass_turn(cx);
            }
        }
    }

    /// Whether a link is to be left unread as soon as its client stops reading.
    pub fn is_short_for_replies(&self) -> bool {
        self.totals[1..]
            .iter()
            .any(|total| total.sum() > total.limit / 2)
    }

    #[inline]
    pub fn is_exceeded(&self) -> bool {
        self.totals.iter().any(|total| total.sum() > total.limit)
    }

    /// What to free for each limit in turn. Call it anew for each, since freeing helps the others.
    pub fn excess(&self, limit: usize) -> Option<Excess> {
        let total = self.totals.get(limit)?;
        // A little more than needed, so that a crowd is not sorted again for each newcomer.
        let over = total.sum().saturating_sub(total.limit - total.limit / 16);
        let bytes = match total.sum() > total.limit {
            true => over.min(
                total
                    .own
                    .saturating_sub(total.limit / total.sharers.max(1) / 16 * 15),
            ),
            false => 0,
        };
        Some(Excess {
            bytes,
            requests: limit != 1,
            replies: limit != 0,
        })
    }

    /// Keeps the totals current, and ends the turn of a sender that has hardly grown since the last sweep.
    pub fn sweep(&mut self, held: impl Fn(ClientKey) -> usize, cx: &mut Context) {
        self.publish(cx);
        if let Some(turn) = &mut self.turn {
            let held = held(turn.client);
            if (turn.held.replace(held)).is_none_or(|before| held < before + LARGE / 2) {
                self.pass_turn(cx);
            }
        }
    }

    /// Call it once a second. Returns whether far less was held in that second than before it.
    pub fn is_burst_over(&mut self) -> bool {
        let recent = std::mem::replace(&mut self.recent_peak, self.totals[2].own);
        let over = self.peak >= recent + BURST;
        self.peak = if over { recent } else { self.peak.max(recent) };
        over
    }

    pub fn is_throttling(&self) -> bool {
        self.throttling
    }

    /// Tells the other workers what this one holds, and hears what they do.
    pub fn publish(&mut self, cx: &mut Context) {
        self.update(cx.buffers.capacity());
        self.exchange();
        self.review(cx);
    }

    fn change(&mut self, client: &mut Client, charge: Charge, cx: &mut Context) {
        let (former, key) = (client.charge(), client.key());
        client.set_charge(charge);
        self.own.requests = self.own.requests + charge.requests - former.requests;
        self.own.replies = self.own.replies + charge.replies - former.replies;
        cx.schedule.watch(key);
        self.update(cx.buffers.capacity());
        if self
            .totals
            .iter()
            .any(|total| total.own.abs_diff(total.published) >= GRAIN)
        {
            self.exchange();
        }
        if self.throttling && charge.requests < ALLOWANCE && former.requests >= ALLOWANCE {
            cx.schedule.flush_client(key);
            self.throttled.withdraw(key);
            if self.turn.is_some_and(|turn| turn.client == key) {
                self.pass_turn(cx);
            }
        }
        self.review(cx);
    }

    fn update(&mut self, pooled: usize) {
        let Charge { requests, replies } = self.own;
        // A buffer counts as half of its memory, in the pool as anywhere.
        let parts = [requests, replies, requests + replies + pooled / 2];
        for (total, own) in self.totals.iter_mut().zip(parts) {
            total.own = own;
        }
        self.recent_peak = self.recent_peak.max(self.totals[2].own);
    }

    fn exchange(&mut self) {
        let memory = self.shared.memory();
        let holds = |bytes| usize::from(bytes >= GRAIN);
        let holders = add(
            &memory.process.holders,
            holds(self.totals[2].published),
            holds(self.totals[2].own),
        );
        let counters = [&memory.requests, &memory.replies, &memory.process.bytes];
        let sharers = [self.shared.workers(), self.shared.workers(), holders];
        for ((total, counter), sharers) in self.totals.iter_mut().zip(counters).zip(sharers) {
            total.others = add(counter, total.published, total.own) - total.own;
            total.published = total.own;
            total.sharers = sharers;
        }
    }

    fn review(&mut self, cx: &mut Context) {
        // Throttling stops a little below where it starts, so that the waiting are not let loose at every reply.
        let eighths = if self.throttling { 3 } else { 4 };
        let tight = |total: &Total| total.sum() > total.limit / 8 * eighths;
        self.throttling = tight(&self.totals[0]) || tight(&self.totals[2]);
        if !self.throttling {
            self.turn = None;
            while let Some(client) = self.throttled.pop() {
                cx.schedule.flush_client(client);
            }
        }
    }

    fn pass_turn(&mut self, cx: &mut Context) {
        self.turn = self
            .throttled
            .pop_member()
            .map(|client| Turn { client, held: None });
        if let Some(turn) = self.turn {
            cx.schedule.flush_client(turn.client);
        }
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.own = Charge::default();
        self.update(0);
        self.exchange();
    }
}

impl Total {
    #[inline]
    fn sum(&self) -> usize {
        self.own + self.others
    }
}

impl Excess {
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// The clients to close, and why: first those that have not logged in, then the largest.
    pub fn victims<'a>(
        mut self,
        holders: impl Iterator<Item = (&'a Client, bool)>,
    ) -> Vec<(ClientKey, CloseReason)> {
        let mut holders: Vec<_> = holders
            .map(|(client, logged_in)| {
                let mut requests = client.charge().requests * usize::from(self.requests);
                if client.is_closed() {
                    // A closed client's requests are on a shared link, and are freed when it is answered or lost.
                    self.bytes = self.bytes.saturating_sub(std::mem::take(&mut requests));
                }
                let replies = client.charge().replies * usize::from(self.replies);
                let reason = if requests > replies {
                    CloseReason::HeldLimit
                } else {
                    CloseReason::BacklogLimit
                };
                let size = requests + replies;
                (logged_in || size <= NEWCOMER, size, client.key(), reason)
            })
            .filter(|&(_, size, ..)| size > 0)
            .collect();
        holders.sort_by_key(|&(spared, size, ..)| (spared, Reverse(size)));
        let needed = holders.into_iter().take_while(|&(_, size, ..)| {
            let more = self.bytes > 0;
            self.bytes = self.bytes.saturating_sub(size);
            more
        });
        needed.map(|(_, _, key, reason)| (key, reason)).collect()
    }
}

/// Moves one part of a total from `former` to `current`, and returns the total.
fn add(total: &AtomicUsize, former: usize, current: usize) -> usize {
    let change = current.wrapping_sub(former);
    total.fetch_add(change, Relaxed).wrapping_add(change)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::relay::fixture::Bench;

    const MIB: usize = 1 << 20;

    fn hold(bench: &mut Bench, budget: &mut Budget, client: ClientKey, mib: usize) {
        let charge = Charge {
            requests: mib * MIB,
            replies: 0,
        };
        budget.charge(&mut bench.clients[client], charge, &mut bench.cx);
    }

    fn budget(bench: &mut Bench, limits: Limits) -> Budget {
        Budget::new(Arc::clone(&bench.shared), &limits, &mut bench.cx)
    }

    #[test]
    fn past_half_of_the_limit_large_senders_take_turns_and_small_ones_are_read() {
        let bench = &mut Bench::new();
        let budget = &mut budget(
            bench,
            Limits {
                held: 64 * MIB,
                ..Limits::default()
            },
        );
        let clients @ [first, second, _] = [(); 3].map(|()| bench.client(&[]));
        hold(bench, budget, first, 3);
        hold(bench, budget, second, 30);
        budget.enqueue(first, &mut bench.cx);
        budget.enqueue(second, &mut bench.cx);
        let throttled = |bench: &Bench, budget: &Budget| {
            clients.map(|key| budget.throttles(&bench.clients[key]))
        };
        assert_eq!(throttled(bench, budget), [false, true, false]);
        budget.note_read(&bench.clients[first], LARGE, &mut bench.cx);
        for (held, expected) in [
            (4 * MIB, [false, true, false]),
            (4 * MIB + 1, [true, false, false]),
        ] {
            budget.sweep(|_| held, &mut bench.cx);
            assert_eq!(throttled(bench, budget), expected);
        }
        budget.enqueue(first, &mut bench.cx);
        budget.note_read(&bench.clients[second], 1, &mut bench.cx);
        assert_eq!(throttled(bench, budget), [false, true, false]);
        hold(bench, budget, second, 0);
        assert!(!budget.is_throttling() && !budget.is_exceeded());
        assert_eq!(
            [(); 3].map(|()| budget.is_burst_over()),
            [false, true, false]
        );
    }

    #[test]
    fn past_the_limit_strangers_go_first_and_then_only_the_largest() {
        let bench = &mut Bench::new();
        let budget = &mut budget(
            bench,
            Limits {
                held: 64 * MIB,
                ..Limits::default()
            },
        );
        let clients @ [stranger, _, large] = [(); 3].map(|()| bench.client(&[]));
        clients
            .iter()
            .zip([1, 30, 40])
            .for_each(|(&key, mib)| hold(bench, budget, key, mib));
        let holders = clients
            .iter()
            .map(|&key| (&bench.clients[key], key != stranger));
        let victims = budget.excess(0).unwrap().victims(holders);
        assert_eq!(
            victims,
            [stranger, large].map(|key| (key, CloseReason::HeldLimit))
        );
        bench.clients[large].close(CloseReason::HeldLimit, &mut bench.cx);
        let holders = clients.iter().map(|&key| (&bench.clients[key], true));
        assert_eq!(budget.excess(0).unwrap().victims(holders), []);
    }

    #[test]
    fn the_process_total_spares_the_relay_below_its_share_and_ends_with_a_relay() {
        let (bench, limits) = (
            &mut Bench::new(),
            Limits {
                process: 64 * MIB,
                ..Limits::default()
            },
        );
        let (mut hog, mut modest) = (budget(bench, limits), budget(bench, limits));
        let [first, second] = [(); 2].map(|()| bench.client(&[]));
        hold(bench, &mut hog, first, 60);
        hold(bench, &mut modest, second, 10);
        hog.publish(&mut bench.cx);
        assert_eq!(
            [&hog, &modest].map(|it| it.excess(2).unwrap().is_empty()),
            [false, true]
        );
        drop(hog);
        modest.publish(&mut bench.cx);
        assert!(!modest.is_exceeded());
    }
}
