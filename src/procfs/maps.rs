//! The lines of `/proc/PID/maps`.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use bstr::ByteSlice;

use crate::address::Address;

/// A file's device and inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Inode {
    pub device: u64,
    pub number: u64,
}

/// One mapping of a process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<Address>,
    pub writable: bool,
    pub executable: bool,
    pub shared: bool,
    pub offset: u64,
    /// As the kernel reports it here, which on overlayfs and btrfs is not what `stat` says. Zero without a file.
    pub inode: Inode,
    /// The file, or a name such as `[heap]`, or nothing.
    pub path: PathBuf,
    pub deleted: bool,
}

/// The mappings of a process, in the order of their addresses.
pub fn mappings(pid: i32) -> io::Result<Vec<Mapping>> {
    Ok(read(pid)?.lines().filter_map(parse).collect())
}

/// The inode that this process's own maps give for the mapping at `address`.
pub fn own_inode(address: Address) -> Option<Inode> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    maps.lines().filter_map(parse).find(|mapping| mapping.range.contains(&address)).map(|mapping| mapping.inode)
}

fn read(pid: i32) -> io::Result<Vec<u8>> {
    let mut text = Vec::with_capacity(32 << 10);
    std::fs::File::open(format!("/proc/{pid}/maps"))?.read_to_end(&mut text)?;
    Ok(text)
}

fn parse(line: &[u8]) -> Option<Mapping> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || std::str::from_utf8(fields.next()?).ok();
    let hex = |text: &str| u64::from_str_radix(text, 16).ok();
    let (start, end) = field()?.split_once('-')?;
    let permissions = field()?.as_bytes();
    let offset = hex(field()?)?;
    let (major, minor) = field()?.split_once(':')?;
    let number = field()?.parse().ok()?;
    let path = fields.next().unwrap_or_default().trim_ascii_start();
    let kept = path.strip_suffix(b" (deleted)");
    // Setting up a search for each line would take longer than the kernel takes to write it.
    let name = kept.unwrap_or(path);
    Some(Mapping {
        range: Address(hex(start)?)..Address(hex(end)?),
        writable: permissions.get(1) == Some(&b'w'),
        executable: permissions.get(2) == Some(&b'x'),
        shared: permissions.get(3) == Some(&b's'),
        offset,
        inode: Inode { device: libc::makedev(hex(major)? as u32, hex(minor)? as u32), number },
        path: if name.contains(&b'\\') {
            OsStr::from_bytes(&name.replace("\\012", "\n")).into()
        } else {
            OsStr::from_bytes(name).into()
        },
        deleted: kept.is_some(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_its_spaces_and_loses_the_deleted_mark() {
        let mapping = parse(b"7f00-8f00 r-xp 00002000 fe:01 42      /opt/my app/a\\012b.so (deleted)").unwrap();
        assert_eq!(mapping.path, PathBuf::from("/opt/my app/a\nb.so"));
        assert_eq!((mapping.offset, mapping.inode.number), (0x2000, 42));
        assert!(mapping.deleted && mapping.executable && !mapping.shared);
        assert_eq!(parse(b"7f00-8f00 rw-s 00000000 00:00 0 ").unwrap().path, PathBuf::new());
    }
}
