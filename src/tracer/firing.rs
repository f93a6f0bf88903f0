//! Running the VM in the helper: for a stopped thread, for one that has handed its firing over, or for no thread.

use std::cell::{OnceCell, RefCell};
use std::sync::atomic::Ordering::Relaxed;

use nix::time::ClockId;

use super::gathering::Source;
use super::inspection::ThreadName;
use super::requests::Services;
use super::script::Hook;
use super::tracees::{Phase, tasks};
use crate::arch::abi::{General, PAGE, PC};
use crate::arch::code::Convention;
use crate::events::Loss;
use crate::os::memory::Memory;
use crate::os::ptrace::Stopped;
use crate::os::{nanoseconds, now};
use crate::probe::{Derivation, Derived, Trigger};
use crate::vm::{self, Builtin, Fact, Fault, Host, Linker, Name, Need, Private, Request, STRUCTURE_BYTES};

/// Most strings are shorter, and a read costs more the more it copies.
const FIRST_READ: usize = 256;

/// What has been seen of a thread at a sample. It serves for every sample until the thread runs again.
pub struct Glimpse {
    /// The letter of its state.
    state: char,
    /// The answers to requests about its stack.
    answers: RefCell<Vec<(Request, u64)>>,
    /// Its name, once a firing has asked for that.
    name: OnceCell<ThreadName>,
    /// The name that it had at the reading before.
    former_name: Option<ThreadName>,
}

impl Glimpse {
    pub fn new(state: char, answers: Vec<(Request, u64)>) -> Glimpse {
        Glimpse { state, answers: answers.into(), name: OnceCell::new(), former_name: None }
    }

    pub fn name(&self) -> Option<&ThreadName> {
        self.name.get()
    }

    pub fn forget_name(&mut self) {
        self.former_name = self.name.take().or(self.former_name.take());
    }
}

/// What a firing knows besides its thread's general registers.
#[derive(Clone, Copy)]
pub enum Context<'a> {
    /// An event, with the `values` of its arguments and the bytes of the `structure` that any of them point to.
    Event { values: &'a [u64], structure: &'a [u8] },
    /// A sample of a thread that need not be running. Its one argument is the program counter.
    Sample(&'a Glimpse),
    /// A breakpoint, whose thread can be asked for its other registers.
    Breakpoint(&'a Stopped),
    /// A firing that its thread has handed over, with what only the thread itself could read. Its other registers are
    /// in its mailbox.
    HandedOver { vtimestamp: u64, cpu: u64 },
}

impl<'a> Context<'a> {
    /// An event whose arguments are plain values.
    pub fn given(values: &'a [u64]) -> Self {
        Context::Event { values, structure: &[] }
    }
}

struct Firing<'a, 'b> {
    services: &'a mut Services<'b>,
    source: &'a Source,
    general: &'a General,
    context: Context<'a>,
}

impl Host for Firing<'_, '_> {
    fn register(&mut self, number: u8) -> u64 {
        self.general.get(usize::from(number)).copied().unwrap_or_else(|| match self.context {
            Context::Event { .. } | Context::Sample(_) => 0,
            Context::Breakpoint(thread) => thread.other_register(number).unwrap_or(0),
            Context::HandedOver { .. } => self.source.slot.register(number),
        })
    }

    fn given(&mut self, index: u8) -> u64 {
        match self.context {
            Context::Event { values, .. } => values.get(usize::from(index)).copied().unwrap_or(0),
            Context::Sample(_) => self.general[PC],
            _ => 0,
        }
    }

    fn structure(&mut self, into: &mut [u8; STRUCTURE_BYTES]) {
        if let Context::Event { structure, .. } = self.context {
            into.iter_mut().zip(structure).for_each(|(to, &byte)| *to = byte);
        }
    }

    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), u64> {
        let tid = self.source.tid().or_else(|| self.services.gatherer.tracees.thread_of_target());
        let read = tid.map_or(0, |tid| Memory(tid).read(address, into));
        if read == into.len() { Ok(()) } else { Err(address.wrapping_add(read as u64)) }
    }

    fn read_string(&mut self, address: u64, limit: usize, into: &mut [u8]) -> Result<usize, u64> {
        let mut length = 0;
        while length < limit {
            let start = address.wrapping_add(length as u64);
            let most = ((PAGE - start % PAGE) as usize).min(if length == 0 { FIRST_READ } else { usize::MAX });
            let part = &mut into[length..limit.min(length + most)];
            self.read(start, part)?;
            if let Some(end) = memchr::memchr(0, part) {
                return Ok(length + end);
            }
            length += part.len();
        }
        Ok(limit)
    }

    fn builtin(&mut self, which: Builtin) -> u64 {
        let Source { slot, thread } = self.source;
        match (which, self.context) {
            (Builtin::Vtimestamp, Context::HandedOver { vtimestamp, .. }) => vtimestamp,
            (Builtin::Cpu, Context::HandedOver { cpu, .. }) => cpu,
            (Builtin::Cpu, _) if thread.is_none() => nix::sched::sched_getcpu().unwrap_or(0) as u64,
            (Builtin::Timestamp, _) => now(),
            (Builtin::Walltimestamp, _) => nanoseconds(ClockId::CLOCK_REALTIME),
            (Builtin::Pid, _) => self.source.ids()[0] as u64,
            (Builtin::Tid, _) => self.source.ids()[1] as u64,
            (Builtin::Errno, _) => slot.errno.load(Relaxed).into(),
            (Builtin::Task, _) => thread.map_or(0, |thread| {
                if slot.task.wants_path() {
                    tasks::find_path(self.services.gatherer.tracees, thread.tid, slot);
                }
                slot.task.follow(|address| Memory(thread.tid).word(address)).unwrap_or(0)
            }),
            _ => self.services.builtin(self.source, which),
        }
    }

    fn name(&mut self, which: Name, into: &mut [u8]) -> usize {
        self.source.slot.name(which, into)
    }

    fn fact(&mut self, fact: Fact, descriptor: u32, into: &mut [u8]) -> usize {
        let mut copy = |text: &[u8]| into.iter_mut().zip(text).map(|(to, &byte)| *to = byte).count();
        let (services, source) = (&mut *self.services, self.source);
        match self.context {
            Context::Sample(seen) if fact == Fact::ThreadName => {
                copy(&seen.name.get_or_init(|| services.thread_name(source).after(seen.former_name.as_ref())).text)
            }
            Context::Sample(seen) => copy(&services.fact(source, fact, descriptor, seen.state)),
            _ => copy(&services.fact(source, fact, descriptor, 'R')),
        }
    }

    fn make_room(&mut self, need: Need, bytes: usize) -> bool {
        self.services.make_room(self.source, need, bytes)
    }

    fn ask(&mut self, request: Request) -> Result<u64, Fault> {
        let mut ask = || self.services.ask(self.source, self.general, request, false);
        let (Context::Sample(glimpse), true) = (self.context, request.is_walk()) else { return ask() };
        let mut answers = glimpse.answers.borrow_mut();
        match answers.iter().find(|(asked, _)| *asked == request) {
            Some(&(_, answer)) => Ok(answer),
            None => ask().inspect(|&answer| answers.push((request, answer))),
        }
    }
}

