//! A thread's name, with what is needed to tell later whether it still holds.

use crate::procfs;
use crate::unwind::{Evidence, Reader};

pub struct ThreadName {
    pub text: Vec<u8>,
    pub origin: Origin,
}

pub enum Origin {
    /// A runtime's name was worked out from this memory.
    Runtime(Vec<Excerpt>),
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
    pub fn of_kernel(tid: i32, may_be_named: bool) -> ThreadName {
        ThreadName { text: procfs::name(tid).into(), origin: Origin::Kernel { may_be_named } }
    }

    /// `reader` must be the one that witnessed the `evidence`, since it has that memory as it was then.
    pub(super) fn of_runtime(text: String, mut evidence: Evidence, reader: &Reader) -> ThreadName {
        evidence.sort_unstable_by_key(|range| range.start);
        evidence.dedup_by(|next, last| {
            let joins = next.start <= last.end;
            last.end = if joins { last.end.max(next.end) } else { last.end };
            joins
        });
        let copy = |range: std::ops::Range<u64>| {
            Some(Excerpt { address: range.start, bytes: reader.bytes(range.start, range.end - range.start)? })
        };
        let excerpts = evidence.into_iter().filter(|range| !range.is_empty()).filter_map(copy);
        ThreadName { text: text.into(), origin: Origin::Runtime(excerpts.collect()) }
    }
}
