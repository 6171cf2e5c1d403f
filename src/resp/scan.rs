//! Finds where replies end. Resumable and not recursive: each byte is looked at once, and nesting
//! costs one counter.

use super::length_line;

/// The server sent something that is not RESP2 or RESP3, or a streamed type, which Redis never
/// sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the reply is not valid RESP")]
pub struct Malformed;

/// How far a call to [`Scanner::scan`] got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    /// The frame ends after this many bytes.
    Done(usize),
    /// This many bytes belong to the frame. Call again with the rest and what follows.
    Partial(usize),
}

/// The position inside one frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scanner {
    /// Values not begun yet.
    owed: u64,
    /// What is left of the value under way.
    rest: Rest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rest {
    Nothing,
    Bytes(usize),
    Line,
    /// A push is expected, and counts as a value.
    Push,
}

/// No header of a length is longer.
const LONGEST_HEADER: usize = 16;

impl Scanner {
    /// Scans one frame that starts with this byte: a reply, or a push.
    #[inline]
    pub fn frame(first: u8) -> Self {
        Self {
            owed: 1,
            rest: if first == b'>' {
                Rest::Push
            } else {
                Rest::Nothing
            },
        }
    }

    /// Scans `count` replies as one frame, with any pushes between them.
    #[inline]
    pub fn replies(count: u32) -> Self {
        Self {
            owed: u64::from(count),
            rest: Rest::Nothing,
        }
    }

    #[inline]
    pub fn scan(&mut self, bytes: &[u8]) -> Result<Progress, Malformed> {
        let mut at = 0;
        match self.rest {
            Rest::Nothing => {}
            Rest::Push => {
                let Some((count, next)) = length_line(bytes, 1) else {
                    return unfinished_header(bytes, 0);
                };
                (self.owed, at) = (count as u64, next);
            }
            Rest::Bytes(left) if left > bytes.len() => {
                return Ok(self.pause(Rest::Bytes(left - bytes.len()), bytes));
            }
            Rest::Bytes(left) => at = left,
            Rest::Line => match memchr::memchr(b'\n', bytes) {
                Some(end) => at = end + 1,
                None => return Ok(Progress::Partial(bytes.len())),
            },
        }
        self.rest = Rest::Nothing;
        while self.owed > 0 {
            let Some(&kind) = bytes.get(at) else {
                return Ok(Progress::Partial(at));
            };
            let header = match kind {
                b'+' | b'-' | b':' | b'_' | b',' | b'#' | b'(' => {
                    self.owed -= 1;
                    let Some(end) = line_end(&bytes[at..]) else {
                        return Ok(self.pause(Rest::Line, bytes));
                    };
                    at += end + 1;
                    if self.owed > 2 {
                        at = self.skip_lines(bytes, at, kind, end);
                    }
                    continue;
                }
                _ => length_line(bytes, at + 1),
            };
            let Some((length, next)) = header else {
                if !matches!(bytes[at..], [b'$' | b'*', b'-', b'1', b'\r', b'\n', ..]) {
                    return unfinished_header(bytes, at);
                }
                self.owed -= 1;
                at += 5;
                continue;
            };
            let start = std::mem::replace(&mut at, next);
            if let b'$' | b'=' | b'!' = kind {
                self.owed -= 1;
                at = at
                    .checked_add(length)
                    .and_then(|at| at.checked_add(2))
                    .ok_or(Malformed)?;
                if at > bytes.len() {
                    return Ok(self.pause(Rest::Bytes(at - bytes.len()), bytes));
                }
                if self.owed > 2 {
                    at = self.skip_alike(bytes, start, next, at);
                }
                continue;
            }
            // Attributes and pushes stand beside the value that is owed, not in its place.
            let (values, settled) = match kind {
                b'*' | b'~' => (length as u64, 1),
                b'%' => (2 * length as u64, 1),
                b'|' => (2 * length as u64, 0),
                b'>' => (length as u64, 0),
                _ => return Err(Malformed),
            };
            self.owed = (self.owed - settled).checked_add(values).ok_or(Malformed)?;
        }
        Ok(Progress::Done(at))
    }

    /// Skips the strings that have the same header as the one at `start..end`, whose text begins at
    /// `text`. Elements often have one size, and then no step waits for the length before it.
    #[inline(always)]
    fn skip_alike(&mut self, bytes: &[u8], start: usize, text: usize, end: usize) -> usize {
        let word = |at: usize| {
            bytes
                .get(at..)?
                .first_chunk()
                .copied()
                .map(u64::from_le_bytes)
        };
        let Some(header) = word(start).filter(|_| text - start <= 8) else {
            return end;
        };
        let (mask, size) = (u64::MAX >> (64 - 8 * (text - start)), end - start);
        let (mut at, mut owed) = (end, self.owed);
        while owed > 0
            && size <= bytes.len() - at
            && word(at).is_some_and(|next| (next ^ header) & mask == 0)
        {
            (at, owed) = (at + size, owed - 1);
        }
        self.owed = owed;
        at
    }

