//! Thin, safe wrappers over the Linux interfaces that the tracer needs. Nearly all of its `unsafe` is here.

pub mod counter;
pub mod fence;
pub mod fork;
pub mod kernel;
pub mod memory;
pub mod parallel;
pub mod ptrace;
pub mod socket;
pub mod user;

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::time::{ClockId, clock_gettime};

/// Nanoseconds on `clock`, or 0 if it is the clock of a process that has gone.
pub fn nanoseconds(clock: ClockId) -> u64 {
    clock_gettime(clock).map_or(0, |time| time.tv_sec() as u64 * 1_000_000_000 + time.tv_nsec() as u64)
}

/// The clock of D's `timestamp`.
pub fn now() -> u64 {
    nanoseconds(ClockId::CLOCK_MONOTONIC)
}

pub const MILLISECOND: u64 = 1_000_000;

pub fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// Lets another thread get on, in the `round`th turn of a wait that is expected to be short.
///
/// It does not yield: on a busy machine that gives a whole time slice away, while a sleeper is soon woken.
pub fn pause(round: u64) {
    if round >= 16 {
        std::thread::sleep(std::time::Duration::from_micros(20));
    }
}

/// Whether the program at `path` is given capabilities when it starts.
pub fn has_file_capabilities(path: &str) -> bool {
    let Ok(path) = std::ffi::CString::new(path) else { return false };
    // SAFETY: both strings are terminated, and with no buffer only the size is asked for.
    unsafe { libc::getxattr(path.as_ptr(), c"security.capability".as_ptr(), std::ptr::null_mut(), 0) > 0 }
}

/// A copy of one of a process's descriptors. This needs Linux 5.6, and a container's seccomp filter may forbid it.
pub fn borrow_descriptor(pid: i32, descriptor: u64) -> Option<OwnedFd> {
    // SAFETY: each call takes plain numbers, and gives a new descriptor that nothing else owns.
    let owned = |result: i64| (result >= 0).then(|| unsafe { OwnedFd::from_raw_fd(result as i32) });
    // SAFETY: as above.
    let process = owned(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: as above.
    owned(unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), descriptor, 0) })
}
