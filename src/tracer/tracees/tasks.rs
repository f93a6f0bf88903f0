//! Finding the goroutine or the virtual thread that a thread is running.

use super::Tracees;
use crate::arch::registers::Registers;
use crate::os::memory::Memory;
use crate::os::ptrace::{self, Report};
use crate::runtime::TaskThread;
use crate::tracer::slot::SlotRef;

/// The registers of a thread in whose firing the helper is. One that waits for an answer is stopped for this. The
/// stop is only peeked at, so it is served later like any other.
fn firing_registers(tracees: &Tracees, tid: i32, slot: &SlotRef) -> Option<Registers> {
    let stop = || {
        slot.call().filter(|_| slot.address.is_some())?;
        ptrace::interrupt(tid);
        ptrace::await_thread(tid)
    };
    tracees.thread(tid)?.registers().or_else(|| match ptrace::peek_thread(tid).or_else(stop)? {
        Report::Stopped(thread, _) => thread.registers().ok(),
        Report::Ended { .. } => None,
    })
}

/// Leaves the path to a firing thread's task in its slot, if its runtime knows the thread.
pub fn find_path(tracees: &mut Tracees, tid: i32, slot: &SlotRef) {
    let registers = firing_registers(tracees, tid, slot);
    let thread = registers.map(|it| TaskThread { pointer: it.thread_pointer(), sp: it.sp() });
    let found = thread.and_then(|thread| tracees.get(tid)?.space.tasks.path(thread, Memory(tid)));
    log::debug!("the path to the task of {tid}, whose sp is {:x?}: {found:x?}", thread.map(|it| it.sp));
    if let Some((path, is_certain)) = found {
        slot.task.set(path, is_certain);
    }
}