    /// The same for lines of one kind whose line feed is at `end`, as in a transaction's replies.
    #[inline(always)]
    fn skip_lines(&mut self, bytes: &[u8], mut at: usize, kind: u8, end: usize) -> usize {
        if end >= size_of::<u128>() {
            return at;
        }
        let only = 0x80 << (8 * end);
        let alike =
            |line: &[u8; 16]| line[0] == kind && line_feeds(line) & (only | (only - 1)) == only;
        let mut owed = self.owed;
        while owed > 0 && bytes[at..].first_chunk().is_some_and(alike) {
            (at, owed) = (at + end + 1, owed - 1);
        }
        self.owed = owed;
        at
    }

    fn pause(&mut self, rest: Rest, bytes: &[u8]) -> Progress {
        self.rest = rest;
        Progress::Partial(bytes.len())
    }
}

/// Most lines are a few bytes long, too short for a vector search to pay.
#[inline(always)]
fn line_end(bytes: &[u8]) -> Option<usize> {
    match bytes.first_chunk().map_or(0, line_feeds) {
        0 => memchr::memchr(b'\n', bytes),
        found => Some(found.trailing_zeros() as usize / 8),
    }
}

/// The lowest bit that is set is the top bit of the first line feed. Higher ones mean nothing.
#[inline(always)]
fn line_feeds(chunk: &[u8; 16]) -> u128 {
    const EACH: u128 = u128::MAX / 0xff;
    let word = u128::from_le_bytes(*chunk) ^ (EACH * b'\n' as u128);
    word.wrapping_sub(EACH) & !word & (EACH << 7)
}

#[cold]
fn unfinished_header(bytes: &[u8], at: usize) -> Result<Progress, Malformed> {
    let header = &bytes[at..];
    if header.len() >= LONGEST_HEADER || header.contains(&b'\n') {
        return Err(Malformed);
    }
    Ok(Progress::Partial(at))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FRAMES: &[&[u8]] = &[
        b"+OK\r\n",
        b"-ERR a line that is longer than the near search\r\n",
        b"$-1\r\n",
        b"*-1\r\n",
        b"*0\r\n",
        b"*6\r\n$1\r\na\r\n$1\r\nb\r\n$1\r\nc\r\n$2\r\n$1\r\n$2\r\nde\r\n$2\r\nfg\r\n",
        b"*9\r\n:10\r\n:11\r\n:1\r\n:\r\n:\r\n:100\r\n+100\r\n:123456789012\r\n:1234567890123\r\n",
        b"*5\r\n+next\r\n+next\r\n+\r\n+n\r\n+next\r\n",
        b"$0\r\n\r\n",
        b"$12\r\n\r\n*1\r\n$3\r\nab\r\n",
        b"*3\r\n:1\r\n*2\r\n_\r\n,nan\r\n$-1\r\n",
        b"%1\r\n~1\r\n#t\r\n=7\r\ntxt:abc\r\n",
        b"|1\r\n+a\r\n+b\r\n(123\r\n",
        b">2\r\n+invalidate\r\n_\r\n",
        b"*2\r\n:1\r\n>1\r\n+push\r\n!3\r\nerr\r\n",
    ];

    #[test]
    fn a_frame_ends_at_the_same_byte_however_it_is_split() {
        for frame in FRAMES {
            let stream = [frame, &b"+next\r\n".repeat(4)[..]].concat();
            for step in 1..=stream.len() {
                let mut scanner = Scanner::frame(frame[0]);
                let (mut taken, mut arrived) = (0, 0);
                let end = loop {
                    arrived = stream.len().min(arrived + step);
                    match scanner.scan(&stream[taken..arrived]).unwrap() {
                        Progress::Done(length) => break taken + length,
                        Progress::Partial(length) => taken += length,
                    }
                };
                assert_eq!(end, frame.len(), "{}", frame.escape_ascii());
            }
        }
    }

    #[test]
    fn deep_nesting_needs_no_stack() {
        let frame = [b"*1\r\n".repeat(1_000_000), b":1\r\n".to_vec()].concat();
        assert_eq!(
            Scanner::replies(1).scan(&frame),
            Ok(Progress::Done(frame.len()))
        );
    }

    #[test]
    fn other_protocols_and_streamed_types_are_refused() {
        for bytes in [
            "HTTP/1.1 400\r\n",
            "$?\r\n",
            "*01\r\n",
            "$99999999999999999999",
            "x1\r\n",
        ] {
            assert_eq!(
                Scanner::replies(1).scan(bytes.as_bytes()),
                Err(Malformed),
                "{bytes}"
            );
        }
    }
}
