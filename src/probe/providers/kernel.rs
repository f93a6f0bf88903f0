//! DTrace's providers that live in the kernel. They have no probes here, only advice on what to use instead.

use super::{Provider, Searched};
use crate::probe::Description;

const KERNEL: [(&[&str], &str); 6] = [
    (&["fbt", "rawfbt", "sdt", "rawtp", "perf"], "use `pid$target` for a program's functions, or `syscall`"),
    (
        &["io", "fsinfo", "vfs", "nfsv3", "nfsv4", "iscsi"],
        "use `syscall::read:entry`, `syscall::write:entry` and the like",
    ),
    (&["ip", "tcp", "udp", "mib", "sctp"], "use `syscall::connect:entry`, `syscall::sendto:entry` and the like"),
    (&["sched", "cpc", "fpuinfo"], "use `profile-99` for time on a CPU, or compare `vtimestamp` with `timestamp`"),
    (&["lockstat"], "use `pid$target:libc:pthread_mutex_lock:entry`, or `syscall::futex:entry`"),
    (&["vminfo", "sysinfo"], "use `syscall::mmap:entry`, `syscall::brk:entry` and the like"),
];

/// For a runtime's provider: how the files that would hold its probes are named, and what puts them there.
fn advice(description: &Description) -> Option<&'static str> {
    KERNEL.iter().find(|(names, _)| names.contains(&description.provider.as_str())).map(|&(_, advice)| advice)
}

pub struct Kernel;

impl Provider for Kernel {
    fn names(&self) -> &'static [&'static str] {
        &[]
    }

    fn is_meant(&self, description: &Description) -> bool {
        advice(description).is_some()
    }

    fn explain(&self, description: &Description, _: &Searched) -> String {
        let (provider, advice) = (&description.provider, advice(description).unwrap_or_default());
        format!("`{provider}` is a kernel provider, and rdtrace traces only user programs; {advice}")
    }
}
