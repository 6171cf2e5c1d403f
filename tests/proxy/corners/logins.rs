//! A link never carries more rights than the client that gets it.

use testkit::{Port, server_lacks};

use super::lone_master;
use crate::proxy_for;

#[test]
fn a_hello_that_fails_after_logging_in_lends_that_login_to_nobody() {
    let redis = lone_master()
        .password("root")
        .user("admin", "good", "~* +@all")
        .start();
    let proxy = proxy_for(&redis).start();
    proxy
        .client()
        .run("HELLO 2 AUTH admin good AUTH nobody bad")
        .assert_error("WRONGPASS");
    proxy.client().run("ACL WHOAMI").assert_error("NOAUTH");
}

#[test]
fn strangers_stay_out_where_hello_is_renamed() {
    let redis = lone_master()
        .node_config("rename-command HELLO \"\"")
        .start();
    let proxy = proxy_for(&redis).start();
    let mut member = proxy.client();
    assert_eq!(
        member.pipeline(&["SET secret 1", "CONFIG SET requirepass pw"]),
        ["OK", "OK"]
    );
    let mut stranger = proxy.client();
    stranger.run("GET secret").assert_error("NOAUTH");
    assert_eq!(stranger.pipeline(&["AUTH pw", "GET secret"]), ["OK", "1"]);
}

/// Redis compares names only up to a NUL, so some of these are RESET, which needs no login.
#[test]
fn a_command_that_needs_no_login_lets_nobody_in() {
    let redis = lone_master().start();
    let proxy = proxy_for(&redis).start();
    let mut member = proxy.client();
    member.pipeline(&[
        "SET secret 1",
        "BLPOP nothing 0.01",
        "CONFIG SET requirepass pw",
    ]);
    let mut stranger = proxy.client();
    for suffix in 0..2000 {
        stranger.call([format!("reset\0{suffix}")]);
    }
    stranger.run("GET secret").assert_error("NOAUTH");
}

#[test]
fn a_client_may_log_in_again_after_its_password_is_replaced() {
    let redis = lone_master().user("app", "old", "~* +@all").start();
    let proxy = proxy_for(&redis).start();
    let mut client = proxy.client();
    assert_eq!(client.pipeline(&["AUTH app old", "PING"]), ["OK", "PONG"]);
    assert_eq!(redis.master().run("ACL SETUSER app resetpass >new"), "OK");
    client.run("AUTH app wrong").assert_error("WRONGPASS");
    assert_eq!(
        client.pipeline(&["AUTH app new", "ACL WHOAMI"]),
        ["OK", "app"]
    );
}

#[test]
fn a_crowd_that_logs_in_opens_few_links() {
    let redis = lone_master().password("pw").start();
    let proxy = proxy_for(&redis).start();
    let mut crowd: Vec<_> = (0..300).map(|_| proxy.client()).collect();
    crowd
        .iter_mut()
        .for_each(|client| client.send_all(&["AUTH pw", "PING"]));
    crowd
        .iter_mut()
        .for_each(|client| assert_eq!(client.read_many(2), ["OK", "PONG"]));
    proxy.wait_metric(r#"masterline_requests_total{command="ping"}"#, 300.0);
    let opened = proxy.metric("masterline_links_opened_total");
    assert!(opened < 30.0, "{opened} links");
}

#[test]
fn a_client_that_is_closed_during_its_exec_leaves_nothing_behind() {
    if server_lacks("HELLO inside MULTI", 6, 2) {
        return;
    }
    let redis = lone_master().start();
    let proxy = proxy_for(&redis).start();
    let mut direct = redis.master().client();
    let track = format!(
        "CLIENT TRACKING ON REDIRECT {}",
        direct.run("CLIENT ID").int()
    );
    let mut client = proxy.client();
    client.send_all(&["MULTI", &track, "HELLO 9 x", &track, "EXEC", "QUIT"]);
    client.read_to_end();
    let (mut victim, mut killer) = (proxy.client(), proxy.client());
    assert_eq!(
        killer.run(&format!("CLIENT KILL ID {}", victim.run("CLIENT ID").int())),
        1
    );
    assert_eq!(killer.run("PING"), "PONG");
}

#[test]
fn a_link_confirms_the_role_where_hello_is_renamed_and_the_proxy_has_no_password() {
    let redis = lone_master()
        .password("pw")
        .node_config("rename-command HELLO \"\"")
        .start();
    let proxy = proxy_for(&redis).route("hold_timeout = '500ms'").start();
    let closed = Port::reserve();
    assert_eq!(
        redis
            .master()
            .run(&format!("REPLICAOF 127.0.0.1 {}", closed.number())),
        "OK"
    );
    let mut client = proxy.client();
    assert_eq!(client.run("AUTH pw"), "OK");
    client.run("GET k").assert_error("LOADING");
}

#[test]
fn a_user_who_may_not_select_logs_in_to_the_database_that_is_selected() {
    let redis = lone_master().user("app", "pw", "~* +get").start();
    let proxy = proxy_for(&redis).start();
    let replies = proxy
        .client()
        .pipeline(&["SELECT 9", "SET k nine", "AUTH app pw", "GET k"]);
    assert_eq!(replies, ["OK", "OK", "OK", "nine"]);
}
