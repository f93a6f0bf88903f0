//! Everything that a script may use without declaring it, as tables.

pub mod constants;
pub mod facts;
pub mod functions;
pub mod kernel;

use super::tree::Builtin;
use super::types::Type;

pub const VARIABLES: [(&str, Builtin, Type); 20] = [
    ("cpu", Builtin::Cpu, Type::INT),
    ("epid", Builtin::Epid, Type::UINT),
    ("errno", Builtin::Errno, Type::INT),
    ("execargs", Builtin::Psargs, Type::STRING),
    ("execname", Builtin::Execname, Type::STRING),
    ("gid", Builtin::Gid, Type::UINT),
    ("id", Builtin::Id, Type::UINT),
    ("pid", Builtin::Pid, Type::INT),
    ("ppid", Builtin::Ppid, Type::INT),
    ("probefunc", Builtin::ProbeFunction, Type::STRING),
    ("probemod", Builtin::ProbeModule, Type::STRING),
    ("probename", Builtin::ProbeName, Type::STRING),
    ("probeprov", Builtin::ProbeProvider, Type::STRING),
    ("tid", Builtin::Tid, Type::INT),
    ("timestamp", Builtin::Timestamp, Type::ULONG),
    ("ucaller", Builtin::Ucaller, Type::ULONG),
    ("uid", Builtin::Uid, Type::UINT),
    ("ustackdepth", Builtin::Ustackdepth, Type::UINT),
    ("vtimestamp", Builtin::Vtimestamp, Type::ULONG),
    ("walltimestamp", Builtin::Walltimestamp, Type::LONG),
];

/// The variables from which `process.d` builds `curpsinfo`. The prefix leaves `euid`, `sid` and the rest free for
/// scripts.
const PROCESS: [(&str, Builtin, Type); 9] = [
    ("__pr_euid", Builtin::Euid, Type::UINT),
    ("__pr_egid", Builtin::Egid, Type::UINT),
    ("__pr_pgid", Builtin::Pgid, Type::INT),
    ("__pr_sid", Builtin::Sid, Type::INT),
    ("__pr_nlwp", Builtin::Nlwp, Type::INT),
    ("__pr_size", Builtin::Size, Type::ULONG),
    ("__pr_rssize", Builtin::Rssize, Type::ULONG),
    ("__pr_argc", Builtin::Argc, Type::INT),
    ("__pr_argv", Builtin::Argv, Type::ULONG),
];

pub fn variable(name: &str) -> Option<(Builtin, Type)> {
    VARIABLES.iter().chain(&PROCESS).find(|(known, ..)| *known == name).map(|(_, builtin, ty)| (*builtin, *ty))
}

/// The N of `argN`.
pub fn argument(name: &str) -> Option<u8> {
    let digits = name.strip_prefix("arg")?;
    digits.parse().ok().filter(|index: &u8| *index < super::limits::MAX_ARGUMENTS && index.to_string() == digits)
}

/// Whether a script is barred from declaring a global of this name.
pub fn is_reserved(name: &str) -> bool {
    variable(name).is_some()
        || argument(name).is_some()
        // DTrace has no `strerror`, so its scripts are free to use the name.
        || functions::find(name).is_some() && name != "strerror"
        || ["args", "uregs"].contains(&name)
}

/// A script may give any of these names another meaning.
const TYPEDEFS: [(Type, &[&str]); 10] = [
    (Type::CHAR, &["int8_t", "s8", "__s8"]),
    (Type::UCHAR, &["uint8_t", "uchar_t", "u_char", "u_int8_t", "u8", "__u8", "bool", "_Bool"]),
    (Type::SHORT, &["int16_t", "s16", "__s16"]),
    (
        Type::USHORT,
        &[
            "uint16_t",
            "ushort",
            "ushort_t",
            "u_short",
            "u_int16_t",
            "u16",
            "__u16",
            "__be16",
            "in_port_t",
            "sa_family_t",
        ],
    ),
    (
        Type::INT,
        &[
            "int32_t",
            "s32",
            "__s32",
            "boolean_t",
            "pid_t",
            "id_t",
            "lwpid_t",
            "processorid_t",
            "projid_t",
            "taskid_t",
            "zoneid_t",
            "key_t",
            "clockid_t",
            "wchar_t",
        ],
    ),
    (
        Type::UINT,
        &[
            "uint32_t",
            "uint",
            "uint_t",
            "u_int",
            "u_int32_t",
            "u32",
            "__u32",
            "__be32",
            "uid_t",
            "gid_t",
            "mode_t",
            "socklen_t",
            "ipaddr_t",
            "in_addr_t",
            "wint_t",
        ],
    ),
    (
        Type::LONG,
        &[
            "int64_t",
            "s64",
            "__s64",
            "intptr_t",
            "intmax_t",
            "longlong_t",
            "ssize_t",
            "ptrdiff_t",
            "off_t",
            "off64_t",
            "loff_t",
            "offset_t",
            "time_t",
            "suseconds_t",
            "hrtime_t",
            "clock_t",
        ],
    ),
    (
        Type::ULONG,
        &[
            "uint64_t",
            "ulong",
            "ulong_t",
            "u_long",
            "u_int64_t",
            "u64",
            "__u64",
            "__be64",
            "uintptr_t",
            "uintmax_t",
            "u_longlong_t",
            "size_t",
            "dev_t",
            "ino_t",
            "pthread_t",
        ],
    ),
    (Type::STRING, &["string"]),
    (Type::VOID_POINTER, &["__builtin_va_list"]),
];

pub fn typedefs() -> impl Iterator<Item = (&'static str, Type)> {
    TYPEDEFS.iter().flat_map(|(ty, names)| names.iter().map(|name| (*name, *ty)))
}

/// The preludes: declarations written in D, each with the words that call for it. A prelude is read only when a script
/// has
/// one of its words, so other scripts pay nothing at start-up.
pub const PRELUDES: [(&[&str], &str); 4] = [
    (&["fileinfo"], include_str!("files.d")),
    (&["psinfo", "curcpu", "cpuinfo", "zonename"], include_str!("process.d")),
    (&["in_addr", "in6_addr", "timespec", "timeval", "caddr_t"], include_str!("system.d")),
    crate::arch::calls::types::PRELUDE,
];
