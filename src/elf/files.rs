//! Opens the files that a process has mapped, and keeps them parsed for other processes and later scans.
//!
//! A path proves nothing: the file may have been replaced, or the process may see another file system. A file is
//! accepted only if mapping it gives the device and inode that the process's own mapping has.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hashbrown::HashMap;

use super::{Elf, Error, Module, Modules, moved};
use crate::address::Address;
use crate::os::parallel;
use crate::procfs::maps::{self, Inode, Mapping};

/// Each file holds a descriptor, so beyond this many, those that no module uses are closed.
const KEPT_FILES: usize = 400;
const KEPT_PREVIEWS: usize = 100;

/// The cache of parsed files.
#[derive(Default)]
pub struct Files {
    files: HashMap<Version, Cached>,
    /// Those of commands that have yet to load them.
    previews: HashMap<Version, Arc<Elf>>,
}

/// A file as `stat` knows it, which changes if it is rewritten in place.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Version {
    inode: Inode,
    size: u64,
    modified: (i64, i64),
}

impl Version {
    fn of(metadata: &Metadata) -> Self {
        Self {
            inode: Inode { device: metadata.dev(), number: metadata.ino() },
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }
}

struct Cached {
    mapped_as: Inode,
    elf: Arc<Elf>,
}

impl Files {
    /// The modules that a process has loaded now. A thread's id serves too, as it must once the first has exited.
    pub fn modules(&mut self, pid: i32) -> Result<Modules, Error> {
        self.modules_in(pid, maps::mappings(pid))
    }

    /// The same for many processes, whose maps are read on all cores.
    pub fn modules_of_each(&mut self, pids: &[i32]) -> impl Iterator<Item = (i32, Result<Modules, Error>)> {
        let read = |pids: &[i32]| pids.iter().map(|&pid| (pid, maps::mappings(pid))).collect();
        let maps = pids.chunks(256).flat_map(move |pids| parallel::in_parts(pids, 16, read));
        maps.map(|(pid, mappings)| (pid, self.modules_in(pid, mappings)))
    }

    fn modules_in(&mut self, pid: i32, mappings: io::Result<Vec<Mapping>>) -> Result<Modules, Error> {
        if self.files.len() > KEPT_FILES {
            self.files.retain(|_, cached| Arc::strong_count(&cached.elf) > 1);
        }
        let executable = fs::metadata(format!("/proc/{pid}/exe")).ok().map(|metadata| Version::of(&metadata).inode);
        let all = mappings.map_err(|source| match source.raw_os_error() {
            Some(libc::ENOENT | libc::ESRCH) => Error::NoProcess { pid },
            _ => Error::Maps { pid, source },
        })?;
        let is_code = |mapping: &&Mapping| is_private_file(mapping) && mapping.executable;
        let mappings: Vec<_> = all.iter().filter(is_code).collect();
        let mut modules = Modules::default();
        for same_file in mappings.chunk_by(|a, b| a.inode == b.inode) {
            match self.find(pid, same_file[0]) {
                // What is mapped of a packed file is only the code that unpacks it.
                Ok((_, elf)) if elf.was_packed => {}
                Ok((version, elf)) => {
                    for mapping in same_file {
                        modules.add(&elf, mapping, Some(version.inode) == executable);
                    }
                }
                Err(error @ Error::Is32Bit { .. }) if is_32_bit(pid) => return Err(error),
                // A JIT compiler's code cache.
                Err(Error::NotElf { .. } | Error::Is32Bit { .. }) => {}
                Err(error) => modules.unreadable.push(error),
            }
        }
        for (index, code) in all.iter().enumerate().filter(|(_, mapping)| moved::is_anonymous_code(mapping)) {
            let neighbours = all[index.saturating_sub(1)..].iter().take(3);
            let neighbours =
                neighbours.filter(|it| it.range.end == code.range.start || it.range.start == code.range.end);
            neighbours.filter(|mapping| is_private_file(mapping)).any(|mapping| {
                let Ok((version, elf)) = self.find(pid, mapping) else { return false };
                let at = |bias| Module::new(elf.clone(), mapping.path.clone(), bias, Some(version.inode) == executable);
                let biases = if elf.was_packed { Vec::new() } else { moved::biases_by_offset(&elf, mapping) };
                biases.into_iter().any(|bias| modules.add_moved(pid, at(bias), &code.range))
            });
        }
        // No mapping need be left of a packed file, once it has unpacked itself.
        if !modules.loaded.iter().any(|module| module.is_main)
            && let Some((elf, path)) = self.executable(pid)
        {
            for code in all.iter().filter(|mapping| moved::is_anonymous_code(mapping)) {
                let at = |bias| Module::new(elf.clone(), path.clone(), bias, true);
                moved::biases_by_start(&elf, code)
                    .into_iter()
                    .any(|bias| modules.add_moved(pid, at(bias), &code.range));
            }
        }
        modules.loaded.sort_by_key(|module| module.extent().start);
        modules.look_behind_linker();
        Ok(modules)
    }

    /// The file that the kernel ran for a process, and its path.
    fn executable(&mut self, pid: i32) -> Option<(Arc<Elf>, PathBuf)> {
        let link = PathBuf::from(format!("/proc/{pid}/exe"));
        let (file, path) = (open_regular(&link).ok()?, fs::read_link(&link).ok()?);
        let path = path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or(path.clone(), PathBuf::from);
        let version = Version::of(&file.metadata().ok()?);
        if !self.files.contains_key(&version) {
            let mapped_as = mapped_inode(&file).unwrap_or(version.inode);
            let parse = || Elf::from_file(file, &path, &link.with_file_name("root")).ok().map(Arc::new);
            let elf = self.previews.remove(&version).or_else(parse)?;
            self.files.insert(version, Cached { mapped_as, elf });
        }
        Some((self.files.get(&version)?.elf.clone(), path))
    }

