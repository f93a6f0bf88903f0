//! Mapping the agent, its tables and its slots into a process, and taking them away again.

use std::io;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};

use hashbrown::HashMap;
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE};
use nix::sys::eventfd::EventFd;
use object::pod::bytes_of_slice;

use super::Journal;
use super::bell::Watch;
use crate::agent::layout::*;
use crate::arch::abi::PAGE;
use crate::arch::agent::{self, AGENT};
use crate::arch::inject::{Injector, MEMFD_PATH};
use crate::arch::seccomp;
use crate::os::fence;
use crate::os::memory::CodeMemory;
use crate::procfs::{self, Fields, Mapping};
use crate::tracer::pages::Pages;
use crate::tracer::slot::SlotRef;
use crate::unwind::cache::Cache;
use crate::vm::{GlobalState, Linker};

const SIZE: usize = (GLOBALS + size_of::<GlobalState>()).next_multiple_of(PAGE as usize);
/// Each further mapping of slots holds as many as there are already, within these bounds.
const SLOTS_AT_ONCE: Range<usize> = 8..128;
/// About 20 µs, which is what sleeping and being woken cost.
const SPINS: u64 = 1000;

static CLOCK_OFFSET: LazyLock<Option<u64>> = LazyLock::new(agent::clock_offset);

/// `mmap` in the target. The mappings are large and sparse, so they must neither fill up nor crowd the program out.
fn map(injector: &mut Injector, mut arguments: [u64; 6]) -> io::Result<u64> {
    let ([_, size, protection, flags, ..], status) = (arguments, Fields::status(injector.tid())?);
    let bytes = |field| status.get::<u64>(field).unwrap_or(0) * 1024;
    let limit = procfs::limit(injector.tid(), "Max address space")?.filter(|_| flags & MAP_FIXED as u64 == 0);
    if limit.is_some_and(|limit| size > limit.saturating_sub(bytes("VmSize")) / 8) {
        return Err(io::Error::other("the jump engine would take too much of its limited address space (`ulimit -v`)"));
    }
    if bytes("VmLck") == 0 {
        return injector.call(libc::SYS_mmap, &arguments);
    }
    // After `mlockall`, the kernel fills in every new mapping that can be read.
    arguments[2] = libc::PROT_NONE as u64;
    let address = injector.call(libc::SYS_mmap, &arguments)?;
    injector.call(libc::SYS_munlock, &[address, size])?;
    injector.call(libc::SYS_mprotect, &[address, size, protection]).map(|_| address)
}

pub(super) fn map_code(injector: &mut Injector, address: u64, size: u64, placement: i32) -> io::Result<u64> {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement;
    map(injector, [address, size, (PROT_READ | PROT_EXEC) as u64, flags as u64, u64::MAX, 0])
}

/// Maps a new memfd of `size` bytes from `offset` on, at `address` or anywhere, in both the target and the helper.
fn map_shared(injector: &mut Injector, address: Option<u64>, size: usize, offset: usize) -> io::Result<(u64, Pages)> {
    injector.with_memfd(|injector, descriptor| {
        let pages = Pages::adopt(injector.tid(), descriptor, size)?;
        let (length, flags) = ((size - offset) as u64, MAP_SHARED | address.map_or(0, |_| MAP_FIXED));
        let protection = (PROT_READ | PROT_WRITE) as u64;
        let arguments = [address.unwrap_or(0), length, protection, flags as u64, descriptor, offset as u64];
        let address = map(injector, arguments)?;
        // A core dump would otherwise fill in every page.
        injector.call(libc::SYS_madvise, &[address, length, libc::MADV_DONTDUMP as u64])?;
        Ok((address, pages))
    })
}

fn unmap(injector: &mut Injector, range: &Range<u64>) -> io::Result<()> {
    injector.call(libc::SYS_munmap, &[range.start, range.end - range.start]).map(drop)
}

