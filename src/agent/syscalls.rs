//! The hooks before and after a `syscall` instruction. The call itself is made between two firings, so a thread that
//! waits in it holds nothing up.

use core::sync::atomic::Ordering::Relaxed;

use super::calls::{self, CHANGES_DESCRIPTOR, GUARD, NO_NUMBER, NOTE, NOTE_RETURN, Note, ROW_SHIFT, ROWS};
use super::layout::{CALL_FIRE, HookHead, LACKS_RETURN, Slot, WATCHES_EINTR};
use super::{host, pulsing, span};
use crate::arch::abi::{PC, SP};
use crate::arch::calls::{ARGUMENTS, NUMBER, descriptor_change, has_just_returned, rule_change};
use crate::arch::resident::Frame;
use crate::vm::Host;

const EINTR: i64 = 4;

#[inline(always)]
fn row(head: &HookHead, number: u32) -> u32 {
    span::list(head).get((number as usize).min(ROWS - 1)).copied().unwrap_or(0)
}

#[inline(always)]
fn fire(frame: &mut Frame, slot: &Slot, row: u32, number: u32) {
    if let Some(hook) = (row >> ROW_SHIFT).checked_sub(1) {
        slot.calls.firing.store(number.into(), Relaxed);
        // SAFETY: the tracer has put the index in the table, and the entry saves every register for these hooks.
        unsafe { host::run(frame, slot, hook, span::head(hook)) };
    }
}

#[inline(always)]
pub fn before(frame: &mut Frame, slot: &Slot, head: &HookHead) {
    let number = frame.registers[NUMBER] as u32;
    let row = row(head, number);
    if row & (NOTE | NOTE_RETURN) != 0 {
        slot.calls.put(frame.registers[SP], Note { number, fires_return: row & NOTE_RETURN != 0 });
    }
    fire(frame, slot, row, number);
    let needs_following = row & NOTE_RETURN != 0 && head.traits & LACKS_RETURN != 0;
    if row & GUARD != 0 || needs_following {
        guard(frame, needs_following);
    }
    if row & CHANGES_DESCRIPTOR != 0
        && let Some((table, change)) = span::facts().zip(descriptor_change(&frame.registers))
    {
        slot.changing.begin(table, change, frame.registers[SP]);
    }
    if slot.pulse.is_on() {
        pulsing::before(frame, slot);
    }
}

/// Lets the tracer act before a call that changes the rules, or whose return it must follow. Its answer is the first
/// argument to make the call with.
#[cold]
#[inline(never)]
fn guard(frame: &mut Frame, needs_following: bool) {
    let registers = frame.registers;
    if (needs_following || rule_change(&registers, |address| frame.load(address, 8).ok()).is_some())
        && let Some((argument, 0)) = frame.call(CALL_FIRE, [frame.hook.into(), needs_following.into(), 0], PC as u8 + 1)
    {
        frame.registers[ARGUMENTS[0] as usize] = argument;
    }
}

#[inline(always)]
pub fn after(frame: &mut Frame, slot: &Slot, head: &HookHead) {
    if !has_just_returned(&frame.registers, head.pc) {
        return;
    }
    if slot.changing.is_at(frame.registers[SP])
        && let Some(table) = span::facts()
    {
        slot.changing.end(table);
    }
    let (note, result) = (slot.calls.take(frame.registers[SP]), frame.registers[NUMBER] as i64);
    if result == -EINTR && head.traits & WATCHES_EINTR != 0 && is_run_again(frame, slot, note) {
        return;
    }
    if slot.pulse.is_on() {
        pulsing::after(frame, slot);
    }
    if let Some(Note { number, fires_return: true }) = note {
        let [.., error] = calls::given(number, result);
        slot.errno.store(error as u32, Relaxed);
        fire(frame, slot, row(head, number), number);
    }
}

/// Asks the tracer whether anything interrupted the call. If not, the tracer takes the thread back to it.
#[cold]
#[inline(never)]
fn is_run_again(frame: &mut Frame, slot: &Slot, note: Option<Note>) -> bool {
    let number = note.map_or(NO_NUMBER, |note| note.number.into());
    let again = frame.call(CALL_FIRE, [frame.hook.into(), number, 0], PC as u8 + 1) == Some((1, 0));
    note.filter(|_| again).into_iter().for_each(|note| slot.calls.put(frame.registers[SP], note));
    again
}

/// As `Host::given`.
#[inline(always)]
pub fn given(frame: &Frame, slot: &Slot, index: u8) -> u64 {
    let values = calls::given(slot.calls.firing.load(Relaxed) as u32, frame.registers[NUMBER] as i64);
    values.get(usize::from(index)).copied().unwrap_or(0)
}
