//! Looking at a thread that sleeps, and firing a probe for it, while it may wake at any moment.

use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use hashbrown::HashMap;

use crate::agent::layout::READY;
use crate::arch::abi::{General, PC, SP};
use crate::arch::calls::ARGUMENTS;
use crate::os::memory::Memory;
use crate::os::ptrace;
use crate::probe::Trigger;
use crate::procfs::Stat;
use crate::procfs::sleep::{Sleep, Usage};
use crate::stack;
use crate::tracer::firing::{Context, Glimpse};
use crate::tracer::gathering::Source;
use crate::tracer::helper::owners::Owners;
use crate::tracer::ids::{SpaceId, ThreadId};
use crate::tracer::script::Hook;
use crate::tracer::slot::SlotRef;
use crate::tracer::tracees::Phase;
use crate::vm::{Linker, Request};

/// How much of a stack is copied at once. Most sleepers' stacks fit.
const COPIED_BYTES: usize = 32 << 10;

/// A thread as it was seen asleep. That holds for as long as its `usage` does.
pub struct Sight {
    usage: Usage,
    pc: u64,
    sp: u64,
    pub glimpse: Glimpse,
}

pub enum Look {
    Awake,
    Asleep(Sight),
    /// It was asleep, but woke before its stack had been read.
    Missed,
}

/// A thread's memory with a copy of its stack, so that the thread need not sleep for the whole of a walk.
struct StackCopy {
    memory: Memory,
    start: u64,
    bytes: Vec<u8>,
    /// Whether more of the stack was wanted than had been copied.
    is_exceeded: std::cell::Cell<bool>,
}

impl stack::Memory for StackCopy {
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let offset = address.wrapping_sub(self.start) as usize;
        if let Some(copied) = self.bytes.get(offset..).filter(|copied| !copied.is_empty()) {
            let length = copied.len().min(buffer.len());
            buffer[..length].copy_from_slice(&copied[..length]);
            return length;
        }
        self.is_exceeded.set(self.is_exceeded.get() || offset < 2 * self.bytes.len());
        self.memory.read(address, buffer)
    }
}

/// One round's firings of one probe for the sleepers of one process.
pub struct Visit {
    /// Its thread is that of the firing under way.
    source: Source,
    process: ThreadId,
    linker: Rc<Linker>,
    hook: Rc<Hook>,
    requests: Vec<Request>,
    /// Whether there will be no other chance to fire.
    is_once: bool,
    /// If the clauses have `self->` variables: the slots that may be used, each with whether it was ready.
    borrowed: Option<HashMap<i32, (SlotRef, bool)>>,
}

fn registers(pc: u64, sp: u64) -> General {
    let mut general = General::default();
    (general[PC], general[SP]) = (pc, sp);
    general
}

impl Visit {
    pub fn new(owners: &Owners, space: SpaceId, trigger: Trigger) -> Option<Visit> {
        let pid = owners.tracees.space(space)?.pid;
        let (linker, hook) = owners.script.hook(trigger, false)?;
        let source = owners.gathering.guest();
        source.slot.assign(&owners.tracees.process(pid).filter(|process| process.started)?.identity, pid);
        let (requests, borrowed) = (owners.script.walks_at(trigger), owners.script.facts_at(trigger).uses_self);
        let (process, borrowed) = (ThreadId { tid: pid, pid, space }, borrowed.then(HashMap::new));
        Some(Visit { source, process, linker, hook, requests, is_once: trigger == Trigger::WallOnce, borrowed })
    }

    pub fn pid(&self) -> i32 {
        self.process.pid
    }

