//! What the agent and the tracer agree on about system calls that are sites.
//!
//! The hook before a `syscall` instruction finds the call's probes by its number, in a table. The result then takes the
//! number's place, so the hook leaves a note in the slot for the one after the instruction.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// How many rows a table of calls has. The last stands for every higher number.
pub const ROWS: usize = 512;

// The low bits of a row. The rest of it is one more than the index of a hook, or zero.
/// The tracer must see the call first, if it changes the rules.
pub const GUARD: u32 = 1;
/// The call may be cut short for no reason, and the tracer then needs its number.
pub const NOTE: u32 = 2;
/// The call's return is to fire.
pub const NOTE_RETURN: u32 = 4;
/// The call may change what a descriptor leads to.
pub const CHANGES_DESCRIPTOR: u32 = 8;
pub const ROW_SHIFT: u32 = 4;

/// What the agent tells the tracer in place of a number of which it has no note.
pub const NO_NUMBER: u64 = u64::MAX;

// The values that the tracer and the agent give a system call's probes.
/// The result, which is -1 for any error.
pub const GIVEN_RESULT: u8 = 0;
pub const GIVEN_NUMBER: u8 = 1;
/// The error, or 0.
pub const GIVEN_ERROR: u8 = 2;

/// Those values in order, for a call whose raw result is `result`.
#[inline(always)]
pub fn given(number: u32, result: i64) -> [u64; 3] {
    let (result, error) = if (-4095..0).contains(&result) { (-1, result.wrapping_neg()) } else { (result, 0) };
    [result as u64, number.into(), error as u64]
}

/// A call that is under way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Note {
    pub number: u32,
    pub fires_return: bool,
}

/// The calls under way in one thread, the latest first. There are several when a signal handler makes calls, so each is
/// known by its stack pointer. A handler that jumps out leaves its note behind, to be pushed out in time.
#[repr(C)]
#[derive(Default)]
pub struct Notes {
    cells: [AtomicU64; 4],
    /// The number of the call whose probes are firing.
    pub firing: AtomicU64,
}

const FIRES_RETURN: u64 = 1 << 32;

impl Notes {
    /// The part of a cell that says whose it is. It is never zero.
    #[inline(always)]
    fn key(sp: u64) -> u64 {
        sp << 33 | 1 << 63
    }

    #[inline(always)]
    fn is_for(cell: u64, sp: u64) -> bool {
        (cell ^ Self::key(sp)) >> 33 == 0
    }

    #[inline(always)]
    fn read(cell: u64) -> Note {
        Note { number: cell as u32, fires_return: cell & FIRES_RETURN != 0 }
    }

    #[inline(always)]
    pub fn put(&self, sp: u64, note: Note) {
        let mut carried = Self::key(sp) | u64::from(note.number) | if note.fires_return { FIRES_RETURN } else { 0 };
        for cell in &self.cells {
            // A swap would be a locked instruction, and nothing else writes here while the thread runs.
            let old = cell.load(Relaxed);
            cell.store(core::mem::replace(&mut carried, old), Relaxed);
            if old == 0 || Self::is_for(old, sp) {
                break;
            }
        }
    }

    #[inline(always)]
    pub fn take(&self, sp: u64) -> Option<Note> {
        let cell = self.cells.iter().find(|cell| Self::is_for(cell.load(Relaxed), sp))?;
        let note = Self::read(cell.load(Relaxed));
        cell.store(0, Relaxed);
        Some(note)
    }

    /// The note of the call that the thread has begun last, unless that has returned.
    pub fn latest(&self) -> Option<Note> {
        Some(self.cells[0].load(Relaxed)).filter(|&cell| cell != 0).map(Self::read)
    }

    pub fn clear(&self) {
        self.cells.iter().for_each(|cell| cell.store(0, Relaxed));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handlers_calls_do_not_hide_the_one_that_it_interrupted() {
        let (notes, note) = (Notes::default(), |number| Note { number, fires_return: number % 2 == 0 });
        notes.put(0x7000, note(1));
        for number in 2..100 {
            notes.put(0x6000, note(number));
            assert_eq!(notes.latest(), Some(note(number)));
            assert_eq!([notes.take(0x6000), notes.take(0x6000)], [Some(note(number)), None]);
        }
        assert_eq!([notes.take(0x7000), notes.take(0x7000), notes.take(0)], [Some(note(1)), None, None]);
    }

    #[test]
    fn a_new_call_replaces_a_note_that_was_left_at_its_depth() {
        let (notes, note) = (Notes::default(), |number| Note { number, fires_return: true });
        [(0x7000, 1), (0x6000, 2), (0x7000, 3)].into_iter().for_each(|(sp, number)| notes.put(sp, note(number)));
        assert_eq!([notes.take(0x7000), notes.take(0x7000), notes.take(0x6000)], [Some(note(3)), None, Some(note(2))]);
    }
}
