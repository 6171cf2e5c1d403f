//! The ways to reach one master that a load compares, started for one set-up.

use std::any::Any;
use std::path::{Path, PathBuf};

use testkit::{
    Ca, Deployment, Endpoint, Identity, PATIENCE, Port, Proxy, ProxyBuilder, Usage, scratch_dir,
    wait_until,
};

use crate::cores::Cores;
use crate::options::Options;
use crate::peers;

pub const MASTERLINE: &str = "Masterline";
pub const ROUTES: usize = 16;

/// How the proxies are configured, and so which of them can take part.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Setup {
    /// Default settings, with every peer.
    Everyone,
    /// Default settings, with the one peer that passes every command.
    Plain,
    /// TLS between client and proxy.
    Tls,
    /// TLS on every leg.
    TlsThroughout,
    Unix,
    ManyRoutes,
    TwoThreads,
    /// Two replicas, and Masterline at each durability.
    Replicas,
}

/// Where a client connects.
#[derive(Clone)]
pub enum Door {
    Tcp(u16),
    /// A port, and the way to it for a client that trusts the certificate.
    Tls(u16, Endpoint),
    Unix(PathBuf),
}

pub struct Contender {
    pub name: String,
    /// One for each route.
    pub doors: Vec<Door>,
    /// The address that serves `/metrics`.
    pub admin: Option<String>,
    /// None for the master itself.
    pub usage: Option<Usage>,
    /// The process, and whatever else must last as long.
    pub _owned: Box<dyn Any + Send + Sync>,
}

impl Contender {
    pub fn new(
        name: &str,
        doors: Vec<Door>,
        usage: Option<Usage>,
        owned: impl Any + Send + Sync,
    ) -> Self {
        Self {
            name: name.into(),
            doors,
            admin: None,
            usage,
            _owned: Box::new(owned),
        }
    }

    /// The route for a client.
    pub fn endpoint(&self, client: usize) -> Endpoint {
        match &self.doors[client % self.doors.len()] {
            Door::Tcp(port) => loopback(*port),
            Door::Tls(_, endpoint) => endpoint.clone(),
            Door::Unix(path) => Endpoint::unix(path),
        }
    }

    pub fn wait_listening(&self) {
        wait_until(&format!("{} to listen", self.name), || {
            self.endpoint(0).try_connect().is_ok()
        });
    }
}

/// A master, and all that contenders need in order to start in front of it.
pub struct Arena<'a> {
    pub setup: Setup,
    pub redis: Deployment,
    pub options: &'a Options,
    pub cores: &'a Cores,
    pub identity: Identity,
    ca: Ca,
    direct: Door,
    ports: Vec<Port>,
    sockets: tempfile::TempDir,
}

impl<'a> Arena<'a> {
    pub fn new(setup: Setup, options: &'a Options, cores: &'a Cores) -> Self {
        let (ca, sockets, port) = (Ca::generate(), scratch_dir(), Port::reserve());
        let identity = ca.issue_local();
        let socket = sockets.path().join("direct");
        let mut builder = Deployment::builder()
            .replicas(if setup == Setup::Replicas { 2 } else { 0 })
            .sentinels(1)
            .down_after(PATIENCE)
            .user("app", "secret", "~* &* +@all");
        if let Some(port) = options.master_port {
            builder = builder.master_port(port);
        }
        builder = match setup {
            Setup::Tls => builder
                .node_config(&format!("tls-port {port}\ntls-auth-clients no"))
                .node_config(&format!(
                    "tls-cert-file {:?}\ntls-key-file {:?}",
                    identity.cert, identity.key
                ))
                .node_config(&format!("tls-ca-cert-file {:?}", ca.cert())),
            Setup::TlsThroughout => builder.tls(),
            Setup::Unix => builder.node_config(&format!("unixsocket {socket:?}")),
            _ => builder,
        };
        let redis = builder.start();
        let direct = match setup {
            Setup::Tls => tls_door(port.number(), &ca),
            Setup::TlsThroughout => tls_door(redis.node(0).port(), redis.ca()),
            Setup::Unix => Door::Unix(socket),
            _ => Door::Tcp(redis.node(0).port()),
        };
        Self {
            setup,
            redis,
            options,
            cores,
            identity,
            ca,
            direct,
            ports: vec![port],
            sockets,
        }
    }

