//! A tokio stream as the pump's socket: read and written without waiting.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWrite};

use crate::net::Stream;
use crate::pump::Socket;

/// rustls's limit on what it has taken and not yet sent.
const TLS_BUFFER: usize = 64 * 1024;

pub(super) struct TokioSocket {
    stream: Stream,
    /// Puts the socket's token on its task's ready list.
    waker: Waker,
}

impl TokioSocket {
    pub fn new(stream: Stream, waker: Waker) -> Self {
        Self { stream, waker }
    }

    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    pub fn into_stream(self) -> Stream {
        self.stream
    }
}

impl Socket for TokioSocket {
    /// Tokio knows this without a system call.
    #[inline]
    fn may_read(&mut self) -> bool {
        let cx = &mut Context::from_waker(&self.waker);
        match &self.stream {
            Stream::Tcp(stream) => stream.poll_read_ready(cx).is_ready(),
            Stream::Unix(stream) => stream.poll_read_ready(cx).is_ready(),
            Stream::Tls(_) => true,
        }
    }

    #[inline]
    fn poll_read(&mut self, mut to: impl BufMut) -> Poll<io::Result<usize>> {
        pin!(self.stream.read_buf(&mut to)).poll(&mut Context::from_waker(&self.waker))
    }

    #[inline]
    fn poll_write(&mut self, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(&mut Context::from_waker(&self.waker), bytes)
    }

    #[inline]
    fn poll_flush(&mut self) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(&mut Context::from_waker(&self.waker))
    }

    fn buffer_size(&self) -> usize {
        if matches!(self.stream, Stream::Tls(_)) {
            TLS_BUFFER
        } else {
            0
        }
    }

    fn poll_shutdown(&mut self) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(&mut Context::from_waker(&self.waker))
    }
}
