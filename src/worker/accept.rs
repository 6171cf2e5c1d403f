//! Accepts a listener's clients, and deals them out to the workers in turn.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use super::{Message, Peers};
use crate::descriptors::{Descriptors, Purpose};
use crate::net::{Accepted, Incoming};
use crate::pump::Arrival;

pub(super) struct AcceptState {
    incoming: Incoming,
    descriptors: Arc<Descriptors>,
    waker: Waker,
    next_worker: usize,
}

impl AcceptState {
    pub fn new(incoming: Incoming, descriptors: Arc<Descriptors>, waker: Waker) -> Self {
        Self {
            incoming,
            descriptors,
            waker,
            next_worker: 0,
        }
    }

    /// Accepts one client. `None` if it went to another worker.
    pub fn poll_accept(&mut self, peers: &Peers) -> Poll<io::Result<Option<(Accepted, Arrival)>>> {
        let accepted = ready!(
            self.incoming
                .poll_accept(&mut Context::from_waker(&self.waker))
        )?;
        let arrival = arrival(&accepted, &self.descriptors);
        let worker = self.next_worker;
        self.next_worker = (worker + 1) % peers.len();
        // A client without a descriptor is refused here and now, so that a queue of them takes none.
        if worker == 0 || arrival.descriptor.is_none() {
            return Poll::Ready(Ok(Some((accepted, arrival))));
        }
        // A worker that has finished drops the client.
        drop(peers[worker].send(Message::Client(accepted, arrival)));
        Poll::Ready(Ok(None))
    }

    /// Stops listening, and returns the clients that were still in the backlog.
    pub fn close(self) -> impl Iterator<Item = (Accepted, Arrival)> {
        self.incoming.close().into_iter().map(move |accepted| {
            let arrival = arrival(&accepted, &self.descriptors);
            (accepted, arrival)
        })
    }
}

fn arrival(accepted: &Accepted, descriptors: &Arc<Descriptors>) -> Arrival {
    Arrival {
        local: accepted.is_local(),
        descriptor: descriptors.take(Purpose::Client),
    }
}
