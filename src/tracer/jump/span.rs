//! Mapping the agent, its tables and its slots into a process, and taking them away again.

use std::collections::BTreeMap;
use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, LazyLock};

use nix::sys::eventfd::EventFd;
use nix::sys::resource::{Resource, getrlimit};
use object::pod::bytes_of_slice;

use super::bell::Watch;
use super::mapping::{self, map_code, map_shared};
use super::registrar::Registrar;
use super::shelves::Mapper;
use super::tables::Tables;
use super::{Inherited, Journal, Leftovers, Pool};
use crate::agent::layout::*;
use crate::arch::agent::{self, AGENT};
use crate::arch::inject::Injector;
use crate::arch::seccomp;
use crate::elf::vdso;
use crate::os::fence;
use crate::os::memory::CodeMemory;
use crate::procfs::Fields;
use crate::tracer::pages::Pages;
use crate::unwind::cache::Cache;
use crate::vm::{GlobalStore, Sizes};

/// The length of the pool's file, of which only what is used is ever mapped or given memory.
const FILE_BYTES: u64 = 1 << 36;
/// About 20 µs, which is what sleeping and being woken cost.
const SPINS: u64 = 1000;

static CLOCK_OFFSET: LazyLock<Option<u64>> = LazyLock::new(vdso::clock_offset);

pub struct Span {
    pub base: u64,
    pub journal: Journal,
    pub vdso: Range<u64>,
    /// The span's shared part, at the offsets that it has in the span.
    region: Arc<Pages>,
    watch: Option<Watch>,
    pub pool: Pool,
    /// The process's copy of the globals, which it uses while they are lent to it.
    pub globals: Rc<GlobalStore>,
    /// What the slots that are ready have been prepared for.
    pub sizes: Sizes,
    /// The cache of stacks and the table of facts, each by the offset of its address among the constants.
    shared: BTreeMap<usize, (Range<u64>, Rc<Pages>)>,
    pub(super) tables: Tables,
    pub registrar: Option<Registrar>,
}

impl Span {
    /// Maps a span, or takes over a leftover one. No thread may be in an agent, and nothing fires until [`Self::own`].
    pub fn map(pid: i32, injector: &mut Injector, text: &CodeMemory, leftovers: Leftovers) -> io::Result<Span> {
        let usable = |(_, journal): &(u64, Option<(u64, Journal)>)| {
            journal.as_ref().is_none_or(|found| found.0 == AGENT.version)
        };
        // These go first, since they are recognised by the header that is about to be replaced. But a killed helper's
        // threads end in any order, so a child could then run while its parent's header still led its firings to them.
        let (first, last) =
            if leftovers.is_live { (Vec::new(), leftovers.slots) } else { (leftovers.slots, Vec::new()) };
        mapping::unmap(injector, first)?;
        // The helper sets the file's length, and would get SIGXFSZ for going past its own limit.
        let file_size = getrlimit(Resource::RLIMIT_FSIZE)?.0.min(FILE_BYTES);
        let (base, journal, region) = match leftovers.spans.into_iter().find(usable) {
            Some((base, journal)) => {
                let (_, region) = map_shared(injector, Some(base + HEADER as u64), file_size, HEADER..SPAN_BYTES)?;
                (base, journal.map(|found| found.1), region)
            }
            None => {
                // The memfd comes first, so that the next run can recognise whatever a killed one leaves.
                let (base, region) = map_shared(injector, None, file_size, 0..SPAN_BYTES)?;
                map_code(injector, base, HEADER as u64, libc::MAP_FIXED)?;
                (base, None, region)
            }
        };
        mapping::unmap(injector, last)?;
        if journal.is_none() {
            text.write(base, &AGENT.relocated(base))?;
        }
        text.write(
            base + CONSTANTS as u64,
            bytes_of_slice(&[
                0,
                SPINS,
                agent::counter_is_clock().into(),
                agent::thread_pointer_is_readable().into(),
                0,
            ]),
        )?;

        text.write(base + (CONSTANTS + offset_of!(Constants, facts)) as u64, &[0; 8])?;
        let region = Arc::new(region);
        let span = Span {
            base,
            journal: journal.unwrap_or_default(),
            vdso: leftovers.vdso,
            pool: Pool::new(pid, region.clone(), base, POOL, file_size),
            globals: Rc::new(GlobalStore::mirrored(region.block(GLOBALS..POOL, base + GLOBALS as u64, ()))),
            region,
            watch: None,
            sizes: Sizes::default(),
            shared: BTreeMap::new(),
            tables: Tables::default(),
            registrar: None,
        };
        span.header().divert.store(if leftovers.is_unfenced { 0 } else { FENCED }, SeqCst);
        span.divert(ANY);
        span.header().closed.store(1, SeqCst);
        span.header().epoch.store(1, SeqCst);
        Ok(span)
    }

