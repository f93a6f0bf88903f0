//! What system calls take: each call's arguments, and the structures that they point to.

/// A catalogue file. Names and types follow the man pages, but describe the kernel's call where the C library's function
/// differs from it. Only text that ends in a NUL is a `char *`.
pub const SIGNATURES: &str = include_str!("syscall.probes");

/// A prelude of D's library, with the words that call for it.
pub const PRELUDE: (&[&str], &str) = (
    &[
        "clone_args",
        "epoll_data",
        "epoll_event",
        "iovec",
        "itimerspec",
        "itimerval",
        "kernel_sigaction",
        "msghdr",
        "open_how",
        "pollfd",
        "sched_param",
        "sembuf",
        "siginfo_t",
        "sockaddr",
        "stack_t",
        // These are also names of calls, or parts of other words.
        "struct flock",
        "struct rlimit",
        "struct rusage",
        "struct stat",
        "struct sysinfo",
        "struct tms",
        "utimbuf",
        "utsname",
    ],
    include_str!("structures.d"),
);
