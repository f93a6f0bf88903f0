//! What DTrace offers from inside the kernel, and what to use in its place.

const USER_STACKS: &str = "use `ustack()`, `ustackdepth` or `ucaller` for the program's own stack";
const USER_SYMBOLS: &str = "use `usym()`, `ufunc()` or `umod()` on an address in the program";
const LOCKS: &str = "trace the program's own locks, as with `pid$target:libc:pthread_mutex_lock:entry`";
const PATHS: &str = "use `fds[fd].fi_pathname` for the path of a descriptor";

const NAMES: [(&[&str], &str); 9] = [
    (&["stack", "stackdepth", "caller"], USER_STACKS),
    (&["sym", "func", "mod"], USER_SYMBOLS),
    (&["curthread"], "use `tid`, `pid`, `execname` or `curpsinfo`"),
    (&["ipl", "chip", "lgrp", "pset"], "use `cpu` for where the thread is running"),
    (&["d_path", "getf", "ddi_pathname"], PATHS),
    (&["getmajor", "getminor"], "take a device number apart with shifts and masks"),
    (&["msgsize", "msgdsize", "pcap"], "read buffers with `copyin()` in the `syscall` probes that send and receive"),
    (&["panic", "breakpoint", "chill"], "use `stop()` or `raise()`, with -w, to halt the traced process"),
    (
        &[
            "mutex_owned",
            "mutex_owner",
            "mutex_type_adaptive",
            "mutex_type_spin",
            "rw_read_held",
            "rw_write_held",
            "rw_iswriter",
        ],
        LOCKS,
    ),
];

pub const TYPES: [&str; 11] = [
    "bufinfo_t",
    "cred_t",
    "devinfo_t",
    "file_t",
    "klwp_t",
    "kmutex_t",
    "krwlock_t",
    "kthread_t",
    "mblk_t",
    "proc_t",
    "vnode_t",
];

pub const INSTEAD_OF_TYPES: &str =
    "use `curpsinfo`, or declare the program's own structure and read it with `copyin()`";

/// What to use in place of a variable or function of the kernel. Gives `None` for any other name.
pub fn instead_of(name: &str) -> Option<&'static str> {
    if name.contains('`') {
        return Some("a program's own global is written a.out`name, and needs -p PID or -c COMMAND");
    }
    NAMES.iter().find(|(names, _)| names.contains(&name)).map(|(_, instead)| *instead)
}
