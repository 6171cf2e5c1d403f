//! A publisher of numbered messages, and subscribers who should each hear all of them.
//!
//! The subscribers read only afterwards, so that thousands of them take no CPU from the failover.

use std::io;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use testkit::{Client, Endpoint, PATIENCE};

/// A prime, which spreads neighbouring messages over all the channels.
const STRIDE: usize = 7919;
const CHANNELS_PER_REQUEST: usize = 1000;
const END: &str = "end";

/// Every subscriber has every channel.
#[derive(Clone, Copy)]
pub struct Audience {
    subscribers: usize,
    channels: usize,
    /// Between one message's reply and the next message.
    rest: Duration,
}

pub struct Broadcast {
    subscribers: Vec<Client>,
    publisher: JoinHandle<Publisher>,
    /// The publisher stops when this is dropped.
    running: Sender<()>,
}

#[derive(Clone, Copy)]
pub struct Heard {
    pub longest_publish: Duration,
    /// Messages that were answered with an error.
    pub errors: usize,
    /// Subscribers that stayed connected, and did not hear exactly the acknowledged messages.
    pub gaps: usize,
    pub closed: usize,
}

struct Publisher {
    client: Client,
    acknowledged: Vec<String>,
    failed: Vec<String>,
    longest: Duration,
}

impl Audience {
    pub fn new(subscribers: usize, channels: usize, rest: Duration) -> Self {
        Self {
            subscribers,
            channels,
            rest,
        }
    }

    pub fn start(self, subscribing: &Endpoint, publishing: &Endpoint) -> Broadcast {
        let subscribers = (0..self.subscribers).map(|_| self.subscribe(subscribing));
        let subscribers = subscribers.collect();
        let mut publisher = Publisher {
            client: publishing.connect(),
            acknowledged: Vec::new(),
            failed: Vec::new(),
            longest: Duration::ZERO,
        };
        let (running, stop) = channel();
        let publisher = thread::spawn(move || {
            let mut number = 0;
            while stop.recv_timeout(self.rest) == Err(RecvTimeoutError::Timeout) {
                publisher.publish(&name(number * STRIDE % self.channels), number.to_string());
                number += 1;
            }
            publisher
        });
        Broadcast {
            subscribers,
            publisher,
            running,
        }
    }

    fn subscribe(self, endpoint: &Endpoint) -> Client {
        let mut client = endpoint.connect();
        let names: Vec<_> = (0..self.channels).map(name).collect();
        for names in names.chunks(CHANNELS_PER_REQUEST) {
            client.send(
                ["SUBSCRIBE"]
                    .into_iter()
                    .chain(names.iter().map(String::as_str)),
            );
            for reply in client.read_many(names.len()) {
                assert_eq!(reply.items()[0], "subscribe");
            }
        }
        client
    }
}

impl Broadcast {
    pub fn finish(self) -> Heard {
        drop(self.running);
        let mut publisher = self.publisher.join().expect("the publisher failed");
        let mut heard = Heard {
            longest_publish: publisher.longest,
            errors: publisher.failed.len(),
            gaps: 0,
            closed: 0,
        };
        for mut subscriber in self.subscribers {
            match publisher.heard_by(&mut subscriber) {
                Ok(messages) if messages == publisher.acknowledged => {}
                Ok(_) if ping(&mut subscriber).is_ok() => heard.gaps += 1,
                _ => heard.closed += 1,
            }
        }
        heard
    }
}

impl Publisher {
    fn publish(&mut self, channel: &str, message: String) {
        let sent = Instant::now();
        let reply = self.client.call(["PUBLISH", channel, &message]);
        self.longest = self.longest.max(sent.elapsed());
        match reply.error_code() {
            None => self.acknowledged.push(message),
            Some(_) => self.failed.push(message),
        }
    }

    /// Leaves out the messages that failed, which may or may not have gone out.
    fn heard_by(&mut self, subscriber: &mut Client) -> io::Result<Vec<String>> {
        let (start, mut messages) = (Instant::now(), Vec::new());
        loop {
            // A subscriber that is still on its way to the new master misses the first marker.
            while subscriber.is_silent_for(Duration::from_millis(200)) {
                assert!(start.elapsed() < PATIENCE, "a subscriber hears nothing");
                self.client.call(["PUBLISH", &name(0), END]);
            }
            match subscriber.try_read()?.items()[2].text() {
                message if message == END => return Ok(messages),
                message if self.failed.contains(&message) => {}
                message => messages.push(message),
            }
        }
    }
}

/// A subscriber that is being closed for a gap may still hear a marker first.
fn ping(subscriber: &mut Client) -> io::Result<()> {
    let mut reply = subscriber.try_call(["PING"])?;
    while reply.items()[0] != "pong" {
        reply = subscriber.try_read()?;
    }
    Ok(())
}

fn name(channel: usize) -> String {
    format!("news:{channel}")
}
