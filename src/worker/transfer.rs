//! Moves bytes between the sockets and the relay.

use std::task::Poll;
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use super::nap;
use super::port::{Errand, Port};
use super::wake::Token;
use crate::net::Stream;
use crate::relay::{ClientId, ClientOrder, LinkId, LinkOrder};

/// After this much, a socket waits for the next turn, so that others are served and written to.
const READ_BUDGET: usize = 192 * 1024;
/// How long a closing client gets to take what TLS still buffers.
const TLS_GOODBYE: Duration = Duration::from_secs(5);

impl Port {
    #[inline]
    pub fn serve_client(&mut self, id: ClientId) {
        let Some(socket) = self.clients.get(id) else {
            return;
        };
        let blocked = socket.blocked;
        let mut total = 0;
        while socket.may_read() {
            socket.paused = self.relay.client_order(id) != ClientOrder::Read;
            if socket.paused {
                break;
            }
            if total >= READ_BUDGET {
                self.again.push(Token::Client(id));
                break;
            }
            let outcome = socket.read(self.relay.client_input(id));
            let length = if let Poll::Ready(Ok(length)) = outcome {
                length
            } else {
                0
            };
            self.relay.client_read(id, length);
            total += length;
            self.bytes_read += length;
            match outcome {
                Poll::Pending => break,
                Poll::Ready(Ok(0)) => self.relay.client_ended(id),
                Poll::Ready(Ok(_)) => {}
                Poll::Ready(Err(_)) => self.relay.client_failed(id),
            }
        }
        if blocked {
            self.flush_client(id);
        }
    }

    #[inline]
    pub fn flush_client(&mut self, id: ClientId) {
        let Some(socket) = self.clients.get(id) else {
            return;
        };
        let output = self.relay.client_output(id);
        if !output.is_empty() || socket.blocked {
            let (written, outcome) = socket.write(output);
            self.relay.client_wrote(id, written);
            if outcome.is_err() {
                self.relay.client_failed(id);
            }
        }
        match self.relay.client_order(id) {
            ClientOrder::Read if std::mem::take(&mut socket.paused) => {
                self.again.push(Token::Client(id))
            }
            ClientOrder::Read | ClientOrder::Pause => {}
            ClientOrder::Close => self.close_client(id),
        }
    }

    #[inline]
    pub fn serve_link(&mut self, id: LinkId) {
        self.read_link(id);
        if self.links.get(id).is_some_and(|socket| socket.blocked) {
            self.flush_link(id);
        }
    }

    pub fn flush_link(&mut self, id: LinkId) {
        if self.links.get(id).is_some() && !self.relay.link_output(id).is_empty() {
            // A hold may have begun since these requests were queued.
            self.follow_topology();
        }
        if let Some(socket) = self.links.get(id).filter(|socket| !socket.hung_up) {
            let output = self.relay.link_output(id);
            if !output.is_empty() || socket.blocked {
                let (written, outcome) = socket.write(output);
                self.relay.link_wrote(id, written);
                if outcome.is_err() {
                    // The server may have said why before it closed.
                    self.read_link(id);
                    self.relay.link_failed(id);
                }
            }
            self.gathering = self.relay.link_gathers(id).then_some(id);
        }
        match (self.relay.link_order(id), self.links.get(id)) {
            (LinkOrder::Dial { address, ticket }, _) => {
                let dialer = self.dialer.clone();
                self.start(async move { Errand::Dialled(id, ticket, dialer.dial(&address).await) });
            }
            (LinkOrder::Serve { read, hang_up }, Some(socket)) => {
                if hang_up {
                    socket.hang_up();
                }
                if read && std::mem::take(&mut socket.paused) {
                    self.again.push(Token::Link(id));
                }
            }
            (LinkOrder::Close, _) => {
                self.links.remove(id);
                self.relay.link_gone(id);
            }
            (LinkOrder::Dialling | LinkOrder::Serve { .. }, _) => {}
        }
    }

    #[inline]
    fn read_link(&mut self, id: LinkId) {
        let mut total = 0;
        while let Some(socket) = self.links.get(id).filter(|socket| socket.may_read()) {
            socket.paused = !matches!(
                self.relay.link_order(id),
                LinkOrder::Serve { read: true, .. }
            );
            if socket.paused {
                return;
            }
            if total >= READ_BUDGET {
                return self.again.push(Token::Link(id));
            }
            let outcome = socket.read(self.relay.link_input(id));
            let length = if let Poll::Ready(Ok(length)) = outcome {
                length
            } else {
                0
            };
            nap::note_read(&socket.stream);
            self.sync();
            self.relay.link_read(id, length);
            total += length;
            self.bytes_read += length;
            match outcome {
                Poll::Pending => return,
                Poll::Ready(Ok(1..)) => {}
                Poll::Ready(Ok(0) | Err(_)) => return self.relay.link_failed(id),
            }
        }
    }

    fn close_client(&mut self, id: ClientId) {
        self.relay.client_gone(id);
        let Some(mut socket) = self.clients.remove(id) else {
            return;
        };
        if matches!(socket.stream, Stream::Tls(_)) && !socket.hang_up() {
            self.start(async move {
                // It is dropped either way.
                let _ = tokio::time::timeout(TLS_GOODBYE, socket.stream.shutdown()).await;
                Errand::Done
            });
        }
    }
}
