//! Turns a document into a [`Config`]: reads the files that it names, and applies the rules that
//! span several settings.

use std::collections::HashSet;
use std::env;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use super::document::{ClientTlsTable, LegTable, LimitsTable, RouteTable, ServerTlsTable};
use super::error::invalid;
use super::file::read_text;
use super::value::Size;
use super::{
    ClientTls, Config, ConfigError, Credentials, Document, Endpoint, Identity, Leg, Pem, Route,
    Secret, ServerTls,
};
use crate::policy::Limits;

const MOST_THREADS: usize = 256;
const MOST_ROUTES: usize = 1000;

impl Document {
    pub fn resolve(&self) -> Result<Config, ConfigError> {
        if !(1..=MOST_THREADS).contains(&self.threads) {
            return invalid(format!("threads must be from 1 to {MOST_THREADS}"));
        }
        if !(1..=MOST_ROUTES).contains(&self.routes.len()) {
            return invalid(format!("there must be from 1 to {MOST_ROUTES} routes"));
        }
        let routes = self.routes.iter().map(|table| {
            self.route(table).map_err(|error| match &table.master {
                Some(master) => error.within(format!("route {master:?}")),
                None => error,
            })
        });
        let config = Config {
            admin: self.admin.clone(),
            threads: self.threads,
            log_format: self.log_format,
            drain_timeout: self.drain_timeout.0,
            routes: routes.collect::<Result<_, _>>()?,
        };
        check_distinct(&config)?;
        Ok(config)
    }

    fn route(&self, table: &RouteTable) -> Result<Route, ConfigError> {
        let master = table.master.as_deref().map(str::trim);
        if master.is_some_and(|name| name.is_empty() || name.contains(char::is_control)) {
            return invalid("master must be a name that Sentinel monitors, such as \"mymaster\"");
        }
        if table.sentinels.is_empty() || table.sentinels.iter().any(|at| at.port == 0) {
            return invalid("sentinels needs at least one address, and none with port 0");
        }
        let tls = table.tls.as_ref().map(|tls| self.server_tls(tls));
        let route = Route {
            master: master.map(str::to_owned),
            sentinels: table.sentinels.clone(),
            listen: self.endpoint(&table.listen),
            read_listen: table.read_listen.as_ref().map(|at| self.endpoint(at)),
            socket_mode: table.socket_mode.0,
            hold_timeout: table.hold_timeout.map(|span| span.0),
            max_replica_lag: table.max_replica_lag.0,
            in_doubt: table.in_doubt,
            split_brain_guard: table.split_brain_guard,
            durability: table.durability,
            allow_passwordless_remote: table.allow_passwordless_remote,
            limits: limits(&table.limits),
            tls: tls.transpose().map_err(|e| e.within("[route.tls]"))?,
            redis: (self.leg(&table.redis)).map_err(|e| e.within("[route.redis]"))?,
            sentinel: (self.leg(&table.sentinel)).map_err(|e| e.within("[route.sentinel]"))?,
        };
        if !table.lend_certificate {
            check_lending(&route)?;
        }
        Ok(route)
    }

    fn endpoint(&self, endpoint: &Endpoint) -> Endpoint {
        match endpoint {
            Endpoint::Unix(path) => Endpoint::Unix(self.directory.join(path)),
            tcp => tcp.clone(),
        }
    }

    fn leg(&self, table: &LegTable) -> Result<Leg, ConfigError> {
        let username = table.username.clone().filter(|name| !name.is_empty());
        let credentials = match (username, self.password(table)?) {
            (username, Some(password)) => Some(Credentials { username, password }),
            (Some(_), None) => return invalid("username is set, and no password is"),
            (None, None) => None,
        };
        let tls = table.tls.as_ref().map(|tls| self.client_tls(tls));
        Ok(Leg {
            credentials,
            tls: tls.transpose()?,
        })
    }

    fn password(&self, table: &LegTable) -> Result<Option<Secret>, ConfigError> {
        let password = match (&table.password, &table.password_file, &table.password_env) {
            (password, None, None) => {
                return Ok(password.clone().filter(|text| !text.expose().is_empty()));
            }
            (None, Some(path), None) => password_in(&self.directory.join(path))?,
            (None, None, Some(name)) => match env::var(name) {
                Ok(password) if !password.is_empty() => password,
                // Without the name, in whose place a template may have put the password.
                _ => return invalid("password_env does not name a variable that is set"),
            },
            _ => return invalid("set only one of password, password_file and password_env"),
        };
        Ok(Some(password.into()))
    }

    fn server_tls(&self, table: &ServerTlsTable) -> Result<ServerTls, ConfigError> {
        Ok(ServerTls {
            identity: self.identity(&table.cert, &table.key)?,
            client_ca: self.optional_pem(&table.client_ca)?,
        })
    }

