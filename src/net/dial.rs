//! Resolves, connects and shakes hands, under a deadline.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwapOption;
use futures_util::stream::{FuturesUnordered, StreamExt};
use rustls::pki_types::ServerName;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsConnector;

use super::{Stream, TlsError, tls};
use crate::address::Address;
use crate::config::ClientTls;

const DEADLINE: Duration = Duration::from_secs(3);
/// The head start that each of a name's addresses has on the next.
const STAGGER: Duration = Duration::from_millis(50);

/// Opens connections on one leg. Clones share their settings. The default speaks plain TCP.
#[derive(Clone, Default)]
pub struct Dialer {
    secure: Arc<ArcSwapOption<Secure>>,
}

/// Why a dial failed. The caller knows the address, and says it.
#[derive(Debug, thiserror::Error)]
pub enum DialError {
    #[error("cannot resolve the host name: {0}")]
    Resolve(io::Error),
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("no answer within {DEADLINE:?}")]
    Timeout,
    #[error("TLS handshake failed: {}", tls::explain(.0))]
    Tls(io::Error),
    #[error("no answer to the TLS handshake within {DEADLINE:?}; does that port speak TLS?")]
    TlsTimeout,
}

struct Secure {
    connector: TlsConnector,
    name: Option<ServerName<'static>>,
}

impl Dialer {
    pub fn new(settings: Option<&ClientTls>) -> Result<Self, TlsError> {
        let secure = settings.map(Secure::new).transpose()?;
        Ok(Self {
            secure: Arc::new(ArcSwapOption::from_pointee(secure)),
        })
    }

    /// Makes this dialer and its clones dial as `newer` does. Open connections stay.
    pub fn adopt(&self, newer: &Self) {
        self.secure.store(newer.secure.load_full());
    }

    pub async fn dial(&self, address: &Address) -> Result<Stream, DialError> {
        let deadline = Instant::now() + DEADLINE;
        let stream = timeout_at(deadline, connect(address))
            .await
            .map_err(|_| DialError::Timeout)??;
        let Some(secure) = self.secure.load_full() else {
            return Ok(stream);
        };
        // Boxed, so that a plain dial does not carry the room for a handshake.
        timeout_at(deadline, Box::pin(secure.handshake(address, stream)))
            .await
            .map_err(|_| DialError::TlsTimeout)?
            .map_err(DialError::Tls)
    }
}

impl std::fmt::Debug for Dialer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let tls = self.secure.load().is_some();
        f.debug_struct("Dialer").field("tls", &tls).finish()
    }
}

impl Secure {
    fn new(settings: &ClientTls) -> Result<Self, TlsError> {
        let name = settings.server_name.as_ref().map(|name| {
            ServerName::try_from(name.clone()).map_err(|_| TlsError::Name(name.clone()))
        });
        Ok(Self {
            connector: Arc::new(tls::client(settings)?).into(),
            name: name.transpose()?,
        })
    }

    async fn handshake(&self, address: &Address, stream: Stream) -> io::Result<Stream> {
        let name = match &self.name {
            Some(name) => name.clone(),
            None => ServerName::try_from(address.host.clone()).map_err(io::Error::other)?,
        };
        let stream = self.connector.connect(name, stream).await?;
        Ok(Stream::Tls(Box::new(stream.into())))
    }
}

/// Tries all of a name's addresses, so that one which swallows packets hides no other.
async fn connect(address: &Address) -> Result<Stream, DialError> {
    let found = lookup_host((address.host.as_str(), address.port)).await;
    let attempts = (0..)
        .zip(found.map_err(DialError::Resolve)?)
        .map(|(rank, address)| attempt(address, STAGGER * rank));
    race(attempts).await.map(Stream::Tcp)
}

/// If all fail, the first one's error counts. The resolver lists last the addresses that this host
/// has no route to, and their errors say nothing about the peer.
async fn race<T>(
    attempts: impl Iterator<Item = impl Future<Output = io::Result<T>>>,
) -> Result<T, DialError> {
    let mut attempts: FuturesUnordered<_> = (attempts.enumerate())
        .map(|(rank, attempt)| async move { (rank, attempt.await) })
        .collect();
    let mut failure = DialError::Resolve(io::ErrorKind::NotFound.into());
    while let Some(outcome) = attempts.next().await {
        match outcome {
            (_, Ok(stream)) => return Ok(stream),
            (0, Err(error)) => failure = DialError::Connect(error),
            (_, Err(_)) => {}
        }
    }
    Err(failure)
}

async fn attempt(address: SocketAddr, delay: Duration) -> io::Result<TcpStream> {
    if !delay.is_zero() {
        sleep(delay).await;
    }
    let stream = TcpStream::connect(address).await?;
    super::tune((&stream).into())?;
    Ok(stream)
}

#[cfg(test)]
mod tests {
    use std::future::ready;
    use std::io::ErrorKind::{self, ConnectionRefused, NetworkUnreachable};

    use super::*;

    async fn race_of(outcomes: [Result<(), ErrorKind>; 2]) -> Result<(), DialError> {
        race(outcomes.map(|it| ready(it.map_err(Into::into))).into_iter()).await
    }

    #[tokio::test]
    async fn an_address_without_a_route_hides_no_refusal() {
        let outcome = race_of([Err(ConnectionRefused), Err(NetworkUnreachable)]).await;
        assert!(matches!(outcome, Err(DialError::Connect(e)) if e.kind() == ConnectionRefused));
    }

    #[tokio::test]
    async fn a_refusal_hides_no_address_that_answers() {
        assert!(race_of([Err(ConnectionRefused), Ok(())]).await.is_ok());
    }
}
