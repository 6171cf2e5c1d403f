//! Finds clients' requests, accepting and refusing what Redis does.
//!
//! Only the canonical form, an array of bulk strings, is ever forwarded. The other forms that Redis
//! accepts (inline, empty, sloppy line ends) are rewritten by [`normalise`] first.

use super::{inline, integer, length_line, write};
use crate::command::Command;

/// What [`normalise`] makes of a request without arguments, which gets no reply.
pub const EMPTY: &[u8] = b"*0\r\n";
/// Redis's limit on an inline request and on a header line.
const LONGEST_LINE: usize = 64 * 1024;
/// Redis's limit on an argument from a client that has not logged in.
pub const LONGEST_UNAUTHENTICATED: usize = 16_384;
/// Redis's default `proto-max-bulk-len`.
const LONGEST_BULK: usize = 512 << 20;

/// The limits that apply to one client.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    arguments: usize,
    bulk: usize,
    request: usize,
    authenticated: bool,
}

impl Bounds {
    pub fn new(request: usize, authenticated: bool) -> Self {
        let (arguments, bulk) = match authenticated {
            true => (i32::MAX as usize, LONGEST_BULK.max(request / 2)),
            false => (10, LONGEST_UNAUTHENTICATED),
        };
        Self {
            arguments,
            bulk,
            request,
            authenticated,
        }
    }
}

/// The texts are Redis's own, but for the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    #[error("too big inline request")]
    InlineTooBig,
    #[error("unbalanced quotes in request")]
    UnbalancedQuotes,
    #[error("too big mbulk count string")]
    CountTooBig,
    #[error("invalid multibulk length")]
    InvalidCount,
    #[error("unauthenticated multibulk length")]
    UnauthenticatedCount,
    #[error("too big bulk count string")]
    LengthTooBig,
    #[error("expected '$', got ")]
    NotBulk(u8),
    #[error("invalid bulk length")]
    InvalidLength,
    #[error("unauthenticated bulk length")]
    UnauthenticatedLength,
    #[error("request is larger than Masterline's limit of {0} bytes (limits.request)")]
    TooLarge(usize),
}

impl ProtocolError {
    pub fn reply(self) -> Vec<u8> {
        let mut reply = format!("-ERR Protocol error: {self}").into_bytes();
        if let Self::NotBulk(byte) = self {
            let shown = if b"\r\n".contains(&byte) { b' ' } else { byte };
            reply.extend([b'\'', shown, b'\'']);
        }
        reply.extend(b"\r\n");
        reply
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Found {
    /// A canonical request of this length.
    Request(usize),
    /// A whole request of this length, in a form that needs [`normalise`].
    Irregular(usize),
    /// More must arrive.
    Partial,
}

/// The position inside a request that has arrived in part.
#[derive(Clone, Copy, Debug, Default)]
pub struct Finder {
    /// Where the next argument starts; zero before the count is read.
    at: usize,
    arguments_left: usize,
    irregular: bool,
    /// The request is at least this long.
    at_least: usize,
}

impl Finder {
    /// Looks for the end of the request that starts `bytes`. After `Partial`, call it again with
    /// the same start; after anything else it is ready for another request.
    #[inline]
    pub fn find(&mut self, bytes: &[u8], bounds: &Bounds) -> Result<Found, ProtocolError> {
        let mut state = std::mem::take(self);
        let found = state.advance(bytes, bounds);
        if found == Ok(Found::Partial) {
            *self = state;
        }
        found
    }

    /// How long the unfinished request is known to be.
    pub fn at_least(&self) -> usize {
        self.at_least
    }

    #[inline(always)]
    fn advance(&mut self, bytes: &[u8], bounds: &Bounds) -> Result<Found, ProtocolError> {
        if self.at == 0 {
            match bytes.first() {
                None => return Ok(Found::Partial),
                Some(b'*') => {}
                Some(_) => return find_inline(bytes),
            }
            (self.arguments_left, self.at) = match length_line(bytes, 1) {
                Some((count, next)) if count > 0 && count <= bounds.arguments => (count, next),
                _ => match odd_count(bytes, bounds)? {
                    Some(header) => self.note_irregular(header),
                    None => return Ok(Found::Partial),
                },
            };
        }
        while self.arguments_left > 0 {
            let (length, start) = match (bytes.get(self.at), length_line(bytes, self.at + 1)) {
                (Some(b'$'), Some((length, next))) if length <= bounds.bulk => (length, next),
                _ => match odd_length(bytes, self.at, bounds)? {
                    Some(header) => self.note_irregular(header),
                    None => return Ok(Found::Partial),
                },
            };
            let end = start + length + 2;
            if end > bounds.request {
                return Err(ProtocolError::TooLarge(bounds.request));
            }
            let Some(ending) = bytes.get(end - 2..end) else {
                self.at_least = end;
                return Ok(Found::Partial);
            };
            self.irregular |= ending != b"\r\n";
            self.at = end;
            self.arguments_left -= 1;
        }
        Ok(if self.irregular {
            Found::Irregular(self.at)
        } else {
            Found::Request(self.at)
        })
    }

    fn note_irregular(&mut self, header: (usize, usize)) -> (usize, usize) {
        self.irregular = true;
        header
    }
}

/// A whole, canonical request.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a>(pub &'a [u8]);

impl<'a> Request<'a> {
    /// The request that starts `bytes`, if it is whole and canonical.
    #[inline(always)]
    pub fn first(bytes: &'a [u8], bounds: &Bounds) -> Option<Self> {
        match Finder::default().advance(bytes, bounds) {
            Ok(Found::Request(length)) => Some(Self(&bytes[..length])),
            _ => None,
        }
    }

    /// Splits bytes that hold only canonical requests.
    pub fn each(mut bytes: &'a [u8]) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let request = Self::first(bytes, &Bounds::new(usize::MAX, true))?;
            bytes.split_off(..request.0.len()).map(Self)
        })
    }

