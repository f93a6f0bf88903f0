//! A file's symbols, from `.symtab`, `.dynsym`, its debug file or Go's own table, and their demangled names.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Mutex, OnceLock, PoisonError};

use hashbrown::{HashMap, HashSet};
use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use object::read::elf::{SectionHeader, Sym};

use super::Elf;
use super::contents::MAX_READ;
use crate::address::FileAddress;

/// A one-liner needs only the symbols around a few sites. Sorting all of a JVM's costs more than this many passes.
const EXCERPTS: usize = 6;
/// How far an excerpt reaches on each side of the address that it was made for.
const REACH: u64 = 32 << 10;
const EVERYWHERE: Range<u64> = 0..u64::MAX;

/// Hand-written code nests a few symbols inside others.
const NESTING: usize = 8;

/// What a symbol names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SymbolKind {
    Function,
    /// An IFUNC: the address is that of a resolver, which returns the implementation to use.
    Indirect,
    Data,
}

/// A defined symbol.
#[derive(Clone, Copy, Debug)]
pub struct Symbol<'a> {
    /// As the linker has it, without a version suffix.
    pub name: &'a str,
    pub address: FileAddress,
    /// Zero where hand-written code does not state it.
    pub size: u64,
    pub kind: SymbolKind,
    pub global: bool,
    pub weak: bool,
}

impl Symbol<'_> {
    /// Orders aliases so that the name a programmer would write comes first: `malloc` before `__libc_malloc`.
    pub fn preference(&self) -> impl Ord + use<> {
        let underscores = self.name.bytes().take_while(|&byte| byte == b'_').count();
        let obsolete = ["index", "rindex", "bcmp", "gsignal", "ssignal"].contains(&self.name);
        (self.size == 0, !self.global, underscores, obsolete, self.name.len())
    }
}

/// The symbols in the order of their addresses, as far as they have been read. Names stay in the file.
#[derive(Default)]
pub(super) struct Tables {
    whole: OnceLock<Vec<Entry>>,
    /// Each has every symbol in its range.
    excerpts: [OnceLock<(Range<u64>, Vec<Entry>)>; EXCERPTS],
    /// The symbols of each name that has been searched for. A search reads every name in the file.
    sought: Mutex<HashMap<String, Vec<Entry>>>,
    /// The same for the exported symbols.
    exports: Mutex<HashMap<String, Option<Entry>>>,
}

#[derive(Clone, Copy)]
struct Entry {
    address: FileAddress,
    size: u64,
    /// The offset of the name in the file.
    name: u64,
    in_debug_file: bool,
    kind: SymbolKind,
    global: bool,
    weak: bool,
}

