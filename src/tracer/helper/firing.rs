//! Running the VM in the helper: for a stopped thread, for one that has handed its firing over, or for no thread.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use nix::time::ClockId;

use super::{Helper, Phase};
use crate::arch::abi::PAGE;
use crate::arch::registers::{self, General};
use crate::os::memory::Memory;
use crate::os::ptrace::Stopped;
use crate::os::{nanoseconds, now};
use crate::probe::Kind;
use crate::tracer::script::{ARGUMENT_REGISTERS, Hook};
use crate::tracer::slot::SlotRef;
use crate::vm::{self, Builtin, Fault, Host, Linker, Name, Need, Request};

/// Most strings are shorter, and a read costs more the more it copies.
const FIRST_READ: usize = 256;

/// Where a built-in probe's argument seems to point. No process maps its first page.
pub const STRUCTURE: u64 = 0x800;

/// Where the registers beyond the general ones come from.
#[derive(Clone, Copy)]
pub enum Extra<'a> {
    Given(&'a [u64]),
    Vectors(&'a Stopped),
    /// From a thread that has handed its firing over.
    Handed {
        vectors: &'a [u64],
        vtimestamp: u64,
        cpu: u64,
    },
    /// As `Given`, with the bytes that are to be read at [`STRUCTURE`].
    Structure(&'a [u64], &'a [u8]),
}

struct Firing<'a> {
    helper: &'a mut Helper,
    /// `None` for `BEGIN`, `END` and `tick`.
    tid: Option<i32>,
    slot: &'a SlotRef,
    general: &'a General,
    extra: Extra<'a>,
}

impl Host for Firing<'_> {
    fn register(&mut self, number: u8) -> u64 {
        match (usize::from(number).checked_sub(ARGUMENT_REGISTERS), self.extra) {
            (None, _) => self.general[usize::from(number)],
            (
                Some(index),
                Extra::Given(values) | Extra::Structure(values, _) | Extra::Handed { vectors: values, .. },
            ) => values.get(index).copied().unwrap_or(0),
            (Some(index), Extra::Vectors(thread)) => {
                thread.float_registers().map_or(0, |all| registers::vector(&all, index))
            }
        }
    }

    fn read(&mut self, address: u64, into: &mut [u8]) -> Result<(), u64> {
        if let (Extra::Structure(_, bytes), STRUCTURE..PAGE) = (self.extra, address) {
            let known = bytes.iter().skip((address - STRUCTURE) as usize).chain(std::iter::repeat(&0));
            into.iter_mut().zip(known).for_each(|(to, &byte)| *to = byte);
            return Ok(());
        }
        let read = self.tid.map_or(0, |tid| Memory(tid).read(address, into));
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
        match (which, self.extra) {
            (Builtin::Vtimestamp, Extra::Handed { vtimestamp, .. }) => return vtimestamp,
            (Builtin::Cpu, Extra::Handed { cpu, .. }) => return cpu,
            _ => {}
        }
        match which {
            Builtin::Timestamp => now(),
            Builtin::Walltimestamp => nanoseconds(ClockId::CLOCK_REALTIME),
            Builtin::Pid => self.slot.pid.load(Relaxed).into(),
            Builtin::Tid => self.slot.tid.load(Relaxed).into(),
            Builtin::Errno => self.slot.errno.load(Relaxed).into(),
            Builtin::Cpu if self.tid.is_none() => nix::sched::sched_getcpu().unwrap_or(0) as u64,
            _ => self.helper.builtin(self.tid, which),
        }
    }

    fn name(&mut self, which: Name, into: &mut [u8]) -> usize {
        self.slot.name(which, into)
    }

    fn make_room(&mut self, need: Need) -> bool {
        if need == Need::Records {
            self.helper.await_consumer();
        }
        self.helper.make_room(self.tid, need)
    }

    fn ask(&mut self, request: Request) -> Result<u64, Fault> {
        self.helper.serve_request(self.tid, self.slot, self.general, request)
    }
}

impl Helper {
    /// A thread's slot; the helper makes one of its own if the thread has none yet.
    pub(super) fn slot(&mut self, tid: i32) -> Option<SlotRef> {
        let thread = self.threads.get_mut(&tid)?;
        if thread.slot.is_none() {
            let identity = &self.processes.get(&thread.pid)?.identity;
            thread.slot = SlotRef::private().ok().inspect(|slot| slot.assign(identity, tid));
        }
        thread.slot.clone()
    }

    fn fire(&mut self, tid: Option<i32>, linker: Rc<Linker>, hook: &Hook, general: &General, extra: Extra) {
        let Some(slot) = tid.map_or(self.own.slot.clone(), |tid| self.slot(tid)) else {
            return self.collector.lose(crate::events::Loss::Firings, 1);
        };
        let globals = self.globals_for(tid, hook);
        // While it runs here, nothing may wait for this thread's firing to end.
        let outer = std::mem::replace(&mut self.firing_for, tid);
        let mut host = Firing { helper: self, tid, slot: &slot, general, extra };
        for site in hook.sites.iter().filter_map(|&offset| linker.site(offset)) {
            vm::fire(&mut host, &slot.state, globals.get(), site);
        }
        self.firing_for = outer;
        self.records.expected |= slot.state.has_records();
    }

    /// Fires the probes at a place in a thread's code.
    pub(super) fn fire_site(&mut self, tid: i32, hook: &Hook, general: &General, extra: Extra) {
        if self.phase == Phase::Running && !hook.sites.is_empty() {
            let linker = self.spaces[&self.threads[&tid].space].image.linker.clone();
            self.fire(Some(tid), linker, hook, general, extra);
        }
    }

    /// Fires a built-in probe, if it is enabled, in a stopped thread.
    pub(super) fn fire_builtin(&mut self, tid: i32, kind: Kind, general: &General, arguments: Extra) {
        if let Some(hook) = self.builtins.get(&kind).filter(|_| self.phase == Phase::Running).cloned() {
            self.fire(Some(tid), self.image.linker.clone(), &hook, general, arguments);
        }
    }

    /// Fires `BEGIN`, `END` or a `tick`, if it is enabled, and sends its records at once.
    pub(super) fn fire_own(&mut self, kind: Kind) {
        if let Some(hook) = self.builtins.get(&kind).cloned() {
            self.fire(None, self.image.linker.clone(), &hook, &General::default(), Extra::Given(&[]));
            if self.own.slot.as_ref().is_some_and(|slot| slot.state.has_records()) {
                self.collect_records(false);
            }
        }
    }
}
