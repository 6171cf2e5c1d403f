//! The server's side of TLS, under a deadline.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use rustls::ServerConfig;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::{Stream, TlsError, tls};
use crate::config::ServerTls;

const DEADLINE: Duration = Duration::from_secs(10);

/// Shakes hands with the clients of one route. Clones share their settings.
#[derive(Clone, Debug)]
pub struct Acceptor {
    config: Arc<ArcSwap<ServerConfig>>,
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    /// What a TCP health check does, and so nothing to report.
    #[error("the client left during the TLS handshake")]
    Left,
    #[error("TLS handshake failed: {}", tls::explain(.0))]
    Failed(io::Error),
    #[error("no TLS handshake within {DEADLINE:?}")]
    Timeout,
}

impl Acceptor {
    pub fn new(settings: &ServerTls) -> Result<Self, TlsError> {
        Ok(Self {
            config: Arc::new(ArcSwap::from_pointee(tls::server(settings)?)),
        })
    }

    /// Makes this acceptor and its clones shake hands as `newer` does. Open connections stay.
    pub fn adopt(&self, newer: &Self) {
        self.config.store(newer.config.load_full());
    }

    pub async fn handshake(&self, stream: Stream) -> Result<Stream, HandshakeError> {
        let accept = TlsAcceptor::from(self.config.load_full()).accept(stream);
        match timeout(DEADLINE, accept).await {
            Ok(Ok(stream)) => Ok(Stream::Tls(Box::new(stream.into()))),
            Ok(Err(error)) if tls::is_hangup(&error) => Err(HandshakeError::Left),
            Ok(Err(error)) => Err(HandshakeError::Failed(error)),
            Err(_) => Err(HandshakeError::Timeout),
        }
    }
}
