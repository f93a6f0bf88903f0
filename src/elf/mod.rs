//! One ELF file: its segments, sections, notes and symbols.
//!
//! Opening a file reads only its program headers. Everything else is read on first use and kept, so one `Elf` serves
//! every process that maps the file. The contents are untrusted: whatever is malformed counts as absent.

mod contents;
mod debug_file;
pub mod dwarf;
mod dynamic;
mod error;
mod files;
mod folding;
mod go;
mod library;
mod module;
mod moved;
mod program;
mod sdt;
mod symbols;
mod tls;
mod upx;
pub mod vdso;

use std::fs::File;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use hashbrown::HashMap;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::{FileHeader, Note, ProgramHeader, SectionHeader, SectionTable};

use crate::address::FileAddress;
use crate::arch::abi::PAGE;
use crate::arch::elf::MACHINE;
use crate::os::parallel;
use crate::procfs::maps::Mapping;
use contents::Contents;
pub use error::Error;
pub use files::{Files, open_regular};
pub use folding::JOIN;
pub use go::GoArguments;
pub use library::{Flat, Image, is_own_library};
pub use module::{Module, Modules};
pub use program::{find_program, program_behind_linker};
pub use sdt::{SdtNote, SourceFunction, without_clone_suffix};
pub use symbols::{Symbol, SymbolKind, demangle};
pub use upx::is_packed;

type Header = FileHeader64<LE>;

/// No segment beyond this can be loaded.
const ADDRESS_SPACE: u64 = 1 << 56;

/// A parsed ELF file.
pub struct Elf {
    path: PathBuf,
    /// The root directory of the process in which the file was first seen.
    root: PathBuf,
    contents: Contents,
    /// Whether `contents` is the original of a packed file, and so not what the process maps.
    was_packed: bool,
    header: Header,
    segments: Vec<Segment>,
    is_go: OnceLock<bool>,
    sdt_notes: OnceLock<Vec<SdtNote>>,
    symbols: symbols::Tables,
    /// Positions in the whole table of symbols, by the pattern that chose them.
    selections: Mutex<HashMap<String, Vec<usize>>>,
    debug_file: OnceLock<Option<Box<Elf>>>,
    dwarf: OnceLock<dwarf::Result<Option<Arc<dwarf::Dwarf>>>>,
    pointers: OnceLock<Vec<(FileAddress, FileAddress)>>,
}

/// A loadable segment.
#[derive(Clone, Debug)]
pub struct Segment {
    pub address: FileAddress,
    pub offset: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub executable: bool,
    pub writable: bool,
}

impl Segment {
    /// The addresses that the segment takes in memory.
    pub fn range(&self) -> Range<FileAddress> {
        self.address..self.address + self.memory_size
    }

    /// What has been added to the file's addresses, if `mapping` starts in this segment.
    fn bias_in(&self, mapping: &Mapping) -> Option<u64> {
        let in_file = self.offset / PAGE * PAGE..self.offset.saturating_add(self.file_size);
        let linked = self.address + mapping.offset.wrapping_sub(self.offset);
        in_file.contains(&mapping.offset).then(|| mapping.range.start.0.wrapping_sub(linked.0))
    }
}

/// A section and its contents.
#[derive(Clone, Copy)]
pub struct Section<'a> {
    pub address: FileAddress,
    pub data: &'a [u8],
}

impl std::fmt::Debug for Elf {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Elf").field(&self.path).finish()
    }
}

