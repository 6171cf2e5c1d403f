//! Where and how a client connects: TCP or Unix, with or without TLS and a login.

use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use socket2::Socket;

use crate::{Client, PATIENCE};

#[derive(Clone, Debug)]
pub struct Endpoint {
    target: Target,
    tls: Option<Arc<ClientConfig>>,
    auth: Option<Vec<String>>,
    timeout: Duration,
}

#[derive(Clone, Debug)]
enum Target {
    Tcp(String),
    Unix(PathBuf),
}

impl Endpoint {
    /// `address` is `host:port`.
    pub fn tcp(address: impl Into<String>) -> Self {
        Self::new(Target::Tcp(address.into()))
    }

    pub fn unix(path: impl Into<PathBuf>) -> Self {
        Self::new(Target::Unix(path.into()))
    }

    /// Speaks TLS, and expects a certificate for `localhost`. See [`crate::Ca::client_config`].
    pub fn tls(self, config: Arc<ClientConfig>) -> Self {
        Self {
            tls: Some(config),
            ..self
        }
    }

    /// Sends `AUTH password` on connecting.
    pub fn password(self, password: &str) -> Self {
        Self {
            auth: Some(vec!["AUTH".into(), password.into()]),
            ..self
        }
    }

    /// Sends `AUTH user password` on connecting.
    pub fn user(self, user: &str, password: &str) -> Self {
        Self {
            auth: Some(vec!["AUTH".into(), user.into(), password.into()]),
            ..self
        }
    }

    /// Bounds connecting, and each read and write. The default is [`PATIENCE`].
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    #[track_caller]
    pub fn connect(&self) -> Client {
        match self.try_connect() {
            Ok(client) => client,
            Err(error) => panic!("cannot connect to {:?}: {error}", self.target),
        }
    }

    pub fn try_connect(&self) -> io::Result<Client> {
        let mut client = Client::new(self.open()?);
        if let Some(auth) = &self.auth {
            let reply = client.try_call(auth)?;
            if reply != "OK" {
                return Err(io::Error::other(format!("AUTH answered {reply:?}")));
            }
        }
        Ok(client)
    }

    pub(crate) fn open(&self) -> io::Result<Stream> {
        let socket: Socket = match &self.target {
            Target::Tcp(address) => self.dial(address)?.into(),
            Target::Unix(path) => UnixStream::connect(path)?.into(),
        };
        socket.set_read_timeout(Some(self.timeout))?;
        socket.set_write_timeout(Some(self.timeout))?;
        let Some(config) = &self.tls else {
            return Ok(Stream::Plain(socket));
        };
        let name = ServerName::try_from("localhost").map_err(io::Error::other)?;
        let session = ClientConnection::new(config.clone(), name).map_err(io::Error::other)?;
        let mut tls = StreamOwned::new(session, socket);
        tls.conn.complete_io(&mut tls.sock)?;
        Ok(Stream::Tls(Box::new(tls)))
    }

    fn new(target: Target) -> Self {
        Self {
            target,
            tls: None,
            auth: None,
            timeout: PATIENCE,
        }
    }

    fn dial(&self, address: &str) -> io::Result<TcpStream> {
        let mut attempt = Err(io::ErrorKind::NotFound.into());
        for address in address.to_socket_addrs()? {
            attempt = attempt.or_else(|_| TcpStream::connect_timeout(&address, self.timeout));
        }
        let stream = attempt?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }
}

pub(crate) enum Stream {
    Plain(Socket),
    Tls(Box<StreamOwned<ClientConnection, Socket>>),
}

impl Stream {
    pub fn socket(&self) -> &Socket {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(tls) => &tls.sock,
        }
    }

    pub fn close_write(&mut self) -> io::Result<()> {
        if let Self::Tls(tls) = self {
            tls.conn.send_close_notify();
            tls.flush()?;
        }
        self.socket().shutdown(std::net::Shutdown::Write)
    }
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.read(buffer),
            Self::Tls(tls) => tls.read(buffer),
        }
    }
}

impl Write for Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Plain(socket) => socket.write(bytes),
            Self::Tls(tls) => tls.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        match self {
            Self::Plain(socket) => socket.flush(),
            Self::Tls(tls) => tls.flush(),
        }
    }
}
