//! The loop that moves bytes between sockets and a [`Relay`]. The worker, the simulation and the
//! fuzzer all run this one, over their own [`Transport`].
//!
//! The pump is edge-triggered. A socket is looked at only if its token was passed to [`Pump::turn`] or
//! the relay asked for it, and a socket's token is due only after the socket answered `Pending`.

mod connection;

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use slotmap::SecondaryMap;

use self::connection::Connection;
pub use self::connection::{Room, Socket};
use crate::address::Address;
use crate::descriptors::Descriptor;
use crate::relay::{ClientKey, ClientOrder, Event, LinkKey, LinkOrder, Relay};
use crate::stats::CloseReason;
use crate::topology::Topology;

/// After this much, a socket waits for the next turn, so that others are served and written to.
const READ_BUDGET: usize = 192 * 1024;
/// What has been read is passed on when there is this much, so that many ready sockets take little memory.
const PASS_ON_AFTER: usize = 4 << 20;
/// Carrying out orders can lead to more. After this many rounds the sockets are looked at first.
const MOST_ROUNDS: usize = 16;

/// What a pump needs of the world, beside its sockets.
pub trait Transport {
    type Socket: Socket;

    fn now(&mut self) -> Instant;

    /// The topology, if it is no longer `known`.
    fn newer_topology(&mut self, known: &Arc<Topology>) -> Option<Arc<Topology>>;

    /// Starts to connect. Report the outcome to [`Pump::handle_dialled`].
    fn dial(&mut self, link: Token, address: &Address);

    /// Ends a client's connection. A link's ends when its socket is dropped.
    fn close_client(&mut self, socket: Self::Socket, reason: CloseReason);

    fn handle_event(&mut self, event: Event);

    /// Called after each read from a link.
    fn note_link_read(&mut self, _socket: &Self::Socket) {}
}

/// Names a socket to its pump. A stale token, or one that is passed twice, does no harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Token {
    Client(ClientKey),
    Link(LinkKey),
}

/// A client that has just connected.
#[derive(Debug)]
pub struct Arrival {
    /// The client is on this host.
    pub local: bool,
    /// Without one it is refused.
    pub descriptor: Option<Descriptor>,
}

pub struct Pump<T: Transport> {
    relay: Relay,
    clients: SecondaryMap<ClientKey, Connection<T::Socket>>,
    links: SecondaryMap<LinkKey, Connection<T::Socket>>,
    /// Sockets to serve in the next turn, though they will not wake.
    unfinished: Vec<Token>,
    /// In this turn, and of those before orders were last carried out.
    bytes_read: usize,
    bytes_passed: usize,
    /// The link whose output was left to gather in this turn.
    gathering: Option<LinkKey>,
}

impl<T: Transport> Pump<T> {
    pub fn new(relay: Relay) -> Self {
        Self {
            relay,
            clients: SecondaryMap::new(),
            links: SecondaryMap::new(),
            unfinished: Vec::new(),
            bytes_read: 0,
            bytes_passed: 0,
            gathering: None,
        }
    }

    pub fn relay(&self) -> &Relay {
        &self.relay
    }

    /// The relay, brought up to date, for news that comes from no socket. A turn must follow.
    pub fn synced_relay(&mut self, io: &mut T) -> &mut Relay {
        self.relay.set_now(io.now());
        self.follow_topology(io);
        &mut self.relay
    }

    /// The relay as the last turn left it.
    pub fn relay_mut(&mut self) -> &mut Relay {
        &mut self.relay
    }

    /// Takes on a client, whose socket `open` makes. A turn must follow.
    pub fn add_client(
        &mut self,
        io: &mut T,
        arrival: Arrival,
        open: impl FnOnce(Token) -> T::Socket,
    ) {
        let key = self
            .synced_relay(io)
            .handle_accept(arrival.local, arrival.descriptor);
        let connection = Connection::new(open(Token::Client(key)));
        self.clients.insert(key, connection);
        self.serve_client(io, key);
        // A client that is refused must not keep its descriptor until the end of the turn.
        self.flush_client(io, key);
    }

    /// Reports the end of a dial: `None` if it failed. A turn must follow.
    pub fn handle_dialled(&mut self, io: &mut T, link: Token, socket: Option<T::Socket>) {
        let Token::Link(key) = link else {
            return;
        };
        let wanted = self.synced_relay(io).handle_dialled(key, socket.is_some());
        if let Some(socket) = socket.filter(|_| wanted) {
            self.links.insert(key, Connection::new(socket));
            self.serve_link(io, key);
        }
    }

    /// Serves the sockets that have woken, and carries out what the relay orders. Returns how many
    /// bytes were read since the last turn.
    ///
    /// The next turn is due at once while [`Pump::has_work`], and otherwise when a socket wakes or
    /// at [`Relay::alarm`].
    pub fn turn(&mut self, io: &mut T, woken: impl IntoIterator<Item = Token>) -> usize {
        self.synced_relay(io);
        self.gathering = None;
        let left_over = self.unfinished.len();
        for index in 0..left_over {
            self.serve(io, self.unfinished[index]);
        }
        self.unfinished.drain(..left_over);
        for token in woken {
            self.serve(io, token);
        }
        self.carry_out_orders(io);
        self.bytes_passed = 0;
        std::mem::take(&mut self.bytes_read)
    }

    pub fn has_work(&self) -> bool {
        !self.unfinished.is_empty() || self.relay.has_work()
    }

    /// The socket of the link whose requests wait for the batch that is in flight.
    pub fn gathering_link(&self) -> Option<&T::Socket> {
        Some(self.links.get(self.gathering?)?.socket())
    }

