//! A file's symbols, from `.symtab`, `.dynsym`, its debug file or Go's own table, and their demangled names.

use std::borrow::Cow;
use std::sync::PoisonError;
use std::sync::atomic::Ordering::Relaxed;

use object::LittleEndian as LE;
use object::elf::{self, Sym64};
use object::read::elf::{SectionHeader, Sym};

use super::Elf;
use crate::probe::FileAddress;

/// Sorting a file's symbols costs about as much as this many passes over them, and a one-liner needs only a few names.
const UNSORTED_SEARCHES: usize = 10;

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
}

impl Symbol<'_> {
    /// Orders aliases so that the name a programmer would write comes first: `malloc` before `__libc_malloc`.
    pub fn preference(&self) -> impl Ord + use<> {
        let underscores = self.name.bytes().take_while(|&byte| byte == b'_').count();
        let obsolete = ["index", "rindex", "bcmp", "gsignal", "ssignal"].contains(&self.name);
        (self.size == 0, !self.global, underscores, obsolete, self.name.len())
    }
}

/// The symbols in the order of their addresses. Names stay in the file until they are asked for.
pub(super) struct Table(Vec<Entry>);

#[derive(Clone)]
struct Entry {
    address: FileAddress,
    size: u64,
    /// The offset of the name in the file.
    name: u64,
    in_debug_file: bool,
    kind: SymbolKind,
    global: bool,
}

fn sort(entries: &mut [Entry]) {
    entries.sort_unstable_by_key(|entry| (entry.address.0, entry.name));
}

