//! The task that serves one listener on one worker: it turns the [`Pump`] when something is due.
//!
//! One task owns every socket, so that the requests of all clients that are ready in a turn leave
//! in one write.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Sleep, sleep, sleep_until, timeout};

use super::accept::AcceptState;
use super::socket::TokioSocket;
use super::spin::Spin;
use super::transport::{Completion, TokioTransport};
use super::wake::{ReadyList, Source};
use super::{Message, Share, batch_wait, broadcast};
use crate::feed::Feed;
use crate::metrics::Meter;
use crate::net::{Accepted, Acceptor, HandshakeError, Listener, Stream};
use crate::os::cgroup;
use crate::pump::{Arrival, Pump};
use crate::relay::Relay;
use crate::stats::CloseReason;
use crate::timing::{CATCH_UP, OVERSLEPT};

/// Clients accepted in one turn.
const ACCEPT_BUDGET: usize = 64;
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub(super) struct ListenerTask {
    pump: Pump<TokioTransport>,
    io: TokioTransport,
    /// Only the first worker accepts.
    accepting: Option<AcceptState>,
    tls: Option<Acceptor>,
    /// Clients that are still in their TLS handshake.
    handshakes: usize,
    ready: ReadyList,
    woken: Vec<Source>,
    meter: Meter,
    spin: Spin,
    timer: Pin<Box<Sleep>>,
    /// The next turn is taken however late it is.
    caught_up: bool,
    drain_until: Option<Instant>,
}

/// What follows a turn that does not end in a sleep.
enum Next {
    Turn,
    CatchUp,
    End,
}

impl ListenerTask {
    pub async fn run(share: Share) {
        let now = Instant::now();
        let topology = share.feed.topology();
        let relay = Relay::new(share.policy, topology, share.shared, fastrand::u64(..), now);
        let mut task = Self {
            pump: Pump::new(relay),
            io: TokioTransport::new(share.name, share.feed.clone(), share.dialer, share.peers),
            accepting: None,
            tls: share.acceptor,
            handshakes: 0,
            ready: ReadyList::new(),
            woken: Vec::new(),
            meter: share.meter,
            spin: Spin::new(!cgroup::has_cpu_quota(), now),
            timer: Box::pin(sleep_until(now.into())),
            caught_up: false,
            drain_until: None,
        };
        task.timer.as_mut().await;
        match share.listener.map(Listener::into_incoming) {
            Some(Ok(incoming)) => {
                let waker = task.ready.waker(Source::Listener);
                task.accepting = Some(AcceptState::new(incoming, share.descriptors, waker));
                task.woken.push(Source::Listener);
            }
            Some(Err(error)) => task.warn(format!("cannot accept clients: {error}")),
            None => {}
        }
        task.await_topology(share.feed);
        task.await_message(share.messages);
        loop {
            match poll_fn(|cx| task.turn(cx)).await {
                // Lets the runtime look at the sockets, and at the other listeners.
                Next::Turn => tokio::task::yield_now().await,
                Next::CatchUp => task.catch_up().await,
                Next::End => break,
            }
        }
        drop((task, share.running));
    }

    /// A failover may have begun while the process stood still. Writes that were sent before the
    /// control thread has heard of it would be in doubt, where they could have been held.
    async fn catch_up(&mut self) {
        // Discovery renews no lease while it is stuck, or while a switch holds requests anyway.
        let _ = timeout(CATCH_UP, self.io.feed().catch_up()).await;
        self.caught_up = true;
    }

