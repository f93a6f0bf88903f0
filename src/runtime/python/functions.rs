//! Finding the functions of a running interpreter, from outside and without stopping it.
//!
//! A decorator or a registry can hide a function from any walk that starts at `sys.modules`, and the collector's lists
//! change as they are read. So the heap is searched for objects whose type is `function`.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use memchr::memmem::Finder;

use super::dicts::{Dicts, Entry};
use super::protocol::CO_OPTIMIZED;
use super::{LIBRARY, Python, objects};
use crate::elf::Module;
use crate::os::memory::Memory;
use crate::procfs;
use crate::runtime::exported;
use crate::unwind::Reader;

// The same in every release.
const TYPE: u64 = 8;
const SIZE: u64 = 16;
const FUNCTION_GLOBALS: u64 = 16;
const FUNCTION_CODE: u64 = 48;
const CODE_CONSTANTS: u64 = 24;
const CODE_FLAGS: u64 = 48;
const CODE_LOCAL_NAMES: u64 = 96;
const CODE_QUALIFIED_NAME: u64 = 128;

const CHUNK: u64 = 256 << 10;
const MOST_CONSTANTS: u64 = 1 << 20;
const MOST_PARAMETERS: u32 = 255;

/// A function's definition. Every closure that is made from it counts as the same function.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Function {
    /// The `__name__` among its globals. A wrapper's own `__module__` and `__qualname__` may be another function's.
    pub module: Arc<str>,
    /// The qualified name of its code.
    pub name: Arc<str>,
    /// In the order in which they are declared.
    pub parameters: Vec<Arc<str>>,
}

/// Reads the functions of one process.
pub struct Functions<'a> {
    python: Python,
    function_type: u64,
    minor: u64,
    reader: Reader<'a>,
    memory: &'a Memory,
}

impl<'a> Functions<'a> {
    pub fn new(modules: &[Module], memory: &'a Memory) -> Option<Functions<'a>> {
        let (reader, address) = (Reader::new(memory), |symbol| Some(exported(modules, LIBRARY, symbol)?.1));
        let (python, minor) = (Python::find(modules, &reader)?, reader.word(address("Py_Version")?)? >> 16 & 0xff);
        Some(Functions { python, function_type: address("PyFunction_Type")?, minor, reader, memory })
    }

    pub fn string(&self, object: u64) -> Option<Arc<str>> {
        objects::string(object, &self.python.offsets, &self.reader)
    }

    fn is_code(&self, object: u64) -> bool {
        self.reader.pointer(object, TYPE) == Some(self.python.code_type)
    }

    fn parameters(&self, code: u64, flags: u32) -> Option<Vec<Arc<str>>> {
        let counts = code.wrapping_add(self.python.offsets.argument_count);
        let count =
            |offset| self.reader.unsigned(counts.wrapping_add(offset), 4).map(|it| (it as u32).min(MOST_PARAMETERS));
        let (positional, keyword, rest) = (count(0)?, count(8)?, flags >> 2 & 1);
        let names = self.reader.pointer(code, CODE_LOCAL_NAMES)?;
        let name =
            |index: u32| self.string(self.reader.pointer(names, self.python.offsets.items + 8 * u64::from(index))?);
        let mut all: Vec<_> = (0..positional + keyword + rest + (flags >> 3 & 1)).map(name).collect::<Option<_>>()?;
        // `*rest` is kept after the parameters that take only keywords.
        all[positional as usize..(positional + keyword + rest) as usize].rotate_right(rest as usize);
        Some(all)
    }

    /// The function whose code this is, unless it is a module's or a class's.
    pub fn of_code(&self, code: u64, module: &Arc<str>) -> Option<Function> {
        let flags = self.reader.unsigned(code.wrapping_add(CODE_FLAGS), 4)? as u32;
        (flags & CO_OPTIMIZED != 0).then_some(())?;
        let name = self.string(self.reader.pointer(code, CODE_QUALIFIED_NAME)?)?;
        Some(Function { module: module.clone(), name, parameters: self.parameters(code, flags)? })
    }

    fn gather(&self, code: u64, module: &Arc<str>, seen: &mut HashSet<u64>, found: &mut Vec<Function>) {
        let mut unvisited = vec![code];
        while let Some(code) = unvisited.pop() {
            let Some(constants) = self.reader.pointer(code, CODE_CONSTANTS).filter(|_| seen.insert(code)) else {
                continue;
            };
            found.extend(self.of_code(code, module));
            let count = self.reader.pointer(constants, SIZE).unwrap_or(0).min(MOST_CONSTANTS);
            let items =
                (0..count).map_while(|index| self.reader.pointer(constants, self.python.offsets.items + 8 * index));
            unvisited.extend(items.filter(|&item| self.is_code(item)));
        }
    }

    /// The function of `code`, and those that are defined within it.
    pub fn within(&self, code: u64, module: &Arc<str>) -> Vec<Function> {
        let mut found = Vec::new();
        self.gather(code, module, &mut HashSet::new(), &mut found);
        found
    }

    fn module_name(&self, globals: u64) -> Option<Arc<str>> {
        let storage = Dicts { minor: self.minor }.of_dict(globals, &self.reader)?;
        let place =
            storage.place(|entry: &Entry| self.string(entry.key).as_deref() == Some("__name__"), &self.reader)?;
        self.string(self.reader.word(place)?)
    }

    /// The address of each live object whose type is `function`.
    fn objects(&self) -> Vec<u64> {
        let pattern = self.function_type.to_ne_bytes();
        let (finder, mut buffer, mut objects) = (Finder::new(&pattern), vec![0; CHUNK as usize], Vec::new());
        for range in procfs::heap_in_use(self.memory.0) {
            for start in range.clone().step_by(CHUNK as usize) {
                let length = self.memory.read(start, &mut buffer[..(range.end - start).min(CHUNK) as usize]);
                // An object is aligned to 16, and one that has been freed has no references.
                let is_live = |&at: &usize| at % 16 == 8 && buffer[at - 8..at - 4] != [0; 4];
                objects.extend(finder.find_iter(&buffer[..length]).filter(is_live).map(|at| start + at as u64 - TYPE));
            }
        }
        objects
    }

    /// Every function that the process has, in the order of their names.
    pub fn all(&self) -> Vec<Function> {
        let (mut modules, mut seen, mut found) = (HashMap::new(), HashSet::new(), Vec::new());
        for object in self.objects() {
            let code = self.reader.pointer(object, FUNCTION_CODE).filter(|&code| self.is_code(code));
            let Some((code, globals)) = code.zip(self.reader.pointer(object, FUNCTION_GLOBALS)) else { continue };
            let module = modules.entry(globals).or_insert_with(|| self.module_name(globals).unwrap_or_default());
            self.gather(code, module, &mut seen, &mut found);
        }
        found.sort();
        found.dedup_by(|one, other| (&one.module, &one.name) == (&other.module, &other.name));
        found
    }

    /// How many interpreters the process has. It is 0 before the first starts, and after it has ended.
    pub fn interpreters(&self) -> usize {
        self.python.interpreters(&self.reader).count()
    }

    /// Whether any thread is running Python code.
    pub fn has_frames(&self) -> bool {
        let first = |state| self.python.offsets.list.first(state, &mut |address| self.reader.word(address));
        let has_frame = |state| match self.minor {
            11 => first(state).and_then(|record| self.reader.pointer(record, 8)).is_some(),
            _ => first(state).is_some_and(|frame| frame != 0),
        };
        self.python.thread_states(&self.reader).any(has_frame)
    }
}
