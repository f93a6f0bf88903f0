//! A thread's name, with what is needed to tell later whether it still holds.

use std::ops::Range;
use std::rc::Rc;

use crate::procfs;
use crate::unwind::{Evidence, Reader};

pub struct ThreadName {
    pub text: Vec<u8>,
    pub origin: Origin,
}

pub enum Origin {
    /// A runtime's name was worked out from this memory.
    Runtime(Rc<[Excerpt]>),
    /// A runtime had a name for the thread, which cannot be read just now, as while a collector moves it. The text stands in.
    Unreadable,
    /// It is the kernel's name. The thread `may_be_named` by a runtime that gave none for it this time.
    Kernel { may_be_named: bool },
}

/// A copy of some of a process's memory.
pub struct Excerpt {
    pub address: u64,
    pub bytes: Vec<u8>,
}

impl Excerpt {
    pub fn end(&self) -> u64 {
        self.address + self.bytes.len() as u64
    }
}

impl ThreadName {
    pub fn of_kernel(tid: i32, origin: Origin) -> ThreadName {
        ThreadName { text: procfs::name(tid).into(), origin }
    }

    /// The name of a thread that has slept since it had the `former` one. Only by running could it leave its runtime.
    pub fn after(self, former: Option<&ThreadName>) -> ThreadName {
        match former.filter(|former| !matches!(former.origin, Origin::Kernel { .. })) {
            Some(former) if !matches!(self.origin, Origin::Runtime(_)) => {
                ThreadName { text: former.text.clone(), origin: Origin::Unreadable }
            }
            _ => self,
        }
    }

    /// `reader` must be the one that witnessed the `evidence`, since it has that memory as it was then.
    pub(super) fn of_runtime(text: String, mut evidence: Evidence, reader: &Reader) -> ThreadName {
        evidence.sort_unstable_by_key(|range| range.start);
        evidence.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            last.end = if joins { last.end.max(next.end) } else { last.end };
            joins
        });
        let copy = |range: Range<u64>| {
            Some(Excerpt { address: range.start, bytes: reader.bytes(range.start, range.end - range.start)? })
        };
        let excerpts = evidence.into_iter().filter(|range| !range.is_empty()).filter_map(copy);
        ThreadName { text: text.into(), origin: Origin::Runtime(excerpts.collect()) }
    }
}
