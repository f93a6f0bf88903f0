//! Finding a place for each trampoline, or finding it already there.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::ops::Range;

use super::journal::{Area, Written};
use super::mapping::map_code;
use super::placement::{self, Growth};
use super::span::Span;
use crate::address::{Address, Point, When};
use crate::arch::abi::PAGE;
use crate::arch::agent::AGENT;
use crate::arch::inject::Injector;
use crate::arch::patch::{DISPLACED_SIZE, FILTER_OFFSET, FILTER_SIZE, Instruction, Patch, Trampoline};
use crate::elf::Module;
use crate::os::memory::CodeMemory;
use crate::procfs::{self, Stat};

pub const NO_MEMORY_NEARBY: &str = "no free memory lies within a jump of its code";
const SMALLEST_AREA: u64 = 64 << 10;
const ALIGNMENT: u64 = 16;
/// An area begins with the address of the agent and the filter of system calls.
const AREA_HEAD: u64 = FILTER_OFFSET + FILTER_SIZE as u64;

fn digest(code: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    code.hash(&mut hasher);
    hasher.finish()
}

fn extent(module: &Module) -> Range<u64> {
    module.extent().start.0..module.extent().end.0
}

impl Area {
    fn range(&self) -> Range<u64> {
        self.start..self.start.saturating_add(self.size)
    }

    fn has_room(&self, module: &Module, size: u64) -> bool {
        self.size.saturating_sub(self.used) >= size && placement::reaches(&self.range(), &extent(module))
    }

    /// Maps an area near `module`, with room for `size` bytes or else for as many as can be had. `is_new` says that the
    /// program has yet to run its first instruction.
    pub fn map(injector: &mut Injector, module: &Module, size: u64, is_new: bool) -> io::Result<Area> {
        let (tid, size) = (injector.tid(), (size + AREA_HEAD).next_multiple_of(SMALLEST_AREA));
        let growth =
            Growth { heap_start: Stat::of(tid)?.heap_start, stack_limit: procfs::limit(tid, "Max stack size")? };
        let mappings = procfs::mappings(tid)?;
        let near = |size| Some((placement::near(&mappings, &growth, &extent(module), size)?, size));
        if is_new
            && near(size).is_none()
            && let Some(start) = take_from_heap(injector, module, size)?
        {
            return Ok(Area { start: map_code(injector, start, size, libc::MAP_FIXED)?, size, used: AREA_HEAD });
        }
        let halves = std::iter::successors(Some(size), |&size| {
            (size > SMALLEST_AREA).then(|| (size / 2).next_multiple_of(SMALLEST_AREA))
        });
        let (address, size) = halves.into_iter().find_map(near).ok_or_else(|| io::Error::other(NO_MEMORY_NEARBY))?;
        Ok(Area { start: map_code(injector, address, size, libc::MAP_FIXED_NOREPLACE)?, size, used: AREA_HEAD })
    }
}

/// Moves the heap of a program that has not begun up by `size` bytes, and gives where it was. A large program that is
/// not position-independent has only a few megabytes below it, and its heap may need all that lies above.
fn take_from_heap(injector: &mut Injector, module: &Module, size: u64) -> io::Result<Option<u64>> {
    let start = injector.call(libc::SYS_brk, &[0])?.next_multiple_of(PAGE);
    let end = start.saturating_add(size);
    let is_taken = placement::reaches(&(start..end), &extent(module)) && injector.call(libc::SYS_brk, &[end])? == end;
    Ok(is_taken.then_some(start))
}

/// New code, gathered so that it takes few writes.
#[derive(Default)]
pub struct Batch(Vec<(u64, Vec<u8>)>);

impl Batch {
    fn add(&mut self, at: u64, code: &[u8]) {
        match self.0.last_mut() {
            Some((start, bytes)) if (*start + bytes.len() as u64).next_multiple_of(ALIGNMENT) == at => {
                bytes.resize((at - *start) as usize, 0);
                bytes.extend(code);
            }
            _ => self.0.push((at, code.to_vec())),
        }
    }