    /// A file that a command is expected to load.
    pub(super) fn preview(&mut self, path: &Path) -> Result<Arc<Elf>, Error> {
        let version = Version::of(&fs::metadata(path).map_err(|source| Error::Read { path: path.into(), source })?);
        if let Some(elf) = self.previews.get(&version) {
            return Ok(elf.clone());
        }
        if self.previews.len() > KEPT_PREVIEWS {
            self.previews.clear();
        }
        let unreadable = |source| Error::Read { path: path.into(), source };
        let file = open_regular(path).map_err(unreadable)?;
        let version = Version::of(&file.metadata().map_err(unreadable)?);
        let elf = Arc::new(Elf::from_file(file, path, Path::new("/"))?);
        self.previews.insert(version, elf.clone());
        Ok(elf)
    }

    /// The open file that has the mapping's inode, if it has not been rewritten. An inode names one file only where
    /// `stat` agrees with the maps about it, which it does not among Btrfs's subvolumes.
    fn already_open(&self, mapping: &Mapping) -> Option<(Version, Arc<Elf>)> {
        let mut files = self.files.iter().filter(|(version, _)| version.inode == mapping.inode);
        let now = |elf: &Elf| Some(Version::of(&elf.contents.file()?.metadata().ok()?));
        let found = files.find(|(version, it)| it.mapped_as == mapping.inode && now(&it.elf) == Some(**version));
        found.map(|(version, cached)| (*version, cached.elf.clone()))
    }

    fn find(&mut self, pid: i32, mapping: &Mapping) -> Result<(Version, Arc<Elf>), Error> {
        if let Some(found) = self.already_open(mapping) {
            return Ok(found);
        }
        let root = PathBuf::from(format!("/proc/{pid}/root"));
        let named = [under(&root, &mapping.path), mapping.path.clone()].into_iter().filter(|_| !mapping.deleted);
        // map_files needs a capability; the others work for the process's owner.
        let (start, end) = (mapping.range.start.0, mapping.range.end.0);
        let links = [format!("/proc/{pid}/map_files/{start:x}-{end:x}"), format!("/proc/{pid}/exe")];
        let descriptors = std::iter::once_with(|| fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten());
        let descriptors = descriptors.flatten().flatten().map(|entry| entry.path());
        let mut refusal = None;
        for path in named.chain(links.map(PathBuf::from)).chain(descriptors) {
            match self.try_path(&path, &root, mapping) {
                Ok(Some(found)) => return Ok(found),
                Ok(None) => {}
                Err(Error::Read { source, .. }) => refusal = Some(source),
                Err(error) => return Err(error),
            }
        }
        // A cached file is still open, so its inode number cannot have gone to another.
        if let Some((version, cached)) = self.files.iter().find(|(_, cached)| cached.mapped_as == mapping.inode) {
            return Ok((*version, cached.elf.clone()));
        }
        let path = mapping.path.clone();
        Err(match refusal {
            Some(source) => Error::Read { path, source },
            None if mapping.deleted => Error::Replaced { pid, path },
            None => Error::Read { path, source: io::Error::other("no path leads to the file that is mapped") },
        })
    }

    /// The file at `path`, if it is the one behind `mapping`.
    fn try_path(&mut self, path: &Path, root: &Path, mapping: &Mapping) -> Result<Option<(Version, Arc<Elf>)>, Error> {
        let Some(metadata) = fs::metadata(path).ok().filter(Metadata::is_file) else { return Ok(None) };
        let version = Version::of(&metadata);
        if let Some(cached) = self.files.get(&version) {
            return Ok((cached.mapped_as == mapping.inode).then(|| (version, cached.elf.clone())));
        }
        // Of the process's descriptors, only a likely one is worth opening.
        if path.parent().is_some_and(|parent| parent == root.with_file_name("fd"))
            && version.inode.number != mapping.inode.number
        {
            return Ok(None);
        }
        let unreadable = |source| Error::Read { path: path.into(), source };
        let file = open_regular(path).map_err(unreadable)?;
        let version = Version::of(&file.metadata().map_err(unreadable)?);
        if version.inode != mapping.inode && mapped_inode(&file) != Some(mapping.inode) {
            return Ok(None);
        }
        let elf = match self.previews.remove(&version) {
            Some(elf) => elf,
            None => Arc::new(Elf::from_file(file, &mapping.path, root)?),
        };
        self.files.insert(version, Cached { mapped_as: mapping.inode, elf: elf.clone() });
        Ok(Some((version, elf)))
    }
}

/// Shared mappings are left alone, as a write to one would reach the file, and with it other processes.
fn is_private_file(mapping: &Mapping) -> bool {
    mapping.inode.number != 0 && !mapping.shared && !moved::is_anonymous_code(mapping)
}

fn is_32_bit(pid: i32) -> bool {
    matches!(Elf::open(Path::new(&format!("/proc/{pid}/exe"))), Err(Error::Is32Bit { .. }))
}

/// What `/proc/PID/maps` says of a mapping of `file`.
fn mapped_inode(file: &File) -> Option<Inode> {
    let mapping = memmap2::MmapOptions::new().len(1).map_raw_read_only(file).ok()?;
    maps::own_inode(Address(mapping.as_ptr() as u64))
}

/// Opens a path that another user controls: opening a FIFO would block, and opening a device can have effects.
pub fn open_regular(path: &Path) -> io::Result<File> {
    let handle = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(path)?;
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    // Without O_NONBLOCK, the owner of a lease on the file could hold up the open.
    OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}

/// The absolute `path` as seen from `root`.
pub(super) fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}
