//! What a descriptor leads to. Only `/proc` is asked and never the file, so a mount that hangs cannot hold the helper up.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStringExt;

use bstr::ByteSlice;
use hashbrown::HashMap;

use super::{number, sockets};
use crate::agent::facts::{Table, key};
use crate::procfs::{self, Fields};
use crate::vm::Fact;

/// DTrace's text for a descriptor that is not open.
const NONE: &[u8] = b"<none>";
/// How many descriptors of a process are looked at again at each review.
const REVIEWED_AT_ONCE: usize = 16;
/// The kernel's own file systems, which are mounted nowhere, by the start of a name on each.
const UNMOUNTED: [(&str, &str); 4] =
    [("socket:", "sockfs"), ("pipe:", "pipefs"), ("anon_inode:", "anon_inodefs"), ("/memfd:", "tmpfs")];

pub type Facts = Vec<(Fact, Vec<u8>)>;

#[derive(Default)]
pub struct Descriptors {
    /// The type of each mount's file system and its place, by its id.
    mounts: HashMap<u64, [Vec<u8>; 2]>,
    /// What has been put in the table, with its stamp.
    kept: BTreeMap<u32, (u64, Facts)>,
    /// Where the next review begins.
    next: u32,
}

fn needs_details(fact: Fact) -> bool {
    matches!(fact, Fact::FileSystem | Fact::Mount | Fact::Flags | Fact::Offset)
}

fn file(path: &[u8]) -> Facts {
    let split = path.rsplit_once_str("/").filter(|_| path.starts_with(b"/"));
    let (folder, name) = split.unwrap_or((NONE, path));
    let or_root = |part: &[u8]| if part.is_empty() { b"/".to_vec() } else { part.to_vec() };
    let names = [(Fact::Path, path.to_vec()), (Fact::Peer, path.to_vec())];
    let parts = [(Fact::FileName, or_root(name)), (Fact::Folder, or_root(folder))];
    let lacking = [Fact::Protocol, Fact::LocalAddress, Fact::RemoteAddress].map(|fact| (fact, Vec::new()));
    lacking.into_iter().chain(names).chain(parts).collect()
}

/// Whether the process of a thread has an `io_uring`. One that the kernel polls needs no descriptor, but has a thread.
pub fn has_ring(tid: i32) -> bool {
    procfs::descriptors_of_kind(tid, "io_uring").next().is_some()
        || procfs::threads(tid).into_iter().any(|thread| procfs::name(thread).starts_with("iou-sqp-"))
}

impl Descriptors {
    fn details(&mut self, tid: i32, descriptor: u32, link: &[u8]) -> Option<Facts> {
        let info = Fields::descriptor(tid, descriptor).ok()?;
        let (id, flags) = (info.get("mnt_id")?, u32::from_str_radix(&info.get::<String>("flags")?, 8).ok()?);
        let unmounted = UNMOUNTED.iter().find(|(start, _)| link.starts_with(start.as_bytes()));
        let [system, mount] = self.mounts.entry(id).or_insert_with(|| {
            let own = unmounted.map(|(_, system)| [system.as_bytes().to_vec(), NONE.to_vec()]);
            procfs::mount(tid, id).or(own).unwrap_or_else(|| [b"<unknown>".to_vec(), NONE.to_vec()])
        });
        let texts = [(Fact::FileSystem, system.clone()), (Fact::Mount, mount.clone()), (Fact::Flags, number(flags))];
        Some(texts.into_iter().chain([(Fact::Offset, number(info.get::<i64>("pos")?))]).collect())
    }

    /// The facts of a descriptor that is open, and whether only a call that is hooked can change them.
    fn read(&mut self, (pid, tid): (i32, i32), descriptor: u32, with_details: bool) -> Option<(Facts, bool)> {
        let link = std::fs::read_link(format!("/proc/{tid}/fd/{descriptor}")).ok()?.into_os_string().into_vec();
        let inode = link.strip_prefix(b"socket:[").and_then(|rest| rest.strip_suffix(b"]")?.to_str().ok());
        let (mut facts, is_steady) = match inode {
            Some(inode) => sockets::read((pid, tid), descriptor, inode),
            None => (file(&link), true),
        };
        if with_details {
            facts.extend(self.details(tid, descriptor, &link)?);
        }
        Some((facts, is_steady))
    }

    /// One fact about a descriptor of a thread. The others that come with it are left in `table`.
    pub fn fact(&mut self, thread: (i32, i32), fact: Fact, descriptor: u32, table: Option<&Table>) -> Vec<u8> {
        // The stamp is taken first, so a change during the reading makes the cell stale.
        let stamped = table.and_then(|table| Some((table, table.stamp(descriptor)?)));
        let Some((mut facts, is_steady)) = self.read(thread, descriptor, needs_details(fact)) else {
            return match fact {
                Fact::Flags | Fact::Offset => number(0),
                Fact::Protocol | Fact::LocalAddress | Fact::RemoteAddress => Vec::new(),
                _ => NONE.to_vec(),
            };
        };
        let answer = facts.iter().find(|(known, _)| *known == fact).map(|(_, text)| text.clone());
        if let Some((table, stamp)) = stamped.filter(|_| is_steady) {
            facts.retain(|(known, _)| *known != Fact::Offset);
            table.descriptor(descriptor).fill(key(thread.0 as u32, descriptor), stamp, &[], &facts);
            self.kept.insert(descriptor, (stamp, facts));
        }
        answer.unwrap_or_default()
    }

    /// Empties the cells of the next few descriptors if they are no longer right, as after a rename.
    pub fn review(&mut self, thread: (i32, i32), table: &Table) {
        let turn =
            Vec::from_iter(self.kept.range(self.next..).map(|(&descriptor, _)| descriptor).take(REVIEWED_AT_ONCE));
        self.next = turn.get(REVIEWED_AT_ONCE - 1).map_or(0, |last| last + 1);
        for descriptor in turn {
            let Some((stamp, facts)) = self.kept.remove(&descriptor) else { continue };
            let with_details = facts.iter().any(|(fact, _)| needs_details(*fact));
            let is_current = table.stamp(descriptor) == Some(stamp);
            let now = is_current.then(|| self.read(thread, descriptor, with_details)).flatten();
            if now.is_some_and(|(now, _)| now.starts_with(&facts)) {
                self.kept.insert(descriptor, (stamp, facts));
            } else {
                table.descriptor(descriptor).forget(key(thread.0 as u32, descriptor));
            }
        }
    }
}
