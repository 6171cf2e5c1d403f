//! A client's WATCH, and how it is carried to another master.
//!
//! A clean watch on each node is not enough, because a write may reach the new master before the
//! keys are watched there. So the keys are read on the old master, the watch is then found clean
//! there, and they are read again on the new master after watching them. Equal values close the gap.

use sha1_smol::{Digest, Sha1};

use crate::resp::request::Request;
use crate::resp::{reply, write};

/// A WATCH of more keys, or of longer names in all, is not carried.
const MOST_KEYS: usize = 1024;
const MOST_NAME_BYTES: usize = 64 * 1024;
/// Nor is one whose keys take more of the master's memory, since reading them would stall it.
const MOST_VALUE_BYTES: i64 = 1 << 20;

#[derive(Debug, Default)]
pub struct Watched {
    keys: Vec<Vec<u8>>,
    name_bytes: usize,
    stage: Stage,
}

#[derive(Debug, Default)]
enum Stage {
    #[default]
    Watching,
    /// The watch holds on its link, and will end with it.
    Bound,
    Sizing {
        replies: Vec<Vec<u8>>,
    },
    Reading(Snapshot),
    /// `awaited` replies are to come, of which the last says whether the watch was clean.
    Checking {
        snapshot: Snapshot,
        awaited: usize,
    },
    /// No link watches the keys. `expected` is what they must hold on the next.
    Carried {
        snapshot: Snapshot,
        expected: Vec<Digest>,
    },
    Lost,
}

/// How each key is read, and digests of the replies so far.
#[derive(Debug, Default)]
struct Snapshot {
    readers: Vec<Reader>,
    digests: Vec<Digest>,
}

/// DUMP differs between nodes for equal values, so the types that have another way are read by that.
#[derive(Clone, Copy, Debug)]
enum Reader {
    String,
    List,
    Set,
    SortedSet,
    Hash,
    Dump,
}

/// What follows a reply.
#[derive(Debug, PartialEq, Eq)]
pub enum Progress {
    Nothing,
    Send(Vec<Vec<u8>>),
    /// The keys hold other values on the new link, which goes on watching them.
    Differs,
}

impl Watched {
    pub(super) fn add(&mut self, request: Request<'_>) {
        for key in request.arguments().skip(1) {
            if !matches!(self.stage, Stage::Watching) {
                return;
            }
            self.name_bytes += key.len();
            self.keys.push(key.to_vec());
            if self.keys.len() > MOST_KEYS || self.name_bytes > MOST_NAME_BYTES {
                self.bind();
            }
        }
    }

    /// Gives up on carrying it, unless that has succeeded.
    pub fn bind(&mut self) {
        if !matches!(self.stage, Stage::Carried { .. } | Stage::Lost) {
            self.end_as(Stage::Bound);
        }
    }

    pub(super) fn lose_link(&mut self) {
        match &mut self.stage {
            Stage::Carried { snapshot, .. } => snapshot.digests.clear(),
            _ => self.end_as(Stage::Lost),
        }
    }

    pub fn is_lost(&self) -> bool {
        matches!(self.stage, Stage::Lost)
    }

    pub fn is_carried(&self) -> bool {
        matches!(self.stage, Stage::Carried { .. })
    }

    pub fn may_be_carried(&self) -> bool {
        matches!(self.stage, Stage::Watching)
    }

    /// Whether it waits for replies from the old master.
    pub fn is_being_read(&self) -> bool {
        use Stage::{Checking, Reading, Sizing};
        matches!(self.stage, Sizing { .. } | Reading(_) | Checking { .. })
    }

    pub(super) fn footprint(&self) -> usize {
        self.name_bytes + self.keys.len() * size_of::<Vec<u8>>()
    }

    /// The first requests for the old master.
    pub fn begin(&mut self) -> Vec<Vec<u8>> {
        self.stage = Stage::Sizing {
            replies: Vec::new(),
        };
        let size = |key: &Vec<u8>| {
            [
                write::request(&[b"TYPE".as_slice(), key]),
                write::request(&[b"MEMORY".as_slice(), b"USAGE", key]),
            ]
        };
        self.keys.iter().flat_map(size).collect()
    }

    /// The WATCH for the next link, and the reads whose replies go to [`Watched::handle_reply`].
    pub fn restore(&self) -> Option<(Vec<u8>, Vec<Vec<u8>>)> {
        let Stage::Carried { snapshot, .. } = &self.stage else {
            return None;
        };
        let keys = self.keys.iter().map(Vec::as_slice);
        let watch: Vec<_> = [b"WATCH".as_slice()].into_iter().chain(keys).collect();
        Some((write::request(&watch), snapshot.requests(&self.keys)))
    }

