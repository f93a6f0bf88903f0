//! What the command sets up about its own process.

use std::fs;

/// Asks the kernel to kill this process first when memory runs out. The helper then releases the targets unharmed.
///
/// Call it after the session has forked the helper, so that neither the helper nor its commands inherit the setting.
pub(super) fn volunteer_for_oom_killer() {
    // Raising the score needs no privilege. If `/proc` is read-only, `aggsize` still bounds the memory.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
}

/// Rust's runtime replaces a closed standard output with `/dev/null`, where results would vanish without an error. This
/// runs before the runtime does, and takes the descriptor for a file that cannot be written.
extern "C" fn keep_closed_output_unwritable() {
    // SAFETY: these calls take no pointer but a string literal, and change only a descriptor that is not open.
    unsafe {
        if libc::fcntl(libc::STDOUT_FILENO, libc::F_GETFD) == -1 {
            libc::dup2(libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY), libc::STDOUT_FILENO);
        }
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = keep_closed_output_unwritable;
