//! A planned failover under a thousand clients that write flat out.
//!
//! They are tasks on one thread, because waking a thousand threads would take longer than the proxy.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use testkit::{Deployment, PATIENCE, encode, wait_until};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::{Fault, Outcome, span, start_masterline, strike};
use crate::cores::Cores;
use crate::options::Options;

const CLIENTS: usize = 1000;
/// Shorter than the hold, and longer than any other wait.
const REST: Duration = Duration::from_millis(100);

struct Seen {
    acknowledged: usize,
    errors: usize,
    dropped: bool,
    /// The longest wait for a reply, which is the hold, and when it ended.
    longest: (Duration, Instant),
}

/// With `rest`, a client pauses after its held write. Otherwise its next request delays the one
/// thread in reading the replies of the others.
pub fn run(options: &Options, cores: &Cores, rest: bool) -> Outcome {
    let redis = Deployment::builder().down_after(PATIENCE).start();
    let (address, _proxy) = start_masterline(&redis, options, cores);
    let stop = Arc::new(AtomicBool::new(false));
    let crowd = thread::spawn({
        let stop = stop.clone();
        move || gather(&address, &stop, rest)
    });
    wait_until("the crowd to write", || {
        redis.node(0).run("INCRBY count 0").int() > 10 * CLIENTS as i64
    });
    let (master, switched) = strike(&redis, Fault::Planned);
    stop.store(true, Ordering::Relaxed);
    let seen = crowd.join().expect("the crowd failed");

    let total = |of: fn(&Seen) -> usize| seen.iter().map(of).sum::<usize>() as f64;
    let lost = total(|seen| seen.acknowledged) - master.run("GET count").int() as f64;
    let [first, last] = span(seen.iter().map(|seen| seen.longest.1), switched);
    [
        first,
        last,
        lost.max(0.0),
        total(|seen| seen.errors),
        total(|seen| seen.dropped.into()),
    ]
}

fn gather(address: &str, stop: &Arc<AtomicBool>, rest: bool) -> Vec<Seen> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build();
    runtime.expect("no runtime").block_on(async {
        let mut streams = Vec::new();
        for _ in 0..CLIENTS {
            streams.push(TcpStream::connect(address).await.expect("cannot connect"));
        }
        let clients: JoinSet<_> = streams
            .into_iter()
            .map(|stream| write(stream, stop.clone(), rest))
            .collect();
        clients.join_all().await
    })
}

async fn write(stream: TcpStream, stop: Arc<AtomicBool>, rest: bool) -> Seen {
    let mut seen = Seen {
        acknowledged: 0,
        errors: 0,
        dropped: false,
        longest: (Duration::ZERO, Instant::now()),
    };
    let (mut stream, request, mut reply) = (
        BufReader::new(stream),
        encode(["INCR", "count"]),
        Vec::new(),
    );
    while !seen.dropped && !stop.load(Ordering::Relaxed) {
        let sent = Instant::now();
        reply.clear();
        let answered = stream.write_all(&request).await.is_ok()
            && stream.read_until(b'\n', &mut reply).await.is_ok();
        match reply.first().filter(|_| answered) {
            Some(b':') => seen.acknowledged += 1,
            Some(_) => seen.errors += 1,
            None => seen.dropped = true,
        }
        seen.longest = seen.longest.max((sent.elapsed(), Instant::now()));
        if rest && sent.elapsed() > REST {
            tokio::time::sleep(REST).await;
        }
    }
    seen
}
