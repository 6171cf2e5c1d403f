//! One client of the load, and its record of what it was told.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use super::Shared;
use crate::{Client, Value, encode};

/// Each client reads this many fields of its own in turn.
const FIELDS: u64 = 61;
const RECONNECT_DELAY: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Tally {
    pub acks: Vec<Ack>,
    /// Ids that were answered with an error, and its code.
    pub failed_writes: Vec<(String, String)>,
    pub reads: usize,
    pub empty_reads: usize,
    pub read_errors: Vec<String>,
    pub crossed: usize,
    pub dropped: usize,
    pub longest_read: Duration,
}

pub(super) struct Ack {
    pub id: String,
    /// The list's length after the push, as the reply gave it.
    pub length: i64,
    pub sent: Instant,
    pub answered: Instant,
}

enum Request {
    Write { id: String },
    Read { field: String },
}

pub(super) struct Worker {
    index: usize,
    shared: Arc<Shared>,
    client: Option<Client>,
    list: String,
    hash: String,
    sequence: u64,
    tally: Tally,
}

impl Worker {
    /// Connects, and stores the fields that this client will read.
    pub fn connect(index: usize, shared: Arc<Shared>) -> Self {
        let mut client = shared.settings.endpoint.connect();
        let hash = format!("{}:fields", shared.prefix);
        let pairs = (0..FIELDS).flat_map(|n| [format!("{index}:{n}"), format!("{index}:{n}")]);
        let stored = client.call(["HSET".into(), hash.clone()].into_iter().chain(pairs));
        assert_eq!(stored, FIELDS.cast_signed(), "cannot prepare the load");
        let list = shared.list();
        Self {
            index,
            shared,
            client: Some(client),
            list,
            hash,
            sequence: 0,
            tally: Tally::default(),
        }
    }

    pub fn run(mut self) -> Tally {
        while !self.shared.stop.load(Ordering::Relaxed) {
            let Some(mut client) = self.client.take() else {
                sleep(RECONNECT_DELAY);
                self.client = self.shared.settings.endpoint.try_connect().ok();
                continue;
            };
            match self.round(&mut client) {
                Ok(()) => self.client = Some(client),
                Err(_) => self.tally.dropped += 1,
            }
            sleep(self.shared.settings.pace.mul_f64(0.5 + fastrand::f64()));
        }
        self.tally
    }

    fn round(&mut self, client: &mut Client) -> io::Result<()> {
        let requests = self.next_requests();
        let encoded = requests.iter().map(|request| match request {
            Request::Write { id } => encode(["RPUSH", &self.list, id]),
            Request::Read { field } => encode(["HGET", &self.hash, field]),
        });
        let bytes = encoded.collect::<Vec<_>>().concat();
        let sent = Instant::now();
        client.try_send_raw(&bytes)?;
        let mut clean = true;
        for request in requests {
            let reply = client.try_read()?;
            clean &= reply.error_code().is_none();
            self.record(request, &reply, sent);
        }
        self.shared.rounds[self.index].fetch_add(clean.into(), Ordering::Relaxed);
        Ok(())
    }

    fn next_requests(&mut self) -> Vec<Request> {
        let settings = &self.shared.settings;
        let writer = self.index < settings.writers;
        let mut requests = Vec::new();
        for _ in 0..settings.pipeline {
            self.sequence += 1;
            if writer {
                requests.push(Request::Write {
                    id: format!("{}:{}", self.index, self.sequence),
                });
            }
            if !writer || settings.mixed {
                requests.push(Request::Read {
                    field: format!("{}:{}", self.index, self.sequence % FIELDS),
                });
            }
        }
        requests
    }

    fn record(&mut self, request: Request, reply: &Value, sent: Instant) {
        let tally = &mut self.tally;
        match (request, reply, reply.error_code()) {
            (Request::Write { id }, _, Some(code)) => tally.failed_writes.push((id, code.into())),
            (Request::Write { id }, &Value::Int(length), _) => {
                tally.acks.push(Ack {
                    id,
                    length,
                    sent,
                    answered: Instant::now(),
                });
                self.shared.acknowledged.fetch_add(1, Ordering::Relaxed);
            }
            (Request::Read { .. }, _, Some(code)) => tally.read_errors.push(code.into()),
            (Request::Read { .. }, Value::Null, _) => tally.empty_reads += 1,
            (Request::Read { field }, _, _) if *reply == field => {
                tally.reads += 1;
                tally.longest_read = tally.longest_read.max(sent.elapsed());
            }
            _ => tally.crossed += 1,
        }
    }
}
