//! Watches a node with MONITOR, to tell which upstream connection carries a client's requests.

use std::time::Instant;

use crate::{Client, PATIENCE, Server};

pub struct Monitor {
    stream: Client,
}

impl Monitor {
    #[track_caller]
    pub fn start(node: &Server) -> Self {
        let mut stream = node.client();
        assert_eq!(stream.run("MONITOR"), "OK");
        Self { stream }
    }

    /// The address that the node sees a read from `client` come from.
    #[track_caller]
    pub fn link_of(&mut self, client: &mut Client) -> String {
        let key = format!("probe:{}", fastrand::u64(..));
        assert_eq!(client.call(["EXISTS", &key]), 0);
        self.sender_of(&key)
    }

    /// The address that the next command with `text` in its line comes from.
    #[track_caller]
    pub fn sender_of(&mut self, text: &str) -> String {
        let deadline = Instant::now() + PATIENCE;
        loop {
            assert!(Instant::now() < deadline, "MONITOR never showed {text:?}");
            // A line reads: time [database address] "command" "argument"…
            let line = self.stream.read().text();
            if line.to_lowercase().contains(&text.to_lowercase()) {
                let address = line.split(' ').nth(2).expect("a line without an address");
                return address.trim_end_matches(']').into();
            }
        }
    }
}
