//! Finds the frames in what a link has read, and remembers a frame that has arrived in part.

use crate::relay::key::ClientKey;
use crate::resp::reply;
use crate::resp::scan::{Progress, Scanner};
use crate::session::Session;

#[derive(Debug, Default)]
pub(in crate::relay) struct Framer {
    partial: Option<PartialFrame>,
}

#[derive(Clone, Copy, Debug)]
struct PartialFrame {
    scanner: Scanner,
    /// How much of the input has been scanned.
    scanned: usize,
    /// Set once its start has been passed on.
    stream: Option<Stream>,
}

/// A frame that is passed on as it arrives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::relay) struct Stream {
    /// `None` if nobody wants it.
    pub to: Option<ClientKey>,
    pub is_push: bool,
}

/// What the input starts with. Each length is to be consumed before the next call.
#[derive(Debug, PartialEq, Eq)]
pub(in crate::relay) enum Frame {
    Whole(usize),
    /// The start of a frame, which stays in the input unless it is made a stream.
    Partial,
    Chunk(Stream, usize),
    LastChunk(Stream, usize),
    Malformed,
}

impl Framer {
    /// `preface` is how many replies count as one frame with the next.
    pub fn next(&mut self, input: &[u8], preface: u32) -> Frame {
        let mut frame = self.partial.take().unwrap_or_else(|| {
            PartialFrame::new(match input.first() {
                Some(b'>') => Scanner::frame(b'>'),
                _ => Scanner::replies(preface + 1),
            })
        });
        let found = match (frame.scanner.scan(&input[frame.scanned..]), frame.stream) {
            (Ok(Progress::Done(end)), None) => return Frame::Whole(frame.scanned + end),
            (Ok(Progress::Done(end)), Some(stream)) => return Frame::LastChunk(stream, end),
            (Ok(Progress::Partial(length)), Some(stream)) => Frame::Chunk(stream, length),
            (Ok(Progress::Partial(length)), None) => {
                frame.scanned += length;
                Frame::Partial
            }
            (Err(_), _) => Frame::Malformed,
        };
        self.partial = Some(frame);
        found
    }

    /// The length of the single reply that `input` starts with, if it is whole. No frame may be
    /// streaming.
    #[inline]
    pub fn whole_reply(&mut self, input: &[u8]) -> Option<usize> {
        let mut frame = self
            .partial
            .unwrap_or(PartialFrame::new(Scanner::replies(1)));
        match frame.scanner.scan(&input[frame.scanned..]).ok()? {
            Progress::Done(end) => {
                self.partial = None;
                return Some(frame.scanned + end);
            }
            Progress::Partial(length) => frame.scanned += length,
        }
        self.partial = Some(frame);
        None
    }

    /// Makes the partial frame a stream. Returns the length of its first chunk.
    pub fn begin_stream(&mut self, stream: Stream) -> usize {
        self.partial.as_mut().map_or(0, |frame| {
            frame.stream = Some(stream);
            std::mem::take(&mut frame.scanned)
        })
    }

    #[inline]
    pub fn is_mid_frame(&self) -> bool {
        self.partial.is_some()
    }

    /// How much of the partial frame is waiting in the input.
    pub fn scanned(&self) -> usize {
        self.partial.map_or(0, |frame| frame.scanned)
    }

    #[inline]
    pub fn stream(&self) -> Option<Stream> {
        self.partial.as_ref()?.stream
    }
}

impl PartialFrame {
    #[inline]
    fn new(scanner: Scanner) -> Self {
        Self {
            scanner,
            scanned: 0,
            stream: None,
        }
    }
}

/// Whether a frame answers no request. Its start is enough to tell. `owner` is the session on the
/// link, and `idle` says that the link owes no reply.
pub(in crate::relay) fn is_push(frame: &[u8], owner: &Session, resp3: bool, idle: bool) -> bool {
    let is = |kind: &[u8]| {
        let first = reply::elements(frame).next().and_then(reply::text);
        first.is_some_and(|word| word.ends_with(kind))
    };
    match frame {
        [b'>', ..] => idle || !is(b"subscribe"),
        [b'*', ..] => owner.is_subscribed() && !resp3 && (idle || is(b"message")),
        [b'+', b'0'..=b'9', ..] => owner.is_monitoring(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_found_whole_or_streamed_however_it_began() {
        let (mut framer, frame) = (Framer::default(), b"$5\r\nhello\r\n+next\r\n");
        assert_eq!(framer.whole_reply(&frame[..6]), None);
        assert_eq!(framer.next(&frame[..8], 0), Frame::Partial);
        assert_eq!(framer.whole_reply(frame), Some(11));

        let stream = Stream {
            to: None,
            is_push: false,
        };
        assert_eq!(framer.next(&frame[..6], 1), Frame::Partial);
        assert_eq!(framer.begin_stream(stream), 6);
        assert_eq!(framer.next(&frame[6..8], 1), Frame::Chunk(stream, 2));
        assert_eq!(framer.next(&frame[8..], 1), Frame::LastChunk(stream, 10));
        assert_eq!(framer.next(b"?\r\n", 0), Frame::Malformed);
    }

    #[test]
    fn a_confirmation_answers_a_request_and_an_invalidation_does_not() {
        let is_push = |frame: &[u8]| is_push(frame, &Session::EMPTY, true, false);
        assert!(!is_push(b">3\r\n$11\r\nunsubscribe\r\n"));
        assert!(is_push(b">2\r\n$10\r\ninvalidate\r\n"));
        assert!(!is_push(b"*3\r\n$7\r\nmessage\r\n"));
    }
}
