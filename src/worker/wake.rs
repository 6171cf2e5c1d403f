//! Tells a listener's one task which of its sockets are ready.
//!
//! A socket is woken only by the runtime that it is registered with, on that runtime's thread, so
//! the list needs no lock.

use std::cell::RefCell;
use std::sync::Arc;
use std::task::{Wake, Waker};

use slab::Slab;

use crate::pump::Token;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Source {
    Listener,
    Socket(Token),
}

impl Source {
    pub fn token(self) -> Option<Token> {
        match self {
            Self::Socket(token) => Some(token),
            Self::Listener => None,
        }
    }
}

impl From<Token> for Source {
    fn from(token: Token) -> Self {
        Self::Socket(token)
    }
}

/// One task's list. A source in it may be stale, or stand twice.
#[derive(Debug)]
pub(super) struct ReadyList(usize);

#[derive(Default)]
struct List {
    sources: Vec<Source>,
    task: Option<Waker>,
}

struct SocketWaker {
    list: usize,
    source: Source,
}

thread_local! {
    static LISTS: RefCell<Slab<List>> = const { RefCell::new(Slab::new()) };
}

impl ReadyList {
    pub fn new() -> Self {
        Self(LISTS.with_borrow_mut(|lists| lists.insert(List::default())))
    }

    pub fn waker(&self, source: Source) -> Waker {
        Arc::new(SocketWaker {
            list: self.0,
            source,
        })
        .into()
    }

    /// Moves the ready sources to `out`, and has `task` woken for the next.
    #[inline]
    pub fn take(&self, out: &mut Vec<Source>, task: &Waker) {
        LISTS.with_borrow_mut(|lists| {
            let list = &mut lists[self.0];
            out.append(&mut list.sources);
            list.task.get_or_insert_with(|| task.clone());
        });
    }
}

impl Drop for ReadyList {
    fn drop(&mut self) {
        // At the thread's end the lists may be gone already.
        let _ = LISTS.try_with(|lists| lists.borrow_mut().remove(self.0));
    }
}

impl Wake for SocketWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let _ = LISTS.try_with(|lists| {
            if let Some(list) = lists.borrow_mut().get_mut(self.list) {
                list.sources.push(self.source);
                if let (1, Some(task)) = (list.sources.len(), &list.task) {
                    task.wake_by_ref();
                }
            }
        });
    }
}
