//! Threads that have stopped inside a restartable sequence.
//!
//! The kernel aborts a sequence only if the thread is still in it when it next runs. A thread that runs the stub first
//! must be sent to the abort address by the helper, or it would commit an update that others have raced with.

use crate::arch::abi::PAGE;
use crate::arch::registers::{Registers, rseq_abort};
use crate::os::memory::Memory;
use crate::os::ptrace::Stopped;

/// The alignment of `struct rseq` and of `struct rseq_cs`.
const ALIGNMENT: u64 = 32;
/// How many pages below the thread pointer are searched. Static thread-local storage lies there.
const STORAGE_PAGES: u64 = 64;
const MOST_CPUS: u64 = 8192;

/// Where the thread must go on, if it is in a sequence.
pub(super) fn abort_address(thread: &Stopped, registers: &Registers) -> Option<u64> {
    let memory = Memory(thread.tid());
    let abort = |area| rseq_abort(area, registers.rip, memory);
    match thread.rseq() {
        Ok(area) => abort(area?),
        // A sequence makes no system call.
        Err(_) if registers.syscall().is_some() => None,
        Err(_) => likely_areas(registers.fs_base, memory).find_map(abort),
    }
}

/// Before Linux 5.13, ptrace does not say where a thread's `struct rseq` is. glibc keeps it just above the thread
/// pointer and other libraries in a thread-local variable, so this gives whatever looks like one in use there.
fn likely_areas(thread_pointer: u64, memory: Memory) -> impl Iterator<Item = u64> {
    let page = thread_pointer / PAGE;
    (page.saturating_sub(STORAGE_PAGES)..page + 2).rev().flat_map(move |page| {
        let words = memory.words(page * PAGE, PAGE as usize / 8);
        let areas = (page * PAGE..).step_by(ALIGNMENT as usize).zip(words.as_chunks::<4>().0);
        Vec::from_iter(areas.filter(|(_, area)| is_in_use(area, memory)).map(|(address, _)| address))
    })
}

/// An area starts with the CPU's number, twice, and then points to the description of its sequence.
fn is_in_use(&[cpus, sequence, ..]: &[u64; 4], memory: Memory) -> bool {
    let (first, second) = (cpus as u32, cpus >> 32);
    if second >= MOST_CPUS || u64::from(first) != second || sequence == 0 || !sequence.is_multiple_of(ALIGNMENT) {
        return false;
    }
    let [version_and_flags, start, length, abort] = memory.words(sequence, 4)[..] else { return false };
    let aborts_nearby = abort.wrapping_sub(start) >= length && abort.abs_diff(start) <= i32::MAX as u64;
    version_and_flags as u32 == 0 && length < PAGE && aborts_nearby
}
