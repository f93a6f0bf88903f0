//! The `pid` provider: the entry, the return and each instruction of any function that has a symbol, and
//! with DWARF the entry of each inlined call and the start of each line.
//!
//! Code that has several names that match is one probe, under the best of them, so a wildcard counts each call once.

mod described;
mod hint;
mod ifunc;
mod inlined;
mod lines;
mod placing;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;

use self::described::Inlined;
use self::ifunc::{Ifuncs, Subject};
use super::{Provider, Searched};
use crate::address::{Address, FileAddress, Point};
use crate::arch::code::{self, Code, Convention};
use crate::elf::{Error, JOIN, Module, Symbol, SymbolKind, demangle, without_clone_suffix};
use crate::probe::description::Glob;
use crate::probe::source::{Call, Occasion, Program, Scope};
use crate::probe::{Description, Name, Passage, Place, Probe, Process, Site};
use crate::vm::{Location, Operand};

/// DTrace's own default limit.
const MOST_PROBES: usize = 250_000;
/// Go's function symbols that nothing calls: its build id, and the frame that marks the end of each stack.
const GO_MARKERS: [&str; 3] = ["go.buildid", "go:buildid", "runtime.goexit"];

/// The function field with which the name field is an address in the process, as in DTrace.
const NO_FUNCTION: &str = "-";

pub struct Pid;

impl Provider for Pid {
    fn names(&self) -> &'static [&'static str] {
        &["pid"]
    }

    fn is_meant(&self, description: &Description) -> bool {
        let rest = description.provider.strip_prefix("pid");
        rest.is_some_and(|rest| rest.bytes().all(|byte| byte.is_ascii_digit() || byte == b'*'))
    }

    fn is_exact(&self, Description { function, name, .. }: &Description) -> bool {
        [function, name].iter().all(|field| matches!(Glob::new(field), Glob::Literal(_)))
    }

    fn has_variables(&self) -> bool {
        true
    }

    fn searches_modules(&self) -> bool {
        true
    }

    fn searches_every_module(&self, description: &Description, process: Process) -> bool {
        is_wanted(description, process)
    }

    fn in_module(&self, description: &Description, process: Process, module: &Module) -> Result<Vec<Probe>, Error> {
        match &*description.function {
            _ if !is_wanted(description, process) => Ok(Vec::new()),
            NO_FUNCTION => Ok(at_address(&description.name, process, module).into_iter().collect()),
            field if lines::parse(field).is_some() => {
                let mut probes = Probes::new(module, process);
                if Glob::new(&description.name).matches(lines::NAME) {
                    probes.add_lines(field);
                }
                Ok(probes.list)
            }
            _ => find(description, process, module),
        }
    }

    fn explain(&self, description: &Description, searched: &Searched) -> String {
        hint::explain(description, searched)
    }
}

/// The probe at the address that `field` gives in hexadecimal, if an instruction of `module` begins there.
fn at_address(field: &str, process: Process, module: &Module) -> Option<Probe> {
    let address = Address(u64::from_str_radix(field.trim_start_matches("0x"), 16).ok()?);
    let (code, place) = (Code::new(&module.elf), Place::Address(address));
    let within = place.point_in(module)?.address;
    let range = code.bounds(within)?;
    offsets(&code, &range, &format!("{:x}", within - range.start), &Glob::Any).first()?;
    let (provider, module) = (format!("pid{}", process.pid), module.name.clone());
    let name = Name { provider, module, function: NO_FUNCTION.into(), name: format!("{:x}", address.0) };
    Some(Probe { name, sites: vec![Site::new(place, Convention::NATIVE.arguments().collect())], signature: None })
}

/// Whether `description` asks for this provider. No wildcard does: it would patch every function of the process.
fn is_wanted(description: &Description, process: Process) -> bool {
    let spelt_out = description.provider.strip_prefix("pid").is_some_and(|pid| pid.parse() == Ok(process.pid));
    let of_family = process.named.is_some() && description.provider.starts_with("pid");
    spelt_out || of_family && description.matches_provider("pid", process)
}

