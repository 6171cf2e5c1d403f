//! A proxy in front of a small deployment that fails over only when a test says so.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use testkit::{Client, Deployment, DeploymentBuilder, PATIENCE, Proxy, Server, wait_until};

use crate::proxy_for;

pub const PROTOCOLS: [u8; 2] = [2, 3];

/// Long enough for a reply that is on its way to arrive.
pub const MOMENT: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failover {
    Planned,
    Crash,
}

pub struct Stage {
    pub proxy: Proxy,
    pub redis: Deployment,
}

impl Stage {
    pub fn start() -> Self {
        Self::with(Self::deployment(), 1, PATIENCE)
    }

    /// Successive clients land on different workers.
    pub fn threaded() -> Self {
        Self::with(Self::deployment(), 2, PATIENCE)
    }

    /// One replica and one sentinel, which takes no slow moment for a crash.
    pub fn deployment() -> DeploymentBuilder {
        Deployment::builder()
            .replicas(1)
            .sentinels(1)
            .down_after(PATIENCE)
    }

    pub fn with(deployment: DeploymentBuilder, threads: usize, hold_timeout: Duration) -> Self {
        let redis = deployment.start();
        let proxy = proxy_for(&redis)
            .route(&format!("hold_timeout = '{}ms'", hold_timeout.as_millis()))
            .args(["--threads", &threads.to_string()])
            .start();
        Self { proxy, redis }
    }

    pub fn client(&self, protocol: u8) -> Client {
        speaking(protocol, self.proxy.client())
    }

    /// Returns the new master once the proxy serves it.
    pub fn fail_over(&self, how: Failover) -> &Server {
        let new = self.fail_over_redis(how);
        self.wait_served(new);
        new
    }

    /// Calls `meanwhile` with the new master before the proxy can know of it.
    pub fn fail_over_unseen(&self, how: Failover, meanwhile: impl FnOnce(&Server)) -> &Server {
        self.proxy.freeze();
        let new = self.fail_over_redis(how);
        meanwhile(new);
        self.proxy.thaw();
        self.wait_served(new);
        new
    }

    /// Fails over while a thread for each of `states` repeats `step`.
    pub fn fail_over_during<T: Send>(
        &self,
        how: Failover,
        states: &mut [T],
        step: impl Fn(&mut T) + Sync,
    ) -> &Server {
        repeat_during(states, step, || self.fail_over(how))
    }

    /// Kills the master, and returns it once the proxy has noticed. Nothing replaces it yet.
    pub fn begin_outage(&self) -> &Server {
        self.redis.wait_replicated();
        let old = self.redis.master();
        self.kill(old);
        old
    }

    pub fn kill(&self, master: &Server) {
        master.kill();
        self.proxy
            .wait_metric(r#"masterline_route_state{state="no_master"}"#, 1.0);
    }

    /// Lets Sentinel replace `old`, and returns the new master once the proxy serves it.
    pub fn end_outage(&self, old: &Server) -> &Server {
        let new = self.replace(old);
        self.wait_served(new);
        new
    }

    fn fail_over_redis(&self, how: Failover) -> &Server {
        self.redis.wait_replicated();
        match how {
            Failover::Planned => self.redis.failover(0),
            Failover::Crash => {
                let old = self.redis.master();
                old.kill();
                self.replace(old)
            }
        }
    }

    fn replace(&self, old: &Server) -> &Server {
        self.redis.set_down_after(Duration::from_secs(2));
        let new = self.redis.wait_switch(old);
        self.redis.set_down_after(PATIENCE);
        new
    }

    fn wait_served(&self, master: &Server) {
        let port = format!("tcp_port:{}\r\n", master.port());
        wait_until("the proxy to serve the new master", || {
            let info = self.proxy.client().run("INFO server");
            info.error_code().is_none() && info.text().contains(&port)
        });
    }
}

pub fn speaking(protocol: u8, mut client: Client) -> Client {
    if protocol == 3 {
        assert_eq!(*client.run("HELLO 3").field("proto"), 3);
    }
    client
}

/// Runs `event` while a thread for each of `states` repeats `step`, last of all after the event.
pub fn repeat_during<T: Send, R>(
    states: &mut [T],
    step: impl Fn(&mut T) + Sync,
    event: impl FnOnce() -> R,
) -> R {
    /// Stops the threads even if the event panics.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }

    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(&over);
        for state in states {
            scope.spawn(|| {
                while !over.load(Ordering::Relaxed) {
                    step(state);
                    // Leaves the processor to the other tests.
                    thread::sleep(Duration::from_millis(1));
                }
                step(state);
            });
        }
        event()
    })
}

#[track_caller]
pub fn wait_blocked(server: &Server, clients: usize) {
    wait_until(&format!("{clients} blocked clients"), || {
        server.info("blocked_clients") == Some(clients.to_string())
    });
}

/// Asserts that nothing unread precedes the reply to a new request.
#[track_caller]
pub fn assert_in_step(client: &mut Client) {
    assert_eq!(client.run("ECHO in-step"), "in-step");
}

/// The next reply's exact bytes, in a form that prints well.
#[track_caller]
pub fn read_escaped(client: &mut Client) -> String {
    client.read_raw().escape_ascii().to_string()
}
