//! RESP as bytes: where frames end, and views into them. Nothing here builds a value tree.

pub mod error;
mod inline;
pub mod reply;
pub mod request;
pub mod scan;
pub mod write;

/// Parses an integer as Redis does: no plus sign, no leading zero, no blanks.
pub fn integer(text: &[u8]) -> Option<i64> {
    match text {
        b"0" => Some(0),
        [b'1'..=b'9', ..] | [b'-', b'1'..=b'9', ..] => str::from_utf8(text).ok()?.parse().ok(),
        _ => None,
    }
}

/// Compares an option word as Redis does: in any case, and only up to a NUL.
pub fn is_word(argument: &[u8], word: &str) -> bool {
    let end = memchr::memchr(0, argument).unwrap_or(argument.len());
    argument[..end].eq_ignore_ascii_case(word.as_bytes())
}

/// Reads a canonical length of up to ten digits at `at`, and the CRLF after it.
///
/// Returns the length and the position after the line, or `None` for anything else, including a
/// line that is not whole yet.
#[inline(always)]
fn length_line(bytes: &[u8], at: usize) -> Option<(usize, usize)> {
    let digit = |byte: u8| usize::from(byte - b'0');
    match *bytes.get(at..)? {
        [a @ b'0'..=b'9', b'\r', b'\n', ..] => Some((digit(a), at + 3)),
        [a @ b'1'..=b'9', b @ b'0'..=b'9', b'\r', b'\n', ..] => {
            Some((digit(a) * 10 + digit(b), at + 4))
        }
        [b'1'..=b'9', ..] => {
            let (mut length, mut end) = (0usize, at);
            while end < at + 10 && bytes.get(end)?.is_ascii_digit() {
                length = length.checked_mul(10)?.checked_add(digit(bytes[end]))?;
                end += 1;
            }
            (bytes.get(end..end + 2)? == b"\r\n").then_some((length, end + 2))
        }
        _ => None,
    }
}
