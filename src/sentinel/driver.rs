//! The task that feeds one [`Discovery`] and carries out what it decides.
//!
//! Each peer has tasks of its own, so one that hangs delays no other. The topology is published
//! before anything else is done about an input.

use std::collections::HashMap;
use std::time::{Instant, SystemTime};
use std::{iter, mem};

use tokio::sync::{mpsc, watch};
use tokio::task::{JoinSet, yield_now};
use tokio::time::sleep_until;
use tracing::{info, warn};

use super::peer_connection::{PeerConnection, Question};
use super::poll::SentinelQuestion;
use super::presence::Attendance;
use super::probe::NodeQuestion;
use super::query::Access;
use super::subscription::Subscription;
use crate::address::Address;
use crate::discovery::{Action, Discovery, Input, Now, Presence, Settings};
use crate::feed::Publisher;
use crate::status::{Incident, Kind, RouteStatus, Verdict};
use crate::topology::Signal;

const MAX_INPUTS: usize = 64;
const MAX_INCIDENTS: usize = 32;

pub(super) struct Driver {
    pub discovery: Discovery,
    pub publisher: Publisher,
    pub status: watch::Sender<RouteStatus>,
    /// When `status` must be built again. A request for a lease changes nothing that it shows.
    pub status_due: Instant,
    pub settings: watch::Receiver<Settings>,
    pub redis: watch::Receiver<Access>,
    pub sentinel: watch::Receiver<Access>,
}

/// Dropping it ends its tasks and closes its connections.
struct Peer<Q> {
    /// Discovery has at most one question to a peer in flight.
    questions: mpsc::UnboundedSender<Q>,
    tasks: JoinSet<()>,
}

struct PeerTasks {
    sentinels: HashMap<Address, Peer<SentinelQuestion>>,
    nodes: HashMap<Address, Peer<NodeQuestion>>,
    presence: watch::Sender<Option<Presence>>,
    inputs: mpsc::Sender<Input>,
}

impl Driver {
    pub async fn run(mut self) {
        let (sender, mut inputs) = mpsc::channel(MAX_INPUTS);
        let (presence, wanted) = watch::channel(None);
        // Dropping the set ends the task.
        let mut on_master = JoinSet::new();
        on_master.spawn(Attendance::new(wanted, self.redis.clone(), sender.clone()).run());
        let mut peers = PeerTasks {
            sentinels: HashMap::new(),
            nodes: HashMap::new(),
            presence,
            inputs: sender,
        };
        self.step(&mut peers);
        loop {
            if !self.discovery.may_grant_lease()
                && let Some(input) = self.next_input(&mut inputs).await
            {
                self.handle(input);
            }
            let mut lease_from = None;
            if self.discovery.may_grant_lease() {
                let now = Instant::now();
                let looked = look_at_sockets().await;
                lease_from = (looked && inputs.capacity() > 0).then_some(now);
            }
            for input in iter::from_fn(|| inputs.try_recv().ok()).take(MAX_INPUTS) {
                self.handle(input);
            }
            self.step(&mut peers);
            if let Some(leases) = lease_from.and_then(|time| self.discovery.grant_leases(time)) {
                self.publisher.renew(leases);
            }
        }
    }

    fn handle(&mut self, input: Input) {
        let now = Instant::now();
        if !matches!(input, Input::Signal(Signal::LeaseWanted)) {
            self.status_due = now;
        }
        self.discovery.handle(input, now);
    }

    /// `None` at discovery's deadline.
    async fn next_input(&mut self, inputs: &mut mpsc::Receiver<Input>) -> Option<Input> {
        tokio::select! {
            Some(input) = inputs.recv() => Some(input),
            signal = self.publisher.signal() => Some(Input::Signal(signal)),
            Ok(()) = self.settings.changed() => {
                Some(Input::Settings(self.settings.borrow().clone()))
            }
            () = sleep_until(self.discovery.deadline().into()) => None,
        }
    }

