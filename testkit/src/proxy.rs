//! The real `masterline` binary, running.

mod builder;

use std::fs;
use std::ops::Deref;
use std::path::{Path, PathBuf};

pub use builder::ProxyBuilder;
use tempfile::TempDir;

use crate::{Client, Endpoint, Port, Process, Response, Value, http_get, wait_until};

/// It dereferences to its [`Process`], for `signal`, `log`, `wait_exit` and `usage`.
pub struct Proxy {
    process: Process,
    host: String,
    listen: Port,
    admin: Port,
    /// What each placeholder in a config file stands for.
    placeholders: Vec<(&'static str, String)>,
    dir: TempDir,
}

impl Proxy {
    /// Tests pass `env!("CARGO_BIN_EXE_masterline")`.
    pub fn builder(binary: impl Into<PathBuf>) -> ProxyBuilder {
        ProxyBuilder::new(binary.into())
    }

    pub fn port(&self) -> u16 {
        self.listen.number()
    }

    /// The `host:port` that clients connect to.
    pub fn address(&self) -> String {
        self.listen.on(&self.host)
    }

    pub fn admin_address(&self) -> String {
        self.admin.on(&self.host)
    }

    /// Plain TCP, with no login.
    pub fn endpoint(&self) -> Endpoint {
        Endpoint::tcp(self.address())
    }

    #[track_caller]
    pub fn client(&self) -> Client {
        self.endpoint().connect()
    }

    /// Its working folder, which holds `proxy.toml` if it has one.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Replaces `proxy.toml`, with the placeholders of [`ProxyBuilder::config`]. Sends no signal.
    pub fn write_config(&self, template: &str) {
        write_config(self.dir(), template, &self.placeholders);
    }

    /// GETs an admin endpoint.
    #[track_caller]
    pub fn get(&self, path: &str) -> Response {
        http_get(&self.admin_address(), path).expect("the admin port did not answer")
    }

    /// The sum of the series with this name and these labels: `name` or `name{kind="planned"}`.
    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        let text = self.get("/metrics").body;
        let (name, wanted) = split_series(selector);
        let values = text.lines().filter_map(|line| {
            let (series, value) = line.rsplit_once(' ')?;
            let (found, labels) = split_series(series);
            let matches = found == name && wanted.iter().all(|label| labels.contains(label));
            matches.then(|| value.parse::<f64>().ok())?
        });
        let Some(sum) = values.reduce(|a, b| a + b) else {
            panic!("/metrics has no {selector}")
        };
        sum
    }

    /// Waits until [`Self::metric`] is at least `least`. Workers report their counts with a delay.
    #[track_caller]
    pub fn wait_metric(&self, selector: &str, least: f64) {
        wait_until(&format!("{selector} to reach {least}"), || {
            self.metric(selector) >= least
        });
    }

    /// Waits until a client has been closed for this reason.
    #[track_caller]
    pub fn wait_closed(&self, reason: &str) {
        let selector = format!("masterline_clients_closed_total{{reason=\"{reason}\"}}");
        self.wait_metric(&selector, 1.0);
    }

    /// Returns once a proxy with one worker has seen the requests that were sent before the call.
    ///
    /// It has by the time that it answers a newer client, and QUIT needs no master.
    #[track_caller]
    pub fn wait_caught_up(&self) {
        assert_eq!(self.client().run("QUIT"), "OK");
    }

    /// Waits until the admin port answers, with or without a master.
    #[track_caller]
    pub fn wait_listening(&self) {
        self.wait_ok("/healthz");
    }

    #[track_caller]
    pub fn wait_ready(&self) {
        self.wait_ok("/readyz");
    }

    /// Waits until a new client without a login gets an answer from a master.
    #[track_caller]
    pub fn wait_serving(&self) {
        self.wait_alive("to serve a new client", || {
            let reply = self
                .endpoint()
                .try_connect()
                .and_then(|mut client| client.try_call(["EXISTS", "any"]));
            matches!(reply, Ok(Value::Int(_)))
        });
    }

    #[track_caller]
    fn wait_ok(&self, path: &str) {
        self.wait_alive(&format!("to answer 200 on {path}"), || {
            http_get(&self.admin_address(), path).is_ok_and(|response| response.status == 200)
        });
    }
}

impl Deref for Proxy {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

fn split_series(series: &str) -> (&str, Vec<&str>) {
    match series.split_once('{') {
        Some((name, labels)) => (name, labels.trim_end_matches('}').split(',').collect()),
        None => (series, Vec::new()),
    }
}

fn fill(template: &str, placeholders: &[(&str, String)]) -> String {
    placeholders
        .iter()
        .fold(template.into(), |text, (key, value)| {
            text.replace(key, value)
        })
}

fn write_config(dir: &Path, template: &str, placeholders: &[(&str, String)]) {
    fs::write(dir.join("proxy.toml"), fill(template, placeholders))
        .expect("cannot write proxy.toml");
}
