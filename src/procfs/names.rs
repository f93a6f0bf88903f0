//! The kernel's name for a thread, and what shows that it may have changed.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use nix::sys::resource::{Resource, getrlimit};

use super::{Fields, read};

fn parse(text: &str) -> &str {
    text.trim_end_matches('\n')
}

/// The name of a program as D's `execname` gives it, or of a thread.
pub fn name(pid: i32) -> String {
    parse(&read(pid, "comm").unwrap_or_default()).to_owned()
}

/// How many calls of `write` and its kin the threads of a process have made. Some kernels do not count them.
pub fn writes(pid: i32) -> Option<u64> {
    Fields(read(pid, "io").ok()?).get("syscw")
}

/// For reading one thread's name again and again. To open the file costs several times as much as to read it, so it is kept
/// open, until a quarter of the descriptors are in use.
pub struct NameFile {
    tid: i32,
    file: Option<File>,
}

impl NameFile {
    pub fn open(tid: i32) -> NameFile {
        let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
        // The kernel gives out the lowest free number.
        let file = File::open(format!("/proc/{tid}/comm")).ok().filter(|file| (file.as_raw_fd() as u64) < limit / 4);
        NameFile { tid, file }
    }

    /// Whether [`name`] would give this text.
    pub fn says(&self, text: &[u8]) -> bool {
        let Some(file) = &self.file else { return name(self.tid).as_bytes() == text };
        let mut bytes = [0; 64];
        file.read_at(&mut bytes, 0).is_ok_and(|end| parse(&String::from_utf8_lossy(&bytes[..end])).as_bytes() == text)
    }
}