    pub fn write(self, text: &CodeMemory) -> io::Result<()> {
        self.0.iter().try_for_each(|(at, code)| text.write(*at, code))
    }
}

impl Span {
    /// The index of the hook at `point`.
    pub fn index(&mut self, module: &Module, point: Point) -> io::Result<u32> {
        self.index_at(module.address(point.address), point.when)
    }

    pub fn index_at(&mut self, address: Address, when: When) -> io::Result<u32> {
        self.journal.index((address.0, when as u8))
    }

    /// Frees what a module had that has been unloaded.
    pub fn forget(&mut self, module: &Module) {
        self.journal.forget(extent(module), AREA_HEAD);
    }

    pub fn add_area(&mut self, text: &CodeMemory, area: Area) -> io::Result<()> {
        text.write(area.start, &(self.base + AGENT.enter).to_ne_bytes())?;
        self.journal.areas.push(area);
        Ok(())
    }

    /// Tells the trampolines which system calls need their hooks.
    pub fn write_filter(&self, text: &CodeMemory, filter: &[u8; FILTER_SIZE]) -> io::Result<()> {
        self.journal.areas.iter().try_for_each(|area| text.write(area.start.wrapping_add(FILTER_OFFSET), filter))
    }

    /// What `make` gives for an address and its area's cell: where that code already stands, or else in an area with
    /// `size` bytes of room. `None` if there is no such area.
    fn place<T>(
        &mut self,
        (module, key, size): (&Module, Address, usize),
        batch: &mut Batch,
        make: impl Fn(Address, Address) -> io::Result<T>,
        code: fn(&T) -> &[u8],
    ) -> io::Result<Option<(u64, T)>> {
        let (areas, written) = (&mut self.journal.areas, self.journal.written.entry(key.0).or_default());
        for known in written.iter() {
            let Some(area) = areas.iter().find(|area| area.range().contains(&known.at)) else { continue };
            match make(Address(known.at), Address(area.start)) {
                Ok(made) if digest(code(&made)) == known.digest => return Ok(Some((known.at, made))),
                _ => {}
            }
        }
        let Some(area) = areas.iter_mut().find(|area| area.has_room(module, size as u64)) else { return Ok(None) };
        let at = area.start + area.used;
        let made = make(Address(at), Address(area.start))?;
        let size = code(&made).len().next_multiple_of(ALIGNMENT as usize) as u32;
        area.used += u64::from(size);
        batch.add(at, code(&made));
        written.push(Written { at, size, digest: digest(code(&made)) });
        Ok(Some((at, made)))
    }

    /// The trampoline for `patch`; `None` if an area must be added first.
    pub fn trampoline(&mut self, module: &Module, patch: &Patch, batch: &mut Batch) -> io::Result<Option<Trampoline>> {
        let indexes: Vec<u32> =
            patch.points().iter().map(|&point| self.index(module, point)).collect::<Result<_, _>>()?;
        let key = (module, module.address(patch.points()[0].address), patch.size());
        let emit = |at, cell| patch.emit(module.bias, at, cell, &indexes).map_err(io::Error::other);
        Ok(self.place(key, batch, emit, |trampoline| &trampoline.code)?.map(|(_, trampoline)| trampoline))
    }

    /// The address of a copy of the instruction under a breakpoint; `None` if an area must be added first.
    pub fn displaced(
        &mut self,
        module: &Module,
        instruction: &Instruction,
        batch: &mut Batch,
    ) -> io::Result<Option<u64>> {
        let displace = |at, _| instruction.displace(at).map_err(io::Error::other);
        Ok(self.place((module, instruction.end(), DISPLACED_SIZE), batch, displace, |code| code)?.map(|(at, _)| at))
    }
}
