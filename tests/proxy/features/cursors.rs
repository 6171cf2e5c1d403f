//! An iteration that spans a failover may repeat elements, but ends and skips none.
//!
//! A cursor is a position in one node's hash table, and every node has its own hash seed.

use std::collections::BTreeSet;

use testkit::Client;

use super::stage::{Failover, PROTOCOLS, Stage};
use crate::proxy_for;

in_both_failovers!(an_iteration_skips_nothing);

const ELEMENTS: usize = 600;
const COMMANDS: [&str; 4] = ["SCAN", "HSCAN hash", "SSCAN set", "ZSCAN zset"];

struct Iteration {
    command: &'static str,
    /// The replies come inside EXEC's.
    queued: bool,
    cursor: String,
    seen: BTreeSet<String>,
}

impl Iteration {
    fn new(command: &'static str, queued: bool) -> Self {
        Self {
            command,
            queued,
            cursor: "0".into(),
            seen: BTreeSet::new(),
        }
    }

    /// Returns whether there is more.
    fn step(&mut self, client: &mut Client) -> bool {
        let request = format!("{} {} MATCH e:* COUNT 20", self.command, self.cursor);
        let reply = if self.queued {
            client.pipeline(&["MULTI", &request, "EXEC"])[2].items()[0].clone()
        } else {
            client.run(&request)
        };
        self.cursor = reply.items()[0].text();
        let found = reply.items()[1].texts().into_iter();
        self.seen
            .extend(found.filter(|text| text.starts_with("e:")));
        self.cursor != "0"
    }
}

fn fill(stage: &Stage) {
    // Long members keep Redis from using an encoding that it returns in one piece.
    let padding = "x".repeat(70);
    let commands = (0..ELEMENTS).flat_map(|number| {
        ["SET @ 1", "HSET hash @ 1", "SADD set @", "ZADD zset 1 @"]
            .map(|command| command.replace('@', &format!("e:{number}:{padding}")))
    });
    stage.client(2).pipeline(&commands.collect::<Vec<_>>());
}

/// Takes turns, as with a pool: each step is on another connection than the last.
fn finish(mut iterations: Vec<Iteration>, pool: &mut [Client]) {
    for round in 0..ELEMENTS {
        let client = &mut pool[round % pool.len()];
        iterations.retain_mut(|iteration| {
            let more = iteration.step(client);
            let (command, queued) = (iteration.command, iteration.queued);
            let seen = iteration.seen.len();
            assert!(
                more || seen == ELEMENTS,
                "{command} saw {seen} (in MULTI: {queued})"
            );
            more
        });
    }
    assert!(
        iterations.is_empty(),
        "{} iterations never ended",
        iterations.len()
    );
}

fn an_iteration_skips_nothing(how: Failover) {
    let stage = Stage::threaded();
    fill(&stage);
    let mut pool = [2, 2, 3, 3].map(|protocol| stage.client(protocol));
    let mut iterations = Vec::new();
    for command in COMMANDS {
        for steps in 1..16 {
            let mut iteration = Iteration::new(command, steps == 15);
            for step in 0..steps {
                assert!(iteration.step(&mut pool[step % 4]));
            }
            iterations.push(iteration);
        }
    }

    stage.fail_over(how);

    // These meet the very numbers that the others still hold from the former master.
    iterations.splice(..0, COMMANDS.map(|command| Iteration::new(command, false)));
    finish(iterations, &mut pool);
}

#[test]
fn an_iteration_may_alternate_between_proxies() {
    let stage = Stage::start();
    fill(&stage);
    assert!(Iteration::new("SCAN", false).step(&mut stage.client(2)));
    stage.fail_over(Failover::Planned);
    let newcomer = proxy_for(&stage.redis).start();

    for mut pool in [
        [stage.client(2), newcomer.client()],
        [newcomer.client(), stage.client(2)],
    ] {
        finish(
            COMMANDS
                .map(|command| Iteration::new(command, false))
                .into(),
            &mut pool,
        );
    }
}

#[test]
fn a_cursor_that_was_held_for_the_next_master_starts_again() {
    let stage = Stage::start();
    fill(&stage);
    let mut clients = PROTOCOLS.map(|protocol| stage.client(protocol));
    let mut iteration = Iteration::new("SCAN", false);
    assert!(iteration.step(&mut clients[0]));

    let old = stage.begin_outage();
    for client in &mut clients {
        client.send(["SCAN", &iteration.cursor, "MATCH", "e:*", "COUNT", "100000"]);
    }
    stage.end_outage(old);

    for client in &mut clients {
        let reply = client.read();
        assert_eq!(reply.items()[0], "0");
        assert_eq!(reply.items()[1].items().len(), ELEMENTS);
    }
}
