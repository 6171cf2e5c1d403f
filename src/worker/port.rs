//! The task that serves one listener on one worker: it drives a [`Relay`] from the sockets.
//!
//! One task owns every socket, so that the requests of all clients that are ready in a turn leave
//! in one write.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::{Sleep, sleep_until, timeout};

use super::accept::{Doorway, within_descriptors};
use super::socket::{Socket, Sockets};
use super::spin::{Spin, has_cpu_quota};
use super::wake::{ReadyList, Token};
use super::{Message, Share, broadcast, nap};
use crate::metrics::Meter;
use crate::net::{DialError, Dialer, HandshakeError, Stream};
use crate::relay::{Event, LinkId, Relay};
use crate::sentinel::Feed;
use crate::stats::CloseReason;

/// A warning is not repeated sooner.
const WARN_EVERY: Duration = Duration::from_secs(60);
const MOST_WARNINGS: usize = 16;
/// Carrying out orders can lead to more. After this many rounds the sockets are looked at first.
const MOST_ROUNDS: usize = 16;
/// A timer that is this late shows that the thread was stopped or starved.
const OVERSLEPT: Duration = Duration::from_millis(25);
const CATCH_UP: Duration = Duration::from_millis(100);

pub(super) struct Port {
    name: String,
    pub relay: Relay,
    pub clients: Sockets,
    pub links: Sockets,
    pub doorway: Doorway,
    pub dialer: Dialer,
    pub peers: Arc<[UnboundedSender<Message>]>,
    pub ready: ReadyList,
    /// Sockets to serve in the next turn, without waiting for them.
    pub again: Vec<Token>,
    /// Some errand has not been polled yet.
    unstarted: bool,
    errands: FuturesUnordered<LocalBoxFuture<'static, Errand>>,
    feed: Feed,
    meter: Meter,
    tokens: Vec<Token>,
    /// Bytes read in this turn.
    pub bytes_read: usize,
    /// The link whose output was left to gather in this turn.
    pub gathering: Option<LinkId>,
    spin: Spin,
    timer: Pin<Box<Sleep>>,
    /// The next turn is taken however late it is.
    caught_up: bool,
    drain_until: Option<Instant>,
    warned: Vec<(String, Instant)>,
}

/// What follows a turn that does not end in a sleep.
enum Next {
    Turn,
    CatchUp,
    End,
}

/// Something that was waited for beside the sockets.
pub(super) enum Errand {
    Topology(Feed),
    Message(UnboundedReceiver<Message>, Option<Message>),
    Dialled(LinkId, u64, Result<Stream, DialError>),
    Greeted {
        local: bool,
        stream: Result<Stream, HandshakeError>,
    },
    AcceptAgain,
    Done,
}

impl Port {
    pub async fn run(share: Share) {
        let (ready, now) = (ReadyList::new(), Instant::now());
        let policy = within_descriptors(share.policy);
        let mut port = Self {
            name: share.name,
            relay: Relay::new(
                policy,
                share.feed.topology(),
                share.common,
                fastrand::u64(..),
                now,
            ),
            clients: Sockets::default(),
            links: Sockets::default(),
            doorway: Doorway::new(share.acceptor, ready.waker(Token::Listener)),
            dialer: share.dialer,
            peers: share.peers,
            ready,
            again: Vec::new(),
            unstarted: false,
            errands: FuturesUnordered::new(),
            feed: share.feed.clone(),
            meter: share.meter,
            tokens: Vec::new(),
            bytes_read: 0,
            gathering: None,
            spin: Spin::new(!has_cpu_quota(), now),
            timer: Box::pin(sleep_until(now.into())),
            caught_up: false,
            drain_until: None,
            warned: Vec::new(),
        };
        port.timer.as_mut().await;
        port.listen(share.listener);
        port.await_topology(share.feed);
        port.await_message(share.messages);
        loop {
            match poll_fn(|cx| port.turn(cx)).await {
                // Lets the runtime look at the sockets, and at the other listeners.
                Next::Turn => tokio::task::yield_now().await,
                Next::CatchUp => port.catch_up().await,
                Next::End => break,
            }
        }
        drop((port, share.running));
    }

