//! Keeping real-time signals in order when one has to wait for a firing to end.
//!
//! Such a signal is handed back to the kernel, which puts it at the end of the queue, behind any others of its number.
//! So until it comes round again, each signal that arrives is delivered with the contents of the one before it. The
//! kernel always holds as many signals as are owed, so none is lost if the helper is killed.

use std::collections::VecDeque;

use crate::tracer::ids::ThreadId;

/// The signals of one number that one thread has had to hand back. `T` is what a signal carries.
struct Line<T> {
    thread: ThreadId,
    signal: i32,
    /// What is owed to the program, the oldest first.
    owed: VecDeque<T>,
    /// What the kernel has been handed back, in the order that it will come round.
    returning: VecDeque<T>,
}

pub struct Requeued<T>(Vec<Line<T>>);

impl<T> Default for Requeued<T> {
    fn default() -> Self {
        Requeued(Vec::new())
    }
}

impl<T: Clone + PartialEq> Requeued<T> {
    pub fn has(&self, pid: i32, signal: i32) -> bool {
        self.0.iter().any(|line| (line.thread.pid, line.signal) == (pid, signal))
    }

    /// The threads whose signals the kernel would deliver with the wrong contents, if they were let go now.
    pub fn shifted(&self) -> impl Iterator<Item = ThreadId> {
        self.0.iter().filter(|line| line.owed != line.returning).map(|line| line.thread)
    }

    pub fn forget(&mut self, tid: i32) {
        self.0.retain(|line| line.thread.tid != tid);
    }

    /// Notes that the kernel has given out a signal, and gives its line.
    fn arrive(&mut self, thread: ThreadId, signal: i32, contents: &T) -> Option<&mut Line<T>> {
        let is_kin = |line: &Line<T>| (line.thread.pid, line.signal) == (thread.pid, signal);
        // A signal that was sent to the whole process can come round in any of its threads.
        if let Some(index) = self.0.iter().position(|line| is_kin(line) && line.returning.front() == Some(contents)) {
            let line = self.0.get_mut(index)?;
            line.returning.pop_front();
            return Some(line);
        }
        if !self.0.iter().any(|line| is_kin(line) && line.thread.tid == thread.tid) {
            self.0.push(Line { thread, signal, owed: VecDeque::new(), returning: VecDeque::new() });
        }
        let line = self.0.iter_mut().find(|line| is_kin(line) && line.thread.tid == thread.tid)?;
        line.owed.push_back(contents.clone());
        Some(line)
    }

    /// A signal has arrived, and is being handed back to the kernel.
    pub fn hand_back(&mut self, thread: ThreadId, signal: i32, contents: T) {
        if let Some(line) = self.arrive(thread, signal, &contents) {
            line.returning.push_back(contents);
        }
    }

    /// A signal has arrived, and is being delivered. Gives what it is to carry.
    pub fn deliver(&mut self, thread: ThreadId, signal: i32, contents: T) -> T {
        let oldest = self.arrive(thread, signal, &contents).and_then(|line| line.owed.pop_front());
        self.0.retain(|line| !line.returning.is_empty());
        oldest.unwrap_or(contents)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREAD: ThreadId = ThreadId { tid: 1, pid: 1, space: 1 };

    #[test]
    fn signals_are_delivered_in_order_however_often_they_are_handed_back() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut requeued, mut kernel) = (Requeued::default(), VecDeque::new());
        let (mut unsent, mut delivered) = (0..5000, Vec::new());
        while delivered.len() < 5000 {
            kernel.extend(unsent.by_ref().take(random.usize(..3) * random.usize(..2)));
            let Some(contents) = kernel.pop_front() else { continue };
            if random.u8(..3) == 0 {
                requeued.hand_back(THREAD, 40, contents);
                kernel.push_back(contents);
            } else {
                delivered.push(requeued.deliver(THREAD, 40, contents));
            }
        }
        assert!(delivered.into_iter().eq(0..5000) && !requeued.has(1, 40));
    }
}
