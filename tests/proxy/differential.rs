//! Random conversations give the same bytes through the proxy as direct.
//!
//! Several clients talk at once, and each splits its requests at random bytes. A difference is cut
//! down to the fewest requests that still show it. `MASTERLINE_TEST_SEEDS=0..5000` runs other seeds.

mod conversation;

use std::io::{ErrorKind, Read, Write};
use std::ops::Range;
use std::time::Duration;
use std::{env, thread};

use conversation::{Author, Request};
use fastrand::Rng;
use testkit::{Deployment, Endpoint, PATIENCE, Server, server_version};

use crate::proxy_for;

const CLIENTS: u64 = 6;
const USUAL_SEEDS: Range<u64> = 0..25;
/// Shrinking tries many conversations, and some of them may hang.
const SHRINK_TIMEOUT: Duration = Duration::from_secs(1);
const STILL_OPEN: &str = "(still open)";

#[test]
fn one_worker_answers_like_redis() {
    compare(&Deployment::single(), 1);
}

#[test]
fn two_workers_answer_like_redis() {
    compare(&Deployment::single(), 2);
}

#[test]
fn a_password_is_asked_for_like_redis() {
    let single = Deployment::builder().replicas(0).sentinels(1);
    compare(&single.down_after(PATIENCE).password("any").start(), 1);
}

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("MASTERLINE_TEST_SEEDS") else {
        return USUAL_SEEDS;
    };
    let range = text.split_once("..");
    range
        .and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?))
        .expect("MASTERLINE_TEST_SEEDS must be a range, such as 0..5000")
}

fn compare(redis: &Deployment, threads: u64) {
    let server = redis.master();
    let channels = if server_version().at_least(6, 2) {
        "&*"
    } else {
        ""
    };
    let user = format!("ACL SETUSER reader on >secret ~* {channels} +@all -@write");
    assert_eq!(server.run(&user), "OK");
    if server_version().at_least(7, 0) {
        // Redis closes a stranger whose replies overflow its buffer, which it shrinks by the clock.
        assert_eq!(server.run("DEBUG REPLYBUFFER RESIZING 0"), "OK");
    }
    let proxy = proxy_for(redis)
        .args(["--threads", &threads.to_string()])
        .start();
    let digest = |body: &str| server.client().call(["SCRIPT", "LOAD", body]).text();

    for seed in seeds() {
        let mut rng = Rng::with_seed(seed << 8 | threads);
        let conversations: Vec<_> = (0..CLIENTS)
            .map(|client| Author::new(rng.u64(..), format!("c{client}"), digest).write())
            .collect();
        // The reference gets whole requests: Redis 8 can overlook a malformed one that is split.
        let direct = talk_at_once(server, &stranger(server), &conversations);
        let pieces: Vec<_> = (conversations.iter())
            .map(|requests| split(&requests.concat(), &mut rng))
            .collect();
        let proxied = talk_at_once(server, &proxy.endpoint(), &pieces);

        for ((requests, direct), proxied) in conversations.iter().zip(direct).zip(proxied) {
            assert!(
                direct == proxied,
                "seed {seed}: {}\n{}",
                contrast(&direct, &proxied),
                shrink(server, &proxy.endpoint(), requests.clone())
            );
        }
    }
}

/// A direct way in that does not log in.
fn stranger(server: &Server) -> Endpoint {
    Endpoint::tcp(server.address())
}

fn wipe(server: &Server) {
    server.client().pipeline(&["FLUSHALL", "SCRIPT FLUSH"]);
}

fn talk_at_once(server: &Server, endpoint: &Endpoint, clients: &[Vec<Vec<u8>>]) -> Vec<String> {
    wipe(server);
    thread::scope(|scope| {
        let talks: Vec<_> = (clients.iter())
            .map(|pieces| scope.spawn(|| talk(endpoint, pieces, PATIENCE)))
            .collect();
        let transcripts = talks.into_iter().map(|talk| talk.join());
        transcripts
            .collect::<Result<_, _>>()
            .expect("a client failed")
    })
}

/// At most a few hundred pieces, whose usual size differs from one conversation to the next.
fn split(mut bytes: &[u8], rng: &mut Rng) -> Vec<Vec<u8>> {
    let longest = (1 << rng.usize(2..14)).max(bytes.len() / 200);
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        let (piece, rest) = bytes.split_at(rng.usize(1..=longest).min(bytes.len()));
        pieces.push(piece.to_vec());
        bytes = rest;
    }
    pieces
}

/// Everything that comes back until the connection ends, escaped.
fn talk(endpoint: &Endpoint, pieces: &[Vec<u8>], timeout: Duration) -> String {
    let client = endpoint.clone().timeout(timeout).connect();
    let mut socket = client.socket();
    let mut transcript = Vec::new();
    thread::scope(|scope| {
        scope.spawn(move || {
            for piece in pieces {
                // An early close shows in the transcript.
                if socket.write_all(piece).is_err() {
                    break;
                }
                // Lets most pieces arrive on their own.
                thread::sleep(Duration::from_micros(100));
            }
        });
        let end = socket.read_to_end(&mut transcript);
        if end.is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            transcript.extend(STILL_OPEN.bytes());
        }
    });
    without_ids(&transcript.escape_ascii().to_string())
}

/// HELLO's reply holds the connection's id, the one thing that may differ.
fn without_ids(transcript: &str) -> String {
    let parts = transcript.split(r"$2\r\nid\r\n:");
    let parts = parts.map(|part| part.trim_start_matches(|c: char| c.is_ascii_digit()));
    parts.collect::<Vec<_>>().join("(id)")
}

fn contrast(direct: &str, proxied: &str) -> String {
    let same = direct
        .bytes()
        .zip(proxied.bytes())
        .take_while(|(a, b)| a == b)
        .count();
    let around = |text: &str| text[same.saturating_sub(100)..text.len().min(same + 200)].to_owned();
    format!(
        "the replies differ\n  direct: {}\n  proxy:  {}",
        around(direct),
        around(proxied)
    )
}

/// Describes the shortest part of a conversation that differs when it is sent alone.
fn shrink(server: &Server, proxy: &Endpoint, mut requests: Vec<Request>) -> String {
    let differs = |requests: &[Request]| {
        // In one piece, and then a request at a time.
        [&[requests.concat()], requests]
            .into_iter()
            .find_map(|pieces| {
                let [direct, proxied] = [&stranger(server), proxy].map(|endpoint| {
                    wipe(server);
                    talk(endpoint, pieces, SHRINK_TIMEOUT)
                });
                (direct != proxied && !direct.ends_with(STILL_OPEN))
                    .then(|| contrast(&direct, &proxied))
            })
    };
    let Some(mut difference) = differs(&requests) else {
        return "the conversation does not differ on its own".into();
    };
    for length in [32, 8, 3, 2, 1, 1] {
        let mut start = 0;
        // The last request stays, since it ends the connection.
        while start + length < requests.len() {
            let shorter = [&requests[..start], &requests[start + length..]].concat();
            match differs(&shorter) {
                Some(found) => (requests, difference) = (shorter, found),
                None => start += length,
            }
        }
    }
    let shown = requests
        .iter()
        .map(|request| format!("  {}\n", request[..request.len().min(200)].escape_ascii()));
    format!("after only\n{}{difference}", shown.collect::<String>())
}
