//! Replies: where they end does not depend on how they arrive, and agrees with redis-protocol.
#![no_main]

use masterline::resp::reply;
use masterline::resp::scan::{Malformed, Progress, Scanner};

fn end(bytes: &[u8], step: usize) -> Result<Option<usize>, Malformed> {
    let (mut scanner, mut taken) = (Scanner::frame(bytes[0]), 0);
    for arrived in (1..bytes.len()).step_by(step).chain([bytes.len()]) {
        match scanner.scan(&bytes[taken..arrived])? {
            Progress::Done(length) => return Ok(Some(taken + length)),
            Progress::Partial(length) => taken += length,
        }
    }
    Ok(None)
}

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (step, bytes) = (usize::from(input.0) + 1, input.1);
    if bytes.is_empty() {
        return;
    }
    let whole = end(bytes, bytes.len());
    assert_eq!(end(bytes, step), whole);
    for frame in reply::frames(bytes)
        .flat_map(reply::elements)
        .chain([bytes])
    {
        let _ = (
            reply::error_code(frame),
            reply::integer(frame),
            reply::text(frame),
        );
        if let Some(id) = reply::field(frame, "id") {
            assert_eq!(reply::replace(frame, id, id), frame);
        }
    }
    // Redis never sends a bare line feed outside a bulk string, and the two differ on one.
    let bare = bytes
        .windows(2)
        .any(|pair| pair[1] == b'\n' && pair[0] != b'\r');
    if let Ok(Some(length)) = whole
        && let Ok(Some((_, decoded))) =
            redis_protocol::resp2::decode::decode(&bytes[..length.min(1024)])
    {
        assert!(decoded == length || bare);
    }
});
