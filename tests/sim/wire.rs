//! An edge-triggered socket in memory, with bounded buffers and partial reads and writes.
//!
//! The proxy holds the [`MemorySocket`], and a modelled client or node holds the [`Peer`].

use std::cell::RefCell;
use std::io;
use std::rc::Rc;
use std::task::Poll;

use bytes::BufMut;
use fastrand::Rng;
use masterline::pump::{Room, Socket, Token};
use masterline::stats::CloseReason;

/// A list that sockets add to, and that their driver empties.
pub type Bell<T> = Rc<RefCell<Vec<T>>>;

/// Who holds a wire's far end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum End {
    Client(usize),
    Link(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The bytes that each direction buffers.
    pub capacity: usize,
    /// Reads and writes may move less than they could.
    pub choppy: bool,
}

#[derive(Clone)]
pub struct Peer(Rc<RefCell<Wire>>);

pub struct MemorySocket {
    wire: Rc<RefCell<Wire>>,
}

struct Wire {
    shape: Shape,
    random: Rng,
    end: End,
    stirred: Bell<End>,
    waker: Option<(Token, Bell<Token>)>,
    to_proxy: Vec<u8>,
    from_proxy: Vec<u8>,
    /// Bytes from the proxy that the peer has not made room for.
    occupied: usize,
    peer: Side,
    proxy: Side,
    reader_waits: bool,
    writer_waits: bool,
    peer_waits: bool,
    reason: Option<CloseReason>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Open,
    /// It sends no more, and still reads.
    Shut,
    Gone,
}

impl Peer {
    /// `stirred` is told `end` whenever the proxy has done something that the peer can notice.
    pub fn new(end: End, shape: Shape, stirred: &Bell<End>, seed: u64) -> Self {
        Self(Rc::new(RefCell::new(Wire {
            shape,
            random: Rng::with_seed(seed),
            end,
            stirred: Rc::clone(stirred),
            waker: None,
            to_proxy: Vec::new(),
            from_proxy: Vec::new(),
            occupied: 0,
            peer: Side::Open,
            proxy: Side::Open,
            reader_waits: false,
            writer_waits: false,
            peer_waits: false,
            reason: None,
        })))
    }

    /// The proxy's end, which wakes by adding `token` to `woken`.
    pub fn socket(&self, token: Token, woken: &Bell<Token>) -> MemorySocket {
        self.0.borrow_mut().waker = Some((token, Rc::clone(woken)));
        MemorySocket {
            wire: Rc::clone(&self.0),
        }
    }

    /// Returns how much the buffer took.
    pub fn write(&self, bytes: &[u8]) -> usize {
        let wire = &mut *self.0.borrow_mut();
        if wire.proxy == Side::Gone || wire.peer != Side::Open {
            return bytes.len();
        }
        let length = bytes.len().min(wire.shape.capacity - wire.to_proxy.len());
        wire.to_proxy.extend_from_slice(&bytes[..length]);
        wire.peer_waits = length < bytes.len();
        wire.wake(length > 0, false);
        length
    }

    /// Appends what the proxy has written. It fills the buffer until [`Peer::make_room`].
    pub fn take(&self, to: &mut Vec<u8>) {
        to.append(&mut self.0.borrow_mut().from_proxy);
    }

    pub fn make_room(&self) {
        let wire = &mut *self.0.borrow_mut();
        wire.occupied = wire.from_proxy.len();
        wire.wake(false, wire.occupied < wire.shape.capacity);
    }

    /// Sends no more. The proxy reads the end after what is buffered.
    pub fn shut(&self) {
        let wire = &mut *self.0.borrow_mut();
        if wire.peer == Side::Open {
            wire.peer = Side::Shut;
            wire.wake(true, false);
        }
    }

    /// Closes both ways. Unless the close is `orderly`, what is buffered for the proxy is lost.
    pub fn close(&self, orderly: bool) {
        let wire = &mut *self.0.borrow_mut();
        if !orderly {
            wire.to_proxy.clear();
        }
        wire.peer = Side::Gone;
        wire.wake(true, true);
    }

