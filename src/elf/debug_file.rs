//! Finds the separate debug file that holds a stripped file's symbols and DWARF.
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
const LARGEST_SECTION: u64 = u32::MAX as u64;
/// The debuginfod client's cache, as a variable of the environment and a path within what that names.
const CACHES: [(&str, &str); 4] = [
    ("DEBUGINFOD_CACHE_PATH", ""),
    ("XDG_CACHE_HOME", "debuginfod_client"),
    ("HOME", ".cache/debuginfod_client"),
    ("HOME", ".debuginfod_client_cache"),
];

/// Where a section lies in its file, and how it is compressed there.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub offset: u64,
    pub size: u64,
    /// With the size that it has when it is not.
    compression: Option<(CompressionFormat, u64)>,
}

impl Stored {
    pub fn is_compressed(&self) -> bool {
        self.compression.is_some()
    }

    pub fn is_zlib(&self) -> bool {
        matches!(self.compression, Some((CompressionFormat::Zlib, _)))
    }

    pub fn full_size(&self) -> u64 {
        self.compression.map_or(self.size, |(_, size)| size)
    }

    pub fn decompress(&self, data: &[u8]) -> Option<Vec<u8>> {
        let (format, uncompressed_size) = self.compression?;
        CompressedData { format, data, uncompressed_size }.decompress().ok().map(Cow::into_owned)
    }
}

/// Where debug packages put the file with this build id, and where the debuginfod client keeps one that it has fetched.
pub(super) fn paths_by_id(id: &[u8]) -> Vec<PathBuf> {
    let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
    let Some((head, tail)) = hex.split_at_checked(2) else { return Vec::new() };
    let caches = CACHES.iter().filter_map(|(variable, rest)| Some(Path::new(&std::env::var_os(variable)?).join(rest)));
    let packaged = format!("{DEBUG_DIRECTORY}/.build-id/{head}/{tail}.debug").into();
    [packaged].into_iter().chain(caches.map(|cache| cache.join(&hex).join("debuginfo"))).collect()
}

impl Elf {
    /// The section of debug information called `name`, if the file has it. The inner option is empty if it is damaged.
    pub(super) fn stored(&self, name: &str) -> Option<Option<Stored>> {
        let older = || self.section_header(&name.replacen(".debug", ".zdebug", 1)).map(|header| (header, true));
        let (header, is_older) = self.section_header(name).map(|header| (header, false)).or_else(older)?;
        let (offset, size) = header.file_range(LE)?;
        let describe = || {
            if is_older {
                let (magic, full_size) = self.contents.get(offset, 12)?.split_first_chunk::<4>()?;
                let compression = Some((CompressionFormat::Zlib, u64::from_be_bytes(full_size.try_into().ok()?)));
                return (magic == b"ZLIB").then_some(Stored {
                    offset: offset + 12,
                    size: size.checked_sub(12)?,
                    compression,
                });
            }
            let Some((compression, offset, size)) = header.compression(LE, &self.contents).ok()? else {
                return Some(Stored { offset, size, compression: None });
            };
            let format = match compression.ch_type(LE) {
                elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
                elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
                _ => return None,
            };
            Some(Stored { offset, size, compression: Some((format, compression.ch_size(LE))) })
        };
        let fits =
            |it: &Stored| self.contents.has(it.offset, it.size) && it.size.max(it.full_size()) <= LARGEST_SECTION;
        Some(describe().filter(fits))
    }

    /// The contents of a section of debug information, decompressed, from this file or else from its debug file.
    pub fn debug_section(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        let file = if self.stored(name).is_some() { self } else { self.debug_file()? };
        let stored = file.stored(name)??;
        let data = file.contents.get(stored.offset, stored.size)?;
        if stored.is_compressed() { stored.decompress(data).map(Cow::Owned) } else { Some(Cow::Borrowed(data)) }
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
        let mut paths = paths_by_id(id);
        let link = self.section(".gnu_debuglink").and_then(|link| link.data.split(|&byte| byte == 0).next());
        let name = link.and_then(|link| Path::new(OsStr::from_bytes(link)).file_name());
        if let (Some(name), Some(directory)) = (name, self.path.parent()) {
            let places = [directory.into(), directory.join(".debug"), under(Path::new(DEBUG_DIRECTORY), directory)];
            paths.extend(places.map(|place| place.join(name)));
        }
        paths
    }
}