    fn step(&mut self, peers: &mut PeerTasks) {
        let since_1970 = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let now = Now {
            instant: Instant::now(),
            unix: since_1970.as_secs_f64(),
        };
        self.discovery.advance(now);
        self.publisher.publish(self.discovery.topology());
        let presence = self.discovery.presence();
        (peers.presence).send_if_modified(|shown| mem::replace(shown, presence) != *shown);

        (peers.sentinels).retain(|address, _| self.discovery.follows_sentinel(address));
        (peers.nodes).retain(|address, _| self.discovery.follows_node(address));
        let actions: Vec<_> = iter::from_fn(|| self.discovery.poll_action()).collect();
        if actions.is_empty() && now.instant < self.status_due {
            return;
        }
        self.status_due = self.discovery.deadline();
        let mut status = self.discovery.status(now.instant);
        let route = status.name.as_deref();
        let mut finished = Vec::new();
        for action in actions {
            match action {
                Action::Poll {
                    sentinel,
                    asked,
                    name,
                    roster,
                } => {
                    let poll = SentinelQuestion {
                        asked,
                        name,
                        roster,
                    };
                    peers.sentinel(sentinel, &self.sentinel).ask(poll);
                }
                Action::Probe {
                    node,
                    asked,
                    census,
                } => peers
                    .node(node, &self.redis)
                    .ask(NodeQuestion { asked, census }),
                Action::Inform(text) => info!(route, "{text}"),
                Action::Warn(text) => warn!(route, "{text}"),
                Action::Record(incident) => {
                    summarise(route, &incident);
                    finished.push(*incident);
                }
            }
        }
        self.status.send_if_modified(|shown| {
            let mut incidents = mem::take(&mut shown.incidents);
            let modified = *shown != status || !finished.is_empty();
            incidents.append(&mut finished);
            incidents.drain(..incidents.len().saturating_sub(MAX_INCIDENTS));
            status.incidents = incidents;
            *shown = status;
            modified
        });
    }
}

impl PeerTasks {
    fn sentinel(
        &mut self,
        address: Address,
        access: &watch::Receiver<Access>,
    ) -> &Peer<SentinelQuestion> {
        self.sentinels.entry(address).or_insert_with_key(|address| {
            let mut peer = Peer::start(address, access, &self.inputs);
            let subscription = Subscription {
                sentinel: address.clone(),
                access: access.clone(),
                inputs: self.inputs.clone(),
            };
            peer.tasks.spawn(subscription.run());
            peer
        })
    }

    fn node(&mut self, address: Address, access: &watch::Receiver<Access>) -> &Peer<NodeQuestion> {
        (self.nodes.entry(address))
            .or_insert_with_key(|address| Peer::start(address, access, &self.inputs))
    }
}

impl<Q: Question> Peer<Q> {
    fn start(
        address: &Address,
        access: &watch::Receiver<Access>,
        inputs: &mpsc::Sender<Input>,
    ) -> Self {
        let (questions, received) = mpsc::unbounded_channel();
        let mut tasks = JoinSet::new();
        tasks.spawn(
            PeerConnection::new(address.clone(), access.clone()).serve(received, inputs.clone()),
        );
        Self { questions, tasks }
    }

    fn ask(&self, question: Q) {
        // The task ends only when this peer is dropped.
        drop(self.questions.send(question));
    }
}

fn summarise(route: Option<&str>, incident: &Incident) {
    let alarming =
        incident.kind != Kind::Planned || matches!(incident.verdict, Some(Verdict::AtMost { .. }));
    if alarming {
        warn!(route, "{incident}");
    } else {
        info!(route, "{incident}");
    }
}

/// Returns once the runtime has looked at the sockets, and the peers' tasks have passed on what it
/// found. Any wake-up ends a yield, so it is done in a task that nothing else can wake.
async fn look_at_sockets() -> bool {
    tokio::spawn(yield_now()).await.is_ok()
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::io::Write;
    use std::os::unix::net::UnixStream;
    use std::pin::pin;

    use super::*;

    #[tokio::test]
    async fn a_stray_wake_up_does_not_cut_the_look_at_the_sockets_short() {
        let (mut sentinel, ours) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let ours = tokio::net::UnixStream::from_std(ours).unwrap();
        let listener = tokio::spawn(async move { ours.readable().await });
        look_at_sockets().await;
        sentinel.write_all(b"+switch-master").unwrap();
        let mut look = pin!(look_at_sockets());
        poll_fn(|cx| {
            cx.waker().wake_by_ref();
            look.as_mut().poll(cx)
        })
        .await;
        assert!(listener.is_finished());
    }
}
