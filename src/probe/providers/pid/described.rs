//! The probes that only DWARF can place: the entries of inlined calls, and lines.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use gimli::constants::DW_AT_artificial;

use super::placing::Spot;
use super::{FunctionPattern, Probes, inlined, lines};
use crate::arch::code::{Code, Convention};
use crate::elf::dwarf::{self, Entry, Found, Word};
use crate::elf::{Symbol, demangle};
use crate::probe::description::Glob;
use crate::probe::source::{Occasion, Program, Scope};
use crate::probe::wording::quoted;
use crate::probe::{Caveat, Description, Place, Site};

const DOUBT: &str = "some probes are on lines or inlined calls in optimised code. Their counts can differ from the \
                     source's where the compiler has merged or moved that code; at -O0 they cannot";

pub(super) fn told(text: String) -> Caveat {
    Caveat { argument: None, fatal: false, text: text.into() }
}

/// The inlined calls of the functions that a description names, each with the name of its probe.
#[derive(Default)]
pub(super) struct Inlined {
    calls: Vec<(String, Entry)>,
    pub trouble: Option<dwarf::Error>,
}

impl Inlined {
    /// `functions` are those that have matched by their symbols, each with the name of its probe.
    pub fn find(description: &Description, program: &Program, functions: &[(Symbol<'_>, String)]) -> Inlined {
        let (module, field) = (&program.module, &description.function);
        // The dynamic linker has inline functions called `malloc` and `free`, which only pass the call on.
        let is_meant = !module.elf.is_dynamic_linker() || description.names_module(module);
        let Some(word) = inlined::word(&demangle(field)).filter(|_| is_meant) else { return Inlined::default() };
        let dwarf = match module.elf.dwarf() {
            Ok(Some(dwarf)) => dwarf,
            other => return Inlined { calls: Vec::new(), trouble: other.err() },
        };
        // DWARF knows a C function by only one of its names.
        let mut aliases = BTreeMap::new();
        for (symbol, probe) in functions.iter().filter(|_| matches!(word, Word::Whole(_))) {
            let names = module.elf.aliases(symbol.address).map(|alias| alias.name).filter(|it| demangle(it) == *it);
            aliases.extend(names.filter(|name| !name.contains('.')).map(|name| (name, probe)));
        }
        let others = aliases.keys().map(|&name| Word::Whole(name.into())).filter(|other| *other != word);
        let (words, pattern) = (Vec::from_iter(others.chain([word.clone()])), FunctionPattern::new(field));
        // A C++ function may have overloads that are only ever inlined.
        let is_c = !module.elf.is_go() && functions.iter().all(|(symbol, _)| demangle(symbol.name) == symbol.name);
        let only = Vec::from_iter(functions.iter().filter(|_| is_c).map(|(symbol, _)| symbol.address));
        let probe_of = |call: &Entry| {
            let (name, linked) = (call.function_name()?, call.linkage_name()?);
            // The wrappers of _FORTIFY_SOURCE have the names of the functions that they call.
            let is_wrapper = call.inherited_flag(DW_AT_artificial)? && !name.contains("::");
            let matches = pattern.glob.matches(&name) || linked.is_some_and(|linked| linked == *field);
            let probe = aliases.get(&*name).map(|&probe| probe.clone()).or(matches.then_some(name));
            dwarf::Result::Ok(probe.filter(|_| !is_wrapper))
        };
        let Found { entries, trouble } =
            dwarf.inlined_calls((field, &only), &words, |call| Ok(probe_of(call)?.is_some()));
        Inlined {
            calls: entries.into_iter().filter_map(|call| Some((probe_of(&call).ok()??, call))).collect(),
            trouble,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.calls.is_empty()
    }
}

impl Probes<'_> {
    fn add_spot(&mut self, code: &Code<'_>, (function, name): (&str, &str), spot: &Spot, occasion: Occasion) {
        let Some(point) = spot.point(code) else { return };
        let convention = if self.module.elf.is_go() { Convention::Go } else { Convention::NATIVE };
        let (scope, caveats) =
            (Some(Scope::new(&self.program, occasion)), Vec::from_iter(spot.is_doubtful.then(|| told(DOUBT.into()))));
        let site = Site { scope, caveats, ..Site::new(Place::Code(point), self.arguments(convention)) };
        self.add(function, name, site);
    }

    /// Adds the entries of the `inlined` calls if `name` matches those, and tells the probes so far what they miss.
    pub fn add_inlined(&mut self, code: &Code<'_>, name: &Glob, Inlined { calls, mut trouble }: Inlined) {
        let (mut by_host, mut found) = (BTreeMap::<_, (Entry, Vec<Entry>)>::new(), BTreeSet::new());
        for (probe, call) in calls {
            match inlined::host(&call) {
                Ok(Some(host)) => by_host.entry((probe, host.id())).or_insert((host, Vec::new())).1.push(call),
                other => trouble = trouble.or(other.err()),
            }
        }
        let mut seen = BTreeSet::new();
        for ((probe, _), (host, calls)) in by_host {
            let starts = inlined::starts(code, &host, &calls).map_err(|error| trouble.get_or_insert(error));
            // Each unit that has an inline function may describe the one copy that the linker has kept.
            let new =
                Vec::from_iter(starts.into_iter().flatten().filter(|it| !seen.contains(&(probe.clone(), it.spot.at))));
            for start in new {
                seen.insert((probe.clone(), start.spot.at));
                found.insert(probe.clone());
                if name.matches("entry") {
                    self.add_spot(code, (&probe, "entry"), &start.spot, start.occasion);
                }
            }
        }
        let module = &self.module.name;
        for probe in &mut self.list {
            let function = &probe.name.function;
            let text = match &trouble {
                Some(error) if probe.name.name == "entry" => {
                    format!("calls that were inlined in {module} may be missed, because {error}")
                }
                _ if probe.name.name == "return" && found.contains(function) => {
                    format!("some calls of `{function}` were inlined, and those fire `entry` but no `return`")
                }
                _ => continue,
            };
            probe.sites[0].caveats.push(told(text));
        }
    }

    pub fn add_lines(&mut self, field: &str) {
        let (Some((file, line)), Ok(Some(dwarf))) = (lines::parse(field), self.module.elf.dwarf()) else { return };
        let (elf, program) = (Arc::clone(&self.module.elf), self.program.clone());
        let code = Code::new(&elf);
        let starts = lines::starts(&dwarf, &code, file, line).unwrap_or_default();
        let paths = BTreeSet::from_iter(starts.iter().map(|start| start.path.clone()));
        let is_one_file = paths.iter().map(|path| lines::normalised(path)).collect::<BTreeSet<_>>().len() <= 1;
        for lines::Start { spot, function, owner, .. } in starts {
            let symbol = elf.symbol_at(spot.at.address).filter(|symbol| symbol.address == spot.at.address);
            // At a function's first line, its frame is not made yet, and its variables are its parameters.
            match symbol.zip(code.extent(spot.at.address)).filter(|_| owner.id() == function.id() && spot.is_first()) {
                Some((symbol, range)) => {
                    let call = super::call(&code, &symbol, range, false);
                    let place = Place::Code(code.entry(&call.code, call.convention));
                    let site = Site::new(place, self.arguments(call.convention));
                    self.add(
                        field,
                        lines::NAME,
                        Site { scope: Some(Scope::new(&program, Occasion::Entry(call))), ..site },
                    );
                }
                None => self.add_spot(
                    &code,
                    (field, lines::NAME),
                    &spot,
                    Occasion::Line { function, owner, at: spot.at, line },
                ),
            }
        }
        if let Some(probe) = self.list.first_mut().filter(|_| !is_one_file) {
            let text =
                format!("`{field}` is in {}, and fires in each; give more of the path to mean one", quoted(&paths));
            probe.sites[0].caveats.push(told(text));
        }
    }
}
