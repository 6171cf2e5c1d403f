//! Takes plain clients through a switchover, a `SENTINEL FAILOVER` and a crash, and prints what
//! they saw.
//!
//! `scripts/demo` builds this beside the `masterline` binary. The kit cleans up, on Ctrl-C too.

use std::process::ExitCode;
use std::time::Duration;
use std::{env, thread};

use testkit::{Deployment, Load, Port, Proxy, Report, Server, Switchover};

/// How long the clients run on either side of a fault.
const STEADY: Duration = Duration::from_secs(1);

fn main() -> ExitCode {
    let args: Vec<_> = env::args().skip(1).collect();
    let stay = args == ["--stay"];
    if !stay && !args.is_empty() {
        eprintln!("usage: scripts/demo [--stay]\n\n  --stay  stay up afterwards, until Ctrl-C");
        return ExitCode::from(2);
    }

    println!("Starting a master, two replicas, three sentinels and Masterline.");
    // A split vote costs twice this, and so still fits into the default hold.
    let redis = Deployment::builder()
        .failover_timeout(Duration::from_secs(3))
        .start();
    let binary = env::current_exe()
        .expect("cannot find this program")
        .with_file_name("masterline");
    let usual = |port| Port::try_exactly(port).unwrap_or_else(Port::reserve);
    let proxy = Proxy::builder(&binary)
        .follow(&redis)
        .ports(usual(6479), usual(9479))
        .start();
    println!(
        "16 plain clients use {}. They know nothing of Sentinel, and never retry.",
        proxy.address()
    );

    println!("\n1. A switchover: masterline switchover");
    let switch_over = |_: &Server| {
        let outcome = Switchover::builder(&binary, &redis).run();
        for step in outcome.assert_success().output.lines() {
            println!("   > {step}");
        }
        redis.master()
    };
    watch(&redis, &proxy, switch_over).assert_flawless();

    println!(
        "\n2. Sentinel's own planned failover: SENTINEL FAILOVER {}",
        redis.name()
    );
    watch(&redis, &proxy, |_| redis.failover(1)).assert_flawless();

    println!("\nWaiting for Sentinel to demote the old master, which takes it about 11 s.");
    let doomed = redis.wait_settled();

    println!("\n3. A crash: kill -9 of the master, which Sentinel notices after 1 s");
    let crash = |master: &Server| {
        master.kill();
        redis.wait_switch(master)
    };
    watch(&redis, &proxy, crash).assert_only_in_doubt();

    if stay {
        doomed.restart();
        println!(
            "\nThe deployment stays up until Ctrl-C. Point your application at {}.",
            proxy.address()
        );
        println!("  a client     redis-cli -p {}", proxy.port());
        println!(
            "  a switchover {} switchover --sentinel {}",
            binary.display(),
            redis.sentinel(0).address()
        );
        println!(
            "  a failover   redis-cli -p {} sentinel failover {}",
            redis.sentinel(0).port(),
            redis.name()
        );
        println!("  the status   http://{}/", proxy.admin_address());
        println!(
            "  a check-up   {} doctor --sentinel {}",
            binary.display(),
            redis.sentinel(0).address()
        );
        loop {
            thread::park();
        }
    }
    println!("\nDone. `scripts/demo --stay` keeps it all running for your own application.");
    ExitCode::SUCCESS
}

/// Runs the clients across `fault`, which takes the old master and returns the new one.
fn watch<'a>(
    redis: &Deployment,
    proxy: &Proxy,
    fault: impl FnOnce(&Server) -> &'a Server,
) -> Report {
    let load = Load::builder(proxy.endpoint()).start();
    thread::sleep(STEADY);
    let old = redis.master();
    let new = fault(old);
    load.wait_flowing();
    thread::sleep(STEADY);
    let report = load.finish(&mut new.client());

    println!(
        "   master                {} -> {}",
        old.address(),
        new.address()
    );
    println!(
        "   writes paused for     {} ms",
        report.longest_pause.as_millis()
    );
    println!("   writes acknowledged   {}", report.acknowledged);
    println!("     of them lost        {}", report.lost);
    println!("     of them repeated    {}", report.duplicated);
    println!("   writes in doubt       {}", report.in_doubt());
    println!("   reads answered        {}", report.reads);
    println!(
        "   other errors          {}",
        report.errors() - report.in_doubt()
    );
    println!("   connections dropped   {}", report.dropped);
    report
}