    /// Takes the fence out of the process's firings, if [`fence::all_threads`] can stand in for it.
    pub fn unfence(&mut self, pid: i32, injector: &mut Injector) {
        if self.is_unfenced() || !fence::is_available() || !injector.thread().is_ok_and(seccomp::allows_membarrier) {
            return;
        }
        if !Fields::status(injector.tid()).is_ok_and(|status| status.get("Threads") == Some(1)) {
            // Here the call takes some 10 ms. Its thread uses no stack, but must not seem to have another's.
            let started = injector.clone_at(self.base + AGENT.enlist, fence::THREAD_FLAGS, self.base + POOL as u64);
            self.registrar = started.ok().map(|own_id| Registrar::new(pid, own_id as i32));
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
        Inherited {
            base: self.base,
            journal: self.journal.clone(),
            slots: self.further_mappings(),
            vdso: self.vdso.clone(),
            is_unfenced: self.is_unfenced(),
        }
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

    pub fn has_slot_at(&self, address: u64) -> bool {
        address.wrapping_sub(self.base) < SPAN_BYTES as u64 || self.pool.has_mapped(address)
    }

    /// Maps more of the pool if it has no room for `bytes`.
    pub fn make_room(&self, injector: &mut Injector, bytes: usize) -> io::Result<()> {
        self.pool.make_room(bytes, |extension| mapping::extend(injector, extension))
    }

    pub fn has_stack_cache(&self) -> bool {
        self.shared.contains_key(&offset_of!(Constants, stack_cache))
    }

    /// Maps an empty cache of stacks, and lets the agent use it. No thread may be in a firing.
    pub fn add_stack_cache(&mut self, injector: &mut Injector, text: &CodeMemory) -> io::Result<Rc<Pages>> {
        self.add_shared(injector, text, offset_of!(Constants, stack_cache), size_of::<Cache>())
    }

    /// Does the same for an empty table of facts.
    pub fn add_facts(&mut self, injector: &mut Injector, text: &CodeMemory) -> io::Result<Rc<Pages>> {
        self.add_shared(injector, text, offset_of!(Constants, facts), size_of::<crate::agent::facts::Table>())
    }

    fn add_shared(
        &mut self,
        injector: &mut Injector,
        text: &CodeMemory,
        constant: usize,
        bytes: usize,
    ) -> io::Result<Rc<Pages>> {
        let (address, pages) = map_shared(injector, None, bytes as u64, 0..bytes)?;
        let pages = Rc::new(pages);
        self.shared.insert(constant, (address..address + bytes as u64, pages.clone()));
        self.pool.set_aside(self.shared.values().map(|(_, pages)| pages.len()).sum());
        text.write(self.base + (CONSTANTS + constant) as u64, &address.to_ne_bytes()).map(|()| pages)
    }

    /// The shared memory that lies outside the span.
    fn further_mappings(&self) -> Vec<Range<u64>> {
        self.pool.mappings().into_iter().chain(self.shared.values().map(|(range, _)| range.clone())).collect()
    }

    /// The address space that releasing the process would give back.
    pub fn further_bytes(&self) -> u64 {
        self.further_mappings().iter().map(|range| range.end - range.start).sum()
    }

    /// Tells the agent how to read the clock. Unless the processor's counter is the clock, the vDSO may make a system
    /// call for it, so the agent must then keep out of a vDSO that `is_hooked`.
    pub fn write_clock(&self, text: &CodeMemory, is_hooked: bool) -> io::Result<()> {
        let is_usable = !self.vdso.is_empty() && (!is_hooked || agent::counter_is_clock());
        let clock = CLOCK_OFFSET.filter(|_| is_usable).map_or(0, |offset| self.vdso.start + offset);
        text.write(self.base + (CONSTANTS + offset_of!(Constants, clock)) as u64, &clock.to_ne_bytes())
    }

    pub fn write_journal(&mut self, text: &CodeMemory, map: Mapper) -> io::Result<()> {
        self.journal.write(text, self.base, AGENT.version, map)
    }

    /// Gives back the memory of the shared part, which works even where no call can be injected.
    pub fn clear(&self) {
        self.pool.clear();
        self.shared.values().for_each(|(_, pages)| _ = pages.clear(0..pages.len()));
    }

    /// Unmaps all but the span, the trampolines and the journal. No thread may have a slot any more.
    pub fn unmap(&mut self, injector: &mut Injector) -> io::Result<()> {
        mapping::unmap(injector, [self.journal.shelves.abandon(), self.further_mappings()].concat())
    }
}
