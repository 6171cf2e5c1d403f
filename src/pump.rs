//! The loop that moves bytes between sockets and a [`Relay`]. The worker, the simulation and the
//! fuzzer all run this one, over their own [`Transport`].
//!
//! It is edge-triggered. A socket is looked at only if its token was passed to [`Pump::turn`] or
//! the relay asked for it, and a socket's token is due only after the socket answered `Pending`.

mod connection;

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use std::collections::HashMap;

use self::connection::Connection;
pub use self::connection::Socket;
use crate::address::Address;
use crate::descriptors::Descriptor;
use crate::relay::{ClientId as ClientKey, ClientOrder, Event, LinkId, LinkOrder, Relay};
use crate::stats::CloseReason;
use crate::topology::Topology;

type LinkKey = LinkId;

/// After this much, a socket waits for the next turn, so that others are served and written to.
const READ_BUDGET: usize = 192 * 1024;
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
    Link(LinkKey, u64),
}

/// A client that has just connected.
#[derive(Debug)]
pub struct Arrival {
    /// It is on this host.
    pub local: bool,
    /// Without one it is refused.
    pub descriptor: Option<Descriptor>,
}

pub struct Pump<T: Transport> {
    relay: Relay,
    clients: HashMap<ClientKey, Connection<T::Socket>>,
    links: HashMap<LinkKey, Connection<T::Socket>>,
    /// Sockets to serve in the next turn, though they will not wake.
    unfinished: Vec<Token>,
    bytes_read: usize,
    /// The link whose output was left to gather in this turn.
    gathering: Option<LinkKey>,
}

impl<T: Transport> Pump<T> {
    pub fn new(relay: Relay) -> Self {
        Self {
            relay,
            clients: Default::default(),
            links: Default::default(),
            unfinished: Vec::new(),
            bytes_read: 0,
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
        let key = self.synced_relay(io).accept(arrival.local);
        let connection = Connection::new(open(Token::Client(key)));
        self.clients.insert(key, connection);
        self.serve_client(io, key);
        // A client that is refused must not keep its descriptor until the end of the turn.
        self.flush_client(io, key);
    }

    /// Reports the end of a dial: `None` if it failed. A turn must follow.
    pub fn handle_dialled(&mut self, io: &mut T, link: Token, socket: Option<T::Socket>) {
        let Token::Link(key, ticket) = link else {
            return;
        };
        let wanted = self
            .synced_relay(io)
            .link_dialled(key, ticket, socket.is_some());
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
        std::mem::take(&mut self.bytes_read)
    }

    pub fn has_work(&self) -> bool {
        !self.unfinished.is_empty() || self.relay.has_work()
    }

    /// The socket of the link whose requests wait for the batch that is in flight.
    pub fn gathering_link(&self) -> Option<&T::Socket> {
        Some(self.links.get(&self.gathering?)?.socket())
    }

    #[inline]
    fn serve(&mut self, io: &mut T, token: Token) {
        match token {
            Token::Client(key) => self.serve_client(io, key),
            Token::Link(key, _) => self.serve_link(io, key),
        }
    }

    fn carry_out_orders(&mut self, io: &mut T) {
        for _ in 0..MOST_ROUNDS {
            self.relay.advance();
            while let Some(key) = self.relay.poll_link() {
                self.flush_link(io, key);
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
        let Some(connection) = self.clients.get_mut(&key) else {
            return;
        };
        let mut total = 0;
        while connection.may_read() {
            if self.relay.client_order(key) != ClientOrder::Read {
                connection.pause();
                break;
            }
            if total >= READ_BUDGET {
                self.unfinished.push(Token::Client(key));
                break;
            }
            let (length, outcome) = connection.read(self.relay.client_input(key));
            self.relay.client_read(key, length);
            total += length;
            match outcome {
                Poll::Pending => break,
                Poll::Ready(Ok(())) if length == 0 => self.relay.client_ended(key),
                Poll::Ready(Ok(())) => {}
                Poll::Ready(Err(_)) => self.relay.client_failed(key),
            }
        }
        self.bytes_read += total;
        if connection.is_blocked() {
            self.flush_client(io, key);
        }
    }

    #[inline]
    fn flush_client(&mut self, io: &mut T, key: ClientKey) {
        let Some(connection) = self.clients.get_mut(&key) else {
            return;
        };
        let output = self.relay.client_output(key);
        if !output.is_empty() || connection.is_blocked() {
            let (written, outcome) = connection.write(output);
            self.relay.client_wrote(key, written);
            if outcome.is_err() {
                self.relay.client_failed(key);
            }
        }
        match self.relay.client_order(key) {
            ClientOrder::Read if connection.resume() => self.unfinished.push(Token::Client(key)),
            ClientOrder::Read | ClientOrder::Pause => {}
            ClientOrder::Close(reason) => {
                self.relay.client_gone(key);
                if let Some(connection) = self.clients.remove(&key) {
                    io.close_client(connection.into_socket(), reason);
                }
            }
        }
    }

    #[inline]
    fn serve_link(&mut self, io: &mut T, key: LinkKey) {
        self.read_link(io, key);
        if self.links.get(&key).is_some_and(Connection::is_blocked) {
            self.flush_link(io, key);
        }
    }

    fn flush_link(&mut self, io: &mut T, key: LinkKey) {
        if self.links.contains_key(&key) && !self.relay.link_output(key).is_empty() {
            // A hold may have begun since these requests were queued.
            self.follow_topology(io);
        }
        if let Some(connection) = self.links.get_mut(&key).filter(|link| !link.is_shut()) {
            let output = self.relay.link_output(key);
            if !output.is_empty() || connection.is_blocked() {
                let (written, outcome) = connection.write(output);
                self.relay.link_wrote(key, written);
                if outcome.is_err() {
                    // The server may have said why before it closed.
                    self.read_link(io, key);
                    self.relay.link_failed(key);
                }
            }
            self.gathering = self.relay.link_gathers(key).then_some(key);
        }
        match (self.relay.link_order(key), self.links.get_mut(&key)) {
            (LinkOrder::Dial { address, ticket }, _) => io.dial(Token::Link(key, ticket), &address),
            (LinkOrder::Serve { read, hang_up }, Some(connection)) => {
                if hang_up {
                    connection.shut();
                }
                if read && connection.resume() {
                    self.unfinished.push(Token::Link(key, 0));
                }
            }
            (LinkOrder::Close, _) => {
                self.links.remove(&key);
                self.relay.link_gone(key);
            }
            (LinkOrder::Dialling | LinkOrder::Serve { .. }, _) => {}
        }
    }

    #[inline]
    fn read_link(&mut self, io: &mut T, key: LinkKey) {
        let mut total = 0;
        while let Some(connection) = self.links.get_mut(&key)
            && connection.may_read()
        {
            if !matches!(
                self.relay.link_order(key),
                LinkOrder::Serve { read: true, .. }
            ) {
                return connection.pause();
            }
            if total >= READ_BUDGET {
                return self.unfinished.push(Token::Link(key, 0));
            }
            let (length, outcome) = connection.read(self.relay.link_input(key));
            io.note_link_read(connection.socket());
            // The thread may have stood still, and no reply may seem older than it is.
            self.synced_relay(io).link_read(key, length);
            total += length;
            self.bytes_read += length;
            match outcome {
                Poll::Pending => return,
                Poll::Ready(Ok(())) if length > 0 => {}
                Poll::Ready(_) => return self.relay.link_failed(key),
            }
        }
    }
}
