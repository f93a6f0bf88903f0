//! The object that `-G` writes: every semaphore and signature, and the functions that older-style objects call.
//!
//! Such an object fires a probe by calling `__dtrace_PROVIDER___NAME`. That function is defined here as a site whose
//! operands are where the calling convention puts them, so the objects themselves are never rewritten.

use std::fs;
use std::path::PathBuf;

use hashbrown::HashSet;
use object::write::{Comdat, Object, Relocation, SectionId, Symbol, SymbolId, SymbolSection};
use object::{
    BinaryFormat, ComdatKind, Endianness, Object as _, ObjectSymbol, RelocationFlags, SectionFlags, SectionKind,
    SymbolFlags, SymbolKind, SymbolScope, elf,
};

use super::definition::{Class, Probe};
use super::{Error, site};
use crate::arch::elf::{ABSOLUTE, ARCHITECTURE, DISTANCE, KEEP};
use crate::arch::sdt::{self, LEAF_CIE};
use crate::probe::{STUB as FIRE, catalogue};

const IS_ENABLED: &str = "__dtraceenabled_";

fn function(prefix: &str, probe: &Probe) -> String {
    format!("{prefix}{}___{}", probe.provider(), probe.name)
}

/// The older-style functions that `objects` call.
fn called(probes: &[Probe], objects: &[PathBuf]) -> Result<HashSet<String>, Error> {
    let declared: HashSet<_> = probes.iter().flat_map(|probe| [FIRE, IS_ENABLED].map(|p| function(p, probe))).collect();
    let providers: HashSet<_> = probes.iter().map(Probe::provider).collect();
    let mut called = HashSet::new();
    for path in objects {
        let bytes = fs::read(path).map_err(|source| Error::Read { path: path.clone(), source })?;
        let file = object::File::parse(&*bytes).ok().filter(|file| file.architecture() == ARCHITECTURE);
        let is_lto = file.as_ref().is_some_and(|file| file.symbol_by_name("__gnu_lto_slim").is_some());
        if is_lto || bytes.starts_with(b"!<arch>\n") || bytes.starts_with(b"BC\xc0\xde") {
            // Archives and code for link-time optimization hold the names as plain text, outside any ELF symbol table.
            for start in memchr::memmem::find_iter(&bytes, "__dtrace") {
                called.extend(declared.iter().filter(|name| bytes[start..].starts_with(name.as_bytes())).cloned());
            }
            continue;
        }
        let file = file.ok_or_else(|| Error::NotAnObject(path.clone()))?;
        for name in file.symbols().filter(ObjectSymbol::is_undefined).filter_map(|symbol| symbol.name().ok()) {
            let probe = name.strip_prefix(FIRE).or(name.strip_prefix(IS_ENABLED)).and_then(|end| end.split_once("___"));
            if declared.contains(name) {
                called.insert(name.to_owned());
            } else if probe.is_some_and(|(provider, _)| providers.contains(provider)) {
                // Another provider's calls are left to another run of -G.
                return Err(Error::UndeclaredProbe { path: path.clone(), symbol: name.escape_debug().to_string() });
            }
        }
    }
    Ok(called)
}

/// Where a called function finds its arguments, in a note's syntax.
fn operands(probe: &Probe) -> String {
    let classes = || probe.parameters.iter().map(|(_, class)| class);
    let places = sdt::argument_places(classes().map(|class| matches!(class, Class::Float { .. })));
    classes().zip(places).map(|(class, place)| format!("{}@{place}", class.size())).collect::<Vec<_>>().join(" ")
}

