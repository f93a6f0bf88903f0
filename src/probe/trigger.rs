//! The events at which probes fire that have no place in any code.

use std::time::Duration;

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
    Exit,
    LwpStart,
    LwpExit,
    SignalSend,
}

impl Trigger {
    /// The probe id that DTrace always gives this probe.
    pub fn fixed_id(self) -> Option<u32> {
        [Self::Begin, Self::End, Self::Error].iter().zip(1..).find_map(|(kind, id)| (*kind == self).then_some(id))
    }

    /// Whether it comes in a traced thread, rather than in the helper alone.
    pub fn needs_target(self) -> bool {
        matches!(self, Self::Profile(_) | Self::Syscall { .. } | Self::Proc(_))
    }
}
