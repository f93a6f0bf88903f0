//! Finding the sleepers that another thread has renamed, in each round and without asking for every name again.
//!
//! A runtime's name stands while the memory that it came from does, and that of all the sleepers is read together. The
//! kernel's name for a sleeper changes only when a thread of its process writes to its `comm` file, so those files are read
//! only if the process has written anything.

use std::ops::Range;
use std::rc::Rc;

use super::movement::{Watch, Watched};
use crate::os::MILLISECOND;
use crate::os::memory::Memory;
use crate::procfs::names::{NameFile, writes};
use crate::tracer::inspection::{Excerpt, Origin, ThreadName};

/// To copy so many bytes between two excerpts costs less than to fetch each by itself. It is less than a page, so a gap
/// takes in none that is unreadable.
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
    batch: Batch,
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
    threads.iter_mut().filter(|it| matches!(it.origin(), Some(Origin::Unreadable))).for_each(Watched::forget_name);
    let is_unknown = |thread: &&mut Watched| matches!(thread.origin(), Some(Origin::Kernel { may_be_named: true }));
    let unknown = Vec::from_iter(threads.iter_mut().filter(is_unknown));
    if checked.asked.0 != *clock && time >= checked.asked.1 + TIME_PER_QUESTION * unknown.len() as u64 {
        checked.asked = (*clock, time);
        unknown.into_iter().for_each(Watched::forget_name);
    }
    check_kernels(threads, pid, &mut checked.writes);
    checked.batch.check(threads);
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

/// The excerpts behind the name of the thread at an index.
type Source = (usize, Rc<[Excerpt]>);

/// How the memory behind the runtime's names is read. To work that out costs more than the reading, so it is kept.
#[derive(Default)]
struct Batch {
    sources: Vec<Source>,
    extents: Vec<Range<u64>>,
    /// For each extent, the excerpts in it: the position of the source, and that of the excerpt there.
    contents: Vec<Vec<(usize, usize)>>,
}

impl Batch {
    fn new(sources: Vec<Source>) -> Batch {
        let places = sources.iter().enumerate().flat_map(|(source, (_, excerpts))| {
            excerpts.iter().enumerate().map(move |(position, it)| (it.address, it.end(), (source, position)))
        });
        let mut places = Vec::from_iter(places);
        places.sort_unstable_by_key(|&(start, ..)| start);
        let (mut extents, mut contents) = (Vec::<Range<u64>>::new(), Vec::<Vec<_>>::new());
        for (start, end, place) in places {
            match extents.last_mut().zip(contents.last_mut()) {
                Some((last, its)) if start <= last.end + WIDEST_GAP => {
                    last.end = last.end.max(end);
                    its.push(place);
                }
                _ => {
                    extents.push(start..end);
                    contents.push(vec![place]);
                }
            }
        }
        Batch { sources, extents, contents }
    }

    /// Has the threads forget the names that came from memory which has changed since, or has gone.
    fn check(&mut self, threads: &mut [Watched]) {
        let sources = threads.iter().enumerate().filter_map(|(index, thread)| match thread.origin()? {
            Origin::Runtime(excerpts) => Some((index, excerpts)),
            Origin::Unreadable | Origin::Kernel { .. } => None,
        });
        let kept = self.sources.iter().map(|(index, excerpts)| (*index, excerpts.as_ptr()));
        if sources.clone().map(|(index, excerpts)| (index, excerpts.as_ptr())).ne(kept) {
            *self = Batch::new(sources.map(|(index, excerpts)| (index, excerpts.clone())).collect());
        }
        let Some(&(first, _)) = self.sources.first() else { return };
        Memory(threads[first].tid).read_each(&self.extents, |extent, bytes| {
            for &(source, position) in &self.contents[extent] {
                let (index, excerpts) = &self.sources[source];
                let offset = (excerpts[position].address - self.extents[extent].start) as usize;
                if !bytes.get(offset..).is_some_and(|rest| rest.starts_with(&excerpts[position].bytes)) {
                    threads[*index].forget_name();
                }
            }
        });
    }
}
