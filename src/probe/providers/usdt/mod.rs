//! The providers that programs define themselves, with `sys/sdt.h` or a provider file.
//!
//! As in DTrace, a probe is a name in a function: its sites in one function are one probe. An older-style probe is a
//! call of a stub that holds the note, so its sites are those calls.

mod hint;

use std::borrow::Cow;
use std::cell::LazyCell;

use hashbrown::HashMap;

pub use self::hint::should_have_probes;
use super::{Provider, Searched};
use crate::address::{Address, FileAddress, Point};
use crate::arch::code::{self, Call};
use crate::elf::{Elf, Error, JOIN, Module, SdtNote, SourceFunction};
use crate::probe::catalogue::{self, Signature};
use crate::probe::description::Glob;
use crate::probe::{Caveat, Description, Name, Place, Probe, Process, Site};
use crate::vm::{Location, Operand};

/// What begins the name of the function that an older-style probe calls.
pub const STUB: &str = "__dtrace_";

/// Where a note's probe fires.
struct Spot<'a> {
    function: Cow<'a, SourceFunction>,
    point: Point,
    /// The note describes the stack as it will be once the instruction here has called the stub.
    is_call: bool,
}

pub struct Usdt;

impl Provider for Usdt {
    fn names(&self) -> &'static [&'static str] {
        &[]
    }

    fn searches_modules(&self) -> bool {
        true
    }

    fn in_module(&self, description: &Description, process: Process, module: &Module) -> Result<Vec<Probe>, Error> {
        find(description, process, module)
    }

    fn explain(&self, description: &Description, searched: &Searched) -> String {
        hint::explain(description, searched)
    }
}

fn find(description: &Description, process: Process, module: &Module) -> Result<Vec<Probe>, Error> {
    let (function, name) = (Glob::new(&description.function), description.name_glob());
    let own_signatures = LazyCell::new(|| {
        let section = module.elf.section(catalogue::SECTION);
        section.map(|section| catalogue::parse(&String::from_utf8_lossy(section.data))).unwrap_or_default()
    });
    let callers = LazyCell::new(|| stub_callers(&module.elf));
    let mut providers = HashMap::new();
    let mut positions = HashMap::new();
    let mut probes: Vec<Probe> = Vec::new();
    let notes = Vec::from_iter(module.elf.sdt_notes().iter().filter(|note| {
        let matches_provider = || description.matches_provider(&note.provider, process);
        *providers.entry(&note.provider).or_insert_with(matches_provider) && name.matches(&note.name)
    }));
    module.elf.expect_lookups(notes.iter().map(|note| note.site));
    for note in notes {
        let holder = note.function(&module.elf);
        let calls = holder.linked.starts_with(STUB).then(|| callers.get(&holder.start)).flatten();
        for place in places(&module.elf, note, calls.map_or(&[], Vec::as_slice)) {
            let SourceFunction { linked, demangled, .. } = &*place.function;
            if !function.matches(demangled)
                && !function.matches(linked)
                && !demangled.split(JOIN).any(|part| function.matches(part))
            {
                continue;
            }
            let position = *positions.entry((&note.provider, demangled.clone(), &note.name)).or_insert_with(|| {
                let name = Name {
                    provider: format!("{}{}", note.provider, process.pid),
                    module: module.name.clone(),
                    function: demangled.clone(),
                    name: note.name.clone(),
                };
                probes.push(Probe { name, sites: Vec::new(), signature: signature(&own_signatures, note) });
                probes.len() - 1
            });
            let site = site(module, note, &place, &probes[position]);
            probes[position].sites.push(site);
        }
    }
    Ok(probes)
}

fn stub_callers(elf: &Elf) -> HashMap<FileAddress, Vec<Call>> {
    let stubs = elf.sdt_notes().iter().map(|note| note.function(elf)).filter(|at| at.linked.starts_with(STUB));
    let starts: Vec<_> = stubs.filter(|stub| elf.exported(&stub.linked).is_none()).map(|stub| stub.start).collect();
    code::Code::new(elf).callers(&starts)
}

/// The `calls` of the stub that holds `note`, or else the note's own site.
fn places<'a>(elf: &Elf, note: &'a SdtNote, calls: &[Call]) -> Vec<Spot<'a>> {
    if calls.is_empty() {
        let function = Cow::Borrowed(note.function(elf));
        return vec![Spot { function, point: Point::reached(note.site), is_call: false }];
    }
    let place = |call: &Call| {
        let Call { point, pushes_return, .. } = *call;
        Spot { function: Cow::Owned(SourceFunction::at(elf, point.address)), point, is_call: pushes_return }
    };
    calls.iter().map(place).collect()
}

fn signature(own: &[Signature], note: &SdtNote) -> Option<Cow<'static, Signature>> {
    let own = own.iter().find(|signature| signature.provider == note.provider && signature.is_named(&note.name));
    let built_in = || catalogue::lookup(&note.provider, &note.name, note.operands.matches('@').count());
    own.cloned().map(Cow::Owned).or_else(|| built_in().map(Cow::Borrowed))
}

fn site(module: &Module, note: &SdtNote, place: &Spot, probe: &Probe) -> Site {
    let mut caveats = Vec::new();
    let parsed = code::parse_operands(&note.operands, &|name| symbol(module, name));
    let operands = parsed.into_iter().enumerate().map(|(index, operand)| {
        operand.unwrap_or_else(|reason| {
            let text = format!("arg{index} of {} cannot be read: {reason}", probe.name).into();
            caveats.push(Caveat { argument: Some(index), fatal: true, text });
            Operand::word(Location::Unreadable)
        })
    });
    let operands = operands.map(|operand| if place.is_call { code::before_call(operand) } else { operand }).collect();
    let companion = probe.signature.as_ref().and_then(|signature| signature.companion.as_ref());
    let companions = companion.into_iter().flat_map(|name| {
        module.elf.sdt_notes().iter().filter(move |other| other.provider == note.provider && other.name == *name)
    });
    let mut semaphores: Vec<_> =
        companions.chain([note]).filter_map(|note| Some(module.address(note.semaphore?))).collect();
    // A flag that the program tests each time can be raised in the same way.
    let flag = probe.signature.as_ref().and_then(|signature| signature.raised_flag());
    semaphores.extend(flag.and_then(|flag| module.elf.symbol(flag)).map(|flag| module.address(flag.address)));
    semaphores.sort_unstable();
    semaphores.dedup();
    Site { semaphores, caveats, ..Site::new(Place::Code(place.point), operands) }
}

fn symbol(module: &Module, name: &str) -> Result<Address, String> {
    if name.starts_with(".L") {
        return Err(format!(
            "the assembler keeps no symbol for a label such as `{name}`, so the file does not say where the value is; \
             build with -DSTAP_SDT_ARG_CONSTRAINT=nr, which passes it in a register"
        ));
    }
    let (name, mut addresses): (_, Box<dyn Iterator<Item = Address>>) = match name.split_once('@') {
        Some((name, kind)) => {
            let block = if kind == "tpoff" { module.elf.thread_block_offset().unwrap_or(0) } else { 0 };
            (name, Box::new(module.elf.thread_locals(name).into_iter().map(move |at| Address(at.wrapping_add(block)))))
        }
        None => (name, Box::new(module.elf.symbols_called(name).map(|it| module.address(it.address)))),
    };
    let path = module.path.display();
    let Some(address) = addresses.next() else {
        return Err(format!("the symbol `{name}` is stripped from {path}; install its debug symbols"));
    };
    if addresses.any(|other| other != address) {
        return Err(format!("{path} has several static variables called `{name}`; give them different names"));
    }
    Ok(address)
}
