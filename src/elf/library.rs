//! Libraries of rdtrace's own, which a driver puts into anonymous memory. They are never unmapped, and a later run
//! uses the copy that it finds.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use object::{Object, ObjectSegment};

use super::{Elf, Module};
use crate::address::{Address, FileAddress};
use crate::arch::abi::PAGE;
use crate::os::memory::Memory;
use crate::procfs;

/// What begins the name of each.
const PREFIX: &str = "[rdtrace-";
/// So many bytes at the start of a file hold its build id.
const HEAD: usize = 1024;

/// Whether `path` stands for one of them.
pub fn is_own_library(path: &Path) -> bool {
    path.as_os_str().as_encoded_bytes().starts_with(PREFIX.as_bytes())
}

/// The segments of a file that needs no other, as they lie in memory.
pub struct Flat {
    pub bytes: Vec<u8>,
    /// Each word that holds an address, and the offset that it points at, in order.
    relocations: Vec<(usize, u64)>,
}

impl Flat {
    pub fn of(file: &object::File) -> Option<Flat> {
        let mut bytes = Vec::new();
        for segment in file.segments() {
            bytes.resize(segment.address() as usize, 0);
            bytes.extend(segment.data().ok()?);
        }
        let relocations = file.dynamic_relocations().into_iter().flatten();
        let mut relocations = Vec::from_iter(relocations.map(|(at, it)| (at as usize, it.addend() as u64)));
        relocations.sort_unstable();
        Some(Flat { bytes, relocations })
    }

    /// The offset that the word at `offset` points at, if it holds an address.
    pub fn pointer_at(&self, offset: usize) -> Option<u64> {
        Some(self.relocations[self.relocations.binary_search_by_key(&offset, |&(at, _)| at).ok()?].1)
    }

    /// The bytes as they must be at `base`.
    pub fn relocated(&self, base: u64) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        for &(at, offset) in &self.relocations {
            bytes[at..at + 8].copy_from_slice(&(base + offset).to_ne_bytes());
        }
        bytes
    }
}

/// One of them, as `build.rs` has linked it.
pub struct Image {
    elf: Arc<Elf>,
    pub flat: Flat,
    /// Its writable pages, which are the last.
    pub data: Range<u64>,
}

impl Image {
    pub fn new(runtime: &str, file: &[u8]) -> Image {
        let load = || {
            // The parser wants aligned bytes, which the allocator gives and `include_bytes` does not.
            let copy = file.to_vec();
            let flat = Flat::of(&object::File::parse(&*copy).ok()?)?;
            let elf = Elf::from_bytes(&format!("{PREFIX}{runtime}]"), copy).ok()?;
            let start = elf.segments().iter().find(|segment| segment.writable)?.address.0 / PAGE * PAGE;
            let data = start..elf.segments().last()?.range().end.0.next_multiple_of(PAGE);
            Some(Image { elf: elf.into(), flat, data })
        };
        load().expect("build.rs links a valid image")
    }

    pub fn symbol(&self, name: &str) -> FileAddress {
        self.elf.symbol(name).expect("the library defines it").address
    }

    pub fn is(&self, module: &Module) -> bool {
        Arc::ptr_eq(&self.elf, &module.elf)
    }

    /// The copy that begins at `start`.
    pub fn at(&self, start: Address) -> Module {
        let module = Module::unloaded(self.elf.clone(), self.elf.path.clone(), false);
        let executable = module.executable.iter().map(|range| range.start + start.0..range.end + start.0).collect();
        Module { bias: start.0, executable, ..module }
    }

    /// The copy that an earlier run has left in the process of thread `tid`.
    pub fn find(&self, tid: i32) -> Option<Module> {
        // Its code may have merged with a mapping before it, but its data comes after.
        let code = procfs::mappings(tid).ok()?.into_iter().filter(|it| it.executable && it.inode.number == 0);
        let mut starts = code.filter_map(|it| it.range.end.0.checked_sub(self.data.start));
        let is_it = |&start: &u64| Memory(tid).bytes::<HEAD>(start).as_ref() == self.flat.bytes.first_chunk();
        starts.find(is_it).map(|start| self.at(Address(start)))
    }
}

impl Module {
    pub fn is_own_library(&self) -> bool {
        is_own_library(&self.path)
    }
}
