//! One address space: its modules, what the script wants of each, and what has been done to each.
//!
//! Working out what is wanted stops nobody. Bringing the code into line with it is done while every thread is parked.

mod access;
mod additions;
mod breakpoints;
mod drivers;
mod flights;
mod goals;
mod homes;
mod install;
mod matching;
mod parked;
mod plans;
mod positions;
mod roaming;
mod semaphores;
mod slots;
mod syscalls;
mod tails;
mod tasks;
mod undo;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use hashbrown::HashMap;

pub use self::access::Access;
pub use self::breakpoints::Breakpoint;
pub use self::drivers::{Drivers, Scene};
pub use self::goals::{Fallback, Shortfall};
pub use self::install::Outcome;
pub use self::parked::ParkedSpace;
pub use self::plans::Plans;
pub use self::slots::SlotSetup;
use self::syscalls::Syscalls;
pub use self::syscalls::has_probes as has_syscall_probes;
use super::inspection::Inspector;
use super::jump::{Inherited, Span};
use super::script::{Hook, LinkedProbes, SyscallHook};
use super::thread::Thread;
use crate::address::{Address, Point};
use crate::agent::layout::{ANY, LOADER};
use crate::arch::agent::{AGENT, Zone};
use crate::arch::patch::{Patch, Plan, Trampoline};
use crate::elf::{Files, Module};
use crate::os::memory::{CodeMemory, Memory};
use crate::probe::{Description, Name, Probe};
use crate::stack::Walker;

/// What the script wants of a module.
#[derive(Clone, Default)]
struct Wanted {
    hooks: BTreeMap<Point, Rc<Hook>>,
    /// A probe at each point, for messages.
    names: HashMap<Point, Rc<Name>>,
    /// The points of the probes that a description names without a wildcard.
    named: BTreeSet<Point>,
    semaphores: BTreeSet<Address>,
    /// The points that are left out if they cannot jump, each with whether the `syscall` provider depends on it.
    optional: HashMap<Point, bool>,
    steps: tails::Steps,
    /// `None` if no jump is to be made.
    plan: Option<Arc<Plan>>,
}

#[derive(Clone)]
struct Loaded {
    module: Module,
    found: HashMap<Description, Rc<[Probe]>>,
    /// The probes that were last taken from drivers for each description, the points of their questions, and how far the
    /// drivers had come then.
    driven: HashMap<Description, Rc<[Probe]>>,
    questions: Vec<Point>,
    revisions: drivers::Revisions,
    /// That of the script when `wanted` was worked out.
    generation: u64,
    wanted: Rc<Wanted>,
    /// Whether the code is in line with `wanted`.
    current: bool,
    /// While it is not, so many patches at the start of the plan and of `patches` are known to stay, with their hooks.
    settled: usize,
    patches: Vec<Rc<(Patch, Trampoline)>>,
    /// Each semaphore that has been raised, with its value before.
    raised: BTreeMap<Address, u16>,
    arrivals: tails::Arrivals,
}

pub struct Space {
    /// The process whose probes these are. A `vfork` child shares its parent's.
    pub pid: i32,
    /// Live threads, in the order that they came.
    pub threads: Vec<i32>,
    pub text: CodeMemory,
    modules: Vec<Loaded>,
    shared_modules: Rc<[Module]>,
    pub probes: LinkedProbes,
    pub span: Option<Span>,
    /// Set in a forked child until it has a span of its own.
    inherited: Option<Inherited>,
    /// Set in a forked child, until its first look at its modules, if the parent's list of them is sure to be current.
    has_parents_modules: bool,
    /// Whether what an earlier run may have left has been undone.
    recovered: bool,
    /// Why nothing can be injected.
    barred: Option<String>,
    has_go: bool,
    /// False from an `exec` until the new program is let go.
    pub has_run: bool,
    /// By their index in the span, with the address of each.
    pub hooks: HashMap<u32, (u64, Rc<Hook>)>,
    pub breakpoints: HashMap<u64, Breakpoint>,
    /// Whether probes may fire, and how much of the globals the agent may use by itself.
    is_open: bool,
    globals: Access,
    pub walker: Walker,
    pub inspector: Inspector,
    /// The bell's count when the slots were last looked through.
    pub heard: u32,
    pub syscalls: Syscalls,
    pub tasks: tasks::Tasks,
    pub drivers: Drivers,
    /// The helper's own tables of steps.
    pub steps: Rc<[u64]>,
    pub roaming_notes: roaming::Table,
    pub homes: homes::Homes,
    pub flights: flights::Flights,
    /// Each address that a tail call has gone to through a pointer, with that of the code followed for it, or 0.
    destinations: BTreeMap<u64, u64>,
    /// Whether its process has ever had a second thread, as far as [`Self::prepare`] has seen.
    is_threaded: bool,
    /// Whether its threads stop at system calls for the script's sake.
    pub stops_at_syscalls: bool,
    /// Whether its runtime has yet to be asked if the enabled probes can fire.
    pub wants_advice: bool,
}

impl Space {
    pub fn new(pid: i32, tid: i32, files: &Rc<RefCell<Files>>) -> io::Result<Space> {
        Ok(Space {
            pid,
            threads: Vec::new(),
            text: CodeMemory::open(tid)?,
            modules: Vec::new(),
            shared_modules: Rc::default(),
            probes: LinkedProbes::default(),
            span: None,
            inherited: None,
            has_parents_modules: false,
            recovered: false,
            barred: None,
            has_go: false,
            has_run: true,
            hooks: HashMap::new(),
            breakpoints: HashMap::new(),
            is_open: false,
            globals: Access::None,
            walker: Walker::new(pid, files.clone()),
            inspector: Inspector::default(),
            heard: 0,
            syscalls: Syscalls::default(),
            tasks: Default::default(),
            drivers: Drivers::default(),
            steps: Rc::default(),
            roaming_notes: Default::default(),
            homes: Default::default(),
            flights: Default::default(),
            destinations: BTreeMap::new(),
            is_threaded: false,
            stops_at_syscalls: false,
            wants_advice: false,
        })
    }

