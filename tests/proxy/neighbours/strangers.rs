//! Clients without the password write and never read. They are closed, and cost next to nothing.

use std::io::ErrorKind;

use testkit::{encode, wait_for};

use super::{MIB, Street, flood, set};
use crate::corners::lone_master;

fn locked_street(limits: &str) -> Street {
    Street::on(
        lone_master().password("pw").start(),
        |endpoint| endpoint.password("pw"),
        &format!("[route.limits]\n{limits}"),
        &[],
    )
}

/// About a mebibyte of copies of `request`.
fn block_of(request: &[u8]) -> Vec<u8> {
    request.repeat(MIB / request.len())
}

#[track_caller]
fn assert_closed_for_repeating(request: &[u8]) {
    let street = locked_street("");
    let (mut stranger, block) = (street.proxy.client(), block_of(request));
    let refusal = wait_for("the stranger to be closed", || {
        street.assert_coping(street.calm.0 + 16 * MIB);
        stranger.try_send_raw(&block).err()
    });
    assert_ne!(refusal.kind(), ErrorKind::WouldBlock, "it was left hanging");
    street.assert_coping(street.calm.0 + 16 * MIB);
    street.proxy.wait_closed("request_limit");
    street.assert_unharmed();
}

#[test]
fn a_stranger_that_floods_commands_is_closed() {
    assert_closed_for_repeating(&encode(["GET", "k"]));
}

#[test]
fn a_stranger_that_floods_inline_commands_is_closed() {
    assert_closed_for_repeating(b"GET k\r\n");
}

/// Redis quotes an unknown command in its error, so the replies back up sooner.
#[test]
fn a_stranger_that_floods_unknown_commands_is_closed() {
    assert_closed_for_repeating(&encode(["x".repeat(120), "y".repeat(120)]));
}

#[test]
fn many_strangers_push_out_no_client_that_has_logged_in() {
    let street = locked_street("held = '16MiB'");
    // It holds more than any one stranger can.
    let mut member = street.endpoint.connect();
    assert_eq!(member.run("MULTI"), "OK");
    member.send_raw(&set("kept", 3 * MIB));
    assert_eq!(member.read(), "QUEUED");

    let mut strangers: Vec<_> = (0..100).map(|_| street.proxy.client()).collect();
    flood(&mut strangers, b"", &block_of(&encode(["GET", "k"])), 16);

    street.assert_coping(street.calm.0 + 64 * MIB);
    assert_eq!(member.run("EXEC").texts(), ["OK"]);
    member.send_raw(&set("kept", 3 * MIB));
    assert_eq!(member.read(), "OK");
    drop(strangers);
    street.assert_unharmed();
}

#[test]
fn a_long_pipeline_behind_the_right_password_is_served() {
    let street = locked_street("");
    let mut client = street.proxy.client();
    client.send_raw(&[encode(["AUTH", "pw"]), set("k", 1000).repeat(4000)].concat());
    assert_eq!(client.read_many(4001), ["OK"; 4001]);
    street.assert_unharmed();
}
