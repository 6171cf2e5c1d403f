//! TCP ports that stay reserved while their server is down.
//!
//! A port is reserved by holding the UDP port of the same number. The kernel arbitrates that
//! between threads and processes, and releases it when the holder dies.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::ops::Range;

use socket2::{Domain, Socket, Type};

/// Below the ephemeral range, and clear of the default ports of Redis, Sentinel and Masterline.
const RANGE: Range<u16> = 10_000..26_000;

/// A TCP port that no other test takes until this is dropped.
#[derive(Debug)]
pub struct Port {
    number: u16,
    _reservation: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        (0..1000)
            .find_map(|_| Self::try_exactly(fastrand::u16(RANGE)))
            .expect("no free port")
    }

    pub fn exactly(number: u16) -> Self {
        Self::try_exactly(number).unwrap_or_else(|| panic!("port {number} is in use"))
    }

    pub fn try_exactly(number: u16) -> Option<Self> {
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, number));
        let reservation = UdpSocket::bind(address).ok()?;
        // The probe never listens, so a copy that a concurrent fork inherits blocks nobody.
        let probe = Socket::new(Domain::IPV4, Type::STREAM, None).ok()?;
        probe.set_reuse_address(true).ok()?;
        probe.bind(&address.into()).ok()?;
        Some(Self {
            number,
            _reservation: reservation,
        })
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    /// `127.0.0.1:port`.
    pub fn address(&self) -> String {
        self.on("127.0.0.1")
    }

    /// `host:port`, with an IPv6 host in brackets.
    pub fn on(&self, host: &str) -> String {
        if host.contains(':') {
            format!("[{host}]:{self}")
        } else {
            format!("{host}:{self}")
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}
