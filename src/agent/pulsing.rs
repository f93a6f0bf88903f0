//! What the hooks around a system call do for a thread that has a [`Pulse`].

use core::sync::atomic::Ordering::Relaxed;

use super::clock;
use super::layout::{CALL_SAMPLE, CALL_SIGNAL, Slot};
use super::pulse::{Occasion, Place, Pulse, Reading};
use super::span::header;
use crate::arch::abi::PC;
use crate::arch::calls::signals::{Cover, cover, timer_setting, uses_signal, without_pulse};
use crate::arch::resident::{
    Frame, SYS_RT_SIGPROCMASK, SYS_RT_SIGTIMEDWAIT, SYS_TIMER_SETTIME, swap_spare_flag, syscall,
};
use crate::vm::Host;

const SIG_BLOCK: u64 = 0;
const SIG_UNBLOCK: u64 = 1;
/// The hooks themselves take at least so many nanoseconds between their readings of the time.
const HOOK_TIME: u64 = 50;

#[inline(always)]
fn time(slot: &Slot) -> u64 {
    slot.clock.try_estimate().unwrap_or_else(|| slot.clock.renew())
}

fn reading(now: u64) -> Reading {
    Reading { now, used: clock::used() }
}

/// Blocks or unblocks a `set` of signals, and gives the mask as it was.
fn change_mask(how: u64, set: u64) -> u64 {
    let mut before = 0u64;
    // SAFETY: it reads one word and writes another.
    unsafe { syscall(SYS_RT_SIGPROCMASK, [how, &raw const set as u64, &raw mut before as u64, 8]) };
    before
}

/// Gives the thread the mask that it would have had without a pulse, whose signal has this `bit`.
fn restore_mask(bit: u64) {
    let mask = change_mask(SIG_BLOCK, 0);
    if without_pulse(mask, bit) != mask {
        change_mask(if mask & bit == 0 { SIG_BLOCK } else { SIG_UNBLOCK }, bit);
    }
}

/// Runs at a hook once the helper has been killed. The thread may have no slot, so its flag tells whether it had a pulse.
pub extern "C" fn abandon() {
    if swap_spare_flag(false) {
        restore_mask(header().pulse_signal.load(Relaxed));
    }
}

/// Blocks the timer's signal, starting at the time `start`. Gives the time after that.
fn block_signal(slot: &Slot, start: u64) -> u64 {
    swap_spare_flag(true);
    change_mask(SIG_BLOCK, slot.pulse.signal.load(Relaxed));
    let end = time(slot);
    slot.pulse.note_cover(end.wrapping_sub(start));
    end
}

/// Has the signal unblocked as the firing ends.
fn unblock_signal(slot: &Slot) {
    slot.deferred.fetch_or(slot.pulse.signal.load(Relaxed), Relaxed);
    swap_spare_flag(true);
}

/// As [`Pulse::pass_in_calls`].
#[cold]
fn pass_in_calls(slot: &Slot, now: u64) -> u64 {
    let passed = slot.pulse.pass_in_calls(reading(now));
    slot.pulse.in_calls.skip_reading(time(slot).wrapping_sub(now));
    passed
}

/// A `delay` of 0 stops the timer.
fn set_timer(pulse: &Pulse, delay: u64) {
    let setting = timer_setting(delay, 0);
    // SAFETY: it reads a `struct itimerspec`.
    unsafe { syscall(SYS_TIMER_SETTIME, [pulse.timer.load(Relaxed) as u64, 0, setting.as_ptr() as u64, 0]) };
}

/// Stops the timer, takes its signal away if that is pending, and sets it anew if there is a `delay`.
///
/// Replacing a timer would take longer than setting one, and so would bring the sample forward by more.
fn reset_timer(slot: &Slot, delay: Option<u64>, start: u64) {
    let pulse = &slot.pulse;
    if pulse.is_timer_set() {
        set_timer(pulse, 0);
        let (set, at_once) = (pulse.signal.load(Relaxed), [0u64; 2]);
        // SAFETY: it reads the set and the timeout.
        unsafe { syscall(SYS_RT_SIGTIMEDWAIT, [&raw const set as u64, 0, at_once.as_ptr() as u64, 8]) };
    }
    delay.into_iter().for_each(|delay| set_timer(pulse, delay));
    let end = time(slot);
    pulse.in_own_code.skip_setting(end.wrapping_sub(start));
    pulse.note_timer(end, delay);
}

/// Readies the thread for a call that must not see the pulse in its mask. Gives the time after that.
#[cold]
fn uncover(slot: &Slot, cover: Cover, now: u64) -> u64 {
    let pulse = &slot.pulse;
    if cover == Cover::Stop && pulse.is_timer_set() {
        reset_timer(slot, None, now);
    }
    restore_mask(pulse.signal.load(Relaxed));
    time(slot)
}

#[inline(never)]
pub fn before(frame: &mut Frame, slot: &Slot) {
    let (pulse, registers) = (&slot.pulse, frame.registers);
    if uses_signal(&registers, pulse.signal.load(Relaxed), |address| frame.load(address, 8).ok()) {
        frame.call(CALL_SIGNAL, [0; 3], 0);
    }
    let mut now = time(slot);
    if !pulse.is_timer_set() && pulse.in_own_code.may_be_due(now) {
        pulse.pass_in_own_code(reading(now), Occasion::Miss);
        now = time(slot);
    }
    let place;
    (place, now) = match cover(&registers) {
        Cover::Block if pulse.is_timer_set() => (Place::CoveredCall, block_signal(slot, now)),
        Cover::Block | Cover::Nothing => (Place::OpenCall, now),
        cover => (Place::BareCall, uncover(slot, cover, now)),
    };
    pulse.move_to(place);
    pulse.note_call(now);
    if pulse.in_calls.may_be_due(now) {
        pass_in_calls(slot, now);
    }
}

/// Brings the timer into line with the CPU clock.
fn check_timer(slot: &Slot, now: u64) {
    let (pulse, at) = (&slot.pulse, reading(now));
    pulse.skip_sleep(at);
    if !(pulse.is_timer_set() && pulse.is_timer_right(at)) {
        pulse.pass_in_own_code(at, Occasion::Return);
        reset_timer(slot, pulse.delay(at), now);
    }
}

#[inline(never)]
pub fn after(frame: &mut Frame, slot: &Slot) {
    let (pulse, mut now) = (&slot.pulse, time(slot));
    // If a handler has made calls meanwhile, its return has brought back the mask that this call had.
    let may_be_covered = matches!(pulse.place(), Place::CoveredCall | Place::OwnCode);
    pulse.move_to(Place::OwnCode);
    if pulse.in_calls.may_be_due(now.wrapping_sub(HOOK_TIME)) {
        if let count @ 1.. = pass_in_calls(slot, now) {
            frame.call(CALL_SAMPLE, [count, 0, 0], PC as u8 + 1);
        }
        now = time(slot);
    }
    if pulse.needs_check(now) {
        check_timer(slot, now);
    }
    if may_be_covered || pulse.is_timer_set() {
        unblock_signal(slot);
    }
}
