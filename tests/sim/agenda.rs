//! What is due when. The clock jumps from one entry to the next.

use crate::clock::Time;
use crate::wire::End;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// The next act of the schedule.
    Act,
    Control,
    /// A worker's turn.
    Turn(usize),
    /// A worker's dial ends, by its number.
    Dial(usize),
    /// A client or a node reads its socket.
    Read(End),
    /// A client sends the next piece of its requests.
    Resume(usize),
    /// A link's blocked command times out.
    Timeout(usize),
    Replicate,
}

/// Each task is on it at most once. It is short, so a list serves.
#[derive(Default)]
pub struct Agenda {
    entries: Vec<(Time, Task)>,
}

impl Agenda {
    /// Has a task done at this time, or earlier if it is due earlier already.
    pub fn add(&mut self, time: Time, task: Task) {
        match self.entries.iter_mut().find(|entry| entry.1 == task) {
            Some(entry) => entry.0 = entry.0.min(time),
            None => self.entries.push((time, task)),
        }
    }

    pub fn set(&mut self, time: Time, task: Task) {
        self.entries.retain(|entry| entry.1 != task);
        self.entries.push((time, task));
    }

    pub fn pop(&mut self) -> (Time, Task) {
        let first = (0..self.entries.len()).min_by_key(|at| self.entries[*at].0);
        self.entries.remove(first.expect("a worker has no alarm"))
    }

    /// Whether bytes or requests are still on their way, to be handled without a timer.
    pub fn has_traffic(&self) -> bool {
        let is_timer = |task| matches!(task, Task::Control | Task::Turn(_) | Task::Timeout(_));
        self.entries.iter().any(|entry| !is_timer(entry.1))
    }
}
