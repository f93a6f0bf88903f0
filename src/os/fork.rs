//! Child processes that go on running this program's code.

use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sys::signal::{SigHandler, Signal};
use nix::unistd::{ForkResult, fork};

use crate::procfs::{self};

/// Runs `body` in a new process, which exits with what it returns. Gives the child's pid.
pub fn child(body: impl FnOnce() -> i32) -> nix::Result<i32> {
    // SAFETY: the caller may have other threads. The C library keeps its allocator usable across a fork, and the
    // bodies take none of the standard library's locks that a writer could hold for long: they never print.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => Ok(child.as_raw()),
        ForkResult::Child => {
            let status = catch_unwind(AssertUnwindSafe(body)).unwrap_or(101);
            // SAFETY: ends the process without running the parent's exit handlers a second time.
            unsafe { libc::_exit(status) }
        }
    }
}

/// Has the allocator take memory from the kernel in large steps, and keep a little of what is freed. By default it makes a
/// system call for every page that a second thread's heap grows by, and gives back what is about to be wanted again.
pub fn allocate_in_bulk() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_TOP_PAD, 4 << 20), (libc::M_MMAP_THRESHOLD, 4 << 20)] {
        // SAFETY: takes plain numbers.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// Closes those descriptors of a forked child that `is_unwanted` picks.
fn close_inherited(is_unwanted: impl Fn(&RawFd) -> bool) {
    for descriptor in procfs::numbered("/proc/self/fd").into_iter().filter(is_unwanted) {
        // SAFETY: the objects that own these descriptors belong to the parent's code, which never runs here again.
        unsafe { libc::close(descriptor) };
    }
}

/// Closes what an exec would, but for `keep`, so that a forked child holds none of its parent's pipes open.
pub fn close_private_descriptors(keep: RawFd) {
    // SAFETY: the request only reads a flag.
    let is_private = |descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == libc::FD_CLOEXEC;
    close_inherited(|&descriptor| descriptor != keep && is_private(descriptor));
}

/// Closes every descriptor and leaves the working folder, so that nobody has to wait for a child that outlives rdtrace.
pub fn hold_nothing_open() {
    close_inherited(|_| true);
    let _ = std::env::set_current_dir("/");
}

pub fn restore_default_action(signal: Signal) {
    // SAFETY: the default action runs no code of ours.
    let _ = unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) };
}

/// Forgets a blocked signal that has been sent, and leaves its action as it was.
pub fn discard_pending(signal: Signal) {
    // SAFETY: ignoring runs no code of ours, and the handler that is put back was in place a moment ago.
    unsafe {
        if let Ok(handler) = nix::sys::signal::signal(signal, SigHandler::SigIgn) {
            let _ = nix::sys::signal::signal(signal, handler);
        }
    }
}

/// Whether a throwaway child lives through these system calls, under the seccomp filters of this process, with none of
/// the errors in `refusals`.
///
/// The calls must be harmless, as they are when their pointers are null.
pub fn survives(calls: &[(i64, [u64; 6])], refusals: &[i32]) -> bool {
    let pid = child(|| {
        let _ = nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0);
        for &(number, [a, b, c, d, e, f]) in calls {
            // SAFETY: whatever the call does happens to a process that exits at once.
            let result = unsafe { libc::syscall(number, a, b, c, d, e, f) };
            if result == -1 && refusals.contains(&nix::errno::Errno::last_raw()) {
                return 1;
            }
        }
        0
    });
    let status = pid.and_then(|pid| nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(pid), None));
    matches!(status, Ok(nix::sys::wait::WaitStatus::Exited(_, 0)))
}

/// Whether this process has a handler for `signal`, rather than ignoring it or leaving it the default action.
pub fn is_handled(signal: Signal) -> bool {
    // Without `/proc`, the default action is safer for a command than a handler of ours.
    procfs::has_handler(std::process::id() as i32, signal as i32).unwrap_or(true)
}
