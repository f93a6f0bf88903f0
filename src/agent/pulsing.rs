//! What the hooks around a system call do for a thread that has a [`Pulse`].

use core::sync::atomic::Ordering::Relaxed;

use super::clock;
use super::layout::{CALL_SAMPLE, CALL_SIGNAL, Slot};
use super::pulse::{Pulse, Reading};
use crate::arch::abi::PC;
use crate::arch::calls::signals::{Cover, cover, uses_signal};
use crate::arch::resident::{Frame, SYS_RT_SIGPROCMASK, SYS_RT_SIGTIMEDWAIT, SYS_TIMER_SETTIME, syscall};
use crate::vm::Host;

const SIG_BLOCK: u64 = 0;
/// The hooks themselves take at least so many nanoseconds between their readings of the time.
const HOOK_TIME: u64 = 25;
const SECOND: u64 = 1_000_000_000;

#[inline(always)]
fn time(slot: &Slot) -> u64 {
    slot.clock.try_estimate().unwrap_or_else(|| slot.clock.renew())
}

fn reading(now: u64) -> Reading {
    Reading { now, used: clock::used() }
}

/// Blocks the timer's signal, starting at the time `start`. Gives the time after that.
fn block_signal(slot: &Slot, start: u64) -> u64 {
    let set = slot.pulse.signal.load(Relaxed);
    // SAFETY: it reads one word.
    unsafe { syscall(SYS_RT_SIGPROCMASK, [SIG_BLOCK, &raw const set as u64, 0, 8]) };
    let end = time(slot);
    slot.pulse.note_cover(end.wrapping_sub(start));
    end
}

/// Has the signal unblocked as the firing ends.
fn unblock_signal(slot: &Slot) {
    slot.deferred.fetch_or(slot.pulse.signal.load(Relaxed), Relaxed);
    slot.pulse.is_covered.store(false, Relaxed);
}

/// Passes the instants for time in calls, and gives their number.
#[cold]
fn pass_in_calls(slot: &Slot, now: u64) -> u64 {
    let count = slot.pulse.pass_in_calls(reading(now));
    slot.pulse.in_calls.put_off(time(slot).wrapping_sub(now));
    count
}

/// Takes the timer's signal away if it is pending. Returns whether it was.
fn take_signal(pulse: &Pulse) -> bool {
    let (set, at_once) = (pulse.signal.load(Relaxed), [0u64; 2]);
    // SAFETY: it reads the set and the timeout.
    unsafe { syscall(SYS_RT_SIGTIMEDWAIT, [&raw const set as u64, 0, at_once.as_ptr() as u64, 8]) > 0 }
}

/// A `delay` of 0 stops the timer.
fn set_timer(pulse: &Pulse, delay: u64) {
    let setting = [0, 0, delay / SECOND, delay % SECOND];
    // SAFETY: it reads a `struct itimerspec`.
    unsafe { syscall(SYS_TIMER_SETTIME, [pulse.timer.load(Relaxed) as u64, 0, setting.as_ptr() as u64, 0]) };
}

#[inline(never)]
pub fn before(frame: &mut Frame, slot: &Slot) {
    let (pulse, registers) = (&slot.pulse, frame.registers);
    if uses_signal(&registers, pulse.signal.load(Relaxed), |address| frame.load(address, 8).ok()) {
        frame.call(CALL_SIGNAL, [0; 3], 0);
    }
    pulse.note_call();
    let mut now = time(slot);
    if !pulse.is_timer_set() && pulse.in_own_code.may_be_due(now) {
        pulse.pass_in_own_code(reading(now), true);
        now = time(slot);
    }
    match cover(&registers) {
        Cover::Block if pulse.is_timer_set() => now = block_signal(slot, now),
        Cover::Stop if pulse.is_timer_set() => {
            set_timer(pulse, 0);
            pulse.note_timer(now, None);
            now = time(slot);
        }
        // A handler that has interrupted a call must not see that call's cover in its mask.
        Cover::Nothing if pulse.is_covered.load(Relaxed) => unblock_signal(slot),
        _ => {}
    }
    if pulse.in_calls.may_be_due(now) {
        pass_in_calls(slot, now);
    }
}

/// Brings the timer into line with the CPU clock.
fn check_timer(pulse: &Pulse, now: u64) {
    let is_running = pulse.is_timer_set() && !(pulse.may_have_expired(now) && take_signal(pulse));
    let at = reading(now);
    if !(is_running && pulse.is_timer_right(at)) {
        pulse.pass_in_own_code(at, false);
        let delay = pulse.delay(at);
        if is_running || delay.is_some() {
            set_timer(pulse, delay.unwrap_or(0));
        }
        pulse.note_timer(now, delay);
    }
}

#[inline(never)]
pub fn after(frame: &mut Frame, slot: &Slot) {
    let (pulse, mut now) = (&slot.pulse, time(slot));
    // If a handler has made calls meanwhile, its return has brought back the mask that this call had.
    let may_be_covered = !pulse.note_return() || pulse.is_covered.load(Relaxed);
    if pulse.in_calls.may_be_due(now.wrapping_sub(HOOK_TIME)) {
        if let count @ 1.. = pass_in_calls(slot, now) {
            frame.call(CALL_SAMPLE, [count, 0, 0], PC as u8 + 1);
        }
        now = time(slot);
    }
    if pulse.needs_check(now) {
        check_timer(pulse, now);
    }
    if may_be_covered || pulse.is_timer_set() {
        unblock_signal(slot);
    }
}