/// Whether a symbol is something that can be called.
fn is_function(symbol: &Symbol<'_>, in_go: bool) -> bool {
    match symbol.kind {
        SymbolKind::Data => false,
        _ if in_go => symbol.size > 0 && !GO_MARKERS.contains(&symbol.name.trim_end_matches(".abi0")),
        _ => !symbol.name.is_empty() && code::cold_owner(symbol.name).is_none(),
    }
}

/// The function of the source that a symbol is a whole copy of: `f` for `f.constprop.0`, but not for `f.part.0`.
fn original(name: &str) -> Option<&str> {
    let original = without_clone_suffix(name);
    let suffix = &name[original.len()..];
    (!suffix.is_empty() && !suffix.contains(".part") && !suffix.contains(".cold")).then_some(original)
}

/// `stands_in` says that its probes have the name of the function that it may be a copy of.
fn call(code: &Code<'_>, symbol: &Symbol<'_>, range: Range<FileAddress>, stands_in: bool) -> Call {
    let has = |kind| symbol.name[without_clone_suffix(symbol.name).len()..].contains(kind);
    let is_clone = has(".constprop") || has(".isra") || has(".part");
    Call {
        convention: if code.elf.is_go() { code.convention_in_go(symbol.name, range.start) } else { Convention::NATIVE },
        code: range,
        is_global: symbol.global,
        is_clone,
        keeps_result: !has(".isra") && !has(".part"),
        stands_in: stands_in && is_clone,
        is_folded: false,
    }
}

