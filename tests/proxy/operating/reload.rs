//! SIGHUP, and files that rotate under a running proxy.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use testkit::{
    Ca, Deployment, Endpoint, Identity, Load, PATIENCE, Port, Signal, scratch_dir, wait_until,
};

use super::{ADMIN, after_reload, complaints, is_listening, presenting, reload, route, try_reload};
use crate::proxy_for;

/// Publishes a version of a secret as Kubernetes does: in a new folder, behind one symlink.
fn publish(mount: &Path, version: &str, identity: &Identity, password: &str) {
    let folder = mount.join(version);
    fs::create_dir(&folder).unwrap();
    fs::copy(&identity.cert, folder.join("tls.crt")).unwrap();
    fs::copy(&identity.key, folder.join("tls.key")).unwrap();
    fs::write(folder.join("password"), password).unwrap();
    symlink(version, mount.join("..next")).unwrap();
    fs::rename(mount.join("..next"), mount.join("..data")).unwrap();
    for name in ["tls.crt", "tls.key", "password"] {
        if !mount.join(name).exists() {
            symlink(format!("..data/{name}"), mount.join(name)).unwrap();
        }
    }
}

#[test]
fn rotating_certificates_and_passwords_and_a_bad_reload_disturb_no_client() {
    let redis = (Deployment::builder()
        .replicas(0)
        .sentinels(1)
        .down_after(PATIENCE))
    .user("proxy", "old", "+@all")
    .sentinel_user("proxy", "old", "allchannels +@all")
    .start();
    let servers = [redis.node(0), redis.sentinel(0)];
    let set_user = |rule| {
        for server in servers {
            assert_eq!(server.run(&format!("ACL SETUSER proxy {rule}")), "OK");
        }
    };
    let (old_ca, new_ca, mount) = (Ca::generate(), Ca::generate(), scratch_dir());
    publish(mount.path(), "..1", &old_ca.issue_local(), "old");
    let [cert, key, password] = ["tls.crt", "tls.key", "password"].map(|it| mount.path().join(it));
    let login = format!("{{ username = 'proxy', password_file = {password:?} }}");
    let tls = presenting(&Identity { cert, key });
    let keys = format!("redis = {login}\nsentinel = {login}\n[route.tls]\n{tls}");
    let proxy = proxy_for(&redis).route(&keys).start();
    let trusting = |ca: &Ca| proxy.endpoint().tls(ca.client_config(None));
    let load = Load::builder(trusting(&old_ca)).start();

    set_user(">new");
    let rotate = || publish(mount.path(), "..2", &new_ca.issue_local(), "new");
    assert!(after_reload(&proxy, rotate).contains("reloaded"));
    assert_eq!(trusting(&new_ca).connect().run("PING"), "PONG");
    set_user("<old");
    for server in servers {
        let is_logged_in = || server.run("CLIENT LIST").text().contains("user=proxy");
        wait_until("the proxy to log in", is_logged_in);
        assert!(server.run("CLIENT KILL USER proxy").int() > 0);
        wait_until("the proxy to log in with the new password", is_logged_in);
    }
    load.wait_flowing();

    let mismatched = Identity {
        key: old_ca.issue_local().key,
        ..old_ca.issue_local()
    };
    let report = after_reload(&proxy, || publish(mount.path(), "..3", &mismatched, "new"));
    assert!(report.contains("does not fit"), "{report}");
    let report = try_reload(&proxy, "[[route]]\nlisen = 1");
    assert!(
        report.contains("nothing has changed") && report.contains("lisen"),
        "{report}"
    );
    assert_eq!(trusting(&new_ca).connect().run("PING"), "PONG");

    let mend = || publish(mount.path(), "..4", &new_ca.issue_local(), "new");
    assert!(after_reload(&proxy, mend).contains("reloaded"));
    assert_eq!(
        proxy.metric("masterline_last_reload_successful"),
        0.0,
        "the file is still bad"
    );

    load.wait_flowing();
    load.finish(&mut redis.node(0).client()).assert_flawless();
    assert!(
        !proxy.log().contains("password is wrong"),
        "{}",
        proxy.log()
    );
}

#[test]
fn a_rotated_ca_is_used_for_new_links() {
    let redis = Deployment::builder().replicas(0).sentinels(1).tls().start();
    let (stranger, root) = (Ca::generate(), redis.ca().cert());
    let proxy = proxy_for(&redis).route("redis.tls.ca = 'ca.pem'\nsentinel.tls.ca = 'ca.pem'");
    let proxy = proxy
        .file("ca.pem", fs::read(stranger.cert()).unwrap())
        .spawn();
    proxy.wait_log("CA did not sign");
    fs::copy(root, proxy.dir().join("ca.pem")).unwrap();
    proxy.wait_ready();
    assert_eq!(proxy.client().run("SET k v"), "OK");
}

