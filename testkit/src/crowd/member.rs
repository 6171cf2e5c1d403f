//! One client of a crowd, with the scripts and channels that it expects to keep.

use std::io::ErrorKind;

use super::Crowd;
use crate::{Client, Endpoint};

/// The list that members block on.
pub(super) const QUEUE: &str = "crowd:jobs";

pub(super) struct Member {
    client: Client,
    /// Each script's SHA-1, and the number that it returns.
    scripts: Vec<(String, i64)>,
    channels: Vec<String>,
}

/// An ACL user's name, which is also its password.
pub(super) fn user(index: usize) -> String {
    format!("user{index}")
}

impl Member {
    pub fn join(crowd: Crowd, size: usize, index: usize, mut endpoint: Endpoint) -> Self {
        if crowd.has_users() {
            endpoint = endpoint.user(&user(index), &user(index));
        }
        let mut member = Self {
            client: endpoint.connect(),
            scripts: Vec::new(),
            channels: Vec::new(),
        };
        match crowd {
            Crowd::Clients | Crowd::BlockedClients => assert_eq!(member.client.run("PING"), "PONG"),
            Crowd::UsersWithOneScript => member.load([0]),
            Crowd::UsersWithOwnScripts => member.load([index]),
            Crowd::Scripts => member.load((index..size).step_by(crowd.clients(size))),
            Crowd::Subscribers => member.subscribe([index]),
            Crowd::Subscriptions => member.subscribe(0..size),
        }
        member
    }

    pub fn channels(&self) -> usize {
        self.channels.len()
    }

    pub fn block(&mut self) {
        self.client.send(["BLPOP", QUEUE, "0"]);
    }

    pub fn assert_unanswered(&mut self) {
        let set_nonblocking = |client: &Client, on| {
            (client.socket().set_nonblocking(on)).expect("cannot configure a socket");
        };
        set_nonblocking(&self.client, true);
        match self.client.try_read() {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            outcome => panic!("a blocked pop got {outcome:?}"),
        }
        set_nonblocking(&self.client, false);
    }

    pub fn read_job(&mut self) {
        assert_eq!(self.client.read().texts(), [QUEUE, "job"]);
    }

    /// Runs a script if it has one.
    pub fn send_write(&mut self) {
        match self.scripts.first() {
            Some((sha, _)) => self.client.send(["EVALSHA", sha, "0"]),
            None => self.client.send(["INCR", "crowd:count"]),
        }
    }

    /// A proxy that is starved of CPU may put a write in doubt even in a planned failover.
    pub fn read_write(&mut self) {
        let reply = self.client.read();
        assert!(
            matches!(reply.error_code(), None | Some("INDOUBT")),
            "a write during the failover got {reply:?}"
        );
    }

    /// Every script runs, and every channel delivers what is published on `master`.
    pub fn assert_intact(&mut self, master: &mut Client) {
        for (sha, number) in &self.scripts {
            assert_eq!(self.client.call(["EVALSHA", sha, "0"]), *number);
        }
        for channel in &self.channels {
            assert_eq!(master.call(["PUBLISH", channel, "news"]), 1);
            assert_eq!(self.client.read().texts(), ["message", channel, "news"]);
        }
        assert_eq!(self.client.run("ECHO intact"), "intact");
    }

    fn load(&mut self, numbers: impl IntoIterator<Item = usize>) {
        for number in numbers {
            let sha = self
                .client
                .call(["SCRIPT", "LOAD", &format!("return {number}")]);
            self.scripts.push((sha.text(), number as i64));
        }
    }

    fn subscribe(&mut self, numbers: impl IntoIterator<Item = usize>) {
        assert_eq!(*self.client.run("HELLO 3").field("proto"), 3);
        for number in numbers {
            let channel = format!("channel:{number}");
            assert_eq!(
                self.client.call(["SUBSCRIBE", &channel]).items()[1],
                channel
            );
            self.channels.push(channel);
        }
    }
}