    fn turn(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        let now = Instant::now();
        let overslept = now > self.timer.deadline().into_std() + OVERSLEPT;
        if !std::mem::take(&mut self.caught_up) && overslept {
            return Poll::Ready(Next::CatchUp);
        }
        self.io.set_now(now);
        self.handle_completions(cx);
        self.ready.take(&mut self.woken, cx.waker());
        let more_to_accept = self.woken.contains(&Source::Listener) && self.accept();
        let tokens = self.woken.iter().filter_map(|source| source.token());
        let bytes_read = self.pump.turn(&mut self.io, tokens);
        let spin = self.spin.after(&self.woken, bytes_read, now);
        self.woken.clear();
        self.woken
            .extend(more_to_accept.then_some(Source::Listener));
        let completed = self.io.has_unpolled() && self.handle_completions(cx);
        if let Some(stats) = self.pump.relay_mut().poll_stats() {
            self.meter.flush(stats);
        }
        let mut alarm = self.pump.relay().alarm();
        if let Some(until) = self.drain_until {
            let clients = self.pump.relay().client_count() + self.handshakes + self.io.goodbyes();
            if clients == 0 || now >= until {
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
        if spin || completed || more_to_accept || self.pump.has_work() {
            return Poll::Ready(Next::Turn);
        }
        if let Some(link) = self.pump.gathering_link() {
            batch_wait::wait_for(link.stream());
        }
        Poll::Pending
    }

    /// Returns whether there were any.
    fn handle_completions(&mut self, cx: &mut Context<'_>) -> bool {
        let mut any = false;
        while let Some(completion) = self.io.poll_completion(cx) {
            any = true;
            match completion {
                Completion::Topology(feed) => {
                    // The topology that is read after the leases covers them.
                    let leases = feed.leases();
                    self.pump.synced_relay(&mut self.io).handle_leases(leases);
                    self.await_topology(feed);
                }
                Completion::Message(messages, Some(message)) => {
                    self.handle_message(message);
                    self.await_message(messages);
                }
                Completion::Dialled(link, outcome) => {
                    let route = self.io.warnings().route();
                    // Discovery dials the same node, and says once what is wrong with it.
                    let stream = outcome.inspect_err(|error| tracing::debug!(route, "{error}"));
                    let open = |stream| TokioSocket::new(stream, self.ready.waker(link.into()));
                    (self.pump).handle_dialled(&mut self.io, link, stream.ok().map(open));
                }
                Completion::Handshake(arrival, outcome) => self.end_handshake(arrival, outcome),
                Completion::AcceptAgain => self.woken.push(Source::Listener),
                Completion::Message(_, None) | Completion::Goodbye => {}
            }
        }
        any
    }

    fn handle_message(&mut self, message: Message) {
        match message {
            Message::Client(accepted, arrival) => self.welcome(accepted, arrival),
            Message::Mail => self.pump.synced_relay(&mut self.io).handle_mail(),
            Message::Policy(policy) => self.pump.synced_relay(&mut self.io).set_policy(policy),
            Message::Drain(deadline) => {
                if let Some(accepting) = self.accepting.take() {
                    (accepting.close())
                        .for_each(|(accepted, arrival)| self.welcome(accepted, arrival));
                    broadcast(&self.io.peers()[1..], || Message::Drain(deadline));
                }
                self.drain_until = Some(Instant::now() + deadline);
                self.pump.synced_relay(&mut self.io).drain();
            }
        }
    }

    /// Returns whether more clients may be waiting.
    fn accept(&mut self) -> bool {
        for _ in 0..ACCEPT_BUDGET {
            let Some(accepting) = &mut self.accepting else {
                return false;
            };
            match accepting.poll_accept(self.io.peers()) {
                Poll::Pending => return false,
                Poll::Ready(Ok(Some((accepted, arrival)))) => self.welcome(accepted, arrival),
                Poll::Ready(Ok(None)) => {}
                Poll::Ready(Err(error)) => {
                    self.warn(format!("cannot accept a client: {error}"));
                    self.io.start(async {
                        sleep(ACCEPT_PAUSE).await;
                        Completion::AcceptAgain
                    });
                    return false;
                }
            }
        }
        true
    }

    fn welcome(&mut self, accepted: Accepted, arrival: Arrival) {
        match (accepted.into_stream(), self.tls.clone()) {
            (Ok(stream), None) => self.add_client(stream, arrival),
            (Ok(_), Some(_))
                if arrival.descriptor.is_none()
                    || self.handshakes > self.pump.relay().vacancies() =>
            {
                self.turn_away(CloseReason::ClientLimit);
            }
            (Ok(stream), Some(tls)) => {
                self.handshakes += 1;
                (self.io).start(async move {
                    Completion::Handshake(arrival, tls.handshake(stream).await)
                });
            }
            (Err(error), _) => self.warn(format!("cannot accept a client: {error}")),
        }
    }

    fn end_handshake(&mut self, arrival: Arrival, outcome: Result<Stream, HandshakeError>) {
        self.handshakes -= 1;
        match outcome {
            Ok(stream) => self.add_client(stream, arrival),
            // A health check that only connects.
            Err(HandshakeError::Left) => self.turn_away(CloseReason::Left),
            Err(error) => {
                self.turn_away(CloseReason::TlsHandshake);
                self.warn(error.to_string());
            }
        }
    }

    fn add_client(&mut self, stream: Stream, arrival: Arrival) {
        self.pump.add_client(&mut self.io, arrival, |token| {
            TokioSocket::new(stream, self.ready.waker(token.into()))
        });
    }

    fn turn_away(&mut self, reason: CloseReason) {
        self.pump.relay_mut().handle_turned_away(reason);
        self.io.warnings().closed(reason);
    }

    fn warn(&mut self, text: String) {
        self.io.warnings().warn(text);
    }

    fn await_topology(&mut self, mut feed: Feed) {
        self.io.start(async move {
            feed.changed().await;
            Completion::Topology(feed)
        });
    }

    fn await_message(&mut self, mut messages: UnboundedReceiver<Message>) {
        self.io.start(async move {
            let message = messages.recv().await;
            Completion::Message(messages, message)
        });
    }
}
