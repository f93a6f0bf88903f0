//! What `/proc` says about processes and threads.
//!
//! A read can fail because the thread has gone, which [`is_gone`] tells, or for want of descriptors or permission. So
//! whatever a decision rests on gives its error, and the caller chooses what is safe. Names and lists, which are
//! only shown or searched, are empty when they cannot be read.

pub mod maps;
pub mod memory;
pub mod names;
mod pages;
pub mod sleep;
pub mod sockets;

use std::fs;
use std::io::{self, Read};
use std::path::PathBuf;
use std::str::FromStr;

use hashbrown::HashMap;

pub use maps::{Mapping, mappings};
pub use names::name;
pub use pages::heap_in_use;

fn read_bytes(id: i32, file: &str) -> io::Result<Vec<u8>> {
    // These files claim to be empty, so `fs::read` would take them in ten small pieces.
    let (path, mut bytes) = (format!("/proc/{id}/{file}"), Vec::with_capacity(4096));
    let read = fs::File::open(&path).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    read.map(|_| bytes).inspect_err(|error| log::debug!("cannot read {path}: {error}"))
}

fn read(id: i32, file: &str) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&read_bytes(id, file)?).into_owned())
}

/// Whether a read has failed because its thread no longer exists.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))
}

/// Whether a thread is known to have ended, whether or not it has been reaped.
pub fn has_ended(tid: i32) -> bool {
    Stat::of(tid).map_or_else(|error| is_gone(&error), |stat| stat.is_dead())
}

/// Whether the process of a thread has a handler for `signal`, rather than ignoring it or leaving it the default.
pub fn has_handler(tid: i32, signal: i32) -> io::Result<bool> {
    Ok(Fields::status(tid)?.mask("SigCgt") >> (signal - 1) & 1 != 0)
}

/// Whether a thread's process is closed to this one, as it is to an unprivileged user once it is not dumpable.
pub fn is_closed(tid: i32) -> bool {
    fs::read_link(format!("/proc/{tid}/exe")).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied)
}

/// The process that is known to be tracing a thread.
pub fn tracer(tid: i32) -> Option<i32> {
    Fields::status(tid).ok()?.get("TracerPid").filter(|&tracer| tracer != 0)
}

/// The names in a folder that are numbers.
pub fn numbered(folder: &str) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// Every process but this one, in order.
pub fn processes() -> Vec<i32> {
    let mut pids = numbered("/proc");
    pids.retain(|&pid| pid != std::process::id() as i32);
    pids.sort_unstable();
    pids
}

pub fn threads(pid: i32) -> Vec<i32> {
    numbered(&format!("/proc/{pid}/task"))
}

/// The live descendants of a process, parents first, but for the branches that start at one which is not `wanted`.
pub fn descendants(pid: i32, wanted: impl Fn(i32) -> bool) -> Vec<i32> {
    let mut children = HashMap::<i32, Vec<i32>>::new();
    for (child, stat) in processes().into_iter().filter_map(|child| Some((child, Stat::of(child).ok()?))) {
        // A process outlives its first thread.
        if !stat.is_dead() || threads(child).len() > 1 {
            children.entry(stat.parent).or_default().push(child);
        }
    }
    let (mut family, mut next) = (vec![pid], 0);
    while let Some(parent) = family.get(next) {
        family.extend(children.remove(parent).into_iter().flatten().filter(|&child| wanted(child)));
        next += 1;
    }
    family.split_off(1)
}

/// The id by which a process or a thread knows itself, in its own pid namespace.
pub fn own_id(id: i32) -> Option<i32> {
    Fields::status(id).ok()?.values("NSpid").last()?.parse().ok()
}

/// The thread of a process that knows itself by this id.
pub fn thread_known_as(pid: i32, id: i32) -> Option<i32> {
    let is_nested = own_id(pid)? != pid;
    threads(pid).into_iter().rfind(|&tid| if is_nested { own_id(tid) == Some(id) } else { tid == id })
}

/// Something that is equal for processes in one namespace of this kind.
pub fn namespace(id: i32, kind: &str) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{id}/ns/{kind}")).ok()
}