    /// `in_multi` is the server's id of the watching connection if that is inside MULTI, where it
    /// can answer nothing. The requests then go on another, which must ask about it.
    pub fn handle_reply(&mut self, answer: &[u8], in_multi: Option<i64>) -> Progress {
        match std::mem::take(&mut self.stage) {
            Stage::Sizing { mut replies } => {
                replies.push(answer.to_vec());
                if replies.len() < 2 * self.keys.len() {
                    self.stage = Stage::Sizing { replies };
                } else if let Some(snapshot) = Snapshot::plan(&replies) {
                    let requests = snapshot.requests(&self.keys);
                    self.stage = Stage::Reading(snapshot);
                    return Progress::Send(requests);
                } else {
                    self.bind();
                }
            }
            Stage::Reading(mut snapshot) => match snapshot.record(answer) {
                None => self.bind(),
                Some(false) => self.stage = Stage::Reading(snapshot),
                Some(true) => {
                    let check = match in_multi {
                        Some(id) => {
                            vec![write::request(&["CLIENT", "LIST", "ID", &id.to_string()])]
                        }
                        None => vec![write::request(&["MULTI"]), write::request(&["EXEC"])],
                    };
                    let awaited = check.len();
                    self.stage = Stage::Checking { snapshot, awaited };
                    return Progress::Send(check);
                }
            },
            Stage::Checking {
                snapshot,
                awaited: awaited @ 2..,
            } => {
                let awaited = awaited - 1;
                self.stage = Stage::Checking { snapshot, awaited };
            }
            Stage::Checking { mut snapshot, .. } => match was_clean(answer) {
                Some(true) => {
                    let expected = std::mem::take(&mut snapshot.digests);
                    self.stage = Stage::Carried { snapshot, expected };
                }
                None if in_multi.is_some() => self.bind(),
                _ => self.end_as(Stage::Lost),
            },
            Stage::Carried {
                mut snapshot,
                expected,
            } => match snapshot.record(answer) {
                Some(false) => self.stage = Stage::Carried { snapshot, expected },
                Some(true) if snapshot.digests == expected => {}
                _ => {
                    self.end_as(Stage::Lost);
                    return Progress::Differs;
                }
            },
            stage @ (Stage::Watching | Stage::Bound | Stage::Lost) => self.stage = stage,
        }
        Progress::Nothing
    }

    fn end_as(&mut self, stage: Stage) {
        *self = Self {
            stage,
            ..Self::default()
        };
    }
}

impl Snapshot {
    /// `replies` are each key's type and size.
    fn plan(replies: &[Vec<u8>]) -> Option<Self> {
        let (mut readers, mut total) = (Vec::new(), 0_i64);
        for [kind, size] in replies.as_chunks().0 {
            let kind = reply::text(kind)?;
            // A key that has expired while the master is paused is gone, yet has touched no watch.
            if kind != b"none" {
                total = total.saturating_add(reply::integer(size)?);
            } else if !reply::is_null(size) {
                return None;
            }
            readers.push(match kind {
                b"string" | b"none" => Reader::String,
                b"list" => Reader::List,
                b"set" => Reader::Set,
                b"zset" => Reader::SortedSet,
                b"hash" => Reader::Hash,
                _ => Reader::Dump,
            });
        }
        (total <= MOST_VALUE_BYTES).then_some(Self {
            readers,
            digests: Vec::new(),
        })
    }

    /// For each key, its value and when it expires.
    fn requests(&self, keys: &[Vec<u8>]) -> Vec<Vec<u8>> {
        let read = |(reader, key): (&Reader, &Vec<u8>)| {
            let value: &[&[u8]] = match reader {
                Reader::String => &[b"GET", key],
                Reader::List => &[b"LRANGE", key, b"0", b"-1"],
                Reader::Set => &[b"SMEMBERS", key],
                Reader::SortedSet => &[b"ZRANGE", key, b"0", b"-1", b"WITHSCORES"],
                Reader::Hash => &[b"HGETALL", key],
                Reader::Dump => &[b"DUMP", key],
            };
            [
                write::request(value),
                write::request(&[b"PEXPIRETIME".as_slice(), key]),
                write::request(&[b"PTTL".as_slice(), key]),
            ]
        };
        self.readers.iter().zip(keys).flat_map(read).collect()
    }

    /// Returns whether that was the last reply; `None` if a value cannot be read.
    fn record(&mut self, answer: &[u8]) -> Option<bool> {
        let index = self.digests.len();
        let unknown = Digest::default();
        let digest = match (index % 3, self.readers.get(index / 3)?) {
            (1, _) if reply::is_error(answer) => unknown,
            (1, _) => Sha1::from(answer).digest(),
            // Before Redis 7.0 there is no PEXPIRETIME, so only "never" can be compared.
            (2, _) if self.digests.last() == Some(&unknown) => {
                reply::integer(answer).filter(|left| *left < 0)?;
                *self.digests.last_mut()? = Sha1::from(answer).digest();
                unknown
            }
            (2, _) => unknown,
            _ if reply::is_error(answer) => return None,
            (_, Reader::Set) => unordered_digest(answer, 1),
            (_, Reader::Hash) => unordered_digest(answer, 2),
            _ => Sha1::from(answer).digest(),
        };
        self.digests.push(digest);
        Some(self.digests.len() == 3 * self.readers.len())
    }
}

