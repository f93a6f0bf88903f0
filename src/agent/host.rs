//! A firing inside the target: finding the hook's sites, and serving the VM while it runs them.

use core::sync::atomic::Ordering::Relaxed;

use crate::layout::*;
use crate::reader::Reader;
use crate::vm::{self, Builtin, Fault, FaultKind, GlobalState, Host, Name, Need, Request, Site};
use crate::x86::{self, Frame, span};

#[inline(always)]
pub fn header() -> &'static Header {
    // SAFETY: the tracer maps the header before any trampoline, and never unmaps it.
    unsafe { &*span::<HEADER>().cast() }
}

#[inline(always)]
pub fn constants() -> &'static Constants {
    // SAFETY: part of the span, and written only while no thread is in a firing.
    unsafe { &*span::<CONSTANTS>().cast() }
}

/// # Safety
/// Only for the entry, with the slot of the running thread and the index of a hook.
pub unsafe extern "C" fn fire(slot: &Slot, frame: &Frame) {
    // SAFETY: the tracer alone writes these read-only tables, while no thread is in a firing, and it maps the globals
    // before it lets any hook use them.
    unsafe {
        let list = span::<HOOKS>().cast::<u32>().add(frame.hook as usize).read();
        let head = span::<LISTS>().add(list as usize).cast::<HookHead>();
        let mut host = Agent { slot, frame, head: &*head };
        if host.head.traits & header().divert.load(Relaxed) != 0 {
            return host.divert();
        }
        let globals = &*span::<GLOBALS>().cast::<GlobalState>();
        for &site in core::slice::from_raw_parts(head.add(1).cast::<u32>(), host.head.sites as usize) {
            vm::fire(&mut host, &slot.state, globals, Site::from_address(span::<IMAGE>().add(site as usize)));
        }
    }
}

struct Agent<'a> {
    slot: &'a Slot,
    frame: &'a Frame,
    head: &'a HookHead,
}

impl Agent<'_> {
    /// Calls the tracer, showing it the first `registers` registers.
    #[inline(never)]
    fn call(&mut self, call: u32, arguments: [u64; 3], registers: u8) -> Option<(u64, u64)> {
        let mailbox = &self.slot.mailbox;
        (0..registers).zip(&mailbox.registers).for_each(|(number, cell)| cell.store(self.register(number), Relaxed));
        crate::mailbox::call(mailbox, call, arguments)
    }

    #[cold]
    fn divert(&mut self) {
        let is_sandboxing = self.head.traits & SANDBOX != 0 && SANDBOX_CALLS.contains(&(self.register(5) as u32));
        let fires = self.head.sites != 0 && header().closed.load(Relaxed) == 0;
        if fires || is_sandboxing || self.head.traits & LOADER != 0 {
            // Only the thread itself can read these two exactly.
            let [used, cpu] = [Builtin::Vtimestamp, Builtin::Cpu].map(|which| self.builtin(which));
            self.call(CALL_FIRE, [self.frame.hook.into(), used, cpu], 33);
        }
    }
}

#[inline(always)]
fn clock(id: u64) -> u64 {
    let mut time = [0u64; 2];
    // SAFETY: either way this is `clock_gettime`, which writes two words. The vDSO is built without vector registers.
    unsafe {
        match core::mem::transmute::<u64, Option<extern "C" fn(u64, *mut u64)>>(constants().clock) {
            Some(clock_gettime) => clock_gettime(id, time.as_mut_ptr()),
            None => _ = x86::syscall(x86::SYS_CLOCK_GETTIME, [id, time.as_mut_ptr() as u64, 0, 0]),
        }
    }
    time[0].wrapping_mul(1_000_000_000).wrapping_add(time[1])
}

impl Host for Agent<'_> {
    #[inline(always)]
    fn register(&mut self, number: u8) -> u64 {
        match number {
            0..16 => self.frame.registers[usize::from(number)],
            16 => self.head.pc,
            _ => x86::vector_register(number - 17),
        }
    }

    #[inline(always)]
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), u64> {
        Reader(self.slot).read(address, into)
    }

    #[inline(always)]
    fn load(&mut self, address: u64, size: u8) -> Result<u64, u64> {
        Reader(self.slot).load(address, size)
    }

    #[inline(always)]
    fn read_string(&mut self, address: u64, limit: usize, into: &mut [u8]) -> Result<usize, u64> {
        Reader(self.slot).read_string(address, limit, into)
    }

    #[inline(always)]
    fn builtin(&mut self, which: Builtin) -> u64 {
        match which {
            Builtin::Walltimestamp => clock(0),
            Builtin::Timestamp => clock(1),
            Builtin::Vtimestamp => clock(3),
            Builtin::Pid => self.slot.pid.load(Relaxed).into(),
            Builtin::Tid => self.slot.tid.load(Relaxed).into(),
            Builtin::Errno => self.slot.errno.load(Relaxed).into(),
            Builtin::Cpu => x86::cpu(),
            _ => self.call(CALL_BUILTIN, [which as u64, 0, 0], 0).map_or(0, |(value, _)| value),
        }
    }

    fn name(&mut self, which: Name, into: &mut [u8]) -> usize {
        self.slot.name(which, into)
    }

    fn make_room(&mut self, need: Need) -> bool {
        (need != Need::Records || header().stalled.load(Relaxed) == 0)
            && self.call(CALL_ROOM, [need as u64, 0, 0], 0).is_some_and(|(made, _)| made != 0)
    }

    fn ask(&mut self, request: Request) -> Result<u64, Fault> {
        let (value, fault) = self.call(CALL_ASK, request.to_words(), 17).unwrap_or_default();
        FaultKind::from_number(fault).map_or(Ok(value), |kind| Err(Fault { kind, value }))
    }
}