    fn client_tls(&self, table: &ClientTlsTable) -> Result<ClientTls, ConfigError> {
        let verify_name = table.verify_name.unwrap_or(true);
        if !verify_name && (table.ca.is_none() || table.server_name.is_some()) {
            return invalid("verify_name = false needs a ca of your own, and no server_name");
        }
        Ok(ClientTls {
            ca: self.optional_pem(&table.ca)?,
            identity: match (&table.cert, &table.key) {
                (Some(cert), Some(key)) => Some(self.identity(cert, key)?),
                (None, None) => None,
                _ => return invalid("a client certificate needs both cert and key"),
            },
            server_name: table.server_name.clone(),
            verify_name,
        })
    }

    fn identity(&self, cert: &Path, key: &Path) -> Result<Identity, ConfigError> {
        Ok(Identity {
            cert: self.pem(cert)?,
            key: self.pem(key)?,
        })
    }

    fn optional_pem(&self, path: &Option<PathBuf>) -> Result<Option<Pem>, ConfigError> {
        path.as_ref().map(|path| self.pem(path)).transpose()
    }

    fn pem(&self, path: &Path) -> Result<Pem, ConfigError> {
        let path = self.directory.join(path);
        let text = without_mark(&read_text(&path)?).to_owned().into();
        Ok(Pem { path, text })
    }
}

/// Editors add a line break, and on Windows a byte order mark. Neither is part of the password.
fn password_in(path: &Path) -> Result<String, ConfigError> {
    let text = read_text(path)?;
    let password = without_mark(&text).trim_end_matches(['\r', '\n']);
    if password.is_empty() || password.contains('\n') {
        let path = path.display();
        return invalid(format!("{path} must hold one line, the password"));
    }
    Ok(password.to_owned())
}

fn without_mark(text: &str) -> &str {
    text.trim_start_matches('\u{feff}')
}

fn limits(table: &LimitsTable) -> Limits {
    let default = Limits::default();
    let bytes = |size: Option<Size>, default| size.map_or(default, |size| size.0);
    Limits {
        clients: table.clients.map_or(default.clients, usize::from),
        request: bytes(table.request, default.request),
        held: bytes(table.held, default.held),
        client_backlog: bytes(table.client_backlog, default.client_backlog),
        total_backlog: bytes(table.total_backlog, default.total_backlog),
        scripts: bytes(table.scripts, default.scripts),
        ..default
    }
}

/// Every client's requests reach Redis under the proxy's certificate. Redis would refuse a local
/// process that has none, so loopback is no exception; a socket's permissions are.
fn check_lending(route: &Route) -> Result<(), ConfigError> {
    let lends = (route.redis.tls.as_ref()).is_some_and(|tls| tls.identity.is_some());
    if !lends || route.verifies_clients() {
        return Ok(());
    }
    let is_open = |at: &Endpoint| matches!(at, Endpoint::Tcp(_)) || route.socket_mode & 0o002 != 0;
    match route.listeners().find(|(at, _)| is_open(at)) {
        Some((at, _)) => invalid(format!(
            "anyone who can connect to {at} would reach Redis with the client certificate in \
             [route.redis.tls]; set client_ca in [route.tls], listen on a Unix socket that is \
             closed to others, or set lend_certificate = true"
        )),
        None => Ok(()),
    }
}

fn check_distinct(config: &Config) -> Result<(), ConfigError> {
    let admin = Endpoint::Tcp(config.admin.clone());
    let mut endpoints = vec![&admin];
    let mut masters = HashSet::new();
    for route in &config.routes {
        if route.master.is_none() && config.routes.len() > 1 {
            return invalid("with several routes, each needs a master");
        }
        if !masters.insert(route.name()) {
            return invalid(format!("two routes have the master {:?}", route.name()));
        }
        for (at, _) in route.listeners() {
            if let Some(other) = endpoints.iter().find(|other| may_overlap(at, other)) {
                return invalid(format!("two listeners overlap: {other} and {at}"));
            }
            endpoints.push(at);
        }
    }
    Ok(())
}

/// The kernel is no judge of this: in a reload or a takeover it would let them share the clients.
fn may_overlap(one: &Endpoint, other: &Endpoint) -> bool {
    let specific = |host: &str| {
        let ip = host.parse::<IpAddr>().ok()?.to_canonical();
        (!ip.is_unspecified()).then_some(ip)
    };
    match (one, other) {
        (Endpoint::Tcp(one), Endpoint::Tcp(other)) if one.port == other.port && one.port != 0 => {
            let ips = specific(&one.host).zip(specific(&other.host));
            ips.is_none_or(|(one, other)| one == other)
        }
        (Endpoint::Unix(one), Endpoint::Unix(other)) if one.file_name() == other.file_name() => {
            let folder = |path: &Path| Path::new(".").join(path.parent()?).canonicalize().ok();
            one == other || folder(one).is_some_and(|it| Some(it) == folder(other))
        }
        _ => false,
    }
}