/// Each node has its own order for the members of a hash table. One member takes `width` elements.
fn unordered_digest(answer: &[u8], width: usize) -> Digest {
    let elements: Vec<_> = reply::elements(answer).collect();
    let mut members: Vec<_> = elements.chunks(width).collect();
    members.sort_unstable();
    let mut digest = Sha1::new();
    (members.into_iter().flatten()).for_each(|element| digest.update(element));
    digest.digest()
}

/// What an empty EXEC, or the connection's line of CLIENT LIST, says about the watch.
fn was_clean(answer: &[u8]) -> Option<bool> {
    if answer == b"*0\r\n" || reply::is_null(answer) {
        return Some(!reply::is_null(answer));
    }
    let mut fields = reply::text(answer)?.split(|byte| *byte == b' ');
    let flags = fields.find_map(|field| field.strip_prefix(b"flags="))?;
    Some(!flags.contains(&b'd'))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::resp::write::words;

    const SIZE: [&str; 2] = ["+hash\r\n", ":90\r\n"];
    const VALUE: [&str; 3] = ["*4\r\n+a\r\n+1\r\n+b\r\n+2\r\n", ":-1\r\n", ":-1\r\n"];

    fn feed(watched: &mut Watched, replies: &[&str], in_multi: Option<i64>) -> Progress {
        let mut handle = |reply: &&str| watched.handle_reply(reply.as_bytes(), in_multi);
        replies
            .iter()
            .map(&mut handle)
            .fold(Progress::Nothing, |_, last| last)
    }

    fn sizing() -> Watched {
        let mut watched = Watched::default();
        watched.add(Request(&words("WATCH k")));
        assert_eq!(watched.begin(), [words("TYPE k"), words("MEMORY USAGE k")]);
        watched
    }

    fn read(check: &[&str], in_multi: Option<i64>) -> Watched {
        let mut watched = sizing();
        feed(&mut watched, &[&SIZE[..], &VALUE, check].concat(), in_multi);
        watched
    }

    #[test]
    fn equal_values_in_any_order_restore_the_watch_and_others_lose_it() {
        for (value, expiry, left, equal) in [
            ("*4\r\n+b\r\n+2\r\n+a\r\n+1\r\n", ":-1\r\n", ":-1\r\n", true),
            (
                "*4\r\n+a\r\n+2\r\n+b\r\n+1\r\n",
                ":-1\r\n",
                ":-1\r\n",
                false,
            ),
            (VALUE[0], ":5\r\n", ":4\r\n", false),
            (VALUE[0], "-ERR unknown\r\n", ":-1\r\n", true),
            (VALUE[0], "-ERR unknown\r\n", ":4\r\n", false),
        ] {
            let mut watched = read(&["+OK\r\n", "*0\r\n"], None);
            feed(&mut watched, &["*0\r\n"], None);
            watched.lose_link();
            let reads = ["HGETALL k", "PEXPIRETIME k", "PTTL k"].map(words).to_vec();
            assert_eq!(watched.restore(), Some((words("WATCH k"), reads)));
            let progress = feed(&mut watched, &[value, expiry, left], None);
            assert_eq!(progress == Progress::Differs, !equal);
            assert_eq!(
                (watched.may_be_carried(), watched.is_lost()),
                (equal, !equal)
            );
        }
    }

    #[test]
    fn only_a_watch_that_was_clean_after_the_reads_is_carried() {
        assert!(read(&["+OK\r\n", "*-1\r\n"], None).is_lost());
        assert!(read(&["+id=7 flags=xd db=0\r\n"], Some(7)).is_lost());
        assert!(read(&["+id=7 flags=x db=0\r\n"], Some(7)).is_carried());
        let unknown = read(&["-NOPERM\r\n"], Some(7));
        assert!(!unknown.is_carried() && !unknown.is_lost());
    }

    #[test]
    fn keys_that_are_large_hidden_or_half_expired_are_not_read() {
        for size in [":1048577\r\n", "-NOPERM\r\n"].map(|size| ["+set\r\n", size]) {
            assert_eq!(feed(&mut sizing(), &size, None), Progress::Nothing);
        }
        assert_eq!(
            feed(&mut sizing(), &["+none\r\n", ":9\r\n"], None),
            Progress::Nothing
        );
        let mut many = Watched::default();
        (0..=MOST_KEYS).for_each(|_| many.add(Request(&words("WATCH k"))));
        assert!(!many.may_be_carried() && many.footprint() == 0);
    }
}