/// What earlier runs have left in a process.
#[derive(Default)]
pub struct Leftovers {
    /// The base of each span, with its agent's version and its journal.
    pub spans: Vec<(u64, Option<(u64, Journal)>)>,
    /// The slots of a run that was killed.
    pub slots: Vec<Range<u64>>,
}

impl Leftovers {
    pub fn find(mappings: &[Mapping], text: &CodeMemory) -> Leftovers {
        let mut found = Leftovers::default();
        for mapping in mappings.iter().filter(|mapping| mapping.path.as_os_str() == MEMFD_PATH) {
            match mapping.range.start.0.checked_sub(mapping.offset) {
                Some(base) if mapping.offset == HEADER as u64 => found.spans.push((base, Journal::read(text, base))),
                _ => found.slots.push(mapping.range.start.0..mapping.range.end.0),
            }
        }
        found
    }

    /// Whether `pc` is in an agent or a trampoline.
    pub fn runs_at(&self, pc: u64) -> bool {
        self.spans.iter().any(|(base, journal)| {
            pc.wrapping_sub(*base) < CONSTANTS as u64 || journal.iter().any(|found| found.1.has_trampoline_at(pc))
        })
    }
}

/// What a forked child has of its parent's span: the private part, and mappings that it must replace.
#[derive(Clone)]
pub struct Inherited {
    pub base: u64,
    journal: Journal,
    slots: Vec<Range<u64>>,
}

impl From<Inherited> for Leftovers {
    fn from(Inherited { base, journal, slots }: Inherited) -> Leftovers {
        Leftovers { spans: vec![(base, Some((AGENT.version, journal)))], slots }
    }
}

pub struct Span {
    pub base: u64,
    pub journal: Journal,
    pub vdso: Range<u64>,
    /// The header, then the globals.
    region: Arc<Pages>,
    watch: Option<Watch>,
    slots: Vec<Range<u64>>,
    pub free_slots: Vec<SlotRef>,
    stack_cache: Option<(Range<u64>, Rc<Pages>)>,
    image_written: usize,
    lists_written: usize,
    /// Where each list that has been written stands.
    lists: HashMap<Vec<u32>, u32>,
}

impl Span {
    /// Maps a span, or takes over a leftover one. No thread may be in an agent, and nothing fires until [`Self::own`].
    pub fn map(
        injector: &mut Injector,
        text: &CodeMemory,
        mappings: &[Mapping],
        leftovers: Leftovers,
    ) -> io::Result<Span> {
        let usable = |(_, journal): &(u64, Option<(u64, Journal)>)| {
            journal.as_ref().is_none_or(|found| found.0 == AGENT.version)
        };
        let (base, journal, region) = match leftovers.spans.into_iter().find(usable) {
            Some((base, journal)) => {
                let (_, region) = map_shared(injector, Some(base + HEADER as u64), SIZE, HEADER)?;
                (base, journal.map(|found| found.1), region)
            }
            None => {
                // The memfd comes first, so that the next run can recognise whatever a killed one leaves.
                let (base, region) = map_shared(injector, None, SIZE, 0)?;
                map_code(injector, base, HEADER as u64, MAP_FIXED)?;
                (base, None, region)
            }
        };
        leftovers.slots.iter().try_for_each(|range| unmap(injector, range))?;
        if journal.is_none() {
            text.write(base, &AGENT.relocated(base))?;
        }
        let vdso = mappings.iter().find(|mapping| mapping.path.as_os_str() == "[vdso]");
        let vdso = vdso.map_or(0..0, |mapping| mapping.range.start.0..mapping.range.end.0);
        text.write(base + CONSTANTS as u64, bytes_of_slice(&[0, SPINS, agent::counter_is_clock().into(), 0]))?;

        let span = Span {
            base,
            journal: journal.unwrap_or_default(),
            vdso,
            region: Arc::new(region),
            watch: None,
            slots: Vec::new(),
            free_slots: Vec::new(),
            stack_cache: None,
            image_written: 0,
            lists: HashMap::new(),
            lists_written: size_of::<u32>(),
        };
        span.header().divert.store(FENCED, SeqCst);
        span.divert(ANY);
        span.header().closed.store(1, SeqCst);
        span.header().epoch.store(1, SeqCst);
        Ok(span)
    }

