//! The values that settings take, and how they are read from text.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Deserializer, Serialize, de};

use crate::address::{Address, AddressError};

/// Above any real use, and far enough from overflow to be added to an instant.
const LONGEST: Duration = Duration::from_secs(24 * 60 * 60);

/// Where a listener takes clients.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Endpoint {
    Tcp(Address),
    Unix(PathBuf),
}

/// When a write is acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// As soon as the master has run it.
    #[default]
    Async,
    /// Once the replicas have it too.
    Replicated,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

/// Text that `Debug` hides and that no error message quotes.
#[derive(Clone, Debug)]
pub struct Secret(Arc<SecretString>);

/// A duration with its unit, such as `"15s"`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span(pub Duration);

/// A number of bytes, or a size with its unit, such as `"64MiB"`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Size(pub usize);

/// Permission bits. Only text will do: TOML cannot tell `660` from `0o1224`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mode(pub u32);

impl FromStr for Endpoint {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let text = text.trim();
        match text.strip_prefix("unix:") {
            Some("") => Err(AddressError::Shape),
            Some(path) => Ok(Self::Unix(PathBuf::from(path).components().collect())),
            None if text.starts_with('/') => Ok(Self::Unix(text.into())),
            None => text.parse().map(Self::Tcp),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl Secret {
    pub fn expose(&self) -> &str {
        self.0.expose_secret()
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(Arc::new(text.into()))
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.expose() == other.expose()
    }
}

impl Eq for Secret {}

impl<'de> Deserialize<'de> for Endpoint {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        text.parse().map_err(de::Error::custom)
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer).map(Self::from)
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expected = r#"a duration with its unit, from "1ms" to "24h", such as "15s""#;
        read(deserializer, expected, |value| {
            let span = humantime::parse_duration(value.as_str()?.trim()).ok()?;
            let range = Duration::from_millis(1)..=LONGEST;
            range.contains(&span).then_some(Self(span))
        })
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expected = r#"a size from "1KiB" to "1TiB", such as "64MiB""#;
        read(deserializer, expected, |value| {
            let bytes = match value {
                toml::Value::Integer(bytes) => u64::try_from(*bytes).ok()?,
                other => other.as_str()?.trim().parse::<bytesize::ByteSize>().ok()?.0,
            };
            let size = Self(usize::try_from(bytes).ok()?);
            (1 << 10..=1 << 40).contains(&bytes).then_some(size)
        })
    }
}

impl<'de> Deserialize<'de> for Mode {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let expected = r#"octal permissions in quotes, such as "660""#;
        read(deserializer, expected, |value| {
            let bits = u32::from_str_radix(value.as_str()?.trim(), 8).ok()?;
            (bits <= 0o777).then_some(Self(bits))
        })
    }
}

/// Gives one message, with an example, whether the type or the value is wrong.
fn read<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    expected: &str,
    convert: impl FnOnce(&toml::Value) -> Option<T>,
) -> Result<T, D::Error> {
    let value = toml::Value::deserialize(deserializer)?;
    convert(&value).ok_or_else(|| de::Error::custom(format!("expected {expected}, not {value}")))
}
