//! What `/proc` says about processes and threads. Everything here gives nothing for one that has gone.

use std::fs;
use std::io::Read;
use std::str::FromStr;

fn read(id: i32, file: &str) -> String {
    // These files claim to be empty, so `fs::read` would take them in ten small pieces.
    let mut bytes = Vec::with_capacity(4096);
    let read =
        fs::File::open(format!("/proc/{id}/{file}")).and_then(|file| file.take(u64::MAX).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes[..read.unwrap_or(0)]).into_owned()
}

pub fn threads(pid: i32) -> Vec<i32> {
    let entries = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}

/// The processes that one thread has made.
pub fn children(tid: i32) -> Vec<i32> {
    read(tid, &format!("task/{tid}/children")).split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

/// Whether the thread sleeps in a system call that makes a child, as a parent does in `vfork`.
pub fn awaits_child(tid: i32) -> bool {
    let number = read(tid, "syscall").split(' ').next().and_then(|number| number.parse().ok());
    matches!(number, Some(libc::SYS_vfork | libc::SYS_clone | libc::SYS_clone3))
}

/// The name of the program, as D's `execname` gives it.
pub fn name(pid: i32) -> String {
    read(pid, "comm").trim_end_matches('\n').to_owned()
}

/// `process 4121 (java)`, safe to print.
pub fn describe(pid: i32) -> String {
    format!("process {pid} ({})", name(pid).escape_debug())
}

/// The arguments, joined by spaces.
pub fn command_line(pid: i32) -> Vec<u8> {
    let bytes = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    bytes.strip_suffix(&[0]).unwrap_or(&bytes).iter().map(|&byte| if byte == 0 { b' ' } else { byte }).collect()
}

/// An entry of the auxiliary vector.
pub fn auxiliary(tid: i32, key: u64) -> Option<u64> {
    let bytes = fs::read(format!("/proc/{tid}/auxv")).ok()?;
    let words: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes).collect();
    words.as_chunks::<2>().0.iter().find(|pair| pair[0] == key).map(|pair| pair[1])
}

/// The soft limit that `/proc/PID/limits` calls `name`; `None` if there is none.
pub fn limit(tid: i32, name: &str) -> Option<u64> {
    read(tid, "limits").lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// A file of `name: values` lines.
pub struct Fields(String);

impl Fields {
    pub fn status(tid: i32) -> Fields {
        Fields(read(tid, "status"))
    }

    pub fn scheduler(tid: i32) -> Fields {
        Fields(read(tid, "sched"))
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

    pub fn mask(&self, name: &str) -> u64 {
        self.values(name).next().and_then(|value| u64::from_str_radix(value, 16).ok()).unwrap_or(0)
    }
}

/// The fields of `/proc/ID/stat` that the tracer reads.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub state: char,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// Where the kernel left `argc`, with `argv` after it.
    pub stack_start: u64,
    pub heap_start: u64,
    pub cpu: usize,
}

impl Stat {
    pub fn of(tid: i32) -> Option<Stat> {
        let text = read(tid, &format!("task/{tid}/stat"));
        // The name comes second and may hold anything, so fields are counted from its closing parenthesis.
        let fields: Vec<&str> = text.rsplit_once(')')?.1.split_whitespace().collect();
        let field = |number: usize| fields.get(number - 3);
        Some(Stat {
            state: field(3)?.chars().next()?,
            parent: field(4)?.parse().ok()?,
            group: field(5)?.parse().ok()?,
            session: field(6)?.parse().ok()?,
            stack_start: field(28)?.parse().ok()?,
            cpu: field(39)?.parse().ok()?,
            heap_start: field(47)?.parse().ok()?,
        })
    }

    pub fn is_dead(&self) -> bool {
        matches!(self.state, 'Z' | 'X')
    }
}

/// The nanoseconds that a thread has spent on a CPU, as of its last switch or timer tick.
pub fn cpu_time(tid: i32) -> u64 {
    read(tid, "schedstat").split(' ').next().and_then(|time| time.parse().ok()).unwrap_or(0)
}
