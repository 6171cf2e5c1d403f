//! A node's host and port, as Sentinel announces them or an operator types them.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A host name or IP address, and a port. Names are resolved again on every dial.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Address {
    /// IPv6 addresses carry no brackets here.
    pub host: String,
    pub port: u16,
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.host.contains(':') {
            write!(f, "[{}]:{}", self.host, self.port)
        } else {
            write!(f, "{}:{}", self.host, self.port)
        }
    }
}

/// The messages leave out the text itself, which may be a URL with a password in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("expected HOST:PORT, not a URL; credentials and TLS have settings of their own")]
    Url,
    #[error("expected HOST:PORT, such as 127.0.0.1:26379")]
    Shape,
    #[error("the port must be a number from 0 to 65535")]
    Port,
    #[error("expected one HOST:PORT; an IPv6 address goes in brackets, as in [::1]:26379")]
    Host,
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        if text.contains("://") {
            return Err(AddressError::Url);
        }
        let (host, port) = text
            .trim()
            .rsplit_once(':')
            .filter(|(host, _)| !host.is_empty())
            .ok_or(AddressError::Shape)?;
        let is_name = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
        let host = match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
            Some(inner) if inner.parse::<Ipv6Addr>().is_ok() => inner,
            None if host.chars().all(is_name) => host,
            _ => return Err(AddressError::Host),
        };
        Ok(Self {
            host: host.to_owned(),
            port: port.parse().map_err(|_| AddressError::Port)?,
        })
    }
}

impl From<std::net::SocketAddr> for Address {
    fn from(address: std::net::SocketAddr) -> Self {
        Self {
            host: address.ip().to_string(),
            port: address.port(),
        }
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?
            .parse()
            .map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_survives_a_round_trip() {
        for text in ["127.0.0.1:1", "[::1]:26379", "redis_0.svc-a.local.:65535"] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
        assert_eq!(" [::1]:5 ".parse::<Address>().unwrap().host, "::1");
    }

    #[test]
    fn each_mistake_has_its_message() {
        for (text, error) in [
            ("redis://:secret@host:1", AddressError::Url),
            ("host", AddressError::Shape),
            (":6479", AddressError::Shape),
            ("host:65536", AddressError::Port),
            ("host:", AddressError::Port),
            ("::1:26379", AddressError::Host),
            ("a:1, b:2", AddressError::Host),
            ("[host]:1", AddressError::Host),
        ] {
            assert_eq!(text.parse::<Address>(), Err(error), "{text}");
        }
    }
}