    #[inline(always)]
    pub fn command(self) -> Command {
        let name = match self.0 {
            // Most requests have under ten arguments, and most names under ten letters.
            [_, _, b'\r', _, _, length @ b'0'..=b'9', b'\r', _, rest @ ..] => {
                rest.get(..usize::from(length - b'0'))
            }
            _ => self.argument(0),
        };
        Command::find(name.unwrap_or_default(), || self.argument(1))
    }

    /// The command's name comes first.
    #[inline]
    pub fn arguments(self) -> impl Iterator<Item = &'a [u8]> {
        let mut at = length_line(self.0, 1).map_or(self.0.len(), |(_, next)| next);
        std::iter::from_fn(move || {
            let (length, start) = length_line(self.0, at + 1)?;
            at = start + length + 2;
            self.0.get(start..start + length)
        })
    }

    pub fn argument(self, index: usize) -> Option<&'a [u8]> {
        self.arguments().nth(index)
    }

    /// The number of arguments, the name included.
    pub fn count(self) -> usize {
        length_line(self.0, 1).map_or(0, |(count, _)| count)
    }

    /// A copy in which `change` may replace each argument, given its index.
    pub fn rewrite(self, mut change: impl FnMut(usize, &[u8]) -> Option<Vec<u8>>) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.0.len());
        write::line_into(&mut out, b'*', self.count());
        for (index, old) in self.arguments().enumerate() {
            write::string_into(&mut out, b'$', change(index, old).as_deref().unwrap_or(old));
        }
        out
    }
}

/// Appends `bytes` to `out`, with every whole request at their start in canonical form.
pub fn normalise(mut bytes: &[u8], out: &mut Vec<u8>) {
    let bounds = Bounds::new(usize::MAX, true);
    loop {
        let length = match Finder::default().find(bytes, &bounds) {
            Ok(Found::Request(length)) => {
                out.extend_from_slice(&bytes[..length]);
                length
            }
            Ok(Found::Irregular(length)) => {
                write_canonical(&bytes[..length], out);
                length
            }
            Ok(Found::Partial) | Err(_) => return out.extend_from_slice(bytes),
        };
        bytes = &bytes[length..];
    }
}

fn write_canonical(request: &[u8], out: &mut Vec<u8>) {
    let Some((count, start)) = header_line(request).filter(|_| request.starts_with(b"*")) else {
        return write::request_into(out, &inline::split(request).unwrap_or_default());
    };
    write::line_into(out, b'*', count.unwrap_or(0).max(0));
    let mut rest = &request[start..];
    let arguments = std::iter::from_fn(|| {
        let (length, start) = header_line(rest)?;
        let end = start + usize::try_from(length?).ok()?;
        rest.split_off(..end + 2)?.get(start..end)
    });
    arguments.for_each(|argument| write::string_into(out, b'$', argument));
}

/// Redis searches its buffer as a C string, so a NUL hides the end of a line.
fn find_before_nul(byte: u8, bytes: &[u8]) -> Option<usize> {
    memchr::memchr2(byte, 0, bytes).filter(|&at| bytes[at] == byte)
}

