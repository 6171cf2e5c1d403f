//! Byte queues, and the pool that lets idle connections hold no memory.

use std::ops::{Deref, Range};

/// The capacity of a buffer that a socket is read into.
pub const LARGE: usize = 64 * 1024;
/// The most that one read takes, so that what it brings is still in cache when it is written.
pub const READ: usize = 4 * LARGE;
/// The capacity of a new buffer on each shelf of the pool. Only those of the last grow, so a few
/// bytes never get a buffer of many times their size.
const SIZES: [usize; 4] = [512, 4096, LARGE / 4, LARGE];
const CACHE_LINE: usize = 64;
/// A larger buffer is freed, not pooled.
const LARGEST: usize = 8 << 20;
/// The most capacity that one shelf of the pool keeps.
const SHELF: usize = 64 << 20;

/// A contiguous queue of bytes. Taking from the front is free.
#[derive(Debug, Default)]
pub struct Buffer {
    bytes: Vec<u8>,
    head: usize,
}

/// Spare buffers. What goes unused between two calls of [`BufferPool::trim`] is freed.
#[derive(Debug)]
pub struct BufferPool {
    shelves: [Shelf; SIZES.len()],
    /// For each shelf.
    limit: usize,
}

#[derive(Debug, Default)]
struct Shelf {
    spare: Vec<Vec<u8>>,
    capacity: usize,
    /// The fewest that were spare since the last trim.
    unused: usize,
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.bytes[self.head..]
    }
}

impl Buffer {
    #[inline]
    pub fn append(&mut self, bytes: &[u8], pool: &mut BufferPool) {
        if self.bytes.capacity() - self.bytes.len() < bytes.len() {
            self.make_room(bytes.len(), pool);
        }
        self.bytes.extend_from_slice(bytes);
    }

    /// Moves the first `length` bytes of `from` here, without copying them where it can.
    #[inline]
    pub fn take_from(&mut self, from: &mut Self, length: usize, pool: &mut BufferPool) {
        if length >= LARGE && self.is_empty() && from.len() - length < length / 4 {
            std::mem::swap(self, from);
            from.append(&self[length..], pool);
            self.truncate(length);
        } else {
            self.append(&from[..length], pool);
            from.consume(length);
        }
    }

    /// The vector to read into, with room for about `wanted` more bytes.
    #[inline]
    pub fn room(&mut self, wanted: usize, pool: &mut BufferPool) -> &mut Vec<u8> {
        if self.bytes.capacity() - self.bytes.len() < wanted {
            self.make_room(wanted, pool);
        }
        if self.bytes.is_empty() {
            // A large allocation starts 16 bytes into a page, and a socket's bytes at the start of
            // one. Some AMD processors copy between those two fifteen times slower.
            self.head = self.bytes.as_ptr().addr().wrapping_neg() % CACHE_LINE;
            self.bytes.resize(self.head, 0);
        }
        &mut self.bytes
    }

    #[inline]
    pub fn consume(&mut self, length: usize) {
        assert!(length <= self.len());
        self.head += length;
        if self.head == self.bytes.len() {
            self.clear();
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        self.bytes.clear();
        self.head = 0;
    }

    pub fn truncate(&mut self, length: usize) {
        self.bytes.truncate(self.head + length);
    }

    pub fn replace(&mut self, range: Range<usize>, bytes: &[u8]) {
        let range = self.head + range.start..self.head + range.end;
        self.bytes.splice(range, bytes.iter().copied());
    }

    /// What it counts as towards a limit: its bytes, but at least half of the memory that it holds.
    #[inline]
    pub fn footprint(&self) -> usize {
        self.len().max(self.bytes.capacity() / 2)
    }

    /// Drops the bytes, and gives the memory back to the pool.
    pub fn discard(&mut self, pool: &mut BufferPool) {
        self.clear();
        self.release(pool);
    }

    /// Gives an empty buffer's memory back to the pool.
    #[inline(always)]
    pub fn release(&mut self, pool: &mut BufferPool) {
        if self.bytes.capacity() > 0 && self.is_empty() {
            pool.put(std::mem::take(self).bytes);
        }
    }

    /// Like [`Buffer::release`], and keeps a few bytes from pinning a large buffer.
    #[inline]
    pub fn shrink(&mut self, pool: &mut BufferPool) {
        if self.is_empty() {
            self.release(pool);
        } else if self.bytes.capacity() >= LARGE && self.len() < self.bytes.capacity() / 16 {
            // A buffer from the last shelf could be as large as this one.
            let smaller = if self.len() <= LARGE / 4 {
                pool.take(self.len())
            } else {
                Vec::new()
            };
            self.move_to(smaller, pool);
        }
    }

    fn move_to(&mut self, mut bytes: Vec<u8>, pool: &mut BufferPool) {
        bytes.extend_from_slice(self);
        pool.put(std::mem::replace(self, Self { bytes, head: 0 }).bytes);
    }

    fn make_room(&mut self, wanted: usize, pool: &mut BufferPool) {
        let needed = self.len() + wanted;
        // Bytes that fill most of a small buffer move up a shelf, so that moving them stays rare.
        if self.bytes.capacity() < LARGE {
            self.move_to(pool.take(needed + self.len()), pool);
        } else if self.head >= self.len() {
            // The bytes moved are no more than those consumed, so the cost stays linear.
            self.bytes.drain(..std::mem::take(&mut self.head));
        }
        self.bytes.reserve(wanted);
    }
}

impl Default for BufferPool {
    fn default() -> Self {
        Self {
            shelves: Default::default(),
            limit: SHELF,
        }
    }
}

impl BufferPool {
    /// Keeps at most about this much capacity on each shelf from now on.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit.clamp(4 * LARGE, SHELF);
    }