    /// Takes the fence out of the process's firings, if [`fence::all_threads`] can stand in for it.
    pub fn unfence(&self, injector: &mut Injector) {
        if !fence::is_available() || !injector.thread().is_ok_and(seccomp::allows_membarrier) {
            return;
        }
        if !Fields::status(injector.tid()).is_ok_and(|status| status.get("Threads") == Some(1)) {
            // Here the call takes some 10 ms. Its thread uses no stack, but must not seem to have another's.
            let _ = injector.clone_at(self.base + AGENT.enlist, fence::THREAD_FLAGS, self.base + GLOBALS as u64);
        } else if injector.call(libc::SYS_membarrier, &[fence::REGISTER, 0, 0]).is_ok() {
            self.header().divert.fetch_and(!FENCED, SeqCst);
        }
    }

    /// A firing that leaves out its fence after this has said no sees all that the helper did before it asked.
    pub fn is_unfenced(&self) -> bool {
        self.header().divert.load(SeqCst) & FENCED == 0
    }

    /// Leaves the hooks with any of these traits to the tracer.
    pub fn divert(&self, traits: u32) {
        self.header().divert.update(SeqCst, SeqCst, |old| old & FENCED | traits | ONE_SITE | WHOLE_FRAME);
    }

    pub fn inherited(&self) -> Inherited {
        Inherited { base: self.base, journal: self.journal.clone(), slots: self.further_mappings().cloned().collect() }
    }

    /// Lets trampolines through to the agent. Every thread must have its slot by now.
    pub fn own(&mut self, ring: &Arc<EventFd>) -> io::Result<()> {
        if self.watch.is_none() {
            self.watch = Some(Watch::start(self.region.clone(), ring.clone())?);
        }
        Ok(())
    }

    /// Makes trampolines fall through, for good.
    pub fn disown(&mut self) {
        self.watch = None;
    }

    pub fn header(&self) -> &Header {
        self.region.get(HEADER)
    }

    pub fn region(&self) -> Arc<Pages> {
        self.region.clone()
    }

    pub fn has_slot_at(&self, address: u64) -> bool {
        self.slots.iter().any(|range| range.contains(&address))
    }

    /// Maps at least `wanted` more slots.
    pub fn add_slots(&mut self, injector: &mut Injector, wanted: usize) -> io::Result<()> {
        let present =
            self.slots.iter().map(|range| (range.end - range.start) as usize).sum::<usize>() / size_of::<Slot>();
        let size = wanted.max(present.clamp(SLOTS_AT_ONCE.start, SLOTS_AT_ONCE.end)) * size_of::<Slot>();
        let (address, pages) = map_shared(injector, None, size, 0)?;
        self.slots.push(address..address + size as u64);
        self.free_slots.extend(SlotRef::shared(pages, address).rev());
        Ok(())
    }

    pub fn has_stack_cache(&self) -> bool {
        self.stack_cache.is_some()
    }

    /// Maps an empty cache of stacks, and lets the agent use it. No thread may be in a firing.
    pub fn add_stack_cache(&mut self, injector: &mut Injector, text: &CodeMemory) -> io::Result<Rc<Pages>> {
        let (address, pages) = map_shared(injector, None, size_of::<Cache>(), 0)?;
        let (_, pages) = self.stack_cache.insert((address..address + pages.len() as u64, Rc::new(pages)));
        let constant = CONSTANTS + std::mem::offset_of!(Constants, stack_cache);
        text.write(self.base + constant as u64, &address.to_ne_bytes()).map(|()| pages.clone())
    }

    /// The shared memory that lies outside the span.
    fn further_mappings(&self) -> impl Iterator<Item = &Range<u64>> {
        self.slots.iter().chain(self.stack_cache.as_ref().map(|(range, _)| range))
    }

