//! RESP2 framing for the proxy's own questions.
//!
//! `redis-protocol` recurses without a bound and starts again after every partial read, so it is
//! only given whole frames that are known to be small and shallow.

use std::io;

use bytes::{Buf, BytesMut};
use redis_protocol::resp2::types::{BorrowedFrame, OwnedFrame};
use redis_protocol::resp2::{decode, encode};
use tokio_util::codec::{Decoder, Encoder};

use super::query::QueryError;

/// Room for a list of several thousand masters.
const MAX_FRAME: usize = 4 << 20;
/// ROLE's reply has three levels.
const MAX_DEPTH: usize = 8;

/// Holds the position in an unfinished frame, so that each byte is measured once.
#[derive(Debug, Default)]
pub(super) struct Codec {
    /// Where the next value starts. Inside a bulk string that is beyond what has arrived.
    next_value: usize,
    /// No line feed lies between `next_value` and here.
    searched: usize,
    /// For each array that is open, how many of its elements are unfinished.
    open_arrays: Vec<usize>,
}

impl Codec {
    /// The length of the first frame in `bytes`, once all of it is there.
    fn measure(&mut self, bytes: &[u8]) -> Result<Option<usize>, QueryError> {
        while self.next_value == 0 || !self.open_arrays.is_empty() {
            let from = self.searched.max(self.next_value).min(bytes.len());
            let Some(found) = memchr::memchr(b'\n', &bytes[from..]) else {
                self.searched = bytes.len();
                return match bytes.len() {
                    ..=MAX_FRAME => Ok(None),
                    _ => Err(QueryError::TooLarge),
                };
            };
            self.take_line(&bytes[self.next_value..=from + found])?;
            if self.next_value > MAX_FRAME {
                return Err(QueryError::TooLarge);
            }
        }
        Ok((self.next_value <= bytes.len()).then_some(self.next_value))
    }

    /// Steps over the value that `line` begins, or into it if it is an array.
    fn take_line(&mut self, line: &[u8]) -> Result<(), QueryError> {
        // `redis-protocol` reads on past a bare line feed, and would split the frame elsewhere.
        let [kind, text @ .., b'\r', b'\n'] = line else {
            return Err(QueryError::Malformed);
        };
        self.next_value += line.len();
        match (kind, text) {
            (b'+' | b'-' | b':', _) | (b'$' | b'*', b"-1") | (b'*', b"0") => {}
            (b'$', _) => self.next_value += length(text)? + 2,
            (b'*', [b'1'..=b'9', ..]) if self.open_arrays.len() < MAX_DEPTH => {
                self.open_arrays.push(length(text)?);
                return Ok(());
            }
            _ => return Err(QueryError::Malformed),
        }
        // A finished value may be the last of its array, and that array the last of the next.
        while self.open_arrays.pop_if(|left| *left == 1).is_some() {}
        if let Some(left) = self.open_arrays.last_mut() {
            *left -= 1;
        }
        Ok(())
    }
}

impl Decoder for Codec {
    type Item = OwnedFrame;
    type Error = QueryError;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<OwnedFrame>, QueryError> {
        let measured = self
            .measure(buffer)
            .inspect_err(|_| *self = Self::default());
        let Some(length) = measured? else {
            return Ok(None);
        };
        *self = Self::default();
        let Ok(Some((frame, _))) = decode::decode(&buffer[..length]) else {
            return Err(QueryError::Malformed);
        };
        buffer.advance(length);
        Ok(Some(frame))
    }
}

impl Encoder<&[&str]> for Codec {
    type Error = QueryError;

    fn encode(&mut self, command: &[&str], buffer: &mut BytesMut) -> Result<(), QueryError> {
        let words: Vec<_> = (command.iter())
            .map(|word| BorrowedFrame::BulkString(word.as_bytes()))
            .collect();
        encode::extend_encode_borrowed(buffer, &BorrowedFrame::Array(&words), false)
            .map_err(io::Error::other)?;
        Ok(())
    }
}

/// The number in the header of a bulk string or an array.
fn length(text: &[u8]) -> Result<usize, QueryError> {
    match str::from_utf8(text).ok().and_then(|text| text.parse().ok()) {
        Some(length @ ..=MAX_FRAME) => Ok(length),
        Some(_) => Err(QueryError::TooLarge),
        None => Err(QueryError::Malformed),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(bytes: &[u8]) -> Result<Option<OwnedFrame>, QueryError> {
        Codec::default().decode(&mut bytes.into())
    }

    #[test]
    fn a_frame_that_arrives_bytewise_is_decoded_at_its_last_byte() {
        let bytes = b"*3\r\n$6\r\nmaster\r\n:12\r\n*1\r\n*2\r\n$-1\r\n+OK\r\n";
        let (mut codec, mut buffer) = (Codec::default(), BytesMut::new());
        for (at, byte) in bytes.iter().enumerate() {
            buffer.extend_from_slice(&[*byte]);
            let frame = codec.decode(&mut buffer).unwrap();
            assert_eq!(frame.is_some(), at + 1 == bytes.len());
        }
        assert!(buffer.is_empty());
    }

    #[test]
    fn frames_are_told_apart_however_they_are_split() {
        let frames = [
            "$4\r\n\r\n*1\r\n",
            "*0\r\n",
            "*2\r\n*-1\r\n$0\r\n\r\n",
            "-ERR no\r\n",
        ];
        let stream = frames.concat();
        for step in 1..=stream.len() {
            let (mut codec, mut buffer, mut found) = (Codec::default(), BytesMut::new(), vec![]);
            for piece in stream.as_bytes().chunks(step) {
                buffer.extend_from_slice(piece);
                found.extend(std::iter::from_fn(|| codec.decode(&mut buffer).unwrap()));
            }
            let whole = frames.map(|frame| decode(frame.as_bytes()).unwrap().unwrap());
            assert_eq!(found, whole);
        }
    }

    #[test]
    fn other_protocols_are_refused() {
        for bytes in ["HTTP/1.1 400\r\n", "%1\r\n", "*00\r\n", "$-2\r\n", "\r\n"] {
            let refused = matches!(decode(bytes.as_bytes()), Err(QueryError::Malformed));
            assert!(refused, "{bytes}");
        }
    }

    #[test]
    fn deep_nesting_is_refused_even_when_hidden_behind_a_bare_line_feed() {
        let deep = "*1\r\n".repeat(500_000) + ":1\r\n";
        let hidden = format!("*2\r\n+a\n${}\r\n{deep}\r\n", deep.len());
        for bytes in [deep, hidden] {
            assert!(matches!(
                decode(bytes.as_bytes()),
                Err(QueryError::Malformed)
            ));
        }
    }

    #[test]
    fn an_endless_frame_is_refused() {
        for start in ["$999999999\r\n", "+"] {
            let bytes = [start.as_bytes(), &vec![b'x'; MAX_FRAME]].concat();
            assert!(matches!(decode(&bytes), Err(QueryError::TooLarge)));
        }
    }
}
