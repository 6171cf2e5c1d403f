//! Accepts clients, deals them out to the workers, and takes them through TLS.

use std::task::{Context, Poll, Waker};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use super::Message;
use super::port::{Errand, Port};
use super::socket::Socket;
use super::wake::Token;
use crate::net::{Accepted, Acceptor, HandshakeError, Incoming, Listener, Stream};
use crate::policy::Policy;
use crate::stats::CloseReason;

/// Clients accepted in one turn.
const ACCEPT_BUDGET: usize = 64;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct Doorway {
    incoming: Option<Incoming>,
    acceptor: Option<Acceptor>,
    waker: Waker,
    next_worker: usize,
    handshakes: usize,
}

impl Doorway {
    pub fn new(acceptor: Option<Acceptor>, waker: Waker) -> Self {
        Self {
            incoming: None,
            acceptor,
            waker,
            next_worker: 0,
            handshakes: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.handshakes == 0
    }
}

/// Lowers the limit on clients so that descriptors remain for links, sentinels and the admin port.
pub(super) fn within_descriptors(mut policy: Policy) -> Policy {
    if let Some(open_files) = getrlimit(Resource::Nofile)
        .current
        .and_then(|limit| usize::try_from(limit).ok())
    {
        let reserve = (open_files / 16).max(48).min(open_files / 2);
        policy.limits.clients = policy.limits.clients.min(open_files - reserve);
    }
    policy
}

impl Port {
    pub fn listen(&mut self, listener: Option<Listener>) {
        match listener.map(Listener::into_incoming).transpose() {
            Ok(incoming) => self.doorway.incoming = incoming,
            Err(error) => self.warn(format!("cannot accept clients: {error}")),
        }
        self.again.push(Token::Listener);
    }

    /// Returns whether this is the worker that listened.
    pub fn stop_listening(&mut self) -> bool {
        let Some(incoming) = self.doorway.incoming.take() else {
            return false;
        };
        incoming
            .close()
            .into_iter()
            .for_each(|accepted| self.welcome(accepted));
        true
    }

    pub fn accept(&mut self) {
        for _ in 0..ACCEPT_BUDGET {
            let Doorway {
                incoming: Some(incoming),
                waker,
                next_worker,
                ..
            } = &mut self.doorway
            else {
                return;
            };
            match incoming.poll_accept(&mut Context::from_waker(waker)) {
                Poll::Pending => return,
                Poll::Ready(Ok(accepted)) => {
                    let worker = *next_worker;
                    *next_worker = (worker + 1) % self.peers.len();
                    match worker {
                        0 => self.welcome(accepted),
                        _ => drop(self.peers[worker].send(Message::Client(accepted))),
                    }
                }
                Poll::Ready(Err(error)) => {
                    self.warn(format!("cannot accept a client: {error}"));
                    return self.start(async {
                        tokio::time::sleep(ACCEPT_PAUSE).await;
                        Errand::AcceptAgain
                    });
                }
            }
        }
        self.again.push(Token::Listener);
    }

    pub fn welcome(&mut self, accepted: Accepted) {
        let local = accepted.is_local();
        match (accepted.into_stream(), self.doorway.acceptor.clone()) {
            (Ok(stream), None) => self.admit(stream, local),
            (Ok(_), Some(_)) if self.doorway.handshakes > self.relay.vacancies() => {
                self.relay.turned_away(CloseReason::ClientLimit);
            }
            (Ok(stream), Some(acceptor)) => {
                self.doorway.handshakes += 1;
                self.start(async move {
                    Errand::Greeted {
                        local,
                        stream: acceptor.handshake(stream).await,
                    }
                });
            }
            (Err(error), _) => self.warn(format!("cannot accept a client: {error}")),
        }
    }

    pub fn greeted(&mut self, stream: Result<Stream, HandshakeError>, local: bool) {
        self.doorway.handshakes -= 1;
        match stream {
            Ok(stream) => self.admit(stream, local),
            // A health check that only connects.
            Err(HandshakeError::Left) => self.relay.turned_away(CloseReason::Left),
            Err(error) => {
                self.relay.turned_away(CloseReason::TlsHandshake);
                self.warn(error.to_string());
            }
        }
    }

    fn admit(&mut self, stream: Stream, local: bool) {
        let id = self.relay.accept(local);
        self.clients
            .insert(id, Socket::new(stream, self.ready.waker(Token::Client(id))));
        self.serve_client(id);
    }
}
