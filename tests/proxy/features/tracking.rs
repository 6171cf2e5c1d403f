//! Client-side caching: after a failover the client drops its cache, and tracking goes on.

use testkit::{Client, Value, server_version};

use super::stage::{Failover, MOMENT, PROTOCOLS, Stage, assert_in_step};

in_both_failovers!(
    every_mode_is_flushed_and_enabled_again,
    redirected_invalidations_reach_the_same_client,
);

/// The keys of the next invalidation, or `None` for a flush.
#[track_caller]
fn invalidated(client: &mut Client) -> Option<Vec<String>> {
    let message = client.read();
    let keys = match message.items() {
        [kind, keys] if *kind == "invalidate" => keys,
        [kind, channel, keys] if *kind == "message" && *channel == "__redis__:invalidate" => keys,
        _ => panic!("expected an invalidation, got {message:?}"),
    };
    (*keys != Value::Null).then(|| keys.texts())
}

/// What the server says of a client's tracking.
fn settings(client: &mut Client) -> Value {
    let detailed = server_version().at_least(6, 2);
    client.call(["CLIENT", if detailed { "TRACKINGINFO" } else { "GETREDIR" }])
}

fn every_mode_is_flushed_and_enabled_again(how: Failover) {
    /// Options, then requests after which `KEY:heard` is tracked and `KEY:unheard` is not.
    const MODES: [(&[&str], &[&str]); 6] = [
        (&[""], &["GET KEY:heard"]),
        (&["BCAST PREFIX KEY:h PREFIX KEY:x"], &[]),
        (&["BCAST PREFIX KEY:h", "BCAST PREFIX KEY:x"], &[]),
        (
            &["OPTIN"],
            &["GET KEY:unheard", "CLIENT CACHING yes", "GET KEY:heard"],
        ),
        (
            &["OPTOUT"],
            &["CLIENT CACHING no", "GET KEY:unheard", "GET KEY:heard"],
        ),
        (
            &["NOLOOP"],
            &["GET KEY:own", "SET KEY:own 1", "GET KEY:heard"],
        ),
    ];
    let fill = |line: &str, mode: usize| line.replace("KEY", &mode.to_string());

    let stage = Stage::start();
    let mut clients = Vec::new();
    for (mode, (options, _)) in MODES.into_iter().enumerate() {
        let mut client = stage.client(3);
        for options in options {
            assert_eq!(
                client.run(&fill(&format!("CLIENT TRACKING on {options}"), mode)),
                "OK"
            );
        }
        clients.push((settings(&mut client), client));
    }
    let mut stopped = stage.client(3);
    stopped.pipeline(&["CLIENT TRACKING on", "GET key", "CLIENT TRACKING off"]);

    stage.fail_over(how);

    let mut writer = stage.client(2);
    for (mode, (before, mut client)) in clients.into_iter().enumerate() {
        assert_eq!(invalidated(&mut client), None);
        assert_eq!(settings(&mut client), before);
        for line in MODES[mode].1 {
            let reply = client.run(&fill(line, mode));
            assert!(reply == "OK" || reply == Value::Null, "{line}: {reply:?}");
        }
        writer.pipeline(&["SET KEY:unheard 1", "SET KEY:heard 1"].map(|line| fill(line, mode)));
        assert_eq!(
            invalidated(&mut client),
            Some(vec![fill("KEY:heard", mode)])
        );
        assert_in_step(&mut client);
    }
    assert_in_step(&mut stopped);
}

fn redirected_invalidations_reach_the_same_client(how: Failover) {
    let stage = Stage::threaded();
    let pairs = PROTOCOLS.map(|protocol| {
        let mut listener = stage.client(protocol);
        let id = listener.run("CLIENT ID").int();
        listener.run("SUBSCRIBE __redis__:invalidate");
        // One of these shares the listener's worker.
        let readers = [2, 3].map(|protocol| {
            let mut reader = stage.client(protocol);
            assert_eq!(
                reader.run(&format!("CLIENT TRACKING on REDIRECT {id}")),
                "OK"
            );
            reader
        });
        (id, listener, readers)
    });
    let mut bystander = stage.client(3);
    bystander.run("SUBSCRIBE __redis__:invalidate");

    stage.fail_over(how);

    let mut writer = stage.client(2);
    for (id, mut listener, readers) in pairs {
        assert_eq!(invalidated(&mut listener), None);
        for (number, mut reader) in readers.into_iter().enumerate() {
            let key = format!("{id}:{number}");
            assert_eq!(reader.run("CLIENT GETREDIR"), id);
            assert_eq!(reader.call(["GET", &key]), Value::Null);
            writer.call(["SET", &key, "1"]);
            // Each reader causes flushes of its own.
            let keys = (0..8).find_map(|_| invalidated(&mut listener));
            assert_eq!(keys, Some(vec![key]));
            assert_in_step(&mut reader);
        }
    }
    assert!(bystander.is_silent_for(MOMENT));
}

#[test]
fn a_caching_choice_survives_until_its_read() {
    let stage = Stage::start();
    let mut client = stage.client(3);
    client.pipeline(&["CLIENT TRACKING on OPTIN", "CLIENT CACHING yes"]);

    let master = stage.fail_over(Failover::Planned);

    assert_eq!(invalidated(&mut client), None);
    assert_eq!(client.run("GET key"), Value::Null);
    master.run("SET key 1");
    assert_eq!(invalidated(&mut client), Some(vec!["key".into()]));
}

#[test]
fn a_link_that_the_same_master_dropped_flushes_the_cache_too() {
    let stage = Stage::start();
    let mut client = stage.client(3);
    client.pipeline(&["CLIENT TRACKING on", "GET key"]);

    stage.redis.master().run("CLIENT KILL TYPE normal");

    assert_eq!(invalidated(&mut client), None);
    assert_eq!(client.run("GET key"), Value::Null);
    stage.redis.master().run("SET key 1");
    assert_eq!(invalidated(&mut client), Some(vec!["key".into()]));
}
