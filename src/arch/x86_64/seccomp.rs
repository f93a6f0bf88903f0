//! Whether a thread's seccomp filters would let the jump engine's system calls through.
//!
//! A filter may kill the process for one of them, so the answer is no unless it is known to be yes.

use std::sync::OnceLock;

use libc::sock_filter;
use nix::errno::Errno;

use super::abi::General;
use super::calls::{ARGUMENTS, NUMBER, PRCTL, SECCOMP};
use crate::arch::abi::PAGE;
use crate::os::memory::Memory;
use crate::os::ptrace::{Confinement, Stopped};
use crate::os::{fence, fork};
use crate::procfs;

pub const OBJECTION: &str = "its seccomp filter may forbid the jump engine's system calls";

const NO_DESCRIPTOR: u64 = u64::MAX;
const REFUSALS: [i32; 3] = [libc::EPERM, libc::ENOSYS, libc::EACCES];

/// How many of [`CALLS`] are injected. The agent makes the others.
const INJECTED: usize = 10;
/// Every call that is injected or that the agent makes, with the flags that filters look at and null pointers.
const CALLS: [(i64, [u64; 6]); 16] = {
    use libc::*;
    let (code, data) = ((PROT_READ | PROT_EXEC) as u64, (PROT_READ | PROT_WRITE) as u64);
    let private = (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE) as u64;
    [
        (SYS_memfd_create, [0, (MFD_CLOEXEC | MFD_ALLOW_SEALING) as u64, 0, 0, 0, 0]),
        (SYS_mmap, [0, PAGE, code, private, NO_DESCRIPTOR, 0]),
        (SYS_mmap, [0, PAGE, data, private, NO_DESCRIPTOR, 0]),
        (SYS_mmap, [1, PAGE, code, private | MAP_FIXED_NOREPLACE as u64, NO_DESCRIPTOR, 0]),
        (SYS_mmap, [0, PAGE, data, (MAP_SHARED | MAP_FIXED) as u64, NO_DESCRIPTOR, 0]),
        (SYS_mprotect, [0, 0, code, 0, 0, 0]),
        (SYS_munlock, [0; 6]),
        (SYS_munmap, [0; 6]),
        (SYS_madvise, [0, 0, MADV_DONTDUMP as u64, 0, 0, 0]),
        (SYS_close, [NO_DESCRIPTOR, 0, 0, 0, 0, 0]),
        (SYS_mremap, [0, 0, 0, MREMAP_MAYMOVE as u64, 0, 0]),
        (SYS_futex, [0, FUTEX_WAIT as u64, 0, 0, 0, 0]),
        (SYS_futex, [0, FUTEX_WAKE as u64, 0, 0, 0, 0]),
        (SYS_rt_sigprocmask, [u32::MAX as u64, 0, 0, 8, 0, 0]),
        (SYS_rt_sigaction, [SIGSEGV as u64, 0, 0, 8, 0, 0]),
        (SYS_clock_gettime, [CLOCK_MONOTONIC as u64, 0, 0, 0, 0, 0]),
    ]
};

/// `None` if the filters cannot be read.
fn filters_allow(thread: &Stopped, calls: &[(i64, [u64; 6])]) -> Option<bool> {
    for index in 0.. {
        match thread.seccomp_filter(index) {
            Ok(filter) if allows(&filter, calls) => {}
            Ok(_) => return Some(false),
            Err(Errno::ENOENT) if index > 0 => break,
            Err(_) => return None,
        }
    }
    Some(true)
}

fn allows(filter: &[sock_filter], calls: &[(i64, [u64; 6])]) -> bool {
    calls.iter().all(|&(number, arguments)| {
        let action = super::bpf::run(filter, number, arguments).map(|result| result & libc::SECCOMP_RET_ACTION_FULL);
        matches!(action, Some(libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG))
    })
}

