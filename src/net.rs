//! Sockets and TLS: the one stream type, and the ways to get one.

mod dial;
mod handshake;
mod listen;
mod socket_file;
mod stream;
mod tls;

use std::io;
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};

pub use dial::{DialError, Dialer};
pub use handshake::{Acceptor, HandshakeError};
pub use listen::{Accepted, Incoming, ListenError, ListenOptions, Listener};
pub use stream::Stream;
pub use tls::{TlsError, expiry, explain as explain_tls};

/// Sends small writes at once, and notices within a minute a peer that vanished.
fn tune(socket: SockRef<'_>) -> io::Result<()> {
    let keepalive = TcpKeepalive::new()
        .with_time(Duration::from_secs(30))
        .with_interval(Duration::from_secs(10))
        .with_retries(3);
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_keepalive(&keepalive)
}
