//! Whether this kernel can trace at all.
//!
//! Kernels that imitate Linux accept `PTRACE_SEIZE` and then stop no thread, or report a stop as an exit. That cannot be
//! undone in a target, so it is first tried on a throwaway child.

use std::sync::LazyLock;

use nix::errno::Errno;
use nix::sys::ptrace::{Options, interrupt, seize};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::memory::Memory;
use super::ptrace::{self, Cause, Report};

/// A major and a minor version.
type Version = (u32, u32);

const OLDEST: Version = (4, 18);

/// It is not taken from `uname`, which a personality can make lie.
static VERSION: LazyLock<Option<Version>> = LazyLock::new(|| {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").ok()?;
    let mut numbers = release.split(|character: char| !character.is_ascii_digit()).map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
});

pub fn is_older_than(version: Version) -> bool {
    VERSION.is_some_and(|own| own < version)
}

/// Whether ptrace is permitted on the child, and yet cannot bring it to a trap.
fn fails_to_stop(child: Pid) -> bool {
    let has_trapped = |report| matches!(report, Report::Stopped(_, Cause::Trap { .. }));
    match seize(child, Options::empty()) {
        Ok(()) => interrupt(child).is_err() || !ptrace::await_thread(child.as_raw()).is_some_and(has_trapped),
        // A want of permission is explained for each target.
        Err(error) => matches!(error, Errno::EINVAL | Errno::EIO),
    }
}

extern "C" fn idle(_: *mut libc::c_void) -> libc::c_int {
    // SAFETY: the call only reads the time. Unlike the C library's sleep, it leaves the state of the parent's thread alone.
    unsafe { libc::syscall(libc::SYS_nanosleep, &libc::timespec { tv_sec: 10, tv_nsec: 0 }, 0usize) as libc::c_int }
}

fn has_broken_ptrace() -> bool {
    const STACK_BYTES: usize = 32 << 10;
    let mut stack = Vec::<u8>::with_capacity(STACK_BYTES);
    // It shares this process's memory, which a fork would have to copy page by page, as it is written.
    // SAFETY: the child uses no memory but its stack, which outlives it, and the helper has blocked every signal.
    let child = unsafe {
        let top = stack.as_mut_ptr().add(STACK_BYTES).cast();
        libc::clone(idle, top, libc::CLONE_VM | libc::SIGCHLD, std::ptr::null_mut())
    };
    let Ok(child) = Errno::result(child).map(Pid::from_raw) else { return false };
    let fails = fails_to_stop(child);
    let _ = kill(child, Signal::SIGKILL);
    while let Ok(WaitStatus::Stopped(..) | WaitStatus::PtraceEvent(..)) | Err(Errno::EINTR) = waitpid(child, None) {}
    fails
}

/// Why no process can be traced on this kernel, with the remedy.
pub fn objection() -> Option<&'static str> {
    static OBJECTION: LazyLock<Option<String>> = LazyLock::new(|| {
        let own_word = 1u64;
        if has_broken_ptrace() {
            let why = "this kernel's ptrace cannot stop a thread as Linux's does (PTRACE_SEIZE, PTRACE_INTERRUPT), as \
                under gVisor or WSL 1; run the program on a real Linux kernel, as with runc or WSL 2";
            Some(why.into())
        } else if let Some((major, minor)) = VERSION.filter(|&version| version < OLDEST) {
            Some(format!("this is Linux {major}.{minor}, and rdtrace needs {}.{} or later", OLDEST.0, OLDEST.1))
        } else if Memory(std::process::id() as i32).word((&raw const own_word).expose_provenance() as u64).is_none() {
            let why = "process_vm_readv does not work here; allow it in the seccomp profile, or use a kernel that is \
                built with CONFIG_CROSS_MEMORY_ATTACH";
            Some(why.into())
        } else {
            None
        }
    });
    OBJECTION.as_deref()
}
