//! What ``module`name`` means: a global, a constant or a type.

use gimli::{AttributeValue, Operation, constants::*};

use super::types::{self, Forms, RECORDS};
use super::{Lack, Program};
use crate::address::FileAddress;
use crate::arch::abi::THREAD_POINTER;
use crate::elf::dwarf::{self, Entry, Found};
use crate::elf::{Module, Symbol, SymbolKind, demangle, without_clone_suffix};
use crate::lang::{Scoped, Sought, TypeForm};
use crate::probe::wording::{nearest, suggestion};
use crate::vm::{Formula, Global};

/// How many definitions of a type are compared with one another.
const DEFINITIONS: usize = 3;

/// The name, or why the module has nothing of that kind under it.
pub fn look_up(module: &Module, name: &str, sought: Sought) -> Result<Scoped, String> {
    let name = if module.elf.is_go() { name.replace("::", ".") } else { name.into() };
    let search = Search { program: &Program::new(module), forms: Forms { file: module.elf.identity() }, name: &name };
    match sought {
        Sought::Value => search.value(),
        Sought::Typedef => search.ty(&[&[DW_TAG_typedef], &RECORDS, &[DW_TAG_enumeration_type]]),
        Sought::Record => search.ty(&[&RECORDS, &[DW_TAG_typedef]]),
        Sought::Enumeration => search.ty(&[&[DW_TAG_enumeration_type], &[DW_TAG_typedef]]),
    }
    .map_err(|lack| lack.to_string())
}

/// The address of a global in a process that has these modules.
pub fn address_of<'a>(global: &Global, modules: impl Iterator<Item = &'a Module> + Clone) -> Option<Formula> {
    let (module, place) = (modules.clone().find(|it| it.elf.identity() == global.file)?, FileAddress(global.place));
    if global.is_thread_local {
        return module.is_main.then(|| Formula::Register(THREAD_POINTER).plus(global.place));
    }
    // An executable that uses a library's variable has a copy of it, which is then the one that the library uses too.
    let in_executable = |main: &Module| {
        let exported = module
            .elf
            .aliases(place)
            .filter(|it| it.kind == SymbolKind::Data && module.elf.exported(it.name).is_some());
        { exported }.find_map(|alias| main.elf.exported(alias.name)).map(|copy| main.address(copy.address))
    };
    let copy = { modules }.find(|it| it.is_main && !module.is_main).and_then(in_executable);
    Some(Formula::Constant(copy.unwrap_or(module.address(place)).0))
}

struct Search<'a> {
    program: &'a Program,
    forms: Forms,
    name: &'a str,
}

/// The address that a variable's own entry gives it.
fn fixed_address(variable: &Entry) -> dwarf::Result<Option<FileAddress>> {
    let Some(AttributeValue::Exprloc(code)) = variable.own(DW_AT_location) else { return Ok(None) };
    let unit = variable.unit.parsed();
    let mut operations = code.operations(unit.encoding());
    Ok(match (operations.next()?, operations.next()?) {
        (Some(Operation::Address { address }), None) => Some(FileAddress(address)),
        (Some(Operation::AddressIndex { index }), None) => Some(FileAddress(unit.address(index)?)),
        _ => None,
    })
}