impl Elf {
    /// Opens the file at `path`.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = open_regular(path).map_err(|source| Error::Read { path: path.into(), source })?;
        Self::from_file(file, path, Path::new("/"))
    }

    /// Parses an image that has no file, such as the vDSO.
    pub fn from_bytes(name: &str, bytes: Vec<u8>) -> Result<Self, Error> {
        Self::parse(Contents::Memory(bytes), Path::new(name), Path::new("/"))
    }

    /// Parses `file`, which a process whose root directory is `root` knows as `path`.
    pub(super) fn from_file(file: File, path: &Path, root: &Path) -> Result<Self, Error> {
        let contents = Contents::new(file).map_err(|source| Error::Read { path: path.into(), source })?;
        let elf = Self::parse(contents, path, root)?;
        let original = upx::unpack(&elf.header, &elf.contents);
        let original = original.and_then(|bytes| Self::parse(Contents::Memory(bytes), path, root).ok());
        Ok(original.map_or(elf, |original| Self { was_packed: true, ..original }))
    }

    fn parse(contents: Contents, path: &Path, root: &Path) -> Result<Self, Error> {
        if contents.get(0, 5) == Some(b"\x7fELF\x01") {
            return Err(Error::Is32Bit { path: path.into() });
        }
        let not_elf = || Error::NotElf { path: path.into() };
        let header = *Header::parse(&contents).map_err(|_| not_elf())?;
        if header.e_machine(LE) != MACHINE {
            return Err(not_elf());
        }
        let segments = (header.program_headers(LE, &contents).map_err(|_| not_elf())?.iter())
            .filter(|segment| segment.p_type(LE) == elf::PT_LOAD)
            .filter(|segment| segment.p_vaddr(LE).saturating_add(segment.p_memsz(LE)) <= ADDRESS_SPACE)
            .map(|segment| Segment {
                address: FileAddress(segment.p_vaddr(LE)),
                offset: segment.p_offset(LE),
                file_size: segment.p_filesz(LE),
                memory_size: segment.p_memsz(LE),
                executable: segment.p_flags(LE).contains(elf::PF_X),
                writable: segment.p_flags(LE).contains(elf::PF_W),
            })
            .collect();
        Ok(Self {
            path: path.into(),
            root: root.into(),
            contents,
            was_packed: false,
            header,
            segments,
            is_go: OnceLock::new(),
            sdt_notes: OnceLock::new(),
            symbols: symbols::Tables::default(),
            selections: Mutex::default(),
            debug_file: OnceLock::new(),
            dwarf: OnceLock::new(),
            pointers: OnceLock::new(),
        })
    }

    /// The loadable segments.
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// The segment that holds `address`.
    pub fn segment_at(&self, address: FileAddress) -> Option<&Segment> {
        self.segments.iter().find(|segment| address - segment.address < segment.memory_size)
    }

    /// Whether `address` is in an executable segment.
    pub fn is_code(&self, address: FileAddress) -> bool {
        self.segment_at(address).is_some_and(|segment| segment.executable)
    }

    /// Up to `size` bytes at `address`: fewer where the segment's part of the file ends.
    pub fn bytes(&self, address: FileAddress, size: u64) -> &[u8] {
        let read = |segment: &Segment| {
            let skip = address - segment.address;
            self.contents.get(segment.offset.checked_add(skip)?, size.min(segment.file_size.checked_sub(skip)?))
        };
        self.segment_at(address).and_then(read).unwrap_or_default()
    }

    /// Shows `visit` all the code without keeping it, and gives what that finds, in order. The code comes in blocks of
    /// whole pages, each followed by the next `overlap` bytes. Zeroes follow a segment's end.
    pub fn scan_code<T: Send>(&self, overlap: usize, visit: impl Fn(FileAddress, &[u8], &mut Vec<T>) + Sync) -> Vec<T> {
        const BLOCK: usize = 128 << 10;
        /// It pays to start a thread for so many blocks.
        const MANY: usize = 16;
        let in_file = |segment: &&Segment| self.contents.has(segment.offset, segment.file_size);
        let segments = self.segments.iter().filter(|segment| segment.executable).filter(in_file);
        let blocks = segments.flat_map(|it| (0..it.file_size).step_by(BLOCK).map(move |skip| (it, skip)));
        parallel::in_parts(&Vec::from_iter(blocks), MANY, |blocks| {
            let (mut buffer, mut found) = (vec![0; BLOCK + overlap], Vec::new());
            for &(segment, skip) in blocks {
                let rest = (segment.file_size - skip) as usize;
                let block = &mut buffer[..rest.next_multiple_of(PAGE as usize).min(BLOCK) + overlap];
                let (code, beyond) = block.split_at_mut(rest.min(block.len()));
                self.contents.read(segment.offset + skip, code);
                beyond.fill(0);
                visit(segment.address + skip, block, &mut found);
            }
            found
        })
    }

    /// The section called `name`, as it is stored.
    pub fn section(&self, name: &str) -> Option<Section<'_>> {
        let header = self.section_header(name)?;
        Some(Section { address: FileAddress(header.sh_addr(LE)), data: header.data(LE, &self.contents).ok()? })
    }

    /// The addresses of the section called `name`, without reading it.
    pub fn section_range(&self, name: &str) -> Option<Range<FileAddress>> {
        self.section_header(name).map(section_range)
    }

    /// The addresses of the section whose code includes `address`, or of the segment if the file has no sections.
    pub fn code_range(&self, address: FileAddress) -> Option<Range<FileAddress>> {
        let segment = self.segment_at(address).filter(|segment| segment.executable)?;
        match self.section_at(address) {
            Some(header) => header.sh_flags(LE).contains(elf::SHF_EXECINSTR).then(|| section_range(header)),
            None => self.sections().is_empty().then(|| segment.range()),
        }
    }

    /// Whether `address` is in the unused bytes that align the section after it.
    pub fn is_between_sections(&self, address: FileAddress) -> bool {
        !self.sections().is_empty() && self.section_at(address).is_none() && !self.bytes(address, 1).is_empty()
    }

    fn section_at(&self, address: FileAddress) -> Option<&SectionHeader64<LE>> {
        let mut loaded = self.sections().iter().filter(|header| header.sh_flags(LE).contains(elf::SHF_ALLOC));
        loaded.find(|header| section_range(header).contains(&address))
    }

    /// The linker's unique id for this build.
    pub fn build_id(&self) -> Option<&[u8]> {
        let is_id = |note: &Note<'_, Header>| note.name() == b"GNU" && note.n_type(LE) == elf::NT_GNU_BUILD_ID;
        self.notes(".note.gnu.build-id").find(is_id).map(|note| note.desc())
    }

    /// A number that tells this build from others, and is the same in every process.
    pub fn identity(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        match self.build_id().or_else(|| Some(self.section(".note.go.buildid")?.data)) {
            Some(id) => id.hash(&mut hasher),
            None => (self.contents.length(), object::bytes_of_slice(self.program_headers())).hash(&mut hasher),
        }
        hasher.finish()
    }

    /// Whether the Go toolchain built any of this file, whose code then runs on small, movable stacks.
    pub fn is_go(&self) -> bool {
        const SECTIONS: [&str; 3] = [".go.buildinfo", ".note.go.buildid", ".gopclntab"];
        *self.is_go.get_or_init(|| SECTIONS.iter().any(|name| self.section_header(name).is_some()))
    }

    fn program_headers(&self) -> &[ProgramHeader64<LE>] {
        self.header.program_headers(LE, &self.contents).unwrap_or_default()
    }

    fn sections(&self) -> SectionTable<'_, Header, &Contents> {
        self.header.sections(LE, &self.contents).unwrap_or_default()
    }

    fn section_header(&self, name: &str) -> Option<&SectionHeader64<LE>> {
        self.sections().section_by_name(LE, name.as_bytes()).map(|(_, header)| header)
    }

    fn notes(&self, section: &str) -> impl Iterator<Item = Note<'_, Header>> {
        let mut notes = self.section_header(section).and_then(|header| header.notes(LE, &self.contents).ok()?);
        std::iter::from_fn(move || notes.as_mut()?.next().ok()?)
    }
}

fn section_range(header: &SectionHeader64<LE>) -> Range<FileAddress> {
    let start = FileAddress(header.sh_addr(LE));
    start..start + header.sh_size(LE)
}
