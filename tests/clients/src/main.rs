//! Runs real client libraries and job queues, on their default settings, through failovers.
//!
//! In a planned failover no application sees an error or reconnects, and every job runs once.
//! After a crash each goes on working. `scripts/clients` installs the libraries and starts this.

mod app;

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use app::App;
use testkit::{Deployment, PATIENCE, Proxy};

const PLANNED_FAILOVERS: usize = 3;
const CRASHES: usize = 2;

fn main() {
    let [_, masterline, python] = &env::args_os().map(PathBuf::from).collect::<Vec<_>>()[..] else {
        panic!("usage: clients MASTERLINE PYTHON");
    };
    let redis = Deployment::builder().down_after(PATIENCE).start();
    let proxy = Proxy::builder(masterline).follow(&redis).start();
    // Celery exits on an error that it does not know, and reconnects after a close.
    let closing = Proxy::builder(masterline)
        .follow(&redis)
        .route("in_doubt = 'close'")
        .start();

    let apps = start_apps(
        python,
        &proxy.port().to_string(),
        &closing.port().to_string(),
    );
    wait_at_work(&redis, &apps);
    planned_failovers(&redis, &apps);
    crashes(&redis, &apps);
}

fn start_apps(python: &Path, port: &str, closing_port: &str) -> Vec<App> {
    let node = Path::new("node");
    let rust = &env::current_exe()
        .expect("no path to this program")
        .with_file_name("redis-crate");
    let (alone, queue) = (&["producer"], &["worker", "producer"]);
    vec![
        App::start("redis-py", python, &["python/plain.py", port], alone),
        App::start("ioredis", node, &["node/ioredis.js", port], alone),
        App::start("node-redis", node, &["node/node-redis.js", port], alone),
        App::start("redis-crate-sync", rust, &[port], &["sync"]),
        App::start("redis-crate-async", rust, &[port], &["async"]),
        App::start("celery", python, &["python/jobs.py", closing_port], queue),
        App::start("bullmq", node, &["node/bullmq.js", port], queue),
    ]
}

fn wait_at_work(redis: &Deployment, apps: &[App]) {
    let master = redis.master();
    apps.iter().for_each(|app| app.wait_at_work(master));
}

fn planned_failovers(redis: &Deployment, apps: &[App]) {
    let sockets: Vec<_> = apps.iter().map(App::sockets).collect();
    for leader in 0..PLANNED_FAILOVERS {
        redis.failover(leader % redis.sentinels().len());
        wait_at_work(redis, apps);
        // The old master's demotion kills its clients, and must go unnoticed as well.
        redis.wait_settled();
    }
    wait_at_work(redis, apps);

    println!("After {PLANNED_FAILOVERS} planned failovers:");
    for (app, before) in apps.iter().zip(sockets) {
        let (name, errors) = (app.name, app.reported("error"));
        assert!(errors.is_empty(), "{name} saw {errors:?}");
        assert!(
            app.sockets().is_superset(&before),
            "{name} lost a connection"
        );
        let jobs = app.assert_exactly_once(redis.master());
        let timeouts = app.reported("timeout").len();
        println!(
            "  {name:18} {jobs} jobs ran once each; {timeouts} timeouts, no error, no reconnect"
        );
    }
}

fn crashes(redis: &Deployment, apps: &[App]) {
    redis.set_down_after(Duration::from_secs(2));
    for _ in 0..CRASHES {
        let old = redis.wait_settled();
        old.kill();
        redis.wait_switch(old);
        wait_at_work(redis, apps);
        old.restart();
    }

    println!("After {CRASHES} crashes:");
    for app in apps {
        let (name, errors) = (app.name, app.reported("error"));
        println!("  {name:18} still at work; errors: {errors:?}");
    }
}
