//! Encodes requests and the few replies that the proxy gives itself.

pub const OK: &[u8] = b"+OK\r\n";
pub const QUEUED: &[u8] = b"+QUEUED\r\n";

/// What a timed-out blocking command and an aborted EXEC answer.
pub fn null_array(resp3: bool) -> &'static [u8] {
    if resp3 { b"_\r\n" } else { b"*-1\r\n" }
}

pub fn request<A: AsRef<[u8]>>(arguments: &[A]) -> Vec<u8> {
    let mut out = Vec::new();
    request_into(&mut out, arguments);
    out
}

pub fn request_into<A: AsRef<[u8]>>(out: &mut Vec<u8>, arguments: &[A]) {
    line_into(out, b'*', arguments.len());
    for argument in arguments {
        string_into(out, b'$', argument.as_ref());
    }
}

/// The request that a line of words spells.
#[cfg(test)]
pub fn words(line: &str) -> Vec<u8> {
    request(&line.split(' ').collect::<Vec<_>>())
}

/// A bulk (`$`) or verbatim (`=`) string.
pub fn string(kind: u8, text: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    string_into(&mut out, kind, text);
    out
}

pub fn integer(number: impl itoa::Integer) -> Vec<u8> {
    let mut out = Vec::new();
    line_into(&mut out, b':', number);
    out
}

pub(super) fn string_into(out: &mut Vec<u8>, kind: u8, text: &[u8]) {
    line_into(out, kind, text.len());
    out.extend_from_slice(text);
    out.extend_from_slice(b"\r\n");
}

pub(super) fn line_into(out: &mut Vec<u8>, kind: u8, number: impl itoa::Integer) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    out.extend_from_slice(b"\r\n");
}