struct Writer(Object<'static>);

impl Writer {
    fn section(&mut self, name: &str, kind: SectionKind) -> SectionId {
        self.0.add_section(Vec::new(), name.into(), kind)
    }

    /// Appends `data` under a weak, hidden name.
    fn define(&mut self, name: &str, kind: SymbolKind, section: SectionId, data: &[u8], align: u64) -> (SymbolId, u64) {
        let value = self.0.append_section_data(section, data, align);
        let symbol = self.0.add_symbol(Symbol {
            name: name.into(),
            value,
            size: data.len() as u64,
            kind,
            scope: SymbolScope::Linkage,
            weak: true,
            section: SymbolSection::Section(section),
            flags: SymbolFlags::None,
        });
        (symbol, value)
    }

    fn relocate(
        &mut self,
        section: SectionId,
        offset: u64,
        r_type: elf::RelocationType,
        symbol: SymbolId,
        addend: i64,
    ) {
        let relocation = Relocation { offset, symbol, addend, flags: RelocationFlags::Elf { r_type } };
        self.0.add_relocation(section, relocation).expect("a relocation of this processor");
    }

    /// Defines the older-style functions in `called`, with their notes and what an unwinder needs to pass them.
    fn functions(&mut self, probes: &[Probe], semaphores: &[SymbolId], called: &HashSet<String>) {
        let text = self.section(".text", SectionKind::Text);
        let text_start = self.0.section_symbol(text);
        let notes = self.section(".note.stapsdt", SectionKind::Note);
        let base_section = self.section(".stapsdt.base", SectionKind::ReadOnlyData);
        self.0.section_mut(base_section).flags =
            SectionFlags::Elf { sh_type: elf::SHT_PROGBITS, sh_flags: elf::SHF_ALLOC | elf::SHF_GROUP };
        let (base, _) = self.define(site::BASE, SymbolKind::Data, base_section, &[0], 1);
        let symbol = self.0.section_symbol(base_section);
        self.0.add_comdat(Comdat { kind: ComdatKind::Any, symbol, sections: vec![base_section] });

        for (probe, &semaphore) in probes.iter().zip(semaphores) {
            let name = function(IS_ENABLED, probe);
            if called.contains(&name) {
                let (code, fixups) = sdt::semaphore_function();
                let (_, start) = self.define(&name, SymbolKind::Text, text, &code, 16);
                for fixup in fixups {
                    self.relocate(text, start + fixup.offset, fixup.kind, semaphore, fixup.addend);
                }
            }
            let name = function(FIRE, probe);
            if called.contains(&name) {
                let (code, site) = sdt::site_function();
                let (_, start) = self.define(&name, SymbolKind::Text, text, &code, 16);
                let strings = format!("{}\0{}\0{}\0", probe.provider(), probe.name, operands(probe));
                let header = [8, 24 + strings.len() as u32, site::NOTE_TYPE].map(u32::to_le_bytes);
                let mut note = [header.as_flattened(), b"stapsdt\0", &[0; 24], strings.as_bytes()].concat();
                note.resize(note.len().next_multiple_of(4), 0);
                let addresses = self.0.append_section_data(notes, &note, 4) + 20;
                self.relocate(notes, addresses, ABSOLUTE, text_start, (start + site) as i64);
                for (offset, symbol) in [(8, base), (16, semaphore)] {
                    self.relocate(notes, addresses + offset, ABSOLUTE, symbol, 0);
                    self.relocate(text, start, KEEP, symbol, 0);
                }
            }
        }

        let frames = self.section(".eh_frame", SectionKind::ReadOnlyData);
        let size = self.0.section(text).data().len() as u32;
        let fde = [20, LEAF_CIE.len() as u32 + 4, 0, size, 0, 0].map(u32::to_le_bytes);
        self.0.append_section_data(frames, &[&LEAF_CIE, fde.as_flattened()].concat(), 8);
        self.relocate(frames, LEAF_CIE.len() as u64 + 8, DISTANCE, text_start, 0);
    }
}

pub(super) fn write(probes: &[Probe], objects: &[PathBuf]) -> Result<Vec<u8>, Error> {
    let called = called(probes, objects)?;
    for (probe, symbol) in probes.iter().map(|probe| (probe, function(FIRE, probe))) {
        let foreign = probe.parameters.iter().find(|(parameter, _)| parameter.is_foreign);
        if let Some((parameter, _)) = foreign.filter(|_| called.contains(&symbol)) {
            return Err(Error::UnknownSize { symbol, c_type: parameter.c_type.clone() });
        }
    }
    let mut writer = Writer(Object::new(BinaryFormat::Elf, ARCHITECTURE, Endianness::Little));
    // Without this section, linking the object would give the program an executable stack.
    writer.section(".note.GNU-stack", SectionKind::Other);
    sdt::keep_protections(&mut writer.0);

    let data = writer.section(".probes", SectionKind::Data);
    let records = writer.section(catalogue::SECTION, SectionKind::OtherString);
    let mut semaphores = Vec::new();
    for probe in probes {
        semaphores.push(writer.define(&probe.semaphore(), SymbolKind::Data, data, &[0; 2], 2).0);
        writer.0.append_section_data(records, (probe.record() + "\0").as_bytes(), 1);
    }
    if !called.is_empty() {
        writer.functions(probes, &semaphores, &called);
    }
    Ok(writer.0.write().expect("a well-formed object"))
}