    /// Starts everyone who can take part and is wanted.
    pub fn contenders(&mut self) -> Vec<Contender> {
        let options = self.options;
        let mut all = Vec::new();
        let mut enter = |name: &str, start: &mut dyn FnMut(&str) -> Contender| {
            if options.wants_proxy(name) {
                let contender = start(name);
                contender.wait_listening();
                all.push(contender);
            }
        };
        enter("direct", &mut |name| {
            Contender::new(name, vec![self.direct.clone()], None, ())
        });
        for (name, binary) in options.masterlines() {
            enter(name, &mut |name| self.masterline(name, binary, &[]));
        }
        if self.setup == Setup::Replicas {
            for (name, binary) in options.masterlines() {
                enter(&format!("{name}, replicated"), &mut |name| {
                    self.masterline(name, binary, &["--durability", "replicated"])
                });
            }
        } else {
            enter("HAProxy", &mut |name| peers::haproxy(name, self));
        }
        if self.setup == Setup::Everyone {
            enter("twemproxy", &mut |name| peers::twemproxy(name, self));
            for (name, command) in &options.launched {
                enter(name, &mut |name| peers::launched(name, command, self));
            }
            for (name, port, pid) in &options.running {
                enter(name, &mut |name| {
                    peers::running(name, *port, *pid, self.cores)
                });
            }
        }
        all
    }

    pub fn threads(&self) -> usize {
        if self.setup == Setup::TwoThreads {
            2
        } else {
            1
        }
    }

    /// The authority to trust towards Redis, if that leg has TLS.
    pub fn upstream_ca(&self) -> Option<PathBuf> {
        (self.setup == Setup::TlsThroughout).then(|| self.redis.ca().cert())
    }

    /// A port that stays reserved as long as the arena.
    pub fn port(&mut self) -> u16 {
        self.ports.push(Port::reserve());
        self.ports[self.ports.len() - 1].number()
    }

    /// Fresh doors of the set-up's kind, one for each route.
    pub fn doors(&mut self) -> Vec<Door> {
        let count = if self.setup == Setup::ManyRoutes {
            ROUTES
        } else {
            1
        };
        let door = |_| match (self.port(), self.setup) {
            (port, Setup::Tls | Setup::TlsThroughout) => tls_door(port, &self.ca),
            (port, Setup::Unix) => Door::Unix(self.sockets.path().join(port.to_string())),
            (port, _) => Door::Tcp(port),
        };
        (0..count).map(door).collect()
    }

    fn masterline(&mut self, name: &str, binary: &Path, args: &[&str]) -> Contender {
        let doors = self.doors();
        let mut config = format!("admin = '$ADMIN'\nthreads = {}\n", self.threads());
        for (index, door) in doors.iter().enumerate() {
            config += &format!(
                "[[route]]\nmaster = '{}'\nsentinels = ['$SENTINEL']\n",
                self.master_name(index)
            );
            config += &match door {
                Door::Tcp(port) => format!("listen = '127.0.0.1:{port}'\n"),
                Door::Unix(path) => format!("listen = {path:?}\n"),
                Door::Tls(port, _) => {
                    let Identity { cert, key } = &self.identity;
                    format!(
                        "listen = '127.0.0.1:{port}'\n[route.tls]\ncert = {cert:?}\nkey = {key:?}\n"
                    )
                }
            };
        }
        if let Some(ca) = self.upstream_ca() {
            config +=
                &format!("[route.redis.tls]\nca = {ca:?}\n[route.sentinel.tls]\nca = {ca:?}\n");
        }
        let proxy = Proxy::builder(binary)
            .follow(&self.redis)
            .place(self.cores.place(self.threads()))
            .config(&config)
            .args(args)
            .start();
        Contender {
            admin: Some(proxy.admin_address()),
            ..Contender::new(name, doors, Some(proxy.usage()), proxy)
        }
    }

    /// Further routes lead to the same master, which Sentinel then monitors under further names.
    fn master_name(&self, route: usize) -> String {
        if route == 0 {
            return self.redis.name().into();
        }
        let master = self.redis.node(0);
        let monitor = format!(
            "SENTINEL MONITOR route{route} {} {} 1",
            master.host(),
            master.port()
        );
        let reply = self.redis.sentinel(0).run(&monitor);
        // A contender that started earlier may have added the name.
        assert!(
            reply == "OK" || reply.is_error("ERR Duplicate"),
            "{reply:?}"
        );
        format!("route{route}")
    }
}

pub fn masterline(options: &Options, redis: &Deployment) -> ProxyBuilder {
    Proxy::builder(&options.binary).follow(redis)
}

fn loopback(port: u16) -> Endpoint {
    Endpoint::tcp(format!("127.0.0.1:{port}"))
}

fn tls_door(port: u16, ca: &Ca) -> Door {
    Door::Tls(port, loopback(port).tls(ca.client_config(None)))
}