impl Elf {
    /// Every symbol, in the order of their addresses. One name may come twice.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.table().iter().map(|entry| self.resolve(entry))
    }

    /// The symbols that are `wanted`, in order. The answer is kept under `key`, as every process that loads the file
    /// asks again.
    pub fn select(&self, key: &str, wanted: impl Fn(&Symbol<'_>) -> bool) -> Vec<Symbol<'_>> {
        let (table, mut selections) = (self.table(), self.selections.lock().unwrap_or_else(PoisonError::into_inner));
        let search = || (0..table.len()).filter(|&index| wanted(&self.resolve(&table[index]))).collect();
        selections.entry_ref(key).or_insert_with(search).iter().map(|&index| self.resolve(&table[index])).collect()
    }

    /// Skips the excerpts if look-ups near all of these `addresses`, which are in order, would outgrow them.
    pub fn expect_lookups(&self, addresses: impl Iterator<Item = FileAddress>) {
        let mut covered = 0;
        let apart = addresses.filter(|address| {
            let is_apart = address.0 >= covered;
            covered = if is_apart { address.0.saturating_add(REACH) } else { covered };
            is_apart
        });
        if apart.count() > EXCERPTS {
            self.table();
        }
    }

    /// The symbol that covers `address`, by its best name.
    pub fn symbol_at(&self, address: FileAddress) -> Option<Symbol<'_>> {
        let table = self.table_near(address);
        let before = &table[..table.partition_point(|entry| entry.address <= address)];
        before.chunk_by(|a, b| a.address == b.address).rev().take(NESTING).find_map(|aliases| {
            let covering = aliases.iter().filter(|entry| address - entry.address < entry.size.max(1));
            covering.map(|entry| self.resolve(entry)).min_by_key(Symbol::preference)
        })
    }

    /// The symbols that start at `address`.
    pub fn aliases(&self, address: FileAddress) -> impl Iterator<Item = Symbol<'_>> {
        let table = self.table_near(address);
        let from = &table[table.partition_point(|entry| entry.address < address)..];
        from.iter().take_while(move |entry| entry.address == address).map(|entry| self.resolve(entry))
    }

    /// The last symbol that starts at or before `address`, and the address of the first that starts after it.
    pub fn symbols_around(&self, address: FileAddress) -> (Option<Symbol<'_>>, Option<FileAddress>) {
        let table = self.table_near(address);
        let (before, after) = table.split_at(table.partition_point(|entry| entry.address <= address));
        (before.last().map(|entry| self.resolve(entry)), after.first().map(|entry| entry.address))
    }

    /// The symbol called `name`. Exported symbols are found without reading the others.
    pub fn symbol(&self, name: &str) -> Option<Symbol<'_>> {
        self.exported(name).or_else(|| self.symbols_called(name).max_by_key(|it| (it.global, it.address)))
    }

    /// Every symbol called `name`.
    pub fn symbols_called(&self, name: &str) -> impl Iterator<Item = Symbol<'_>> + use<'_> {
        let search = || match self.has_all_symbols() {
            true => self.entries_called(name),
            false => self.table().iter().filter(|entry| self.resolve(entry).name == name).copied().collect(),
        };
        let mut sought = self.symbols.sought.lock().unwrap_or_else(PoisonError::into_inner);
        sought.entry_ref(name).or_insert_with(search).clone().into_iter().map(|entry| self.resolve(&entry))
    }

    /// The file that has the whole table of symbols, and whether that is a debug file.
    fn holder_of_symbols(&self) -> (&Elf, bool) {
        let debug = self.section_header(".symtab").is_none().then(|| self.debug_file()).flatten();
        (debug.unwrap_or(self), debug.is_some())
    }

    /// Searches the table's strings as one text, which is ten times as fast as looking at each symbol's name.
    fn entries_called(&self, name: &str) -> Vec<Entry> {
        const BLOCK: usize = 128 << 10;
        let ((file, in_debug_file), texts) = (self.holder_of_symbols(), ["\0", "@"].map(|end| [name, end].concat()));
        let strings = file.section_header(".symtab").and_then(|table| file.sections().section(table.link(LE)).ok());
        let is_sound = |&(start, size): &(u64, u64)| size <= MAX_READ && file.contents.has(start, size);
        let (start, size) = strings.and_then(|it| it.file_range(LE)).filter(is_sound).unwrap_or_default();
        let (mut buffer, mut offsets, mut entries) = (vec![0; BLOCK + name.len()], HashSet::new(), Vec::new());
        for skip in (0..size).step_by(BLOCK) {
            let block = &mut buffer[..(BLOCK + name.len()).min((size - skip) as usize)];
            file.contents.read(start + skip, block);
            let found = texts.iter().flat_map(|text| memchr::memmem::find_iter(block, text));
            offsets.extend(found.map(|at| skip + at as u64));
        }
        if !offsets.is_empty() {
            file.scan_symbols(elf::SHT_SYMTAB, |symbol, strings| {
                if offsets.contains(&u64::from(symbol.st_name(LE))) {
                    entries.extend(entry(symbol, strings, in_debug_file));
                }
            });
        }
        entries
    }

    /// The symbol that the file exports as `name`.
    pub fn exported(&self, name: &str) -> Option<Symbol<'_>> {
        let mut exports = self.symbols.exports.lock().unwrap_or_else(PoisonError::into_inner);
        exports.entry_ref(name).or_insert_with(|| self.export_called(name)).map(|entry| self.resolve(&entry))
    }

    fn export_called(&self, name: &str) -> Option<Entry> {
        let table = self.sections().symbols(LE, &self.contents, elf::SHT_DYNSYM).ok()?;
        let strings = self.sections().section(table.string_section()).ok()?;
        let (base, names) = (strings.sh_offset(LE), strings.data(LE, &self.contents).ok()?);
        let wanted = [name.as_bytes(), b"\0"].concat();
        let offsets: Vec<_> = memchr::memmem::find_iter(names, &wanted).collect();
        let mut named = table.iter().filter(|symbol| offsets.contains(&(symbol.st_name(LE) as usize)));
        named.find_map(|symbol| entry(symbol, base, false))
    }

    /// Whether more than the exported symbols are known.
    pub fn has_all_symbols(&self) -> bool {
        self.section_header(".symtab").is_some() || self.debug_file().is_some()
    }

    /// Shows `visit` the value of every symbol in the file itself, labels included, in no order.
    pub fn labels(&self, mut visit: impl FnMut(FileAddress)) {
        for kind in [elf::SHT_SYMTAB, elf::SHT_DYNSYM] {
            self.scan_symbols(kind, |symbol, _| visit(FileAddress(symbol.st_value(LE))));
        }
    }

    /// The offset of a table of symbols, how many it has, and the offset of its strings.
    fn symbol_table(&self, kind: elf::SectionType) -> Option<(u64, usize, u64)> {
        let sections = self.sections();
        let header = sections.iter().find(|header| header.sh_type(LE) == kind)?;
        let strings = sections.section(header.link(LE)).ok()?.sh_offset(LE);
        let (offset, size) = (header.sh_offset(LE), header.sh_size(LE));
        let count = size as usize / size_of::<Sym64<LE>>();
        (self.contents.has(offset, size) && size <= MAX_READ).then_some((offset, count, strings))
    }

    /// Shows `visit` each symbol of a table, with the offset of the table's strings. Nothing is kept, as fresh memory
    /// costs more than reading a table again.
    pub(super) fn scan_symbols(&self, kind: elf::SectionType, mut visit: impl FnMut(&Sym64<LE>, u64)) {
        let Some((offset, count, strings)) = self.symbol_table(kind) else { return };
        let mut buffer = vec![Sym64::default(); count.min(1024)];
        for first in (0..count).step_by(buffer.len().max(1)) {
            let length = buffer.len().min(count - first);
            let block = &mut buffer[..length];
            self.contents.read(offset + (first * size_of::<Sym64<LE>>()) as u64, object::bytes_of_slice_mut(block));
            block.iter().for_each(|symbol| visit(symbol, strings));
        }
    }

    /// The symbols whose addresses are in `range`, in order.
    fn entries(&self, range: &Range<u64>) -> Vec<Entry> {
        let mut entries = Vec::new();
        let (holder, is_debug_file) = self.holder_of_symbols();
        let tables = [(holder, elf::SHT_SYMTAB, is_debug_file), (self, elf::SHT_DYNSYM, false)];
        if *range == EVERYWHERE {
            entries.reserve(tables.iter().filter_map(|(file, kind, _)| Some(file.symbol_table(*kind)?.1)).sum());
        }
        for (file, kind, in_debug_file) in tables {
            file.scan_symbols(kind, |symbol, strings| {
                if symbol.st_value(LE).wrapping_sub(range.start) < range.end - range.start {
                    entries.extend(entry(symbol, strings, in_debug_file));
                }
            });
        }
        if !self.has_all_symbols() {
            let functions = self.go_functions().into_iter().flatten();
            for (address, size, name) in functions.filter(|(address, ..)| range.contains(&address.0)) {
                let kind = SymbolKind::Function;
                entries.push(Entry { address, size, name, in_debug_file: false, kind, global: true, weak: false });
            }
        }
        // A plain number is compared without a branch, so the two sorts are faster than one by both.
        entries.sort_unstable_by_key(|entry| entry.address.0);
        entries.chunk_by_mut(|a, b| a.address == b.address).for_each(|aliases| aliases.sort_by_key(|it| it.name));
        entries
    }

    /// A part of the table that has the last `NESTING` addresses up to `address`, and the first one after it.
    fn table_near(&self, address: FileAddress) -> &[Entry] {
        let read = || {
            let range = address.0.saturating_sub(REACH)..address.0.saturating_add(REACH);
            (range.clone(), self.entries(&range))
        };
        let suffices = |entries: &[Entry]| {
            let (before, after) = entries.split_at(entries.partition_point(|entry| entry.address <= address));
            !after.is_empty() && before.chunk_by(|a, b| a.address == b.address).nth_back(NESTING - 1).is_some()
        };
        let excerpts = self.symbols.excerpts.iter().take_while(|_| self.symbols.whole.get().is_none());
        for (range, entries) in excerpts.map(|excerpt| excerpt.get_or_init(read)) {
            if suffices(entries) {
                return entries;
            }
            // Another excerpt would be little better than one that is centred so near.
            if address.0.abs_diff(range.start.midpoint(range.end)) < REACH / 2 {
                break;
            }
        }
        self.table()
    }

    fn table(&self) -> &[Entry] {
        self.symbols.whole.get_or_init(|| self.entries(&EVERYWHERE))
    }

    fn resolve(&self, entry: &Entry) -> Symbol<'_> {
        const LONGEST_NAME: u64 = 64 << 10;
        let file = if entry.in_debug_file { self.debug_file().unwrap_or(self) } else { self };
        let name = file.contents.until(entry.name..entry.name.saturating_add(LONGEST_NAME), 0).unwrap_or_default();
        let name = &name[..memchr::memchr(b'@', name).unwrap_or(name.len())];
        let name = name.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        Symbol {
            name,
            address: entry.address,
            size: entry.size,
            kind: entry.kind,
            global: entry.global,
            weak: entry.weak,
        }
    }
}

