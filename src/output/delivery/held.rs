//! Records that are kept back. Those of a speculation wait until it is committed, and under `bufpolicy=ring` or `fill`
//! all records wait until tracing ends.
//!
//! A record is charged what it would take in DTrace, so that a `specsize` chosen there holds as much here.

use std::collections::VecDeque;

use crate::events::{RawValue, RecordLayout};

/// The default of `bufsize` and `specsize`.
const DEFAULT_SIZE: u64 = 4 << 20;
const HEADER_SIZE: u64 = 8;

/// A record's pid, thread id and bytes.
pub(super) type Raw<'a> = (i32, i32, &'a [u8]);

/// The charge for a record with these actions.
pub(super) fn charge(layout: &RecordLayout, mut data: &[u8]) -> u64 {
    let size = |value: &RawValue| match value {
        RawValue::Int(_, int) => int.bytes.into(),
        RawValue::String(text) => text.len() as u64 + 1,
        RawValue::Bytes(bytes) => bytes.len() as u64,
        RawValue::Float(_) | RawValue::Stack(_) | RawValue::Symbol(..) => 8,
    };
    let (mut total, mut values) = (HEADER_SIZE, Vec::new());
    while layout.read(&mut data, &mut values).is_some() {
        total += values.iter().map(size).sum::<u64>();
    }
    total
}

#[derive(Clone)]
struct Kept {
    pid: i32,
    tid: i32,
    bytes: Box<[u8]>,
    charge: u64,
}

#[derive(Clone, Default)]
pub(super) struct Held {
    records: VecDeque<Kept>,
    size: u64,
    /// How many records have made way for later ones.
    pub overwritten: u64,
}

impl Held {
    /// Keeps a record, unless that would take more than `limit` in all.
    pub fn push(&mut self, (pid, tid, bytes): Raw, charge: u64, limit: Option<u64>) -> bool {
        let fits = self.size + charge <= limit.unwrap_or(DEFAULT_SIZE);
        if fits {
            self.size += charge;
            self.records.push_back(Kept { pid, tid, bytes: bytes.into(), charge });
        }
        fits
    }

    /// Keeps a record in place of the oldest ones, unless it is larger than `limit` by itself.
    pub fn overwrite(&mut self, record: Raw, charge: u64, limit: Option<u64>) -> bool {
        if charge > limit.unwrap_or(DEFAULT_SIZE) {
            return false;
        }
        while !self.push(record, charge, limit) {
            self.overwritten += 1;
            self.size -= self.records.pop_front().map_or(0, |oldest| oldest.charge);
        }
        true
    }

    pub fn records(&self) -> impl Iterator<Item = Raw<'_>> {
        self.records.iter().map(|kept| (kept.pid, kept.tid, &*kept.bytes))
    }
}
