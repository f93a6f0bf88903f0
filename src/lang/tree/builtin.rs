//! The variables and functions that the VM provides.

/// A built-in variable. `Execname`, `Psargs` and the four `Probe` names are strings, and the rest integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Builtin {
    Timestamp,
    Walltimestamp,
    Vtimestamp,
    Pid,
    Tid,
    Ppid,
    Uid,
    Gid,
    Cpu,
    Errno,
    Execname,
    Psargs,
    ProbeProvider,
    ProbeModule,
    ProbeFunction,
    ProbeName,
    /// The probe's id.
    Id,
    /// The id of the clause on this probe.
    Epid,
    Ucaller,
    Ustackdepth,
    // The members of `curpsinfo` with these names.
    Euid,
    Egid,
    Pgid,
    Sid,
    Nlwp,
    Size,
    Rssize,
    Argc,
    Argv,
}

/// A function that runs in the VM. Below, `s` is a `String`, `p` (an address) and `n` are `U64`, `i` is
/// `I64`, and brackets mark what may be left out. An integer result is wrapped to the call's repr.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subroutine {
    /// `(n) -> p`, zeroed.
    Alloca,
    /// `(s) -> s`
    Basename,
    /// `(p from, p to, n)`
    Bcopy,
    /// `(s) -> s`
    Cleanpath,
    /// `(p, n) -> p`
    Copyin,
    /// `(p, [n]) -> s`
    Copyinstr,
    /// `(p from, n, p to)`
    Copyinto,
    /// `(p from, p to, n)`
    Copyout,
    /// `(s, p to, n)`
    Copyoutstr,
    /// `(s) -> s`
    Dirname,
    /// `([i descriptor]) -> s`
    Fact(crate::vm::Fact),
    /// `(s, s, [i]) -> i`
    Index,
    /// `(p) -> s`
    InetNtoa,
    /// `(p) -> s`
    InetNtoa6,
    /// `(i family, p) -> s`
    InetNtop,
    /// `(s, s) -> s` or null
    Json,
    /// `(i hardware type, p) -> s`
    LinkNtop,
    /// `(i, [i base]) -> s`
    Lltostr,
    /// `(i pid) -> i`
    Progenyof,
    /// `() -> i`
    Rand,
    /// `(s, s, [i]) -> i`
    Rindex,
    /// `(p, n length or 0) -> s`
    SocketAddress,
    /// `() -> i`
    Speculation,
    /// `(s, i) -> s` or null
    Strchr,
    /// `(i) -> s`
    Strerror,
    /// `(s, s) -> s`
    Strjoin,
    /// `(s) -> n`
    Strlen,
    /// `(s, i) -> s` or null
    Strrchr,
    /// `(s, s) -> s` or null
    Strstr,
    /// `(s or null, s) -> s` or null
    Strtok,
    /// `(s, [i base]) -> i`
    Strtoll,
    /// `(s, i, [i]) -> s`
    Substr,
    /// `(n) -> n`: `htons`, `ntohl` and the rest. Reverses as many bytes as the call's repr has.
    SwapBytes,
    /// `(s) -> s`
    Tolower,
    /// `(s) -> s`
    Toupper,
}
