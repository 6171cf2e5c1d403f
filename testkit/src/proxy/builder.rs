//! The ways to configure a [`Proxy`]: flags, the environment and a file.
//!
//! In every argument, variable and config text, `$LISTEN` and `$ADMIN` stand for the addresses
//! reserved for the proxy, and `$SENTINEL` and `$MASTER` for what it follows.

use std::path::PathBuf;
use std::{env, fs};

use tempfile::TempDir;

use super::{fill, write_config};
use crate::{Deployment, Place, Port, Process, Proxy, scratch_dir};

const ONE_ROUTE: &str = r#"admin = "$ADMIN"

[[route]]
master = '$MASTER'
sentinels = ["$SENTINEL"]
listen = "$LISTEN"
"#;

pub struct ProxyBuilder {
    binary: PathBuf,
    place: Place,
    listen: Option<Port>,
    admin: Option<Port>,
    /// A sentinel's address, and the master's name.
    target: Option<(String, String)>,
    config: Option<String>,
    bare: bool,
    args: Vec<String>,
    env: Vec<(String, String)>,
    dir: TempDir,
}

impl ProxyBuilder {
    pub(super) fn new(binary: PathBuf) -> Self {
        Self {
            binary,
            place: Place::default(),
            listen: None,
            admin: None,
            target: None,
            config: None,
            bare: false,
            args: Vec::new(),
            env: Vec::new(),
            dir: scratch_dir(),
        }
    }

    /// Tells the proxy the master's name and the first sentinel only.
    pub fn follow(self, deployment: &Deployment) -> Self {
        self.follow_at(&deployment.sentinel(0).address(), deployment.name())
    }

    pub fn follow_at(mut self, sentinel: &str, master: &str) -> Self {
        self.target = Some((sentinel.into(), master.into()));
        self
    }

    /// Uses a config file with one route, and appends `toml` to it: keys first, then tables.
    pub fn route(mut self, toml: &str) -> Self {
        *self.config.get_or_insert_with(|| ONE_ROUTE.into()) += &format!("{toml}\n");
        self
    }

    /// Uses this whole config file. It may hold `$LISTEN`, `$ADMIN`, `$SENTINEL` and `$MASTER`.
    pub fn config(mut self, template: &str) -> Self {
        self.config = Some(template.into());
        self
    }

    /// Passes no flags but those from [`Self::args`].
    pub fn bare(mut self) -> Self {
        self.bare = true;
        self
    }

    pub fn args(mut self, args: impl IntoIterator<Item: AsRef<str>>) -> Self {
        self.args
            .extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    pub fn env(mut self, key: &str, value: &str) -> Self {
        self.env.push((key.into(), value.into()));
        self
    }

    /// Puts a file beside the config file.
    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        fs::write(self.dir.path().join(name), contents).expect("cannot write a file");
        self
    }

    pub fn place(mut self, place: Place) -> Self {
        self.place = place;
        self
    }

    pub fn ports(mut self, listen: Port, admin: Port) -> Self {
        (self.listen, self.admin) = (Some(listen), Some(admin));
        self
    }

    /// Returns once the proxy is ready.
    #[track_caller]
    pub fn start(self) -> Proxy {
        let proxy = self.spawn();
        proxy.wait_ready();
        proxy
    }

    /// Returns at once, for a proxy that should wait or fail.
    pub fn spawn(self) -> Proxy {
        let host = self.place.host.clone();
        let flags = self.flags();
        let listen = self.listen.unwrap_or_else(Port::reserve);
        let admin = self.admin.unwrap_or_else(Port::reserve);
        let mut placeholders = vec![("$LISTEN", listen.on(&host)), ("$ADMIN", admin.on(&host))];
        if let Some((sentinel, master)) = self.target {
            placeholders.extend([("$SENTINEL", sentinel), ("$MASTER", master)]);
        }
        if let Some(template) = &self.config {
            write_config(self.dir.path(), template, &placeholders);
        }

        let mut command = self.place.command(&self.binary);
        command.current_dir(&self.dir);
        let args = flags
            .into_iter()
            .chain(self.args.iter().map(String::as_str));
        command.args(args.map(|arg| fill(arg, &placeholders)));
        for (key, _) in
            env::vars_os().filter(|(key, _)| key.to_string_lossy().starts_with("MASTERLINE_"))
        {
            command.env_remove(key);
        }
        command.envs(
            self.env
                .iter()
                .map(|(key, value)| (key, fill(value, &placeholders))),
        );

        let process = Process::spawn(format!("masterline {}", listen.on(&host)), command);
        Proxy {
            process,
            host,
            listen,
            admin,
            placeholders,
            dir: self.dir,
        }
    }

    fn flags(&self) -> Vec<&'static str> {
        if self.bare {
            return Vec::new();
        }
        if self.config.is_some() {
            return vec!["--config", "proxy.toml"];
        }
        // Without a sentinel of the test's own, the proxy would dial the default address.
        assert!(self.target.is_some(), "the proxy has nothing to follow");
        vec![
            "--listen",
            "$LISTEN",
            "--admin",
            "$ADMIN",
            "--sentinel",
            "$SENTINEL",
            "--master",
            "$MASTER",
        ]
    }
}
