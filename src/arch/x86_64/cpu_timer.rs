//! The timers that sample a target's threads, made and deleted by injected system calls, and their signals.

use std::io;

use object::pod::bytes_of_slice;

use super::calls::signals::timer_setting;
use super::inject::Injector;
use crate::os::counter;
use crate::os::memory::Memory;
use crate::os::ptrace::{SignalInfo, signal_bit};

/// The signal of a timer on a CPU clock, and of a counter. glibc, musl and Go keep it for themselves, so a program that
/// blocks or waits for "every signal" leaves this one out, and none can have a handler of its own for it. The handlers of
/// those three do nothing unless they have sent the signal themselves.
pub const SIGNAL: i32 = 33;
/// The signal of a pulse. It is blocked during system calls, for however long they take, so it must be one that nothing
/// uses. Go has a handler for all such but one.
pub const PULSE_SIGNAL: i32 = 59;
pub const PULSE_SIGNAL_IN_GO: i32 = 34;
pub const SIGNALS: [i32; 3] = [SIGNAL, PULSE_SIGNAL, PULSE_SIGNAL_IN_GO];
/// The value that comes with the signal of one of these timers, whichever run has made it.
pub const MARK: u64 = u64::from_be_bytes(*b"rdtrace\0");

/// The calls that are injected here, in a form that is harmless to try.
pub(super) const CALLS: [(i64, [u64; 6]); 8] = [
    (libc::SYS_timer_create, [libc::CLOCK_MONOTONIC as u64, 0, 0, 0, 0, 0]),
    (libc::SYS_timer_create, [thread_clock(0), 0, 0, 0, 0, 0]),
    (libc::SYS_timer_settime, [0; 6]),
    (libc::SYS_timer_delete, [u32::MAX as u64, 0, 0, 0, 0, 0]),
    (libc::SYS_rt_sigaction, [SIGNAL as u64, 0, 0, 8, 0, 0]),
    (libc::SYS_rt_sigtimedwait, [0, 0, 0, 8, 0, 0]),
    // The stub makes these two if the helper is killed.
    (libc::SYS_close, [u64::MAX, 0, 0, 0, 0, 0]),
    (libc::SYS_rt_sigprocmask, [libc::SIG_SETMASK as u64, 0, 0, 8, 0, 0]),
];

/// The kernel's `struct sigaction`, which begins with the handler and ends with a mask.
type Action = [u64; 4];
const DEFAULT: Action = [libc::SIG_DFL as u64, 0, 0, 0];
/// The mask has no effect, and tells this from a program's own choice. So a forked child and a later run can undo it.
const IGNORE: Action = [libc::SIG_IGN as u64, 0, 0, MARK & !0xffff_ffff];

/// Whether a signal is a sample's, from this run or from one that was killed.
pub fn is_sample(info: &SignalInfo) -> bool {
    info.signal == SIGNAL && info.code == counter::SIGNAL_CODE || info.timer.is_some_and(|timer| timer.value == MARK)
}

/// The clock that gains one scheduler tick whenever a tick finds the thread running. On the exact clock, a tick would
/// weigh as much as the time since the last, which favours whatever a thread does first when it wakes.
pub const fn thread_clock(tid: i32) -> u64 {
    const PER_THREAD: i32 = 4;
    (!tid << 3 | PER_THREAD) as u64
}

/// Gives the action of `signal`, and sets a `new` one if there is one.
fn swap_action(injector: &mut Injector, signal: i32, new: Option<Action>) -> io::Result<Action> {
    let at = injector.scratch(bytes_of_slice(&new.unwrap_or_default()))?;
    injector.call(libc::SYS_rt_sigaction, &[signal as u64, new.map_or(0, |_| at), at, 8])?;
    Memory(injector.tid()).words(at, 4).try_into().map_err(|_| io::ErrorKind::UnexpectedEof.into())
}

/// Sees to it that `signal`, which has had its default action, cannot kill the process once the helper has gone.
pub fn ignore(injector: &mut Injector, signal: i32) -> io::Result<()> {
    let before = swap_action(injector, signal, Some(IGNORE))?;
    // Another thread may just have installed a handler.
    if before[0] == DEFAULT[0] { Ok(()) } else { swap_action(injector, signal, Some(before)).map(drop) }
}

/// Takes an ignored `signal` from every thread in which it is pending, and undoes [`ignore`].
pub fn stop_ignoring(injector: &mut Injector, signal: i32) -> io::Result<()> {
    let action @ [handler, .., mask] = swap_action(injector, signal, None)?;
    if handler == IGNORE[0] {
        swap_action(injector, signal, Some(action))?;
    }
    if [handler, mask] == [IGNORE[0], IGNORE[3]] {
        swap_action(injector, signal, Some(DEFAULT))?;
    }
    Ok(())
}

/// Takes one pending [`SIGNAL`] from the thread. Newer kernels drop that of a deleted timer, and then say that there is none.
pub fn discard_signal(injector: &mut Injector) -> io::Result<()> {
    let at = injector.scratch(bytes_of_slice(&[signal_bit(SIGNAL), 0, 0]))?;
    match injector.call(libc::SYS_rt_sigtimedwait, &[at, 0, at + 8, 8]) {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(()),
    }
}

/// Makes a timer on `clock`, not yet running, for the thread that the process knows as `own_tid`.
pub fn create(injector: &mut Injector, own_tid: i32, clock: u64, signal: i32) -> io::Result<i32> {
    let event = [MARK, signal as u64 | (libc::SIGEV_THREAD_ID as u64) << 32, own_tid as u64, 0, 0, 0, 0, 0];
    let at = injector.scratch(bytes_of_slice(&event))?;
    injector.call(libc::SYS_timer_create, &[clock, at, at])?;
    Memory(injector.tid()).bytes(at).map(i32::from_ne_bytes).ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
}

pub fn start(injector: &mut Injector, timer: i32, first: u64, period: u64) -> io::Result<()> {
    let at = injector.scratch(bytes_of_slice(&timer_setting(first, period)))?;
    injector.call(libc::SYS_timer_settime, &[timer as u64, 0, at, 0]).map(drop)
}

pub fn delete(injector: &mut Injector, timer: i32) -> io::Result<()> {
    injector.call(libc::SYS_timer_delete, &[timer as u64]).map(drop)
}
