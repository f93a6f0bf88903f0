//! Why probes could not be read.

use std::io;
use std::path::PathBuf;

use crate::arch::elf::{FAMILY, NAME};

/// A failure to read a process or a file. The message gives the cause and, where there is one, the remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no process {pid}")]
    NoProcess { pid: i32 },
    #[error("cannot read the memory map of process {pid}: {source}; run rdtrace as the user who owns the process")]
    Maps { pid: i32, source: io::Error },
    #[error("cannot read {}: {source}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("{} is not an {NAME} ELF file", path.display())]
    NotElf { path: PathBuf },
    #[error("{} is a 32-bit program, and rdtrace traces only 64-bit {FAMILY} programs", path.display())]
    Is32Bit { path: PathBuf },
    #[error(
        "{} was deleted or replaced after process {pid} loaded it, so its probes cannot be read; restart the \
         process, or trace it with CAP_SYS_ADMIN, which can open the old file",
        path.display()
    )]
    Replaced { pid: i32, path: PathBuf },
    #[error("`{description}` matches more than {limit} probes; name the functions, or say `entry` or `return`")]
    TooManyProbes { description: String, limit: usize },
}
