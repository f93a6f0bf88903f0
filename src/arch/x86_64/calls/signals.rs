//! What system calls do with signals, as far as a thread's pulse must know.

use super::{ARGUMENTS, NUMBER, Saved};

pub const RT_SIGACTION: u32 = 13;
pub const RT_SIGPROCMASK: u32 = 14;
const RT_SIGPENDING: u32 = 127;
pub const RT_SIGTIMEDWAIT: u32 = 128;
const RT_SIGSUSPEND: u32 = 130;
const FORK: u32 = 57;
const VFORK: u32 = 58;
const EXECVE: u32 = 59;
const PSELECT6: u32 = 270;
const PPOLL: u32 = 271;
const EPOLL_PWAIT: u32 = 281;
const SIGNALFD: u32 = 282;
const SIGNALFD4: u32 = 289;
const EXECVEAT: u32 = 322;
const IO_PGETEVENTS: u32 = 333;
const IO_URING_ENTER: u32 = 426;
const EPOLL_PWAIT2: u32 = 441;

/// How a timer's signal is kept from cutting a call short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cover {
    /// The signal is blocked.
    Block,
    /// The timer is stopped, because the call hands the mask on, waits under another, or would see a pending signal.
    Stop,
    /// The call reads the mask, and nothing can cut it short.
    Hide,
    /// The call only sets the mask.
    Nothing,
}

/// The cover for the call with these registers.
#[inline(always)]
pub fn cover(registers: &Saved) -> Cover {
    let has = |index: usize| registers[ARGUMENTS[index] as usize] != 0;
    match registers[NUMBER] as u32 {
        RT_SIGPROCMASK if has(2) => Cover::Hide,
        RT_SIGPROCMASK => Cover::Nothing,
        super::CLONE | super::CLONE3 | FORK | VFORK | EXECVE | EXECVEAT => Cover::Stop,
        RT_SIGPENDING | RT_SIGTIMEDWAIT | RT_SIGSUSPEND => Cover::Stop,
        PPOLL if has(3) => Cover::Stop,
        EPOLL_PWAIT | EPOLL_PWAIT2 | IO_URING_ENTER if has(4) => Cover::Stop,
        PSELECT6 | IO_PGETEVENTS if has(5) => Cover::Stop,
        _ => Cover::Block,
    }
}

/// What `mask` would be without a pulse whose signal has this `bit`. A program that has no use for a signal treats it as
/// it does the next.
#[inline(always)]
pub fn without_pulse(mask: u64, bit: u64) -> u64 {
    mask & !bit | mask >> 1 & bit
}

/// Whether a set has that signal for its own sake.
#[inline(always)]
pub fn singles_out(set: u64, bit: u64) -> bool {
    set & !without_pulse(set, bit) != 0
}

/// Whether the call with these registers makes some use of that signal. `load` reads a word of the program's memory.
#[inline(always)]
pub fn uses_signal(registers: &Saved, bit: u64, load: impl FnOnce(u64) -> Option<u64>) -> bool {
    const SIG_IGN: u64 = 1;
    const SIG_UNBLOCK: u32 = 1;
    let (first, second) = (registers[ARGUMENTS[0] as usize] as u32, registers[ARGUMENTS[1] as usize]);
    match registers[NUMBER] as u32 {
        _ if second == 0 => false,
        RT_SIGACTION => first == bit.trailing_zeros() + 1 && load(second).is_some_and(|handler| handler != SIG_IGN),
        RT_SIGPROCMASK => first != SIG_UNBLOCK && load(second).is_some_and(|set| singles_out(set, bit)),
        SIGNALFD | SIGNALFD4 => load(second).is_some_and(|set| set & bit != 0),
        _ => false,
    }
}

/// The `struct itimerspec` of a timer that expires after `first` nanoseconds, and then once in each `period`.
#[inline(always)]
pub fn timer_setting(first: u64, period: u64) -> [u64; 4] {
    const SECOND: u64 = 1_000_000_000;
    [period / SECOND, period % SECOND, first / SECOND, first % SECOND]
}
