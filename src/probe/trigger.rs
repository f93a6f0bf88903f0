//! The events at which probes fire that have no place in any code.

use std::sync::LazyLock;
use std::time::Duration;

use crate::agent::calls::ROWS;
use crate::arch::code;

/// An event that the tracer sees, and fires probes for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Trigger {
    Begin,
    End,
    Error,
    /// Once in each period.
    Tick(Duration),
    /// Once in each period, in each traced thread that is on a CPU.
    Profile(Duration),
    /// Once in each period, in each traced thread.
    Wall(Duration),
    /// Once in each traced thread, as tracing begins.
    WallOnce,
    /// `number` is [`Trigger::UNNAMED`] for every call that has no name.
    Syscall {
        number: u32,
        entry: bool,
    },
    Proc(Proc),
}

/// The events of the `proc` provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Proc {
    Create,
    Start,
    Exec,
    ExecSuccess,
    ExecFailure,
    Exit,
    LwpCreate,
    LwpStart,
    LwpExit,
    SignalSend,
}

impl Trigger {
    pub const UNNAMED: u32 = ROWS as u32 - 1;

    /// The number under which a system call fires: its own, if it has a name.
    pub fn named_number(number: u32) -> u32 {
        static IS_NAMED: LazyLock<[bool; ROWS]> = LazyLock::new(|| {
            let mut is_named = [false; ROWS];
            code::syscalls().for_each(|(number, _)| is_named[number as usize] = true);
            is_named
        });
        if IS_NAMED.get(number as usize) == Some(&true) { number } else { Self::UNNAMED }
    }

    /// The entry or the return of the system call with this number.
    pub fn syscall(number: i64, entry: bool) -> Trigger {
        Self::Syscall { number: Self::named_number(number as u32), entry }
    }

    /// The probe id that DTrace always gives this probe.
    pub fn fixed_id(self) -> Option<u32> {
        [Self::Begin, Self::End, Self::Error].iter().zip(1..).find_map(|(kind, id)| (*kind == self).then_some(id))
    }

    /// Whether it comes in a traced thread, rather than in the helper alone.
    pub fn needs_target(self) -> bool {
        matches!(self, Self::Profile(_) | Self::Wall(_) | Self::WallOnce | Self::Syscall { .. } | Self::Proc(_))
    }
}
