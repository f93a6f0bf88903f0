//! The code that a process has mapped, with the unwind rule and the name of each address that has been asked about.
//!
//! It keeps itself current: an address in no known mapping causes a new scan, and so does a library whose headers are
//! no longer where they were.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;

use super::perf_map::PerfMap;
use crate::address::Address;
use crate::arch::elf::DYNAMIC_LINKER;
use crate::elf::{Files, Module, demangle, open_regular, vdso};
use crate::events::Frame;
use crate::procfs::{Mapping, mappings, own_id};
use crate::unwind::{Cursor, Detail, Evidence, Reader, cfi, go};

/// How long a mapping that is no module is believed not to have been replaced by one.
const TRUSTED_FOR: Duration = Duration::from_secs(1);
/// Enough of a file's start to hold its program headers and its build id.
const HEADERS: u64 = 1024;
const JIT: &str = "[jit]";

pub enum Rule {
    Cfi(cfi::Rule),
    Go(go::Rule),
}

pub struct CodeMap {
    pid: i32,
    /// A thread that was alive lately. `/proc` shows no mappings for a first thread that has exited.
    tid: i32,
    /// The process has gone, and its id may be another's by now.
    is_final: bool,
    files: Rc<RefCell<Files>>,
    /// In the order of their addresses.
    modules: Vec<Loaded>,
    /// The same modules, to be lent out. The list is replaced only when they change.
    pub shared: Rc<[Module]>,
    /// rdtrace's own libraries, which the mappings do not show.
    pub libraries: Vec<Module>,
    mappings: Vec<Mapping>,
    /// When the mappings were read, unless the modules have changed since.
    scanned: Option<Instant>,
    /// Counts walks, so that each check of the process is made once in each.
    walk: u64,
    scanned_in: u64,
    perf_file: Option<File>,
    perf_path: Option<String>,
    perf_map: PerfMap,
    perf_map_read_in: u64,
}

struct Loaded {
    module: Module,
    name: Arc<str>,
    extent: Range<u64>,
    /// What the module began with in memory, unless it can never be unloaded.
    headers: Option<Vec<u8>>,
    checked_in: u64,
    /// This is read when an address is first found to have no rule in `.eh_frame`.
    debug_frames: Option<cfi::DebugFrames>,
    rules: HashMap<u64, Option<Rule>>,
    functions: HashMap<u64, Option<(u64, Arc<str>)>>,
}

impl CodeMap {
    pub fn new(pid: i32, files: Rc<RefCell<Files>>) -> CodeMap {
        CodeMap {
            pid,
            tid: pid,
            is_final: false,
            files,
            modules: Vec::new(),
            shared: Rc::default(),
            libraries: Vec::new(),
            mappings: Vec::new(),
            scanned: None,
            walk: 0,
            scanned_in: 0,
            perf_file: None,
            perf_path: None,
            perf_map: PerfMap::default(),
            perf_map_read_in: 0,
        }
    }

    /// Notes that the process may have changed since the last question.
    pub fn begin_walk(&mut self, tid: Option<i32>) {
        self.walk += 1;
        self.tid = tid.unwrap_or(self.tid);
    }

    /// Reads the mappings again, once in a walk. If the process has gone, the last ones are kept.
    fn scan(&mut self, reader: &Reader) {
        if self.is_final || std::mem::replace(&mut self.scanned_in, self.walk) == self.walk {
            return;
        }
        let read = |id| Some((self.files.borrow_mut().modules(id).ok()?.loaded, mappings(id).ok()?));
        let found = [self.pid, self.tid].into_iter().filter_map(read).find(|(_, mappings)| !mappings.is_empty());
        let Some((mut modules, mappings)) = found else { return };
        if let Some(mapping) = mappings.iter().find(|mapping| mapping.path == Path::new(vdso::NAME)) {
            modules.extend(Module::vdso_at(mapping.range.start));
        }
        modules.extend(self.libraries.iter().cloned());
        self.replace_modules(modules, reader);
        self.mappings = mappings;
        self.scanned = Some(Instant::now());
    }

    /// Takes modules that have just been found, which spares reading the mappings at each `dlopen`.
    pub fn adopt(&mut self, modules: impl Iterator<Item = Module>, reader: &Reader) {
        if self.mappings.is_empty() {
            return self.scan(reader);
        }
        let vdso = self.shared.iter().find(|module| module.is_vdso()).cloned();
        self.replace_modules(modules.chain(vdso).collect(), reader);
        self.scanned = None;
    }

    /// Reads the mappings and the perf map for the last time.
    pub fn take_last_look(&mut self, reader: &Reader) {
        self.scan(reader);
        self.perf_map();
    }

    /// Keeps what is known now for good.
    pub fn make_final(&mut self) {
        (self.is_final, self.perf_file) = (true, None);
    }

    fn replace_modules(&mut self, modules: Vec<Module>, reader: &Reader) {
        let (mut old, mut changed) = (std::mem::take(&mut self.modules), false);
        for module in modules {
            let kept = old.iter().position(|loaded| loaded.module.same(&module)).map(|index| old.swap_remove(index));
            changed |= kept.is_none();
            let mut loaded = kept.unwrap_or_else(|| Loaded::new(module));
            loaded.headers = loaded.read_headers(reader);
            loaded.checked_in = self.walk;
            self.modules.push(loaded);
        }
        self.modules.sort_by_key(|loaded| loaded.extent.start);
        if changed || !old.is_empty() {
            self.shared = self.modules.iter().map(|loaded| loaded.module.clone()).collect();
        }
    }

