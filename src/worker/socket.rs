//! A tokio stream as the pump's socket: read and written without waiting.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use tokio::io::{AsyncReadExt, AsyncWrite, Interest};
use tokio::net::TcpStream;

use crate::net::Stream;
use crate::pump::{Room, Socket};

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
    #[inline(always)]
    fn may_read(&mut self) -> bool {
        let cx = &mut Context::from_waker(&self.waker);
        match &self.stream {
            Stream::Tcp(stream) => stream.poll_read_ready(cx).is_ready(),
            Stream::Unix(stream) => stream.poll_read_ready(cx).is_ready(),
            Stream::Tls(_) => true,
        }
    }

    #[inline(always)]
    fn poll_read(&mut self, mut to: Room<'_>) -> Poll<io::Result<usize>> {
        let spare = to.get_ref().capacity() - to.get_ref().len();
        if let Stream::Tcp(stream) = &self.stream
            && (1..=to.limit()).contains(&spare)
            && let Some(length) = receive(stream, to.get_mut(), spare)?
        {
            return Poll::Ready(Ok(length));
        }
        pin!(self.stream.read_buf(&mut to)).poll(&mut Context::from_waker(&self.waker))
    }

    #[inline(always)]
    fn poll_write(&mut self, bytes: &[u8]) -> Poll<io::Result<usize>> {
        // A socket nearly always has room, and asking the runtime first costs more than a rare retry.
        if !matches!(self.stream, Stream::Tls(_)) {
            match send(&self.stream, bytes, SendFlags::empty()) {
                Err(Errno::AGAIN | Errno::INTR) => {}
                outcome => return Poll::Ready(Ok(outcome?)),
            }
        }
        Pin::new(&mut self.stream).poll_write(&mut Context::from_waker(&self.waker), bytes)
    }

    #[inline]
    fn poll_flush(&mut self) -> Poll<io::Result<()>> {
        match &mut self.stream {
            Stream::Tls(tls) => Pin::new(tls).poll_flush(&mut Context::from_waker(&self.waker)),
            Stream::Tcp(_) | Stream::Unix(_) => Poll::Ready(Ok(())),
        }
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

/// Reads into the `spare` bytes of a vector, without the layers of tokio's own read. `None` if
/// there was nothing to read, and then no wake-up has been asked for.
#[inline(always)]
fn receive(stream: &TcpStream, to: &mut Vec<u8>, spare: usize) -> io::Result<Option<usize>> {
    let mut received = None;
    let outcome = stream.try_io(Interest::READABLE, || {
        let (length, _) = recv(stream, spare_capacity(to), RecvFlags::empty())?;
        received = Some(length);
        // A short read has emptied the socket. Telling tokio so saves the read that would find out.
        match (1..spare).contains(&length) {
            true => Err(io::ErrorKind::WouldBlock.into()),
            false => Ok(()),
        }
    });
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(received),
    }
}
