//! Finding the sleepers that another thread has renamed, in each round and without asking for every name again.
//!
//! A runtime's name stands while the memory that it came from does, and that of all the sleepers is read together. The
//! kernel's name for a sleeper changes only when a thread of its process writes to its `comm` file, so those files are read
//! only if the process has written anything.

use std::ops::Range;

use super::movement::{Watch, Watched};
use crate::arch::abi::PAGE;
use crate::os::MILLISECOND;
use crate::os::memory::Memory;
use crate::procfs::names::{NameFile, writes};
use crate::tracer::inspection::{Excerpt, Origin, ThreadName};

/// To copy so many bytes between two excerpts costs less than to fetch each by itself.
const WIDEST_GAP: u64 = 1024;
/// No memory shows that a runtime has come to know a thread. So it is asked again about those that it had no name for, if
/// the process has run, and at most once in this long for each of them.
const TIME_PER_QUESTION: u64 = MILLISECOND / 4;

/// What was known of a process when the names of its sleepers were last checked.
#[derive(Default)]
pub(super) struct Checked {
    writes: Option<u64>,
    /// Its clock and the time, when its runtime was last asked about the threads that it had no name for.
    asked: (u64, u64),
}

impl Watched {
    fn name(&self) -> Option<&ThreadName> {
        self.sight.as_ref()?.glimpse.name()
    }

    fn origin(&self) -> Option<&Origin> {
        self.name().map(|name| &name.origin)
    }

    fn forget_name(&mut self) {
        self.sight.iter_mut().for_each(|sight| sight.glimpse.forget_name());
    }
}

/// Has the sleepers of the process `pid` forget the names that may no longer be theirs.
pub(super) fn check(watch: &mut Watch, pid: i32, time: u64) {
    let Watch { threads, clock, names: checked, .. } = watch;
    let is_unknown = |thread: &&mut Watched| matches!(thread.origin(), Some(Origin::Kernel { may_be_named: true }));
    let unknown = Vec::from_iter(threads.iter_mut().filter(is_unknown));
    if checked.asked.0 != *clock && time >= checked.asked.1 + TIME_PER_QUESTION * unknown.len() as u64 {
        checked.asked = (*clock, time);
        unknown.into_iter().for_each(Watched::forget_name);
    }
    check_kernels(threads, pid, &mut checked.writes);
    changed_in_memory(threads).into_iter().for_each(|index| threads[index].forget_name());
}

fn check_kernels(threads: &mut [Watched], pid: i32, last_writes: &mut Option<u64>) {
    let is_kernels = |thread: &&mut Watched| matches!(thread.origin(), Some(Origin::Kernel { .. }));
    let mut named = threads.iter_mut().filter(is_kernels).peekable();
    // The count is taken before the names, so a write that comes between them shows in the next round.
    let count = named.peek().and_then(|_| writes(pid));
    if std::mem::replace(last_writes, count) == count && count.is_some() {
        return;
    }
    for thread in named {
        let file = thread.name_file.take().unwrap_or_else(|| NameFile::open(thread.tid));
        if thread.name().is_some_and(|name| !file.says(&name.text)) {
            thread.forget_name();
        }
        thread.name_file = Some(file);
    }
}

/// The indexes of the threads whose names came from memory that has changed since, or has gone.
fn changed_in_memory(threads: &[Watched]) -> Vec<usize> {
    let mut excerpts = Vec::<(u64, usize, &Excerpt)>::new();
    for (index, thread) in threads.iter().enumerate() {
        let Some(Origin::Runtime(own)) = thread.origin() else { continue };
        excerpts.extend(own.iter().map(|excerpt| (excerpt.address, index, excerpt)));
    }
    let Some(memory) = excerpts.first().map(|&(_, index, _)| Memory(threads[index].tid)) else { return Vec::new() };
    excerpts.sort_unstable_by_key(|&(address, ..)| address);
    // A gap that is shorter than a page cannot take in one that is unreadable.
    const { assert!(WIDEST_GAP < PAGE) };
    let runs = Vec::from_iter(excerpts.chunk_by(|one, next| next.0 <= one.2.end() + WIDEST_GAP));
    let extent = |run: &&[(u64, usize, &Excerpt)]| run[0].0..run.iter().map(|it| it.2.end()).fold(0, u64::max);
    let extents = Vec::<Range<u64>>::from_iter(runs.iter().map(extent));
    let mut changed = Vec::new();
    memory.read_each(&extents, |position, bytes| {
        let stands = |excerpt: &Excerpt| {
            let offset = (excerpt.address - extents[position].start) as usize;
            bytes.get(offset..).is_some_and(|rest| rest.starts_with(&excerpt.bytes))
        };
        changed.extend(runs[position].iter().filter(|it| !stands(it.2)).map(|it| it.1));
    });
    changed
}
