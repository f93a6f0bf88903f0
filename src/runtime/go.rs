//! Go: which goroutine a thread is running.
//!
//! The runtime's structures change with each release. Their offsets come from the descriptions of types that it keeps
//! for reflection, which `strip` leaves in place.

use super::{Runtime, TaskThread, Tasks, Unloadable};
use crate::address::FileAddress;
use crate::agent::task::Path;
use crate::arch::code::{Code, ThreadOffset};
use crate::elf::{Elf, Module};
use crate::unwind::Reader;

pub const RUNTIME: Runtime = Runtime { tasks: Some(Goroutines::load), ..Runtime::PLAIN };

/// The size of what every description of a type begins with.
const TYPE_HEAD: u64 = 48;
const MOST_FIELDS: u64 = 256;

struct Goroutines {
    /// Where a thread has its `g`, from the thread pointer.
    g: u64,
    /// The offsets of `g.m`, `m.curg` and `g.goid`. The thread's own `g` is not the goroutine's while it runs C code or
    /// the runtime's on the goroutine's behalf.
    offsets: [u64; 3],
}

fn word(elf: &Elf, address: FileAddress) -> Option<u64> {
    Some(u64::from_le_bytes(elf.bytes(address, 8).try_into().ok()?))
}

/// The offset and the type of a field, in the structure that is described at `structure`.
fn field(elf: &Elf, structure: FileAddress, name: &str) -> Option<(u64, FileAddress)> {
    let (fields, count) = (elf.pointer_at(structure + TYPE_HEAD + 8)?, word(elf, structure + TYPE_HEAD + 16)?);
    // A name is a byte of flags, its length and its characters.
    let spelt = [&[name.len() as u8], name.as_bytes()].concat();
    let is_it =
        |&field: &FileAddress| elf.pointer_at(field).is_some_and(|at| elf.bytes(at + 1, spelt.len() as u64) == spelt);
    let field = (0..count.min(MOST_FIELDS)).map(|index| fields + index * 24).find(is_it)?;
    Some((word(elf, field + 16)?, elf.pointer_at(field + 8)?))
}

impl Goroutines {
    fn load(modules: &[Module], reader: &Reader) -> Result<(Module, Box<dyn Tasks>), Unloadable> {
        let module = modules.iter().find(|module| module.elf.is_go()).ok_or(Unloadable::Absent)?;
        match Goroutines::read(module, reader) {
            Err(Unloadable::Starting) => Err(Unloadable::Starting),
            read => Ok((module.clone(), Box::new(read.ok()))),
        }
    }

    fn read(module: &Module, reader: &Reader) -> Result<Goroutines, Unloadable> {
        let (elf, code) = (&module.elf, Code::new(&module.elf));
        let function = |name| Some(code.decode(code.extent(elf.symbol(name)?.address)?));
        let offsets = |g: FileAddress| {
            // Up to Go 1.18, offsets are stored doubled. This field follows the two words of `stack`.
            let scale = Some(field(elf, g, "stackguard0")?.0 / 16).filter(|&scale| scale != 0)?;
            let (m, pointer) = field(elf, g, "m")?;
            let running = field(elf, elf.pointer_at(pointer + TYPE_HEAD)?, "curg")?.0;
            Some([m, running, field(elf, g, "goid")?.0].map(|offset| offset / scale))
        };
        // This function allocates a `g`, and so names its type.
        let offsets = function("runtime.malg").and_then(|malg| code.mentioned(&malg).into_iter().find_map(offsets));
        let morestack = function("runtime.morestack.abi0").or_else(|| function("runtime.morestack"));
        let g = match morestack.and_then(|function| code.first_thread_local(&function)).ok_or(Unloadable::Unknown)? {
            ThreadOffset::Fixed(offset) => offset,
            ThreadOffset::Stored(at) => reader.pointer(module.address(at).0, 0).ok_or(Unloadable::Starting)?,
        };
        Ok(Goroutines { g, offsets: offsets.ok_or(Unloadable::Unknown)? })
    }
}

impl Tasks for Option<Goroutines> {
    fn are_in_use(&mut self, _: &Reader) -> Result<bool, &'static str> {
        self.as_ref()
            .map(|_| true)
            .ok_or("its Go runtime is not one whose goroutines can be read; build it with Go 1.18 or later")
    }

    fn path(&mut self, thread: TaskThread, reader: &Reader) -> Option<(Path, bool)> {
        let &mut Goroutines { g, offsets } = self.as_mut()?;
        let start = Some(thread.pointer).filter(|&pointer| pointer != 0)?.wrapping_add(g);
        // The first thread may yet change its thread pointer, until it has a `g`.
        Some((Path { guard: start, start, offsets, ..Path::default() }, reader.pointer(start, 0).is_some()))
    }
}
