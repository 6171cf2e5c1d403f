//! Runs real client libraries and job queues, on their default settings, through failovers.
//!
//! In a switchover or a `SENTINEL FAILOVER` no application sees an error or reconnects, and every
//! job runs once. After a crash each goes on working. `scripts/clients` installs the libraries and
//! starts this.

mod app;

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use app::App;
use clap::Parser;
use testkit::{Deployment, PATIENCE, Proxy, Switchover};

/// Runs real client libraries and job queues through failovers.
#[derive(Parser)]
#[command(name = "scripts/clients", bin_name = "scripts/clients")]
struct Options {
    /// Run only the clients whose name contains this
    #[arg(long, value_name = "TEXT")]
    only: Option<String>,
    /// How often to run `masterline switchover`
    #[arg(long, value_name = "N", default_value_t = 3)]
    switchovers: usize,
    /// How often to run SENTINEL FAILOVER
    #[arg(long, value_name = "N", default_value_t = 3)]
    failovers: usize,
    /// How often to kill the master
    #[arg(long, value_name = "N", default_value_t = 2)]
    crashes: usize,
    /// The folder with the Python environments
    #[arg(long, hide = true)]
    environments: PathBuf,
}

fn main() {
    let options = Options::parse();
    let masterline = beside_this_program("masterline");
    let redis = Deployment::builder().down_after(PATIENCE).start();
    let proxy = Proxy::builder(&masterline).follow(&redis).start();
    // Celery exits on an error that it does not know, and reconnects after a close.
    let closing = Proxy::builder(&masterline)
        .follow(&redis)
        .args(["--in-doubt", "close"])
        .start();
    redis.wait_followed(2);

    let apps = start_apps(
        &options,
        &proxy.port().to_string(),
        &closing.port().to_string(),
    );
    assert!(!apps.is_empty(), "--only matches no client");
    wait_at_work(&redis, &apps);
    planned(&redis, &apps, "switchovers", options.switchovers, |_| {
        Switchover::builder(&masterline, &redis)
            .run()
            .assert_success();
    });
    let sentinels = redis.sentinels().len();
    planned(
        &redis,
        &apps,
        "SENTINEL FAILOVERs",
        options.failovers,
        |round| {
            redis.failover(round % sentinels);
            // The old master's demotion kills its clients, and must go unnoticed as well.
            redis.wait_settled();
        },
    );
    crashes(&redis, &apps, options.crashes);
}

fn beside_this_program(name: &str) -> PathBuf {
    let this = env::current_exe().expect("no path to this program");
    this.with_file_name(name)
}

fn start_apps(options: &Options, port: &str, closing_port: &str) -> Vec<App> {
    let python = &options.environments.join("venv/bin/python");
    let arq = &options.environments.join("arq/bin/python");
    let node = Path::new("node");
    let rust = &beside_this_program("redis-crate");
    let (alone, queue) = (&["producer"], &["worker", "producer"]);
    let apps: [(_, &Path, &[_], &[_]); _] = [
        ("redis-py", python, &["python/plain.py", port], alone),
        (
            "valkey-glide",
            python,
            &["python/valkey_glide.py", port],
            alone,
        ),
        ("ioredis", node, &["node/ioredis.js", port], alone),
        ("node-redis", node, &["node/node-redis.js", port], alone),
        ("redis-crate-sync", rust, &[port], &["sync"]),
        ("redis-crate-async", rust, &[port], &["async"]),
        ("celery", python, &["python/jobs.py", closing_port], queue),
        ("arq", arq, &["python/arq_jobs.py", port], queue),
        ("bullmq", node, &["node/bullmq.js", port], queue),
    ];
    apps.into_iter()
        .filter(|(name, ..)| options.only.as_ref().is_none_or(|only| name.contains(only)))
        .map(|(name, program, arguments, roles)| App::start(name, program, arguments, roles))
        .collect()
}

fn wait_at_work(redis: &Deployment, apps: &[App]) {
    let master = redis.master();
    let accepted: Vec<_> = apps.iter().map(|app| app.reported("ok").len()).collect();
    for (app, before) in apps.iter().zip(accepted) {
        app.wait_at_work(before, master);
    }
}

/// Running totals of one application: jobs at the start, and timeouts then and after each round.
struct Record {
    jobs: usize,
    timeouts: Vec<usize>,
}

fn planned(redis: &Deployment, apps: &[App], kind: &str, rounds: usize, fail_over: impl Fn(usize)) {
    if rounds == 0 {
        return;
    }
    let sockets: Vec<_> = apps.iter().map(App::sockets).collect();
    let record = |app: &App| Record {
        jobs: app.reported("ok").len(),
        timeouts: vec![app.reported("timeout").len()],
    };
    let mut records: Vec<_> = apps.iter().map(record).collect();
    for round in 0..rounds {
        fail_over(round);
        wait_at_work(redis, apps);
        for (app, record) in apps.iter().zip(&mut records) {
            record.timeouts.push(app.reported("timeout").len());
        }
    }

    println!("After {rounds} {kind}:");
    let master = redis.master();
    for ((app, sockets), record) in apps.iter().zip(sockets).zip(records) {
        let (name, errors) = (app.name, app.reported("error"));
        assert!(errors.is_empty(), "{name} saw {errors:?}");
        assert!(
            app.sockets().is_superset(&sockets),
            "{name} lost a connection"
        );
        let jobs = app.assert_exactly_once(master) - record.jobs;
        let timed_out = &app.reported("timeout")[record.timeouts[0]..record.timeouts[rounds]];
        let spoiled = record.timeouts.windows(2).filter(|pair| pair[0] < pair[1]);
        let timeouts = match timed_out.len() {
            0 => "no timeout".into(),
            count => format!(
                "{count} timeouts in {} of the {rounds}, and {} of those jobs ran once too",
                spoiled.count(),
                app.count_run(timed_out, master)
            ),
        };
        println!("  {name:18} {jobs} jobs ran once each; no error, no reconnect, {timeouts}");
    }
}

fn crashes(redis: &Deployment, apps: &[App], rounds: usize) {
    if rounds == 0 {
        return;
    }
    // arq's worker exits when one of its own writes fails, whether by an error or by a close.
    apps.iter()
        .filter(|app| app.name == "arq")
        .for_each(App::supervise);
    let timeouts = |app: &App| app.reported("timeout").len();
    let before: Vec<_> = apps.iter().map(timeouts).collect();
    redis.set_down_after(Duration::from_secs(2));
    for _ in 0..rounds {
        let old = redis.wait_settled();
        old.kill();
        redis.wait_switch(old);
        wait_at_work(redis, apps);
        old.restart();
    }

    println!("After {rounds} crashes:");
    for (app, before) in apps.iter().zip(before) {
        let (name, errors) = (app.name, app.reported("error"));
        let (timeouts, restarts) = (timeouts(app) - before, app.restarts());
        println!(
            "  {name:18} still at work; {timeouts} timeouts, {restarts} restarts, errors: {errors:?}"
        );
    }
}