fn find(description: &Description, process: Process, module: &Module) -> Result<Vec<Probe>, Error> {
    let in_go = module.elf.is_go();
    let pattern = FunctionPattern::new(&description.function);
    let is_copy = |at: &Symbol<'_>| original(at.name).is_some_and(|original| pattern.matches(original));
    let is_named =
        |at: &Symbol<'_>| pattern.matches(at.name) || is_copy(at) || ifunc::is_part_of(at, &description.function);
    let symbols = module.elf.select(&description.function, |at| is_function(at, in_go) && is_named(at));
    let (name, mut probes) = (Glob::new(&description.name), Probes::new(module, process));
    let program = probes.program.clone();
    let is_literal = matches!(pattern.glob, Glob::Literal(_));
    let find_inlined =
        |named: &[_]| match name.matches("entry") || name.matches("return") && is_literal && !named.is_empty() {
            true => Inlined::find(description, &program, named),
            false => Inlined::default(),
        };
    let only_inlined = symbols.is_empty().then(|| find_inlined(&[]));
    if only_inlined.as_ref().is_some_and(Inlined::is_empty) {
        return Ok(Vec::new());
    }
    let code = Code::new(&module.elf);
    let (ifuncs, mut named) = (Ifuncs::new(&code), Vec::new());
    // A wildcard that matches a copy's own name leaves it that, unless DWARF can tell what has become of its arguments.
    let has_dwarf = || !matches!(pattern.glob, Glob::Any) && module.elf.dwarf().is_ok_and(|dwarf| dwarf.is_some());
    for (range, symbol) in functions(&code, symbols.into_iter()) {
        let mut subject = ifuncs.subject(&symbol, &range);
        let stands_in = is_copy(&symbol) && (!pattern.matches(symbol.name) || has_dwarf());
        let is_folded = symbol.kind != SymbolKind::Indirect && subject.name.contains(JOIN);
        let call = Call { is_folded, ..call(&code, &symbol, range.clone(), stands_in) };
        if stands_in && !is_folded {
            subject.name = demangle(without_clone_suffix(symbol.name)).into();
        }
        named.extend(is_literal.then(|| (Symbol { address: range.start, ..symbol }, subject.name.clone())));
        let Subject { name: function, caveat, siblings } = &subject;
        let convention = call.convention;
        let arguments = match convention {
            Convention::GoAssembly => code.abi0_arguments(&range).into(),
            _ => probes.arguments(convention),
        };
        let site = |point, operands, passage| Site {
            caveats: Vec::from_iter(caveat.clone()),
            passage,
            ..Site::new(Place::Code(point), operands)
        };
        let handovers = ifuncs.handovers(&subject, &range);
        let own_handovers = || handovers.iter().filter(|jump| jump.from == range);
        if name.matches("entry") {
            let entry = code.entry(&range, convention);
            let loops = code.loops(&range, entry, !is_literal);
            let is_shared = !loops.is_empty() || handovers.iter().any(|jump| jump.to == range.start);
            let passage = is_shared.then(|| (Passage::SharedEntry, range.clone()));
            let scope = Some(Scope::new(&program, Occasion::Entry(call.clone())));
            let at_call = |call: code::Call| (call.point, Some((Passage::Call, call.point.address..call.next)));
            let entries = code.midway_calls(&range).map(|calls| Vec::from_iter(calls.into_iter().map(at_call)));
            for (point, passage) in entries.unwrap_or_else(|| vec![(entry, passage)]) {
                probes.add(function, "entry", Site { scope: scope.clone(), ..site(point, arguments.clone(), passage) });
            }
            let loops = loops.into_iter().map(|point| (point, Passage::Loop));
            for (point, passage) in own_handovers().map(|jump| (jump.point, Passage::Handover)).chain(loops) {
                probes.add(function, "entry", site(point, arguments.clone(), Some((passage, range.clone()))));
            }
        }
        // An offset is one in the function itself.
        let offsets =
            if stands_in && is_literal { Vec::new() } else { offsets(&code, &range, &description.name, &name) };
        let own_name = if stands_in && !offsets.is_empty() { demangle(symbol.name) } else { function.into() };
        for (offset, point) in offsets {
            probes.add(&own_name, &format!("{offset:x}"), Site::new(Place::Code(point), arguments.clone()));
        }
        if name.matches("return") && !code.is_endless(range.start) {
            let (lodgers, result) = (ifuncs.lodgers(&subject, &range), code.result(&range, convention));
            let exits = code.exits(&range, siblings).into_iter();
            for exit in exits.filter(|exit| own_handovers().all(|jump| jump.point != exit.point)) {
                let offset = Operand::word(Location::Constant(exit.point.address - range.start));
                let passage = match (exit.is_tail_call, lodgers.is_empty()) {
                    (true, _) => Passage::TailCall,
                    (false, true) => Passage::Return,
                    (false, false) => Passage::SharedReturn,
                };
                let mut site = site(exit.point, [offset, result].into(), Some((passage, range.clone())));
                let occasion = Occasion::Return { call: call.clone(), offset: exit.point.address - range.start };
                site.scope = Some(Scope::new(&program, occasion));
                probes.add(function, "return", site);
            }
            for jump in lodgers.iter().filter(|jump| range.contains(&jump.to)) {
                probes.add(function, "return", site(jump.point, [].into(), Some((Passage::Lodger, jump.from.clone()))));
            }
        }
        if probes.list.len() > MOST_PROBES {
            return Err(Error::TooManyProbes { description: description.to_string(), limit: MOST_PROBES });
        }
    }
    probes.add_inlined(&code, &name, only_inlined.unwrap_or_else(|| find_inlined(&named)));
    Ok(probes.list)
}

