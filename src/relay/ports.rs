//! What the driver reports about sockets, and what it is told to do with them.

use std::sync::atomic::Ordering::Relaxed;

use bytes::BufMut;
use bytes::buf::Limit;

use super::client::{Client, Stall};
use super::fate::Loss;
use super::link::State;
use super::{ClientId, LinkId, Relay};
use crate::address::Address;
use crate::buffer::LARGE;
use crate::stats::CloseReason;

/// The most that one read takes, so that what it brings is still in cache when it is written.
const READ: usize = 4 * LARGE;
/// A client whose requests wait only for its earlier ones is not read past this.
pub(super) const READ_AHEAD: usize = 4 * LARGE;
/// The same, for a client that Redis has not let in.
const STRANGER_READ_AHEAD: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientOrder {
    Read,
    /// Leave its requests in the socket, until it is polled again.
    Pause,
    /// Drop the socket and call [`Relay::client_gone`].
    Close(CloseReason),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkOrder {
    /// Connect, then call [`Relay::link_dialled`] with this ticket.
    Dial {
        address: Address,
        ticket: u64,
    },
    Dialling,
    /// Write its output. With `hang_up`, shut the sending side after that.
    Serve {
        read: bool,
        hang_up: bool,
    },
    /// Drop the socket and call [`Relay::link_gone`].
    Close,
}

impl Relay {
    /// `local` says that the client is on this host.
    pub fn accept(&mut self, local: bool) -> ClientId {
        let serial = self.next_serial();
        let id = self.clients.insert(Client {
            serial,
            local,
            ..Client::default()
        });
        self.profiles[0].clients += 1;
        self.stats.accepted += 1;
        self.stats.gauges.clients += 1;
        self.sweeps.active = true;
        if self.common.clients.fetch_add(1, Relaxed) >= self.policy.limits.clients {
            self.refuse(
                id,
                CloseReason::ClientLimit,
                b"-ERR max number of clients reached\r\n",
            );
        } else if self.policy.read_only {
            self.place_on_replica(id);
        }
        if self.draining.is_some() {
            self.wake(id);
        }
        id
    }

    /// This worker's share of the room for more clients.
    pub fn vacancies(&self) -> usize {
        let clients = self.common.clients.load(Relaxed);
        self.policy.limits.clients.saturating_sub(clients) / self.common.workers
    }

    /// Counts a connection that ended before it became a client.
    pub fn handle_turned_away(&mut self, reason: CloseReason) {
        self.stats.accepted += 1;
        self.stats.closed[reason as usize] += 1;
        self.sweeps.active = true;
    }

    /// Where to read a client's bytes to. Call [`Relay::client_read`] next, even if none came.
    #[inline]
    pub fn client_input(&mut self, id: ClientId) -> Limit<&mut Vec<u8>> {
        let client = &mut self.clients[id];
        // A claimed length alone reserves nothing: room grows with what has really arrived.
        let missing = client.finder.at_least().saturating_sub(client.inbox.len());
        let wanted = missing.min(client.inbox.len()).max(LARGE / 2);
        client
            .inbox
            .room(wanted, &mut self.pool)
            .limit(READ.max(missing))
    }

    #[inline]
    pub fn client_read(&mut self, id: ClientId, length: usize) {
        let client = &mut self.clients[id];
        self.stats.bytes_from_clients += length as u64;
        self.sweeps.active = true;
        if client.closed || client.ended {
            client.inbox.truncate(client.inbox.len() - length);
        } else if client.inbox.len() == length && client.is_settled() {
            client.burst_wrote = false;
        }
        match client.stall {
            Stall::Input if length > 0 => self.dispatch(id),
            _ => self.rest(id),
        }
    }

    /// The client will send no more. It may still be reading.
    pub fn client_ended(&mut self, id: ClientId) {
        let client = &mut self.clients[id];
        (client.ended, client.hung_up) = (true, true);
        self.dispatch(id);
    }

    /// Its socket failed.
    pub fn client_failed(&mut self, id: ClientId) {
        self.abandon(id);
        self.evict(id, CloseReason::Left);
    }

    /// The next client with new output or a new order.
    #[inline]
    pub fn poll_client(&mut self) -> Option<ClientId> {
        while let Some(id) = self.dirty_clients.pop_front() {
            if let Some(client) = self.clients.get_mut(id).filter(|client| !client.gone) {
                client.dirty = false;
                return Some(id);
            }
        }
        None
    }

    #[inline]
    pub fn client_output(&self, id: ClientId) -> &[u8] {
        let client = &self.clients[id];
        &client.outbox[..client.sendable()]
    }

    /// The socket took this much of the output, which may be none.
    #[inline]
    pub fn client_wrote(&mut self, id: ClientId, length: usize) {
        let client = &mut self.clients[id];
        let was_jammed = client.jammed;
        client.jammed = length < client.sendable();
        client.outbox.consume(length);
        client.outbox.release(&mut self.pool);
        client.kept.iter_mut().for_each(|kept| kept.shift(length));
        if let Some(retraction) = &mut client.retraction {
            retraction.start -= length;
        }
        self.stats.bytes_to_clients += length as u64;
        if client.jammed {
            if length > 0 || !was_jammed {
                client.progress_at = Some(self.now);
            }
            self.watch(id);
        }
        if length > 0 && was_jammed {
            self.sweeps.active = true;
            self.resume_links_of(id);
        }
    }

    #[inline]
    pub fn client_order(&self, id: ClientId) -> ClientOrder {
        let client = &self.clients[id];
        if let Some(reason) = client.reason.filter(|_| client.outbox.is_empty()) {
            return ClientOrder::Close(reason);
        }
        let pause = match client.inbox.len() {
            _ if client.hung_up => true,
            ..READ_AHEAD => false,
            // It may be writing a whole pipeline before it reads.
            _ if client.jammed => false,
            STRANGER_READ_AHEAD.. if self.owes_login(id) => true,
            // A client that blocks or is held is read on, so that its leaving is noticed.
            _ => matches!(client.stall, Stall::Reply | Stall::Link) && client.patience.is_none(),
        };
        if pause {
            ClientOrder::Pause
        } else {
            ClientOrder::Read
        }
    }

    pub fn client_gone(&mut self, id: ClientId) {
        self.clients[id].gone = true;
        self.stats.gauges.clients -= 1;
        self.common.clients.fetch_sub(1, Relaxed);
        self.sweeps.active = true;
        self.forget_if_done(id);
    }

    /// The next link with new output or a new order.
    #[inline]
    pub fn poll_link(&mut self) -> Option<LinkId> {
        while let Some(id) = self.dirty_links.pop_front() {
            if self.links.contains(id) {
                self.links[id].dirty = false;
                return Some(id);
            }
        }
        None
    }

    #[inline]
    pub fn link_order(&mut self, id: LinkId) -> LinkOrder {
        let link = &mut self.links[id];
        match &link.state {
            State::New(address) => {
                let address = address.clone();
                link.state = State::Dialling;
                LinkOrder::Dial {
                    address,
                    ticket: link.serial,
                }
            }
            State::Dialling => LinkOrder::Dialling,
            State::Closed => LinkOrder::Close,
            _ => LinkOrder::Serve {
                read: link.paused_at.is_none(),
                hang_up: link.hang_up && link.written == link.log.len(),
            },
        }
    }

    /// Reports the end of a dial. Returns whether the connection is still wanted.
    pub fn link_dialled(&mut self, id: LinkId, ticket: u64, connected: bool) -> bool {
        let link = self.links.get(id);
        if !link.is_some_and(|link| link.serial == ticket && link.state == State::Dialling) {
            return false;
        }
        match connected {
            true => self.greet(id),
            false => {
                // The node may come back without its scripts.
                self.scripts.stale = true;
                self.lose_link(id, Loss::Broken);
            }
        }
        connected
    }

    #[inline]
    pub fn link_output(&mut self, id: LinkId) -> &[u8] {
        self.seal(id);
        let link = &self.links[id];
        match link.state {
            State::Closed | State::Finishing(_) => &[],
            _ if link.is_gathering() => &[],
            _ => &link.log[link.written..link.barrier.unwrap_or(link.log.len())],
        }
    }

    /// Whether its output is kept until the replies that it owes have come.
    #[inline]
    pub fn link_gathers(&self, id: LinkId) -> bool {
        self.links[id].is_gathering()
    }

    /// From here on these bytes count as sent, and their requests may have run.
    #[inline]
    pub fn link_wrote(&mut self, id: LinkId, length: usize) {
        let link = &mut self.links[id];
        if link.written == 0 && !link.near {
            link.sent_at = Some(self.now);
        }
        link.written += length;
        link.gathered = 0;
        if link.tunnel {
            link.consume(link.written);
        }
        if let Some(owner) = link.owner().filter(|_| length > 0)
            && self.clients[owner].stall == Stall::Reply
            && self.clients[owner].solo.is_none()
        {
            self.wake(owner);
        }
    }

    /// Where to read a link's bytes to. Call [`Relay::link_read`] next, even if none came.
    #[inline]
    pub fn link_input(&mut self, id: LinkId) -> Limit<&mut Vec<u8>> {
        let link = &mut self.links[id];
        let wanted = if link.frame.is_some() {
            READ
        } else {
            LARGE / 2
        };
        link.input.room(wanted, &mut self.pool).limit(READ)
    }

    /// Its socket failed, or the server closed it.
    pub fn link_failed(&mut self, id: LinkId) {
        self.lose_link(id, Loss::Broken);
    }

    pub fn link_gone(&mut self, id: LinkId) {
        let mut link = self.links.remove(id);
        for buffer in [&mut link.log, &mut link.input] {
            buffer.clear();
            buffer.release(&mut self.pool);
        }
        self.sweeps.active = true;
    }
}
