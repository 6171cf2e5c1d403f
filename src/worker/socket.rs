//! One connection, read and written without waiting. What cannot be done now wakes its token later.

use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use bytes::BufMut;
use tokio::io::{AsyncReadExt, AsyncWrite};

use crate::net::Stream;

pub(super) struct Socket {
    pub stream: Stream,
    waker: Waker,
    /// It was left unread on the relay's order, so nothing will wake it.
    pub paused: bool,
    /// A write or a flush is waiting for room.
    pub blocked: bool,
    pub hung_up: bool,
}

/// Sockets by the relay's ids.
#[derive(Default)]
pub(super) struct Sockets(Vec<Option<Socket>>);

impl Socket {
    pub fn new(stream: Stream, waker: Waker) -> Self {
        Self {
            stream,
            waker,
            paused: false,
            blocked: false,
            hung_up: false,
        }
    }

    /// False only if a read would find nothing, which is known without a system call.
    #[inline]
    pub fn may_read(&self) -> bool {
        let cx = &mut Context::from_waker(&self.waker);
        match &self.stream {
            Stream::Tcp(stream) => stream.poll_read_ready(cx).is_ready(),
            Stream::Unix(stream) => stream.poll_read_ready(cx).is_ready(),
            Stream::Tls(_) => true,
        }
    }

    #[inline]
    pub fn read(&mut self, mut to: impl BufMut) -> Poll<io::Result<usize>> {
        pin!(self.stream.read_buf(&mut to)).poll(&mut Context::from_waker(&self.waker))
    }

    /// Returns how much the socket took, which is less than all only if it is full.
    #[inline]
    pub fn write(&mut self, bytes: &[u8]) -> (usize, io::Result<()>) {
        let (cx, mut stream) = (
            &mut Context::from_waker(&self.waker),
            Pin::new(&mut self.stream),
        );
        let mut written = 0;
        let outcome = loop {
            if written == bytes.len() {
                break stream.poll_flush(cx);
            }
            match stream.as_mut().poll_write(cx, &bytes[written..]) {
                Poll::Ready(Ok(0)) => break Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Poll::Ready(Ok(length)) => written += length,
                other => break other.map_ok(drop),
            }
        };
        self.blocked = outcome.is_pending();
        (
            written,
            if let Poll::Ready(outcome) = outcome {
                outcome
            } else {
                Ok(())
            },
        )
    }

    /// Shuts the sending side. Returns whether that is done, or has failed.
    pub fn hang_up(&mut self) -> bool {
        let cx = &mut Context::from_waker(&self.waker);
        self.hung_up = self.hung_up || Pin::new(&mut self.stream).poll_shutdown(cx).is_ready();
        self.blocked = !self.hung_up;
        self.hung_up
    }
}

impl Sockets {
    pub fn insert(&mut self, id: usize, socket: Socket) {
        if id >= self.0.len() {
            self.0.resize_with(id + 1, || None);
        }
        self.0[id] = Some(socket);
    }

    #[inline]
    pub fn get(&mut self, id: usize) -> Option<&mut Socket> {
        self.0.get_mut(id)?.as_mut()
    }

    pub fn remove(&mut self, id: usize) -> Option<Socket> {
        self.0.get_mut(id)?.take()
    }
}
