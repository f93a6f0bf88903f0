//! What `/proc` says of a thread without stopping it: how much it has run, and where it sleeps.

use std::io;

use super::{cpu_time, read};

/// The scheduler's counts for one thread. They stay as they are for as long as it sleeps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Its nanoseconds on a CPU.
    pub cpu: u64,
    /// Its nanoseconds of waiting for one.
    pub delay: u64,
    /// How many times it has been given one.
    pub turns: u64,
}

impl Usage {
    /// Some kernels that keep no statistics have the file, with zeroes in it. They give `None`.
    pub fn counted(tid: i32) -> io::Result<Option<Usage>> {
        let text = read(tid, "schedstat")?;
        Ok(match Vec::from_iter(text.split_whitespace().map_while(|number| number.parse().ok()))[..] {
            [cpu, delay, turns] if [cpu, delay, turns] != [0; 3] => Some(Usage { cpu, delay, turns }),
            _ => None,
        })
    }

    /// On such a kernel, it has only the time on a CPU.
    pub fn of(tid: i32) -> io::Result<Usage> {
        let counted = Usage::counted(tid).ok().flatten();
        counted.map_or_else(|| cpu_time(tid).map(|cpu| Usage { cpu, ..Usage::default() }), Ok)
    }
}

/// Where a thread stands that is asleep or stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sleep {
    /// The number of its system call and the arguments, unless it is in none.
    pub call: Option<(i64, [u64; 6])>,
    pub sp: u64,
    pub pc: u64,
}

impl Sleep {
    /// `None` if the thread is running, is ready to run, or has gone.
    pub fn of(tid: i32) -> Option<Sleep> {
        let text = read(tid, "syscall").ok()?;
        let mut words = text.split_whitespace();
        let number = words.next()?.parse().ok()?;
        let rest = Vec::from_iter(words.map_while(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok()));
        let (arguments, &[sp, pc]) = rest.split_last_chunk()?;
        Some(Sleep { call: arguments.try_into().ok().map(|arguments| (number, arguments)), sp, pc })
    }
}