/// A variable of the environment that a program was started with.
pub fn variable(pid: i32, name: &str) -> Option<String> {
    read(pid, "environ")
        .ok()?
        .split('\0')
        .find_map(|entry| Some(entry.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
}

/// How many arguments a program has, before it has had time to rewrite them.
pub fn argument_count(pid: i32) -> io::Result<u64> {
    Ok(read_bytes(pid, "cmdline")?.iter().filter(|&&byte| byte == 0).count() as u64)
}

/// The ids of a process's timers that send `value` with their signal.
pub fn timers(pid: i32, value: u64) -> Vec<i32> {
    let (list, sent) = (read(pid, "timers").unwrap_or_default(), format!("/{value:016x}\n"));
    list.split("ID: ")
        .filter(|timer| timer.contains(&sent))
        .filter_map(|timer| timer.lines().next()?.parse().ok())
        .collect()
}

/// The processes that one thread has made. A kernel without `CONFIG_PROC_CHILDREN` tells only those of its process.
pub fn children(tid: i32) -> Vec<i32> {
    let Ok(list) = read(tid, &format!("task/{tid}/children")) else {
        let pid = Fields::status(tid).ok().and_then(|status| status.get("Tgid"));
        let is_child = |&child: &i32| Stat::of(child).is_ok_and(|stat| Some(stat.parent) == pid);
        return processes().into_iter().filter(is_child).collect();
    };
    list.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// Whether a descriptor of a thread is a socket.
pub fn is_socket(tid: i32, descriptor: u32) -> bool {
    fs::read_link(format!("/proc/{tid}/fd/{descriptor}"))
        .is_ok_and(|target| target.as_os_str().as_encoded_bytes().starts_with(b"socket:["))
}

/// Those descriptors of a thread that lead to an object of the kernel's of this `kind`, such as `signalfd`.
pub fn descriptors_of_kind(tid: i32, kind: &str) -> impl Iterator<Item = u32> {
    let (folder, name) = (format!("/proc/{tid}/fd"), PathBuf::from(format!("anon_inode:[{kind}]")));
    let all = numbered(&folder).into_iter().map(|descriptor| descriptor as u32);
    all.filter(move |descriptor| fs::read_link(format!("{folder}/{descriptor}")).is_ok_and(|target| target == name))
}

/// The type of the file system of the mount with this id, and where it is mounted.
pub fn mount(tid: i32, id: u64) -> Option<[Vec<u8>; 2]> {
    let table = read(tid, "mountinfo").ok()?;
    let (head, tail) = table.lines().find_map(|line| line.strip_prefix(&format!("{id} "))?.split_once(" - "))?;
    let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
    let plain =
        |text: &str| escapes.iter().fold(text.to_owned(), |text, (from, to)| text.replace(from, to)).into_bytes();
    Some([tail.split(' ').next()?, head.split(' ').nth(3)?].map(plain))
}

/// The system call that a thread sleeps in, or -1 if it sleeps outside any.
pub fn sleeps_in(tid: i32) -> Option<i64> {
    sleep::Sleep::of(tid).map(|sleep| sleep.call.map_or(-1, |(number, _)| number))
}

/// Whether the thread is held on its way to user space, as by `docker pause`.
pub fn is_frozen(tid: i32) -> bool {
    let sleeps = || Stat::of(tid).is_ok_and(|stat| stat.state == 'S');
    sleeps() && sleeps_in(tid) == Some(-1) && sleeps()
}

/// `process 4121 (java)`, safe to print.
pub fn describe(pid: i32) -> String {
    format!("process {pid} ({})", name(pid).escape_debug())
}

/// The arguments, joined by spaces.
pub fn command_line(pid: i32) -> Vec<u8> {
    let bytes = read_bytes(pid, "cmdline").unwrap_or_default();
    bytes.strip_suffix(&[0]).unwrap_or(&bytes).iter().map(|&byte| if byte == 0 { b' ' } else { byte }).collect()
}

/// An entry of the auxiliary vector.
pub fn auxiliary(tid: i32, key: u64) -> Option<u64> {
    let bytes = read_bytes(tid, "auxv").ok()?;
    let words: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
    words.as_chunks::<2>().0.iter().find(|pair| pair[0] == key).map(|pair| pair[1])
}

/// The soft limit that `/proc/PID/limits` calls `name`; `None` if there is none.
pub fn limit(tid: i32, name: &str) -> io::Result<Option<u64>> {
    Ok(read(tid, "limits")?.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()))
}

/// A file of `name: values` lines.
pub struct Fields(String);

impl Fields {
    pub fn status(tid: i32) -> io::Result<Fields> {
        read(tid, "status").map(Fields)
    }

    pub fn descriptor(tid: i32, descriptor: u32) -> io::Result<Fields> {
        read(tid, &format!("fdinfo/{descriptor}")).map(Fields)
    }

    pub fn scheduler(tid: i32) -> io::Result<Fields> {
        read(tid, "sched").map(Fields)
    }

    fn values(&self, name: &str) -> impl Iterator<Item = &str> {
        let found = self.0.lines().filter_map(|line| line.split_once(':')).find(|(key, _)| key.trim_end() == name);
        found.map_or("", |(_, values)| values).split_whitespace()
    }

    pub fn nth<T: FromStr>(&self, name: &str, index: usize) -> Option<T> {
        self.values(name).nth(index)?.parse().ok()
    }

    pub fn get<T: FromStr>(&self, name: &str) -> Option<T> {
        self.nth(name, 0)
    }

    /// A time that the scheduler prints as milliseconds with six decimals.
    pub fn nanoseconds(&self, name: &str) -> Option<u64> {
        self.values(name).next()?.replace('.', "").parse().ok()
    }

    pub fn mask(&self, name: &str) -> u64 {
        self.values(name).next().and_then(|value| u64::from_str_radix(value, 16).ok()).unwrap_or(0)
    }
}

/// The fields of `/proc/ID/stat` that are of use here.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub state: char,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// Its page faults, minor and major.
    pub faults: u64,
    /// Where the kernel left `argc`, with `argv` after it.
    pub stack_start: u64,
    pub heap_start: u64,
    pub cpu: usize,
}

impl Stat {
    pub fn of(tid: i32) -> io::Result<Stat> {
        Stat::parse(&read(tid, &format!("task/{tid}/stat"))?).ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    fn parse(text: &str) -> Option<Stat> {
        // The name comes second and may hold anything, so fields are counted from its closing parenthesis.
        let fields: Vec<&str> = text.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3);
        Some(Stat {
            state: field(3)?.chars().next()?,
            parent: field(4)?.parse().ok()?,
            group: field(5)?.parse().ok()?,
            session: field(6)?.parse().ok()?,
            faults: field(10)?.parse::<u64>().ok()? + field(12)?.parse::<u64>().ok()?,
            stack_start: field(28)?.parse().ok()?,
            cpu: field(39)?.parse().ok()?,
            heap_start: field(47)?.parse().ok()?,
        })
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }

    /// Whether the thread is dead, or in a sleep that no signal ends.
    pub fn cannot_run(&self) -> bool {
        self.state == 'D' || self.is_dead()
    }
}

/// The nanoseconds that a thread has spent on a CPU, as of its last switch or timer tick.
pub fn cpu_time(tid: i32) -> io::Result<u64> {
    let from_statistics = |tid| Ok(sleep::Usage::counted(tid)?.map(|usage| usage.cpu));
    let from_scheduler = |tid| Ok(Fields::scheduler(tid)?.nanoseconds("se.sum_exec_runtime"));
    for source in [from_statistics, from_scheduler] as [fn(i32) -> io::Result<Option<u64>>; 2] {
        match source(tid) {
            Ok(Some(time)) => return Ok(time),
            Err(error) if !is_gone(&error) || has_ended(tid) => return Err(error),
            // A thread that has never run has zeroes too, but the caller has run.
            Ok(None) if source(nix::unistd::gettid().as_raw()).is_ok_and(|time| time.is_some()) => return Ok(0),
            _ => {}
        }
    }
    Err(io::Error::other(
        "this kernel shows no thread's CPU time, in schedstat or in sched; use the jump engine and a probe in the \
         program's code, or a kernel that is built with CONFIG_SCHEDSTATS",
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_that_has_gone_gives_an_error_and_not_zeroes() {
        let (own, none) = (std::process::id() as i32, i32::MAX);
        assert_eq!(Fields::status(own).unwrap().get("Uid"), Some(nix::unistd::getuid().as_raw()));
        assert!(!has_handler(own, libc::SIGKILL).unwrap() && !has_ended(own));
        assert!(is_gone(&has_handler(none, libc::SIGINT).unwrap_err()) && has_ended(none));
        assert!(is_gone(&cpu_time(none).unwrap_err()) && is_gone(&limit(none, "Max stack size").unwrap_err()));
    }
}
