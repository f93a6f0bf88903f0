//! Records kept back: a speculation's until it is committed, and all of them under `bufpolicy=ring` or `fill`.

use std::collections::VecDeque;

/// The default of `bufsize` and `specsize`.
const DEFAULT_SIZE: u64 = 4 << 20;

/// A record's pid, thread id and bytes.
pub(super) type Raw<'a> = (i32, i32, &'a [u8]);

#[derive(Default)]
pub(super) struct Held {
    records: VecDeque<(i32, i32, Box<[u8]>)>,
    size: u64,
}

impl Held {
    /// Keeps a record, unless that would take more than `limit` bytes in all.
    pub fn push(&mut self, (pid, tid, bytes): Raw, limit: Option<u64>) -> bool {
        let fits = self.size + bytes.len() as u64 <= limit.unwrap_or(DEFAULT_SIZE);
        if fits {
            self.size += bytes.len() as u64;
            self.records.push_back((pid, tid, bytes.into()));
        }
        fits
    }

    /// Keeps a record in place of the oldest ones, unless it is larger than `limit` by itself.
    pub fn overwrite(&mut self, record: Raw, limit: Option<u64>) -> bool {
        while !self.push(record, limit) {
            let Some((_, _, oldest)) = self.records.pop_front() else { return false };
            self.size -= oldest.len() as u64;
        }
        true
    }

    pub fn records(&self) -> impl Iterator<Item = Raw<'_>> {
        self.records.iter().map(|(pid, tid, bytes)| (*pid, *tid, &**bytes))
    }
}