fn find_inline(bytes: &[u8]) -> Result<Found, ProtocolError> {
    // Redis finds a longer line only if it ends within the read that passes the limit.
    match find_before_nul(b'\n', &bytes[..bytes.len().min(2 * LONGEST_LINE)]) {
        None if bytes.len() > LONGEST_LINE => Err(ProtocolError::InlineTooBig),
        None => Ok(Found::Partial),
        Some(end) if inline::split(&bytes[..end]).is_none() => Err(ProtocolError::UnbalancedQuotes),
        Some(end) => Ok(Found::Irregular(end + 1)),
    }
}

/// A header's number and the position after it. Redis skips the byte after the CR unseen.
fn header_line(bytes: &[u8]) -> Option<(Option<i64>, usize)> {
    let end = find_before_nul(b'\r', bytes).filter(|end| end + 1 < bytes.len())?;
    Some((bytes.get(1..end).and_then(integer), end + 2))
}

#[cold]
fn odd_count(bytes: &[u8], bounds: &Bounds) -> Result<Option<(usize, usize)>, ProtocolError> {
    match header_line(bytes) {
        None if bytes.len() > LONGEST_LINE => Err(ProtocolError::CountTooBig),
        None => Ok(None),
        Some((Some(count @ ..=0x7fff_ffff), next)) => match usize::try_from(count).unwrap_or(0) {
            count if count > bounds.arguments => Err(ProtocolError::UnauthenticatedCount),
            count => Ok(Some((count, next))),
        },
        Some(_) => Err(ProtocolError::InvalidCount),
    }
}

#[cold]
fn odd_length(
    bytes: &[u8],
    at: usize,
    bounds: &Bounds,
) -> Result<Option<(usize, usize)>, ProtocolError> {
    let header = &bytes[at..];
    let Some((length, next)) = header_line(header) else {
        return match header.len() > LONGEST_LINE {
            true => Err(ProtocolError::LengthTooBig),
            false => Ok(None),
        };
    };
    if header[0] != b'$' {
        return Err(ProtocolError::NotBulk(header[0]));
    }
    match length.and_then(|length| usize::try_from(length).ok()) {
        Some(length) if length <= bounds.bulk => Ok(Some((length, at + next))),
        Some(..=LONGEST_BULK) if !bounds.authenticated => Err(ProtocolError::UnauthenticatedLength),
        _ => Err(ProtocolError::InvalidLength),
    }
}

#[cfg(test)]
mod tests {
    use super::ProtocolError::*;
    use super::*;

    fn find(bytes: &[u8], authenticated: bool) -> Result<Found, ProtocolError> {
        Finder::default().find(bytes, &Bounds::new(1 << 30, authenticated))
    }

    #[test]
    fn a_request_is_found_when_its_last_byte_arrives() {
        let request = write::request(&[b"SET".as_slice(), b"", &[b'\n'; 300]]);
        let (mut finder, bounds) = (Finder::default(), Bounds::new(1000, true));
        for end in 0..request.len() {
            assert_eq!(finder.find(&request[..end], &bounds), Ok(Found::Partial));
        }
        assert_eq!(
            finder.find(&request, &bounds),
            Ok(Found::Request(request.len()))
        );
        assert_eq!(Request(&request).argument(2), Some([b'\n'; 300].as_slice()));
    }

    #[test]
    fn irregular_forms_become_canonical() {
        let mut out = Vec::new();
        normalise(
            b"\r\n*0\r\n*-1\r\nget 'a b'\n*1\rx$4\ryPINGzz*1\r\n$4",
            &mut out,
        );
        assert_eq!(
            out,
            b"*0\r\n*0\r\n*0\r\n*2\r\n$3\r\nget\r\n$3\r\na b\r\n*1\r\n$4\r\nPING\r\n*1\r\n$4"
        );
    }

    #[test]
    fn malformed_requests_are_refused_from_their_headers() {
        for (bytes, error) in [
            ("*01\r\n", InvalidCount),
            ("*2147483648\r\n", InvalidCount),
            ("*1\r\n:1\r\n", NotBulk(b':')),
            ("*1\r\n$-1\r\n", InvalidLength),
            ("*1\r\n$536870913\r\n", InvalidLength),
            ("get \"a\r\n", UnbalancedQuotes),
        ] {
            assert_eq!(find(bytes.as_bytes(), true), Err(error), "{bytes}");
        }
        assert_eq!(find(b"*11\r\n", false), Err(UnauthenticatedCount));
        assert_eq!(find(b"*1\r\n$16385\r\n", false), Err(UnauthenticatedLength));
        assert_eq!(find(&[b'a'; LONGEST_LINE + 1], true), Err(InlineTooBig));
        let small = Bounds::new(100, true);
        assert_eq!(
            Finder::default().find(b"*1\r\n$100\r\n", &small),
            Err(TooLarge(100))
        );
    }
}
