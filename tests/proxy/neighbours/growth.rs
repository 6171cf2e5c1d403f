//! Ten times the job costs the proxy about ten times the time and memory, not a hundred.

use std::iter;
use std::time::Duration;

use testkit::{Client, encode};

use super::{MIB, Street};

#[test]
fn with_the_length_of_a_pipeline() {
    assert_linear(20_000, |client, count| {
        let requests = encode(["INCR", "n"]).repeat(count);
        client.send_raw(&requests);
        client.read_many(count);
        requests.len()
    });
}

#[test]
fn with_the_arguments_of_a_request_and_the_elements_of_its_reply() {
    assert_linear(50_000, |client, count| {
        let request = encode(iter::once("MGET").chain(iter::repeat_n("some-missing-key", count)));
        request
            .chunks(4096)
            .for_each(|chunk| client.send_raw(chunk));
        assert_eq!(client.read().items().len(), count);
        request.len()
    });
}

#[test]
fn with_the_length_of_a_transaction() {
    assert_linear(10_000, |client, count| {
        let requests = [
            encode(["MULTI"]),
            encode(["INCR", "n"]).repeat(count),
            encode(["EXEC"]),
        ]
        .concat();
        client.send_raw(&requests);
        assert_eq!(client.read_many(count + 2)[count + 1].items().len(), count);
        requests.len()
    });
}

#[test]
fn with_the_size_of_a_value() {
    assert_linear(10 * MIB, |client, size| {
        assert_eq!(
            client.call([b"SET".as_slice(), b"big", &vec![b'x'; size]]),
            "OK"
        );
        assert_eq!(client.run("GET big").bytes().len(), size);
        size
    });
}

#[test]
fn with_the_prefixes_that_a_client_tracks() {
    assert_linear(200, |client, count| {
        for number in 0..count {
            let track = format!("CLIENT TRACKING ON BCAST PREFIX p{number}:");
            assert_eq!(client.run(&track), "OK");
        }
        0
    });
}

/// `small` and `large` are the proxy's CPU time for one job and for ten times that.
#[track_caller]
pub fn assert_proportionate(what: &str, small: Duration, large: Duration) {
    assert!(
        large < 30 * small + Duration::from_millis(500),
        "{what}: {small:?} grew to {large:?}"
    );
}

/// `job` does the work at one size, and returns how many bytes it sent.
#[track_caller]
fn assert_linear(usual: usize, job: fn(&mut Client, usize) -> usize) {
    let street = Street::new();
    let usage = street.proxy.usage();
    let [(small, _), (large, bytes)] = [usual, 10 * usual].map(|size| {
        let before = usage.cpu_time();
        let bytes = job(&mut street.proxy.client(), size);
        (usage.cpu_time() - before, bytes)
    });
    assert_proportionate("the job", small, large);
    street.assert_coping(street.calm.0 + 32 * MIB + 4 * bytes);
    street.assert_unharmed();
}
