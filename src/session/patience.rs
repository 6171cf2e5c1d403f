//! How long a blocking request may wait, and how to ask again for the time that remains.

use std::time::{Duration, Instant};

use crate::command::Class;
use crate::resp::request::Request;
use crate::resp::{integer, is_word};

/// Redis rounds a timeout down to milliseconds, and zero means for ever.
const SHORTEST: Duration = Duration::from_millis(2);

#[derive(Clone, Debug)]
pub struct Patience {
    since: Instant,
    /// `None` waits for ever, or is a timeout that Redis will reject.
    pub deadline: Option<Instant>,
    timeout_at: usize,
    in_seconds: bool,
    /// For each `$` of an XREAD, by argument: the stream's last id when the wait began.
    pub anchors: Vec<(usize, Vec<u8>)>,
}

impl Patience {
    pub fn new(class: Class, request: Request<'_>, now: Instant) -> Option<Self> {
        let timeout_at = timeout_at(class, request)?;
        let in_seconds = matches!(class, Class::Pop { .. });
        let text = request.argument(timeout_at)?;
        let timeout = if in_seconds {
            let seconds = str::from_utf8(text).ok().and_then(|text| text.parse().ok());
            seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        } else {
            let millis = integer(text).and_then(|millis| u64::try_from(millis).ok());
            millis.map(Duration::from_millis)
        };
        // A timeout of years is as good as none, and is passed on untouched.
        let timeout = timeout.filter(|t| !t.is_zero() && t.as_secs() < 1 << 30);
        Some(Self {
            since: now,
            deadline: timeout.and_then(|timeout| now.checked_add(timeout)),
            timeout_at,
            in_seconds,
            anchors: Vec::new(),
        })
    }

    /// The request with the time that remains, but at most `slice`. `None` if it can go as it is.
    pub fn reissue(
        &self,
        request: Request<'_>,
        now: Instant,
        slice: Option<Duration>,
    ) -> Option<Vec<u8>> {
        if now < self.since + SHORTEST && slice.is_none() && self.anchors.is_empty() {
            return None;
        }
        let remaining = self.deadline.map(|end| end.saturating_duration_since(now));
        let timeout = remaining.into_iter().chain(slice).min().map(|timeout| {
            let millis = timeout.max(SHORTEST).as_micros().div_ceil(1000);
            match self.in_seconds {
                true => format!("{}.{:03}", millis / 1000, millis % 1000).into_bytes(),
                false => millis.to_string().into_bytes(),
            }
        });
        let mut anchors = self.anchors.iter().peekable();
        Some(request.rewrite(|index, _| {
            match index == self.timeout_at {
                true => timeout.clone(),
                false => anchors
                    .next_if(|(at, _)| *at == index)
                    .map(|(_, id)| id.clone()),
            }
        }))
    }
}

/// Which argument is the timeout; `None` if the request cannot block.
pub fn timeout_at(class: Class, request: Request<'_>) -> Option<usize> {
    match class {
        Class::Pop { .. } | Class::Wait if request.count() < 3 => None,
        Class::Pop {
            timeout_first: true,
        } => Some(1),
        Class::Pop { .. } | Class::Wait => Some(request.count() - 1),
        Class::StreamRead { .. } => stream_options(request).0,
        _ => None,
    }
}

/// The streams that an XREAD reads from `$`: each one's key, and which argument the `$` is.
pub fn open_ended(request: Request<'_>) -> Vec<(usize, &[u8])> {
    let first = stream_options(request).1;
    let streams = request.count().saturating_sub(first) / 2;
    let ids = request.arguments().enumerate().skip(first + streams);
    let pairs = request.arguments().skip(first).zip(ids);
    pairs
        .filter_map(|(key, (at, id))| is_word(id, "$").then_some((at, key)))
        .collect()
}

/// Which arguments are BLOCK's value and the first key.
fn stream_options(request: Request<'_>) -> (Option<usize>, usize) {
    let mut arguments = request.arguments().enumerate().skip(1);
    let mut block = None;
    while let Some((at, option)) = arguments.next() {
        if is_word(option, "streams") {
            return (block, at + 1);
        } else if is_word(option, "block") {
            block = arguments.next().map(|(at, _)| at);
        } else if is_word(option, "group") {
            arguments.nth(1);
        }
    }
    (block, request.count())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::write;

    fn encode(line: &str) -> Vec<u8> {
        write::request(&line.split(' ').collect::<Vec<_>>())
    }

    #[test]
    fn a_reissue_asks_for_the_time_that_remains_and_never_for_ever() {
        let start = Instant::now();
        for (first, again) in [
            ("BLPOP q 5", "BLPOP q 3.500"),
            ("BLPOP q 1", "BLPOP q 0.002"),
            ("BLPOP q 0", "BLPOP q 0"),
            ("BLPOP q -1", "BLPOP q -1"),
            ("BZMPOP 2.5 1 z MIN", "BZMPOP 1.000 1 z MIN"),
            (
                "XREADGROUP GROUP block streams BLOCK 2000 STREAMS s >",
                "XREADGROUP GROUP block streams BLOCK 500 STREAMS s >",
            ),
        ] {
            let bytes = encode(first);
            let request = Request(&bytes);
            let patience = Patience::new(request.command().class(), request, start).unwrap();
            let later = start + Duration::from_millis(1500);
            assert_eq!(
                patience.reissue(request, later, None),
                Some(encode(again)),
                "{first}"
            );
        }
    }

    #[test]
    fn only_ids_that_are_a_dollar_are_open_ended() {
        let bytes = encode("XREAD BLOCK 0 STREAMS $ b 0-1 $");
        assert_eq!(open_ended(Request(&bytes)), [(7, b"b".as_slice())]);
    }
}