impl Search<'_> {
    fn trouble(&self, error: dwarf::Error) -> Lack {
        self.program.trouble(&error)
    }

    fn refuse<T>(&self, why: &str) -> Result<T, Lack> {
        Err(Lack::Unreadable(format!("{} {why}", self.program.module.name)))
    }

    /// The entries that have the qualified `name`, one of `tags` and are `wanted`, as far as there are `enough`.
    fn entries(
        &self,
        (name, tags): (&str, &[DwTag]),
        enough: usize,
        wanted: impl Fn(&Entry) -> dwarf::Result<bool>,
    ) -> Result<Vec<Entry>, Lack> {
        let is_it = |entry: &Entry| {
            let qualified = entry.qualified_name()?.unwrap_or_default().replace("(anonymous namespace)::", "");
            Ok(qualified == name && wanted(entry)?)
        };
        let last = name.rsplit("::").next().unwrap_or(name);
        match self.program.dwarf()?.named(last, tags, enough, is_it) {
            Found { entries, trouble: Some(error) } if entries.is_empty() => Err(self.trouble(error)),
            found => Ok(found.entries),
        }
    }

    /// The first list of `tags` that gives anything is taken.
    fn ty(&self, tags: &[&[DwTag]]) -> Result<Scoped, Lack> {
        for tags in tags {
            let entries = self.entries((self.name, tags), DEFINITIONS, |entry| Ok(!entry.flag(DW_AT_declaration)))?;
            let forms =
                entries.into_iter().map(|entry| self.forms.of(Some(entry), 0).map_err(|error| self.trouble(error)));
            let mut forms = forms.collect::<Result<Vec<_>, _>>()?;
            let digests = forms.iter().map(types::digest).collect::<Result<Vec<_>, _>>().map_err(Lack::Unreadable)?;
            if digests.iter().any(|digest| *digest != digests[0]) {
                return self.refuse(&format!(
                    "has several types called `{}`; declare the one that is meant in the script",
                    self.name
                ));
            } else if !forms.is_empty() {
                return Ok(Scoped::Type(forms.swap_remove(0)));
            }
        }
        self.refuse(&format!("has no type `{}`; a compiler leaves out the types that no variable has", self.name))
    }

    fn value(&self) -> Result<Scoped, Lack> {
        let (Module { elf, is_main, .. }, name) = (&self.program.module, self.name);
        let last = name.rsplit("::").next().unwrap_or(name);
        let is_it = |symbol: &Symbol<'_>| {
            symbol.name.contains(last)
                && demangle(without_clone_suffix(symbol.name)).replace("(anonymous namespace)::", "") == name
        };
        let mut symbols = elf.select(&format!("`{name}"), is_it);
        let has_global = symbols.iter().any(|symbol| symbol.global);
        symbols.retain(|symbol| symbol.global == has_global);
        symbols.dedup_by_key(|symbol| symbol.address);
        let global = |place, is_thread_local| Global { file: self.forms.file, place, is_thread_local };
        match (&symbols[..], &elf.thread_locals(name)[..]) {
            ([symbol], _) => self.typed(global(symbol.address.0, false), Some(symbol)),
            ([], &[offset]) => match elf.thread_block_offset().filter(|_| *is_main) {
                Some(block) => self.typed(global(block.wrapping_add(offset), true), None),
                None => self.refuse(&format!(
                    "keeps `{name}` for each thread; only an executable's such variables can be read"
                )),
            },
            ([], []) => self.without_symbol(),
            _ => self.refuse(&format!(
                "has several variables called `{name}`; read the one that is meant at a `line` probe, or by its address"
            )),
        }
    }

    fn typed(&self, global: Global, symbol: Option<&Symbol<'_>>) -> Result<Scoped, Lack> {
        let elf = &self.program.module.elf;
        let aliases = symbol.into_iter().flat_map(|symbol| elf.aliases(symbol.address)).map(|alias| alias.name);
        let is_global = symbol.is_some_and(|it| it.global);
        let has_place = |entry: &Entry| match fixed_address(entry)? {
            Some(address) => Ok(address.0 == global.place),
            None if global.is_thread_local => Ok(entry.own(DW_AT_location).is_some()),
            None => Ok(is_global && entry.inherited_flag(DW_AT_external)? && types::size(entry.ty()?, 0)? > 0),
        };
        // After link-time optimisation, the entry that has the address has no name and is in another unit.
        let defines = |entry: &Entry| Ok(entry.own(DW_AT_location).is_none() && !entry.flag(DW_AT_declaration));
        let mut lack = format!("the DWARF of {} leaves it out", self.program.module.name);
        for name in [self.name].into_iter().chain(aliases.filter(|alias| *alias != self.name)) {
            let sought = (name, &[DW_TAG_variable, DW_TAG_member][..]);
            let only_definition = || {
                self.entries(sought, 2, defines)
                    .map(|all| Vec::from_iter(all.first().filter(|_| all.len() == 1).cloned()))
            };
            match self
                .entries(sought, 1, has_place)
                .and_then(|all| if all.is_empty() { only_definition() } else { Ok(all) })
            {
                Ok(entries) if entries.is_empty() => {}
                Ok(entries) => return Ok(Scoped::Global(global, Ok(self.form(&entries[entries.len() - 1])?))),
                Err(Lack::Undescribed(why)) => lack = why,
                Err(other) => return Err(other),
            }
        }
        Ok(Scoped::Global(global, Err(lack)))
    }

    fn form(&self, variable: &Entry) -> Result<TypeForm, Lack> {
        variable.ty().and_then(|ty| self.forms.of(ty, 0)).map_err(|error| self.trouble(error))
    }

    /// An enumerator, a constant, or a static variable of a function, whose symbol has a name of the compiler's choosing.
    fn without_symbol(&self) -> Result<Scoped, Lack> {
        let (elf, name) = (&self.program.module.elf, self.name);
        let hint = || {
            let data = elf.symbols().filter(|symbol| symbol.kind == SymbolKind::Data);
            let names = Vec::from_iter(data.map(|symbol| demangle(symbol.name)));
            suggestion(&nearest(name, names.iter().map(AsRef::as_ref)))
        };
        let defines = |entry: &Entry| Ok(!entry.flag(DW_AT_declaration) || types::constant(entry).is_some());
        let entries = match self.entries((name, &[DW_TAG_enumerator, DW_TAG_variable, DW_TAG_member]), 1, defines) {
            Err(Lack::Undescribed(why)) if hint().is_empty() => {
                return self.refuse(&format!("has no symbol `{name}`, and {why}"));
            }
            Err(Lack::Undescribed(_)) => Vec::new(),
            entries => entries?,
        };
        let Some(entry) = entries.first() else {
            return self.refuse(&format!("has no variable or constant `{name}`{}", hint()));
        };
        let address = fixed_address(entry).map_err(|error| self.trouble(error))?.filter(|address| address.0 != 0);
        match (types::constant(entry), address) {
            (Some(value), _) if entry.tag() == DW_TAG_enumerator => {
                let form = entry.parent().and_then(|ty| self.forms.of(ty, 0)).map_err(|error| self.trouble(error))?;
                Ok(Scoped::Constant(value, form))
            }
            (Some(value), _) => Ok(Scoped::Constant(value, self.form(entry)?)),
            (_, Some(FileAddress(place))) => Ok(Scoped::Global(
                Global { file: self.forms.file, place, is_thread_local: false },
                Ok(self.form(entry)?),
            )),
            _ => self.refuse(&format!("has no `{name}`, since the compiler did not keep it; build with -Og or -O0")),
        }
    }
}
