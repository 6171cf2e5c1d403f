//! Clients that use Redis's stateful features for the whole soak, and check every answer.
//!
//! A crash may cost a round with `INDOUBT` or `NOMASTER`. Any other error, a wrong answer or a
//! closed connection panics.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use testkit::{Client, Endpoint, Value, wait_until};

const PACE: Duration = Duration::from_millis(50);

/// One round, with its number. `None` means that a crash cost it.
type Round = Box<dyn FnMut(usize) -> Option<()> + Send>;

pub struct Residents {
    stop: Arc<AtomicBool>,
    all: Vec<Resident>,
}

struct Resident {
    name: &'static str,
    completed: Arc<AtomicUsize>,
    /// Yields the number of rounds begun.
    thread: JoinHandle<usize>,
}

impl Residents {
    pub fn start(endpoint: &Endpoint) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let rounds = [
            ("transactions", transactions(endpoint.connect())),
            ("scripts", scripts(endpoint.connect())),
            ("queue", queue(endpoint.connect(), endpoint.connect())),
            ("pub/sub", pubsub(endpoint.connect(), endpoint.connect())),
            ("named, RESP3, database 1", named(endpoint.connect())),
            ("a connection per round", churn(endpoint.clone())),
        ];
        let all = rounds.map(|(name, mut round)| {
            let completed = Arc::new(AtomicUsize::new(0));
            let (stop, count) = (stop.clone(), completed.clone());
            let thread = thread::spawn(move || {
                let numbers = (0..).take_while(|_| !stop.load(Relaxed));
                numbers.fold(0, |begun, number| {
                    count.fetch_add(round(number).is_some().into(), Relaxed);
                    thread::sleep(PACE);
                    begun + 1
                })
            });
            Resident {
                name,
                completed,
                thread,
            }
        });
        Self {
            stop,
            all: all.into(),
        }
    }

    pub fn wait_flowing(&self) {
        for resident in &self.all {
            let before = resident.completed.load(Relaxed);
            wait_until(resident.name, || {
                assert!(!resident.thread.is_finished(), "{} failed", resident.name);
                resident.completed.load(Relaxed) > before
            });
        }
    }

    /// Says how many rounds each completed.
    pub fn finish(self) -> String {
        self.stop.store(true, Relaxed);
        let summary = |resident: Resident| {
            let begun = resident.thread.join().expect("a resident failed");
            format!(
                "- {}: {} of {begun} rounds\n",
                resident.name,
                resident.completed.load(Relaxed)
            )
        };
        self.all.into_iter().map(summary).collect()
    }
}

fn transactions(mut client: Client) -> Round {
    Box::new(move |_| {
        let replies = client.pipeline(&["MULTI", "INCR left", "INCR right", "EXEC"]);
        let counters = unless_crashed(replies.into_iter().last()?)?;
        assert_eq!(
            counters.items()[0],
            counters.items()[1],
            "half a transaction ran"
        );
        Some(())
    })
}

fn scripts(mut client: Client) -> Round {
    let sha = client
        .call([
            "SCRIPT",
            "LOAD",
            "redis.call('SET', KEYS[1], ARGV[1]) return ARGV[1]",
        ])
        .text();
    Box::new(move |number| {
        assert_eq!(
            unless_crashed(client.run(&format!("EVALSHA {sha} 1 scripted {number}")))?,
            number.to_string()
        );
        Some(())
    })
}

fn queue(mut consumer: Client, mut producer: Client) -> Round {
    Box::new(move |number| {
        consumer.send_all(&[format!("BLPOP jobs:{number} 10")]);
        let pushed = unless_crashed(producer.run(&format!("RPUSH jobs:{number} {number}")));
        let job = consumer.read();
        assert_eq!(
            job.error_code(),
            None,
            "a blocking pop has no new kind of error"
        );
        (job != Value::Null)
            .then(|| assert_eq!(job.items()[1], number.to_string()))
            .and(pushed)
            .map(drop)
    })
}

fn pubsub(mut subscriber: Client, mut publisher: Client) -> Round {
    subscriber.run("SUBSCRIBE news");
    let mut latest = -1;
    Box::new(move |number| {
        unless_crashed(publisher.run(&format!("PUBLISH news {number}")))?;
        while latest < number as i64 {
            (!subscriber.is_silent_for(Duration::from_secs(5))).then_some(())?;
            let message = subscriber.read().items()[2].int();
            assert!(message > latest, "a message was repeated or reordered");
            latest = message;
        }
        Some(())
    })
}

fn named(mut client: Client) -> Round {
    client.pipeline(&[
        "HELLO 3 SETNAME resident",
        "SELECT 1",
        "HSET home database 1",
        "WAIT 2 0",
    ]);
    Box::new(move |_| {
        assert_eq!(unless_crashed(client.run("CLIENT GETNAME"))?, "resident");
        assert!(matches!(client.run("HGETALL home"), Value::Map(fields) if fields.len() == 2));
        Some(())
    })
}

fn churn(endpoint: Endpoint) -> Round {
    Box::new(move |number| {
        let mut client = endpoint.connect();
        let value = vec![number as u8; 1 << (number % 17)];
        unless_crashed(client.call([b"GETSET".as_slice(), b"churn", &value]))?;
        // A crash in between may lose the write.
        (client.run("GET churn") == Value::Bulk(value)).then_some(())
    })
}

#[track_caller]
fn unless_crashed(reply: Value) -> Option<Value> {
    match reply.error_code() {
        None => Some(reply),
        Some("INDOUBT" | "NOMASTER") => None,
        Some(_) => panic!("unexpected error: {reply:?}"),
    }
}
