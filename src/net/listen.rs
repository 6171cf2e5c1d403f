//! Listeners, and connections that are accepted and belong to no runtime yet.

use std::io::{self, ErrorKind};
use std::iter;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use socket2::{Domain, SockAddr, SockRef, Socket, Type};
use tokio::io::Interest;
use tokio::net::{TcpStream, UnixStream};

use super::Stream;
use super::socket_file::SocketFile;
use crate::address::Address;
use crate::config::Endpoint;

/// The kernel lowers this to `net.core.somaxconn`.
pub(super) const BACKLOG: i32 = 65_535;

/// A bound socket. It closes with the last of its copies.
#[derive(Debug)]
pub struct Listener {
    // Declared first so that it is removed while the socket still pins its inode.
    file: Option<Arc<SocketFile>>,
    socket: Socket,
    endpoint: Endpoint,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ListenOptions {
    /// Share the address with a Masterline that is about to stop.
    pub takeover: bool,
    pub socket_mode: u32,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {endpoint}: {cause}{}", hint(cause))]
pub struct ListenError {
    pub endpoint: Endpoint,
    pub cause: io::Error,
}

/// A listener on the current runtime.
#[derive(Debug)]
pub struct Incoming {
    _file: Option<Arc<SocketFile>>,
    /// Only for its readiness: tokio's listeners tie what they accept to their own runtime.
    socket: TcpStream,
}

/// A connection that any thread may take up.
#[derive(Debug)]
pub struct Accepted {
    socket: Socket,
    /// `None` on a Unix socket.
    peer: Option<SocketAddr>,
}

impl Listener {
    pub fn bind(endpoint: &Endpoint, options: ListenOptions) -> Result<Self, ListenError> {
        Self::open(endpoint, options).map_err(|cause| ListenError {
            endpoint: endpoint.clone(),
            cause,
        })
    }

    /// The address as bound: with the real port, where port 0 was asked for.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self {
            file: self.file.clone(),
            socket: self.socket.try_clone()?,
            endpoint: self.endpoint.clone(),
        })
    }

    pub fn set_socket_mode(&self, mode: u32) -> io::Result<()> {
        self.file.iter().try_for_each(|file| file.set_mode(mode))
    }

    /// Ignores new TCP connection attempts, and lets those under way finish.
    ///
    /// Closing resets whatever enters the backlog after the last accept. An ignored attempt is
    /// repeated instead, and then reaches the process that shares the port.
    pub fn ignore_newcomers(&self) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if self.file.is_none() {
            use socket2::SockFilter;
            return self.socket.attach_filter(&[
                SockFilter::new(0x30, 0, 0, 13),       // Load TCP's flags.
                SockFilter::new(0x45, 0, 1, 0x02),     // With SYN among them,
                SockFilter::new(0x06, 0, 0, 0),        // drop the packet;
                SockFilter::new(0x06, 0, 0, u32::MAX), // otherwise keep all of it.
            ]);
        }
        Ok(())
    }

    pub fn into_incoming(self) -> io::Result<Incoming> {
        Ok(Incoming {
            _file: self.file,
            socket: TcpStream::from_std(self.socket.into())?,
        })
    }

    fn open(endpoint: &Endpoint, options: ListenOptions) -> io::Result<Self> {
        let (socket, file) = match endpoint {
            Endpoint::Tcp(address) => (listen_tcp(address, options.takeover)?, None),
            Endpoint::Unix(path) => {
                let (socket, file) = SocketFile::listen(path, options)?;
                (socket, Some(Arc::new(file)))
            }
        };
        socket.set_nonblocking(true)?;
        let bound = socket.local_addr()?.as_socket();
        Ok(Self {
            file,
            socket,
            endpoint: bound.map_or_else(|| endpoint.clone(), |at| Endpoint::Tcp(at.into())),
        })
    }
}

impl Incoming {
    pub fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Accepted>> {
        loop {
            ready!(self.socket.poll_read_ready(cx))?;
            let next = || accept(&SockRef::from(&self.socket));
            match self.socket.try_io(Interest::READABLE, next) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome),
            }
        }
    }

    /// Stops listening, and takes what still waits in the backlog.
    pub fn close(self) -> Vec<Accepted> {
        iter::from_fn(|| accept(&SockRef::from(&self.socket)).ok())
            .take(BACKLOG as usize)
            .collect()
    }
}

impl Accepted {
    /// Whether the client is on this host, in the sense of Redis's protected mode.
    pub fn is_local(&self) -> bool {
        self.peer
            .is_none_or(|at| at.ip().to_canonical().is_loopback())
    }

    /// The client's address; `None` on a Unix socket.
    pub fn peer(&self) -> Option<SocketAddr> {
        self.peer
    }

    /// Registers the connection with the current runtime.
    pub fn into_stream(self) -> io::Result<Stream> {
        match self.peer {
            Some(_) => TcpStream::from_std(self.socket.into()).map(Stream::Tcp),
            None => UnixStream::from_std(self.socket.into()).map(Stream::Unix),
        }
    }
}

fn listen_tcp(address: &Address, takeover: bool) -> io::Result<Socket> {
    // Every client tries the IPv4 address of a name such as localhost; not all try the other.
    let address = (address.host.as_str(), address.port)
        .to_socket_addrs()?
        .min_by_key(SocketAddr::is_ipv6)
        .ok_or(ErrorKind::AddrNotAvailable)?;
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    super::tune((&socket).into())?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(takeover)?;
    socket.bind(&SockAddr::from(address))?;
    socket.listen(BACKLOG)?;
    // Set only now, it lets a successor that asks share the port, while ours had to be free.
    socket.set_reuse_port(true)?;
    Ok(socket)
}

fn accept(listener: &Socket) -> io::Result<Accepted> {
    loop {
        match accept_nonblocking(listener) {
            Ok((socket, peer)) => {
                let peer = peer.as_socket();
                return Ok(Accepted { socket, peer });
            }
            Err(error) if error.kind() == ErrorKind::ConnectionAborted => {}
            Err(error) => return Err(error),
        }
    }
}

#[cfg(target_os = "linux")]
fn accept_nonblocking(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    use rustix::net::SocketFlags;
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    listener.accept4(flags.bits().cast_signed())
}

/// Elsewhere a connection inherits the listener's non-blocking mode.
#[cfg(not(target_os = "linux"))]
fn accept_nonblocking(listener: &Socket) -> io::Result<(Socket, SockAddr)> {
    listener.accept()
}

fn hint(cause: &io::Error) -> &'static str {
    match cause.kind() {
        ErrorKind::AddrInUse => "; to replace a Masterline of the same user, pass --takeover",
        _ => "",
    }
}
