//! A `perf` event that signals a thread each time it has run its own code for a period.
//!
//! The kernel times it to the microsecond, and it ends with the helper. A period that ends in the kernel gives no
//! signal: an unprivileged user may not ask for one, and it would cut a system call short.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

const PERF_TYPE_SOFTWARE: u64 = 1;
const PERF_COUNT_SW_TASK_CLOCK: u64 = 1;
const EXCLUDE_KERNEL: u64 = 1 << 5;
const PERF_FLAG_FD_CLOEXEC: u64 = 8;
const PERF_EVENT_IOC_DISABLE: libc::Ioctl = 0x2401;
const PERF_EVENT_IOC_PERIOD: libc::Ioctl = 0x4008_2404;
const F_SETSIG: i32 = 10;
const F_SETOWN_EX: i32 = 15;
const F_OWNER_TID: i32 = 0;
/// The `si_code` of a counter's signal, which is `POLL_IN`.
pub const SIGNAL_CODE: i32 = 1;

pub struct Counter(File);

/// Moves a descriptor past the soft limit, so that a thousand counters leave the helper as many files as it had.
fn set_aside(descriptor: OwnedFd) -> io::Result<OwnedFd> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    if (descriptor.as_raw_fd() as u64) < soft / 2 {
        return Ok(descriptor);
    }
    // The limit is put back, since commands inherit it.
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
    let moved = nix::fcntl::fcntl(&descriptor, nix::fcntl::F_DUPFD_CLOEXEC(soft.try_into().unwrap_or(i32::MAX)));
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(moved?) })
}

impl Counter {
    /// Starts to send `signal` to the thread `tid` once in each `period` of nanoseconds.
    pub fn start(tid: i32, period: u64, signal: i32) -> io::Result<Counter> {
        // The first version of `struct perf_event_attr`, which has its size beside its type.
        let event: [u64; 8] =
            [PERF_TYPE_SOFTWARE | 64 << 32, PERF_COUNT_SW_TASK_CLOCK, period, 0, 0, EXCLUDE_KERNEL, 0, 0];
        // SAFETY: `event` has the size that it claims.
        let opened =
            unsafe { libc::syscall(libc::SYS_perf_event_open, event.as_ptr(), tid, -1, -1, PERF_FLAG_FD_CLOEXEC) };
        // SAFETY: the descriptor is new, and nothing else owns it.
        let descriptor = set_aside(unsafe { OwnedFd::from_raw_fd(Errno::result(opened)? as i32) })?;
        let raw = descriptor.as_raw_fd();
        // SAFETY: the one pointer is to the two numbers of a `struct f_owner_ex`.
        unsafe {
            Errno::result(libc::fcntl(raw, F_SETOWN_EX, [F_OWNER_TID, tid].as_ptr()))?;
            Errno::result(libc::fcntl(raw, F_SETSIG, signal))?;
            Errno::result(libc::fcntl(raw, libc::F_SETFL, libc::O_ASYNC))?;
        }
        Ok(Counter(descriptor.into()))
    }

    /// Begins a new period, of this length.
    pub fn set_period(&self, period: u64) {
        // SAFETY: the request reads one word through the pointer.
        unsafe { libc::ioctl(self.0.as_raw_fd(), PERF_EVENT_IOC_PERIOD, &raw const period) };
    }

    /// The nanoseconds that the thread has run since the start, in the kernel too.
    pub fn elapsed(&self) -> Option<u64> {
        let mut bytes = [0; 8];
        (&self.0).read_exact(&mut bytes).ok().map(|()| u64::from_ne_bytes(bytes))
    }
}

impl Drop for Counter {
    fn drop(&mut self) {
        // Closing is not enough, as a command that has yet to do its exec holds a copy of the descriptor.
        // SAFETY: the request takes no pointer.
        unsafe { libc::ioctl(self.0.as_raw_fd(), PERF_EVENT_IOC_DISABLE, 0) };
    }
}