    pub fn capacity(&self) -> usize {
        self.shelves.iter().map(|shelf| shelf.capacity).sum()
    }

    pub fn clear(&mut self) {
        self.shelves = Default::default();
    }

    pub fn trim(&mut self) {
        for shelf in &mut self.shelves {
            shelf.spare.drain(..shelf.unused);
            shelf.spare.shrink_to_fit();
            shelf.capacity = shelf.spare.iter().map(Vec::capacity).sum();
            shelf.unused = shelf.spare.len();
        }
    }

    #[inline]
    fn take(&mut self, needed: usize) -> Vec<u8> {
        let index = SIZES
            .iter()
            .position(|&size| size >= needed)
            .unwrap_or(SIZES.len() - 1);
        let shelf = &mut self.shelves[index];
        let Some(bytes) = shelf.spare.pop() else {
            return Vec::with_capacity(SIZES[index]);
        };
        shelf.capacity -= bytes.capacity();
        shelf.unused = shelf.unused.min(shelf.spare.len());
        bytes
    }

    #[inline]
    fn put(&mut self, mut bytes: Vec<u8>) {
        let fits = |&size: &usize| {
            size == bytes.capacity()
                || (size == LARGE && (LARGE..=LARGEST).contains(&bytes.capacity()))
        };
        let Some(shelf) = SIZES
            .iter()
            .position(fits)
            .map(|index| &mut self.shelves[index])
        else {
            return;
        };
        if shelf.capacity + bytes.capacity() <= self.limit {
            bytes.clear();
            shelf.capacity += bytes.capacity();
            shelf.spare.push(bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_buffers_behave_as_one_queue() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut pool, mut model) = (BufferPool::default(), Vec::new());
        let (mut first, mut second) = (Buffer::default(), Buffer::default());
        for round in 0..400 {
            let bytes = vec![round as u8; 1 << random.usize(..19)];
            second.append(&bytes, &mut pool);
            model.extend(bytes);
            let length = second.len() - random.usize(..=second.len()) / 3;
            first.take_from(&mut second, length, &mut pool);
            let length = first.len().min(1 << random.usize(..24));
            first.consume(length);
            model.drain(..length);
            second.shrink(&mut pool);
            assert!([&*first, &*second].concat() == model, "round {round}");
        }
    }

    #[test]
    fn frames_that_arrive_in_parts_do_not_fill_the_pool() {
        let (mut pool, mut buffer) = (BufferPool::default(), Buffer::default());
        for _ in 0..100 {
            for part in [1000, 20_000] {
                buffer.room(LARGE, &mut pool).extend(vec![0; part]);
                buffer.shrink(&mut pool);
            }
            buffer.clear();
            buffer.release(&mut pool);
        }
        assert_eq!(pool.shelves.map(|shelf| shelf.spare.len()), [0, 1, 0, 1]);
    }

    #[test]
    fn a_read_starts_on_a_cache_line() {
        let mut buffer = Buffer::default();
        buffer
            .room(4 * LARGE, &mut BufferPool::default())
            .extend(b"read");
        assert_eq!(
            (&*buffer, buffer.as_ptr().addr() % CACHE_LINE),
            (&b"read"[..], 0)
        );
    }

    #[test]
    fn unused_buffers_are_freed_by_the_second_trim() {
        let mut pool = BufferPool::default();
        pool.put(Vec::with_capacity(LARGE));
        pool.trim();
        assert_eq!(pool.capacity(), LARGE);
        pool.trim();
        assert_eq!(pool.capacity(), 0);
    }
}
