//! Simulated time, and the trace that is stamped with it.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use fastrand::Rng;

/// Microseconds since the schedule began.
pub type Time = u64;

pub const MS: Time = 1000;

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
static TRACING: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("MASTERLINE_TEST_TRACE").is_some());

pub fn instant(time: Time) -> Instant {
    *ORIGIN + Duration::from_micros(time)
}

/// The first time that is not before `instant`.
pub fn time(instant: Instant) -> Time {
    let span = instant - *ORIGIN;
    span.as_secs() * 1_000_000 + Time::from(span.subsec_nanos().div_ceil(1000))
}

/// A span of at most `longest`, of which each order of magnitude is as likely as any other.
pub fn any_scale(random: &mut Rng, longest: Time) -> Time {
    let limit = longest >> random.u32(..=longest.ilog2());
    random.u64(limit.div_ceil(2)..=limit)
}

pub fn trace(now: Time, line: impl FnOnce() -> String) {
    if *TRACING {
        println!("{:5}.{:03} {}", now / MS, now % MS, line());
    }
}

/// The start of some RESP, on one line and without the lengths of its strings.
pub fn show(bytes: &[u8]) -> String {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(240)]);
    let words = text.split_whitespace();
    let words: Vec<_> = words.filter(|word| !word.starts_with('$')).collect();
    words.join(" ")
}