#[inline]
fn entry(symbol: &Sym64<LE>, strings: u64, in_debug_file: bool) -> Option<Entry> {
    let kind = match symbol.st_type() {
        elf::STT_FUNC => SymbolKind::Function,
        elf::STT_GNU_IFUNC => SymbolKind::Indirect,
        elf::STT_OBJECT => SymbolKind::Data,
        _ => return None,
    };
    (!symbol.is_undefined(LE) && !symbol.is_absolute(LE)).then(|| Entry {
        address: FileAddress(symbol.st_value(LE)),
        size: symbol.st_size(LE),
        name: strings.saturating_add(symbol.st_name(LE).into()),
        in_debug_file,
        kind,
        global: !symbol.is_local(),
        weak: symbol.is_weak(),
    })
}

/// A C++ or Rust name as its source has it, without parameters or hash. Any other name comes back as it is.
pub fn demangle(name: &str) -> Cow<'_, str> {
    if !name.starts_with("_Z") && !name.starts_with("_R") {
        return name.into();
    }
    // Rust's older scheme is valid C++ mangling, told apart by the hash at its end.
    if (name.starts_with("_R") || name.contains("17h"))
        && let Ok(rust) = rustc_demangle::try_demangle(name)
    {
        return format!("{rust:#}").into();
    }
    // A compiler's suffix, such as `.cold` or `.isra.0`, stays a suffix, as it does on a C name.
    let (mangled, suffix) = name.split_at(name.find('.').unwrap_or(name.len()));
    let options = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let demangled = cpp_demangle::Symbol::new(mangled).ok().and_then(|cpp| cpp.demangle_with_options(&options).ok());
    demangled.map_or(name.into(), |demangled| (demangled + suffix).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_searches_agree_with_the_sorted_table() {
        let open = || Elf::open("/proc/self/exe".as_ref()).unwrap();
        let (sorted, mut random) = (open(), fastrand::Rng::with_seed(1));
        let addresses: Vec<_> = sorted.symbols().map(|symbol| symbol.address).collect();
        for _ in 0..10 {
            let address = addresses[random.usize(..addresses.len())] + random.u64(..40);
            let answers = |elf: &Elf| format!("{:?} {:?}", elf.symbol_at(address), elf.symbols_around(address));
            assert_eq!(answers(&open()), answers(&sorted));
        }
    }

    #[test]
    fn a_search_by_name_agrees_with_the_sorted_table() {
        let (elf, mut random) = (Elf::open("/proc/self/exe".as_ref()).unwrap(), fastrand::Rng::with_seed(1));
        let all = Vec::from_iter(elf.symbols());
        for name in (0..10).map(|_| all[random.usize(..all.len())].name) {
            let best = all.iter().filter(|it| it.name == name).max_by_key(|it| it.global).map(|it| it.address);
            assert_eq!(elf.symbol(name).map(|it| it.address), best);
            assert!(elf.symbol(&name[..name.len() - 1]).is_none_or(|it| it.name.len() < name.len()));
        }
    }

    #[test]
    fn names_lose_their_parameters_and_hashes() {
        assert_eq!(demangle("_ZN4shop4Cart3addEiPKc"), "shop::Cart::add");
        assert_eq!(demangle("_ZN4shop4Cart3addEi.cold"), "shop::Cart::add.cold");
        assert_eq!(demangle("_ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(demangle("_RNvCs1234_4shop3add"), "shop::add");
        assert_eq!(demangle("_Zero"), "_Zero");
    }
}
