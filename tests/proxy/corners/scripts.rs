//! The proxy remembers the scripts that Redis has accepted, and no others.

use testkit::{Client, Deployment, Proxy, encode, wait_until};

use super::lone_master;
use crate::proxy_for;

/// Restarts the master, which empties its script cache, and waits until the proxy serves it.
fn restart(redis: &Deployment, proxy: &Proxy) {
    redis.master().restart_empty();
    wait_until("the restart to be recorded", || {
        proxy.get("/status").body.contains("\"empty_restart\"")
    });
}

fn digest(redis: &Deployment, body: &str) -> String {
    let command = ["EVAL", "return redis.sha1hex(ARGV[1])", "0", body];
    redis.master().client().call(command).text()
}

fn send_whole_transaction(client: &mut Client, command: &[&str]) {
    client.send_raw(&[encode(["MULTI"]), encode(command), encode(["EXEC"])].concat());
    client.read_many(3);
}

#[test]
fn a_script_that_redis_turns_down_displaces_no_other() {
    let redis = lone_master()
        .user("guest", "pw", "+multi +exec +discard")
        .start();
    let proxy = proxy_for(&redis)
        .route("[route.limits]\nscripts = '1KiB'")
        .start();
    let [mut author, mut guest] = [(); 2].map(|()| proxy.client());
    assert_eq!(guest.run("AUTH guest pw"), "OK");
    // No two of these fit.
    let padded = |code: &str| format!("{code} -- {}", "x".repeat(600));
    let kept = author.call(["SCRIPT", "LOAD", &padded("return 1")]).text();
    let (valid, broken) = (padded("return 2"), padded("not lua"));

    for (client, body) in [(&mut guest, &valid), (&mut author, &broken)] {
        for command in [["SCRIPT", "LOAD", body], ["EVAL", body, "0"]] {
            assert!(client.call(command).error_code().is_some());
            send_whole_transaction(client, &command);
            client.run("MULTI");
            client.call(command);
            client.run("EXEC");
        }
    }
    author.call(["EVAL", &valid, "1"]).assert_error("ERR");
    author.run("MULTI");
    author.call(["SCRIPT", "LOAD", &valid]);
    assert_eq!(author.run("DISCARD"), "OK");

    restart(&redis, &proxy);
    assert_eq!(author.call(["EVALSHA", &kept, "0"]), 1);
    assert_eq!(proxy.metric("masterline_scripts_evicted_total"), 0.0);
}

#[test]
fn a_script_that_redis_may_have_is_remembered_whatever_its_reply() {
    let redis = lone_master().start();
    let proxy = proxy_for(&redis).start();
    let mut client = proxy.client();
    let bodies = [
        "return redis.error_reply('not now')",
        "return redis.call('incrby', 'n', 'x')",
        "return string.rep('x', 1000000)",
    ];
    let mut digests = Vec::new();
    for body in bodies {
        let [alone, whole, stepwise] = [1, 2, 3].map(|form| format!("{body} -- {form}"));
        client.send_raw(&[encode(["GET", "k"]), encode(["EVAL", &alone, "0"])].concat());
        client.read_many(2);
        send_whole_transaction(&mut client, &["EVAL", &whole, "0"]);
        client.run("MULTI");
        client.call(["EVAL", &stepwise, "0"]);
        client.run("EXEC");
        digests.extend([alone, whole, stepwise].map(|body| digest(&redis, &body)));
    }
    let endless = "while true do end";
    digests.push(digest(&redis, endless));
    redis.master().run("CONFIG SET lua-time-limit 1");
    client.send(["EVAL", endless, "0"]);
    wait_until("the script to run", || {
        redis.master().run("PING").is_error("BUSY")
    });
    redis.master().kill();
    client.read().assert_error("INDOUBT");

    restart(&redis, &proxy);
    let exists = client.run(&format!("SCRIPT EXISTS {}", digests.join(" ")));
    assert_eq!(exists.items(), [1; 10]);
}

#[test]
fn a_client_with_a_replaced_password_does_not_keep_its_users_scripts_from_loading() {
    let redis = lone_master().user("app", "new", "~* +@all").start();
    let proxy = proxy_for(&redis).start();
    let [mut old, mut new] = [(); 2].map(|()| proxy.client());
    assert_eq!(redis.master().run("ACL SETUSER app >old"), "OK");
    assert_eq!(old.run("AUTH app old"), "OK");
    let kept = old.call(["SCRIPT", "LOAD", "return 1"]).text();
    assert_eq!(new.run("AUTH app new"), "OK");
    assert_eq!(old.call(["EVAL", "return 2", "0"]), 2);
    assert_eq!(old.run("SELECT 1"), "OK");
    drop((old, new));

    restart(&redis, &proxy);
    assert_eq!(proxy.client().call(["EVALSHA", &kept, "0"]), 1);
}