    #[inline]
    fn serve(&mut self, io: &mut T, token: Token) {
        match token {
            Token::Client(key) => self.serve_client(io, key),
            Token::Link(key) => self.serve_link(io, key),
        }
        if self.bytes_read - self.bytes_passed >= PASS_ON_AFTER {
            self.carry_out_orders(io);
        }
    }

    fn carry_out_orders(&mut self, io: &mut T) {
        self.bytes_passed = self.bytes_read;
        for _ in 0..MOST_ROUNDS {
            self.relay.advance();
            while let Some(key) = self.relay.poll_link() {
                self.flush_link(io, key);
            }
            // After the links that are closed, whose descriptors these may take.
            while let Some((key, address)) = self.relay.poll_dial() {
                io.dial(Token::Link(key), &address);
            }
            while let Some(key) = self.relay.poll_client() {
                self.flush_client(io, key);
            }
            while let Some(event) = self.relay.poll_event() {
                if event == Event::Mail {
                    self.relay.handle_mail();
                }
                io.handle_event(event);
            }
            if !self.relay.has_work() {
                return;
            }
        }
    }

    #[inline]
    fn follow_topology(&mut self, io: &mut T) {
        if let Some(topology) = io.newer_topology(self.relay.topology()) {
            self.relay.set_now(io.now());
            self.relay.set_topology(topology);
        }
    }

    #[inline]
    fn serve_client(&mut self, io: &mut T, key: ClientKey) {
        let Some(connection) = self.clients.get_mut(key) else {
            return;
        };
        let mut total = 0;
        while connection.may_read() {
            if self.relay.client_order(key) != ClientOrder::Read {
                connection.pause();
                self.relay.handle_client_paused(key);
                break;
            }
            if total >= READ_BUDGET {
                self.unfinished.push(Token::Client(key));
                break;
            }
            let (length, outcome) = connection.read(self.relay.client_input(key));
            self.relay.handle_client_read(key, length);
            total += length;
            match outcome {
                Poll::Pending => break,
                Poll::Ready(Ok(())) if length == 0 => self.relay.handle_client_eof(key),
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(_)) => self.relay.handle_client_error(key),
            }
        }
        self.bytes_read += total;
        if connection.is_blocked() {
            self.flush_client(io, key);
        }
    }

    #[inline]
    fn flush_client(&mut self, io: &mut T, key: ClientKey) {
        let Some(connection) = self.clients.get_mut(key) else {
            return;
        };
        let (written, outcome) = connection.write(self.relay.client_output(key));
        let full = connection
            .is_blocked()
            .then(|| connection.socket().buffer_size());
        self.relay.handle_client_wrote(key, written, full);
        if outcome.is_err() {
            self.relay.handle_client_error(key);
        }
        match self.relay.client_order(key) {
            ClientOrder::Read if connection.resume() => self.unfinished.push(Token::Client(key)),
            // The client may be paused for another reason than before.
            ClientOrder::Pause if connection.is_paused() => self.relay.handle_client_paused(key),
            ClientOrder::Read | ClientOrder::Pause => {}
            ClientOrder::Close(reason) => {
                self.relay.handle_client_gone(key);
                if let Some(connection) = self.clients.remove(key) {
                    io.close_client(connection.into_socket(), reason);
                }
            }
        }
    }

    #[inline]
    fn serve_link(&mut self, io: &mut T, key: LinkKey) {
        self.read_link(io, key);
        if self.links.get(key).is_some_and(Connection::is_blocked) {
            self.flush_link(io, key);
        }
    }

    fn flush_link(&mut self, io: &mut T, key: LinkKey) {
        if self.links.contains_key(key) && !self.relay.link_output(key).is_empty() {
            // A hold may have begun since these requests were queued.
            self.follow_topology(io);
        }
        if let Some(connection) = self.links.get_mut(key).filter(|link| !link.is_shut()) {
            let output = self.relay.link_output(key);
            if !output.is_empty() || connection.is_blocked() {
                let (written, outcome) = connection.write(output);
                if self.relay.link_has_owner(key) {
                    // The thread may have stood still, and no pop may seem to have left earlier.
                    self.relay.set_now(io.now());
                }
                self.relay.handle_link_wrote(key, written);
                if outcome.is_err() {
                    // The server may have said why before it closed.
                    self.read_link(io, key);
                    self.relay.handle_link_error(key);
                }
            }
            self.gathering = self.relay.link_gathers(key).then_some(key);
        }
        match (self.relay.link_order(key), self.links.get_mut(key)) {
            (LinkOrder::Serve { read, shut }, Some(connection)) => {
                if shut {
                    connection.shut();
                }
                if read && connection.resume() {
                    self.unfinished.push(Token::Link(key));
                }
            }
            (LinkOrder::Close, _) => {
                self.links.remove(key);
                self.relay.handle_link_gone(key);
            }
            (LinkOrder::Serve { .. }, None) => {}
        }
    }

    #[inline]
    fn read_link(&mut self, io: &mut T, key: LinkKey) {
        let mut total = 0;
        while let Some(connection) = self.links.get_mut(key)
            && connection.may_read()
        {
            if !matches!(
                self.relay.link_order(key),
                LinkOrder::Serve { read: true, .. }
            ) {
                return connection.pause();
            }
            if total >= READ_BUDGET {
                return self.unfinished.push(Token::Link(key));
            }
            let (length, outcome) = connection.read(self.relay.link_input(key));
            io.note_link_read(connection.socket());
            // The thread may have stood still, and no reply may seem older than it is.
            self.synced_relay(io).handle_link_read(key, length);
            total += length;
            self.bytes_read += length;
            match outcome {
                Poll::Pending => return,
                Poll::Ready(Ok(())) if length > 0 => {}
                Poll::Ready(_) => return self.relay.handle_link_error(key),
            }
        }
    }
}
