//! IFUNCs, whose symbol is a resolver that chooses the code to run.
//!
//! Two resolvers may choose the same code, as glibc's `memcpy` and `memmove` do. The two are then one function at one
//! address, and nothing in a call tells which name it was made by. So that code is one probe, named after both.
//!
//! The choices are mostly hand-written, and jump into each other to share their ends.

use std::cell::OnceCell;
use std::ops::Range;

use super::described::told;
use crate::address::{FileAddress, Point};
use crate::arch::code::{Code, direct_target, is_within, passing};
use crate::elf::{JOIN, Symbol, SymbolKind, demangle};
use crate::probe::Caveat;

/// glibc's resolvers send these to the kernel's vDSO.
const IN_VDSO: [&str; 2] = ["time", "gettimeofday"];

/// The IFUNCs of one file.
pub(super) struct Ifuncs<'a> {
    code: &'a Code<'a>,
    resolvers: OnceCell<Vec<Resolver<'a>>>,
}

struct Resolver<'a> {
    /// The best of its names.
    name: &'a str,
    choices: Vec<Range<FileAddress>>,
    jumps: OnceCell<Vec<Jump>>,
}

/// A jump from one of a resolver's choices to somewhere outside it.
pub(super) struct Jump {
    pub from: Range<FileAddress>,
    pub point: Point,
    pub to: FileAddress,
}

/// A function, as the probes on it are to show it.
#[derive(Default)]
pub(super) struct Subject {
    pub name: String,
    /// What a user must know of each of its probes.
    pub caveat: Option<Caveat>,
    /// The other code that its probes are on.
    pub siblings: Vec<Range<FileAddress>>,
}

impl<'a> Ifuncs<'a> {
    pub fn new(code: &'a Code<'a>) -> Self {
        Self { code, resolvers: OnceCell::new() }
    }

    /// The function in `range`, which is what `symbol` names or can choose.
    pub fn subject(&self, symbol: &Symbol<'_>, range: &Range<FileAddress>) -> Subject {
        let mut subject = Subject { name: demangle(symbol.name).into(), ..Subject::default() };
        if symbol.kind != SymbolKind::Indirect {
            subject.name = self.code.elf.folded_name(symbol).unwrap_or(subject.name);
            return subject;
        }
        let choosers: Vec<_> = self.resolvers().iter().filter(|resolver| resolver.choices.contains(range)).collect();
        let choices = choosers.iter().flat_map(|resolver| &resolver.choices);
        subject.siblings = choices.filter(|choice| *choice != range).cloned().collect();
        if IN_VDSO.contains(&symbol.name.trim_start_matches('_')) {
            let text = "`time` and `gettimeofday` run in the kernel's vDSO, so their pid probes do not fire; probe \
                        their callers";
            subject.caveat = Some(told(text.into()));
        } else if choosers.len() > 1 {
            let names = names(choosers);
            subject.name = names.join(JOIN);
            let (each, name) = (names.join("` and `"), &subject.name);
            let text = format!("`{each}` are the same code, so they are one probe, `{name}`, which fires for each");
            subject.caveat = Some(told(text));
        }
        subject
    }

    /// The jumps by which other IFUNCs end in the code of `subject`, which includes `range`.
    pub fn lodgers(&self, subject: &Subject, range: &Range<FileAddress>) -> Vec<&Jump> {
        let is_ours = |jump: &&Jump| subject.siblings.iter().chain([range]).any(|code| is_within(code, jump.to));
        self.related(subject)
            .filter(|it| !it.choices.contains(range))
            .flat_map(|it| self.jumps(it))
            .filter(is_ours)
            .collect()
    }

    /// The jumps by which one implementation of `subject` starts another. Its code includes `range`.
    pub fn handovers(&self, subject: &Subject, range: &Range<FileAddress>) -> Vec<&Jump> {
        let is_ours = |jump: &&Jump| subject.siblings.iter().chain([range]).any(|code| code.start == jump.to);
        self.related(subject)
            .filter(|it| it.choices.contains(range))
            .flat_map(|it| self.jumps(it))
            .filter(is_ours)
            .collect()
    }

    /// The resolvers whose code `subject` may share. A function with no siblings is no IFUNC, or too plain for that.
    fn related(&self, subject: &Subject) -> std::slice::Iter<'_, Resolver<'a>> {
        if subject.siblings.is_empty() { [].iter() } else { self.resolvers().iter() }
    }

    fn resolvers(&self) -> &[Resolver<'a>] {
        let resolver = |symbol: &Symbol<'a>| {
            let choices = self.code.implementations(symbol.address).into_iter();
            let choices = choices.filter_map(|start| self.code.extent(start)).collect();
            Resolver { name: symbol.name, choices, jumps: OnceCell::new() }
        };
        self.resolvers.get_or_init(|| {
            let all: Vec<_> = self.code.elf.symbols().filter(|symbol| symbol.kind == SymbolKind::Indirect).collect();
            let aliases = all.chunk_by(|a, b| a.address == b.address);
            aliases.filter_map(|aliases| aliases.iter().min_by_key(|alias| alias.preference())).map(resolver).collect()
        })
    }

    fn jumps<'r>(&self, resolver: &'r Resolver<'_>) -> &'r [Jump] {
        let outward = |choice: &Range<FileAddress>| -> Vec<_> {
            let function = self.code.decode(choice.clone());
            let jumps = function.instructions.iter().filter(|at| !at.is_call_near());
            let jumps =
                jumps.filter_map(|at| Some(Jump { from: choice.clone(), point: passing(at), to: direct_target(at)? }));
            jumps.filter(|jump| !choice.contains(&jump.to)).collect()
        };
        resolver.jumps.get_or_init(|| resolver.choices.iter().flat_map(outward).collect())
    }
}

fn names<'a>(resolvers: impl IntoIterator<Item = &'a Resolver<'a>>) -> Vec<String> {
    let mut names: Vec<String> = resolvers.into_iter().map(|resolver| demangle(resolver.name).into()).collect();
    names.sort_unstable();
    names
}

/// Whether `field` is a joint name, of which `symbol` is a part.
pub(super) fn is_part_of(symbol: &Symbol<'_>, field: &str) -> bool {
    let is_it = |part: &str| part == symbol.name || part.replace('\\', "") == demangle(symbol.name);
    field.contains(JOIN) && field.split(JOIN).any(is_it)
}
