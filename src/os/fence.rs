//! Memory fences that the helper makes on behalf of the threads it traces.
//!
//! A firing stores its sequence and then loads what the helper may have changed; the helper makes its change and then
//! loads the sequence. Each needs a fence in between, which would be a third of a short firing's cost. In a process that
//! has registered with `membarrier`, the helper makes both.

use std::sync::LazyLock;

/// The command with which a process registers. It returns at once only in a process that has one thread.
pub const REGISTER: u64 = libc::MEMBARRIER_CMD_REGISTER_GLOBAL_EXPEDITED as u64;

/// The flags of a thread that makes that call for a process with others, and ends. Nothing is told of it.
pub const THREAD_FLAGS: u64 = {
    use libc::*;
    (CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM | CLONE_SETTLS | CLONE_UNTRACED)
        as u64
};

fn membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}

pub fn is_available() -> bool {
    static WORKS: LazyLock<bool> = LazyLock::new(|| membarrier(libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED));
    *WORKS
}

/// Has every running thread of every registered process pass a fence.
pub fn all_threads() {
    // The quick way allocates, so it can fail. The slow way waits for every processor.
    let _ = membarrier(libc::MEMBARRIER_CMD_GLOBAL_EXPEDITED) || membarrier(libc::MEMBARRIER_CMD_GLOBAL);
}