/// The code behind `symbols`, in order, each stretch once and with the best of its names.
fn functions<'a>(
    code: &Code<'_>,
    symbols: impl Iterator<Item = Symbol<'a>>,
) -> impl Iterator<Item = (Range<FileAddress>, Symbol<'a>)> {
    let mut named: BTreeMap<FileAddress, Symbol<'a>> = BTreeMap::new();
    for symbol in symbols.filter(|symbol| !code.is_abi_wrapper(symbol.name, symbol.address)) {
        let starts = match symbol.kind {
            SymbolKind::Indirect => code.implementations(symbol.address),
            _ => vec![symbol.address],
        };
        for start in starts {
            let best = named.entry(start).or_insert(symbol);
            let rank = |symbol: &Symbol<'_>| (symbol.kind != SymbolKind::Indirect, symbol.preference());
            if rank(&symbol) < rank(best) {
                *best = symbol;
            }
        }
    }
    named.into_iter().filter_map(move |(start, symbol)| Some((code.extent(start)?, symbol)))
}

/// The instructions whose offsets, in hexadecimal, the name field matches.
fn offsets(code: &Code<'_>, range: &Range<FileAddress>, field: &str, glob: &Glob) -> Vec<(u64, Point)> {
    if ["entry", "return"].contains(&field) {
        return Vec::new();
    }
    let spelt = u64::from_str_radix(field.trim_start_matches("0x"), 16).ok();
    let function = code.decode(range.clone());
    (function.instructions.iter().zip(code.real_instructions(&function)))
        .filter_map(|(instruction, real)| real.then_some(FileAddress(instruction.ip())))
        .map(|address| (address - range.start, Point::reached(address)))
        .filter(|&(offset, _)| spelt.map_or_else(|| glob.matches(&format!("{offset:x}")), |spelt| spelt == offset))
        .collect()
}

/// The probes found so far. Overloads, and the implementations of an IFUNC, are sites of one probe.
struct Probes<'a> {
    module: &'a Module,
    program: Arc<Program>,
    process: Process,
    list: Vec<Probe>,
    positions: HashMap<(String, String), usize>,
    operands: HashMap<Convention, Arc<[Operand]>>,
}

impl<'a> Probes<'a> {
    fn new(module: &'a Module, process: Process) -> Self {
        let (list, positions, operands) = Default::default();
        Probes { module, program: Program::new(module), process, list, positions, operands }
    }

    fn arguments(&mut self, convention: Convention) -> Arc<[Operand]> {
        self.operands.entry(convention).or_insert_with(|| convention.arguments().collect()).clone()
    }

    fn add(&mut self, function: &str, name: &str, site: Site) {
        let position = *self.positions.entry((function.into(), name.into())).or_insert_with(|| {
            let (provider, module) = (format!("pid{}", self.process.pid), self.module.name.clone());
            let name = Name { provider, module, function: function.into(), name: name.into() };
            self.list.push(Probe { name, sites: Vec::new(), signature: None });
            self.list.len() - 1
        });
        self.list[position].sites.push(site);
    }
}

/// The function field, which matches a name as the linker has it or demangled.
struct FunctionPattern<'a> {
    glob: Glob,
    /// A word that a mangled name must hold for its demangled form to match. Demangling all of a JVM's takes a second.
    word: &'a str,
}

impl<'a> FunctionPattern<'a> {
    fn new(field: &'a str) -> Self {
        /// The words that demangling makes up, from abbreviations and from the codes of types and operators.
        const MADE_UP: &str = "std allocator basic_string basic_istream basic_ostream basic_iostream char_traits \
            anonymous namespace operator new delete unsigned signed char short int long float double bool void const \
            volatile wchar_t lambda closure impl shim vtable non virtual thunk override offset transaction clone TLS \
            wrapper initialization function for dyn mut usize isize str u8 u16 u32 u64 u128 i8 i16 i32 i64 i128 f32 f64 as";
        let plain = &field[..field.find(['[', '\\']).unwrap_or(field.len())];
        let words = plain.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
        let word = words.filter(|word| word.len() > 2 && !MADE_UP.contains(word)).max_by_key(|word| word.len());
        Self { glob: Glob::new(field), word: word.unwrap_or("") }
    }

    fn matches(&self, name: &str) -> bool {
        self.glob.matches(name)
            || name.starts_with('_') && name.contains(self.word) && self.glob.matches(&demangle(name))
    }
}
