//! Named integers: errors, signals, registers and flags. A script may declare any of these names for itself.

use nix::errno::Errno;
use nix::sys::signal::Signal;

macro_rules! from_libc {
    ($($name:ident)*) => { [$((stringify!($name), libc::$name as i32)),*] };
}

const SYSTEM: &[(&str, i32)] = &from_libc![
    AF_UNSPEC AF_UNIX AF_INET AF_INET6 AF_NETLINK AF_PACKET ARPHRD_ETHER ARPHRD_INFINIBAND
    IPPROTO_IP IPPROTO_ICMP IPPROTO_TCP IPPROTO_UDP IPPROTO_IPV6 IPPROTO_ICMPV6
    O_ACCMODE O_RDONLY O_WRONLY O_RDWR O_APPEND O_CLOEXEC O_CREAT O_DIRECT O_DIRECTORY O_DSYNC O_EXCL O_NOCTTY
    O_NOFOLLOW O_NONBLOCK O_SYNC O_TRUNC
    CLD_EXITED CLD_KILLED CLD_DUMPED CLD_TRAPPED CLD_STOPPED CLD_CONTINUED
    EWOULDBLOCK EDEADLOCK ENOTSUP SIGIOT SIGPOLL
];

const OTHERS: [(&str, i32); 18] = [
    ("NULL", 0),
    ("B_FALSE", 0),
    ("B_TRUE", 1),
    ("PR_MODEL_ILP32", 1),
    ("PR_MODEL_LP64", 2),
    ("SIGCLD", libc::SIGCHLD),
    ("SIGRTMIN", 32),
    ("SIGRTMAX", 64),
    // What `arg4` of the ERROR probe holds.
    ("DTRACEFLT_UNKNOWN", 0),
    ("DTRACEFLT_BADADDR", 1),
    ("DTRACEFLT_BADALIGN", 2),
    ("DTRACEFLT_ILLOP", 3),
    ("DTRACEFLT_DIVZERO", 4),
    ("DTRACEFLT_NOSCRATCH", 5),
    ("DTRACEFLT_KPRIV", 6),
    ("DTRACEFLT_UPRIV", 7),
    ("DTRACEFLT_TUPOFLOW", 8),
    ("DTRACEFLT_BADSTACK", 9),
];

/// The names of a register, its index in `uregs[]` (that of `struct user_regs_struct`) and its DWARF number.
const REGISTERS: [(&[&str], i32, u8); 17] = [
    (&["R_R15"], 0, 15),
    (&["R_R14"], 1, 14),
    (&["R_R13"], 2, 13),
    (&["R_R12"], 3, 12),
    (&["R_RBP", "R_EBP", "R_FP"], 4, 6),
    (&["R_RBX", "R_EBX"], 5, 3),
    (&["R_R11"], 6, 11),
    (&["R_R10"], 7, 10),
    (&["R_R9"], 8, 9),
    (&["R_R8"], 9, 8),
    (&["R_RAX", "R_EAX", "R_R0"], 10, 0),
    (&["R_RCX", "R_ECX"], 11, 2),
    (&["R_RDX", "R_EDX", "R_R1"], 12, 1),
    (&["R_RSI", "R_ESI"], 13, 4),
    (&["R_RDI", "R_EDI"], 14, 5),
    (&["R_RIP", "R_EIP", "R_PC"], 16, 16),
    (&["R_RSP", "R_ESP", "R_SP"], 19, 7),
];

/// The DWARF number of `uregs[index]`.
pub fn register(index: i128) -> Option<u8> {
    REGISTERS.iter().find(|(_, known, _)| i128::from(*known) == index).map(|(.., dwarf)| *dwarf)
}

pub fn all() -> impl Iterator<Item = (String, i32)> {
    let registers = REGISTERS.iter().flat_map(|(names, index, _)| names.iter().map(|name| (*name, *index)));
    let signals = Signal::iterator().map(|signal| (signal.as_str(), signal as i32));
    let named = OTHERS.into_iter().chain(SYSTEM.iter().copied()).chain(registers).chain(signals);
    let errors = (1..=libc::EHWPOISON).map(Errno::from_raw).filter(|errno| *errno != Errno::UnknownErrno);
    named.map(|(name, value)| (name.to_owned(), value)).chain(errors.map(|errno| (format!("{errno:?}"), errno as i32)))
}

pub fn find(name: &str) -> Option<i32> {
    static TABLE: std::sync::LazyLock<std::collections::HashMap<String, i32>> =
        std::sync::LazyLock::new(|| all().collect());
    name.starts_with(|c: char| c.is_ascii_uppercase()).then(|| TABLE.get(name).copied())?
}
