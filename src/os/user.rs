//! Acting as another user, in one thread only.

use std::io;

use nix::errno::Errno;
use nix::unistd::{getegid, geteuid};

/// Does `work` with these effective ids, on a thread of its own if they are not this one's.
pub fn as_user<T: Send>(user: u32, group: u32, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    if (geteuid().as_raw(), getegid().as_raw()) == (user, group) {
        return Ok(work());
    }
    let acting = || {
        for (call, id) in [(libc::SYS_setresgid, group), (libc::SYS_setresuid, user)] {
            // SAFETY: it takes plain numbers. The C library's wrapper would change every thread.
            Errno::result(unsafe { libc::syscall(call, -1, id, -1) })?;
        }
        Ok(work())
    };
    std::thread::scope(|scope| {
        std::thread::Builder::new()
            .spawn_scoped(scope, acting)?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
