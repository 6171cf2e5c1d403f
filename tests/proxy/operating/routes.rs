//! Many routes in one process, and Unix sockets.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use testkit::{Deployment, Endpoint, Load, PATIENCE, Port, Signal, scratch_dir};

use super::{ADMIN, reload, route};
use crate::proxy_for;

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn one_routes_outage_leaves_the_other_alone() {
    let steady = Deployment::single();
    let failing = Deployment::builder()
        .name("failing")
        .replicas(0)
        .sentinels(1);
    let (failing, port) = (failing.down_after(PATIENCE).start(), Port::reserve());
    let (first, second) = (route(&steady, "$LISTEN"), route(&failing, &port.address()));
    let config = format!("{ADMIN}{first}{second}hold_timeout = '1s'");
    let proxy = proxy_for(&steady).config(&config).start();
    let mut client = Endpoint::tcp(port.address()).connect();
    assert_eq!(client.run("SET where failing"), "OK");
    assert_eq!(failing.node(0).run("GET where"), "failing");
    assert_eq!(proxy.client().run("EXISTS where"), 0);

    let load = Load::builder(proxy.endpoint()).start();
    failing.sentinel(0).freeze();
    failing.node(0).kill();
    client.run("GET where").assert_error("LOADING");
    load.wait_flowing();
    assert_eq!(proxy.get("/readyz").status, 200);
    load.finish(&mut steady.node(0).client()).assert_flawless();

    // Nor does it keep a new process from serving the other.
    proxy.respawn();
    proxy.wait_listening();
    assert_eq!(proxy.client().run("SET k v"), "OK");
}

#[test]
fn a_unix_socket_has_its_mode_and_goes_with_the_process() {
    let redis = Deployment::single();
    let config = format!("{ADMIN}{}", route(&redis, "unix:redis.sock"));
    let proxy = proxy_for(&redis).config(&config).start();
    let path = proxy.dir().join("redis.sock");
    assert_eq!(mode(&path), 0o660);
    let mut client = Endpoint::unix(&path).connect();
    assert_eq!(client.run("SET k v"), "OK");

    reload(&proxy, &format!("{config}socket_mode = '0600'"));
    assert_eq!(mode(&path), 0o600);
    assert_eq!(client.run("GET k"), "v");

    // A crash leaves the file behind, and the next start replaces it.
    proxy.respawn();
    proxy.wait_ready();
    assert_eq!(Endpoint::unix(&path).connect().run("GET k"), "v");

    proxy.signal(Signal::TERM);
    assert!(proxy.wait_exit().success());
    assert!(!path.exists());
}

#[test]
fn a_file_in_the_sockets_place_is_left_alone() {
    let (redis, dir) = (Deployment::single(), scratch_dir());
    let path = dir.path().join("notes");
    fs::write(&path, "precious").unwrap();
    let config = format!("{ADMIN}{}", route(&redis, path.to_str().unwrap()));
    let proxy = proxy_for(&redis)
        .config(&config)
        .args(["--takeover"])
        .spawn();
    assert_eq!(proxy.wait_exit().code(), Some(1));
    assert!(proxy.log().contains("not a socket"));
    assert_eq!(fs::read_to_string(&path).unwrap(), "precious");
}
