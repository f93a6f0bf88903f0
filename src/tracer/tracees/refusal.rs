//! Why the kernel refuses to let a process be traced, and what the user can do about it.

use std::os::unix::fs::MetadataExt;

use nix::unistd::{Uid, User, getegid, geteuid};

use crate::procfs::{self, Fields, Stat};
use crate::tracer::Error;

const CAP_SYS_PTRACE: u64 = 1 << 19;
const GRANT: &str = "give rdtrace CAP_SYS_PTRACE";

fn user(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid))
        .ok()
        .flatten()
        .map_or_else(|| format!("uid {uid}"), |user| format!("user {}", user.name))
}

fn cause(pid: i32, status: &Fields, own: &Fields) -> String {
    let capable = own.mask("CapEff") & CAP_SYS_PTRACE != 0;
    let privilege = if geteuid().is_root() {
        format!("{GRANT} (for a container: --cap-add=SYS_PTRACE)")
    } else {
        format!("run rdtrace with sudo, or {GRANT}")
    };
    let yama = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let other = |field, own: u32| (0..3).filter_map(|index| status.nth::<u32>(field, index)).find(|&id| id != own);
    let mut threads = procfs::threads(pid).into_iter();

    if let Some(tracer) = threads.find_map(procfs::tracer) {
        format!(
            "{} is already tracing it, and a process has one tracer at a time; end that one first",
            procfs::describe(tracer)
        )
    } else if Stat::of(pid).is_ok_and(|stat| stat.is_dead()) {
        "it has exited, and waits for its parent to collect it; name a running process".into()
    } else if status.get::<u64>("VmSize").is_none() {
        "it is a kernel thread; name a user process".into()
    } else if yama.trim() == "3" {
        "Yama forbids all tracing (kernel.yama.ptrace_scope = 3); only a reboot with a lower setting lifts that".into()
    } else if capable {
        "the kernel refuses even with CAP_SYS_PTRACE; check the security module (AppArmor, SELinux) and seccomp".into()
    } else if let Some(uid) = other("Uid", geteuid().as_raw()) {
        format!("it belongs to {}; run rdtrace as that user, or {privilege}", user(uid))
    } else if let Some(gid) = other("Gid", getegid().as_raw()) {
        format!("it runs in group {gid}; run rdtrace in that group, or {privilege}")
    } else if status.mask("CapPrm") & !own.mask("CapPrm") != 0 {
        format!("it has capabilities that rdtrace lacks; {privilege}")
    } else if std::fs::metadata(format!("/proc/{pid}/mem")).is_ok_and(|file| file.uid() != geteuid().as_raw())
        || std::fs::read_link(format!("/proc/{pid}/exe")).is_err()
    {
        format!("it is not dumpable (it changed its user, or called prctl(PR_SET_DUMPABLE, 0)); {privilege}")
    } else if yama.trim() == "1" {
        format!(
            "Yama lets a process trace only its descendants (kernel.yama.ptrace_scope = 1); start the program with -c, \
             or set `sysctl kernel.yama.ptrace_scope=0`, or {privilege}"
        )
    } else if yama.trim() == "2" {
        format!("Yama lets only administrators trace (kernel.yama.ptrace_scope = 2); {privilege}")
    } else {
        format!("ptrace is not permitted, probably by seccomp or a security module; {privilege}")
    }
}

/// Why a process could not be opened, which gave `error`. That may be rdtrace's own want, and no refusal at all.
pub fn explain_error(pid: i32, error: &std::io::Error) -> Error {
    match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => {
            Error(format!("rdtrace has run out of descriptors at process {pid}; raise `ulimit -Hn`"))
        }
        Some(libc::ENOMEM) => Error(format!("rdtrace has run out of memory at process {pid}; give it more")),
        _ => explain(pid),
    }
}

pub fn explain(pid: i32) -> Error {
    let cause = match Fields::status(pid).and_then(|status| Ok((status, Fields::status(std::process::id() as i32)?))) {
        Ok((status, own)) => cause(pid, &status, &own),
        Err(error) if procfs::is_gone(&error) => {
            return Error(format!("cannot attach to process {pid}: no such process; check the pid with `ps`"));
        }
        Err(error) => format!("its entry in /proc cannot be read: {error}"),
    };
    Error(format!("cannot attach to {}: {cause}", procfs::describe(pid)))
}
