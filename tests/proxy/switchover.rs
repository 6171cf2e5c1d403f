//! `masterline switchover` on real processes, with two proxies under load.

mod crashes;
mod interruptions;
mod moves;
mod refusals;
mod rivals;
mod stalls;

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use masterline::fleet;
use testkit::{
    Deployment, DeploymentBuilder, Load, PATIENCE, Proxy, Report, Server, Signal, Switchover,
    SwitchoverBuilder,
};

use crate::{BINARY, proxy_for};

/// The node that the tests ask for, and the replica that they do not.
const TARGET: usize = 2;
const OTHER: usize = 1;
const WRITERS: usize = 2;

/// A deployment, and two proxies with a load each.
struct Stage {
    loads: [Load; 2],
    proxies: [Proxy; 2],
    redis: Deployment,
}

/// How far the command has come, by the line that it prints there.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Step {
    Preparing,
    Pausing,
    Selected,
    Promoted,
    Announced,
}

impl Stage {
    fn start() -> Self {
        Self::on(calm(), "")
    }

    /// `route` holds further keys for the proxies' route.
    fn on(deployment: DeploymentBuilder, route: &str) -> Self {
        let redis = deployment.start();
        redis.hasten();
        Self::with(redis, route)
    }

    fn with(redis: Deployment, route: &str) -> Self {
        // Longer than any fault lasts, so that each shows as a pause.
        let route = format!("hold_timeout = '55s'\n{route}");
        let proxies = [(); 2].map(|()| proxy_for(&redis).route(&route).start());
        let loads = proxies.each_ref().map(|proxy| {
            let sentinels = redis.sentinels().len() as f64;
            proxy.wait_metric("masterline_sentinels_agreeing", sentinels);
            let load = Load::builder(proxy.endpoint());
            load.writers(WRITERS).readers(1).start()
        });
        Self {
            loads,
            proxies,
            redis,
        }
    }

    fn command(&self) -> SwitchoverBuilder {
        command(&self.redis)
    }

    fn target(&self) -> &Server {
        self.redis.node(TARGET)
    }

    /// Starts a switchover to [`TARGET`], and returns as it reaches `step`.
    fn run_until(&self, step: Step) -> Switchover {
        let switchover = self.command().to(self.target()).spawn();
        step.wait(&switchover);
        switchover
    }

    /// Starts `command`, and does `mischief` between its hold and its pause. If the machine is too
    /// slow to hit that moment, returns `false`.
    fn before_the_pause(
        &self,
        command: SwitchoverBuilder,
        mischief: impl FnOnce(),
    ) -> (Switchover, bool) {
        // The command waits a while for what it takes for a proxy that is slow to hold.
        let mut laggard = self.redis.master().client();
        laggard.call(["SUBSCRIBE", fleet::PROXIES]);
        let switchover = command.spawn();
        let worker = switchover.worker();
        laggard.read();
        switchover.signal_worker(worker, Signal::STOP);
        let in_time = !switchover.log().contains("Proxies holding");
        if in_time {
            mischief();
        }
        laggard.call(["SUBSCRIBE", fleet::HOLDING]);
        switchover.signal_worker(worker, Signal::CONT);
        Step::Pausing.wait(&switchover);
        let log = switchover.log();
        let first = log.lines().find(|line| line.starts_with("Proxies holding"));
        (
            switchover,
            in_time && first.is_some_and(|line| line.ends_with("3 of 3.")),
        )
    }

    /// Waits for the deployment to recover by itself and to serve every client, then checks what
    /// each load was told.
    fn finish(self, check: impl Fn(&Report)) {
        let master = self.redis.wait_settled();
        for load in self.loads {
            load.wait_flowing();
            check(&load.finish(&mut master.client()));
        }
    }

    /// No client saw more than a pause, and no priority is left changed.
    #[track_caller]
    fn assert_flawless(self) {
        assert_priorities(&self.redis, 100);
        self.finish(Report::assert_flawless);
    }
}

impl Step {
    const ALL: [Self; 5] = [
        Self::Preparing,
        Self::Pausing,
        Self::Selected,
        Self::Promoted,
        Self::Announced,
    ];

    /// Polls faster than the kit does, since a step lasts a twentieth of a second.
    #[track_caller]
    fn wait(self, switchover: &Switchover) {
        let line = match self {
            Self::Preparing => "Waiting: the sentinels do not yet see",
            Self::Pausing => "Proxies holding writes",
            Self::Selected => " selected ",
            Self::Promoted => " is a replica of ",
            Self::Announced => "The sentinels name",
        };
        let deadline = Instant::now() + PATIENCE;
        while switchover.exit_status().is_none() && !switchover.log().contains(line) {
            assert!(Instant::now() < deadline, "never reached {self:?}");
            sleep(Duration::from_millis(1));
        }
        assert!(switchover.log().contains(line), "ended before {self:?}");
    }
}

/// A deployment in which a slow machine causes no failover.
fn calm() -> DeploymentBuilder {
    Deployment::builder().down_after(Duration::from_secs(5))
}

fn command(redis: &Deployment) -> SwitchoverBuilder {
    Switchover::builder(BINARY, redis)
}

/// The sentinel that the command has asked, or else the one with the lowest id, which it will ask.
fn leader<'a>(redis: &'a Deployment, switchover: &Switchover) -> &'a Server {
    let log = switchover.log();
    let sentinels = || redis.sentinels().iter();
    let asked = sentinels().find(|at| log.contains(&format!("Asked {} ", at.address())));
    asked.unwrap_or_else(|| {
        sentinels()
            .min_by_key(|at| saved(at, "sentinel myid"))
            .unwrap()
    })
}

/// The value of a setting in a server's config file.
fn saved(server: &Server, setting: &str) -> Option<String> {
    let file = fs::read_to_string(server.dir().join("server.conf")).unwrap();
    let value = file
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix(setting))?;
    Some(value.trim().to_owned())
}

/// Every node that runs has this priority, in memory and in its file.
#[track_caller]
fn assert_priorities(redis: &Deployment, expected: u32) {
    for node in redis
        .nodes()
        .iter()
        .filter(|node| node.exit_status().is_none())
    {
        let live = node.run("CONFIG GET replica-priority").texts();
        let filed = saved(node, "replica-priority").unwrap_or("100".into());
        assert_eq!([&live[1], &filed], [&expected.to_string(); 2], "{node:?}");
    }
}

/// Writers that bypass the proxies, on the present master.
fn direct_load(redis: &Deployment) -> Load {
    let load = Load::builder(redis.master().endpoint());
    load.writers(WRITERS)
        .readers(0)
        .pace(Duration::from_millis(2))
        .start()
}

/// Direct writers are refused and disconnected, but what they were promised is there.
#[track_caller]
fn assert_direct_writes_kept(load: Load, redis: &Deployment) {
    let report = load.finish(&mut redis.wait_settled().client());
    let faults = report.lost + report.duplicated + report.refused_yet_applied;
    // Redis 6.0 cannot pause them.
    assert!(
        faults == 0 || !testkit::server_version().at_least(6, 2),
        "{report}"
    );
}

/// A node that dies while it takes writes may have acknowledged the last one of each writer
/// without passing it on. `unreplicated` allows for that.
#[track_caller]
fn assert_crash(stage: Stage, unreplicated: usize) {
    assert_priorities(&stage.redis, 100);
    stage.finish(|report| {
        report.assert_only_in_doubt();
        assert!(report.lost <= unreplicated, "{report}");
    });
}
