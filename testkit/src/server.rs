//! One Redis or Sentinel process, and the choice of the binary that runs it.

use std::io::{self, Write};
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;
use std::{env, fs};

use tempfile::TempDir;

use crate::{Client, Endpoint, Place, Port, Process, Value, scratch_dir};

/// Keeps a poll from hanging on a frozen or cut-off server.
const ASK_TIMEOUT: Duration = Duration::from_secs(1);

/// `MASTERLINE_TEST_SERVER`, or else the `redis-server` on the path.
pub fn server_binary() -> PathBuf {
    env::var_os("MASTERLINE_TEST_SERVER").map_or_else(|| "redis-server".into(), PathBuf::from)
}

/// The `redis-cli` that came with the server under test.
pub fn cli_binary() -> PathBuf {
    let server = server_binary();
    let name = server.file_name().expect("the server has no file name");
    server.with_file_name(name.to_string_lossy().replace("server", "cli"))
}

pub fn server_version() -> ServerVersion {
    static VERSION: LazyLock<ServerVersion> = LazyLock::new(|| {
        let binary = server_binary();
        let output = Command::new(&binary).arg("--version").output();
        let output =
            output.unwrap_or_else(|error| panic!("cannot run {}: {error}", binary.display()));
        let text = String::from_utf8_lossy(&output.stdout);
        ServerVersion::parse(&text).unwrap_or_else(|| panic!("no version in {text:?}"))
    });
    *VERSION
}

/// Whether the server is too old for a test of `feature`. If so, says so past the output capture.
pub fn server_lacks(feature: &str, major: u32, minor: u32) -> bool {
    let lacks = !server_version().at_least(major, minor);
    if lacks {
        writeln!(
            io::stderr(),
            "not tested: {feature} needs Redis {major}.{minor}"
        )
        .expect("no stderr");
    }
    lacks
}

#[derive(Clone, Copy, Debug)]
pub struct ServerVersion {
    pub valkey: bool,
    pub major: u32,
    pub minor: u32,
}

impl ServerVersion {
    /// Whether the server has what Redis had in this version. Valkey counts as 7.2, where it forked.
    pub fn at_least(self, major: u32, minor: u32) -> bool {
        let own = if self.valkey {
            (7, 2)
        } else {
            (self.major, self.minor)
        };
        own >= (major, minor)
    }

    fn parse(text: &str) -> Option<Self> {
        let mut numbers = text
            .split_once(" v=")?
            .1
            .split('.')
            .map(|number| number.parse().ok());
        Some(Self {
            valkey: !text.starts_with("Redis"),
            major: numbers.next()??,
            minor: numbers.next()??,
        })
    }
}

/// A node or a sentinel. It dereferences to its [`Process`], for `kill`, `freeze`, `thaw` and `log`.
pub struct Server {
    process: Process,
    place: Place,
    port: Port,
    endpoint: Endpoint,
    dir: TempDir,
}

/// All that it takes to start a [`Server`].
pub(crate) struct Launch {
    pub sentinel: bool,
    pub place: Place,
    pub port: Port,
    pub endpoint: Endpoint,
    pub config: Vec<String>,
}

impl Server {
    pub(crate) fn spawn(launch: Launch) -> Self {
        let Launch {
            sentinel,
            place,
            port,
            endpoint,
            config,
        } = launch;
        let dir = scratch_dir();
        let file = dir.path().join("server.conf");
        fs::write(&file, config.join("\n") + "\n").expect("cannot write a config file");
        let mut command = place.command(server_binary());
        command
            .current_dir(&dir)
            .arg(file)
            .args(sentinel.then_some("--sentinel"));
        let label = format!(
            "{} {}",
            if sentinel { "sentinel" } else { "node" },
            port.on(&place.host)
        );
        Self {
            process: Process::spawn(label, command),
            place,
            port,
            endpoint,
            dir,
        }
    }

    /// The host that others know it by.
    pub fn host(&self) -> &str {
        &self.place.host
    }

    pub fn port(&self) -> u16 {
        self.port.number()
    }