    /// Reads the clock and the topology. The thread may have been stopped for any length of time.
    #[inline]
    pub fn sync(&mut self) -> Instant {
        let now = Instant::now();
        self.relay.set_now(now);
        self.follow_topology();
        now
    }

    #[inline]
    pub fn follow_topology(&mut self) {
        if let Some(topology) = self.feed.replacement(self.relay.topology()) {
            self.relay.set_now(Instant::now());
            self.relay.set_topology(topology);
        }
    }

    pub fn start(&mut self, errand: impl Future<Output = Errand> + 'static) {
        self.errands.push(Box::pin(errand));
        self.unstarted = true;
    }

    pub fn warn(&mut self, text: String) {
        self.warned.retain(|(_, time)| time.elapsed() < WARN_EVERY);
        if self.warned.len() < MOST_WARNINGS && self.warned.iter().all(|(said, _)| *said != text) {
            tracing::warn!(route = self.name, "{text}");
            self.warned.push((text, Instant::now()));
        }
    }

    /// A failover may have begun while the process stood still. Writes that were sent before the
    /// control thread has heard of it would be in doubt, where they could have been held.
    async fn catch_up(&mut self) {
        // It gives no word while it is stuck, or while a promotion holds writes anyway.
        let _ = timeout(CATCH_UP, self.feed.catch_up()).await;
        self.caught_up = true;
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        let now = self.sync();
        let overslept = now > self.timer.deadline().into_std() + OVERSLEPT;
        if !std::mem::take(&mut self.caught_up) && overslept {
            return Poll::Ready(Next::CatchUp);
        }
        self.run_errands(cx);
        let mut tokens = std::mem::take(&mut self.tokens);
        tokens.append(&mut self.again);
        self.ready.take(&mut tokens, cx.waker());
        for &token in &tokens {
            match token {
                Token::Client(id) => self.serve_client(id),
                Token::Link(id) => self.serve_link(id),
                Token::Listener => self.accept(),
            }
        }
        let spin = self
            .spin
            .after(&tokens, std::mem::take(&mut self.bytes_read), now);
        tokens.clear();
        self.tokens = tokens;
        self.carry_out(cx);
        let gathering = self.gathering.take();
        if let Some(stats) = self.relay.poll_stats() {
            self.meter.flush(stats);
        }
        let mut alarm = self.relay.alarm();
        if let Some(until) = self.drain_until {
            if (self.relay.client_count() == 0 && self.doorway.is_empty()) || now >= until {
                return Poll::Ready(Next::End);
            }
            alarm = alarm.min(until);
        }
        // A timer that fires early costs a turn; setting it in every turn would cost more.
        if self.timer.is_elapsed() || alarm < self.timer.deadline().into_std() {
            self.timer.as_mut().reset(alarm.into());
            if self.timer.as_mut().poll(cx).is_ready() {
                return Poll::Ready(Next::Turn);
            }
        }
        if spin || !self.again.is_empty() || self.relay.has_work() {
            return Poll::Ready(Next::Turn);
        }
        if let Some(link) = gathering.and_then(|id| self.links.get(id)) {
            nap::take(&link.stream);
        }
        Poll::Pending
    }

    /// Does what the relay orders, as far as one turn allows.
    fn carry_out(&mut self, cx: &mut Context<'_>) {
        for _ in 0..MOST_ROUNDS {
            self.relay.advance();
            while let Some(id) = self.relay.poll_link() {
                self.flush_link(id);
            }
            while let Some(id) = self.relay.poll_client() {
                self.flush_client(id);
            }
            while let Some(event) = self.relay.poll_event() {
                self.pass_on(event);
            }
            if self.unstarted {
                self.run_errands(cx);
            }
            if !self.relay.has_work() {
                return;
            }
        }
    }

