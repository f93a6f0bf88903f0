//! IFUNCs, whose symbol is a resolver that chooses the code to run.
//!
//! Two resolvers may choose the same code, as glibc's `memcpy` and `memmove` do. The two are then one function at one
//! address, and nothing in a call tells which name it was made by. So that code is one probe, named after both.

use std::cell::OnceCell;

use super::x86::Code;
use super::{Caveat, FileAddress, Symbol, SymbolKind, demangle};

const JOIN: &str = "-or-";
/// glibc's resolvers send these to the kernel's vDSO.
const IN_VDSO: [&str; 2] = ["time", "gettimeofday"];

/// The IFUNCs of one file.
pub(super) struct Ifuncs<'a> {
    code: &'a Code<'a>,
    /// The best name of each resolver, and what it can choose.
    choices: OnceCell<Vec<(&'a str, Vec<FileAddress>)>>,
}

impl<'a> Ifuncs<'a> {
    pub fn new(code: &'a Code<'a>) -> Self {
        Self { code, choices: OnceCell::new() }
    }

    /// The name of the implementation at `start`, which the IFUNC `symbol` can choose, and what a user must know of it.
    pub fn describe(&self, symbol: &Symbol<'_>, start: FileAddress) -> (String, Option<Caveat>) {
        let told = |text: String| Some(Caveat { argument: None, fatal: false, text: text.into() });
        if IN_VDSO.contains(&symbol.name.trim_start_matches('_')) {
            let text = "`time` and `gettimeofday` run in the kernel's vDSO, so their pid probes do not fire; probe \
                        their callers";
            return (symbol.name.into(), told(text.into()));
        }
        let sharers = self.choices().iter().filter(|(_, starts)| starts.contains(&start));
        let mut names: Vec<_> = sharers.map(|(name, _)| demangle(name)).collect();
        if names.len() < 2 {
            return (demangle(symbol.name).into(), None);
        }
        names.sort_unstable();
        let (name, each) = (names.join(JOIN), names.join("` and `"));
        let text = format!("`{each}` are the same code, so they are one probe, `{name}`, which fires for each");
        (name, told(text))
    }

    fn choices(&self) -> &[(&'a str, Vec<FileAddress>)] {
        self.choices.get_or_init(|| {
            let all: Vec<_> = self.code.elf.symbols().filter(|symbol| symbol.kind == SymbolKind::Indirect).collect();
            let resolvers = all.chunk_by(|a, b| a.address == b.address);
            let best = resolvers.filter_map(|aliases| aliases.iter().min_by_key(|alias| alias.preference()));
            best.map(|symbol| (symbol.name, self.code.implementations(symbol.address))).collect()
        })
    }
}

/// Whether `field` is a joint name, of which `symbol` is a part.
pub(super) fn is_part_of(symbol: &Symbol<'_>, field: &str) -> bool {
    symbol.kind == SymbolKind::Indirect && field.split(JOIN).any(|part| part == symbol.name)
}