/// Whether a thread that is about to make a system call with these registers thereby forbids the agent's calls.
pub fn is_installing_obstacle(registers: &General, memory: Memory) -> bool {
    const SET: u32 = libc::PR_SET_SECCOMP as u32;
    let [first, second, third, ..] = ARGUMENTS.map(|number| registers[usize::from(number)]);
    let program = match [registers[NUMBER], first, second, third].map(|word| word as u32) {
        [PRCTL, SET, libc::SECCOMP_MODE_STRICT, _] | [SECCOMP, libc::SECCOMP_SET_MODE_STRICT, 0, 0] => return true,
        [PRCTL, SET, libc::SECCOMP_MODE_FILTER, _] | [SECCOMP, libc::SECCOMP_SET_MODE_FILTER, ..] => third,
        _ => return false,
    };
    // Libraries ask what the kernel supports by passing no program.
    let [length, address] = memory.words(program, 2)[..] else { return false };
    let instruction = |word: u64| sock_filter {
        code: word as u16,
        jt: (word >> 16) as u8,
        jf: (word >> 24) as u8,
        k: (word >> 32) as u32,
    };
    let filter: Vec<_> = memory.words(address, usize::from(length as u16)).into_iter().map(instruction).collect();
    !allows(&filter, &CALLS[INJECTED..])
}

pub fn allows_agent(thread: &Stopped) -> bool {
    static OWN_FILTERS_ALLOW: OnceLock<bool> = OnceLock::new();
    thread_allows(thread, &CALLS, || *OWN_FILTERS_ALLOW.get_or_init(|| fork::survives(&CALLS, &REFUSALS)))
}

pub fn allows_timers(thread: &Stopped) -> bool {
    use super::cpu_timer::CALLS;
    static OWN_FILTERS_ALLOW: OnceLock<bool> = OnceLock::new();
    thread_allows(thread, &CALLS, || *OWN_FILTERS_ALLOW.get_or_init(|| fork::survives(&CALLS, &REFUSALS)))
}

/// The engine can do without these calls, and does if they fail.
pub fn allows_membarrier(thread: &Stopped) -> bool {
    static OWN_FILTERS_ALLOW: OnceLock<bool> = OnceLock::new();
    const CALLS: [(i64, [u64; 6]); 3] = [
        (libc::SYS_membarrier, [fence::REGISTER, 0, 0, 0, 0, 0]),
        // No thread can have this base, so in a trial the call starts none.
        (libc::SYS_clone, [fence::THREAD_FLAGS, 0, 0, 0, u64::MAX, 0]),
        (libc::SYS_exit, [0; 6]),
    ];
    thread_allows(thread, &CALLS, || *OWN_FILTERS_ALLOW.get_or_init(|| fork::survives(&CALLS, &[])))
}

/// Whether the agent can ask the kernel for its thread's name.
pub fn allows_own_name(thread: &Stopped) -> bool {
    static OWN_FILTERS_ALLOW: OnceLock<bool> = OnceLock::new();
    const CALLS: [(i64, [u64; 6]); 1] = [(libc::SYS_prctl, [super::calls::PR_GET_NAME, 0, 0, 0, 0, 0])];
    thread_allows(thread, &CALLS, || *OWN_FILTERS_ALLOW.get_or_init(|| fork::survives(&CALLS, &[])))
}

/// Whether a thread can be made to read the timeout of one of its sockets.
pub fn allows_getsockopt(thread: &Stopped) -> bool {
    static OWN_FILTERS_ALLOW: OnceLock<bool> = OnceLock::new();
    const CALLS: [(i64, [u64; 6]); 2] = {
        use libc::*;
        [
            (SYS_getsockopt, [NO_DESCRIPTOR, SOL_SOCKET as u64, SO_RCVTIMEO as u64, 0, 0, 0]),
            (SYS_getsockopt, [NO_DESCRIPTOR, SOL_SOCKET as u64, SO_SNDTIMEO as u64, 0, 0, 0]),
        ]
    };
    allows_agent(thread)
        && thread_allows(thread, &CALLS, || *OWN_FILTERS_ALLOW.get_or_init(|| fork::survives(&CALLS, &[])))
}

fn thread_allows(thread: &Stopped, calls: &[(i64, [u64; 6])], own_filters_allow: fn() -> bool) -> bool {
    let Some(Confinement { mode, filters }) = thread.confinement() else { return false };
    match mode {
        libc::SECCOMP_MODE_DISABLED => true,
        libc::SECCOMP_MODE_FILTER => filters_allow(thread, calls).unwrap_or_else(|| {
            // In a container, every process has the runtime's filters and those alone, the helper included. Before
            // Linux 5.9 they cannot be counted, so nothing shows that the program has added none.
            let own_count = Confinement::of(std::process::id() as i32).and_then(|own| own.filters);
            own_count.is_some_and(|count| filters == Some(count)) && same_container(thread.tid()) && own_filters_allow()
        }),
        _ => false,
    }
}

fn same_container(tid: i32) -> bool {
    procfs::namespace(tid, "mnt") == procfs::namespace(std::process::id() as i32, "mnt")
}