    /// Finds where a thread is, which may be where it was `earlier`.
    pub fn look(&self, owners: &mut Owners, tid: i32, earlier: Option<Sight>) -> Look {
        let Ok(usage) = Usage::of(tid) else { return Look::Missed };
        let Some(Sleep { pc, sp, call }) = Sleep::of(tid) else { return Look::Awake };
        if let Some(earlier) = earlier.filter(|earlier| earlier.usage == usage) {
            return Look::Asleep(earlier);
        }
        let (memory, start) = (Memory(tid), sp & !(crate::arch::abi::PAGE - 1));
        let mut bytes = vec![0; if self.requests.is_empty() { 0 } else { COPIED_BYTES }];
        let length = memory.read(start, &mut bytes);
        bytes.truncate(length);
        let has_slept_on = || Usage::of(tid).is_ok_and(|now| now == usage);
        let Some(stat) = Stat::of(tid).ok().filter(|_| has_slept_on()) else { return Look::Missed };

        let Owners { tracees, symbols, outbox, .. } = owners;
        let Some(tracee) = tracees.get(tid) else { return Look::Missed };
        // A thread that waits for the helper would be running, but for that.
        let awaits_helper = || tracee.thread.is_parked() || ptrace::peek_thread(tid).is_some();
        let state = match stat.state {
            't' if awaits_helper() && self.is_once => 'R',
            't' if awaits_helper() => return Look::Awake,
            't' | 'T' => 'T',
            'D' => 'D',
            _ => 'S',
        };
        let Some(pc) = (if tracee.space.is_ours(pc) { tracee.space.original(pc) } else { Some(pc) }) else {
            return Look::Awake;
        };
        let copy = StackCopy { memory, start, bytes, is_exceeded: false.into() };
        let mut thread = stack::Thread { tid, registers: registers(pc, sp), known: 1 << PC | 1 << SP, memory: &copy };
        // `vfork` keeps its return address where a call has an argument.
        for (number, value) in ARGUMENTS.into_iter().zip(call.into_iter().flat_map(|(_, arguments)| arguments)) {
            (thread.registers[usize::from(number)], thread.known) = (value, thread.known | 1 << number);
        }
        let walker = &mut tracee.space.walker;
        let answer = |&request: &Request| Some((request, symbols.walk(outbox, walker, &thread, request)?));
        let answers = Vec::from_iter(self.requests.iter().filter_map(answer));
        // An interpreter keeps its frames away from the stack.
        if (copy.is_exceeded.get() || walker.has_interpreter()) && !has_slept_on() {
            return Look::Missed;
        }
        Look::Asleep(Sight { usage, pc, sp, glimpse: Glimpse::new(state, answers) })
    }

    /// Keeps these threads out of their slots until the end, if the clauses need those. One that fires meanwhile calls the
    /// helper first.
    pub fn borrow_slots(&mut self, owners: &mut Owners, tids: impl Iterator<Item = i32>) {
        let Some(borrowed) = &mut self.borrowed else { return };
        for (tid, slot) in tids.filter_map(|tid| Some((tid, owners.tracees.slot(tid)?))) {
            let was_ready = slot.readiness.load(SeqCst) == READY;
            slot.set_ready(false);
            borrowed.insert(tid, (slot, was_ready));
        }
        owners.tracees.fence();
    }

    /// Fires the probe for a thread as many `times` as are due, unless its slot is needed and in use.
    pub fn fire(&mut self, owners: &mut Owners, tid: i32, sight: &Sight, times: impl FnOnce() -> u64) {
        self.source.thread = Some(ThreadId { tid, ..self.process });
        self.source.slot.tid.store(tid as u32, Relaxed);
        let own = match self.borrowed.as_ref().map(|borrowed| borrowed.get(&tid)) {
            Some(Some((slot, _))) if slot.firing().is_none() => Some(Source { slot: slot.clone(), ..self.source }),
            Some(_) => return,
            None => None,
        };
        let (source, general) = (own.as_ref().unwrap_or(&self.source), registers(sight.pc, sight.sp));
        let mut services = owners.services();
        for _ in 0..times() {
            if services.gatherer.tracees.phase() == Phase::Running {
                services.fire(source, (&self.linker, &self.hook), &general, Context::Sample(&sight.glimpse));
            }
        }
        // A record bears the ids that its slot has when it is taken.
        services.gatherer.take_records(source);
    }

    pub fn end(self) {
        for (slot, was_ready) in self.borrowed.into_iter().flat_map(HashMap::into_values) {
            slot.set_ready(was_ready && slot.state.is_shared());
        }
    }
}
