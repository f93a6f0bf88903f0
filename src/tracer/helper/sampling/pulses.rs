//! Whether the threads of a process have [pulses](crate::agent::pulse), and with which signal.
//!
//! A pulse blocks and unblocks its signal at will, so it needs one that the program does not use. A program that comes to
//! use it, or to install a seccomp filter, loses its pulses before that call is made, and is then judged anew.

use std::sync::atomic::Ordering::SeqCst;

use crate::arch::calls::signals::{singles_out, without_pulse};
use crate::arch::cpu_timer::{MARK, PULSE_SIGNAL, PULSE_SIGNAL_IN_GO};
use crate::arch::seccomp;
use crate::os::ptrace::{Stopped, signal_bit};
use crate::os::{MILLISECOND, now};
use crate::procfs::{self, Fields};
use crate::tracer::space::Space;
use crate::tracer::thread::Thread;

/// How long a program is given to finish what it has lost its pulses for.
const SUSPENSION: u64 = 100 * MILLISECOND;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Pulses {
    #[default]
    Undecided,
    On(i32),
    /// They are to end in the halt that is under way, and are not to begin again before that time.
    Ending(i32, u64),
    SuspendedUntil(u64),
    Refused,
}

/// Whether every system call in the space passes hooks on both sides.
fn is_bracketed(space: &Space) -> bool {
    space.syscalls.are_bracketed() && space.gives_slots()
}

fn signal_for(space: &Space) -> i32 {
    if space.has_go() { PULSE_SIGNAL_IN_GO } else { PULSE_SIGNAL }
}

/// The signal for the pulses of a parked thread's process, if the program leaves it alone. Only if this `is_first` look
/// at the process can the timers in it be a killed run's.
fn unused_signal(thread: &Stopped, space: &Space, is_first: bool) -> Option<i32> {
    let signal = signal_for(space);
    let (status, mask, bit) = (Fields::status(thread.tid()).ok()?, thread.signal_mask().ok()?, signal_bit(signal));
    let is_read_from =
        |descriptor| Fields::descriptor(thread.tid(), descriptor).is_ok_and(|it| it.mask("sigmask") & bit != 0);
    let is_left_blocked =
        || is_first && status.mask("SigIgn") & bit != 0 && !procfs::timers(space.pid, MARK).is_empty();
    let is_used = status.mask("SigCgt") & bit != 0
        || singles_out(mask, bit) && !is_left_blocked()
        || mask & bit != 0 && procfs::descriptors_of_kind(thread.tid(), "signalfd").any(is_read_from);
    (!is_used && seccomp::allows_timers(thread) && procfs::cpu_time(thread.tid()).is_ok()).then_some(signal)
}

/// Gives a thread the mask that it would have had without a pulse.
pub fn restore_mask(thread: &Stopped, signal: i32) {
    let masks = thread.signal_mask().map(|mask| (mask, without_pulse(mask, signal_bit(signal))));
    if let Some((_, own)) = masks.ok().filter(|(mask, own)| mask != own) {
        let _ = thread.set_signal_mask(own);
    }
}

/// Ends the pulse of a thread in a halted process.
pub fn end(thread: &Thread, signal: i32) {
    thread.shared_slot().inspect(|slot| slot.pulse.end());
    thread.hold.parked().inspect(|parked| restore_mask(&parked.thread, signal));
}

/// The signal of the pulses that a killed run has left in a process, if it has.
pub fn left_behind(pid: i32, space: &Space) -> Option<i32> {
    let is_ignored = |&signal: &i32| Fields::status(pid).is_ok_and(|it| it.mask("SigIgn") & signal_bit(signal) != 0);
    Some(signal_for(space)).filter(is_ignored)
}

impl Pulses {
    /// The signal that is in use.
    pub fn signal(self) -> Option<i32> {
        if let Pulses::On(signal) | Pulses::Ending(signal, _) = self { Some(signal) } else { None }
    }

    /// Has the pulses end, for a while if they `must_rest`. Returns whether there are any, in which case the process
    /// must be halted.
    pub fn stop(&mut self, must_rest: bool) -> bool {
        let until = if must_rest { now() + SUSPENSION } else { 0 };
        self.signal().inspect(|&signal| *self = Pulses::Ending(signal, until)).is_some()
    }

    pub fn may_begin(self, space: &Space) -> bool {
        is_bracketed(space)
            && (self == Pulses::Undecided || matches!(self, Pulses::SuspendedUntil(time) if time <= now()))
    }

    /// Tells the agent which signal it is to put right if the helper is killed.
    fn publish(&mut self, state: Pulses, space: &Space) {
        *self = state;
        log::debug!("the pulses of process {} are {state:?}", space.pid);
        space
            .span
            .iter()
            .for_each(|span| span.header().pulse_signal.store(state.signal().map_or(0, signal_bit), SeqCst));
    }

    /// Gives the signal of pulses that must end now, and takes them to have ended.
    pub fn take_ending(&mut self, space: &Space) -> Option<i32> {
        if !is_bracketed(space) {
            self.stop(false);
        }
        let Pulses::Ending(signal, until) = *self else { return None };
        self.publish(Pulses::SuspendedUntil(until), space);
        Some(signal)
    }

    /// Gives the signal of pulses that can begin now, and takes them to have begun.
    pub fn take_beginning(&mut self, thread: &Stopped, space: &Space) -> Option<i32> {
        self.may_begin(space).then_some(())?;
        self.publish(
            unused_signal(thread, space, *self == Pulses::Undecided).map_or(Pulses::Refused, Pulses::On),
            space,
        );
        self.signal()
    }
}
