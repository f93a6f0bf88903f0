//! A firing inside the target: finding the hook's sites, and serving the VM while it runs them.

use core::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use core::sync::atomic::fence;

use super::layout::*;
use super::reader::Reader;
use super::span::{self, header};
use super::{clock, mailbox, stacks, steps, syscalls};
use crate::arch::abi::{FIRST_VECTOR, GENERAL_REGISTERS, REGISTERS, THREAD_POINTER};
use crate::arch::resident::{self, Frame, slot};
use crate::vm::threaded::{self, Resident};
use crate::vm::{Builtin, Fault, FaultKind, GlobalState, Host, Name, Need, Request, Site, Start};

/// Runs a hook that has one site, and needs neither a fence nor the tracer.
///
/// # Safety
/// The slot must be the running thread's, and ready. `head` must be that of the hook that is firing.
#[inline(never)]
pub unsafe extern "C" fn fire(frame: &mut Frame, slot: &Slot, head: &HookHead) {
    // SAFETY: the tracer alone writes the heads and the image, between firings.
    let start = unsafe { Start::from_addresses(head.site, head.first) };
    threaded::fire(frame, &slot.state, start);
}

/// Runs any hook.
///
/// # Safety
/// The conditions of [`fire`] apply, and the frame must hold every general register.
pub unsafe extern "C" fn fire_with_care(frame: &mut Frame, slot: &Slot, head: &HookHead) {
    if header().divert.load(Relaxed) & FENCED != 0 {
        // The tracer changes things once it has seen that the thread is not in a firing. So the store that marks the
        // firing must be visible before this thread loads any of them.
        fence(SeqCst);
    }
    if head.traits & BEFORE_SYSCALL != 0 {
        syscalls::before(frame, slot, head);
    } else if head.traits & AFTER_SYSCALL != 0 {
        syscalls::after(frame, slot, head);
    } else if head.traits & STEP != 0 && !steps::is_idle(frame, slot, head) {
        // SAFETY: the caller has promised what `run` needs.
        unsafe { steps::run(frame, slot, head) };
    } else {
        // SAFETY: the caller has promised what `run` needs.
        unsafe { run(frame, slot, frame.hook, head) };
    }
}

/// Runs the sites of the hook with the index `hook`, or hands it to the tracer.
///
/// # Safety
/// `head` is that hook's, the slot is the running thread's, and the frame holds every general register.
#[inline(always)]
pub(super) unsafe fn run(frame: &mut Frame, slot: &Slot, hook: u32, head: &HookHead) {
    if !may_fire(frame, slot, head, || head.list != 0 || head.traits & ONE_SITE != 0) {
        frame.divert(hook, head);
    } else if head.traits & ONE_SITE != 0 {
        // SAFETY: the caller has promised what `fire` needs.
        unsafe { fire(frame, slot, head) };
    } else {
        span::sites(head).for_each(|site| fire_site(frame, slot, site));
    }
}

/// Whether the agent may run a hook by itself. If the hook `has_work`, the tracer is asked to make the slot ready.
#[inline(always)]
pub(super) fn may_fire(frame: &mut Frame, slot: &Slot, head: &HookHead, has_work: impl FnOnce() -> bool) -> bool {
    head.traits & header().divert.load(Relaxed) & !(FENCED | ONE_SITE | WHOLE_FRAME) == 0
        && (slot.readiness.load(Acquire) == READY || has_work() && frame.prepare())
}

/// This is not inlined, so that the handlers of operations are only ever reached by jumps.
#[inline(never)]
pub(super) fn fire_site(frame: &mut Frame, slot: &Slot, site: Site) {
    threaded::fire(frame, &slot.state, site.into());
}

