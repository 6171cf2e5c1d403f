//! One socket, and what the pump must remember because the socket will not tell it again.

use std::io;
use std::task::Poll;

use bytes::buf::Limit;

/// Where a read appends, and how much it may.
pub type Room<'a> = Limit<&'a mut Vec<u8>>;

/// A connection that never waits. After it answers `Pending` it wakes its token, once it is ready.
pub trait Socket {
    /// False only if a read would answer `Pending`, and with the same effect.
    fn may_read(&mut self) -> bool;

    /// Zero bytes mean that the peer sends no more.
    fn poll_read(&mut self, to: Room<'_>) -> Poll<io::Result<usize>>;

    fn poll_write(&mut self, bytes: &[u8]) -> Poll<io::Result<usize>>;

    /// Passes on what the socket has taken and still buffers, as TLS does.
    fn poll_flush(&mut self) -> Poll<io::Result<()>>;

    /// Shuts the sending side.
    fn poll_shutdown(&mut self) -> Poll<io::Result<()>>;

    /// How much it holds in this process while it is full.
    fn buffer_size(&self) -> usize {
        0
    }
}

// Each return after a system call is mispredicted, so the calls that lead to one are always inlined.
pub(super) struct Connection<S> {
    socket: S,
    reading: Reading,
    sending: Sending,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Reading {
    Open,
    /// The socket was left unread on the relay's order, so nothing will wake it.
    Paused,
    /// The socket has given its end or an error, and would give it again.
    Ended,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Sending {
    Open,
    /// A write, a flush or the shutdown is waiting for room.
    Blocked,
    Shut,
}

impl<S: Socket> Connection<S> {
    pub fn new(socket: S) -> Self {
        Self {
            socket,
            reading: Reading::Open,
            sending: Sending::Open,
        }
    }

    pub fn socket(&self) -> &S {
        &self.socket
    }

    pub fn into_socket(self) -> S {
        self.socket
    }

    #[inline(always)]
    pub fn may_read(&mut self) -> bool {
        self.reading != Reading::Ended && self.socket.may_read()
    }

    /// Returns how many bytes came.
    #[inline(always)]
    pub fn read(&mut self, to: Room<'_>) -> (usize, Poll<io::Result<()>>) {
        let outcome = self.socket.poll_read(to);
        let (length, reading) = match outcome {
            Poll::Ready(Ok(length @ 1..)) => (length, Reading::Open),
            Poll::Ready(_) => (0, Reading::Ended),
            Poll::Pending => (0, Reading::Open),
        };
        self.reading = reading;
        (length, outcome.map_ok(drop))
    }

    pub fn pause(&mut self) {
        self.reading = Reading::Paused;
    }

    pub fn is_paused(&self) -> bool {
        self.reading == Reading::Paused
    }

    /// Returns whether it was paused, and so must be read without a wake-up.
    #[inline]
    pub fn resume(&mut self) -> bool {
        let paused = self.is_paused();
        if paused {
            self.reading = Reading::Open;
        }
        paused
    }

    #[inline]
    pub fn is_blocked(&self) -> bool {
        self.sending == Sending::Blocked
    }

    pub fn is_shut(&self) -> bool {
        self.sending == Sending::Shut
    }

    /// Returns how much the socket took, which is less than all only if it is full or has failed.
    #[inline(always)]
    pub fn write(&mut self, bytes: &[u8]) -> (usize, io::Result<()>) {
        if bytes.is_empty() && !self.is_blocked() {
            return (0, Ok(()));
        }
        let mut written = 0;
        let outcome = loop {
            if written == bytes.len() {
                break self.socket.poll_flush();
            }
            match self.socket.poll_write(&bytes[written..]) {
                Poll::Ready(Ok(0)) => break Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                Poll::Ready(Ok(length)) => written += length,
                other => break other.map_ok(drop),
            }
        };
        let (sending, outcome) = match outcome {
            Poll::Ready(outcome) => (Sending::Open, outcome),
            Poll::Pending => (Sending::Blocked, Ok(())),
        };
        self.sending = sending;
        (written, outcome)
    }

    /// Shuts the sending side. A failure shows in the next read.
    pub fn shut(&mut self) {
        let done = self.is_shut() || self.socket.poll_shutdown().is_ready();
        self.sending = if done {
            Sending::Shut
        } else {
            Sending::Blocked
        };
    }
}
