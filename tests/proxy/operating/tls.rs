//! TLS on all three legs.

use testkit::{Ca, Deployment, Load, server_version};

use super::{complaints, least_acls, presenting};
use crate::proxy_for;

#[test]
fn a_failover_under_load_with_tls_and_the_least_acls_on_every_leg_is_flawless() {
    let [redis_rules, sentinel_rules] = least_acls();
    // Before 7.0 Sentinel takes these rules for subcommands too, but before 6.2 it has no users.
    assert!(
        server_version().at_least(6, 2),
        "this needs Sentinel's ACLs"
    );
    let redis = (Deployment::builder().mutual_tls())
        .password("root-pw")
        .sentinel_password("sentinel-root-pw")
        .user("app", "app-pw", "~* +@read +@write")
        .user("checker", "checker-pw", &redis_rules)
        .sentinel_user("watcher", "watcher-pw", &sentinel_rules)
        .start();
    let (servers, clients) = (Ca::generate(), Ca::generate());
    let upstream = format!(
        "ca = {:?}\n{}",
        redis.ca().cert(),
        presenting(&redis.ca().issue_local())
    );
    let proxy = proxy_for(&redis)
        .route(&format!(
            "[route.tls]\n{}client_ca = {:?}\n\
             [route.redis]\nusername = 'checker'\npassword_file = 'checker'\n\
             [route.redis.tls]\n{upstream}\
             [route.sentinel]\nusername = 'watcher'\npassword_env = 'WATCHER'\n\
             [route.sentinel.tls]\n{upstream}",
            presenting(&servers.issue_local()),
            clients.cert(),
        ))
        .file("checker", "checker-pw\n")
        .env("WATCHER", "watcher-pw")
        .start();
    let tls = servers.client_config(Some(&clients.issue(&["app"])));
    let load = Load::builder(proxy.endpoint().tls(tls).user("app", "app-pw")).start();
    assert_eq!(complaints(&proxy), [""; 0]);

    let master = redis.failover(1);
    redis.wait_settled();
    load.wait_flowing();
    load.finish(&mut master.client()).assert_flawless();

    assert_eq!(proxy.metric("masterline_failovers_total"), 1.0);
    for server in redis.nodes().iter().chain(redis.sentinels()) {
        for denial in server.run("ACL LOG").items() {
            assert_eq!(*denial.field("username"), "app", "{denial:?}");
        }
    }
}

#[test]
fn large_values_cross_tls_whole() {
    let redis = Deployment::builder()
        .replicas(0)
        .sentinels(1)
        .down_after(testkit::PATIENCE)
        .tls()
        .start();
    let (ca, root) = (redis.ca(), redis.ca().cert());
    let identity = presenting(&ca.issue_local());
    let keys =
        format!("redis.tls.ca = {root:?}\nsentinel.tls.ca = {root:?}\n[route.tls]\n{identity}");
    let proxy = proxy_for(&redis).route(&keys).start();
    let mut client = proxy.endpoint().tls(ca.client_config(None)).connect();
    let mut random = fastrand::Rng::with_seed(1);
    for size in [1, 16_384, 70_000, 8 << 20] {
        let mut value = vec![0; size];
        random.fill(&mut value);
        assert_eq!(client.call([b"SET", &b"k"[..], &value]), "OK");
        assert!(client.run("GET k").bytes() == value, "{size} bytes");
    }
}

#[test]
fn certificates_without_addresses_verify_when_sentinel_announces_addresses() {
    let redis = Deployment::builder().replicas(0).sentinels(1).tls().start();
    let named = redis.ca().issue(&["redis.test", "localhost"]);
    // Before Redis 7.0 CONFIG SET takes one parameter, so the key is replaced in its file.
    let key_file = redis.node(0).run("CONFIG GET tls-key-file");
    std::fs::copy(&named.key, key_file.field("tls-key-file").text()).unwrap();
    let set = format!("CONFIG SET tls-cert-file {}", named.cert.display());
    assert_eq!(redis.node(0).run(&set), "OK");
    let root = redis.ca().cert();
    let with = |keys: &str, ca| {
        let keys = format!("sentinel.tls.ca = {root:?}\n[route.redis.tls]\nca = {ca:?}\n{keys}");
        proxy_for(&redis).route(&keys)
    };
    for keys in ["server_name = 'redis.test'", "verify_name = false"] {
        assert_eq!(with(keys, &root).start().client().run("SET k v"), "OK");
    }
    with("", &root).spawn().wait_log("see server_name");
    let stranger = Ca::generate();
    with("verify_name = false", &stranger.cert())
        .spawn()
        .wait_log("CA did not sign");
}

#[test]
fn without_a_ca_the_system_roots_are_trusted() {
    let redis = Deployment::builder().replicas(0).sentinels(1).tls().start();
    let proxy = proxy_for(&redis).route("[route.redis.tls]\n[route.sentinel.tls]");
    let proxy = proxy
        .env("SSL_CERT_FILE", redis.ca().cert().to_str().unwrap())
        .start();
    assert_eq!(proxy.client().run("SET k v"), "OK");
}

#[test]
fn a_client_that_never_shakes_hands_delays_nobody() {
    let (redis, ca) = (Deployment::single(), Ca::generate());
    let keys = format!("[route.tls]\n{}", presenting(&ca.issue_local()));
    let proxy = proxy_for(&redis).route(&keys).start();
    let mut silent = proxy.client();
    drop(proxy.client());
    let mut client = proxy.endpoint().tls(ca.client_config(None)).connect();
    assert_eq!(client.run("PING"), "PONG");
    assert_eq!(
        complaints(&proxy),
        [""; 0],
        "a TCP health check is no fault"
    );
    silent.assert_closed();
}

#[test]
fn the_expiry_of_a_certificate_is_read() {
    let ca = Ca::generate();
    let path = ca.issue_local().cert;
    let text = std::fs::read_to_string(&path).unwrap().into();
    let expiry = masterline::net::expiry(&masterline::config::Pem { path, text });
    assert_eq!(
        expiry,
        humantime::parse_rfc3339("4096-01-01T00:00:00Z").ok()
    );
}
