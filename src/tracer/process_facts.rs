//! The built-in variables that only `/proc` has.

use std::io;

use crate::os::memory::Memory;
use crate::procfs::{self, Fields, Stat};
use crate::vm::Builtin;

/// The value of `which` in the thread `tid`, or with none in rdtrace itself, whose first process is `front`.
pub fn read(tid: Option<i32>, front: i32, which: Builtin) -> io::Result<u64> {
    let (id, helper) = (tid.unwrap_or(front), std::process::id() as i32);
    // A process that is exiting has no sizes.
    let field = |name, index| Ok::<u64, io::Error>(Fields::status(id)?.nth(name, index).unwrap_or(0));
    // The helper may not be allowed to read the front, but is a fork of it.
    let twin = tid.unwrap_or(helper);
    let stack_start = || Stat::of(twin).map(|stat| Some(stat.stack_start).filter(|&address| address != 0));
    Ok(match which {
        Builtin::Vtimestamp => procfs::cpu_time(twin)?,
        Builtin::Cpu => Stat::of(id)?.cpu as u64,
        Builtin::Ppid => match field("PPid", 0)? {
            // To a script, a command's parent is rdtrace.
            parent if parent == helper as u64 => front as u64,
            parent => parent,
        },
        Builtin::Uid => field("Uid", 0)?,
        Builtin::Gid => field("Gid", 0)?,
        Builtin::Euid => field("Uid", 1)?,
        Builtin::Egid => field("Gid", 1)?,
        Builtin::Pgid => Stat::of(id)?.group as u64,
        Builtin::Sid => Stat::of(id)?.session as u64,
        Builtin::Nlwp => field("Threads", 0)?,
        Builtin::Size => field("VmSize", 0)?,
        Builtin::Rssize => field("VmRSS", 0)?,
        Builtin::Argc => stack_start()?.and_then(|address| Memory(twin).word(address)).unwrap_or(0),
        Builtin::Argv => stack_start()?.map_or(0, |address| address + 8),
        _ => 0,
    })
}
