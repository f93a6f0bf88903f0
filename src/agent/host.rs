//! A firing inside the target: finding the hook's sites, and serving the VM while it runs them.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::fence;

use crate::clock;
use crate::layout::*;
use crate::reader::Reader;
use crate::vm::{self, Builtin, Fault, FaultKind, GlobalState, Host, Name, Need, Request, Resident, Site, Start};
use crate::x86::{self, Frame, slot, span};

#[inline(always)]
pub fn header() -> &'static Header {
    // SAFETY: the tracer maps the header before any trampoline, and never unmaps it.
    unsafe { &*span(HEADER).cast() }
}

#[inline(always)]
pub fn constants() -> &'static Constants {
    // SAFETY: part of the span, and written only while no thread is in a firing.
    unsafe { &*span(CONSTANTS).cast() }
}

/// Runs a hook that has one site, and needs neither a fence nor the tracer.
///
/// # Safety
/// Only for the entry, with the slot of the running thread and the head of the frame's hook.
#[inline(never)]
pub unsafe extern "C" fn fire(frame: &mut Frame, slot: &Slot, head: &HookHead) {
    // SAFETY: the tracer alone writes the heads and the image, between firings.
    let start = unsafe { Start::from_addresses(head.site, head.first) };
    vm::fire(frame, &slot.state, start);
}

/// Runs any hook.
///
/// # Safety
/// As for `fire`, with the frame whole.
pub unsafe extern "C" fn fire_with_care(frame: &mut Frame, slot: &Slot, head: &HookHead) {
    if header().divert.load(Relaxed) & FENCED != 0 {
        // Orders the store of the sequence before the loads of what the tracer changes once it sees the thread idle.
        fence(SeqCst);
    }
    if head.traits & header().divert.load(Relaxed) & !(FENCED | ONE_SITE | WHOLE_FRAME) != 0 {
        frame.divert();
    } else if head.traits & ONE_SITE != 0 {
        // SAFETY: the caller's.
        unsafe { fire(frame, slot, head) };
    } else {
        // SAFETY: as for the heads.
        let sites = unsafe {
            let count = span(LISTS).add(head.list as usize).cast::<u32>();
            core::slice::from_raw_parts(count.add(1), *count as usize)
        };
        sites.iter().for_each(|&offset| fire_site(frame, slot, offset));
    }
}

/// Out of line, so that handlers are only ever jumped to.
#[inline(never)]
fn fire_site(frame: &mut Frame, slot: &Slot, offset: u32) {
    // SAFETY: the offset is a hook's.
    let site = unsafe { Site::from_address(span(IMAGE).add(offset as usize)) };
    vm::fire(frame, &slot.state, site.into());
}

impl Frame {
    #[inline(always)]
    fn head(&self) -> &'static HookHead {
        // SAFETY: the tracer alone writes these read-only tables, while no thread is in a firing.
        unsafe { &*span(HOOKS).cast::<HookHead>().add(self.hook as usize) }
    }

    /// Calls the tracer, showing it the first `registers` registers.
    #[inline(never)]
    fn call(&mut self, call: u32, arguments: [u64; 3], registers: u8) -> Option<(u64, u64)> {
        let mailbox = &slot().mailbox;
        (0..registers).zip(&mailbox.registers).for_each(|(number, cell)| cell.store(self.register(number), Relaxed));
        crate::mailbox::call(mailbox, call, arguments)
    }

    #[cold]
    #[inline(never)]
    fn divert(&mut self) {
        let HookHead { traits, list, .. } = *self.head();
        let is_sandboxing = traits & SANDBOX != 0 && SANDBOX_CALLS.contains(&(self.register(5) as u32));
        let fires = (list != 0 || traits & ONE_SITE != 0) && header().closed.load(Relaxed) == 0;
        if fires || is_sandboxing || traits & LOADER != 0 {
            // Only the thread itself can read these two exactly.
            let [used, cpu] = [Builtin::Vtimestamp, Builtin::Cpu].map(|which| self.builtin(which));
            self.call(CALL_FIRE, [self.hook.into(), used, cpu], 33);
        }
    }
}

impl Resident for Frame {
    #[inline(always)]
    fn globals() -> &'static GlobalState {
        // SAFETY: the tracer maps the globals before it lets any hook use them.
        unsafe { &*span(GLOBALS).cast() }
    }
}

impl Host for Frame {
    #[inline(always)]
    fn register(&mut self, number: u8) -> u64 {
        match number {
            0..16 => self.registers[usize::from(number)],
            16 => self.head().pc,
            _ => x86::vector_register(number - 17),
        }
    }

    #[inline(always)]
    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), u64> {
        Reader(slot()).read(address, into)
    }

    #[inline(always)]
    fn load(&mut self, address: u64, size: u8) -> Result<u64, u64> {
        Reader(slot()).load(address, size)
    }

    #[inline(always)]
    fn read_string(&mut self, address: u64, limit: usize, into: &mut [u8]) -> Result<usize, u64> {
        Reader(slot()).read_string(address, limit, into)
    }

    #[inline(always)]
    fn try_load(&mut self, address: u64, _: u8) -> Option<u64> {
        self.try_scan(address, 0, |_, _| true)
    }

    #[inline(always)]
    fn try_read_string(&mut self, address: u64, limit: usize, into: &mut [u8]) -> Option<usize> {
        Reader(slot()).try_read_string(address, limit, into)
    }

    #[inline(always)]
    fn try_scan(&mut self, address: u64, count: usize, accept: impl Fn(usize, u64) -> bool) -> Option<u64> {
        Reader(slot()).try_scan(address, count, accept)
    }

    #[inline(always)]
    fn logarithm(word: u64) -> u32 {
        x86::logarithm(word)
    }

    #[inline(always)]
    fn estimate_time(&mut self) -> u64 {
        slot().clock.renew()
    }

    #[inline(always)]
    fn try_estimate_time(&mut self) -> Option<u64> {
        slot().clock.try_estimate()
    }

    #[inline(always)]
    fn builtin(&mut self, which: Builtin) -> u64 {
        match which {
            Builtin::Walltimestamp => clock::read(clock::REALTIME),
            Builtin::Timestamp => slot().clock.exact(),
            Builtin::Vtimestamp => clock::read(clock::THREAD_CPU_TIME),
            Builtin::Pid => slot().pid.load(Relaxed).into(),
            Builtin::Tid => slot().tid.load(Relaxed).into(),
            Builtin::Errno => slot().errno.load(Relaxed).into(),
            Builtin::Cpu => x86::cpu(),
            _ => self.call(CALL_BUILTIN, [which as u64, 0, 0], 0).map_or(0, |(value, _)| value),
        }
    }

    fn name(&mut self, which: Name, into: &mut [u8]) -> usize {
        slot().name(which, into)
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
