//! Clients' requests: where they end does not depend on how they arrive, and what is forwarded is
//! canonical.
#![no_main]

use masterline::resp::request::{Bounds, EMPTY, Finder, Found, Request, normalise};
use masterline::resp::write;

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (step, bytes) = (usize::from(input.0 / 2) + 1, input.1);
    let bounds = Bounds::new(1 << 30, input.0.is_multiple_of(2));
    let whole = Finder::default().find(bytes, &bounds);
    let mut finder = Finder::default();
    let ends = (0..bytes.len()).step_by(step).chain([bytes.len()]);
    let split = ends
        .map(|end| finder.find(&bytes[..end], &bounds))
        .find(|found| *found != Ok(Found::Partial));
    assert_eq!(split.unwrap_or(Ok(Found::Partial)), whole);

    let mut regular = Vec::new();
    normalise(bytes, &mut regular);
    if matches!(whole, Ok(Found::Request(_) | Found::Irregular(_))) {
        assert!(regular.starts_with(EMPTY) || Request::each(&regular).next().is_some());
    }
    for request in Request::each(&regular) {
        assert_eq!(
            write::request(&request.arguments().collect::<Vec<_>>()),
            request.0
        );
        assert!(!request.command().name().is_empty());
    }
});