    /// Copies what is new of the linker's image, and says what each hook is to run. `hooks` gives the index, the
    /// address, the traits and the sites of each.
    pub fn write_tables<'a>(
        &mut self,
        text: &CodeMemory,
        linker: &Linker,
        hooks: impl Iterator<Item = (u32, u64, u32, &'a [u32])>,
    ) -> io::Result<()> {
        let (mut table, mut lists) = (vec![[0u64; 4]; self.journal.indexes.len()], Vec::<u32>::new());
        const _: () = assert!(size_of::<HookHead>() == size_of::<[u64; 4]>());
        let (image, image_base) = (linker.image(), self.base + IMAGE as u64);
        for (index, pc, traits, sites) in hooks {
            let add = || {
                let offset = self.lists_written + size_of_val(&lists[..]);
                lists.extend([sites.len() as u32].iter().chain(sites));
                offset as u32
            };
            let linked = || sites.iter().filter_map(|&offset| linker.site(offset));
            let whole = if linked().any(|site| site.registers() & !ALWAYS_SAVED != 0) { WHOLE_FRAME } else { 0 };
            let (site, first, one, list) = match *sites {
                [] => (0, 0, 0, 0),
                [only] => (only, linked().next().map_or(0, |site| site.first_offset()), ONE_SITE, 0),
                _ => (0, 0, 0, *self.lists.entry(sites.to_vec()).or_insert_with(add)),
            };
            let [site, first] = [site, first].map(|offset| image_base + u64::from(offset));
            table[index as usize] = [pc, site, first, u64::from(list) << 32 | u64::from(traits | FENCED | whole | one)];
        }
        let lists = bytes_of_slice(&lists);
        if image.len() > HEADER - IMAGE || self.lists_written + lists.len() > IMAGE - LISTS {
            return Err(io::Error::other("the agent's tables are full"));
        }
        text.write(self.base + (IMAGE + self.image_written) as u64, &image[self.image_written..])?;
        text.write(self.base + (LISTS + self.lists_written) as u64, lists)?;
        (self.image_written, self.lists_written) = (image.len(), self.lists_written + lists.len());
        text.write(self.base + HOOKS as u64, bytes_of_slice(table.as_flattened()))
    }

    /// Tells the agent how to read the clock. Unless the processor's counter is the clock, the vDSO may make a system
    /// call for it, so the agent must then keep out of a vDSO that `is_hooked`.
    pub fn write_clock(&self, text: &CodeMemory, is_hooked: bool) -> io::Result<()> {
        let is_usable = !self.vdso.is_empty() && (!is_hooked || agent::counter_is_clock());
        let clock = CLOCK_OFFSET.filter(|_| is_usable).map_or(0, |offset| self.vdso.start + offset);
        text.write(self.base + (CONSTANTS + std::mem::offset_of!(Constants, clock)) as u64, &clock.to_ne_bytes())
    }

    pub fn write_journal(&self, text: &CodeMemory) -> io::Result<()> {
        self.journal.write(text, self.base, AGENT.version)
    }

    /// Gives back the memory of the shared part, which works even where no call can be injected.
    pub fn clear(&self) {
        self.region.clear(HEADER, SIZE - HEADER);
        self.free_slots.iter().for_each(SlotRef::clear);
        self.stack_cache.iter().for_each(|(_, pages)| pages.clear(0, pages.len()));
    }

    /// Unmaps the slots and the globals, and empties the tables. No thread may have a slot any more.
    pub fn unmap(&self, injector: &mut Injector) -> io::Result<()> {
        self.further_mappings().try_for_each(|range| unmap(injector, range))?;
        // A later `mlockall` would otherwise fill in every page of the globals.
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
        let (globals, size) = (self.base + GLOBALS as u64, (SIZE - GLOBALS) as u64);
        injector.call(libc::SYS_mmap, &[globals, size, libc::PROT_NONE as u64, flags as u64, u64::MAX, 0])?;
        let tables = [self.base + HOOKS as u64, (HEADER - HOOKS) as u64, libc::MADV_DONTNEED as u64];
        injector.call(libc::SYS_madvise, &tables).map(drop)
    }
}
