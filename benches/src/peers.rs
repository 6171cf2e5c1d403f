//! The other proxies, each with one worker and its usual settings.

use std::fs;
use std::path::PathBuf;

use testkit::{Deployment, Port, Process, Usage, scratch_dir};

use crate::contender::{Arena, Contender, Door};
use crate::cores::Cores;

const MAX_CLIENTS: u64 = 6000;
/// HAProxy wants two for each client, and some to spare.
pub const DESCRIPTORS: u64 = 2 * MAX_CLIENTS + 1000;

pub fn haproxy(name: &str, arena: &mut Arena) -> Contender {
    let (doors, admin) = (arena.doors(), format!("127.0.0.1:{}", arena.port()));
    let mut config = format!(
        "frontend metrics\n mode http\n bind {admin}\n http-request use-service prometheus-exporter\n"
    );
    for (index, door) in doors.iter().enumerate() {
        let bind = match door {
            Door::Tcp(port) => format!("127.0.0.1:{port}"),
            Door::Unix(path) => path.display().to_string(),
            Door::Tls(port, _) => {
                // HAProxy looks for the key under the certificate's name.
                let cert = arena.identity.cert.display();
                fs::copy(&arena.identity.key, format!("{cert}.key")).expect("cannot copy the key");
                format!("127.0.0.1:{port} ssl crt {cert}")
            }
        };
        let tls = arena
            .upstream_ca()
            .map(|ca| format!("ssl ca-file {}", ca.display()));
        config += &format!(
            "listen route{index}\n bind {bind}\n server master {} {}\n",
            arena.redis.node(0).address(),
            tls.unwrap_or_default()
        );
    }
    let process = start_haproxy(&config, arena.threads(), arena.cores);
    Contender {
        admin: Some(admin),
        ..Contender::new(name, doors, Some(process.usage()), process)
    }
}

/// HAProxy as it is commonly put in front of Sentinel: it asks each node whether it is the master.
pub fn checking_haproxy(redis: &Deployment, port: &Port, cores: &Cores) -> Process {
    let mut config = format!(
        "listen redis
            bind {}
            option tcp-check
            tcp-check send PING\\r\\n
            tcp-check expect string +PONG
            tcp-check send info\\ replication\\r\\n
            tcp-check expect string role:master
            tcp-check send QUIT\\r\\n
            tcp-check expect string +OK
            default-server check inter 1s on-marked-down shutdown-sessions\n",
        port.address()
    );
    for node in redis.nodes() {
        config += &format!(" server node{} {}\n", node.port(), node.address());
    }
    let haproxy = start_haproxy(&config, 1, cores);
    // It counts every node as up until its first check.
    haproxy.wait_alive("to rule out the replicas", || {
        haproxy.log().matches(" is DOWN").count() >= redis.nodes().len() - 1
    });
    haproxy
}

pub fn twemproxy(name: &str, arena: &mut Arena) -> Contender {
    let port = arena.port();
    let master = arena.redis.node(0).address();
    let config = format!(
        "pool:\n  listen: 127.0.0.1:{port}\n  redis: true\n  backlog: 4096\n  servers:\n   - {master}:1\n"
    );
    let mut command = arena.cores.place(1).command("nutcracker");
    command.args([
        "--stats-addr=127.0.0.1",
        &format!("--stats-port={}", arena.port()),
    ]);
    command.arg("--conf-file").arg(config_file(&config));
    let process = Process::spawn(name, command);
    Contender::new(name, vec![Door::Tcp(port)], Some(process.usage()), process)
}

pub fn launched(name: &str, line: &str, arena: &mut Arena) -> Contender {
    let port = arena.port();
    let mut command = arena.cores.place(1).command("sh");
    command.args(["-c", &format!("exec {line}")]);
    command
        .env("PORT", port.to_string())
        .env("MASTER_PORT", arena.redis.node(0).port().to_string());
    let process = Process::spawn(name, command);
    Contender::new(name, vec![Door::Tcp(port)], Some(process.usage()), process)
}

pub fn running(name: &str, port: u16, pid: u32, cores: &Cores) -> Contender {
    cores.pin(pid);
    Contender::new(name, vec![Door::Tcp(port)], Some(Usage::of(pid)), ())
}

fn start_haproxy(sections: &str, threads: usize, cores: &Cores) -> Process {
    let config = format!(
        "global
            nbthread {threads}
            maxconn {MAX_CLIENTS}
        defaults
            mode tcp
            timeout connect 5s
            timeout client 10m
            timeout server 10m
        {sections}"
    );
    let mut command = cores.place(threads).command("haproxy");
    command.args(["-db", "-f"]).arg(config_file(&config));
    Process::spawn("HAProxy", command)
}

/// The file stays until the kit clears its scratch folders at exit.
fn config_file(text: &str) -> PathBuf {
    let file = scratch_dir().keep().join("config");
    fs::write(&file, text).expect("cannot write a config file");
    file
}
