//! A module: an ELF file as one process has loaded it.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use object::elf::DT_SONAME;

use super::{Elf, Error, Segment};
use crate::address::{Address, FileAddress};
use crate::procfs::maps::Mapping;

/// An executable or a library in a process.
#[derive(Clone, Debug)]
pub struct Module {
    pub elf: Arc<Elf>,
    /// The file's name, as the module field of its probes has it.
    pub name: String,
    /// Where the file is, or was, in the process's view.
    pub path: PathBuf,
    /// What is added to a file address to give a process address.
    pub bias: u64,
    /// The parts that are mapped executable.
    pub executable: Vec<Range<Address>>,
    /// Whether this is the process's executable.
    pub is_main: bool,
}

/// The modules of a process.
#[derive(Debug, Default)]
pub struct Modules {
    /// In the order of their addresses.
    pub loaded: Vec<Module>,
    /// For each file of code that could not be read, the reason.
    pub unreadable: Vec<Error>,
}

impl Module {
    pub(super) fn new(elf: Arc<Elf>, path: PathBuf, bias: u64, is_main: bool) -> Self {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        // A colon would make the name impossible to write in a description.
        let name = name.strip_prefix("memfd:").unwrap_or(&name).replace(':', "_");
        Self { elf, name, path, bias, executable: Vec::new(), is_main }
    }

    pub(super) fn unloaded(elf: Arc<Elf>, path: PathBuf, is_main: bool) -> Self {
        let code = elf.segments().iter().filter(|segment| segment.executable).map(Segment::range);
        let executable = code.map(|range| range.start.loaded(0)..range.end.loaded(0)).collect();
        Self { executable, ..Self::new(elf, path, 0, is_main) }
    }

    /// Whether `other`, from another scan, is the same file at the same place.
    pub fn same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.elf, &other.elf) && self.bias == other.bias
    }

    /// Where a file address lies in the process.
    pub fn address(&self, address: FileAddress) -> Address {
        address.loaded(self.bias)
    }

    /// The file address that a process address stands for.
    pub fn file_address(&self, address: Address) -> FileAddress {
        FileAddress(address.0.wrapping_sub(self.bias))
    }

    /// From the start of the first segment to the end of the last.
    pub fn extent(&self) -> Range<Address> {
        let ranges = || self.elf.segments().iter().map(Segment::range);
        let start = ranges().map(|range| range.start).min().unwrap_or_default();
        self.address(start)..self.address(ranges().map(|range| range.end).max().unwrap_or_default())
    }

    /// Whether the code at `address` is mapped executable.
    pub fn maps_code(&self, address: FileAddress) -> bool {
        self.executable.iter().any(|range| range.contains(&self.address(address)))
    }

    /// Every name that a description may give the module: `libc.so.6` is also `libc.so` and `libc`.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let name = self.name.as_str();
        let is_version = |at: usize| name[at + 1..].starts_with(|c: char| c.is_ascii_digit());
        let cuts = name.match_indices(['.', '-']).filter(move |&(at, mark)| mark == "." || is_version(at));
        (cuts.map(|(at, _)| &name[..at]))
            .chain([name])
            .chain(self.is_main.then_some("a.out"))
            .chain(name.starts_with("ld-musl-").then_some("libc"))
            .chain(name.starts_with("ld-linux-").then_some("ld.so"))
    }
}

impl Modules {
    /// Where the kernel has run the dynamic linker itself, makes the program that it loads the main module.
    pub(super) fn look_behind_linker(&mut self) {
        if let Some(linker) = self.loaded.iter_mut().find(|module| module.is_main && module.elf.is_dynamic_linker()) {
            linker.is_main = false;
            // A library that can also be run, as the C library can, has a name by which it is linked.
            let is_program = |elf: &Elf| elf.interpreter().is_some() && elf.dynamic_strings(DT_SONAME).is_empty();
            self.loaded.iter_mut().find(|module| is_program(&module.elf)).into_iter().for_each(|it| it.is_main = true);
        }
    }

    pub(super) fn add(&mut self, elf: &Arc<Elf>, mapping: &Mapping, is_main: bool) {
        // lld and mold pack segments so that two share a page of the file; only the executable one is meant.
        let code = elf.segments().iter().filter(|segment| segment.executable);
        let biases: Vec<u64> = code.filter_map(|segment| segment.bias_in(mapping)).collect();
        let Some(&bias) = biases.first() else { return };
        match self.loaded.iter_mut().rfind(|module| Arc::ptr_eq(&module.elf, elf) && biases.contains(&module.bias)) {
            Some(module) => module.executable.push(mapping.range.clone()),
            None => {
                let module = Module::new(elf.clone(), mapping.path.clone(), bias, is_main);
                self.loaded.push(Module { executable: vec![mapping.range.clone()], ..module });
            }
        }
    }
}