impl Services<'_> {
    pub fn fire(&mut self, source: &Source, (linker, hook): (&Linker, &Hook), general: &General, context: Context) {
        let globals = self.globals_for(source, hook);
        let _ = source.slot.state.fit(linker.sizes(), &Private);
        let mut host = Firing { services: self, source, general, context };
        for site in hook.sites.iter().filter_map(|&offset| linker.site(offset)) {
            vm::fire(&mut host, &source.slot.state, &globals, site);
        }
        source.slot.note_own_firing();
        if let Some((id, _)) = self.globals.visited().filter(|_| !globals.is_shared()) {
            self.recall_globals(id);
        }
        self.gatherer.gathering.note_records(&source.slot);
    }

    /// Where a thread's firing is to leave its results. If it can have no slot, the firing is counted as lost.
    fn source(&mut self, tid: i32) -> Option<Source> {
        let thread = Some(self.gatherer.tracees.thread(tid)?.id);
        let source = self.gatherer.tracees.slot(tid).map(|slot| Source { slot, thread });
        self.gatherer.gathering.lose(Loss::Firings, source.is_none().into());
        source
    }

    fn is_running(&self) -> bool {
        self.gatherer.tracees.phase() == Phase::Running
    }

    /// Fires the probes at a place in a thread's code.
    pub fn fire_site(&mut self, tid: i32, hook: &Hook, general: &General, context: Context) {
        if self.is_running()
            && !hook.sites.is_empty()
            && let Some(linker) = self.gatherer.tracees.get(tid).map(|tracee| tracee.space.probes.linker.clone())
            && let Some(source) = self.source(tid)
        {
            let Some(Derivation(derive)) = &hook.derivation else {
                return self.fire(&source, (&linker, hook), general, context);
            };
            match derive(tid, Convention::NATIVE.first_arguments(general)) {
                Some(Derived { values, structure }) => {
                    self.fire(
                        &source,
                        (&linker, hook),
                        general,
                        Context::Event { values: &values, structure: &structure },
                    );
                }
                None => self.gatherer.gathering.lose(Loss::Firings, 1),
            }
        }
    }

    /// Fires the probes of an event in a stopped thread, if any is enabled.
    pub fn fire_event(&mut self, tid: i32, trigger: Trigger, general: &General, context: Context) {
        if self.is_running()
            && self.gatherer.script.has(trigger)
            && let Some(source) = self.source(tid)
        {
            self.fire_event_in(&source, trigger, general, context);
        }
    }

    /// As [`Self::fire_event`], with a slot that need not be the thread's own.
    pub fn fire_event_in(&mut self, source: &Source, trigger: Trigger, general: &General, context: Context) {
        let space = source.thread.and_then(|thread| self.gatherer.tracees.space(thread.space));
        let for_tasks = space.is_some_and(|space| space.probes.for_tasks);
        if let Some((linker, hook)) = self.gatherer.script.hook(trigger, for_tasks).filter(|_| self.is_running()) {
            self.fire(source, (&linker, &hook), general, context);
        }
    }

    /// Fires `BEGIN`, `END` or a `tick`, if it is enabled, and sends its records at once.
    pub fn fire_own(&mut self, trigger: Trigger) {
        let Some((linker, hook)) = self.gatherer.script.hook(trigger, false) else { return };
        let source = self.gatherer.gathering.own();
        self.fire(&source, (&linker, &hook), &General::default(), Context::given(&[]));
        if source.slot.state.has_records() {
            self.gatherer.collect_records(false);
        }
    }
}
