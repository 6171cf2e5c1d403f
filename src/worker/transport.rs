//! The pump's world on tokio: the clock, discovery's feed, dials, and the listener's other workers.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

use super::socket::TokioSocket;
use super::warnings::Warnings;
use super::{Message, Peers, batch_wait, broadcast};
use crate::address::Address;
use crate::feed::Feed;
use crate::net::{DialError, Dialer, HandshakeError, Stream};
use crate::pump::{Arrival, Socket, Token, Transport};
use crate::relay::Event;
use crate::stats::CloseReason;
use crate::topology::Topology;

/// How long a closing client gets to take what TLS still buffers.
const TLS_GOODBYE: Duration = Duration::from_secs(5);

pub(super) struct TokioTransport {
    feed: Feed,
    dialer: Dialer,
    peers: Peers,
    warnings: Warnings,
    pending: FuturesUnordered<LocalBoxFuture<'static, Completion>>,
    /// Some future in `pending` has not been polled yet.
    unpolled: bool,
    /// Closed clients that have yet to take what TLS buffers.
    goodbyes: usize,
    just_now: Option<Instant>,
}

/// The end of something that was waited for beside the sockets.
pub(super) enum Completion {
    Topology(Feed),
    Message(UnboundedReceiver<Message>, Option<Message>),
    Dialled(Token, Result<Stream, DialError>),
    Handshake(Arrival, Result<Stream, HandshakeError>),
    AcceptAgain,
    Goodbye,
}

impl TokioTransport {
    pub fn new(route: String, feed: Feed, dialer: Dialer, peers: Peers) -> Self {
        Self {
            feed,
            dialer,
            peers,
            warnings: Warnings::new(route),
            pending: FuturesUnordered::new(),
            unpolled: false,
            goodbyes: 0,
            just_now: None,
        }
    }

    pub fn feed(&mut self) -> &mut Feed {
        &mut self.feed
    }

    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    pub fn warnings(&mut self) -> &mut Warnings {
        &mut self.warnings
    }

    pub fn start(&mut self, future: impl Future<Output = Completion> + 'static) {
        self.pending.push(Box::pin(future));
        self.unpolled = true;
    }

    pub fn has_unpolled(&self) -> bool {
        self.unpolled
    }

    pub fn poll_completion(&mut self, cx: &mut Context<'_>) -> Option<Completion> {
        let Poll::Ready(Some(completion)) = self.pending.poll_next_unpin(cx) else {
            self.unpolled = false;
            return None;
        };
        self.goodbyes -= usize::from(matches!(completion, Completion::Goodbye));
        Some(completion)
    }

    /// Spares the pump's next look at the clock, which must come before any read.
    pub fn set_now(&mut self, now: Instant) {
        self.just_now = Some(now);
    }

    pub fn goodbyes(&self) -> usize {
        self.goodbyes
    }
}

impl Transport for TokioTransport {
    type Socket = TokioSocket;

    #[inline]
    fn now(&mut self) -> Instant {
        self.just_now.take().unwrap_or_else(Instant::now)
    }

    #[inline]
    fn newer_topology(&mut self, known: &Arc<Topology>) -> Option<Arc<Topology>> {
        self.feed.replacement(known)
    }

    fn dial(&mut self, link: Token, address: &Address) {
        let (dialer, address) = (self.dialer.clone(), address.clone());
        self.start(async move { Completion::Dialled(link, dialer.dial(&address).await) });
    }

    fn close_client(&mut self, mut socket: TokioSocket, reason: CloseReason) {
        self.warnings.closed(reason);
        if matches!(socket.stream(), Stream::Tls(_)) && socket.poll_shutdown().is_pending() {
            self.goodbyes += 1;
            self.start(async move {
                // The socket is dropped either way.
                let _ = timeout(TLS_GOODBYE, socket.into_stream().shutdown()).await;
                Completion::Goodbye
            });
        }
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::Signal(signal) => self.feed.signal(signal),
            Event::Mail if self.peers.len() > 1 => broadcast(&self.peers, || Message::Mail),
            Event::Mail => {}
            Event::MemoryFreed => crate::os::heap::release_free_pages(),
            Event::HandshakeRefused(error) => {
                (self.warnings).warn(format!("Redis refused a client's link: {error}"));
            }
            Event::WaitRefused => self.warnings.warn(
                "an ACL refuses WAIT to a client's user, so its writes cannot be confirmed on the \
                 replicas; grant +wait"
                    .into(),
            ),
        }
    }

    #[inline]
    fn note_link_read(&mut self, socket: &TokioSocket) {
        batch_wait::note_read(socket.stream());
    }
}
