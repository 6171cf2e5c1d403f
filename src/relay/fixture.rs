//! The parts that a unit test of one part needs around it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BufMut;
use slotmap::{Key, SlotMap};

use super::client::{Client, Clients};
use super::context::Context;
use super::feature::{Admission, ClientIds, Cursors};
use super::key::{ClientKey, LinkKey};
use super::plan::{Job, Planner};
use super::pool::{Flags, Mode, Phase, Pool};
use super::routing;
use super::shared::Shared;
use super::upstream::{Limit, Upstream};
use crate::descriptors::Descriptors;
use crate::policy::Policy;
use crate::resp::request::Request;
use crate::resp::write::words;
use crate::topology::Topology;

pub(super) struct Bench {
    pub cx: Context,
    pub policy: Policy,
    pub shared: Arc<Shared>,
    pub clients: Clients,
    pub pool: Pool,
    pub upstream: Upstream,
    pub ids: ClientIds,
    pub cursors: Cursors,
}

impl Bench {
    pub fn new() -> Self {
        Self::with_descriptors(1000)
    }

    pub fn with_descriptors(limit: usize) -> Self {
        let (now, descriptors) = (Instant::now(), Descriptors::new(limit));
        let shared = Arc::new(Shared::new(1, 1, Arc::clone(&descriptors), Arc::default()));
        Self {
            cx: Context::new(1, now),
            policy: Policy::default(),
            clients: Clients::with_key(),
            pool: Pool::new(descriptors),
            upstream: Upstream::new(Arc::new(topology()), false, now),
            ids: ClientIds::new(Arc::clone(&shared)),
            cursors: Cursors::new(Arc::clone(&shared), false, 1),
            shared,
        }
    }

    /// A client that Redis has let in, and that has sent these requests.
    pub fn client(&mut self, lines: &[&str]) -> ClientKey {
        let (profile, standing) = (self.pool.add_client(), Admission::default().enrol(true));
        let key = self
            .clients
            .insert_with_key(|key| Client::new(key, profile, standing, None));
        Admission::admit(
            &mut self.clients[key],
            &self.policy,
            &mut self.pool,
            &mut self.cx,
        );
        for line in lines {
            self.clients[key]
                .input(&mut self.cx)
                .put_slice(&words(line));
        }
        key
    }

    pub fn client_with_exclusive(&mut self, line: &str) -> ClientKey {
        let key = self.client(&[line]);
        let job = self.plan(key);
        self.clients[key].begin_exclusive(&job, &mut self.cx);
        key
    }

    pub fn plan(&self, key: ClientKey) -> Job {
        let client = &self.clients[key];
        let length = Request::each(client.inbox()).next().unwrap().0.len();
        Planner::default().plan(client, length, &self.pool, &self.policy, &self.cursors)
    }

    /// Gives a client a link that is ready.
    pub fn own_link(&mut self, key: ClientKey) -> LinkKey {
        let client = &mut self.clients[key];
        let link = self
            .pool
            .assign(
                client,
                client.profile(),
                false,
                &self.upstream,
                &mut self.cx,
            )
            .unwrap();
        self.pool.set_phase(link, Phase::Ready, &mut self.cx);
        link
    }

    /// Puts a client's first job, and the run behind it, on a link of its own.
    pub fn send(&mut self, key: ClientKey) -> LinkKey {
        let (own, job) = (self.own_link(key), self.plan(key));
        let (client, link, mut sent) = (&mut self.clients[key], &mut self.pool[own], job.sent(key));
        if job.mode == Mode::Exclusive {
            client.begin_exclusive(&job, &mut self.cx);
            sent.flags.set(Flags::BLOCKS, client.blocking().is_some());
            link.send_exclusive(client, sent, None, &mut self.cx);
        } else {
            let reach = routing::reach(client, &job, link, Limit::None, usize::MAX).unwrap();
            link.send_run(client, sent, job.length, reach, &mut self.cx);
        }
        own
    }
}

pub(super) fn topology() -> Topology {
    Topology::serving("node:1".parse().unwrap(), 1, Duration::from_secs(10))
}

pub(super) fn client_keys<const N: usize>() -> [ClientKey; N] {
    keys()
}

pub(super) fn link_keys<const N: usize>() -> [LinkKey; N] {
    keys()
}

fn keys<K: Key, const N: usize>() -> [K; N] {
    let mut owners = SlotMap::with_key();
    [(); N].map(|()| owners.insert(()))
}
