//! How long a blocking request may wait, and how to ask again for the time that remains.

use std::time::{Duration, Instant};

use crate::command::Class;
use crate::resp::request::Request;
use crate::resp::{integer, is_word, reply, write};

/// Redis rounds a timeout down to milliseconds, and zero means for ever.
const SHORTEST: Duration = Duration::from_millis(2);
/// Each costs a request that is several times longer than its part of the XREAD.
const MOST_ANCHORS: usize = 65_536;

#[derive(Clone, Debug)]
pub struct BlockingTimeout {
    since: Instant,
    /// `None` waits for ever, or is a timeout that Redis will reject.
    deadline: Option<Instant>,
    timeout_at: usize,
    in_seconds: bool,
    /// For each `$` of an XREAD, by argument: the stream's last id when the wait began.
    anchors: Vec<(usize, Vec<u8>)>,
    /// How many of the questions for those ids have been answered.
    answered: usize,
}

impl BlockingTimeout {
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
            answered: 0,
        })
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// The requests that ask where each `$` of an XREAD stands, so that a reissue starts there and
    /// not later. There are none once that is known.
    pub fn anchor<'a>(&mut self, request: Request<'a>) -> impl Iterator<Item = Vec<u8>> + use<'a> {
        let mut streams = Vec::new();
        if self.anchors.first().is_none_or(|(_, id)| id == b"$") {
            streams = open_ended(request);
            self.anchors = streams.iter().map(|(at, _)| (*at, b"$".to_vec())).collect();
            self.answered = 0;
        }
        let newest =
            |(_, key): (_, &[u8])| write::request(&[b"XREVRANGE", key, b"+", b"-", b"COUNT", b"1"]);
        streams.into_iter().map(newest)
    }

    /// Takes the reply to the next of those requests.
    pub fn handle_anchor(&mut self, newest: &[u8]) {
        if let Some((_, anchor)) = self.anchors.get_mut(self.answered)
            && !reply::is_error(newest)
        {
            let entry_id = reply::elements(newest).flat_map(reply::elements).next();
            *anchor = entry_id.and_then(reply::text).unwrap_or(b"0-0").to_vec();
        }
        self.answered += 1;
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
fn open_ended(request: Request<'_>) -> Vec<(usize, &[u8])> {
    let first = stream_options(request).1;
    let streams = request.count().saturating_sub(first) / 2;
    let ids = request.arguments().enumerate().skip(first + streams);
    let pairs = request.arguments().skip(first).zip(ids);
    pairs
        .filter_map(|(key, (at, id))| is_word(id, "$").then_some((at, key)))
        .take(MOST_ANCHORS)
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
    use crate::resp::write::words;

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
            let bytes = words(first);
            let request = Request(&bytes);
            let timeout = BlockingTimeout::new(request.command().class(), request, start).unwrap();
            let later = start + Duration::from_millis(1500);
            assert_eq!(
                timeout.reissue(request, later, None),
                Some(words(again)),
                "{first}"
            );
        }
    }

    #[test]
    fn only_ids_that_are_a_dollar_are_anchored_and_only_once() {
        let (bytes, now) = (words("XREAD BLOCK 0 STREAMS $ b 0-1 $"), Instant::now());
        let request = Request(&bytes);
        let mut timeout = BlockingTimeout::new(request.command().class(), request, now).unwrap();
        assert!(
            timeout
                .anchor(request)
                .eq([words("XREVRANGE b + - COUNT 1")])
        );
        timeout.handle_anchor(b"*1\r\n*2\r\n$3\r\n7-2\r\n*0\r\n");
        assert_eq!(timeout.anchor(request).count(), 0);
        let again = timeout.reissue(request, now, None);
        assert_eq!(again, Some(words("XREAD BLOCK 0 STREAMS $ b 0-1 7-2")));
    }
}
