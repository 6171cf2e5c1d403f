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
use crate::resp::scan::{Progress, Scanner};

/// Room for a list of several thousand masters.
const MAX_FRAME: usize = 4 << 20;
/// ROLE's reply has three levels.
const MAX_DEPTH: usize = 8;

#[derive(Debug, Default)]
pub(super) struct Codec {
    /// The scanner of an unfinished frame, and how many bytes it has taken.
    partial: Option<(Scanner, usize)>,
}

impl Decoder for Codec {
    type Item = OwnedFrame;
    type Error = QueryError;

    fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<OwnedFrame>, QueryError> {
        let (mut scanner, taken) = self.partial.take().unwrap_or((Scanner::replies(1), 0));
        let length = match scanner.scan(&buffer[taken..]) {
            Ok(Progress::Done(length)) if taken + length <= MAX_FRAME => taken + length,
            Ok(Progress::Partial(length)) if taken + length <= MAX_FRAME => {
                self.partial = Some((scanner, taken + length));
                return Ok(None);
            }
            Ok(_) => return Err(QueryError::TooLarge),
            Err(_) => return Err(QueryError::Malformed),
        };
        if !is_shallow(&buffer[..length], MAX_DEPTH) {
            return Err(QueryError::Malformed);
        }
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

/// Leaves must end in CRLF, or the decoder would split the frame elsewhere than the scanner did.
fn is_shallow(frame: &[u8], depth: usize) -> bool {
    if !frame.starts_with(b"*") {
        return matches!(frame, [b'+' | b'-' | b':' | b'$', .., b'\r', b'\n']);
    }
    let (Some(header), Some(depth)) = (memchr::memchr(b'\n', frame), depth.checked_sub(1)) else {
        return false;
    };
    let mut rest = &frame[header + 1..];
    while let Ok(Progress::Done(length)) = Scanner::replies(1).scan(rest) {
        if !is_shallow(&rest[..length], depth) {
            return false;
        }
        rest = &rest[length..];
    }
    rest.is_empty()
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
