//! A wrong CA, name, password or ACL right gives one message that names the cause, on each leg.

use std::thread::sleep;
use std::time::Duration;

use testkit::{Ca, Deployment, Endpoint, PATIENCE, Proxy};

use super::{complaints, least_acls, presenting};
use crate::{BINARY, proxy_for};

/// Several retries fit into this, and none of them may repeat the message.
const WATCH: Duration = Duration::from_secs(3);

fn secured() -> Deployment {
    let [redis_rules, sentinel_rules] = least_acls();
    (Deployment::builder()
        .replicas(0)
        .sentinels(1)
        .down_after(PATIENCE)
        .mutual_tls())
    .password("root")
    .sentinel_password("root")
    .user("proxy", "right", &redis_rules)
    .sentinel_user("proxy", "right", &sentinel_rules)
    .user("weak", "right", "-@all +ping")
    .sentinel_user("weak", "right", "-@all +ping")
    .start()
}

#[track_caller]
fn assert_one_message_each(cases: &[(Proxy, Vec<String>)]) {
    for (proxy, _) in cases {
        proxy.wait_alive("to complain", || !complaints(proxy).is_empty());
    }
    sleep(WATCH);
    let faults: Vec<_> = (cases
        .iter()
        .map(|(proxy, causes)| (complaints(proxy), causes)))
    .filter(|(lines, causes)| lines.len() != 1 || !causes.iter().all(|it| lines[0].contains(it)))
    .collect();
    assert!(faults.is_empty(), "{faults:#?}");
}

/// Spoils one thing at a time on the leg `spoilt`, whose server is at `address`.
fn spoil(redis: &Deployment, [spoilt, sound]: [&str; 2], address: &str) {
    let stranger = Ca::generate();
    let (root, identity) = (
        format!("{:?}", redis.ca().cert()),
        presenting(&redis.ca().issue_local()),
    );
    let login = "username = 'proxy'\npassword = 'right'\n";
    let tls = |leg| format!("[route.{leg}.tls]\nca = {root}\n{identity}");
    let leg = |leg| format!("[route.{leg}]\n{login}{}", tls(leg));
    let right = leg(spoilt);
    let cases = [
        (
            right.replace(&root, &format!("{:?}", stranger.cert())),
            "CA did not sign",
        ),
        (format!("{right}server_name = 'other.test'"), "other.test"),
        (
            right.replace(&identity, ""),
            "requires a client certificate",
        ),
        (
            right.replace(&identity, &presenting(&stranger.issue_local())),
            "does not trust",
        ),
        (right.replace(&tls(spoilt), ""), "wants TLS"),
        (right.replace("'right'", "'wrong'"), "password is wrong"),
        (right.replace("'proxy'", "'weak'"), "NOPERM"),
    ];
    let cases = cases.map(|(keys, cause)| {
        let keys = format!("lend_certificate = true\n{}{keys}", leg(sound));
        let proxy = proxy_for(redis).route(&keys).spawn();
        // One at a time, so that their start-up does not starve each other into timeouts.
        proxy.wait_log(cause);
        (proxy, vec![cause.into(), address.into()])
    });
    assert_one_message_each(&cases);
}

#[test]
fn towards_redis() {
    let redis = secured();
    spoil(&redis, ["redis", "sentinel"], &redis.node(0).address());
}

#[test]
fn towards_sentinel() {
    let redis = secured();
    spoil(&redis, ["sentinel", "redis"], &redis.sentinel(0).address());
}

#[test]
fn a_wrong_master_name_a_missing_password_and_tls_to_a_plain_port() {
    let (open, ca) = (Deployment::single(), Ca::generate());
    let closed = Deployment::builder()
        .replicas(0)
        .sentinels(1)
        .sentinel_password("pw")
        .start();
    let misnamed = Proxy::builder(BINARY).follow_at(&open.sentinel(0).address(), "mymastr");
    let too_secure = proxy_for(&open).route(&format!("sentinel.tls.ca = {:?}", ca.cert()));
    assert_one_message_each(&[
        (misnamed.spawn(), vec!["mymastr".into(), "mymaster".into()]),
        (proxy_for(&closed).spawn(), vec!["NOAUTH".into()]),
        (too_secure.spawn(), vec!["speak TLS".into()]),
    ]);
}

#[test]
fn towards_clients() {
    let redis = Deployment::single();
    let (ca, stranger) = (Ca::generate(), Ca::generate());
    let (ours, theirs) = (ca.issue_local(), stranger.issue_local());
    let misnamed = ca.issue(&["other.test"]);
    let cases = [
        (
            &ours,
            Some(ca.client_config(None)),
            "showed no client certificate",
        ),
        (
            &ours,
            Some(ca.client_config(Some(&theirs))),
            "CA did not sign",
        ),
        (
            &ours,
            Some(stranger.client_config(Some(&ours))),
            "does not trust",
        ),
        (
            &misnamed,
            Some(ca.client_config(Some(&ours))),
            "check its names",
        ),
        (&ours, None, "does not speak TLS"),
    ];
    let cases = cases.map(|(identity, tls, cause)| {
        let keys = format!(
            "[route.tls]\n{}client_ca = {:?}",
            presenting(identity),
            ca.cert()
        );
        let proxy = proxy_for(&redis).route(&keys).start();
        let endpoint = tls.into_iter().fold(proxy.endpoint(), Endpoint::tls);
        for _ in 0..3 {
            let reply = endpoint
                .try_connect()
                .and_then(|mut it| it.try_call(["SET", "k", "v"]));
            assert!(reply.is_err(), "{cause}: {reply:?}");
        }
        (proxy, vec![cause.into()])
    });
    assert_one_message_each(&cases);
    assert_eq!(redis.node(0).calls("set"), 0);
}

#[test]
fn a_client_hears_of_its_own_wrong_password_or_right_from_redis() {
    let redis = Deployment::builder()
        .replicas(0)
        .sentinels(1)
        .password("root");
    let redis = redis.user("app", "right", "~* +get").start();
    let proxy = proxy_for(&redis).route("redis.password = 'root'").start();
    let mut client = proxy.client();
    client.run("AUTH app wrong").assert_error("WRONGPASS");
    assert_eq!(client.run("AUTH app right"), "OK");
    client.run("SET k v").assert_error("NOPERM");
}
