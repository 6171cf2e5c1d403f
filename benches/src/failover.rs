//! The time from the first `+switch-master` until writes flow, and the writes that were lost.

mod crowd;

use std::any::Any;
use std::sync::mpsc::{Receiver, channel};
use std::thread;
use std::time::{Duration, Instant};

use testkit::{Deployment, Endpoint, Load, PATIENCE, Port, Report, Server, wait_until};

use crate::contender::{MASTERLINE, masterline};
use crate::cores::Cores;
use crate::options::Options;
use crate::peers;
use crate::table::{self, figure, median};

/// A proxy may hear the event, and answer, before this process gets to read it.
const HEAD_START: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, PartialEq)]
enum Fault {
    Planned,
    Crash,
}

/// Milliseconds until the first client's writes flow and until the last one's, writes lost, error
/// replies, and connections dropped.
type Outcome = [f64; 5];

pub fn run(options: &Options, cores: &Cores) {
    let columns = [
        "Load",
        "Through",
        "First write, ms",
        "Every client, ms",
        "Lost",
        "Errors",
        "Dropped",
    ];
    table::begin("From the first +switch-master", 2, &columns);
    let measure = |load: &str, proxy: &str, round: &dyn Fn() -> Outcome| {
        if options.wants_load(load) && options.wants_proxy(proxy) {
            let rounds: Vec<_> = (0..options.rounds()).map(|_| round()).collect();
            let medians =
                (0..5).map(|column| figure(median(rounds.iter().map(|round| round[column]))));
            table::row(
                &[load.into(), proxy.into()]
                    .into_iter()
                    .chain(medians)
                    .collect::<Vec<_>>(),
            );
        }
    };
    for (load, fault) in [
        ("SENTINEL FAILOVER, 8 writers", Fault::Planned),
        ("kill -9, 8 writers", Fault::Crash),
    ] {
        measure(load, MASTERLINE, &|| {
            writers(fault, |redis| start_masterline(redis, options, cores))
        });
        measure(load, "HAProxy", &|| {
            writers(fault, |redis| {
                let port = Port::reserve();
                (
                    port.address(),
                    Box::new((peers::checking_haproxy(redis, &port, cores), port)),
                )
            })
        });
    }
    for (load, rest) in [
        ("SENTINEL FAILOVER, 1,000 busy clients", false),
        ("The same busy clients, resting after the hold", true),
    ] {
        measure(load, MASTERLINE, &|| crowd::run(options, cores, rest));
    }
}

/// A proxy's address, and what keeps it running.
type Front = (String, Box<dyn Any>);

fn start_masterline(redis: &Deployment, options: &Options, cores: &Cores) -> Front {
    let proxy = masterline(options, redis).place(cores.place(1)).start();
    redis.wait_followed(1);
    (proxy.address(), Box::new(proxy))
}

fn writers(fault: Fault, start: impl Fn(&Deployment) -> Front) -> Outcome {
    let redis = Deployment::start();
    let (address, _proxy) = start(&redis);
    let load = Load::builder(Endpoint::tcp(address))
        .readers(0)
        .pace(Duration::from_millis(1))
        .start();
    let (master, switched) = strike(&redis, fault);

    // A proxy that stays with the old master goes on acknowledging, so ask the new one.
    let length = || master.run(&format!("LLEN {}", load.key())).int();
    let before = length();
    wait_until("writes to reach the new master", || length() > before);
    load.wait_flowing();
    thread::sleep(Duration::from_millis(100));
    let report = load.finish(&mut master.client());

    let resumed = report
        .acks
        .iter()
        .filter_map(|acks| first_kept(acks, &report, switched));
    let [first, last] = span(resumed, switched);
    [
        first,
        last,
        report.lost as f64,
        report.errors() as f64,
        report.dropped as f64,
    ]
}

/// When one writer was first told of a write, after the switch, that the new master holds.
fn first_kept(acks: &[(Instant, Instant)], report: &Report, switched: Instant) -> Option<Instant> {
    let mut answers = acks.iter().map(|(_, answered)| *answered);
    answers.find(|answered| {
        *answered + HEAD_START > switched && report.lost_at.binary_search(answered).is_err()
    })
}

/// Milliseconds from `switched` to the earliest and to the latest of `times`.
fn span(times: impl Iterator<Item = Instant> + Clone, switched: Instant) -> [f64; 2] {
    [times.clone().min(), times.max()]
        .map(|time| time.map_or(f64::NAN, |time| (time - switched).as_secs_f64() * 1e3))
}

/// Causes a failover. Returns the new master, and when the first sentinel announced it.
fn strike(redis: &Deployment, fault: Fault) -> (&Server, Instant) {
    let announcements = listen(redis);
    let old = redis.node(0);
    match fault {
        Fault::Planned => assert_eq!(redis.begin_failover(1), old),
        Fault::Crash => old.kill(),
    }
    let switched = announcements
        .recv_timeout(PATIENCE)
        .expect("no +switch-master");
    // Polling the sentinels now would take the core from the clients that are being timed.
    thread::sleep(Duration::from_millis(300));
    (redis.wait_switch(old), switched)
}

fn listen(redis: &Deployment) -> Receiver<Instant> {
    let (sender, receiver) = channel();
    for sentinel in redis.sentinels() {
        let (mut subscriber, sender) = (sentinel.client(), sender.clone());
        subscriber.run("SUBSCRIBE +switch-master");
        thread::spawn(move || {
            subscriber
                .try_read()
                .is_ok_and(|_| sender.send(Instant::now()).is_ok())
        });
    }
    receiver
}
