//! Finds the separate debug file that holds a stripped file's symbols.
//!
//! A candidate counts only if its build id is the file's own, so a stale one never lends its addresses.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::read::elf::{CompressionHeader, SectionHeader};
use object::{CompressedData, CompressionFormat, LittleEndian as LE, elf};

use super::Elf;
use super::files::under;

const DEBUG_DIRECTORY: &str = "/usr/lib/debug";
const LARGEST_MINI_FILE: u64 = 256 << 20;
const LARGEST_SECTION: u64 = 1 << 30;

impl Elf {
    /// The contents of a section of debug information, decompressed, from this file or else from its debug file.
    pub fn debug_section(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        let file = if self.section_header(name).is_some() { self } else { self.debug_file()? };
        let header = file.section_header(name)?;
        let Some((compression, offset, size)) = header.compression(LE, &file.contents).ok()? else {
            return header.data(LE, &file.contents).ok().map(Cow::Borrowed);
        };
        let format = match compression.ch_type(LE) {
            elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
            elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
            _ => return None,
        };
        let uncompressed_size = Some(compression.ch_size(LE)).filter(|&size| size <= LARGEST_SECTION)?;
        CompressedData { format, data: file.contents.get(offset, size)?, uncompressed_size }.decompress().ok()
    }

    /// The separate debug file, found by build id or through `.gnu_debuglink`, in the process's root or in ours.
    /// Failing that, the one in `.gnu_debugdata`.
    pub fn debug_file(&self) -> Option<&Elf> {
        let find = || {
            let id = self.build_id()?;
            (self.debug_paths(id).iter())
                .flat_map(|path| [under(&self.root, path), path.clone()])
                .filter_map(|path| Elf::open(&path).ok())
                .find(|debug| debug.build_id() == Some(id) && debug.section_header(".symtab").is_some())
        };
        self.debug_file.get_or_init(|| find().or_else(|| self.mini_debug_file()).map(Box::new)).as_deref()
    }

    /// The compressed file of function symbols that Fedora and RHEL leave inside a stripped file.
    fn mini_debug_file(&self) -> Option<Elf> {
        let mut bytes = Vec::new();
        let reader = lzma_rust2::XzReader::new(self.section(".gnu_debugdata")?.data, true);
        reader.take(LARGEST_MINI_FILE).read_to_end(&mut bytes).ok()?;
        Elf::from_bytes(".gnu_debugdata", bytes).ok().filter(|mini| mini.section_header(".symtab").is_some())
    }

    fn debug_paths(&self, id: &[u8]) -> Vec<PathBuf> {
        let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
        let mut paths = Vec::new();
        if let Some((head, tail)) = hex.split_at_checked(2) {
            paths.push(format!("{DEBUG_DIRECTORY}/.build-id/{head}/{tail}.debug").into());
        }
        let link = self.section(".gnu_debuglink").and_then(|link| link.data.split(|&byte| byte == 0).next());
        let name = link.and_then(|link| Path::new(OsStr::from_bytes(link)).file_name());
        if let (Some(name), Some(directory)) = (name, self.path.parent()) {
            let places = [directory.into(), directory.join(".debug"), under(Path::new(DEBUG_DIRECTORY), directory)];
            paths.extend(places.map(|place| place.join(name)));
        }
        paths
    }
}
