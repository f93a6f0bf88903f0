//! What a user must be told besides the results, in DTrace's words where it has any.

use std::fmt;

use nix::sys::signal::Signal;

use crate::events::{Loss, ProbeInfo};
use crate::vm::{self, FaultKind};

/// Something to tell the user. `Display` gives one line, with the remedy where there is one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Message {
    /// A run-time error, the first time that it happens at its place in the script.
    Error(Fault),
    /// How many times an error has happened again since it was last reported.
    Repeated {
        /// The error, as it first happened.
        fault: Fault,
        /// The times not reported before.
        count: u64,
    },
    /// How much has been left out since the last such message.
    Lost {
        /// What was left out.
        what: Loss,
        /// How many of them.
        count: u64,
    },
    /// A process that was spawned or attached has ended.
    ProcessExited {
        /// The process.
        pid: i32,
        /// As `waitpid` gives it.
        status: i32,
    },
    /// Anything else.
    Notice(String),
}

/// A clause that was abandoned in one firing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// The probe that fired.
    pub probe: ProbeInfo,
    /// The id of the clause.
    pub clause: u32,
    /// Where the clause starts, as `script:line`.
    pub location: String,
    /// The action that failed, counted from 1, or 0 for the predicate.
    pub(crate) statement: u32,
    pub(crate) cause: String,
}

impl Fault {
    /// The action that failed, counted from 1; `None` if the predicate did.
    pub fn action(&self) -> Option<u32> {
        Some(self.statement).filter(|&statement| statement != 0)
    }

    /// What went wrong, such as `invalid address (0x0)`.
    pub fn cause(&self) -> String {
        self.cause.clone()
    }

    pub(crate) fn describe(fault: vm::Fault) -> String {
        let value = fault.value;
        match fault.kind {
            FaultKind::BadAddress => format!("invalid address ({value:#x})"),
            FaultKind::IllegalOperation => "illegal operation".into(),
            FaultKind::DivideByZero => "divide-by-zero".into(),
            FaultKind::NoScratch => "out of scratch space".into(),
            FaultKind::BadStack => "bad stack".into(),
            FaultKind::BadSize => format!("invalid size ({value})"),
            FaultKind::BadIndex => format!("index out of bounds ({})", value as i64),
            FaultKind::NotKept => "the compiler did not keep this value here".into(),
            FaultKind::NotLoaded => {
                "the module of this global is not loaded, or it is thread-local and this is no thread's own probe"
                    .into()
            }
            FaultKind::UnreadableArgument => format!("the probe's note does not say where arg{value} is"),
            FaultKind::NullOnTheWay => "null on the way to a value of `args`".into(),
            FaultKind::NoSuchMember => "`args` has no such argument or field at this firing".into(),
            FaultKind::NotANumber => "a value of `args` is not a number, or has a fraction where an integer is needed; a cast to `long` cuts that".into(),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ProbeInfo { id, provider, module, function, name } = &self.probe;
        let (epid, cause) = (self.clause + 1, self.cause());
        write!(f, "error on enabled probe ID {epid} (ID {id}: {provider}:{module}:{function}:{name}): {cause} in ")?;
        match self.statement {
            0 => f.write_str("predicate")?,
            statement => write!(f, "action #{statement}")?,
        }
        write!(f, " of the clause at {}", self.location)
    }
}

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let plural = |count: &u64| if *count == 1 { "" } else { "s" };
        match self {
            Message::Error(fault) => fault.fmt(f),
            Message::Repeated { fault, count } => write!(f, "{count} more time{}: {fault}", plural(count)),
            Message::Lost { what, count } => {
                let (noun, remedy) = match what {
                    Loss::Records => ("drop", "output was read too slowly; write it to a file, or aggregate"),
                    Loss::DynamicVariables => (
                        "dynamic variable drop",
                        "set variables to 0 when done with them, or raise -x dynvarsize (a thread's self-> arrays hold 16 MiB at most)",
                    ),
                    Loss::Firings => (
                        "missed firing",
                        "a tail call could not be followed, a thread had no room to run clauses in, or the program took the gs register",
                    ),
                    Loss::Aggregations => {
                        ("aggregation drop", "there was no room for a new key; raise -x aggsize, or use fewer keys")
                    }
                    Loss::CutStrings => ("cut string", "raise -x strsize to see more; later cuts are not reported"),
                    Loss::Speculations => ("failed speculation", "no speculative buffer available; raise -x nspec"),
                    Loss::SpeculativeRecords => ("speculative drop", "raise -x specsize"),
                    Loss::Corrupt => ("unreadable record", "the target has written over rdtrace's memory"),
                };
                write!(f, "{count} {noun}{} ({remedy})", plural(count))
            }
            Message::ProcessExited { pid, status: 0 } => write!(f, "pid {pid} has exited with status 0"),
            Message::ProcessExited { pid, status } if libc::WIFSIGNALED(*status) => {
                let number = libc::WTERMSIG(*status);
                let name = Signal::try_from(number).map_or_else(|_| format!("signal {number}"), |it| it.to_string());
                write!(f, "pid {pid} terminated by {name}")
            }
            Message::ProcessExited { pid, status } => {
                write!(f, "pid {pid} exited with status {}", libc::WEXITSTATUS(*status))
            }
            Message::Notice(text) => f.write_str(text),
        }
    }
}