    fn pass_on(&mut self, event: Event) {
        match event {
            Event::Signal(signal) => self.feed.signal(signal),
            Event::Mail => {
                self.relay.check_mail();
                if self.peers.len() > 1 {
                    broadcast(&self.peers, || Message::Mail);
                }
            }
            Event::Closed(reason) => {
                if let Some(cause) = explain(reason) {
                    self.warn(format!(
                        "closed a client ({}): {cause}",
                        <&str>::from(reason)
                    ));
                }
            }
            Event::Refused(error) => self.warn(format!("Redis refused a client's link: {error}")),
            Event::WaitRefused => self.warn(
                "an ACL refuses WAIT to a client's user, so its writes cannot be confirmed on the \
                 replicas; grant +wait"
                    .into(),
            ),
        }
    }

    fn run_errands(&mut self, cx: &mut Context<'_>) {
        while let Poll::Ready(Some(errand)) = self.errands.poll_next_unpin(cx) {
            match errand {
                Errand::Topology(feed) => {
                    let vouched = feed.vouched();
                    self.sync();
                    if let Some(time) = vouched {
                        self.relay.vouch(time);
                    }
                    self.await_topology(feed);
                }
                Errand::Message(messages, Some(message)) => {
                    self.obey(message);
                    self.await_message(messages);
                }
                Errand::Dialled(id, ticket, Ok(stream)) => {
                    if self.relay.link_dialled(id, ticket, true) {
                        self.links
                            .insert(id, Socket::new(stream, self.ready.waker(Token::Link(id))));
                        self.serve_link(id);
                    }
                }
                // Discovery dials the same node, and says once what is wrong with it.
                Errand::Dialled(id, ticket, Err(error)) => {
                    tracing::debug!(route = self.name, "{error}");
                    self.relay.link_dialled(id, ticket, false);
                }
                Errand::Greeted { local, stream } => self.greeted(stream, local),
                Errand::AcceptAgain => self.again.push(Token::Listener),
                Errand::Message(_, None) | Errand::Done => {}
            }
        }
        self.unstarted = false;
    }

    fn obey(&mut self, message: Message) {
        match message {
            Message::Client(accepted) => self.welcome(accepted),
            Message::Mail => self.relay.check_mail(),
            Message::Policy(policy) => self.relay.set_policy(within_descriptors(policy)),
            Message::Drain(deadline) => {
                if self.stop_listening() {
                    broadcast(&self.peers[1..], || Message::Drain(deadline));
                }
                self.drain_until = Some(Instant::now() + deadline);
                self.relay.drain();
            }
        }
    }

    fn await_topology(&mut self, mut feed: Feed) {
        self.start(async move {
            feed.changed().await;
            Errand::Topology(feed)
        });
    }

    fn await_message(&mut self, mut messages: UnboundedReceiver<Message>) {
        self.start(async move {
            let message = messages.recv().await;
            Errand::Message(messages, message)
        });
    }
}

/// `None` for what is routine, or is the client's own doing and was told to it.
fn explain(reason: CloseReason) -> Option<&'static str> {
    use CloseReason::*;
    Some(match reason {
        Left | ProtocolError | TlsHandshake | Killed | Drain | InDoubt => return None,
        Denied => {
            "it is on another host and Redis asks for no password; see allow_passwordless_remote"
        }
        PartlyAnswered => "the master was lost in the middle of its reply",
        ReplayRefused => "the master refused its credentials, database or settings",
        StateLost => "its state could not be carried to a master",
        BreaksLinks => "Redis closed the connection each time that its request was sent",
        ClientLimit => "there are too many; see limits.clients and the limit on open files",
        RequestLimit => "its request is too large; see limits.request",
        HeldLimit => "too many bytes of requests are waiting; see limits.held",
        BacklogLimit => {
            "it does not read its replies; see limits.client_backlog and limits.total_backlog"
        }
    })
}