#[test]
fn routes_come_move_and_go_while_another_keeps_its_clients() {
    let staying = Deployment::single();
    let other = Deployment::builder()
        .name("other")
        .replicas(0)
        .sentinels(1)
        .start();
    let base = format!("{ADMIN}{}", route(&staying, "$LISTEN"));
    // It starts out unnamed, as a first route often does.
    let proxy = proxy_for(&staying)
        .config(&base.replace("master = ", "# "))
        .start();
    let load = Load::builder(proxy.endpoint()).start();
    let (first, second) = (Port::reserve(), Port::reserve());
    let with_other = |port: &Port| format!("{base}{}", route(&other, &port.address()));

    reload(&proxy, &with_other(&first));
    let mut client = Endpoint::tcp(first.address()).connect();
    assert_eq!(client.run("SET k other"), "OK");
    assert_eq!(other.node(0).run("GET k"), "other");

    reload(&proxy, &with_other(&second));
    client.assert_closed();
    assert!(!is_listening(&first));
    let mut client = Endpoint::tcp(second.address()).connect();
    assert_eq!(client.run("GET k"), "other");

    reload(&proxy, &format!("{base}hold_timeout = '7s'"));
    client.assert_closed();
    assert!(!is_listening(&second));
    assert!(!proxy.get("/metrics").body.contains("route=\"other\""));
    wait_until("the proxy to leave the other sentinel", || {
        other.sentinel(0).run("CLIENT LIST").text().lines().count() == 1
    });

    load.wait_flowing();
    load.finish(&mut staying.node(0).client()).assert_flawless();
    assert_eq!(complaints(&proxy), [""; 0]);
}

#[test]
fn a_listener_that_drains_is_served_after_its_route_has_gone() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).route("").start();
    let mut client = proxy.client();
    assert_eq!(client.pipeline(&["MULTI", "INCR n"]), ["OK", "QUEUED"]);
    let moved = Port::reserve();
    reload(
        &proxy,
        &format!("{ADMIN}{}", route(&redis, &moved.address())),
    );
    proxy.signal(Signal::TERM);
    wait_until("the route to close", || !is_listening(&moved));
    assert_eq!(client.run("EXEC").items(), [1]);
    assert!(proxy.wait_exit().success());
}

#[test]
fn a_port_passes_to_another_master_and_its_clients_do_not() {
    let old = Deployment::single();
    let new = Deployment::builder()
        .name("new")
        .replicas(0)
        .sentinels(1)
        .start();
    let proxy = proxy_for(&old).route("").start();
    let mut client = proxy.client();
    assert_eq!(client.run("SET k old"), "OK");
    reload(&proxy, &format!("{ADMIN}{}", route(&new, "$LISTEN")));
    client.assert_closed();
    assert_eq!(proxy.client().run("SET k new"), "OK");
    assert_eq!(old.node(0).run("GET k"), "old");
    assert_eq!(new.node(0).run("GET k"), "new");
}

#[test]
fn turning_tls_on_ends_plain_clients() {
    let (redis, ca) = (Deployment::single(), Ca::generate());
    let proxy = proxy_for(&redis).route("").start();
    let mut plain = proxy.client();
    assert_eq!(plain.run("PING"), "PONG");
    let (route, identity) = (route(&redis, "$LISTEN"), presenting(&ca.issue_local()));
    reload(&proxy, &format!("{ADMIN}{route}[route.tls]\n{identity}"));
    plain.assert_closed();
    assert_eq!(
        proxy
            .endpoint()
            .tls(ca.client_config(None))
            .connect()
            .run("PING"),
        "PONG"
    );
}

#[test]
fn a_reload_that_fails_halfway_changes_nothing() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).route("").start();
    let mut client = proxy.client();
    let (free, busy) = (Port::reserve(), redis.node(0).address());
    let route = route(&redis, &free.address());
    let report = try_reload(&proxy, &format!("{ADMIN}{route}read_listen = '{busy}'"));
    assert!(
        report.contains(&format!("cannot listen on {busy}")),
        "{report}"
    );
    assert!(!is_listening(&free));
    assert_eq!(client.run("PING"), "PONG");
    assert_eq!(proxy.client().run("PING"), "PONG");
}

#[test]
fn limits_change_under_clients_and_threads_ask_for_a_restart() {
    let redis = Deployment::single();
    let proxy = proxy_for(&redis).route("").start();
    let mut client = proxy.client();
    assert_eq!(client.run("PING"), "PONG");
    let route = route(&redis, "$LISTEN");
    reload(
        &proxy,
        &format!("{ADMIN}threads = 2\n{route}limits.clients = 1"),
    );
    assert!(
        proxy
            .log()
            .contains("threads has changed, and that takes a restart")
    );
    wait_until("a second client to be refused", || {
        !proxy
            .client()
            .try_call(["PING"])
            .is_ok_and(|reply| reply == "PONG")
    });
    assert_eq!(client.run("PING"), "PONG");
}