    /// The copy that a fork has made. It has the parent's patches, but its probes have another pid in their names.
    pub fn forked(&self, pid: i32, files: &Rc<RefCell<Files>>) -> io::Result<Space> {
        let unmatched = |loaded: &Loaded| Loaded { found: HashMap::new(), generation: 0, ..loaded.clone() };
        Ok(Space {
            modules: self.modules.iter().map(unmatched).collect(),
            inherited: self.span.as_ref().map(Span::inherited).or_else(|| self.inherited.clone()),
            has_parents_modules: self.threads.len() == 1 && self.modules.iter().any(Loaded::hooks_loader),
            recovered: self.recovered,
            barred: self.barred.clone(),
            breakpoints: self.breakpoints.clone(),
            stops_at_syscalls: self.stops_at_syscalls,
            syscalls: self.syscalls.forked(),
            drivers: self.drivers.forked(),
            ..Space::new(pid, pid, files)?
        })
    }

    /// A live thread, through which `/proc` shows the space. The process's first thread may have exited.
    fn any_thread(&self) -> i32 {
        self.threads.first().copied().unwrap_or(self.pid)
    }

    pub fn memory(&self) -> Memory {
        Memory(self.any_thread())
    }

    pub fn modules(&self) -> impl Iterator<Item = &Module> {
        self.modules.iter().map(|loaded| &loaded.module).filter(|module| !module.is_vdso())
    }

    /// Whether `thread` is a `vfork` child. Its parent cannot stop until it has gone, so it is given time to go.
    pub fn is_borrowed_by(&self, thread: &Thread) -> bool {
        thread.id.pid != self.pid
    }

    /// Lets probes fire, or keeps them from it.
    pub fn set_open(&mut self, open: bool) {
        self.is_open = open;
        self.publish_gates();
    }

    /// Has the agent hand over the firings that need more of the globals than this. Gives what held before.
    pub fn allow_globals(&mut self, allowed: Access) -> Access {
        let before = std::mem::replace(&mut self.globals, allowed);
        self.publish_gates();
        before
    }

    /// Tells the agent which hooks it may run by itself.
    pub fn publish_gates(&self) {
        let Some(span) = &self.span else { return };
        let globals = self.globals.diverted();
        span.header().closed.store((!self.is_open).into(), SeqCst);
        span.divert(if self.is_open { LOADER | globals } else { ANY });
    }

    /// Whether the system call that ends at `pc` has a hook before it and none after it.
    pub fn lacks_return_at(&self, pc: u64) -> bool {
        let lacks = |hook: &Hook| matches!(hook.syscall, Some(SyscallHook::Before { lacks_return: true }));
        self.hooks.values().any(|(at, hook)| *at == pc && lacks(hook))
    }

    /// Whether its waits have yet to be hooked, which only a process with several threads needs.
    pub fn has_just_become_threaded(&self) -> bool {
        !self.is_threaded && self.syscalls.needs().guards
    }

    /// Whether the threads must be parked for [`Self::install`].
    pub fn is_behind(&self) -> bool {
        self.inherited.is_some() || self.modules.iter().any(|loaded| !loaded.current)
    }

    /// The modules that the last change has left behind. Only a semaphore that cannot be written causes that.
    pub fn unraised(&self) -> impl Iterator<Item = &Module> {
        self.modules.iter().filter(|loaded| !loaded.current).map(|loaded| &loaded.module)
    }

    /// Where `thread`, stopped at `pc`, stands in relation to the agent.
    pub fn zone(&self, thread: &Thread, pc: u64) -> Zone {
        let (Some(span), Some(slot)) = (&self.span, thread.shared_slot()) else { return Zone::Outside };
        if span.vdso.contains(&pc) && slot.firing().is_some() {
            return Zone::Firing;
        }
        AGENT.zone(span.base, pc, slot.deferred.load(Relaxed) != 0)
    }

    fn trampolines(&self) -> impl Iterator<Item = &Trampoline> {
        self.modules.iter().flat_map(|loaded| &loaded.patches).map(|patch| &patch.1)
    }

    /// The program's own address for an instruction that has been moved, for a jump or a breakpoint.
    pub fn original(&self, pc: u64) -> Option<u64> {
        self.span.as_ref().filter(|span| span.journal.has_trampoline_at(pc))?;
        let displaced = || self.breakpoints.iter().find(|(_, breakpoint)| breakpoint.displaced == Some(pc));
        let moved = self.trampolines().find_map(|trampoline| trampoline.original(Address(pc)));
        moved.map(|address| address.0).or_else(|| Some(*displaced()?.0))
    }

    /// Whether `pc` is in code that the helper has written.
    pub fn is_ours(&self, pc: u64) -> bool {
        self.span
            .as_ref()
            .is_some_and(|span| AGENT.extent(span.base).contains(&pc) || span.journal.has_trampoline_at(pc))
    }

    /// Where a thread that slept through a change must go on from.
    pub fn catch_up(&self, pc: u64) -> u64 {
        self.trampolines().find_map(|trampoline| trampoline.enter(Address(pc))).map_or(pc, |address| address.0)
    }

    pub fn has_go(&self) -> bool {
        self.has_go
    }
}