    fn index_of(&self, address: u64) -> Option<usize> {
        let index = self.modules.partition_point(|loaded| loaded.extent.start <= address).checked_sub(1)?;
        self.modules[index].extent.contains(&address).then_some(index)
    }

    fn mapping_at(&self, address: u64) -> Option<&Mapping> {
        let mapping = self.mappings.get(self.mappings.partition_point(|mapping| mapping.range.end.0 <= address))?;
        mapping.range.contains(&Address(address)).then_some(mapping)
    }

    fn module_at(&mut self, address: u64, reader: &Reader) -> Option<&mut Loaded> {
        let current = match self.index_of(address) {
            Some(index) => {
                let loaded = &mut self.modules[index];
                std::mem::replace(&mut loaded.checked_in, self.walk) == self.walk
                    || loaded.headers == loaded.read_headers(reader)
            }
            None => {
                let is_fresh = self.scanned.is_some_and(|scanned| scanned.elapsed() < TRUSTED_FOR);
                let is_known = self.mapping_at(address).is_some_and(|mapping| mapping.executable);
                // A new library may lie where data was, but it would be readable.
                is_fresh && (is_known || reader.array::<1>(address).is_none())
            }
        };
        if !current {
            self.scan(reader);
        }
        self.index_of(address).map(|index| &mut self.modules[index])
    }

    pub fn is_in_module(&mut self, address: u64, reader: &Reader) -> bool {
        self.module_at(address, reader).is_some()
    }

    /// Memory that tells the module at `address` from another. The dynamic linker announces the libraries that it unloads,
    /// but a program may also map code by itself.
    pub fn identity(&mut self, address: u64, reader: &Reader) -> Option<Evidence> {
        let Loaded { module, extent, headers, .. } = self.module_at(address, reader)?;
        let build_id =
            module.elf.section_range(".note.gnu.build-id").filter(|note| module.elf.segment_at(note.start).is_some());
        let marks = match build_id.map(|note| module.address(note.end).0 & !7) {
            Some(end) => end.wrapping_sub(8)..end,
            None => extent.start..extent.start + HEADERS,
        };
        Some(headers.is_some().then_some(marks).into_iter().collect())
    }

    pub fn is_code(&mut self, address: u64, reader: &Reader) -> bool {
        self.module_at(address, reader);
        if self.scanned.is_none() {
            self.scan(reader);
        }
        self.mapping_at(address).is_some_and(|mapping| mapping.executable)
    }

    /// What a module's tables say of the frame at `cursor`.
    pub fn rule(&mut self, cursor: &Cursor, reader: &Reader) -> Option<&Rule> {
        let Loaded { module, debug_frames, rules, .. } = self.module_at(cursor.inside(), reader)?;
        let find = || {
            let (elf, address) = (&module.elf, module.file_address(Address(cursor.inside())));
            let for_debuggers = || debug_frames.get_or_insert_with(|| cfi::DebugFrames::read(elf)).rule(address);
            let cfi = || cfi::Rule::find(elf, address).or_else(for_debuggers);
            go::Rule::find(elf, address).map(Rule::Go).or_else(|| cfi().map(Rule::Cfi))
        };
        rules.entry(cursor.inside()).or_insert_with(find).as_ref()
    }

    /// Names `address` after the function that holds `inside`.
    pub fn name(&mut self, address: u64, inside: u64, detail: Detail, reader: &Reader) -> Frame {
        let named = |module, start: u64, function: &Arc<str>| match detail {
            Detail::Module => Frame::Module(module),
            Detail::Function => Frame::Native { module, function: function.clone(), offset: 0 },
            Detail::Address => {
                Frame::Native { module, function: function.clone(), offset: address.wrapping_sub(start) }
            }
        };
        let Some(Loaded { module, name, functions, .. }) = self.module_at(inside, reader) else {
            let function = self.perf_map().function_at(inside);
            return function.map_or(Frame::Address(address), |(start, function)| named(JIT.into(), start, function));
        };
        if detail == Detail::Module {
            return Frame::Module(name.clone());
        }
        let find = || {
            let symbol = module.elf.symbol_at(module.file_address(Address(inside)))?;
            Some((module.address(symbol.address).0, demangle(symbol.name).into()))
        };
        match functions.entry(inside).or_insert_with(find) {
            Some((start, function)) => named(name.clone(), *start, function),
            None => Frame::Unnamed { module: name.clone(), address: module.file_address(Address(address)).0 },
        }
    }

    fn perf_map(&mut self) -> &PerfMap {
        if !self.is_final && std::mem::replace(&mut self.perf_map_read_in, self.walk) != self.walk {
            let pid = self.pid;
            let path = || format!("/proc/{pid}/root/tmp/perf-{}.map", own_id(pid).unwrap_or(pid));
            if self.perf_file.is_none() {
                self.perf_file = open_regular(Path::new(self.perf_path.get_or_insert_with(path))).ok();
            }
            if let Some(file) = &self.perf_file {
                self.perf_map.refresh(file);
            }
        }
        &self.perf_map
    }
}

impl Loaded {
    fn new(module: Module) -> Loaded {
        let Range { start, end } = module.extent();
        let (rules, functions) = Default::default();
        let name = module.name.as_str().into();
        Loaded {
            module,
            name,
            extent: start.0..end.0,
            headers: None,
            checked_in: 0,
            debug_frames: None,
            rules,
            functions,
        }
    }

    fn read_headers(&self, reader: &Reader) -> Option<Vec<u8>> {
        let stays = self.module.is_main || ["libc.so.6", DYNAMIC_LINKER, vdso::NAME].contains(&&*self.name);
        if stays { None } else { reader.bytes(self.extent.start, HEADERS) }
    }
}
