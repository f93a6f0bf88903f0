//! Facts about the firing thread and its descriptors, from the process's [`Table`] or else from the tracer.

use core::sync::atomic::Ordering::Relaxed;

use super::facts::{GUARDED, Table, key, period, unpack};
use super::layout::CALL_FACT;
use super::reader::Reader;
use super::span::{self, header};
use crate::arch::calls::{PR_GET_NAME, PRCTL};
use crate::arch::resident::{Frame, slot, syscall};
use crate::unwind::cache::guard_holds;
use crate::vm::Fact;

/// As `Host::fact`.
#[inline(always)]
pub fn fact(frame: &mut Frame, fact: Fact, descriptor: u32, into: &mut [u8]) -> usize {
    let known = span::facts().and_then(|table| match fact {
        Fact::ThreadName => thread_name(table, into),
        _ => {
            let cell = table.descriptor(descriptor);
            let look = |stamp| cell.copy(fact, into).filter(|_| table.stamp(descriptor) == Some(stamp));
            cell.read(key(slot().pid.load(Relaxed), descriptor), look)
        }
    });
    known.unwrap_or_else(|| ask(frame, fact, descriptor, into))
}

#[inline(never)]
fn thread_name(table: &Table, into: &mut [u8]) -> Option<usize> {
    let (reader, tid) = (Reader(slot()), slot().tid.load(Relaxed));
    let cell = table.thread(tid);
    cell.read(key(slot().pid.load(Relaxed), tid), |stamp| {
        if stamp == GUARDED {
            let holds = guard_holds(&cell.words, &reader);
            // A load that has faulted has given zero, which the guard may have expected.
            return (reader.confirm(0).is_ok() && holds).then(|| cell.copy(Fact::ThreadName, into))?;
        } else if stamp != period(header().epoch.load(Relaxed)) || table.may_ask_kernel.load(Relaxed) == 0 {
            return None;
        }
        let mut name = [0u8; 16];
        // SAFETY: the kernel writes 16 bytes.
        let result = unsafe { syscall(PRCTL.into(), [PR_GET_NAME, name.as_mut_ptr() as u64, 0, 0]) };
        (result == 0)
            .then(|| name.iter().take_while(|&&byte| byte != 0).zip(into).map(|(byte, to)| *to = *byte).count())
    })
}

/// The tracer answers with the whole length, and leaves one part of the text in place of the mailbox's registers.
#[cold]
#[inline(never)]
fn ask(frame: &mut Frame, fact: Fact, descriptor: u32, into: &mut [u8]) -> usize {
    let (registers, mut done) = (&slot().mailbox.registers, 0);
    loop {
        let answer = frame.call(CALL_FACT, [fact as u64, descriptor.into(), done as u64], 0);
        let length = into.len().min(answer.map_or(0, |(length, _)| length as usize));
        let end = length.min(done + size_of_val(registers));
        unpack(registers, into.get_mut(done..end).unwrap_or_default());
        if end == length {
            return length;
        }
        done = end;
    }
}
