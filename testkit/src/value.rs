//! RESP2 and RESP3 replies, parsed independently of the code under test.

use std::fmt;
use std::io::{self, BufRead, Read};

/// A reply. It compares with text (`== "OK"`, never true of an error) and with integers (`== 1`).
#[derive(Clone, PartialEq, Eq)]
pub enum Value {
    Simple(String),
    Error(String),
    Int(i64),
    /// A bulk string, or a verbatim one without its format.
    Bulk(Vec<u8>),
    /// Any of the three nulls.
    Null,
    Bool(bool),
    /// A double or a big number, as sent.
    Number(String),
    Array(Vec<Value>),
    Set(Vec<Value>),
    Push(Vec<Value>),
    /// Keys and values in turn, as RESP2 sends them.
    Map(Vec<Value>),
}

impl Value {
    /// The text of a string or number.
    #[track_caller]
    pub fn text(&self) -> String {
        match self {
            Self::Simple(text) | Self::Number(text) => text.clone(),
            Self::Bulk(bytes) => String::from_utf8_lossy(bytes).into_owned(),
            Self::Int(number) => number.to_string(),
            _ => panic!("expected text, got {self:?}"),
        }
    }

    #[track_caller]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Simple(text) => text.as_bytes(),
            Self::Bulk(bytes) => bytes,
            _ => panic!("expected a string, got {self:?}"),
        }
    }

    /// An integer, or a string that spells one.
    #[track_caller]
    pub fn int(&self) -> i64 {
        let Ok(number) = self.text().parse() else {
            panic!("expected an integer, got {self:?}")
        };
        number
    }

    /// The elements of any aggregate.
    #[track_caller]
    pub fn items(&self) -> &[Value] {
        match self {
            Self::Array(items) | Self::Set(items) | Self::Push(items) | Self::Map(items) => items,
            _ => panic!("expected an aggregate, got {self:?}"),
        }
    }

    /// The text of each element.
    #[track_caller]
    pub fn texts(&self) -> Vec<String> {
        self.items().iter().map(Self::text).collect()
    }

    /// The value for `key`, in a map or an array of keys and values.
    #[track_caller]
    pub fn field(&self, key: &str) -> &Value {
        let Some(pair) = self.items().chunks_exact(2).find(|pair| pair[0] == key) else {
            panic!("no field {key} in {self:?}")
        };
        &pair[1]
    }

    /// The first word of an error, such as `INDOUBT`.
    pub fn error_code(&self) -> Option<&str> {
        match self {
            Self::Error(text) => text.split(' ').next(),
            _ => None,
        }
    }

    /// Whether this is an error whose text starts with `prefix`.
    pub fn is_error(&self, prefix: &str) -> bool {
        matches!(self, Self::Error(text) if text.starts_with(prefix))
    }

    #[track_caller]
    pub fn assert_error(&self, prefix: &str) {
        assert!(self.is_error(prefix), "expected -{prefix}, got {self:?}");
    }

    /// Reads one value, and appends the bytes that it took to `raw`.
    pub(crate) fn read(input: &mut impl BufRead, raw: &mut Vec<u8>) -> io::Result<Self> {
        let start = raw.len();
        input.read_until(b'\n', raw)?;
        if raw[start..].last() != Some(&b'\n') {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let [kind, line @ .., b'\r', b'\n'] = &raw[start..] else {
            return Err(malformed(&raw[start..]));
        };
        let (kind, line) = (*kind, String::from_utf8_lossy(line).into_owned());
        let length = || {
            line.parse::<usize>()
                .map_err(|_| malformed(line.as_bytes()))
        };
        let mut items = |count| {
            (0..count)
                .map(|_| Self::read(input, raw))
                .collect::<io::Result<_>>()
        };
        Ok(match kind {
            b'+' => Self::Simple(line),
            b'-' => Self::Error(line),
            b':' => Self::Int(line.parse().map_err(|_| malformed(line.as_bytes()))?),
            b',' | b'(' => Self::Number(line),
            b'#' => Self::Bool(line == "t"),
            b'_' => Self::Null,
            b'$' | b'*' if line == "-1" => Self::Null,
            b'*' => Self::Array(items(length()?)?),
            b'~' => Self::Set(items(length()?)?),
            b'>' => Self::Push(items(length()?)?),
            b'%' => Self::Map(items(length()? * 2)?),
            b'|' => {
                items(length()? * 2)?;
                Self::read(input, raw)?
            }
            b'$' => Self::Bulk(read_bulk(input, raw, length()?)?),
            b'=' => Self::Bulk(read_bulk(input, raw, length()?)?.split_off("txt:".len())),
            b'!' => Self::Error(Self::Bulk(read_bulk(input, raw, length()?)?).text()),
            _ => return Err(malformed(&raw[start..])),
        })
    }
}

fn read_bulk(input: &mut impl BufRead, raw: &mut Vec<u8>, length: usize) -> io::Result<Vec<u8>> {
    let start = raw.len();
    if input.take(length as u64 + 2).read_to_end(raw)? < length + 2 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let body = raw[start..]
        .strip_suffix(b"\r\n")
        .ok_or_else(|| malformed(&raw[start + length..]))?;
    Ok(body.to_vec())
}

fn malformed(bytes: &[u8]) -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        format!("malformed reply at {}", excerpt(bytes)),
    )
}

fn excerpt(bytes: &[u8]) -> String {
    const SHOWN: usize = 400;
    if bytes.len() > SHOWN {
        format!(
            "\"{}\"… ({} bytes)",
            bytes[..SHOWN].escape_ascii(),
            bytes.len()
        )
    } else {
        format!("\"{}\"", bytes.escape_ascii())
    }
}

impl PartialEq<&str> for Value {
    fn eq(&self, other: &&str) -> bool {
        matches!(self, Self::Simple(_) | Self::Bulk(_)) && self.bytes() == other.as_bytes()
    }
}

impl PartialEq<String> for Value {
    fn eq(&self, other: &String) -> bool {
        *self == other.as_str()
    }
}

impl PartialEq<i64> for Value {
    fn eq(&self, other: &i64) -> bool {
        *self == Self::Int(*other)
    }
}

impl fmt::Debug for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Simple(text) => write!(f, "+{text}"),
            Self::Error(text) => write!(f, "-{text}"),
            Self::Int(number) => write!(f, ":{number}"),
            Self::Bulk(bytes) => f.write_str(&excerpt(bytes)),
            Self::Null => f.write_str("null"),
            Self::Bool(truth) => write!(f, "{truth}"),
            Self::Number(text) => f.write_str(text),
            Self::Array(items) => write!(f, "{items:?}"),
            Self::Set(items) => write!(f, "set{items:?}"),
            Self::Push(items) => write!(f, "push{items:?}"),
            Self::Map(items) => write!(f, "map{items:?}"),
        }
    }
}