impl Frame {
    #[inline(always)]
    fn head(&self) -> &'static HookHead {
        // SAFETY: only the entry makes a frame, with the index that its trampoline has pushed.
        unsafe { span::head(self.hook) }
    }

    /// Calls the tracer, showing it the first `registers` registers.
    #[inline(never)]
    pub(super) fn call(&mut self, call: u32, arguments: [u64; 3], registers: u8) -> Option<(u64, u64)> {
        let mailbox = &slot().mailbox;
        (0..registers).zip(&mailbox.registers).for_each(|(number, cell)| cell.store(self.register(number), Relaxed));
        mailbox::call(mailbox, call, arguments)
    }

    #[inline(never)]
    fn task(&mut self) -> u64 {
        if slot().task.wants_path() {
            self.call(CALL_BUILTIN, [Builtin::Task as u64, 0, 0], 0);
        }
        slot().task.follow(|address| self.load(address, 8).ok()).unwrap_or(0)
    }

    /// Has the tracer make the slot ready. Returns whether it is ready.
    #[cold]
    #[inline(never)]
    fn prepare(&mut self) -> bool {
        self.call(CALL_PREPARE, [0; 3], 0) == Some((1, 0))
    }

    /// Hands the firing to the tracer, unless there is nothing for it to do.
    #[cold]
    #[inline(never)]
    fn divert(&mut self, hook: u32, head: &HookHead) {
        let HookHead { traits, list, .. } = *head;
        let fires = (list != 0 || traits & ONE_SITE != 0) && header().closed.load(Relaxed) == 0;
        if fires || traits & LOADER != 0 {
            self.hand_over(hook);
        }
    }

    #[cold]
    #[inline(never)]
    pub(super) fn hand_over(&mut self, hook: u32) {
        // Only the thread itself can read these two exactly.
        let [used, cpu] = [Builtin::Vtimestamp, Builtin::Cpu].map(|which| self.builtin(which));
        self.call(CALL_FIRE, [hook.into(), used, cpu], REGISTERS);
    }
}

impl Resident for Frame {
    #[inline(always)]
    fn globals<'a>(&self) -> &'a GlobalState {
        span::globals()
    }
}

impl Host for Frame {
    #[inline(always)]
    fn register(&mut self, number: u8) -> u64 {
        match number {
            0..GENERAL_REGISTERS => self.registers[usize::from(number)],
            GENERAL_REGISTERS => self.head().pc,
            // SAFETY: the helper has found that the kernel allows it.
            THREAD_POINTER if span::constants().has_thread_pointer != 0 => unsafe { resident::thread_pointer() },
            _ => resident::vector_register(number - FIRST_VECTOR),
        }
    }

    #[inline(always)]
    fn given(&mut self, index: u8) -> u64 {
        syscalls::given(self, slot(), index)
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
        resident::logarithm(word)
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
            Builtin::Vtimestamp => clock::used(),
            Builtin::Pid => slot().pid.load(Relaxed).into(),
            Builtin::Tid => slot().tid.load(Relaxed).into(),
            Builtin::Errno => slot().errno.load(Relaxed).into(),
            Builtin::ErrnoOffset if let known @ 1.. = slot().errno_offset.load(Relaxed) => known,
            Builtin::Cpu => resident::cpu(),
            Builtin::Task => self.task(),
            _ => self.call(CALL_BUILTIN, [which as u64, 0, 0], 0).map_or(0, |(value, _)| value),
        }
    }

    fn name(&mut self, which: Name, into: &mut [u8]) -> usize {
        slot().name(which, into)
    }

    #[inline(always)]
    fn fact(&mut self, fact: crate::vm::Fact, descriptor: u32, into: &mut [u8]) -> usize {
        super::recall::fact(self, fact, descriptor, into)
    }

    fn make_room(&mut self, need: Need, bytes: usize) -> bool {
        (need != Need::Records || header().stalled.load(Relaxed) == 0)
            && self.call(CALL_ROOM, [need as u64, bytes as u64, 0], 0).is_some_and(|(made, _)| made != 0)
    }

    fn ask(&mut self, request: Request) -> Result<u64, Fault> {
        if let Some(answer) = stacks::answer(self, request) {
            return Ok(answer);
        }
        let (value, fault) = self.call(CALL_ASK, request.to_words(), FIRST_VECTOR).unwrap_or_default();
        FaultKind::from_number(fault).map_or(Ok(value), |kind| Err(Fault { kind, value }))
    }
}