    /// `host:port`.
    pub fn address(&self) -> String {
        self.port.on(self.host())
    }

    /// Its working folder, which holds `server.conf`.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A direct way in, with the deployment's TLS and password.
    pub fn endpoint(&self) -> Endpoint {
        self.endpoint.clone()
    }

    pub(crate) fn log_in_as(&mut self, user: &str, password: &str) {
        self.endpoint = self.endpoint().user(user, password);
    }

    #[track_caller]
    pub fn client(&self) -> Client {
        self.endpoint.connect()
    }

    /// Runs one command on a new connection.
    #[track_caller]
    pub fn run(&self, line: &str) -> Value {
        self.client().run(line)
    }

    /// Like [`Self::run`], for polling: `None` if the server is down, is slow or answers an error.
    pub fn ask(&self, command: impl IntoIterator<Item: AsRef<[u8]>>) -> Option<Value> {
        let mut client = self.endpoint().timeout(ASK_TIMEOUT).try_connect().ok()?;
        client
            .try_call(command)
            .ok()
            .filter(|reply| reply.error_code().is_none())
    }

    /// One field of INFO.
    #[track_caller]
    pub fn info(&self, key: &str) -> Option<String> {
        self.client().info(key)
    }

    /// How often a command has run, by its lower-case name in `INFO commandstats`.
    #[track_caller]
    pub fn calls(&self, command: &str) -> u64 {
        let stats = self.info(&format!("cmdstat_{command}"));
        stats
            .and_then(|stats| {
                stats
                    .strip_prefix("calls=")?
                    .split(',')
                    .next()?
                    .parse()
                    .ok()
            })
            .unwrap_or(0)
    }

    #[track_caller]
    pub fn blocked_clients(&self) -> usize {
        let count = self.info("blocked_clients").expect("INFO lacks a field");
        count.parse().expect("INFO has a malformed count")
    }

    /// Bytes sent to this server over IPv4 that are still in the kernel's buffers, at either end.
    pub fn unread_bytes(&self) -> usize {
        let table = fs::read_to_string("/proc/net/tcp").expect("cannot read /proc/net/tcp");
        let port = format!(":{:04X}", self.port());
        let unread = |row: &str| {
            let columns: Vec<_> = row.split_whitespace().collect();
            let (to_send, to_read) = columns.get(4)?.split_once(':')?;
            let queue = match (columns[1].ends_with(&port), columns[2].ends_with(&port)) {
                (true, _) => to_read,
                (_, true) => to_send,
                _ => return None,
            };
            usize::from_str_radix(queue, 16).ok()
        };
        table.lines().filter_map(unread).sum()
    }

    pub fn is_master(&self) -> bool {
        self.ask(["ROLE"])
            .is_some_and(|role| role.items()[0] == "master")
    }

    /// Whether this node has a live replication link to `master`.
    pub fn replicates(&self, master: &Self) -> bool {
        self.ask(["ROLE"]).is_some_and(|role| {
            matches!(role.items(), [_, _, port, state, _]
                if *port == i64::from(master.port()) && *state == "connected")
        })
    }

    /// Kills the server if it runs, and starts it on the same port with the files that it left.
    #[track_caller]
    pub fn restart(&self) {
        self.process.respawn();
        self.wait_up();
    }

    /// Like [`Self::restart`], without the snapshot that replication may have left.
    #[track_caller]
    pub fn restart_empty(&self) {
        self.kill();
        let snapshot = self.dir().join("dump.rdb");
        if snapshot.exists() {
            fs::remove_file(snapshot).expect("cannot remove the snapshot");
        }
        self.restart();
    }

    /// Any reply will do, since a server that is loading or wants a login is up too.
    #[track_caller]
    pub(crate) fn wait_up(&self) {
        self.wait_alive("to answer", || {
            self.endpoint
                .try_connect()
                .and_then(|mut client| client.try_call(["PING"]))
                .is_ok()
        });
    }
}

impl Deref for Server {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl PartialEq for Server {
    fn eq(&self, other: &Self) -> bool {
        self.port() == other.port()
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.address())
    }
}