    /// Bytes that the proxy has yet to read.
    pub fn unread(&self) -> usize {
        self.0.borrow().to_proxy.len()
    }

    /// The proxy sends no more.
    pub fn has_ended(&self) -> bool {
        self.0.borrow().proxy != Side::Open
    }

    pub fn is_dropped(&self) -> bool {
        self.0.borrow().proxy == Side::Gone
    }

    pub fn close_reason(&self) -> Option<CloseReason> {
        self.0.borrow().reason
    }
}

impl Wire {
    fn wake(&mut self, readable: bool, writable: bool) {
        let due = (readable && std::mem::take(&mut self.reader_waits))
            | (writable && std::mem::take(&mut self.writer_waits));
        if let Some((token, woken)) = self.waker.as_ref().filter(|_| due) {
            woken.borrow_mut().push(*token);
        }
    }

    fn stir(&self) {
        self.stirred.borrow_mut().push(self.end);
    }

    fn end_proxy(&mut self, side: Side) {
        (self.proxy, self.writer_waits) = (side, false);
        self.reader_waits &= side != Side::Gone;
        self.stir();
    }

    fn portion(&mut self, most: usize) -> usize {
        match self.shape.choppy && most > 1 && self.random.u8(..4) == 0 {
            true => self.random.usize(1..most),
            false => most,
        }
    }

    fn is_readable(&self) -> bool {
        !self.to_proxy.is_empty() || self.peer != Side::Open
    }
}

impl MemorySocket {
    pub fn close(self, reason: CloseReason) {
        self.wire.borrow_mut().reason = Some(reason);
    }
}

impl Socket for MemorySocket {
    fn may_read(&mut self) -> bool {
        let wire = &mut *self.wire.borrow_mut();
        let may = wire.is_readable() || (wire.shape.choppy && wire.random.bool());
        wire.reader_waits |= !may;
        may
    }

    fn poll_read(&mut self, mut to: Room<'_>) -> Poll<io::Result<usize>> {
        let wire = &mut *self.wire.borrow_mut();
        if !wire.is_readable() {
            wire.reader_waits = true;
            return Poll::Pending;
        }
        if wire.to_proxy.is_empty() && wire.peer == Side::Gone && wire.random.bool() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        assert!(to.has_remaining_mut(), "a read was given no room");
        let length = wire.portion(wire.to_proxy.len().min(to.remaining_mut()));
        to.put_slice(&wire.to_proxy[..length]);
        discard(&mut wire.to_proxy, length);
        if std::mem::take(&mut wire.peer_waits) {
            wire.stir();
        }
        Poll::Ready(Ok(length))
    }

    fn poll_write(&mut self, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let wire = &mut *self.wire.borrow_mut();
        if wire.peer == Side::Gone || wire.proxy != Side::Open {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        let room = wire.shape.capacity - wire.occupied;
        if room == 0 {
            wire.writer_waits = true;
            return Poll::Pending;
        }
        let length = wire.portion(bytes.len().min(room));
        wire.from_proxy.extend_from_slice(&bytes[..length]);
        wire.occupied += length;
        wire.stir();
        Poll::Ready(Ok(length))
    }

    fn poll_flush(&mut self) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(&mut self) -> Poll<io::Result<()>> {
        self.wire.borrow_mut().end_proxy(Side::Shut);
        Poll::Ready(Ok(()))
    }
}

impl Drop for MemorySocket {
    fn drop(&mut self) {
        self.wire.borrow_mut().end_proxy(Side::Gone);
    }
}

/// Removes a buffer's first bytes. It is much faster than `drain` in an unoptimised build.
pub fn discard(buffer: &mut Vec<u8>, length: usize) {
    buffer.copy_within(length.., 0);
    buffer.truncate(buffer.len() - length);
}
