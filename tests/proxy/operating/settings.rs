//! The file, as people write it and as they get it wrong. Nothing here uses the network.

use std::fs;

use masterline::config::{Config, Source};
use testkit::{Ca, scratch_dir};

use super::{check, presenting, run};

const CLEAN: &str = "admin = \"127.0.0.1:1\"\n\n[[route]]\nmaster = \"m\"\n\
                     sentinels = [\"a:2\", \"[::1]:3\"]\nlisten = \"127.0.0.1:4\"\n";

#[test]
fn with_nothing_given_the_defaults_are_on_loopback() {
    let expected = "ok: admin on 127.0.0.1:9479\n  \
                    127.0.0.1:6479 -> the only master, through 127.0.0.1:26379\n";
    assert_eq!(run(&["check"], &[]).stdout, expected);
    assert_eq!(check("[[route]]").stdout, expected);
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let expected = "ok: admin on 127.0.0.1:1\n  127.0.0.1:4 -> m, through a:2, [::1]:3\n";
    for text in [
        CLEAN.to_owned(),
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace('\n', " \t\n\t"),
        CLEAN.replace('"', "'"),
        CLEAN.replace("= \"", "=\" "),
    ] {
        assert_eq!(check(&text).stdout, expected, "{text:?}");
    }
    let utf16: Vec<_> = format!("\u{feff}{CLEAN}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    check(utf16).assert_refused(&["proxy.toml", "UTF-8"]);
}

#[test]
fn a_wrong_key_or_value_is_named_with_its_line() {
    for (line, causes) in [
        ("sentinel_list = []", &["sentinel_list", "`sentinels`"][..]),
        ("threads = 2", &["threads", "unknown key"]),
        ("hold_timeout = 15", &["hold_timeout", "\"15s\""]),
        ("hold_timeout = '15'", &["hold_timeout", "unit"]),
        ("hold_timeout = '0s'", &["hold_timeout", "1ms"]),
        ("hold_timeout = '9999years'", &["hold_timeout", "24h"]),
        ("in_doubt = 'retry'", &["in_doubt", "retry", "`close`"]),
        ("durability = 'sync'", &["durability", "`replicated`"]),
        (
            "split_brain_guard = 'no'",
            &["split_brain_guard", "boolean"],
        ),
        ("socket_mode = 660", &["socket_mode", "in quotes"]),
        ("socket_mode = '999'", &["socket_mode", "octal"]),
        ("read_listen = '6480'", &["read_listen", "HOST:PORT"]),
        ("read_listen = 'a:70000'", &["read_listen", "65535"]),
        ("read_listen = '::1:6480'", &["read_listen", "brackets"]),
        ("limits.request = 'big'", &["limits.request", "64MiB"]),
        ("limits.held = -1", &["limits.held", "size"]),
        ("limits.clients = 0", &["limits.clients", "above 0"]),
        ("in_doubt\u{a0}= 'close'", &["no-break space"]),
        ("in_doubt = \u{201c}close\u{201d}", &["curly quotes"]),
        ("tls.cert = 'a.pem'", &["tls", "missing", "`key`"]),
        ("master = 'again'", &["duplicate key"]),
        ("hold_timeout = 15s", &["quoted"]),
    ] {
        let outcome = check(format!("{CLEAN}{line}\n"));
        outcome.assert_refused(causes);
        outcome.assert_refused(&["proxy.toml, line 7"]);
    }
    check("[route]\nmaster = 'm'").assert_refused(&["line 1", "[[route]]"]);
}

#[test]
fn settings_that_cannot_work_together_are_refused() {
    for (text, cause) in [
        ("# Nothing.", "holds no settings"),
        ("[[route]]\nread_listen = 'localhost:6479'", "two listeners"),
        ("[[route]]\nread_listen = '0.0.0.0:6479'", "two listeners"),
        (
            "[[route]]\nread_listen = '[::ffff:127.0.0.1]:6479'",
            "two listeners",
        ),
        (
            "[[route]]\nlisten = 'unix:/s'\nread_listen = 'unix:/tmp/../s'",
            "two listeners",
        ),
        ("threads = 0", "threads must be"),
        ("threads = 100000", "threads must be"),
        ("route = []", "routes"),
        ("[[route]]\nsentinels = []", "at least one"),
        ("[[route]]\nmaster = ''", "master must be"),
        ("[[route]]\n[[route]]\nmaster = 'b'", "each needs a master"),
        (
            "[[route]]\nmaster = 'a'\n[[route]]\nmaster = 'b'",
            "two listeners",
        ),
        (
            "[[route]]\nmaster = 'a'\n[[route]]\nmaster = 'a'",
            "two routes",
        ),
        ("[[route]]\nread_listen = '127.0.0.1:9479'", "two listeners"),
        ("[[route]]\nredis.username = 'u'", "[route.redis]: username"),
        (
            "[[route]]\nredis = { password = 'p', password_env = 'P' }",
            "only one",
        ),
        (
            "[[route]]\nsentinel.password_env = 'ABSENT'",
            "password_env does not name",
        ),
        (
            "[[route]]\nsentinel.password_file = 'absent'",
            "absent: No such file",
        ),
        ("[[route]]\nredis.tls.cert = 'a.pem'", "both cert and key"),
        ("[[route]]\nredis.tls.verify_name = false", "needs a ca"),
    ] {
        check(text).assert_refused(&[cause]);
    }
    run(&["check", "/nonexistent/proxy.toml"], &[]).assert_refused(&["/nonexistent/proxy.toml"]);
}

#[test]
fn input_past_the_limits_is_refused() {
    check("#".repeat(5 << 20)).assert_refused(&["larger than 4 MiB"]);
    check(format!("a = {}", "[".repeat(100_000))).assert_refused(&["line 1"]);
    check("[[route]]\n".repeat(1001)).assert_refused(&["1000 routes"]);
}

#[test]
fn no_message_quotes_a_password() {
    for line in [
        "redis.password = 8675309",
        "redis.password = x8675309",
        "redis.password = '8675309",
        "redis.password = ['8675309']",
        "redis.pasword = '8675309'",
        "redis = 'redis://:8675309@host'",
        "sentinel = 'redis://:8675309@host'",
        "read_listen = 'redis://:8675309@host:1'",
    ] {
        let outcome = check(format!("{CLEAN}{line}\n"));
        outcome.assert_refused(&["line 7"]);
        assert!(!outcome.stderr.contains("8675309"), "{outcome:?}");
    }
    let url = "redis://:8675309@host:26379";
    for outcome in [
        check("[[route]]\nredis.password_env = '8675309'"),
        check(format!("[[route]]\nsentinels = '{url}'")),
        run(&["check"], &[("MASTERLINE_SENTINEL", url)]),
        run(&["check", "--sentinel", "host:1,password=8675309"], &[]),
        run(&["check", "--sentinel", "redis://:8675309,@host:1"], &[]),
        run(&["check", "--listen", "tcp://host:1?auth=8675309"], &[]),
    ] {
        assert_eq!(outcome.code, 2);
        assert!(!outcome.stderr.contains("8675309"), "{outcome:?}");
    }
}

#[test]
fn a_password_file_loses_only_what_editors_add() {
    let dir = scratch_dir();
    let file = dir.path().join("proxy.toml");
    fs::write(&file, "[[route]]\nredis.password_file = 'secret'").unwrap();
    let source = Source {
        file: Some(file),
        ..Source::default()
    };
    let read = |text: &str| {
        fs::write(dir.path().join("secret"), text).unwrap();
        source.load().unwrap().resolve()
    };
    for text in [" p w ", " p w \n", " p w \r\n", "\u{feff} p w \r\n\r\n"] {
        let config: Config = read(text).unwrap();
        let login = config.routes[0].redis.credentials.as_ref().unwrap();
        assert_eq!(login.password.expose(), " p w ");
        assert!(!format!("{config:?}").contains("p w"));
    }
    for text in ["", "\n", "user\npassword\n"] {
        assert!(read(text).unwrap_err().to_string().contains("one line"));
    }
}

#[test]
fn check_opens_certificates_and_keys() {
    let ca = Ca::generate();
    let (one, other) = (ca.issue_local(), ca.issue_local());
    let server = |cert, key| {
        check(format!(
            "[[route]]\ntls = {{ cert = {cert:?}, key = {key:?} }}"
        ))
    };
    assert_eq!(server(&one.cert, &one.key).code, 0);
    server(&one.cert, &other.key).assert_refused(&["[route.tls]", "does not fit"]);
    server(&one.key, &one.key).assert_refused(&["no usable certificate"]);
    server(&one.cert, &one.cert).assert_refused(&["no unencrypted private key"]);
    check(format!("[[route]]\nsentinel.tls.ca = {:?}", one.key))
        .assert_refused(&["[route.sentinel.tls]", "no usable certificate"]);
    check("[[route]]\nredis.tls.server_name = 'a b'").assert_refused(&["server_name"]);
}

#[test]
fn the_client_certificate_is_lent_to_strangers_only_on_request() {
    let ca = Ca::generate();
    let (root, identity) = (ca.cert(), presenting(&ca.issue_local()));
    let with = |keys: &str| {
        check(format!(
            "[[route]]\n{keys}\n[route.redis.tls]\nca = {root:?}\n{identity}"
        ))
    };
    for open in [
        "",
        "listen = '0.0.0.0:1'",
        "listen = 'unix:a'\nsocket_mode = '666'",
        "listen = 'unix:a'\nread_listen = '127.0.0.1:1'",
        &format!("[route.tls]\n{identity}"),
    ] {
        with(open).assert_refused(&["anyone who can connect", "lend_certificate"]);
    }
    for guarded in [
        "lend_certificate = true",
        "listen = 'unix:a'",
        &format!("[route.tls]\n{identity}client_ca = {root:?}"),
    ] {
        assert_eq!(with(guarded).code, 0, "{guarded}");
    }
}
