//! Looks into replies that the scanner has found.

use super::length_line;
use super::scan::{Progress, Scanner};

/// The first word of an error reply.
pub fn error_code(reply: &[u8]) -> Option<&[u8]> {
    reply
        .strip_prefix(b"-")?
        .split(|byte| b" \r".contains(byte))
        .next()
}

pub fn is_error(reply: &[u8]) -> bool {
    matches!(reply, [b'-' | b'!', ..])
}

/// The last reply, if it is an error. `preface` says how many come before it.
pub fn last_error(replies: &[u8], preface: u32) -> Option<&[u8]> {
    if preface == 0 {
        return Some(replies).filter(|reply| is_error(reply));
    }
    let start = memchr::memrchr(b'\n', replies.strip_suffix(b"\n")?)? + 1;
    let line = &replies[start..];
    (line.starts_with(b"-") && frames(replies).last() == Some(line)).then_some(line)
}

pub fn is_null(reply: &[u8]) -> bool {
    matches!(reply, b"*-1\r\n" | b"$-1\r\n" | b"_\r\n")
}

pub fn integer(reply: &[u8]) -> Option<i64> {
    super::integer(reply.strip_prefix(b":")?.strip_suffix(b"\r\n")?)
}

/// The contents of a simple, bulk or verbatim string.
pub fn text(reply: &[u8]) -> Option<&[u8]> {
    let body = reply.strip_suffix(b"\r\n")?;
    match body.first()? {
        b'+' => body.get(1..),
        b'$' | b'=' => body.get(length_line(reply, 1)?.1..),
        _ => None,
    }
}

/// The whole frames at the start of `bytes`.
pub fn frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let Ok(Progress::Done(end)) = Scanner::frame(*bytes.first()?).scan(bytes) else {
            return None;
        };
        bytes.split_off(..end)
    })
}

/// An aggregate's header line, and the frames after it. Anything else is all header.
pub fn split_aggregate(reply: &[u8]) -> (&[u8], &[u8]) {
    match (reply.first(), length_line(reply, 1)) {
        (Some(b'*' | b'~' | b'%' | b'>'), Some((_, end))) => reply.split_at(end),
        _ => (reply, &[]),
    }
}

/// The elements of an aggregate that have arrived; a map gives keys and values in turn.
pub fn elements(reply: &[u8]) -> impl Iterator<Item = &[u8]> {
    frames(split_aggregate(reply).1)
}

/// A value of a map, or of the flat array that stands for one in RESP2.
pub fn field<'a>(reply: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let mut elements = elements(reply);
    loop {
        let (key, value) = (elements.next()?, elements.next()?);
        if text(key) == Some(name.as_bytes()) {
            return Some(value);
        }
    }
}

/// A copy of `reply` with `new` in place of `part`, which must be a slice of it.
pub fn replace(reply: &[u8], part: &[u8], new: &[u8]) -> Vec<u8> {
    let start = part.as_ptr().addr() - reply.as_ptr().addr();
    [&reply[..start], new, &reply[start + part.len()..]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_is_found_and_replaced_in_both_protocols() {
        for header in ["*4", "%2"] {
            let reply = format!("{header}\r\n$4\r\nrole\r\n$2\r\nid\r\n$2\r\nid\r\n:7\r\n");
            let id = field(reply.as_bytes(), "id").unwrap();
            assert_eq!(integer(id), Some(7));
            let replaced = replace(reply.as_bytes(), id, b":42\r\n");
            assert_eq!(replaced, reply.replace(":7", ":42").as_bytes());
        }
    }

    #[test]
    fn an_error_code_is_a_whole_word() {
        assert_eq!(
            error_code(b"-BUSYKEY taken\r\n"),
            Some(b"BUSYKEY".as_slice())
        );
        assert_eq!(error_code(b"-LOADING\r\n"), Some(b"LOADING".as_slice()));
        assert_eq!(error_code(b"+LOADING\r\n"), None);
    }
}
