//! The worker threads. Each has a single-threaded runtime, and on it one task for each listener.

mod accept;
mod batch_wait;
mod socket;
mod spin;
mod task;
mod transport;
mod wake;
mod warnings;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::mpsc::{self, UnboundedReceiver, UnboundedSender};

use self::task::ListenerTask;
use crate::descriptors::Descriptors;
use crate::feed::Feed;
use crate::metrics::Meter;
use crate::net::{Accepted, Acceptor, Dialer, Listener};
use crate::policy::Policy;
use crate::pump::Arrival;
use crate::relay::{ProcessMemory, Shared};

/// The threads end when this is dropped.
#[derive(Debug)]
pub struct Workers {
    threads: Vec<UnboundedSender<Share>>,
    descriptors: Arc<Descriptors>,
    memory: Arc<ProcessMemory>,
}

/// One listener, and all that is needed to serve it.
pub struct Service {
    /// Names the listener in logs.
    pub name: String,
    pub listener: Listener,
    pub acceptor: Option<Acceptor>,
    pub dialer: Dialer,
    pub policy: Policy,
    pub feed: Feed,
    pub meter: Meter,
}

pub struct ServiceHandle {
    peers: Peers,
    /// Closes when every worker has finished.
    running: mpsc::Receiver<()>,
}

/// One worker's part of a [`Service`].
struct Share {
    name: String,
    /// The first worker accepts, and deals the clients out.
    listener: Option<Listener>,
    acceptor: Option<Acceptor>,
    dialer: Dialer,
    policy: Policy,
    feed: Feed,
    meter: Meter,
    shared: Arc<Shared>,
    descriptors: Arc<Descriptors>,
    peers: Peers,
    messages: UnboundedReceiver<Message>,
    running: mpsc::Sender<()>,
}

/// The way to each worker of one listener.
type Peers = Arc<[UnboundedSender<Message>]>;

/// Bounded in effect: by the descriptors that clients can take, and by what operators do.
enum Message {
    Client(Accepted, Arrival),
    Mail,
    Policy(Policy),
    Drain(Duration),
}

impl Workers {
    pub fn start(threads: usize) -> io::Result<Self> {
        let threads = (0..threads).map(start_thread).collect::<io::Result<_>>()?;
        Ok(Self {
            threads,
            descriptors: Descriptors::new(0),
            memory: Arc::default(),
        })
    }

    /// Leaves enough descriptors for discovery on this many routes. Call it before serving.
    pub fn set_routes(&self, routes: usize) {
        self.descriptors
            .fit(crate::os::open_files(), self.threads.len(), routes);
    }

    pub fn serve(&self, service: Service) -> ServiceHandle {
        let (peers, inboxes): (Vec<_>, Vec<_>) = self
            .threads
            .iter()
            .map(|_| mpsc::unbounded_channel())
            .unzip();
        let peers: Arc<[_]> = peers.into();
        let (descriptors, memory) = (Arc::clone(&self.descriptors), Arc::clone(&self.memory));
        let shared = Arc::new(Shared::new(
            peers.len(),
            fastrand::u64(..),
            descriptors,
            memory,
        ));
        let (still_running, running) = mpsc::channel(1);
        let mut listener = Some(service.listener);
        for (thread, messages) in self.threads.iter().zip(inboxes) {
            // A thread lives as long as `self`.
            let _ = thread.send(Share {
                name: service.name.clone(),
                listener: listener.take(),
                acceptor: service.acceptor.clone(),
                dialer: service.dialer.clone(),
                policy: service.policy.clone(),
                feed: service.feed.clone(),
                meter: service.meter.clone(),
                shared: Arc::clone(&shared),
                descriptors: Arc::clone(&self.descriptors),
                peers: Arc::clone(&peers),
                messages,
                running: still_running.clone(),
            });
        }
        ServiceHandle { peers, running }
    }
}

impl ServiceHandle {
    pub fn update(&self, policy: Policy) {
        broadcast(&self.peers, || Message::Policy(policy.clone()));
    }

    /// Stops accepting, answers what is in flight, and closes the clients.
    pub async fn drain(mut self, deadline: Duration) {
        // The first worker tells the others, behind the last clients that it dealt them.
        broadcast(&self.peers[..1], || Message::Drain(deadline));
        self.running.recv().await;
    }
}

/// A worker that has finished needs no message.
fn broadcast(peers: &[UnboundedSender<Message>], message: impl Fn() -> Message) {
    peers.iter().for_each(|peer| drop(peer.send(message())));
}

fn start_thread(index: usize) -> io::Result<UnboundedSender<Share>> {
    let (sender, mut shares) = mpsc::unbounded_channel();
    let (report, started) = std::sync::mpsc::channel();
    std::thread::Builder::new()
        .name(format!("worker-{index}"))
        .spawn(move || {
            let runtime = match Builder::new_current_thread()
                .enable_all()
                .build_local(LocalOptions::default())
            {
                Ok(runtime) => runtime,
                Err(error) => return drop(report.send(error)),
            };
            drop(report);
            runtime.block_on(async {
                while let Some(share) = shares.recv().await {
                    tokio::task::spawn_local(tokio::task::coop::unconstrained(ListenerTask::run(
                        share,
                    )));
                }
            });
        })?;
    started.recv().map_or(Ok(sender), Err)
}
