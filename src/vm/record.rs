//! Records: what one clause put out in one firing.
//!
//! A record is whole words. The first holds its length in words, the CPU and whether it reports a fault; the second
//! the probe's and the clause's ids; the third the time. In the data, as in a key, an integer is one word, and a
//! string or structure is its length followed by its bytes, padded with one to eight NULs.

use core::sync::atomic::Ordering::{Acquire, Release};

use super::bytes::{Bytes, Word};
use super::host::{Builtin, Fault, Host, Need};
use super::machine::{Abandoned, Machine};
use super::state::Loss;
use super::table::ATTEMPTS;

pub const HEADER_WORDS: usize = 3;
const FAULT: u64 = 1 << 63;
/// The record's last word is the id of the task that has made it.
const TASK: u64 = 1 << 62;

/// Writes an integer at the start of `space`, shows it to `see`, and gives the space that is left.
#[inline(always)]
pub fn put_integer(space: &[Word], integer: u64, mut see: impl FnMut(u64)) -> Option<&[Word]> {
    let (first, rest) = space.split_first()?;
    first.set(integer);
    see(integer);
    Some(rest)
}

/// Writes the length of `text` and then each of its words, in the same way as `put_integer`.
#[inline(always)]
pub fn put_text<'a>(space: &'a [Word], text: Bytes, mut see: impl FnMut(u64)) -> Option<&'a [Word]> {
    text.pack(put_integer(space, text.len() as u64, &mut see)?, see)
}

/// How many words `put_text` takes.
#[inline(always)]
pub fn text_words(text: Bytes) -> usize {
    text.len() / 8 + 2
}

impl<'a, H: Host> Machine<'a, H> {
    #[inline(always)]
    fn record(&mut self, words: usize, put: impl FnOnce(&'a [Word]) -> Option<&'a [Word]>) -> Result<(), Abandoned> {
        let start = HEADER_WORDS + self.firing.recorded as usize;
        if self.thread.record.words().get(start..).and_then(put).is_none() {
            return self.lack(Need::Record, 8 * (start + words), 0);
        }
        self.firing.recorded += words as u32;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn record_integer(&mut self, integer: u64) -> Result<(), Abandoned> {
        self.record(1, |space| put_integer(space, integer, drop))
    }

    #[inline(never)]
    pub(super) fn record_text(&mut self, text: u64) -> Result<(), Abandoned> {
        let text = self.text(text)?;
        self.record(text_words(text), |space| put_text(space, text, drop))
    }

    /// Replaces the record being made with the report of a fault.
    pub(super) fn emit_fault(&mut self, fault: Fault, statement: u64, offset: u64) {
        let data = self.thread.record.words().iter().skip(HEADER_WORDS);
        data.zip([statement, offset, fault.kind as u64, fault.value]).for_each(|(to, word)| to.set(word));
        self.firing.recorded = 4;
        self.emit_with(FAULT);
    }

    #[inline(always)]
    pub(super) fn emit(&mut self, task: u64) -> Result<(), Abandoned> {
        if self.firing.recorded != 0 {
            if task != 0 {
                self.record_integer(task)?;
            }
            self.emit_with(if task == 0 { 0 } else { TASK });
        }
        Ok(())
    }

    #[inline(never)]
    fn emit_with(&mut self, flags: u64) {
        let thread = self.thread;
        let words = HEADER_WORDS + core::mem::take(&mut self.firing.recorded) as usize;
        let cpu = u64::from(self.host.builtin(Builtin::Cpu) as u16);
        let time = thread.timestamp(self.host, self.cursor.site());
        let Some(record @ [first, ids, stamp, ..]) = thread.record.words().get(..words) else {
            return thread.count(Loss::Record);
        };
        first.set(flags | cpu << 32 | words as u64);
        ids.set(u64::from(self.cursor.clause().id) << 32 | u64::from(self.cursor.site().probe()));
        stamp.set(time);
        for _ in 0..ATTEMPTS {
            let (ring, cells) = (&thread.ring, thread.ring.cells());
            let head = ring.head().get();
            let waiting = head.wrapping_sub(ring.tail().0.load(Acquire)) as usize;
            if cells.len().checked_sub(words).is_some_and(|most| waiting <= most) {
                for (offset, word) in record.iter().enumerate() {
                    cells[(head as usize).wrapping_add(offset) & (cells.len() - 1)].set(word.get());
                }
                return ring.head().0.store(head.wrapping_add(words as u64), Release);
            }
            if !self.host.make_room(Need::Records, 8 * words) {
                break;
            }
        }
        thread.count(Loss::Record);
    }
}

/// A record as the tracer and the front read it.
#[cfg(not(rdtrace_agent))]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record<'a> {
    pub probe: u32,
    pub clause: u32,
    pub cpu: u32,
    /// The id of the goroutine or the virtual thread that has made it.
    pub task: Option<u64>,
    /// The firing's `timestamp`.
    pub time: u64,
    /// If this is set, the clause was abandoned and there is no data.
    pub fault: Option<FaultRecord>,
    pub data: &'a [u8],
}

/// Where a clause was abandoned, and why.
#[cfg(not(rdtrace_agent))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FaultRecord {
    /// Counts the clause's statements from 1, in the order written; 0 is the predicate.
    pub statement: u32,
    /// The instruction's number, as the disassembler shows it.
    pub offset: u32,
    pub fault: Fault,
}

#[cfg(not(rdtrace_agent))]
impl<'a> Record<'a> {
    /// Reads the bytes of one record; `None` if they are not one.
    #[inline(always)]
    pub fn parse(bytes: &'a [u8]) -> Option<Record<'a>> {
        let word = |index: usize| bytes.as_chunks().0.get(index).map(|word| u64::from_le_bytes(*word));
        let (first, ids, time) = (word(0)?, word(1)?, word(2)?);
        let (mut data, mut task) = (&bytes[HEADER_WORDS * 8..], None);
        if first & TASK != 0 {
            (data, task) = data.split_last_chunk().map(|(data, id)| (data, Some(u64::from_le_bytes(*id))))?;
        }
        let (fault, data) = if first & FAULT == 0 {
            (None, data)
        } else {
            let fault = Fault { kind: super::host::FaultKind::from_number(word(5)?)?, value: word(6)? };
            (Some(FaultRecord { statement: word(3)? as u32, offset: word(4)? as u32, fault }), &[][..])
        };
        let cpu = u32::from((first >> 32) as u16);
        Some(Record { probe: ids as u32, clause: (ids >> 32) as u32, cpu, task, time, fault, data })
    }
}
