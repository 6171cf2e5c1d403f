//! Where the proxy's own credentials come from, and where they must not go.

use std::io::{Read, Write};
use std::net::TcpStream;

use testkit::{Deployment, PATIENCE, ProxyBuilder};

use super::{complaints, least_acls, run};
use crate::proxy_for;

fn secured() -> Deployment {
    let [redis_rules, sentinel_rules] = least_acls();
    (Deployment::builder()
        .replicas(0)
        .sentinels(1)
        .down_after(PATIENCE))
    .password("redis-secret")
    .sentinel_password("sentinel-secret")
    .user("checker", "checker-secret", &redis_rules)
    .sentinel_user("watcher", "watcher-secret", &sentinel_rules)
    .start()
}

fn from_file(redis: &Deployment) -> ProxyBuilder {
    proxy_for(redis).route("redis.password = 'redis-secret'\nsentinel.password = 'sentinel-secret'")
}

#[test]
fn credentials_come_from_the_file_variables_or_secret_files() {
    let redis = secured();
    let from_variables = proxy_for(&redis)
        .route("redis.password_file = 'overridden'\nsentinel.password = 'overridden'")
        .env("MASTERLINE_REDIS_PASSWORD", "redis-secret")
        .env("MASTERLINE_SENTINEL_PASSWORD", "sentinel-secret");
    // Without a master's name, which takes one more of the documented rights.
    let from_secret_files = (proxy_for(&redis).bare())
        .args([
            "--sentinel",
            "$SENTINEL",
            "--listen",
            "$LISTEN",
            "--admin",
            "$ADMIN",
        ])
        .file("one", "checker-secret\r\n")
        .file("two", "watcher-secret")
        .env("MASTERLINE_REDIS_USERNAME", "checker")
        .env("MASTERLINE_REDIS_PASSWORD_FILE", "one")
        .env("MASTERLINE_SENTINEL_USERNAME", "watcher")
        .env("MASTERLINE_SENTINEL_PASSWORD_FILE", "two");
    for builder in [from_file(&redis), from_variables, from_secret_files] {
        let proxy = builder.start();
        let mut client = proxy.endpoint().password("redis-secret").connect();
        assert_eq!(client.run("SET k v"), "OK");
        assert_eq!(complaints(&proxy), [""; 0]);
    }
}

#[test]
fn the_proxy_never_logs_a_client_in_with_its_own_credentials() {
    let redis = secured();
    let proxy = from_file(&redis).start();
    proxy.client().run("GET k").assert_error("NOAUTH");
}

#[test]
fn the_admin_port_only_reads_and_nothing_shows_a_secret() {
    let redis = secured();
    let proxy = from_file(&redis).args(["--log-level", "debug"]).start();
    let mut client = proxy.endpoint().password("redis-secret").connect();
    client
        .run("AUTH app mistyped-secret")
        .assert_error("WRONGPASS");

    let file = proxy.dir().join("proxy.toml");
    let mut shown = vec![proxy.log()];
    for subcommand in ["check", "status"] {
        shown.push(run(&[subcommand, "--config", file.to_str().unwrap()], &[]).stdout);
    }
    shown.extend(["/status", "/metrics"].map(|path| proxy.get(path).body));
    for text in shown {
        assert!(
            text.contains("mymaster") && !text.contains("-secret"),
            "{text}"
        );
    }
    for method in ["POST", "PUT", "DELETE"] {
        let mut admin = TcpStream::connect(proxy.admin_address()).unwrap();
        let request =
            format!("{method} /status HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
        admin.write_all(request.as_bytes()).unwrap();
        let mut response = String::new();
        admin.read_to_string(&mut response).unwrap();
        assert!(response.starts_with("HTTP/1.1 405"), "{response}");
    }
}