impl Elf {
    /// Every symbol, in the order of their addresses. One name may come twice.
    pub fn symbols(&self) -> impl Iterator<Item = Symbol<'_>> {
        self.table().iter().map(|entry| self.resolve(entry))
    }

    /// The symbols that are `wanted`, in order. The answer is kept under `key`, as every process that loads the file
    /// asks again.
    pub(in crate::probe) fn select(&self, key: &str, wanted: impl Fn(&Symbol<'_>) -> bool) -> Vec<Symbol<'_>> {
        let (table, mut selections) = (self.table(), self.selections.lock().unwrap_or_else(PoisonError::into_inner));
        let search = || (0..table.len()).filter(|&index| wanted(&self.resolve(&table[index]))).collect();
        selections.entry_ref(key).or_insert_with(search).iter().map(|&index| self.resolve(&table[index])).collect()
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
        let from = &self.table()[self.table().partition_point(|entry| entry.address < address)..];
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
        self.exported(name).or_else(|| self.symbols().filter(|symbol| symbol.name == name).max_by_key(|at| at.global))
    }

    /// The symbol that the file exports as `name`.
    pub fn exported(&self, name: &str) -> Option<Symbol<'_>> {
        let table = self.sections().symbols(LE, &self.contents, elf::SHT_DYNSYM).ok()?;
        let strings = self.sections().section(table.string_section()).ok()?;
        let (base, names) = (strings.sh_offset(LE), strings.data(LE, &self.contents).ok()?);
        let wanted = [name.as_bytes(), b"\0"].concat();
        let offsets: Vec<_> = memchr::memmem::find_iter(names, &wanted).collect();
        let named = table.iter().filter(|symbol| offsets.contains(&(symbol.st_name(LE) as usize)));
        named.filter_map(|symbol| entry(symbol, base, false)).next().map(|entry| self.resolve(&entry))
    }

    /// Whether more than the exported symbols are known.
    pub fn has_all_symbols(&self) -> bool {
        self.section_header(".symtab").is_some() || self.debug_file().is_some()
    }

    /// The value of every symbol in the file itself, labels included, in no order.
    pub fn labels(&self) -> impl Iterator<Item = FileAddress> {
        let tables = [elf::SHT_SYMTAB, elf::SHT_DYNSYM].into_iter().filter_map(|kind| self.raw_symbols(kind));
        tables.flat_map(|(symbols, _)| symbols).map(|symbol| FileAddress(symbol.st_value(LE)))
    }

    /// A symbol table and the offset of its strings.
    fn raw_symbols(&self, kind: elf::SectionType) -> Option<(&[Sym64<LE>], u64)> {
        let sections = self.sections();
        let table = sections.symbols(LE, &self.contents, kind).ok()?;
        Some((table.symbols(), sections.section(table.string_section()).ok()?.sh_offset(LE)))
    }

    fn for_each_entry(&self, mut each: impl FnMut(Entry)) {
        let own = self.raw_symbols(elf::SHT_SYMTAB);
        let debug = if own.is_none() { self.debug_file() } else { None };
        let tables = [
            (own, false),
            (debug.and_then(|debug| debug.raw_symbols(elf::SHT_SYMTAB)), true),
            (self.raw_symbols(elf::SHT_DYNSYM), false),
        ];
        for (table, in_debug_file) in tables {
            let Some((symbols, strings)) = table else { continue };
            symbols.iter().filter_map(|symbol| entry(symbol, strings, in_debug_file)).for_each(&mut each);
        }
        if !self.has_all_symbols() {
            for (address, size, name) in self.go_functions().into_iter().flatten() {
                each(Entry { address, size, name, in_debug_file: false, kind: SymbolKind::Function, global: true });
            }
        }
    }

    /// A part of the table that has the last `NESTING` addresses up to `address`, and the first one after it.
    fn table_near(&self, address: FileAddress) -> Cow<'_, [Entry]> {
        if self.symbols.get().is_some() || self.searches.fetch_add(1, Relaxed) >= UNSORTED_SEARCHES {
            return self.table().into();
        }
        let (mut near, mut window, mut most) = (Vec::new(), FileAddress(0)..=FileAddress(u64::MAX), 64);
        self.for_each_entry(|entry| {
            if !window.contains(&entry.address) {
                return;
            }
            near.push(entry);
            if near.len() > most {
                sort(&mut near);
                let (before, after) = near.split_at(near.partition_point(|entry| entry.address <= address));
                let lowest = before.chunk_by(|a, b| a.address == b.address).nth_back(NESTING - 1);
                window = lowest.map_or(*window.start(), |aliases| aliases[0].address)
                    ..=after.first().map_or(*window.end(), |entry| entry.address);
                near.retain(|entry| window.contains(&entry.address));
                most = most.max(2 * near.len());
            }
        });
        sort(&mut near);
        near.into()
    }

    fn table(&self) -> &[Entry] {
        let build = || {
            let mut entries = Vec::new();
            self.for_each_entry(|entry| entries.push(entry));
            sort(&mut entries);
            Table(entries)
        };
        &self.symbols.get_or_init(build).0
    }

    fn resolve(&self, entry: &Entry) -> Symbol<'_> {
        const LONGEST_NAME: u64 = 64 << 10;
        let file = if entry.in_debug_file { self.debug_file().unwrap_or(self) } else { self };
        let name = file.contents.until(entry.name..entry.name.saturating_add(LONGEST_NAME), 0).unwrap_or_default();
        let name = &name[..memchr::memchr(b'@', name).unwrap_or(name.len())];
        let name = name.utf8_chunks().next().map_or("", |chunk| chunk.valid());
        Symbol { name, address: entry.address, size: entry.size, kind: entry.kind, global: entry.global }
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
    fn names_lose_their_parameters_and_hashes() {
        assert_eq!(demangle("_ZN4shop4Cart3addEiPKc"), "shop::Cart::add");
        assert_eq!(demangle("_ZN4shop4Cart3addEi.cold"), "shop::Cart::add.cold");
        assert_eq!(demangle("_ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(demangle("_RNvCs1234_4shop3add"), "shop::add");
        assert_eq!(demangle("_Zero"), "_Zero");
    }
}
